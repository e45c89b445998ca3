//! Whether names would resolve on a node that is on its own.

use std::sync::Arc;

use serde_json::Value;

use super::Finding;
use crate::api::object;
use crate::api::path::Resource;
use crate::cache::{Cache, recall};
use crate::node::Pod;

/// The name that every distribution keeps, whatever serves it.
const SERVICE: (&str, &str) = ("kube-system", "kube-dns");

pub async fn obstacle(cache: &Cache, pods: &[Arc<Pod>]) -> Option<Finding> {
    let (namespace, name) = SERVICE;
    pods.iter().find(|pod| pod.uses_cluster_dns)?;
    let service = recall::stored_object(cache, Resource::services(), namespace, name);
    let service: Value = serde_json::from_slice(service.await?.body()).ok()?;
    let selector = service["spec"].get("selector")?;
    let serves = |pod: &Arc<Pod>| {
        pod.is_selected_by(namespace, selector)
            || pod.local_service() == Some(object::key(namespace, name))
    };
    let problem =
        "cluster DNS has no endpoint on this node, so offline no name resolves in its pods";
    let fix = "run CoreDNS on every edge node; the chart does with dns.enabled=true";
    (!pods.iter().any(serves)).then(|| Finding::new("dns", problem, fix))
}
