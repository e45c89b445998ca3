//! Links that are slow or metered.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::link::Shape;
use crate::harness::objects::{after, config_map, items, noise};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, within};

const MODEM: Shape = Shape {
    round_trip: Duration::from_secs(1),
    bits_per_second: 64_000,
};

const SLOW: Shape = Shape {
    round_trip: Duration::from_millis(100),
    bits_per_second: 512_000,
};

/// A pod's client that may do anything, and whose token the agent knows.
fn pod(site: &Site, account: &str) -> Client {
    site.grant(&site.add_account(account));
    let client = site.local.bearer(&site.token(account));
    client.get(&site.path("limitranges")).ok();
    client.timeout(PATIENCE * 3)
}

#[test]
fn a_large_list_on_a_slow_link_arrives_and_does_not_hold_up_the_lease() {
    // Over a minute at this speed even when gzipped, which is when the server cuts a list off.
    const OBJECTS: usize = 170;
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    for index in 0..OBJECTS {
        site.set(&format!("item-{index:03}"), &noise(4000));
    }
    site.link.shape(Some(MODEM));
    site = site.started();
    let (path, lease) = (site.path("configmaps"), site.add_lease());

    // kubelet gives a renewal 10 s.
    let kubelet = site.local.timeout(Duration::from_secs(10));
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let patient = site.local.timeout(PATIENCE * 5);
            within(PATIENCE * 5, "the list arrives", || patient.answers(&path));
        });
        for round in (1..).take_while(|_| !reader.is_finished()) {
            kubelet
                .patch(&lease, &json!({"spec": {"leaseTransitions": round}}))
                .ok();
            assert_eq!(
                site.admin.get(&lease).ok()["spec"]["leaseTransitions"],
                round
            );
        }
    });
    assert!(!site.agent.log().contains("link is down"));
    site.reboot_offline();
    assert_eq!(items(&site.local.get(&path).ok()).len(), OBJECTS);
}

#[test]
fn a_reconnect_resumes_and_does_not_fetch_everything_again() {
    let site = Site::privileged();
    for name in ["a", "b", "c", "d"] {
        site.set(name, &noise(250_000));
    }
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    site.cut();
    let before = site.link.bytes_down();
    site.set("small", "");
    site.heal();
    watch.expect("ADDED", "small");
    let bytes = site.link.bytes_down() - before;
    assert!(bytes < 100_000, "{bytes} bytes to resume");
}

#[test]
fn a_list_goes_on_from_its_last_page_after_an_outage() {
    const OBJECTS: usize = 900;
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    for index in 0..OBJECTS {
        site.create("configmaps", &config_map(&format!("{index}"), &noise(800)));
    }
    site.link.shape(Some(SLOW));
    site = site.started();
    let path = site.path("configmaps");
    // Whether each page that was asked for continues another.
    let pages = || {
        let requests = site.cluster.requests_by(&site.user());
        let uris = requests.iter().filter_map(|it| it["requestURI"].as_str());
        let pages = uris.filter(|uri| uri.starts_with(&path) && uri.contains("limit="));
        Vec::from_iter(pages.map(|uri| uri.contains("continue=")))
    };
    thread::scope(|scope| {
        scope.spawn(|| within(PATIENCE * 2, "it arrives", || site.local.answers(&path)));
        eventually("the second page is on its way", || pages().len() == 2);
        site.cut();
        site.heal();
    });
    assert_eq!(pages()[..3], [false, true, true]);
    site.reboot_offline();
    assert_eq!(items(&site.local.get(&path).ok()).len(), OBJECTS);
}

#[test]
fn an_object_that_takes_longer_than_the_server_gives_a_list_arrives() {
    let mut site = Site::privileged_in(Cluster::start(&["--request-timeout=20s"]));
    let object = site.set("large", &noise(280_000));
    let path = site.only("configmaps", "large");
    site.cut();
    site.link.shape(Some(MODEM));
    site.heal();
    let patient = site.local.timeout(PATIENCE * 3);
    let value = |list: Value| items(&list)[0]["data"].clone();
    assert_eq!(value(patient.get(&path).ok()), object["data"]);
    let requests = site.cluster.requests_by(&site.user());
    let is_watch = |it: &Value| it["verb"] == "watch" && it["objectRef"]["name"] == "large";
    assert!(requests.iter().any(is_watch));
    site.reboot_offline();
    assert_eq!(value(site.local.get(&path).ok()), object["data"]);
}

#[test]
fn a_list_with_no_version_is_the_latest_while_its_watch_is_minutes_behind() {
    let site = Site::stock();
    let (pod, path) = (pod(&site, "app"), site.path("configmaps"));
    site.set("large", "");
    let _watch = pod.watch(&path, &after(&pod.get(&path).ok()));
    site.link.shape(Some(MODEM));
    // At this rate the watch needs over five minutes for them.
    let changes = (0..80).map(|_| site.set("large", &noise(30_000)));
    let last = changes.reduce(|_, later| later).unwrap();
    let list = pod.get(&path);
    assert_eq!(list.headers.get("warning"), None);
    assert_eq!(items(&list.ok())[0]["data"], last["data"]);
}

#[test]
fn after_an_outage_a_busy_watch_costs_its_last_state_and_not_every_change() {
    // Other tests' writes would count among the versions that it has missed.
    let site = Site::privileged_in(Cluster::start(&[]));
    let path = site.path("configmaps");
    site.set("busy", "");
    let change = || site.set("busy", &noise(50_000));
    // What becomes busy only during the outage shows that by its first events.
    for (earlier_changes, most_bytes) in [(0, 1_000_000), (40, 300_000)] {
        let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
        for _ in 0..earlier_changes {
            change();
            watch.expect("MODIFIED", "busy");
        }
        site.cut();
        let last = (0..80).map(|_| change()).reduce(|_, it| it).unwrap();
        let before = site.link.bytes_down();
        site.heal();
        let ending = watch.rest().pop().unwrap();
        assert_eq!(ending["object"]["code"], 410);
        let list = site.local.get(&query(&path, "resourceVersion=0")).ok();
        assert_eq!(items(&list)[0]["data"], last["data"]);
        let bytes = site.link.bytes_down() - before;
        assert!(bytes < most_bytes, "{bytes} bytes to catch up");
    }
}

#[test]
fn kubelet_does_not_queue_behind_pods_large_objects() {
    let site = Site::privileged();
    let pods = ["a", "b", "c", "d", "e"].map(|account| pod(&site, account));
    site.set("pods", &noise(200_000));
    site.set("mounted", &noise(200_000));
    site.link.shape(Some(SLOW));
    let before = site.link.bytes_down();
    thread::scope(|scope| {
        let gets = pods.map(|pod| {
            let path = site.path("configmaps/pods");
            scope.spawn(move || pod.get(&path).ok())
        });
        eventually("pods fill the link", || {
            site.link.bytes_down() > before + 100_000
        });
        site.local.get(&site.only("configmaps", "mounted")).ok();
        assert!(!gets.iter().any(|get| get.is_finished()));
    });
}

#[test]
fn a_pods_large_write_on_a_slow_link_does_not_hold_up_the_lease() {
    let site = Site::stock();
    let (pod, lease) = (pod(&site, "app"), site.add_lease());
    site.link.shape(Some(Shape {
        bits_per_second: 128_000,
        ..SLOW
    }));
    // Sent at once, it would take the link for 15 s.
    let large = config_map("large", &noise(240_000));
    let kubelet = site.local.timeout(Duration::from_secs(10));
    let before = site.link.bytes_up();
    thread::scope(|scope| {
        let writer = scope.spawn(|| pod.post(&site.path("configmaps"), &large).ok());
        eventually("it is on its way", || {
            site.link.bytes_up() > before + 10_000
        });
        let renewal = json!({"spec": {"leaseTransitions": 1}});
        kubelet.patch(&lease, &renewal).ok();
        assert!(site.link.bytes_up() < before + 240_000 && !writer.is_finished());
    });
}
