//! The filters that send pods to the agent.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::api::object::items_mut;

pub const KUBE_PROXY: &str = "kube-proxy";

/// `masterservice`. kubelet makes each container's `KUBERNETES_SERVICE_*` from this Service.
pub fn service(to: SocketAddr, service: &mut Value) {
    if let Some(Value::Object(spec)) = service.get_mut("spec") {
        spec.insert("clusterIP".into(), json!(to.ip()));
        spec.insert("clusterIPs".into(), json!([to.ip()]));
    }
    set_https_port(service, "/spec/ports", to);
}

/// `forwardkubesvctraffic`.
pub fn slice(to: SocketAddr, slice: &mut Value) {
    if slice["addressType"] == if to.is_ipv4() { "IPv4" } else { "IPv6" } {
        slice["endpoints"] = json!([{"addresses": [to.ip()], "conditions": {"ready": true}}]);
        set_https_port(slice, "/ports", to);
    }
}

fn set_https_port(object: &mut Value, ports: &str, to: SocketAddr) {
    for port in items_mut(object, ports).filter(|port| port["name"] == "https") {
        port["port"] = to.port().into();
    }
}

/// `serviceenvupdater`, for a pod that names the server itself.
pub fn environment(to: SocketAddr, pod: &mut Value) {
    for kind in [
        "/spec/initContainers",
        "/spec/containers",
        "/spec/ephemeralContainers",
    ] {
        let variables = items_mut(pod, kind).flat_map(|container| items_mut(container, "/env"));
        for variable in variables.filter_map(Value::as_object_mut) {
            let value = match variable.get("name").and_then(Value::as_str) {
                Some("KUBERNETES_SERVICE_HOST") => to.ip().to_string(),
                Some("KUBERNETES_SERVICE_PORT") => to.port().to_string(),
                _ => continue,
            };
            variable.insert("value".into(), value.into());
            variable.remove("valueFrom");
        }
    }
}

/// `inclusterconfig`. Without a kubeconfig, kube-proxy goes where other pods go.
pub fn kube_proxy_config(config_map: &mut Value) {
    let Some(Value::String(config)) = config_map.pointer_mut("/data/config.conf") else {
        return;
    };
    let disable = |line: &str| match line.trim_start().strip_prefix("kubeconfig:") {
        Some(value) if !value.contains(':') => line.replacen("kubeconfig", "#kubeconfig", 1),
        _ => line.to_owned(),
    };
    *config = config.split_inclusive('\n').map(disable).collect();
}
