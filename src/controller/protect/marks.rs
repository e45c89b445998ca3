//! The label and the annotation that the controller keeps on a Node. Pure.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::controller::node::{NO_EXECUTE, NOT_READY, Node, Taint, Truth, UNREACHABLE};
use crate::controller::standing::silent_since;
use crate::policy::{self, Autonomy};

const GRANT: &str = "node.autonomy.openyurt.io/status";
/// A lifecycle controller that restarts takes its taints off and puts new ones on.
const TAINTED_SINCE: &str = "holdfast/tainted-since";

pub fn is_outage_taint(taint: &Taint) -> bool {
    taint.effect == NO_EXECUTE && [NOT_READY, UNREACHABLE].contains(&taint.key.as_str())
}

/// When the node was first tainted in its present silence.
pub fn tainted_since(node: &Node) -> Option<Timestamp> {
    let silent = silent_since(node)?;
    let remembered = (node.annotation(TAINTED_SINCE))
        .and_then(|text| text.parse().ok())
        .filter(|since| *since >= silent);
    (node.taints.iter().filter(|taint| is_outage_taint(taint)))
        .map(|taint| (taint.time_added.as_ref()).map_or(silent, |added| added.0.max(silent)))
        .chain(remembered)
        .min()
}

pub fn is_requested(node: &Node) -> bool {
    node.request().unwrap_or_default() != Autonomy::No
}

/// The request has gone and its label has not. The label goes last, so this outlives a restart.
pub fn is_being_withdrawn(node: &Node) -> bool {
    !is_requested(node) && node.label(GRANT).is_some()
}

/// A merge patch, unless the marks are right.
pub fn patch(node: &Node) -> Option<Value> {
    let requested = is_requested(node);
    let proven = (node.condition(policy::CONDITION)).is_some_and(|c| c.status == Truth::True);
    let grant = requested.then_some(if proven { "true" } else { "false" });
    let since = (tainted_since(node).filter(|_| requested)).map(|since| since.to_string());
    (node.label(GRANT) != grant || node.annotation(TAINTED_SINCE) != since.as_deref()).then(|| {
        json!({"metadata": {
            "resourceVersion": node.resource_version,
            "labels": {GRANT: grant},
            "annotations": {TAINTED_SINCE: since},
        }})
    })
}
