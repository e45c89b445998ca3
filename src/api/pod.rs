//! What several parts read of a pod.

use std::time::SystemTime;

use serde_json::Value;

use super::object::items;

pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    items(spec, "/initContainers").chain(items(spec, "/containers"))
}

pub fn holds(status: &Value, condition: &str) -> bool {
    items(status, "/conditions").any(|each| each["type"] == condition && each["status"] == "True")
}

pub fn has_ended(status: &Value) -> bool {
    matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"))
}

pub fn container_statuses(status: &Value) -> impl Iterator<Item = &Value> {
    items(status, "/initContainerStatuses").chain(items(status, "/containerStatuses"))
}

/// When a container started, in seconds since 1970, if it is in this state.
pub fn started(container: &Value, state: &str) -> Option<u64> {
    let time = humantime::parse_rfc3339(container["state"][state]["startedAt"].as_str()?).ok()?;
    Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
}
