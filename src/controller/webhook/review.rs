//! Answers the API server when the node controller marks a pod NotReady. No write is ever denied.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use k8s_openapi::jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::PATH;
use crate::controller::Context;
use crate::controller::listener::{Reply, reply, text};
use crate::controller::standing::holds;

/// Callers are not authenticated, so these bound memory. A larger pod is left to the reconciler.
const MAX_BODY: usize = 1 << 20;
const MAX_READING: usize = 16;
/// The API server has long given up by then.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Reviewer {
    context: Context,
    reading: Arc<Semaphore>,
    reviews: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Deserialize)]
struct Review {
    request: Update,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Update {
    uid: String,
    object: Reviewed,
    old_object: Reviewed,
}

/// A pod, with its conditions whole so that one can be put back as it was.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Reviewed {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    uid: Box<str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Value>,
}

impl Reviewer {
    pub fn new(context: &Context) -> Self {
        let reviews = context.register_metric(
            "holdfast_controller_webhook_reviews",
            "NotReady marks that the webhook undid or let pass",
        );
        Self {
            context: context.clone(),
            reading: Arc::new(Semaphore::new(MAX_READING)),
            reviews,
        }
    }

    pub async fn answer(self, request: Request<Incoming>) -> Reply {
        if request.method() != Method::POST || request.uri().path() != PATH {
            return text(StatusCode::NOT_FOUND, "this port is for the API server\n");
        }
        let read = async {
            let _turn = self.reading.acquire().await;
            let body = Limited::new(request.into_body(), MAX_BODY).collect().await;
            serde_json::from_slice(&body.ok()?.to_bytes()).ok()
        };
        let Ok(Some(Review { request: update })) = timeout(PATIENCE, read).await else {
            return text(
                StatusCode::BAD_REQUEST,
                "expected an AdmissionReview of a pod's update\n",
            );
        };
        let mut response = json!({"uid": update.uid, "allowed": true});
        let mut verdict = "passed";
        if let Some(patch) = undo(&update)
            && self.is_held(&update.old_object)
        {
            response["patchType"] = json!("JSONPatch");
            response["patch"] = json!(BASE64_STANDARD.encode(patch.to_string()));
            verdict = "held";
        }
        self.reviews.get_or_create(&[("verdict", verdict)]).inc();
        let review = json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        });
        reply(StatusCode::OK, "application/json", review.to_string())
    }

    /// A node that looks Ready is held too. Its marks may outrun our watch, or come after it has
    /// returned: the node controller goes through its pods one by one.
    fn is_held(&self, pod: &Reviewed) -> bool {
        let (cache, name) = (&self.context.cache, &pod.spec.node_name);
        let known = cache
            .pods_on(name)
            .into_iter()
            .find(|it| it.uid == pod.metadata.uid);
        let pod = known.unwrap_or_default();
        (cache.node(name))
            .is_some_and(|node| holds(&pod, &node, self.context.require_grant, Timestamp::now()))
    }
}

/// A JSON patch that puts Ready back, if this update does no more than mark the pod.
fn undo(update: &Update) -> Option<Value> {
    let is_ready = |condition: &Value| condition["type"] == "Ready";
    let before = update
        .old_object
        .status
        .conditions
        .iter()
        .find(|c| is_ready(c))?;
    let conditions = &update.object.status.conditions;
    let index = conditions.iter().position(is_ready)?;
    let after = &conditions[index];
    let marked = before["status"] == "True"
        && after["status"] == "False"
        && after["reason"] == before["reason"];
    marked.then(|| {
        json!([{"op": "replace", "path": format!("/status/conditions/{index}"), "value": before}])
    })
}
