//! Whether a pod's Ready condition must be turned, given its node's standing. Pure.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::marks::{is_being_withdrawn, is_requested};
use crate::controller::node::{Node, Truth};
use crate::controller::pod::Pod;
use crate::controller::standing::{Standing, after, silent_since};

/// How long a lifecycle controller has to mark the pods of a node that was refused, before we do.
const HEAD_START: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// Back to Ready: the webhook missed a call, or the hold began or was lengthened late.
    Restore,
    /// Back to Ready: the node's fault has passed, and it may fall silent before kubelet says so.
    NodeRecovered,
    HoldEnded,
    /// Before the node's, as the pod's annotation asks.
    OwnHoldEnded,
    NodeFaulty,
    /// What kubelet would do, if it could be told.
    GateClosed,
    Terminating,
}

impl Turn {
    pub fn takes_out(self) -> bool {
        !matches!(self, Self::Restore | Self::NodeRecovered)
    }

    /// Whether its cause is the node's, and not one pod's.
    pub fn is_for_node(self) -> bool {
        !matches!(
            self,
            Self::OwnHoldEnded | Self::GateClosed | Self::Terminating
        )
    }

    /// For the condition, and for the Node's event.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Restore => "AutonomyHolding",
            Self::NodeRecovered => "NodeRecovered",
            Self::HoldEnded | Self::OwnHoldEnded => "AutonomyEnded",
            Self::NodeFaulty => "NodeFaulty",
            Self::GateClosed => "ReadinessGateClosed",
            Self::Terminating => "Terminating",
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::Restore => "The node is silent, and within its autonomy duration",
            Self::NodeRecovered => "The node reports that it is Ready again",
            Self::HoldEnded => "The node is silent, and its autonomy has ended",
            Self::OwnHoldEnded => "The node is silent, and the pod's own autonomy has ended",
            Self::NodeFaulty => {
                "The node reports that it is not Ready, which autonomy does not cover"
            }
            Self::GateClosed => "The node is silent, and a readiness gate of the pod is not True",
            Self::Terminating => "The node is silent, and the pod is being deleted",
        }
    }
}

/// For an ordinary node that may have been held earlier in its silence: when its pods must be out.
/// A lifecycle controller marks pods only as a silence begins, so nobody else will.
pub fn released_at(node: &Node) -> Option<Timestamp> {
    let silent = silent_since(node)?;
    if is_being_withdrawn(node) {
        return Some(Timestamp::MIN);
    }
    is_requested(node).then(|| after(silent, HEAD_START))
}

pub fn turn(pod: &Pod, standing: Standing) -> Option<Turn> {
    let fit = pod.containers_ready && pod.gates_open && pod.running && !pod.terminating;
    let marked_for = |turn: Turn| *pod.ready_reason == *turn.reason();
    match (standing, pod.ready?) {
        (Standing::Lapsed, Truth::True) => Some(Turn::HoldEnded),
        (Standing::Faulty, Truth::True) => Some(Turn::NodeFaulty),
        (Standing::Held { .. }, Truth::True) if pod.terminating => Some(Turn::Terminating),
        (Standing::Held { .. }, Truth::True) if !pod.gates_open => Some(Turn::GateClosed),
        (Standing::Held { .. }, Truth::False) => {
            // kubelet always gives a reason of its own, and a lifecycle controller gives none.
            let ours = [Turn::HoldEnded, Turn::NodeFaulty, Turn::GateClosed];
            let marked = pod.ready_reason.is_empty() || ours.into_iter().any(marked_for);
            (marked && fit).then_some(Turn::Restore)
        }
        (Standing::Healthy, Truth::False) => {
            (marked_for(Turn::NodeFaulty) && fit).then_some(Turn::NodeRecovered)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HELD: Standing = Standing::Held { until: None };

    fn pod(ready: &str, reason: &str, containers: &str, gate: &str) -> Pod {
        serde_json::from_value(json!({
            "spec": {"readinessGates": [{"conditionType": "example.com/gate"}]},
            "status": {"phase": "Running", "conditions": [
                {"type": "Ready", "status": ready, "reason": reason},
                {"type": "ContainersReady", "status": containers},
                {"type": "example.com/gate", "status": gate},
            ]},
        }))
        .unwrap()
    }

    #[test]
    fn only_a_pod_that_was_marked_for_its_nodes_silence_is_restored() {
        for reason in ["", "AutonomyEnded"] {
            let marked = pod("False", reason, "True", "True");
            assert_eq!(turn(&marked, HELD), Some(Turn::Restore));
            for standing in [Standing::Healthy, Standing::Ordinary, Standing::Lapsed] {
                assert_eq!(turn(&marked, standing), None);
            }
            let terminating = Pod {
                terminating: true,
                ..marked.clone()
            };
            let finished = Pod {
                running: false,
                ..marked
            };
            assert_eq!(
                (turn(&terminating, HELD), turn(&finished, HELD)),
                (None, None)
            );
        }
        for unfit in [
            pod("False", "", "False", "True"),
            pod("False", "", "True", "False"),
            pod("False", "ReadinessGatesNotReady", "True", "True"),
            pod("False", "NodeFaulty", "False", "True"),
        ] {
            assert_eq!(turn(&unfit, HELD), None, "{unfit:?}");
        }
    }

    #[test]
    fn a_ready_pod_is_taken_out_only_when_time_is_up_or_its_node_is_faulty() {
        let ready = pod("True", "", "True", "True");
        assert_eq!(turn(&ready, Standing::Lapsed), Some(Turn::HoldEnded));
        assert_eq!(turn(&ready, Standing::Faulty), Some(Turn::NodeFaulty));
        for standing in [Standing::Healthy, Standing::Ordinary, HELD] {
            assert_eq!(turn(&ready, standing), None);
        }
    }
}
