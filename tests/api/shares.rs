//! One client cannot spend another's flash, store space, uplink or watches.

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::link::Shape;
use crate::harness::metrics::Scrape;
use crate::harness::objects::{after, names, noise, secret, version};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::operator;
use crate::services::{SERVICES, add_service, reader};

fn account(site: &Site, name: &str) -> Client {
    site.grant(&site.add_account(name));
    site.local.bearer(&site.token(name))
}

/// A question that is new for each number, and selects everything.
fn novel(path: &str, number: usize) -> String {
    query(path, &format!("labelSelector=!absent{number}"))
}

#[test]
fn a_pod_that_asks_ever_new_questions_spends_only_its_share_of_the_write_budget() {
    const BUDGET: u64 = 80_000_000;
    // In a shared cluster, other tests' Services would be written too.
    let mut site = Site::prepare(Cluster::start(&[]));
    site.agent.flag("--write-budget", &BUDGET.to_string());
    site.agent.flag("--flush-interval", "5s");
    let mut site = site.started();
    site.create("secrets", &secret("large", &noise(400_000)));
    let [greedy, modest] = ["greedy", "modest"].map(|name| account(&site, name));
    let written = || Scrape::of(&site.agent).sum("holdfast_store_written_bytes_total", "");
    let before = written();
    for number in 0..60 {
        assert_eq!(
            names(&greedy.get(&novel(&site.path("secrets"), number)).ok()),
            ["large"]
        );
    }
    for number in 0..200 {
        greedy.get(&novel(&site.path("services"), number)).ok();
    }
    // A quarter of the budget can be spent at once.
    let spent = written() - before;
    assert!(spent < BUDGET / 4 / 2, "{spent} bytes");
    let (_, status) = operator::text(&site, "status");
    assert!(
        status.contains(":greedy") && !status.contains(":modest"),
        "{status}"
    );

    assert!(status.contains("current only in memory"), "{status}");

    add_service(&site, json!({"name": "later"}), json!({}));
    site.await_stored(PATIENCE, |offline| {
        offline.answers(&site.path("services/later"))
    });
    site.set("later", "");
    modest.get(&site.path("configmaps")).ok();
    site.reboot_offline();
    assert_eq!(names(&modest.get(&site.path("configmaps")).ok()), ["later"]);
}

#[test]
fn several_pods_that_fill_the_store_push_out_only_their_own() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--cache-size", "16MiB");
    let mut site = site.started();
    site.create("secrets", &secret("large", &noise(300_000)));
    site.set("small", "");
    let modest = account(&site, "modest");
    modest.get(&site.path("configmaps")).ok();
    site.local.get("/version").ok();
    for name in ["a", "b", "c", "d"] {
        let greedy = account(&site, name);
        for number in 0..6 {
            greedy.get(&novel(&site.path("secrets"), number)).ok();
        }
    }

    site.reboot_offline();
    assert_eq!(names(&modest.get(&site.path("configmaps")).ok()), ["small"]);
    site.local.get("/version").ok();
}

#[test]
fn a_watch_from_a_future_version_ends_no_other() {
    let site = Site::stock();
    let (careless, path) = (reader(&site, "careless"), site.path("services"));
    let list = site.local.get(SERVICES).ok();
    let mut watch = site.local.watch(&path, &after(&list));
    careless.get(SERVICES).ok();

    // Offline its version cannot be checked.
    site.cut();
    let future = format!("resourceVersion={}", version(&list) + 1_000_000_000);
    let mut ahead = careless.watch(SERVICES, &future);
    site.heal();
    ahead.expect_gone();
    add_service(&site, json!({"name": "first"}), json!({}));
    watch.expect("ADDED", "first");

    careless
        .get(&query(SERVICES, &format!("watch=1&{future}")))
        .refused(410);
    add_service(&site, json!({"name": "second"}), json!({}));
    watch.expect("ADDED", "second");
}

#[test]
fn a_list_of_one_namespaces_services_does_not_download_the_clusters() {
    let site = Site::prepare(Cluster::start(&[]));
    for number in 0..1000 {
        let service =
            json!({"metadata": {"name": format!("s{number}")}, "spec": {"clusterIP": "None"}});
        site.admin
            .post("/api/v1/namespaces/default/services", &service)
            .ok();
    }
    let site = site.started();
    let (app, path) = (reader(&site, "app"), site.path("services"));
    let _followed = site
        .local
        .watch(SERVICES, &after(&site.local.get(SERVICES).ok()));
    app.get("/version").ok();
    let mut expected = Vec::new();
    for name in ["a", "b", "c"] {
        add_service(&site, json!({"name": name}), json!({}));
        expected.push(name);
        let before = site.link.bytes_down() + site.link.bytes_up();
        assert_eq!(names(&app.get(&path).ok()), expected);
        let cost = site.link.bytes_down() + site.link.bytes_up() - before;
        assert!(cost < 6000, "{cost} bytes");
    }
}

/// The one whose turn it is fetches again, while the next two wait for it with the identity's seats.
#[test]
fn huge_gets_that_a_write_has_overtaken_do_not_wait_for_each_other() {
    let site = Site::stock();
    let (path, value) = (site.path("configmaps/huge"), noise(1_000_000));
    site.set("huge", &value);
    site.grant(&site.add_account("greedy"));
    let pod = site.agent.pod_client().bearer(&site.token("greedy"));
    pod.get("/version").ok();
    site.link.shape(Some(Shape::delay(300)));
    let before = site.link.bytes_down();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert!(matches!(pod.get(&path).status, 200 | 404)));
        }
        eventually("the replies have begun", || {
            site.link.bytes_down() > before + 100_000
        });
        scope.spawn(|| pod.delete(&path).ok());
        eventually("it is deleted", || !site.admin.answers(&path));
        site.set("huge", &value);
    });
}
