//! Whether names would resolve on a node that is on its own.

use std::sync::Arc;

use serde_json::Value;

use super::Finding;
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::cache::{Cache, recall};
use crate::node::Pod;

/// The name that every distribution keeps, whatever serves it.
const SERVICE: (&str, &str) = ("kube-system", "kube-dns");

pub async fn warning(cache: &Cache, pods: &[Arc<Pod>]) -> Option<Finding> {
    let (namespace, name) = SERVICE;
    let service = recall::stored_object(cache, Resource::services(), namespace, name);
    let service: Value = serde_json::from_slice(service.await?.body()).ok()?;
    let selector = service["spec"]["selector"].as_object()?;
    let serves = |pod: &Arc<Pod>| {
        let labels: Value = serde_json::from_str(&pod.labels).unwrap_or_default();
        split_key(&pod.key).0 == namespace
            && selector.iter().all(|(key, value)| labels[key] == *value)
    };
    let problem =
        "cluster DNS has no endpoint on this node, so offline no name resolves in its pods";
    let fix = "run CoreDNS on every edge node; the chart does with dns.enabled=true";
    (!pods.iter().any(serves)).then(|| Finding::new("dns", problem, fix))
}
