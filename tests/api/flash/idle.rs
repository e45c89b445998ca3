//! What a node writes while nothing happens to it.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::setting;
use super::trace::{Step, Tracer};
use crate::harness::cluster::Cluster;
use crate::harness::objects::{after, version};
use crate::harness::site::{LEASES, Site};
use crate::harness::wait::eventually;
use crate::operator::{DURATION, annotate, await_check_passes, await_condition, watch_pods};

/// How often kubelet renews its Lease.
const RENEWAL: Duration = Duration::from_secs(10);

#[test]
fn heartbeats_bookmarks_and_unchanged_relists_write_nothing() {
    let span = Duration::from_secs(setting("HOLDFAST_IDLE_SECONDS", 0) as u64);
    // Every agent stores all Services, so in the shared cluster other tests would make it write.
    let mut site = Site::prepare(Cluster::start(&[]));
    site.grant(&site.user());
    site.set("a", "");
    let volumes = json!([{"name": "a", "configMap": {"name": "a"}}]);
    let containers = json!([{"name": "main", "image": "pause:1"}]);
    site.add_pod("web", json!({"volumes": volumes, "containers": containers}));
    annotate(&site, DURATION, Some("1h"));
    site.agent.flag("--flush-interval", "50ms");
    let tracer = Tracer::attach(&mut site.agent);
    let mut site = site.started();

    let (lease, _kubelet) = (site.add_lease(), watch_pods(&site));
    let node = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name);
    // The first is not followed, so each read of it is a relist.
    let reads = [
        site.path("configmaps"),
        site.path("configmaps/a"),
        site.only("configmaps", "a"),
        site.pods(),
        node.clone(),
        lease.clone(),
        "/version".into(),
    ];
    let round = |number: u32| {
        let renewal = json!({"spec": {"leaseTransitions": number}});
        site.local.patch(&lease, &renewal).ok();
        let mut status = site.admin.get(&site.node()).ok();
        let time = std::time::UNIX_EPOCH + RENEWAL * (number + 1);
        status["status"]["conditions"][0]["lastHeartbeatTime"] =
            humantime::format_rfc3339_seconds(time).to_string().into();
        let path = format!("{}/status", site.node());
        let beat = version(&site.local.put(&path, &status).ok());
        assert!(beat > version(&status));
        reads
            .iter()
            .for_each(|path| drop(site.local.get(path).ok()));
    };
    await_check_passes(&site);
    await_condition(&site, "True", "autonomy enabled successfully");
    eventually("the agent has said all about the Node", || {
        let node = site.admin.get(&site.node()).text();
        node.contains(r#"check":"pass""#)
    });
    (0..3).for_each(round);

    let pods = site.local.get(&site.pods()).ok();
    let from = format!("allowWatchBookmarks=true&{}", after(&pods));
    let limit = format!("{from}&timeoutSeconds={}", span.as_secs().max(1));
    let mut watch = site
        .local
        .timeout(span + RENEWAL * 6)
        .watch(&site.pods(), &limit);
    let bookmarks = thread::spawn(move || watch.rest().len());
    // Leases are never stored, and the refusal shows in the trace.
    let mark = |name: &str| site.local.get(&format!("{LEASES}/{name}")).refused(404);
    mark("idle-begins");
    let (began, mut rounds) = (Instant::now(), 0);
    while rounds < 20 || began.elapsed() < span {
        round(3 + rounds);
        rounds += 1;
        // The pace is what is being played here.
        thread::sleep((RENEWAL * rounds).min(span).saturating_sub(began.elapsed()));
    }
    let (bookmarks, lasted) = (bookmarks.join().unwrap(), began.elapsed());
    mark("idle-ends");

    let steps = tracer.finish(&mut site.agent);
    let place = |name: &str| {
        let says = |step: &Step| matches!(step, Step::Output(text) if text.contains(name));
        steps.iter().position(says).unwrap()
    };
    let (mut bytes, mut syncs) = (0, 0);
    for step in &steps[place("idle-begins")..place("idle-ends")] {
        match step {
            Step::Write(_, _, data) => bytes += data.len() as u64,
            Step::Sync(..) => syncs += 1,
            _ => {}
        }
    }
    let figures = format!(
        "{rounds} rounds and {bookmarks} bookmarks in {lasted:.0?}: {bytes} bytes, {syncs} syncs"
    );
    println!("{figures}");
    // When the node was last online is noted hourly.
    let hours = span.as_secs().div_ceil(3600);
    assert!(
        syncs <= 2 * hours && bytes <= hours * (128 << 10),
        "{figures}"
    );
}
