//! Which writes the journal may take: only what the server would take from their writer. Pure.

use serde_json::Value;

use crate::node::Field;
use crate::policy::label_key;

/// The labels under Kubernetes' own domains that NodeRestriction lets a node set.
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];
const KUBELET_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];
const RESTRICTED_DOMAINS: [&str; 2] = ["kubernetes.io", "k8s.io"];

/// What may be done to labels differs from cluster to cluster, so a pod changes only annotations.
pub fn is_allowed_to_a_pod(shown: &Value, wanted: &Value) -> bool {
    let mut fields = Field::differing(shown, wanted).into_iter();
    fields.all(|field| matches!(field, Field::Annotation(_))) && is_allowed(shown, wanted)
}

pub fn is_allowed(shown: &Value, wanted: &Value) -> bool {
    Field::differing(shown, wanted).into_iter().all(|field| {
        let value = field.get(wanted);
        match &field {
            Field::Label(key) if !is_kubelet_label(key) => false,
            _ if value.is_null() => true,
            Field::Annotation(key) | Field::Label(key) => {
                value.is_string() && label_key(key).is_some()
            }
            Field::Addresses | Field::Allocatable(_) => true,
            Field::Driver(_) => value["nodeID"].as_str().is_some_and(|id| !id.is_empty()),
        }
    })
}

fn is_kubelet_label(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_under = |parent: &&str| {
        (domain.strip_suffix(parent)).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    !RESTRICTED_DOMAINS.iter().any(is_under)
        || KUBELET_DOMAINS.iter().any(is_under)
        || KUBELET_LABELS.contains(&key)
}
