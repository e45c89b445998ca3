//! Whether names would resolve on a node that is on its own.

use std::sync::Arc;

use serde_json::Value;

use super::Finding;
use crate::api::object;
use crate::api::path::Resource;
use crate::cache::{Cache, recall};
use crate::node::{Peers, Pod};
use crate::policy::site::Selectable;

/// The name that every distribution keeps, whatever serves it.
const SERVICE: (&str, &str) = ("kube-system", "kube-dns");

/// With whether it is an obstacle.
pub async fn finding(cache: &Cache, pods: &[Arc<Pod>], peers: &Peers) -> Option<(Finding, bool)> {
    let (namespace, name) = SERVICE;
    pods.iter().find(|pod| pod.uses_cluster_dns)?;
    let service = recall::stored_object(cache, Resource::services(), namespace, name);
    let service: Value = serde_json::from_slice(service.await?.body()).ok()?;
    let selector = service["spec"].get("selector")?;
    let is_selected = |key: &str, pod: &Selectable| {
        object::split_key(key).0 == namespace && pod.matches(selector)
    };
    let serves = |pod: &Arc<Pod>| {
        is_selected(&pod.key, &pod.selectable)
            || pod.local_service() == Some(object::key(namespace, name))
    };
    let mut of_peers = peers.values().flat_map(|peer| peer.bound.iter());
    let is_on_a_peer = of_peers.any(|pod| is_selected(&pod.name, &pod.backend));
    let problem = match is_on_a_peer {
        true => {
            "cluster DNS has no endpoint on this node, so offline names resolve only while a peer that has one is up"
        }
        false => {
            "cluster DNS has no endpoint on this node, so offline no name resolves in its pods"
        }
    };
    let fix = "run CoreDNS on every edge node; the chart does with dns.enabled=true";
    (!pods.iter().any(serves)).then(|| (Finding::new("dns", problem, fix), !is_on_a_peer))
}
