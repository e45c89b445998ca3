//! A pod on a fake node, with the status that kubelet would write. Once evicted it stays Terminating.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::http::Client;
use super::objects::{condition, now, ready_endpoints, toleration_seconds};

pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

/// The fields of a pod that tolerates both taints for this long, and not for the default 300 s.
pub fn tolerating(seconds: u64) -> Value {
    let tolerations = [NOT_READY, UNREACHABLE].map(|key| toleration(key, Some(seconds)));
    json!({"spec": {"tolerations": tolerations}})
}

/// `None` is for ever.
pub fn toleration(key: &str, seconds: Option<u64>) -> Value {
    json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds})
}

pub struct FakePod {
    pub name: String,
    pub path: String,
    admin: Client,
}

impl FakePod {
    pub fn run(admin: &Client, node: &str, name: &str, fields: &Value) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(Ipv4Addr::new(10, 244, 0, 2).to_bits());
        let pods = "/api/v1/namespaces/default/pods";
        let mut object = fields.clone();
        object["metadata"]["name"] = name.into();
        object["metadata"]["labels"]["pod"] = name.into();
        object["spec"]["nodeName"] = node.into();
        object["spec"]["containers"] = json!([{"name": "main", "image": "none"}]);
        object["spec"]["automountServiceAccountToken"] = false.into();
        admin.post(pods, &object).ok();

        let pod = Self {
            name: name.to_owned(),
            path: format!("{pods}/{name}"),
            admin: admin.clone(),
        };
        let address = Ipv4Addr::from_bits(NEXT.fetch_add(1, Ordering::Relaxed)).to_string();
        pod.report(&json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}));
        pod.report_ready(true);
        pod
    }

    /// What kubelet writes when the readiness probe passes or fails.
    pub fn report_ready(&self, ready: bool) {
        let status = if ready { "True" } else { "False" };
        let conditions = ["ContainersReady", "Ready"]
            .map(|kind| json!({"type": kind, "status": status, "lastTransitionTime": now()}));
        let container = json!({
            "name": "main", "image": "none", "imageID": "", "restartCount": 0,
            "ready": ready, "state": {"running": {}},
        });
        self.report(&json!({"conditions": conditions, "containerStatuses": [container]}));
    }

    /// Patches its status.
    pub fn report(&self, status: &Value) {
        let path = format!("{}/status", self.path);
        self.admin.patch(&path, &json!({"status": status})).ok();
    }

    /// Gives it a Service of its own.
    pub fn expose(&self) {
        let service = json!({
            "metadata": {"name": self.name},
            "spec": {"selector": {"pod": self.name}, "ports": [{"port": 80}]},
        });
        self.admin
            .post("/api/v1/namespaces/default/services", &service)
            .ok();
    }

    pub fn get(&self) -> Value {
        self.admin.get(&self.path).ok()
    }

    pub fn ready(&self) -> bool {
        condition(&self.get(), "Ready")["status"] == "True"
    }

    pub fn evicted(&self) -> bool {
        self.get()["metadata"]["deletionTimestamp"].is_string()
    }

    /// Whether it is a ready endpoint of the Service from [`Self::expose`].
    pub fn in_service(&self) -> bool {
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        let path = format!(
            "{slices}?labelSelector=kubernetes.io/service-name={}",
            self.name
        );
        ready_endpoints(&self.admin.get(&path).ok()).contains(&self.name.as_str())
    }

    /// For [`NOT_READY`] and [`UNREACHABLE`]. `None` is for ever.
    pub fn toleration_seconds(&self) -> [Option<i64>; 2] {
        let pod = self.get();
        [NOT_READY, UNREACHABLE].map(|key| toleration_seconds(&pod, key))
    }
}
