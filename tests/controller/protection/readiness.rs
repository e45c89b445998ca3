//! Which of a held node's pods are in their Services.

use serde_json::json;

use super::cloud::{Cloud, await_seconds, cut, in_both_modes, serving};
use crate::harness::objects::{condition, items, name};
use crate::harness::wait::eventually;

#[test]
fn no_pod_is_marked_on_a_node_that_returns_while_its_pods_are_being_marked() {
    const PODS: usize = 100;
    let cloud = Cloud::shared();
    let (admin, edge) = (&cloud.plane.admin, cloud.edge("1h"));
    let pods = Vec::from_iter((0..PODS).map(|n| edge.pod(&format!("{}-{n}", edge.name))));
    pods.iter().for_each(|pod| await_seconds(pod, Some(3600)));

    edge.fall_silent();
    eventually("the node is Unknown", || {
        edge.condition("Ready")["status"] == "Unknown"
    });
    edge.resume();
    eventually("Kubernetes has been through the pods", || {
        let marks = admin
            .get("/api/v1/events?fieldSelector=reason=NodeNotReady")
            .ok();
        let ours = |event: &&_| name(event).starts_with(&format!("{}-", edge.name));
        items(&marks).iter().filter(ours).count() >= PODS
    });
    assert_eq!(pods.iter().filter(|pod| !pod.ready()).count(), 0);
}

#[test]
fn a_held_pod_is_in_service_if_its_nodes_last_word_was_ready_and_only_then() {
    in_both_modes(|cloud| {
        let [recovered, faulty] = ["1h"; 2].map(|duration| cloud.edge(duration));
        let pods = [&recovered, &faulty].map(|node| serving(node, &json!({})));
        for (node, pod) in [&recovered, &faulty].into_iter().zip(&pods) {
            node.report_not_ready();
            eventually("the pod is out", || !pod.in_service());
        }
        recovered.resume();
        faulty.fall_silent();
        cut(&recovered);
        cut(&faulty);
        eventually("the pod is in its Service", || pods[0].in_service());
        eventually("the duration is back", || {
            matches!(pods[1].toleration_seconds(), [Some(3000..), _])
        });
        assert!(!pods[1].ready());
    });
}

#[test]
fn a_held_pod_follows_its_readiness_gate() {
    in_both_modes(|cloud| {
        let edge = cloud.edge("1h");
        let gated = json!({"spec": {"readinessGates": [{"conditionType": "example.com/gate"}]}});
        let pod = serving(&edge, &gated);
        let gate = |status| {
            pod.report(&json!({"conditions": [{"type": "example.com/gate", "status": status}]}));
        };
        gate("True");
        cut(&edge);
        assert!(pod.in_service());
        gate("False");
        eventually("the pod is out", || !pod.in_service());
        gate("True");
        eventually("the pod is in again", || pod.in_service());
    });
}

#[test]
fn a_held_pod_that_is_drained_stops_serving() {
    in_both_modes(|cloud| {
        let (admin, edge) = (&cloud.plane.admin, cloud.edge("1h"));
        let pod = serving(&edge, &json!({}));
        cut(&edge);
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
        admin
            .post(&format!("{}/eviction", pod.path), &eviction)
            .ok();
        let slices = format!(
            "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name={}",
            pod.name
        );
        eventually("the endpoint no longer serves", || {
            admin.get(&slices).ok()["items"][0]["endpoints"][0]["conditions"]["serving"] == false
        });
        assert_eq!(condition(&pod.get(), "Ready")["reason"], "Terminating");
    });
}
