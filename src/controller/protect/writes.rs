//! Decisions, sent to the API server. Each fails if its object has changed since it was read.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde_json::{Value, json};

use super::readiness::Turn;
use super::tolerations::Edit;
use crate::controller::Context;
use crate::controller::api::{self, Api, Patch};
use crate::controller::node::Node;
use crate::controller::pod::Pod;

pub enum Write {
    Readiness(Arc<Pod>, Turn),
    Tolerations(Arc<Pod>, Edit),
    Marks(Arc<Node>, Value),
    Lapse(Arc<Node>, Value),
}

/// What a write changes, and the UID of its object.
pub type Target = (&'static str, Box<str>);

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error("the API server accepted the change, but a mutating webhook or policy undid it")]
    Undone,
}

impl WriteError {
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::Api(cause) if cause.is_stale())
    }
}

impl Write {
    pub fn target(&self) -> Target {
        match self {
            Self::Readiness(pod, _) => ("readiness", pod.uid.clone()),
            Self::Tolerations(pod, _) => ("tolerations", pod.uid.clone()),
            Self::Marks(node, _) => ("node", node.uid.as_str().into()),
            Self::Lapse(node, _) => ("condition", node.uid.as_str().into()),
        }
    }

    pub fn pod(&self) -> Option<&Pod> {
        match self {
            Self::Readiness(pod, _) | Self::Tolerations(pod, _) => Some(pod),
            Self::Marks(..) | Self::Lapse(..) => None,
        }
    }

    /// Of the object that it was worked out from.
    pub fn version(&self) -> &str {
        match self {
            Self::Readiness(pod, _) | Self::Tolerations(pod, _) => &pod.resource_version,
            Self::Marks(node, _) | Self::Lapse(node, _) => &node.resource_version,
        }
    }
}

pub struct Writer {
    api: Api,
    writes: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Writer {
    pub fn new(context: &Context) -> Self {
        let writes = context.register_metric(
            "holdfast_controller_writes",
            "Writes of tolerations, readiness, node marks and the Autonomy condition",
        );
        Self {
            api: context.api.clone(),
            writes,
        }
    }

    pub async fn send(&self, write: &Write) -> Result<(), WriteError> {
        let took_effect = match write {
            Write::Readiness(pod, turn) => self.readiness(pod, *turn).await,
            Write::Tolerations(pod, edit) => self.tolerations(pod, edit).await,
            Write::Marks(node, patch) => self.node(node, "", Patch::Merge, patch).await,
            Write::Lapse(node, patch) => self.node(node, "/status", Patch::Strategic, patch).await,
        };
        let outcome = match took_effect {
            Ok(true) => Ok(()),
            Ok(false) => Err(WriteError::Undone),
            Err(cause) => Err(cause.into()),
        };
        let result = match &outcome {
            Ok(()) => "written",
            Err(cause) if cause.is_stale() => "stale",
            Err(_) => "failed",
        };
        let labels = [("what", write.target().0), ("result", result)];
        self.writes.get_or_create(&labels).inc();
        outcome
    }

    async fn node(
        &self,
        node: &Node,
        subresource: &str,
        kind: Patch,
        patch: &Value,
    ) -> Result<bool, api::Error> {
        let path = node.path() + subresource;
        let written: Node = self.api.patch(&path, kind, patch).await?;
        Ok(written.resource_version != node.resource_version)
    }

    async fn readiness(&self, pod: &Pod, turn: Turn) -> Result<bool, api::Error> {
        let out = turn.takes_out();
        let patch = json!({
            "metadata": {"resourceVersion": pod.resource_version},
            "status": {"conditions": [{
                "type": "Ready",
                "status": if out { "False" } else { "True" },
                "reason": out.then(|| turn.reason()),
                "message": out.then(|| turn.message()),
                "lastTransitionTime": Time(Timestamp::now()),
            }]},
        });
        let path = format!("{}/status", pod.path());
        let written: Pod = self.api.patch(&path, Patch::Strategic, &patch).await?;
        Ok(written.ready != pod.ready)
    }

    /// A JSON patch, since any other kind would have to repeat every toleration whole.
    async fn tolerations(&self, pod: &Pod, edit: &Edit) -> Result<bool, api::Error> {
        let set = |path: &str, value: Value| match value {
            Value::Null => json!({"op": "remove", "path": path}),
            value => json!({"op": "add", "path": path, "value": value}),
        };
        let mut patch = vec![set(
            "/metadata/resourceVersion",
            json!(pod.resource_version),
        )];
        if pod.annotations.is_none() {
            patch.push(set("/metadata/annotations", json!({})));
        }
        for (key, value) in &edit.annotations {
            let path = format!("/metadata/annotations/{}", key.replace('/', "~1"));
            patch.push(set(&path, json!(value)));
        }
        for (index, seconds) in &edit.seconds {
            let path = format!("/spec/tolerations/{index}/tolerationSeconds");
            patch.push(set(&path, json!(seconds)));
        }
        let written: Pod = (self.api.patch(&pod.path(), Patch::Json, &patch.into())).await?;
        let has = |(index, seconds): &(usize, Option<i64>)| {
            (written.tolerations.get(*index)).is_some_and(|entry| entry.seconds == *seconds)
        };
        Ok(written.resource_version != pod.resource_version && edit.seconds.iter().all(has))
    }
}
