//! Lays the local pod statuses over the cloud's pods and EndpointSlices. Pure.

use serde_json::{Value, json};

use super::Inputs;
use super::slices::local_pod_uids;
use crate::api::object::{items, service_of_slice};
use crate::api::path::Resource;
use crate::api::pod::{has_ended, holds};

pub fn applies_to(inputs: &Inputs, resource: &Resource) -> bool {
    !inputs.statuses.by_key.is_empty()
        && (resource.is("", "pods") || *resource == Resource::slices())
}

/// Whether it could change this object.
pub fn concerns(inputs: &Inputs, resource: &Resource, key: &str, json: &[u8]) -> bool {
    let Inputs { facts, statuses } = inputs;
    let has_status = |uid: &String| statuses.by_uid.get(uid).is_some();
    applies_to(inputs, resource)
        && match resource.is("", "pods") {
            true => statuses.by_key.get(key).is_some(),
            false => local_pod_uids(&facts.node, json).iter().any(has_status),
        }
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

/// Does for this node's pods what the EndpointSlice controller would.
pub fn correct_slice(inputs: &Inputs, key: &str, json: &[u8], slice: &mut Value) {
    let Inputs { facts, statuses } = inputs;
    let service = service_of_slice(key, json);
    let always_ready = service.is_some_and(|of| facts.always_ready.get(&of).is_some());
    let ipv6 = slice["addressType"] == "IPv6";
    let Some(Value::Array(endpoints)) = slice.get_mut("endpoints") else {
        return;
    };
    endpoints.retain_mut(|endpoint| {
        let uid = endpoint["targetRef"]["uid"].as_str();
        let Some(local) = uid.and_then(|uid| statuses.by_uid.get(uid)) else {
            return true;
        };
        let status = local.status();
        let addresses = items(&status, "/podIPs").map(|address| &address["ip"]);
        let addresses = [&status["podIP"]].into_iter().chain(addresses);
        let mut addresses = addresses.filter_map(Value::as_str);
        // Its old address may be another pod's by now.
        let Some(address) = addresses.find(|ip| !ip.is_empty() && ip.contains(':') == ipv6) else {
            return false;
        };
        let serving = holds(&status, "Ready");
        let terminating = endpoint["conditions"]["terminating"] == true;
        let ready = always_ready || (serving && !terminating);
        let change =
            json!({"addresses": [address], "conditions": {"ready": ready, "serving": serving}});
        crate::api::patch::merge(endpoint, &change, false);
        !has_ended(&status)
    });
}
