//! Upgrades that the node's owner starts. yurt-manager marks a pod as out of date, and nothing
//! happens to it until someone on the node asks here.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::{Method, Response, StatusCode};
use serde_json::{Value, json};

use super::manifests::Manifests;
use super::reply::{Refusal, typed};
use crate::api::body::{self, Body};
use crate::api::object::items;
use crate::api::path::{Path, Resource};
use crate::api::{JSON, STRATEGIC_PATCH};
use crate::policy::{IMAGE_READY, NEEDS_UPGRADE, REVISION_PREFIX};
use crate::telemetry::text::timestamp;
use crate::upstream::{Credential, Outgoing, StartupTimeout, Upstream};

const STATIC_POD_HASH: &str = "openyurt.io/static-pod-hash";

enum Action {
    Upgrade,
    PullImage,
}

pub struct Order {
    action: Action,
    namespace: String,
    name: String,
}

impl Order {
    pub fn parse(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/openyurt.io/v1/namespaces/")?;
        let Path::Resource(target) = Path::parse(&format!("/api/v1/namespaces/{rest}")) else {
            return None;
        };
        let action = match (&*target.resource.plural, &*target.subresource) {
            ("pods", "upgrade") => Action::Upgrade,
            ("pods", "imagepull") => Action::PullImage,
            _ => return None,
        };
        Some(Self {
            action,
            namespace: target.namespace,
            name: target.name,
        })
    }

    fn path(&self) -> String {
        Resource::core("pods").path(&self.namespace, &self.name)
    }

    fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// Why the server did not do as asked. There is no code if it did not answer.
struct Failure(Option<StatusCode>, String);

pub struct Ota {
    node: String,
    upstream: Arc<Upstream>,
    manifests: Manifests,
}

impl Ota {
    /// `manifests` is where kubelet reads static pods.
    pub fn new(node: &str, upstream: Arc<Upstream>, manifests: PathBuf) -> Self {
        Self {
            node: node.into(),
            upstream,
            manifests: Manifests::new(manifests),
        }
    }

    pub async fn carry_out(&self, order: &Order) -> Result<Response<Body>, Refusal> {
        let online = self
            .upstream
            .is_online(&Credential::Node, StartupTimeout::Full);
        if !online.await {
            return Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "OTA upgrade is not allowed when node is disconnected to cloud",
            ));
        }
        let pod = (self.ask(Outgoing::get(&order.path(), JSON)).await)
            .map_err(|Failure(_, cause)| Refusal::failed(format!("Get pod failed, {cause}")))?;
        let done = match order.action {
            Action::Upgrade => self.upgrade(order, &pod).await?,
            Action::PullImage => self.pull_image(order, &pod).await?,
        };
        tracing::info!(event = "ota", "{done}");
        // It is no JSON, but yurthub calls it that.
        Ok(typed(JSON, body::full(done.into())))
    }

    async fn upgrade(&self, order: &Order, pod: &Value) -> Result<String, Refusal> {
        let key = order.key();
        let refuse = |what: &str, cause: String| {
            Refusal::forbidden(format!(
                "Pre check update pod failed, Failed to check pod {key} {what}, error: {cause}"
            ))
        };
        check_upgradable(pod, &key, &self.node).map_err(|cause| refuse("status", cause))?;
        check_image(pod, &key).map_err(|cause| refuse("image ready", cause))?;
        let applied = match pod["metadata"]["ownerReferences"][0]["kind"].as_str() {
            Some("DaemonSet") => self.delete(order, pod).await,
            // kubelet makes the Node the owner of a static pod's mirror.
            Some("Node") => self.rewrite(&self.static_set(order).await?).await,
            Some(kind) => {
                let message = format!("Not support ota upgrade pod type {kind}");
                return Err(Refusal::bad_request(message));
            }
            None => return Err(Refusal::bad_request("Pod has no owner references")),
        };
        applied.map_err(|cause| Refusal::logged("Apply update failed", &cause))?;
        Ok(format!("Start updating pod {key}"))
    }

    /// Only the pod that was checked, and no successor of the same name.
    async fn delete(&self, order: &Order, pod: &Value) -> Result<(), String> {
        let options = json!({"preconditions": {"uid": pod["metadata"]["uid"]}});
        let mut request = Outgoing::post(&order.path(), options.to_string().into());
        request.head.method = Method::DELETE;
        let deleted = self.ask(request).await;
        deleted.map(drop).map_err(|Failure(_, cause)| cause)
    }

    /// The ConfigMap in which yurt-manager keeps a static pod's newest manifest.
    async fn static_set(&self, order: &Order) -> Result<Value, Refusal> {
        let failed = |cause: &str| Refusal::logged("Static pod pre-check failed", cause);
        let set = (order.name.strip_suffix(&format!("-{}", self.node)))
            .ok_or_else(|| failed("the pod's name does not end with the node's"))?;
        let name = format!("yurt-static-set-{set}");
        let path = Resource::core("configmaps").path(&order.namespace, &name);
        let fetched = self.ask(Outgoing::get(&path, JSON)).await;
        fetched.map_err(|Failure(code, cause)| match code {
            Some(StatusCode::NOT_FOUND) => {
                Refusal::forbidden("Configmap for static pod does not exist")
            }
            _ => failed(&cause),
        })
    }

    async fn rewrite(&self, config_map: &Value) -> Result<(), String> {
        let mut entries = config_map["data"].as_object().into_iter().flatten();
        match (entries.next(), entries.next()) {
            (Some((name, Value::String(manifest))), None) if !manifest.is_empty() => {
                self.manifests.replace(name.clone(), manifest.clone()).await
            }
            _ => Err("the ConfigMap must hold one manifest, and nothing else".into()),
        }
    }

    /// Sets the condition that makes yurt-manager start a job for the pull.
    async fn pull_image(&self, order: &Order, pod: &Value) -> Result<String, Refusal> {
        let key = order.key();
        check_upgradable(pod, &key, &self.node).map_err(|cause| {
            Refusal::forbidden(format!("Failed to check pod status {key}, error: {cause}"))
        })?;
        let mut wanted = json!({
            "type": IMAGE_READY, "status": "False", "reason": null,
            "message": format!("{REVISION_PREFIX}{}", revision(condition(pod, NEEDS_UPGRADE))),
        });
        if condition(pod, IMAGE_READY)["status"] != "False" {
            wanted["lastTransitionTime"] = timestamp(SystemTime::now()).into();
        }
        // Strategic, so that it undoes nothing that kubelet has written since the pod was read.
        let patch = json!({
            "metadata": {"uid": pod["metadata"]["uid"]},
            "status": {"conditions": [wanted]},
        });
        let path = format!("{}/status?fieldManager=yurthub-ota", order.path());
        let request = Outgoing::patch(&path, STRATEGIC_PATCH, patch.to_string().into());
        self.ask(request).await.map_err(|Failure(_, cause)| {
            Refusal::logged("Patch pod status for imagepull failed", &cause)
        })?;
        Ok(format!("Image pre-pull requested for pod {key}"))
    }

    async fn ask(&self, request: Outgoing) -> Result<Value, Failure> {
        let reply = (self.upstream.fetch(&Credential::Node, request).await)
            .map_err(|cause| Failure(None, cause.to_string()))?;
        let code = reply.status();
        match serde_json::from_slice::<Value>(reply.body()) {
            Ok(object) if code.is_success() => Ok(object),
            Ok(status) => Err(Failure(Some(code), word(&status["message"]).into())),
            Err(_) => Err(Failure(Some(code), format!("{code}, with no JSON"))),
        }
    }
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Null if the pod has none of this type.
fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    let found = items(pod, "/status/conditions").find(|each| each["type"] == kind);
    found.unwrap_or(&Value::Null)
}

fn revision(condition: &Value) -> &str {
    let message = word(&condition["message"]);
    message.strip_prefix(REVISION_PREFIX).unwrap_or(message)
}

fn check_upgradable(pod: &Value, key: &str, node: &str) -> Result<(), String> {
    let host = word(&pod["spec"]["nodeName"]);
    let obstacle = if !pod["metadata"]["deletionTimestamp"].is_null() {
        format!("Pod {key} is deleting")
    } else if host != node {
        format!("Pod: {key} is running on {host}")
    } else if condition(pod, NEEDS_UPGRADE)["status"] != "True" {
        format!("Pod: {key} update status is False")
    } else {
        return Ok(());
    };
    Err(format!("{obstacle}, can not be updated"))
}

/// Once a pull has been asked for, the upgrade waits for it.
fn check_image(pod: &Value, key: &str) -> Result<(), String> {
    let image = condition(pod, IMAGE_READY);
    let wanted = revision(condition(pod, NEEDS_UPGRADE));
    if image.is_null() || image["status"] == "True" && revision(image) == wanted {
        return Ok(());
    }
    Err(format!(
        "Pod: {key} image is not ready, reason: {}, message: {}",
        word(&image["reason"]),
        word(&image["message"])
    ))
}

/// What OpenYurt's upgrade worker reads of a pod. `None` unless the pod is of a YurtStaticSet.
pub fn outline(pod: &Value) -> Option<Value> {
    let metadata = &pod["metadata"];
    let hash = metadata["annotations"][STATIC_POD_HASH].as_str()?;
    Some(json!({
        "metadata": {
            "namespace": metadata["namespace"], "name": metadata["name"],
            "annotations": {STATIC_POD_HASH: hash},
        },
        "status": {"phase": pod["status"]["phase"]},
    }))
}
