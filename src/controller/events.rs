//! Events, sent in the background: none is worth holding up a decision.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::{debug, info, warn};

use super::NAME;
use super::api::Api;
use super::node::Node;
use super::pod::Pod;
use crate::telemetry::text::{MAX_EVENT_BYTES, cut, plain};

/// Beyond this many unsent events, new ones are dropped.
const BACKLOG: usize = 1000;

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Value>);

impl Events {
    pub fn start(api: Api) -> Self {
        let (sender, mut backlog) = mpsc::channel::<Value>(BACKLOG);
        tokio::spawn(async move {
            while let Some(event) = backlog.recv().await {
                // Those of a Node, which has no namespace, belong in the default one.
                let namespace = event["involvedObject"]["namespace"].as_str();
                let path = format!(
                    "/api/v1/namespaces/{}/events",
                    namespace.unwrap_or("default")
                );
                if let Err(cause) = api.create::<IgnoredAny>(&path, &event).await {
                    warn!("cannot record event {}: {cause}", event["reason"]);
                }
            }
        });
        Self(sender)
    }

    pub fn node(&self, node: &Node, severity: Severity, reason: &str, message: &str) {
        let about = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid});
        self.record(&node.name, about, severity, reason, message);
    }

    /// The same, with a line in the log.
    pub fn announce(&self, node: &Node, severity: Severity, reason: &str, message: &str) {
        // The Node may have been deleted before its pods.
        if !node.name.is_empty() {
            info!("node {}: {message}", node.name);
            self.node(node, severity, reason, message);
        }
    }

    pub fn pod(&self, pod: &Pod, severity: Severity, reason: &str, message: &str) {
        let about = json!({
            "apiVersion": "v1", "kind": "Pod",
            "namespace": pod.namespace, "name": pod.name, "uid": pod.uid,
        });
        self.record(&pod.name, about, severity, reason, message);
    }

    /// `about` is an ObjectReference.
    pub fn warn_of(&self, about: Value, reason: &str, message: &str) {
        let name = about["name"].as_str().unwrap_or_default().to_owned();
        self.record(&name, about, Severity::Warning, reason, message);
    }

    fn record(&self, name: &str, about: Value, severity: Severity, reason: &str, message: &str) {
        let now = Time(Timestamp::now());
        // The object's name may already be as long as a name can be.
        let stem: String = name.chars().take(200).collect();
        let stem = stem.trim_end_matches(['.', '-']);
        let event = json!({
            "metadata": {"name": format!("{stem}.{:016x}", fastrand::u64(..))},
            "involvedObject": about,
            "type": severity,
            "reason": reason,
            "message": cut(plain(message), MAX_EVENT_BYTES),
            "source": {"component": NAME},
            "reportingComponent": NAME,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        if self.0.try_send(event).is_err() {
            debug!("dropping event {reason} of {name}: too many are waiting");
        }
    }
}
