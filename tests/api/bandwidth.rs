//! Links that are slow or metered.

use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::link::Shape;
use crate::harness::objects::{after, items, noise};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, within};

const MODEM: Shape = Shape {
    round_trip: Duration::from_secs(1),
    bits_per_second: 64_000,
};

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
