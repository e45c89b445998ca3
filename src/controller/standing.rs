//! What a node is owed at this moment. Pure.
//!
//! The times on a silent Node were written in the cloud, so the node's own clock plays no part.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::node::{Node, Truth};
use crate::policy::{self, Autonomy};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Autonomy was not requested, or was refused.
    Ordinary,
    /// It reports as Ready, or has yet to report.
    Healthy,
    /// It is silent, and its time is not up. `None` is for ever.
    Held { until: Option<Timestamp> },
    /// It has been silent for too long.
    Lapsed,
    /// It still reports, as not Ready.
    Faulty,
}

/// The request, unless `--require-grant` refuses it.
pub fn granted(node: &Node, require_grant: bool) -> Autonomy {
    let cache_failed = node
        .condition(policy::CONDITION)
        .is_some_and(|c| c.reason == policy::REASON_CACHE_FAILED);
    if require_grant && cache_failed {
        return Autonomy::No;
    }
    node.request().unwrap_or_default()
}

pub fn standing(node: &Node, require_grant: bool, now: Timestamp) -> Standing {
    match (granted(node, require_grant), silent_since(node)) {
        (Autonomy::No, _) => Standing::Ordinary,
        (_, None) if node.ready() == Some(Truth::False) => Standing::Faulty,
        (_, None) => Standing::Healthy,
        (Autonomy::Forever, Some(_)) => Standing::Held { until: None },
        (Autonomy::For(duration), Some(since)) => match after(since, duration) {
            end if now < end => Standing::Held { until: Some(end) },
            _ => Standing::Lapsed,
        },
    }
}

/// Whether a lifecycle controller must leave this node's pods Ready. The answer is the same for the
/// Node from just before it was marked Unknown as for the one from just after.
pub fn holds(node: &Node, require_grant: bool, now: Timestamp) -> bool {
    matches!(
        standing(node, require_grant, now),
        Standing::Healthy | Standing::Held { .. }
    )
}

/// When its Ready condition became Unknown, if it is.
pub fn silent_since(node: &Node) -> Option<Timestamp> {
    let ready = node
        .condition("Ready")
        .filter(|ready| ready.status == Truth::Unknown)?;
    Some((ready.last_transition_time.as_ref()).map_or(node.created, |time| time.0))
}

pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}
