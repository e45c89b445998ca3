//! The filters that send pods to the agent.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::api::object::{items, items_mut};
use crate::api::patch;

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

/// `serviceenvupdater`, for a pod that names the server itself, or may in a ConfigMap or a Secret.
pub fn environment(to: SocketAddr, pod: &mut Value) {
    let settings = [
        ("KUBERNETES_SERVICE_HOST", to.ip().to_string()),
        ("KUBERNETES_SERVICE_PORT", to.port().to_string()),
    ];
    let keeps_sources = pod["metadata"]["annotations"][super::trust::ANNOTATION] == "true";
    for kind in [
        "/spec/initContainers",
        "/spec/containers",
        "/spec/ephemeralContainers",
    ] {
        for container in items_mut(pod, kind) {
            let has_sources = !keeps_sources && container["envFrom"].is_array();
            for (name, value) in &settings {
                set_variable(
                    container,
                    json!({"name": name, "value": value}),
                    has_sources,
                );
            }
        }
    }
}

/// With `adds`, also if the container lacks it. It then outranks `envFrom`, and comes before the
/// variables that may refer to it.
fn set_variable(container: &mut Value, variable: Value, adds: bool) {
    let own = items_mut(container, "/env").filter(|it| it["name"] == variable["name"]);
    let change = json!({"value": variable["value"], "valueFrom": null});
    if own.map(|it| patch::merge(it, &change, false)).count() == 0 && adds {
        let others = items(container, "/env").cloned();
        container["env"] = [variable].into_iter().chain(others).collect();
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
