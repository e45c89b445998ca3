//! Ours with the stock controller switched off: eviction, autonomy, and losing the API server.

use std::fs;
use std::time::Instant;

use serde_json::json;

use crate::harness::fake_pod::tolerating;
use crate::harness::link::Link;
use crate::harness::objects::items;
use crate::harness::wait::{eventually, throughout};
use crate::plane::{GRACE, Options, Plane};

#[test]
fn only_a_dead_ordinary_node_loses_its_pods() {
    let plane = Plane::start(Options {
        // Taint eviction finds pods by an index that it leaves to others to build: the stock
        // lifecycle controller, or the DaemonSet one.
        controllers: vec!["replicaset-controller", "daemonset-controller"],
        ..Options::node_lifecycle()
    });
    let link = Link::to(plane.cluster.address);
    let mut controller = plane.replica();
    let mut kubeconfig = plane.release.account_kubeconfig();
    kubeconfig["clusters"][0]["cluster"]["server"] = link.url().into();
    fs::write(&controller.kubeconfig, kubeconfig.to_string()).unwrap();
    // With an election it would exit during the outage, which proves nothing.
    controller.flags.push("--leader-elect=false".into());
    controller.start();

    let [healthy, ordinary, autonomous] =
        ["healthy", "ordinary", "autonomous"].map(|name| plane.node_in_zone(name, name));
    autonomous.annotate("node.openyurt.io/autonomy-duration", Some("1h"));
    let toleration = 4;
    let moving = ordinary.pod_with("moving", &tolerating(toleration));
    let staying = autonomous.pod_with("staying", &tolerating(toleration));
    moving.expose();
    staying.expose();
    let labels = json!({"pod": "moving"});
    let template = json!({
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    });
    let set = json!({
        "metadata": {"name": "moving"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    plane
        .admin
        .post("/apis/apps/v1/namespaces/default/replicasets", &set)
        .ok();
    eventually("both pods serve, and one is protected", || {
        moving.in_service()
            && staying.in_service()
            && staying.toleration_seconds() == [Some(3600); 2]
    });

    let silenced = Instant::now();
    ordinary.fall_silent();
    autonomous.fall_silent();
    eventually("the ordinary pod leaves its Service", || {
        !moving.ready() && !moving.in_service()
    });
    eventually("it is evicted", || moving.evicted());
    // The last renewal was up to a second before the silence.
    assert!(silenced.elapsed().as_secs() >= GRACE.as_secs() + toleration - 1);
    eventually("it is replaced", || {
        items(
            &plane
                .admin
                .get("/api/v1/pods?labelSelector=pod=moving")
                .ok(),
        )
        .len()
            == 2
    });
    eventually("the autonomous node is tainted too", || {
        autonomous.taints().len() == 2
    });
    assert!(staying.ready() && staying.in_service() && !staying.evicted());
    assert!(
        plane
            .events("staying")
            .iter()
            .all(|event| event["reason"] != "NodeNotReady")
    );

    // As when the API server is down for everyone: no renewal arrives, for longer than the grace.
    let is_ready = || healthy.condition("Ready")["status"] == "True";
    link.reset();
    healthy.fall_silent();
    throughout(
        GRACE + GRACE / 4,
        "the node is Ready during the outage",
        is_ready,
    );
    let passes = || {
        controller
            .metric("node_collector_update_all_nodes_health_duration_seconds_count")
            .unwrap()
    };
    let before = passes();
    link.heal();
    eventually("the controller is back", || passes() >= before + 2.0);
    assert!(is_ready());
    eventually("a silence that it has witnessed counts", || !is_ready());

    let log = controller.log();
    assert!(!log.to_lowercase().contains("forbidden"), "{log}");
}
