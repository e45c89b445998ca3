//! A Node with no machine behind it: a thread renews its Lease, as kubelet would.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::fake_pod::FakePod;
use super::http::Client;
use super::objects::{condition, lease, now, taints};
use super::wait::eventually;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const HEARTBEAT: Duration = Duration::from_secs(1);

pub fn renew_time() -> Value {
    json!(humantime::format_rfc3339_micros(SystemTime::now()).to_string())
}

/// Dropping it silences the node, and leaves its objects.
pub struct FakeNode {
    pub name: String,
    pub path: String,
    admin: Client,
    /// Held during a renewal, so that none lands after [`Self::fall_silent`].
    beating: Arc<Mutex<bool>>,
    _alive: mpsc::Sender<()>,
}

impl FakeNode {
    /// A Ready node.
    pub fn register(admin: &Client, name: &str, labels: &Value) -> Self {
        let node = json!({"metadata": {"name": name, "labels": labels}});
        admin.post("/api/v1/nodes", &node).ok();
        // No later renewal counts once the lifecycle controller has seen a Lease without a time.
        let mut first = lease(name, name);
        first["spec"]["renewTime"] = renew_time();
        admin.post(LEASES, &first).ok();
        let (alive, dropped) = mpsc::channel();
        let node = Self {
            name: name.to_owned(),
            path: format!("/api/v1/nodes/{name}"),
            admin: admin.clone(),
            beating: Arc::default(),
            _alive: alive,
        };
        node.resume();

        let (beating, lease) = (node.beating.clone(), format!("{LEASES}/{name}"));
        let client = admin.with("content-type", "application/merge-patch+json");
        thread::spawn(move || {
            while dropped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let beating = beating.lock().unwrap();
                if *beating {
                    let patch = json!({"spec": {"renewTime": renew_time()}}).to_string();
                    // The test may have stopped the server.
                    let _ = client.try_send("PATCH", &lease, patch.as_bytes());
                }
            }
        });
        node
    }

    pub fn fall_silent(&self) {
        *self.beating.lock().unwrap() = false;
    }

    pub fn renew_lease_again(&self) {
        *self.beating.lock().unwrap() = true;
    }

    /// Renews its Lease again, and reports Ready with no pressure.
    pub fn resume(&self) {
        self.renew_lease_again();
        self.report_all(&[
            ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
            ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
            ("PIDPressure", "False", "KubeletHasSufficientPID"),
            ("Ready", "True", "KubeletReady"),
        ]);
    }

    pub fn report_not_ready(&self) {
        self.report("Ready", "False", "KubeletNotReady");
    }

    pub fn report(&self, condition: &str, status: &str, reason: &str) {
        self.report_all(&[(condition, status, reason)]);
    }

    fn report_all(&self, conditions: &[(&str, &str, &str)]) {
        let conditions: Vec<_> = conditions
            .iter()
            .map(|(kind, status, reason)| {
                json!({
                    "type": kind, "status": status, "reason": reason, "message": reason,
                    "lastHeartbeatTime": now(), "lastTransitionTime": now(),
                })
            })
            .collect();
        let patch = json!({"status": {"conditions": conditions}});
        self.admin
            .patch(&format!("{}/status", self.path), &patch)
            .ok();
    }

    /// `None` removes it.
    #[track_caller]
    pub fn annotate(&self, key: &str, value: Option<&str>) {
        self.patch(&json!({"metadata": {"annotations": {key: value}}}));
    }

    /// `None` removes it.
    #[track_caller]
    pub fn label(&self, key: &str, value: Option<&str>) {
        self.patch(&json!({"metadata": {"labels": {key: value}}}));
    }

    #[track_caller]
    pub fn patch(&self, patch: &Value) {
        self.admin.patch(&self.path, patch).ok();
    }

    /// Adds or removes a NoExecute taint as `kubectl taint` does, with no time.
    pub fn taint(&self, key: &str, on: bool) {
        eventually("the taints are written", || {
            let node = self.get();
            let all = node["spec"]["taints"].as_array().into_iter().flatten();
            let mut taints: Vec<_> = all.filter(|taint| taint["key"] != key).cloned().collect();
            taints.extend(on.then(|| json!({"key": key, "effect": "NoExecute"})));
            let patch = json!({
                "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                "spec": {"taints": taints},
            });
            self.admin.patch(&self.path, &patch).status == 200
        });
    }

    /// Talks to the API server with its kubelet's rights.
    pub fn kubelet(&self) -> Client {
        (self.admin)
            .with("impersonate-user", &format!("system:node:{}", self.name))
            .with("impersonate-group", "system:nodes")
    }

    pub fn get(&self) -> Value {
        self.admin.get(&self.path).ok()
    }

    /// Null if it has none of this type.
    pub fn condition(&self, kind: &str) -> Value {
        condition(&self.get(), kind).clone()
    }

    /// Each as `key:effect`, sorted.
    pub fn taints(&self) -> Vec<String> {
        taints(&self.get())
    }

    /// A Ready pod on this node, in namespace `default`.
    pub fn pod(&self, name: &str) -> FakePod {
        self.pod_with(name, &json!({}))
    }

    /// The same, with further fields of `metadata` and `spec`.
    pub fn pod_with(&self, name: &str, fields: &Value) -> FakePod {
        FakePod::run(&self.admin, &self.name, name, fields)
    }
}
