//! What to write to a Node or a Pod. Pure.
//!
//! Every patch names the version that it was worked out from, so a stale cache gets a 409.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::controller::node::{NO_EXECUTE, NOT_READY, Node, Taint, Truth, UNREACHABLE};
use crate::controller::pod::Pod;

const NO_SCHEDULE: &str = "NoSchedule";
const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
/// Conditions that keep new pods away while they are True.
const PRESSURES: [(&str, &str); 4] = [
    ("MemoryPressure", "node.kubernetes.io/memory-pressure"),
    ("DiskPressure", "node.kubernetes.io/disk-pressure"),
    ("PIDPressure", "node.kubernetes.io/pid-pressure"),
    (
        "NetworkUnavailable",
        "node.kubernetes.io/network-unavailable",
    ),
];
/// The conditions that only kubelet can vouch for.
const REPORTED: [&str; 4] = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];
const BETA_LABELS: [(&str, &str); 2] = [
    ("kubernetes.io/os", "beta.kubernetes.io/os"),
    ("kubernetes.io/arch", "beta.kubernetes.io/arch"),
];

/// Whether one of our NoExecute taints is on it.
pub fn is_evicting(node: &Node) -> bool {
    (node.taints.iter()).any(|taint| taint.effect == NO_EXECUTE && is_ours(taint))
}

pub fn is_ours(taint: &Taint) -> bool {
    let key = taint.key.as_str();
    let of_readiness = key == NOT_READY || key == UNREACHABLE;
    match taint.effect.as_str() {
        NO_EXECUTE => of_readiness,
        NO_SCHEDULE => {
            of_readiness || key == UNSCHEDULABLE || PRESSURES.iter().any(|(_, own)| *own == key)
        }
        _ => false,
    }
}

/// Its taints, if they must change. `evict` says whether it may have a NoExecute one while it is
/// not Ready. A taint that stays is not touched, since its pods' eviction timers hang on it.
fn taints(node: &Node, evict: bool, now: Timestamp) -> Option<Vec<Taint>> {
    let unready = match node.ready() {
        Some(Truth::False) => Some(NOT_READY),
        Some(Truth::Unknown) => Some(UNREACHABLE),
        Some(Truth::True) | None => None,
    };
    let pressures = PRESSURES
        .iter()
        .filter(|(name, _)| {
            node.condition(name)
                .is_some_and(|c| c.status == Truth::True)
        })
        .map(|(_, key)| *key);
    let mut missing: Vec<_> = (unready.into_iter().chain(pressures))
        .chain(node.unschedulable.then_some(UNSCHEDULABLE))
        .map(|key| (key, NO_SCHEDULE))
        .chain(unready.filter(|_| evict).map(|key| (key, NO_EXECUTE)))
        .collect();

    let mut kept = Vec::new();
    for taint in &node.taints {
        let same = |(key, effect): &(&str, &str)| taint.key == *key && taint.effect == *effect;
        let wanted = missing.iter().position(same).map(|at| missing.remove(at));
        // Without a Ready condition nothing says that the node has recovered.
        let undecided = evict && node.ready().is_none() && taint.effect == NO_EXECUTE;
        if wanted.is_some() || undecided || !is_ours(taint) {
            kept.push(taint);
        }
    }
    if missing.is_empty() && kept.len() == node.taints.len() {
        return None;
    }
    let added = missing.into_iter().map(|(key, effect)| Taint {
        key: key.to_owned(),
        value: String::new(),
        effect: effect.to_owned(),
        time_added: Some(format!("{now:.0}")),
    });
    Some(kept.into_iter().cloned().chain(added).collect())
}

/// A merge patch for its taints and beta labels, if any is wrong.
pub fn taints_and_labels(node: &Node, evict: bool, now: Timestamp) -> Option<Value> {
    let taints = taints(node, evict, now);
    let labels: Vec<_> = BETA_LABELS
        .iter()
        .filter_map(|(stable, beta)| Some((*beta, node.label(stable)?)))
        .filter(|(beta, value)| node.label(beta) != Some(value))
        .collect();
    if taints.is_none() && labels.is_empty() {
        return None;
    }
    let mut patch = json!({"metadata": {"resourceVersion": node.resource_version}});
    for (key, value) in labels {
        patch["metadata"]["labels"][key] = value.into();
    }
    if let Some(taints) = taints {
        patch["spec"] = json!({"taints": taints});
    }
    Some(patch)
}

/// A strategic patch for the status of a silent node.
pub fn unknown(node: &Node, now: Timestamp) -> Value {
    let change = |name: &str| match node.condition(name) {
        Some(condition) if condition.status == Truth::Unknown => None,
        Some(_) => Some(json!({
            "type": name,
            "status": "Unknown",
            "reason": "NodeStatusUnknown",
            "message": "Kubelet stopped posting node status.",
            "lastTransitionTime": Time(now),
        })),
        None => Some(json!({
            "type": name,
            "status": "Unknown",
            "reason": "NodeStatusNeverUpdated",
            "message": "Kubelet never posted node status.",
            "lastHeartbeatTime": Time(node.created),
            "lastTransitionTime": Time(now),
        })),
    };
    json!({
        "metadata": {"resourceVersion": node.resource_version},
        "status": {"conditions": REPORTED.into_iter().filter_map(change).collect::<Vec<_>>()},
    })
}

/// A strategic patch for the status of a pod on a silent node. It gives no reason, which is how
/// the mark is told from kubelet's verdict.
pub fn not_ready(pod: &Pod, now: Timestamp) -> Option<Value> {
    pod.ready.filter(|ready| *ready != Truth::False)?;
    Some(json!({
        "metadata": {"resourceVersion": pod.resource_version},
        "status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": Time(now)}]},
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_000_000, 0);

    fn node(ready: Option<&str>, taints: &[(&str, &str)]) -> Node {
        let taints = (taints.iter()).map(|(key, effect)| json!({"key": key, "effect": effect}));
        let ready = ready.map(|status| json!({"type": "Ready", "status": status}));
        serde_json::from_value(json!({
            "spec": {"taints": Vec::from_iter(taints)},
            "status": {"conditions": Vec::from_iter(ready)},
        }))
        .unwrap()
    }

    #[test]
    fn a_node_with_the_right_taints_is_not_written() {
        let both = [(UNREACHABLE, NO_EXECUTE), (UNREACHABLE, NO_SCHEDULE)];
        assert_eq!(
            taints_and_labels(&node(Some("Unknown"), &both), true, NOW),
            None
        );
    }

    #[test]
    fn taints_follow_ready_in_one_write_and_those_of_others_stay() {
        let before = [
            (UNREACHABLE, NO_EXECUTE),
            (UNREACHABLE, "PreferNoSchedule"),
            (UNREACHABLE, NO_SCHEDULE),
            ("example.com/own", NO_EXECUTE),
        ];
        let (others, new) = (
            [before[1], before[3]],
            [(NOT_READY, NO_SCHEDULE), (NOT_READY, NO_EXECUTE)],
        );
        for (ready, evict, expected) in [
            (Some("True"), true, others.to_vec()),
            (Some("False"), true, [others, new].concat()),
            (Some("Unknown"), false, before[1..].to_vec()),
            (None, true, vec![before[0], before[1], before[3]]),
        ] {
            let after = taints(&node(ready, &before), evict, NOW).unwrap();
            let after: Vec<_> = after.iter().map(|t| (&*t.key, &*t.effect)).collect();
            assert_eq!(after, expected, "{ready:?}");
        }
    }
}
