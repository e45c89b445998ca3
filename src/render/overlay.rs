//! Lays the local pod statuses over the cloud's pods and EndpointSlices, and the journal over this
//! node's own objects. Pure.

use serde_json::Value;

use super::Inputs;
use super::backends::move_endpoint;
use super::slices::local_pod_uids;
use crate::api::object::service_of_slice;
use crate::api::path::Resource;
use crate::api::pod::{Reachability, has_ended};
use crate::node::{Owned, journal};

pub fn applies_to(inputs: &Inputs, resource: &Resource) -> bool {
    let has_statuses = !inputs.statuses.by_key.is_empty();
    match resource {
        _ if is_journaled(inputs, resource) => true,
        _ if resource.is("", "pods") => has_statuses || !inputs.statuses.hidden.is_empty(),
        _ => {
            let backends = [&inputs.facts.backends, &inputs.facts.local_endpoints];
            (has_statuses || backends.iter().any(|it| !it.by_service.is_empty()))
                && *resource == Resource::slices()
        }
    }
}

fn is_journaled(inputs: &Inputs, resource: &Resource) -> bool {
    // The Node and the CSINode come first, and then the pods.
    (inputs.journal.keys().take(3)).any(|object| object.is_of(resource))
}

/// The object with this key, if the journal has changes of it.
fn journaled(inputs: &Inputs, resource: &Resource, key: &str) -> Option<Owned> {
    is_journaled(inputs, resource).then_some(())?;
    Owned::of(resource, key, &inputs.facts.node).filter(|it| inputs.journal.contains_key(it))
}

/// Whether it could change this object.
pub fn concerns(inputs: &Inputs, resource: &Resource, key: &str, json: &[u8]) -> bool {
    let (facts, statuses) = (&inputs.facts, &inputs.statuses);
    let has_status = |uid: &String| statuses.by_uid.get(uid).is_some();
    let has_backends = |service: String| {
        [&facts.backends, &facts.local_endpoints]
            .iter()
            .any(|it| it.by_service.get(&service).is_some())
    };
    applies_to(inputs, resource)
        && match &*resource.plural {
            _ if journaled(inputs, resource, key).is_some() => true,
            "nodes" | "csinodes" => false,
            "pods" => statuses.by_key.get(key).is_some() || statuses.hidden.get(key).is_some(),
            _ => {
                local_pod_uids(&facts.node, json).iter().any(has_status)
                    || service_of_slice(key, json).is_some_and(has_backends)
            }
        }
}

pub fn is_hidden_from_kubelet(inputs: &Inputs, key: &str, pod: &Value) -> bool {
    (inputs.statuses.hidden.get(key)).is_some_and(|uid| pod["metadata"]["uid"] == *uid)
}

/// kubelet gets the cloud's copy, so that it keeps sending its whole difference from that.
pub fn correct_pod(inputs: &Inputs, key: &str, pod: &mut Value, for_kubelet: bool) {
    let Some(local) = inputs.statuses.by_key.get(key) else {
        return;
    };
    let applies = match for_kubelet {
        true => local.finished,
        false => !inputs.statuses.online,
    };
    if applies
        && pod["metadata"]["uid"] == local.uid
        && pod.get("spec").is_some()
        && !has_ended(&pod["status"])
    {
        pod["status"] = local.status();
    }
}

pub fn correct_owned(inputs: &Inputs, resource: &Resource, key: &str, object: &mut Value) {
    if let Some(owned) = journaled(inputs, resource, key).filter(|_| object.get("spec").is_some()) {
        journal::apply(&inputs.journal, &owned, object);
    }
}

/// Does for the pods of this node and its peers what the EndpointSlice controller would.
pub fn correct_slice(inputs: &Inputs, key: &str, json: &[u8], slice: &mut Value) {
    let (facts, statuses) = (&inputs.facts, &inputs.statuses);
    let service = service_of_slice(key, json).unwrap_or_default();
    let always_ready = facts.always_ready.get(&service).is_some();
    let address_type = slice["addressType"].clone();
    if let Some(Value::Array(endpoints)) = slice.get_mut("endpoints") {
        endpoints.retain_mut(|endpoint| {
            let uid = endpoint["targetRef"]["uid"].as_str();
            uid.and_then(|uid| statuses.by_uid.get(uid))
                .is_none_or(|local| {
                    move_endpoint(
                        &Reachability::of(&local.status()),
                        &address_type,
                        always_ready,
                        endpoint,
                    )
                })
        });
    }
    if let Some(service) = facts.backends.by_service.get(&service) {
        service.correct(facts, statuses, always_ready, slice);
    }
    if let Some(service) = facts.local_endpoints.by_service.get(&service) {
        service.replace(&facts.node, statuses, slice);
    }
}
