//! The label and the annotations that the controller keeps on a Node. Pure.

use serde_json::{Value, json};

use crate::controller::history::{OUTAGE, TAINTED_SINCE};
use crate::controller::node::{Node, Truth};
use crate::policy::{self, Autonomy, GRANT, POLICY_DURATION};

/// How far a node's pods are from what they should be.
#[derive(Clone, Copy, PartialEq)]
pub enum Pods {
    UpToDate,
    BeingUpdated,
    CannotBeUpdated,
}

pub fn is_requested(node: &Node) -> bool {
    node.request().unwrap_or_default() != Autonomy::No
}

/// The request has gone and its label has not. The label goes last, so this outlives a restart.
pub fn is_being_withdrawn(node: &Node) -> bool {
    !is_requested(node) && node.label(GRANT).is_some()
}

pub fn has_marked_node(node: &Node) -> bool {
    node.label(GRANT).is_some()
        || [POLICY_DURATION, OUTAGE, TAINTED_SINCE]
            .iter()
            .any(|key| node.annotation(key).is_some())
}

/// A merge patch, unless the marks are right.
pub fn patch(node: &Node, pods: Pods) -> Option<Value> {
    let requested = is_requested(node);
    let proven = (node.condition(policy::CONDITION)).is_some_and(|c| c.status == Truth::True);
    let grant = match pods {
        _ if !requested => None,
        Pods::UpToDate if proven => Some("true"),
        Pods::BeingUpdated if proven => node.label(GRANT),
        _ => Some("false"),
    };
    let outage = node.history.record().filter(|_| requested);
    let tainted = (node.history.outage.as_ref().filter(|_| requested))
        .and_then(|outage| Some(outage.tainted?.to_string()));
    let right = node.label(GRANT) == grant
        && node.annotation(POLICY_DURATION) == node.policy.as_deref()
        && node.annotation(OUTAGE) == outage.as_deref()
        && node.annotation(TAINTED_SINCE) == tainted.as_deref();
    (!right).then(|| {
        json!({"metadata": {
            "resourceVersion": node.resource_version,
            "labels": {GRANT: grant},
            "annotations": {POLICY_DURATION: node.policy, OUTAGE: outage, TAINTED_SINCE: tainted},
        }})
    })
}
