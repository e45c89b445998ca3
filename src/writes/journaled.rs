//! Which writes the journal may take: only what the server would take from their writer. Pure.

use serde_json::Value;

use crate::api::path::Target;
use crate::api::time;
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
/// The server's limit for one object.
const ANNOTATION_BYTES: usize = 256 << 10;

/// What may be done to labels differs from cluster to cluster, so a pod changes only annotations and
/// conditions. On a pod, the server and kubelet give a meaning to Kubernetes' own annotations.
pub fn is_allowed_to_a_pod(target: &Target, shown: &Value, wanted: &Value) -> bool {
    let is_allowed_field = |field: &Field| match field {
        Field::Annotation(key) => {
            !(target.resource.is("", "pods") && is_under(key, &RESTRICTED_DOMAINS))
        }
        Field::Condition(_) => target.subresource == "status",
        _ => false,
    };
    Field::differing(shown, wanted).iter().all(is_allowed_field)
        && is_allowed(shown, wanted)
        && wanted["metadata"]["annotations"].to_string().len() <= ANNOTATION_BYTES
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
            Field::Condition(_) => is_condition(value),
            Field::Driver(_) => value["nodeID"].as_str().is_some_and(|id| !id.is_empty()),
        }
    })
}

/// What is journaled is shown to kubelet, which must be able to decode it.
fn is_condition(condition: &Value) -> bool {
    let is_sound = |(name, value): (&String, &Value)| match name.as_str() {
        "type" | "status" | "reason" | "message" => value.is_string(),
        "observedGeneration" => value.as_i64() >= Some(0),
        "lastHeartbeatTime" | "lastProbeTime" | "lastTransitionTime" => {
            value.is_null() || value.as_str().and_then(time::parse).is_some()
        }
        _ => false,
    };
    condition["type"].as_str().and_then(label_key).is_some()
        && condition
            .as_object()
            .is_some_and(|all| all.iter().all(is_sound))
}

fn is_kubelet_label(key: &str) -> bool {
    !is_under(key, &RESTRICTED_DOMAINS)
        || is_under(key, &KUBELET_DOMAINS)
        || KUBELET_LABELS.contains(&key)
}

fn is_under(key: &str, domains: &[&str]) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let mut rests = domains
        .iter()
        .filter_map(|parent| domain.strip_suffix(parent));
    rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
}
