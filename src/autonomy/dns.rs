//! Whether names would resolve on a node that is on its own.

use serde_json::Value;

use super::pod::Pod;
use super::{Finding, Manager};
use crate::api::object::split_key;
use crate::api::path::Resource;

/// The name that every distribution keeps, whatever serves it.
const SERVICE: (&str, &str) = ("kube-system", "kube-dns");

impl Manager {
    pub(super) async fn dns_warning(&self, pods: &[Pod]) -> Option<Finding> {
        let (namespace, name) = SERVICE;
        let service = self
            .cache
            .stored_object(Resource::services(), namespace, name);
        let service: Value = serde_json::from_slice(service.await?.body()).ok()?;
        let selector = service["spec"]["selector"].as_object()?;
        let serves = |pod: &Pod| {
            split_key(&pod.key).0 == namespace
                && selector
                    .iter()
                    .all(|(key, value)| pod.labels[key] == *value)
        };
        (!pods.iter().any(serves)).then(|| {
            Finding::new(
                "dns",
                "cluster DNS has no endpoint on this node, so offline no name resolves in its pods",
                "run CoreDNS on every edge node; the chart does with dns.enabled=true",
            )
        })
    }
}
