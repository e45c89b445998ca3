//! The admin listener, for other users and on a disk that hangs.

use std::thread;
use std::time::Duration;

use nix::unistd::{Uid, setfsuid};
use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::disk::Disk;
use crate::harness::http::JSON;
use crate::harness::metrics::Scrape;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

#[test]
fn only_root_sees_or_upgrades_pods_whoever_is_lent_the_nodes_identity() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--lend-node-identity", "anyone");
    site = site.started();
    let admin = site.agent.health();
    let routes = [
        ("GET", "/pods", 200, 403),
        (
            "POST",
            "/openyurt.io/v1/namespaces/a/pods/b/upgrade",
            500,
            403,
        ),
        (
            "POST",
            "/openyurt.io/v1/namespaces/a/pods/b/imagepull",
            500,
            403,
        ),
        ("GET", "/node/api/v1/events", 200, 403),
        ("GET", "/metrics", 200, 200),
        ("GET", "/v1/healthz", 200, 200),
        ("GET", "/v1/readyz", 200, 200),
    ];
    for (method, path, for_root, _) in routes {
        admin.send(method, path, JSON, &[]).expect(for_root);
    }
    let as_nobody = thread::spawn(move || {
        // It holds for this thread alone, and makes the owner of its sockets.
        setfsuid(Uid::from_raw(65534));
        for (method, path, _, for_others) in routes {
            admin.send(method, path, JSON, &[]).expect(for_others);
        }
        admin.get("/pods").text()
    });
    assert!(as_nobody.join().unwrap().contains("uid 65534"));
}

#[test]
fn a_scrape_reports_a_hung_disk_and_does_not_wait_for_it() {
    let disk = Disk::new();
    let mut site = Site::prepare(Cluster::shared());
    site.agent.root = disk.path.join("root");
    site = site.started();
    site.local.get(&site.pods()).ok();
    let await_behind = |behind: f64| {
        let admin = site.agent.health().timeout(Duration::from_secs(2));
        eventually("the scrape tells", || {
            Scrape(admin.get("/metrics").text()).series("holdfast_store_behind", "") == [behind]
        });
    };
    await_behind(0.0);
    let frozen = disk.freeze();
    site.add_pod("web", json!({}));
    await_behind(1.0);
    drop(frozen);
    await_behind(0.0);
}
