//! A graceful shutdown ends every pod. Once the cloud has heard that, it replaces them, and a boot
//! without it finds none to start. So it hears only that they are not ready.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use crate::api::object::{items, mentions};
use crate::node::{Pod, RestartPolicy};
use crate::policy;

const DISRUPTION: &str = "DisruptionTarget";
/// In that condition's message. Its reason is the same for an eviction.
const BY_SHUTDOWN: &str = "imminent node shutdown";
/// A pod's end may be reported before the Node's shutdown is.
const HEAD_START: Duration = Duration::from_secs(30);

const REMEMBERED: Duration = Duration::from_secs(600);

/// When kubelet first reported each pod's end, by its UID. It repeats that every 10 s.
#[derive(Default)]
pub struct Ends(Mutex<HashMap<String, Instant>>);

impl Ends {
    /// An end that is no news, on a node that is not shutting down, is of a shutdown that was
    /// cancelled. kubelet starts no such pod again, so the cloud must replace it after all.
    pub fn is_news(&self, pod: &Pod) -> bool {
        let mut ends = self.0.lock();
        ends.retain(|_, first| first.elapsed() < REMEMBERED);
        ends.entry(pod.uid.clone())
            .or_insert_with(Instant::now)
            .elapsed()
            < HEAD_START
    }
}

/// Rules out nearly all patches cheaply.
pub fn may_end_a_pod(patch: &[u8]) -> bool {
    mentions(patch, BY_SHUTDOWN)
}

/// Whether the pod is to be here after the boot.
pub fn is_to_return(pod: &Pod, node: &Value) -> bool {
    policy::keeps_pods_at_shutdown(node)
        && pod.autonomy != Some(policy::Autonomy::No)
        && pod.restart_policy == RestartPolicy::Always
        && pod.starts_at_boot()
}

/// The patch of a pod's status without its end. `None` if no shutdown ended the pod.
pub fn without_end(patch: &[u8]) -> Option<Value> {
    let mut patch: Value = serde_json::from_slice(patch).ok()?;
    let disruption = items(&patch, "/status/conditions").find(|it| it["type"] == DISRUPTION)?;
    (disruption["message"].as_str()?.contains(BY_SHUTDOWN)).then_some(())?;

    let status = patch.get_mut("status")?.as_object_mut()?;
    for field in ["phase", "reason", "message"] {
        status.remove(field);
    }
    for list in ["conditions", "$setElementOrder/conditions"] {
        if let Some(Value::Array(conditions)) = status.get_mut(list) {
            conditions.retain(|condition| condition["type"] != DISRUPTION);
        }
    }
    Some(patch)
}
