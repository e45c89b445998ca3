//! Pods that the controller cannot update, or only slowly.

use std::time::Duration;

use serde_json::json;

use super::cloud::{Cloud, DURATION, await_seconds, cut, grant, in_both_modes};
use super::obstacles::{HANG_SECONDS, Obstacle, REFUSAL};
use crate::harness::chart::ACCOUNT;
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::FakePod;
use crate::harness::wait::{eventually, throughout, within};
use crate::plane::unique;

fn obstructed(cloud: &Cloud, node: &FakeNode, obstacle: Obstacle) -> FakePod {
    let pod = node.pod(&unique("obstructed"));
    cloud.obstacles().set(&pod, Some(obstacle));
    pod
}

#[test]
fn a_pod_that_cannot_be_updated_shows_in_the_label_an_event_and_a_metric_until_it_can() {
    in_both_modes(|cloud| {
        let node = cloud.plane.node(&unique("edge"));
        node.report("Autonomy", "True", "autonomy enabled successfully");
        let refused = obstructed(cloud, &node, Obstacle::Refusal);
        let other = node.pod(&unique("web"));
        node.annotate(DURATION, Some("72h"));
        await_seconds(&other, Some(259_200));
        eventually("the node is labelled", || grant(&node).is_some());
        assert_eq!(grant(&node).unwrap(), "false");

        let events = cloud.events(&node.name, "FailedPodUpdate");
        let message = events[0]["message"].as_str().unwrap();
        assert_eq!((events.len(), &events[0]["type"]), (1, &json!("Warning")));
        assert!(message.contains(&refused.name) && message.contains(REFUSAL));
        let counted =
            || (cloud.series(&node)).contains(&"holdfast_node_pods_not_updated{N} 1".into());
        assert!(counted());

        cloud.obstacles().set(&refused, None);
        eventually("the label is true", || grant(&node).unwrap() == "true");
        assert_eq!(refused.toleration_seconds(), [Some(259_200); 2]);
        assert!(!counted());
    });
}

#[test]
fn pods_behind_a_hung_webhook_do_not_hold_up_one_whose_time_is_running_out() {
    in_both_modes(|cloud| {
        let stuck = [(); 8].map(|()| cloud.plane.node(&unique("stuck")));
        let slow = stuck
            .each_ref()
            .map(|node| [(); 5].map(|()| obstructed(cloud, node, Obstacle::Hang)));
        let edge = cloud.edge("15s");
        let (pod, neighbour) = (edge.pod(&unique("web")), edge.pod(&unique("web")));
        await_seconds(&pod, Some(15));
        await_seconds(&neighbour, Some(15));
        cloud.obstacles().set(&neighbour, Some(Obstacle::Hang));

        // Silent, so that their writes are urgent too.
        stuck.iter().for_each(FakeNode::fall_silent);
        cut(&edge);
        for node in &stuck {
            node.annotate(DURATION, Some("1h"));
        }
        eventually("a write hangs for each", || {
            let requests = cloud.plane.cluster.requests_by(ACCOUNT);
            let written =
                |pod: &FakePod| requests.iter().any(|r| r["objectRef"]["name"] == *pod.name);
            slow.iter().all(|pods| pods.iter().any(written))
        });
        edge.annotate(DURATION, Some("1h"));
        // A node that is Ready has its turn too.
        await_seconds(&cloud.edge("1h").pod(&unique("web")), Some(3600));
        eventually("the pod that could not be updated goes", || {
            neighbour.evicted()
        });
        throughout(Duration::from_secs(2), "the other stays", || !pod.evicted());

        for pod in slow.iter().flatten() {
            cloud.obstacles().set(pod, None);
        }
    });
}

#[test]
fn pods_behind_a_hung_webhook_keep_no_other_in_service_on_a_dead_node() {
    in_both_modes(|cloud| {
        let [stuck, dead] = [(); 2].map(|()| cloud.plane.node(&unique("ordinary")));
        let slow = [(); 6].map(|()| obstructed(cloud, &stuck, Obstacle::Hang));
        let pod = dead.pod(&unique("web"));
        stuck.fall_silent();
        throughout(Duration::from_secs(3), "the pod is Ready", || pod.ready());
        cut(&dead);
        let limit = Duration::from_secs(3 * HANG_SECONDS);
        within(limit, "the pod is marked", || !pod.ready());
        for pod in &slow {
            cloud.obstacles().set(pod, None);
        }
    });
}
