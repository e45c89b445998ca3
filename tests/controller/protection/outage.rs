//! Nodes that fall silent, or report a fault, under a controller that keeps running.

use serde_json::json;

use super::cloud::{
    Cloud, DURATION, await_seconds, between, cut, evicted_after, grant, of_daemon_set, serving,
};
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::{FakePod, tolerating};
use crate::harness::objects::{condition, items, now};
use crate::harness::wait::eventually;
use crate::plane::unique;

#[test]
fn pods_outlast_an_outage_that_drains_an_ordinary_node() {
    let cloud = Cloud::shared();
    let (edge, ordinary) = (cloud.edge("0"), cloud.plane.node(&unique("ordinary")));
    // Without --require-grant, protection follows the annotation alone.
    edge.report("Autonomy", "Unknown", "cache failed");
    let set = json!({"metadata": {"labels": {"set": edge.name}}});
    let (replica, impatient) = (serving(&edge, &set), serving(&edge, &tolerating(1)));
    let mut template = set.clone();
    template["spec"] = json!({"containers": [{"name": "main", "image": "none"}]});
    let replica_set = json!({
        "metadata": {"name": edge.name},
        "spec": {"selector": {"matchLabels": {"set": edge.name}}, "template": template},
    });
    let admin = &cloud.plane.admin;
    admin
        .post("/apis/apps/v1/namespaces/default/replicasets", &replica_set)
        .ok();
    let replicas = || {
        items(
            &admin
                .get(&format!("/api/v1/pods?labelSelector=set={}", edge.name))
                .ok(),
        )
        .len()
    };
    let unprotected = serving(&ordinary, &tolerating(5));
    await_seconds(&replica, None);
    await_seconds(&impatient, None);
    let start = impatient.get();

    ordinary.fall_silent();
    cut(&edge);
    evicted_after(&unprotected, &cut(&ordinary));
    assert!(!unprotected.ready() && grant(&ordinary).is_none());
    assert!(replica.in_service() && impatient.in_service());

    edge.resume();
    eventually("the taints are gone", || edge.taints().is_empty());
    for pod in [&replica, &impatient] {
        assert!(cloud.stayed_ready(pod, &start) && !pod.evicted());
    }
    assert_eq!(replicas(), 1);

    edge.annotate(DURATION, Some("1s"));
    cut(&edge);
    eventually("a replacement is created", || replicas() == 2);
}

#[test]
fn pods_stay_in_service_until_the_duration_ends_even_those_that_are_never_evicted() {
    let cloud = Cloud::shared();
    let edge = cloud.edge("12s");
    let mirror = json!({
        "metadata": {"annotations": {"kubernetes.io/config.mirror": "hash"}},
        "spec": {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]},
    });
    let movable = serving(&edge, &tolerating(2));
    let pinned = [serving(&edge, &of_daemon_set()), serving(&edge, &mirror)];
    await_seconds(&movable, Some(12));

    let tainted = cut(&edge);
    assert!(evicted_after(&movable, &tainted) >= 12);
    let silent = edge.condition("Ready")["lastTransitionTime"].clone();
    for pod in &pinned {
        eventually("the pod has left its Service", || !pod.in_service());
        let ready = condition(&pod.get(), "Ready").clone();
        assert_eq!(ready["reason"], "AutonomyEnded");
        assert!(
            (12..22).contains(&between(&silent, &ready["lastTransitionTime"])),
            "{ready}"
        );
        assert!(!pod.evicted());
    }
    assert_eq!(cloud.events(&edge.name, "AutonomyEnded").len(), 1);

    edge.annotate(DURATION, Some("1h"));
    eventually("more time brings them back", || {
        pinned.iter().all(|pod| pod.in_service())
    });
    assert!(!movable.in_service());
}

#[test]
fn a_duration_lengthened_in_mid_outage_puts_eviction_off() {
    let edge = Cloud::shared().edge("12s");
    let pod = serving(&edge, &json!({}));
    await_seconds(&pod, Some(12));
    let tainted = cut(&edge);
    edge.annotate(DURATION, Some("20s"));
    let evicted = evicted_after(&pod, &tainted);
    assert!((20..30).contains(&evicted), "{evicted}");
}

#[test]
fn a_duration_shortened_in_mid_outage_brings_eviction_forward() {
    let edges = ["1h", "0"].map(|duration| Cloud::shared().edge(duration));
    let pods = edges.each_ref().map(|edge| serving(edge, &json!({})));
    await_seconds(&pods[0], Some(3600));
    await_seconds(&pods[1], None);
    edges[1].fall_silent();
    let tainted = edges.each_ref().map(cut);
    for edge in &edges {
        edge.annotate(DURATION, Some("8s"));
    }
    for (pod, tainted) in pods.iter().zip(&tainted) {
        let evicted = evicted_after(pod, tainted);
        assert!((8..21).contains(&evicted), "{evicted}");
    }
}

#[test]
fn withdrawing_in_mid_outage_ends_the_hold_and_restarts_the_pods_own_time() {
    let edge = Cloud::shared().edge("1h");
    let (pod, daemon) = (
        serving(&edge, &tolerating(2)),
        serving(&edge, &of_daemon_set()),
    );
    await_seconds(&pod, Some(3600));
    let tainted = cut(&edge);
    edge.annotate(DURATION, None);
    eventually("the hold ends", || !daemon.in_service());
    evicted_after(&pod, &tainted);
    assert_eq!(pod.toleration_seconds(), [Some(2); 2]);
    assert_eq!(grant(&edge), None);
}

#[test]
fn a_node_that_returns_has_its_whole_duration_for_the_next_outage() {
    let edge = Cloud::shared().edge("1h");
    let pod = serving(&edge, &json!({}));
    await_seconds(&pod, Some(3600));
    cut(&edge);
    edge.annotate(DURATION, Some("2h"));
    eventually("the pod has what remains of two hours", || {
        matches!(pod.toleration_seconds(), [Some(7000..7200), _])
    });
    edge.resume();
    await_seconds(&pod, Some(7200));
    assert!(pod.in_service() && !pod.evicted());
}

#[test]
fn a_faulty_nodes_pods_leave_their_services_and_are_evicted_after_their_own_time() {
    let cloud = Cloud::shared();
    let edges = [cloud.edge("1h"), cloud.edge("1h")];
    let pods = edges.each_ref().map(|edge| serving(edge, &tolerating(3)));
    let daemon = serving(&edges[0], &of_daemon_set());
    pods.iter().for_each(|pod| await_seconds(pod, Some(3600)));

    // The second comes back broken, with the long timer already running.
    cut(&edges[1]);
    let faulty = json!(now());
    eventually("both pods are evicted", || {
        // A status report is a heartbeat too.
        edges.iter().for_each(FakeNode::report_not_ready);
        pods.iter().all(FakePod::evicted)
    });
    for (edge, pod) in edges.iter().zip(&pods) {
        assert!(evicted_after(pod, &faulty) >= 3);
        assert_eq!(condition(&pod.get(), "Ready")["reason"], "NodeFaulty");
        assert_eq!(cloud.events(&edge.name, "NodeFaulty")[0]["type"], "Warning");
    }
    eventually("the DaemonSet's pod has left its Service", || {
        !daemon.in_service()
    });
}

#[test]
fn a_pod_that_fails_its_probe_gets_no_traffic_before_or_during_an_outage() {
    let cloud = Cloud::shared();
    let edge = cloud.edge("0");
    let failing = serving(&edge, &json!({}));
    failing.report_ready(false);
    eventually("the pod has left its Service", || !failing.in_service());

    // Once this one is repaired, the reconciler has been over the node's pods.
    let witness = serving(&edge, &json!({}));
    cut(&edge);
    witness.report(&json!({"conditions": [{"type": "Ready", "status": "False"}]}));
    eventually("the witness is Ready again", || witness.ready());
    cloud.events(&edge.name, "AutonomyHolding");
    assert!(!failing.ready() && !failing.in_service());
}
