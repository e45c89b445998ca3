//! What several parts read of a pod.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::object::items;

pub const TOKEN_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// What an EndpointSlice says of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reachability {
    /// None once it has ended.
    pub addresses: Vec<String>,
    #[serde(rename = "ready")]
    pub is_ready: bool,
}

impl Reachability {
    pub fn of(status: &Value) -> Self {
        let others = items(status, "/podIPs").map(|address| &address["ip"]);
        let all = [&status["podIP"]]
            .into_iter()
            .chain(others)
            .filter_map(Value::as_str);
        let held = all.filter(|address| !address.is_empty() && !has_ended(status));
        Self {
            addresses: held.map(String::from).collect(),
            is_ready: holds(status, "Ready"),
        }
    }
}

/// The first of the addresses that has a slice's `addressType`.
pub fn of_family<'a>(addresses: &'a [String], address_type: &Value) -> Option<&'a str> {
    let family = |address: &str| {
        if address.contains(':') {
            "IPv6"
        } else {
            "IPv4"
        }
    };
    let mut addresses = addresses.iter().map(String::as_str);
    addresses.find(|address| *address_type == family(address))
}

pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    items(spec, "/initContainers").chain(items(spec, "/containers"))
}

/// A container's command, its arguments and the values of its variables.
pub fn words(container: &Value) -> impl Iterator<Item = &str> {
    let values = items(container, "/env").map(|variable| &variable["value"]);
    let words = items(container, "/command").chain(items(container, "/args"));
    words.chain(values).filter_map(Value::as_str)
}

/// The one that kubectl takes if none is named.
pub fn default_container(pod: &Value) -> Option<&str> {
    let annotated = &pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"];
    let named = containers(&pod["spec"]).find(|it| it["name"] == *annotated);
    named.unwrap_or(&pod["spec"]["containers"][0])["name"].as_str()
}

/// Null if kubelet has reported none.
pub fn status_of<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let mut all =
        container_statuses(&pod["status"]).chain(items(pod, "/status/ephemeralContainerStatuses"));
    all.find(|it| it["name"] == container)
        .unwrap_or(&Value::Null)
}

/// By which kubelet and the runtime know it. That of a static pod is not its mirror's.
pub fn runtime_uid(pod: &Value) -> &str {
    let of_static = pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].as_str();
    of_static
        .or(pod["metadata"]["uid"].as_str())
        .unwrap_or_default()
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
    seconds_of(container["state"][state]["startedAt"].as_str()?)
}

/// Since 1970.
pub fn seconds_of(time: &str) -> Option<u64> {
    let time = super::time::parse(time)?;
    Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
}
