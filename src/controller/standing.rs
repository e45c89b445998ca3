//! Whether a node's pods must be protected at this moment. Pure.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::node::{Node, Truth};
use super::pod::Pod;
use super::verdict::cache_failed;
use crate::policy::{Autonomy, OFFLINE_LEASES};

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

/// When its site's witnesses ended a dead node's autonomy, in RFC 3339.
pub const EARLY_END: &str = "holdfast/early-end";

/// The request, unless `--require-grant` refuses it.
fn requested(node: &Node, require_grant: bool) -> Autonomy {
    if require_grant && cache_failed(node) {
        return Autonomy::No;
    }
    node.request().unwrap_or_default()
}

/// An [`EARLY_END`] from another silence than this one does not count.
pub fn early_end(node: &Node) -> Option<Timestamp> {
    let end = node.annotation(EARLY_END)?.parse().ok()?;
    (silent_since(node)? < end).then_some(end)
}

pub fn granted(node: &Node, require_grant: bool) -> Autonomy {
    let lasted =
        (early_end(node).zip(silent_since(node))).map(|(end, since)| end.duration_since(since));
    let lasted = lasted.map(|it| Duration::from_secs(it.as_secs().unsigned_abs().max(1)));
    requested(node, require_grant).min(lasted.map_or(Autonomy::Forever, Autonomy::For))
}

/// A pod may only ask for less. One that keeps its Leases offline counts on the whole duration.
pub fn granted_to(pod: &Pod, node: &Node, require_grant: bool) -> Autonomy {
    let of_node = match pod.annotation(OFFLINE_LEASES) {
        Some("true") => requested(node, require_grant),
        _ => granted(node, require_grant),
    };
    of_node.min(pod.request().unwrap_or(Autonomy::Forever))
}

pub fn standing(node: &Node, require_grant: bool, now: Timestamp) -> Standing {
    standing_with(granted(node, require_grant), node, now)
}

pub fn standing_with(autonomy: Autonomy, node: &Node, now: Timestamp) -> Standing {
    match (autonomy, silent_since(node)) {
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

/// Whether a lifecycle controller must leave this pod Ready. The answer is the same for the
/// Node from just before it was marked Unknown as for the one from just after.
pub fn holds(pod: &Pod, node: &Node, require_grant: bool, now: Timestamp) -> bool {
    matches!(
        standing_with(granted_to(pod, node, require_grant), node, now),
        Standing::Healthy | Standing::Held { .. }
    )
}

/// If it is silent: since when it has not been Ready.
pub fn silent_since(node: &Node) -> Option<Timestamp> {
    let outage = node.history.outage.as_ref()?;
    (node.ready() == Some(Truth::Unknown)).then_some(outage.began)
}

pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}
