//! Decisions, sent to the API server. Each fails if its object has changed since it was read.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::readiness::Turn;
use super::tolerations::Edit;
use crate::controller::Context;
use crate::controller::api::{Api, Error, Patch};
use crate::controller::node::Node;
use crate::controller::pod::Pod;

pub struct Writer {
    api: Api,
    writes: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Writer {
    pub fn new(context: &Context) -> Self {
        let writes = Family::default();
        context.registry.lock().register(
            "holdfast_controller_writes",
            "Writes of tolerations, readiness and node marks",
            writes.clone(),
        );
        Self {
            api: context.api.clone(),
            writes,
        }
    }

    pub async fn marks(&self, node: &Node, patch: &Value) -> Result<Node, Error> {
        self.send("node", &node.path(), Patch::Merge, patch).await
    }

    pub async fn readiness(&self, pod: &Pod, turn: Turn) -> Result<Pod, Error> {
        let out = turn != Turn::Restore;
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
        self.send("readiness", &path, Patch::Strategic, &patch)
            .await
    }

    /// A JSON patch, since any other kind would have to repeat every toleration whole.
    pub async fn tolerations(&self, pod: &Pod, edit: &Edit) -> Result<Pod, Error> {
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
        self.send("tolerations", &pod.path(), Patch::Json, &patch.into())
            .await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        what: &'static str,
        path: &str,
        kind: Patch,
        patch: &Value,
    ) -> Result<T, Error> {
        let outcome = self.api.patch(path, kind, patch).await;
        let result = match &outcome {
            Ok(_) => "written",
            Err(cause) if cause.is_stale() => "stale",
            Err(_) => "failed",
        };
        (self
            .writes
            .get_or_create(&[("what", what), ("result", result)]))
        .inc();
        outcome
    }
}
