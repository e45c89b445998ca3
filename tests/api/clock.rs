//! Steps of the wall clock, and its floor. Stepping to that is in `tests/vm`, which has a clock of its own.

use std::time::{Duration, SystemTime};

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::metrics::Scrape;
use crate::harness::objects::{after, names};
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

fn clock(site: &Site) -> String {
    let mut clock = command("setpriv");
    // So that no fault can set this machine's.
    if nix::unistd::geteuid().is_root() {
        clock.arg("--bounding-set=-sys_time");
    }
    clock.args([BINARY, "clock", "--root-dir"]);
    output(clock.arg(&site.agent.root))
}

#[test]
fn the_floor_is_the_servers_time_and_survives_a_power_cut() {
    let mut site = Site::prepare(Cluster::shared());
    assert!(clock(&site).contains("has not been online"));
    site.reboot_offline();
    assert!(clock(&site).contains("before the agent starts"));
    site.agent.kill();
    assert!(clock(&site).contains("has not been online"));

    site.link.heal();
    let before = SystemTime::now() - Duration::from_secs(1);
    let mut floor = None;
    eventually("a floor is stored", || {
        site.agent.start();
        site.agent.await_link("up", PATIENCE);
        site.local.get(&site.pods()).ok();
        site.agent.kill();
        let said = clock(&site);
        let mut words = said.split([' ', ',']);
        floor = words.find_map(|word| humantime::parse_rfc3339(word).ok());
        floor.is_some()
    });
    assert!((before..=SystemTime::now()).contains(&floor.unwrap()));
}

#[test]
fn a_step_of_the_clock_fires_no_timer_and_expires_nothing() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.program = vec![BINARY.into()];
    let clock = site.agent.fake_clock();
    let mut site = site.started();
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    for name in ["a", "kube-root-ca.crt"] {
        site.set(name, "");
    }
    let pod = add_pod_with_tokens(&site, "web");
    let [token, vault] = ["", "vault"].map(|audience| request_token(&site, &pod, audience));
    let (app, path) = (
        site.agent.pod_client().bearer(token_in(&token)),
        site.path("configmaps"),
    );
    let (snapshot, record) = (site.path("serviceaccounts"), "/version");
    assert!(app.answers(&snapshot) && app.answers(record));
    let first = app.get(&format!("{path}?limit=1")).ok();
    let mut watch = app.watch(&path, &format!("timeoutSeconds=3600&{}", after(&first)));
    // From here on the next page is of a state that only a timer lets go of.
    site.set("b", "");
    watch.expect("ADDED", "b");
    let cursor = first["metadata"]["continue"].as_str().unwrap();
    let next_page = format!("{path}?limit=1&continue={cursor}");
    let stored = |site: &Site| {
        let scrape = Scrape::of(&site.agent);
        assert_eq!(scrape.sum("holdfast_store_behind", ""), 0);
        scrape.sum("holdfast_views", "") + scrape.sum("holdfast_records", "")
    };
    let (held, asked) = (stored(&site), site.cluster.requests_by(&site.user()).len());

    let steps = ["+20y", "@1970-01-01 00:00:01", "+200y", "-1y", "+0"];
    for online in [true, false] {
        for time in steps {
            clock.set(time);
            throughout(Duration::from_millis(300), time, || stored(&site) >= held);
            assert_eq!(names(&app.get(&next_page).ok()), ["kube-root-ca.crt"]);
            if online {
                site.set("a", time);
                watch.expect("MODIFIED", "a");
            } else {
                assert!(app.answers(&snapshot) && app.answers(record), "{time}");
                let replayed = request_token(&site, &pod, "vault");
                assert_eq!(token_in(&replayed), token_in(&vault), "{time}");
            }
        }
        if online {
            let requests = site.cluster.requests_by(&site.user()).split_off(asked);
            // What the node may not read is asked for now and then, whatever the clock says.
            let again = requests.iter().filter(|request| {
                let uri = request["requestURI"].as_str().unwrap();
                ["/readyz", "nodeName", "/token"]
                    .iter()
                    .any(|part| uri.contains(part))
            });
            assert_eq!(again.count(), 0, "{requests:#?}");
            assert_eq!(
                Scrape::of(&site.agent).sum("holdfast_link_outages_total", ""),
                0
            );
            site.cut();
        }
    }
    site.heal();
    site.set("c", "");
    watch.expect("ADDED", "c");
    site.restart_offline();
    site.agent.authority();
    assert!(app.answers(&snapshot) && app.answers(record));
}
