//! Many Nodes with no machines behind them. One thread does for them all what their kubelets would.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::fake_node::renew_time;
use super::http::Client;
use super::objects::{items, lease, name, now};
use super::site::LEASES;

const ROUND: Duration = Duration::from_millis(200);
/// No node can pull an image whose name has this.
pub const UNPULLABLE: &str = "unpullable";
/// A pod with such an image never gets Ready.
pub const BROKEN: &str = "broken";

/// It must be started where the API server can be reached. Dropping it silences all nodes.
pub struct Fleet {
    pub names: Vec<String>,
    kubelets: Arc<Kubelets>,
    _alive: mpsc::Sender<()>,
}

struct Kubelets {
    admin: Client,
    labels: Value,
    online: Mutex<BTreeSet<String>>,
}

impl Fleet {
    pub fn start(
        admin: &Client,
        prefix: &str,
        count: usize,
        labels: &Value,
        heartbeat: Duration,
    ) -> Self {
        let (admin, labels, (alive, dropped)) = (admin.clone(), labels.clone(), mpsc::channel());
        let kubelets = Arc::new(Kubelets {
            admin,
            labels,
            online: Mutex::default(),
        });
        let names = Vec::from_iter((0..count).map(|index| format!("{prefix}-{index:03}")));
        let fleet = Self {
            names,
            kubelets: kubelets.clone(),
            _alive: alive,
        };
        let (beating, running) = (Arc::downgrade(&kubelets), kubelets);
        thread::spawn(move || {
            while let Some(kubelets) = beating.upgrade() {
                let next = Instant::now() + heartbeat;
                kubelets
                    .online()
                    .iter()
                    .for_each(|node| kubelets.renew(node));
                drop(kubelets);
                thread::sleep(next - Instant::now().min(next));
            }
        });
        thread::spawn(move || {
            while dropped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
                running.sync_pods();
            }
        });
        fleet.names.iter().for_each(|node| fleet.bring_online(node));
        fleet
    }

    /// Registers its Node if there is none.
    pub fn bring_online(&self, node: &str) {
        let Kubelets {
            admin,
            labels,
            online,
        } = &*self.kubelets;
        let mut first = lease(node, node);
        first["spec"]["renewTime"] = renew_time();
        admin.post(LEASES, &first);
        admin.post(
            "/api/v1/nodes",
            &json!({"metadata": {"name": node, "labels": labels}}),
        );
        online.lock().unwrap().insert(node.into());
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()});
        let room = json!({"pods": "110", "cpu": "4", "memory": "4Gi"});
        let status =
            json!({"status": {"conditions": [ready], "capacity": room, "allocatable": room}});
        admin
            .patch(&format!("/api/v1/nodes/{node}/status"), &status)
            .ok();
    }

    pub fn take_offline(&self, node: &str) {
        self.kubelets.online.lock().unwrap().remove(node);
    }
}

impl Kubelets {
    fn online(&self) -> BTreeSet<String> {
        self.online.lock().unwrap().clone()
    }

    /// An object may have gone, and the test may have stopped the server.
    fn send(&self, method: &str, path: &str, body: &Value) {
        let kind = if method == "PATCH" {
            "application/strategic-merge-patch+json"
        } else {
            "application/json"
        };
        let _ = self.admin.with("content-type", kind).try_send(
            method,
            path,
            body.to_string().as_bytes(),
        );
    }

    fn renew(&self, node: &str) {
        self.send(
            "PATCH",
            &format!("{LEASES}/{node}"),
            &json!({"spec": {"renewTime": renew_time()}}),
        );
    }

    fn sync_pods(&self) -> Option<()> {
        let list = self.admin.try_send("GET", "/api/v1/pods", &[]).ok()?;
        let (list, online): (Value, _) = (serde_json::from_str(&list.text()).ok()?, self.online());
        for pod in list["items"].as_array()? {
            let path = format!(
                "/api/v1/namespaces/{}/pods/{}",
                pod["metadata"]["namespace"].as_str()?,
                name(pod)
            );
            // Where no scheduler runs, this does its work for DaemonSets.
            let meant = pod.pointer("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0");
            match (
                pod["spec"]["nodeName"].as_str(),
                meant.and_then(Value::as_str),
            ) {
                (None, Some(node)) if online.contains(node) => {
                    let binding = json!({"metadata": {"name": name(pod)}, "target": {"kind": "Node", "name": node}});
                    self.send("POST", &format!("{path}/binding"), &binding);
                }
                (Some(node), _) if online.contains(node) => self.sync(&path, pod),
                _ => {}
            }
        }
        Some(())
    }

    fn sync(&self, path: &str, pod: &Value) {
        if pod["metadata"]["deletionTimestamp"].is_string() {
            let options =
                json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
            return self.send("DELETE", path, &options);
        }
        let container = &pod["spec"]["containers"][0];
        let image = container["image"].as_str().unwrap();
        if pod["status"]["phase"] != "Pending" || image.contains(UNPULLABLE) {
            return;
        }
        let (phase, state) = match pod["spec"]["restartPolicy"] == "Never" {
            true => (
                "Failed",
                json!({"terminated": {"exitCode": 128, "reason": "StartError"}}),
            ),
            false => ("Running", json!({"running": {}})),
        };
        let is_ready = phase == "Running" && !image.contains(BROKEN);
        let condition = |kind| json!({"type": kind, "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now()});
        let address = Ipv4Addr::new(10, 250, fastrand::u8(..), fastrand::u8(1..255));
        let status = json!({
            "phase": phase, "podIP": address, "podIPs": [{"ip": address}], "conditions": (["ContainersReady", "Ready"].map(condition)),
            "containerStatuses": [{"name": container["name"], "image": image, "imageID": "sha256:1", "ready": is_ready, "restartCount": 0, "state": state}],
        });
        self.send(
            "PATCH",
            &format!("{path}/status"),
            &json!({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}),
        );
    }
}

/// The pods with the label `app` that are not being deleted, each as its node and its first image.
pub fn images_by_node(admin: &Client, app: &str) -> Vec<(String, String)> {
    let pods = admin
        .get(&format!("/api/v1/pods?labelSelector=app%3D{app}"))
        .ok();
    let live = items(&pods).iter().filter(|pod| {
        pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
    });
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut all = Vec::from_iter(live.map(|pod| {
        (
            text(&pod["spec"]["nodeName"]),
            text(&pod["spec"]["containers"][0]["image"]),
        )
    }));
    all.sort();
    all
}

/// One with `OnDelete` and these annotations, whose pods have the label `app` and run on the nodes that have `tier=edge`.
pub fn daemon_set(app: &str, image: &str, annotations: &Value) -> Value {
    let spec = json!({"nodeSelector": {"tier": "edge"}, "terminationGracePeriodSeconds": 1, "containers": [{"name": app, "image": image}]});
    json!({
        "metadata": {"name": app, "annotations": annotations},
        "spec": {
            "selector": {"matchLabels": {"app": app}}, "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": {"app": app}}, "spec": spec},
        },
    })
}

pub const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";

pub fn set_image(admin: &Client, app: &str, image: &str) {
    let spec = json!({"containers": [{"name": app, "image": image}]});
    let patch = json!({"spec": {"template": {"spec": spec}}});
    admin.patch(&format!("{DAEMON_SETS}/{app}"), &patch).ok();
}
