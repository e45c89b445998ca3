//! A thousand nodes that fall silent at once.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::objects::{items, name, taints};
use crate::harness::wait::within;
use crate::plane::{Options, Plane};

#[test]
fn a_thousand_silent_nodes_are_all_marked_and_a_live_one_is_not() {
    let plane = Plane::start(Options::node_lifecycle());
    let live = plane.node("live");
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    for number in 0..1000 {
        let node = json!({"metadata": {"name": format!("silent-{number}")}, "status": status});
        plane.admin.post("/api/v1/nodes", &node).ok();
    }
    let start = Instant::now();
    let controller = plane.controller(&[]);
    let limit = Duration::from_secs(300);
    within(limit, "all have been marked Unknown", || {
        controller.log().matches("is silent").count() == 1000
    });
    let count = |taint: &str| {
        let nodes = plane.admin.get("/api/v1/nodes").ok();
        let tainted = items(&nodes)
            .iter()
            .filter(|node| taints(node).iter().any(|t| t.ends_with(taint)));
        tainted
            .inspect(|node| assert_ne!(name(node), "live"))
            .count()
    };
    within(limit, "all are tainted", || {
        count("unreachable:NoSchedule") == 1000
    });
    println!("marked and tainted in {:?}", start.elapsed());
    // The zone is large and unhealthy: one node at once, then one every 100 s.
    assert!(count("NoExecute") as u64 <= 1 + start.elapsed().as_secs() / 100);
    assert_eq!(live.condition("Ready")["status"], "True");
}
