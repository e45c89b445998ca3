//! When a pod goes, on a node whose story is more than one silence.

use std::time::{Duration, Instant};

use serde_json::json;

use super::cloud::{
    DURATION, MAINTENANCE, await_seconds, await_taint, between, cut, evicted_after, in_both_modes,
    serving,
};
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::{FakePod, NOT_READY, tolerating, toleration};
use crate::harness::objects::now;
use crate::harness::wait::eventually;
use crate::plane::unique;

#[test]
fn a_reboot_loop_puts_no_eviction_off_and_one_reboot_brings_none_on() {
    in_both_modes(|cloud| {
        // The first runs out of its duration, the second out of its pod's own time.
        let looping = [cloud.edge("20s"), cloud.edge("1h")];
        let pods = [
            looping[0].pod(&unique("web")),
            looping[1].pod_with(&unique("web"), &tolerating(12)),
        ];
        let returning = cloud.edge("1h");
        let survivor = returning.pod_with(&unique("web"), &tolerating(12));
        await_seconds(&pods[0], Some(20));
        await_seconds(&pods[1], Some(3600));
        await_seconds(&survivor, Some(3600));

        returning.fall_silent();
        looping.iter().for_each(FakeNode::fall_silent);
        let last_ready = json!(now());
        let mut booted = None::<Instant>;
        eventually("both pods are evicted", || {
            if booted.is_none_or(|booted| booted.elapsed() > Duration::from_secs(15)) {
                looping.iter().for_each(FakeNode::report_not_ready);
                booted = Some(Instant::now());
            }
            pods.iter().all(FakePod::evicted)
        });
        assert!(evicted_after(&pods[0], &last_ready) >= 20);
        assert!(evicted_after(&pods[1], &last_ready) >= 12);

        // It has been silent for longer than its pod's own time, and a boot begins as not Ready.
        returning.report_not_ready();
        await_taint(&returning, NOT_READY);
        eventually("the pod has its own time", || {
            matches!(survivor.toleration_seconds(), [Some(..=13), _])
        });
        returning.resume();
        await_seconds(&survivor, Some(3600));
        assert!(!survivor.evicted());
    });
}

#[test]
fn another_taint_evicts_a_held_pod_when_its_toleration_ends_unless_it_is_taken_off() {
    in_both_modes(|cloud| {
        let edges = ["1h", "0", "1h"].map(|duration| cloud.edge(duration));
        let pods = [(0, 5), (1, 5), (2, 15)].map(|(edge, seconds)| {
            let tolerations = [toleration(MAINTENANCE, Some(seconds))];
            edges[edge].pod_with(
                &unique("web"),
                &json!({"spec": {"tolerations": tolerations}}),
            )
        });
        await_seconds(&pods[2], Some(3600));
        edges.iter().for_each(FakeNode::fall_silent);
        let _ = edges.each_ref().map(cut);

        let tainted = json!(now());
        edges.iter().for_each(|edge| edge.taint(MAINTENANCE, true));
        for pod in &pods[..2] {
            let evicted = evicted_after(pod, &tainted);
            assert!((5..15).contains(&evicted), "{evicted}");
        }
        edges[2].taint(MAINTENANCE, false);
        eventually("the hold and the pod's own toleration are back", || {
            let own = pods[2].get()["spec"]["tolerations"][0]["tolerationSeconds"] == 15;
            own && matches!(pods[2].toleration_seconds(), [Some(3500..3600), _])
        });
        eventually("the taint's time has passed", || {
            between(&tainted, &json!(now())) > 18
        });
        assert!(!pods[2].evicted());
    });
}

#[test]
fn a_time_at_the_end_of_the_calendar_hides_no_node() {
    const END: &str = "9999-12-31T23:59:59Z";
    in_both_modes(|cloud| {
        let node = cloud.plane.node(&unique("edge"));
        let conditions = ["Ready", "example.com/Odd"].map(|kind| {
            json!({"type": kind, "status": "True", "lastHeartbeatTime": END, "lastTransitionTime": END})
        });
        let status = json!({"status": {"conditions": conditions}});
        node.kubelet()
            .patch(&format!("{}/status", node.path), &status)
            .ok();
        let taint = json!({"key": "odd", "effect": "PreferNoSchedule", "timeAdded": END});
        eventually("the first taint is gone", || node.taints().is_empty());
        node.patch(&json!({"spec": {"taints": [taint]}}));
        node.annotate(DURATION, Some("3s"));
        let pod = serving(&node, &json!({}));
        await_seconds(&pod, Some(3));

        assert!(evicted_after(&pod, &cut(&node)) >= 3);
        assert!(
            node.get()["spec"]["taints"]
                .as_array()
                .unwrap()
                .contains(&taint)
        );
    });
}

#[test]
fn a_node_that_shuts_down_keeps_its_pods_for_its_duration_but_out_of_their_services() {
    in_both_modes(|cloud| {
        let edge = cloud.edge("20s");
        let pod = serving(&edge, &tolerating(2));
        await_seconds(&pod, Some(20));
        edge.report("Ready", "False", "node is shutting down");
        let tainted = await_taint(&edge, NOT_READY);
        edge.fall_silent();
        eventually("the pod has left its Service", || !pod.in_service());
        let evicted = evicted_after(&pod, &tainted);
        assert!((20..32).contains(&evicted), "{evicted}");
    });
}
