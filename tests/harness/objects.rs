//! Small Kubernetes objects, and the fields of them that tests look at.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

pub const DURATION: &str = "node.openyurt.io/autonomy-duration";

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list["items"].as_array().expect("a list")
}

#[track_caller]
pub fn names(list: &Value) -> Vec<&str> {
    items(list).iter().map(name).collect()
}

#[track_caller]
pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"]
        .as_str()
        .expect("a resourceVersion")
        .parse()
        .unwrap()
}

/// The parameter that resumes a watch after this list or object.
#[track_caller]
pub fn after(object: &Value) -> String {
    format!("resourceVersion={}", version(object))
}

/// The elements of a field that may be absent.
fn each(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// A Node's or a pod's condition, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    each(&object["status"]["conditions"])
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

/// Each as `key:effect`, sorted.
pub fn taints(node: &Value) -> Vec<String> {
    let mut taints: Vec<_> = each(&node["spec"]["taints"])
        .map(|taint| {
            ["key", "effect"]
                .map(|field| taint[field].as_str().unwrap())
                .join(":")
        })
        .collect();
    taints.sort();
    taints
}

/// `None` is for ever. The pod must have the toleration.
#[track_caller]
pub fn toleration_seconds(pod: &Value, key: &str) -> Option<i64> {
    let toleration = each(&pod["spec"]["tolerations"])
        .find(|toleration| toleration["key"] == key && toleration["effect"] == "NoExecute");
    toleration.expect(key)["tolerationSeconds"].as_i64()
}

/// The names of the pods that a list of EndpointSlices sends traffic to.
pub fn ready_endpoints(slices: &Value) -> Vec<&str> {
    items(slices)
        .iter()
        .flat_map(|slice| each(&slice["endpoints"]))
        .filter(|endpoint| endpoint["conditions"]["ready"] == true)
        .filter_map(|endpoint| endpoint["targetRef"]["name"].as_str())
        .collect()
}

/// As a condition's times are written.
pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Text that lz4 cannot shrink, and gzip only by a quarter.
pub fn noise(length: usize) -> String {
    let mut bytes = vec![0; length * 3 / 4];
    fastrand::fill(&mut bytes);
    BASE64_STANDARD.encode(bytes)
}

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub fn config_map(name: &str, value: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"value": value}})
}

pub fn secret(name: &str, value: &str) -> Value {
    json!({"metadata": {"name": name}, "stringData": {"value": value}})
}

pub fn lease(name: &str, holder: &str) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name},
        "spec": {"holderIdentity": holder, "leaseDurationSeconds": 40},
    })
}

/// Defines `widgets` in a group.
pub fn widget_definition(group: &str, served: bool) -> Value {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": "widgets", "kind": "Widget"},
            "versions": [{"name": "v1", "served": served, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}
