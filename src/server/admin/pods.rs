//! `/pods`: this node's pods, as a PodList.

use http_body_util::BodyExt;
use hyper::header::ACCEPT_ENCODING;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::text::{Refusal, typed};
use super::{Admin, NOT_JOINED};
use crate::api::body::{self, Body, BodyError};
use crate::api::list::Splitter;
use crate::api::path::Resource;
use crate::api::request::{Collection, List, Selection, VersionMatch};
use crate::api::{JSON, status};
use crate::auth::Caller;
use crate::cache::Outcome;
use crate::render::Reader;
use crate::server::{Role, forward};
use crate::upstream::{Credential, Outgoing};

const STATIC_POD_HASH: &str = "openyurt.io/static-pod-hash";

impl Admin {
    pub(super) async fn pods(&self) -> Result<Response<Body>, Refusal> {
        let listed = self.list_pods().await;
        listed
            .map(|body| typed(JSON, body))
            .map_err(|cause| Refusal::logged("Get pod list failed", &cause))
    }

    /// All that a pod gets. OpenYurt's upgrade worker waits until a static pod runs with a new hash.
    pub(super) async fn static_pods(&self) -> Result<Response<Body>, Refusal> {
        let listed = async {
            let (mut list, mut splitter) = (self.list_pods().await?, Splitter::default());
            let mut items = Vec::new();
            while let Some(frame) = list.frame().await {
                let piece = frame?.into_data().unwrap_or_default();
                let mut rest = &piece[..];
                while let Some(pod) = splitter.next_item(&mut rest)? {
                    items.extend(outline(&serde_json::from_slice(&pod)?));
                }
            }
            splitter.finish()?;
            Ok(json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}))
        };
        let listed: Result<Value, BodyError> = listed.await;
        listed
            .map(|list| typed(JSON, body::full(list.to_string().into())))
            .map_err(|cause| Refusal::logged("Get pod list failed", &cause.to_string()))
    }

    async fn list_pods(&self) -> Result<Body, String> {
        let pods = Resource::core("pods");
        let selection = Selection::by_field("", "spec.nodeName", &self.node);
        let uri = format!(
            "{}?resourceVersion=0&fieldSelector=spec.nodeName%3D{}",
            pods.path("", ""),
            self.node
        );
        match &self.role {
            Role::Waiting(_) => return Err(NOT_JOINED.into()),
            Role::Cloud => {}
            Role::Edge(edge) => {
                let reader = Reader {
                    caller: Caller::node(),
                    name: "holdfast".into(),
                };
                let list = List {
                    collection: Collection::of(pods, selection),
                    version_match: VersionMatch::NotOlderThan(0),
                    limit: None,
                    continue_token: None,
                };
                match edge.renderer.list(&reader, &list).await {
                    Outcome::Serve(response) => return Ok(response.into_body()),
                    Outcome::Reply(reply) => return Err(status::message(&reply)),
                    Outcome::Forward(_) | Outcome::Uncovered(_) => {}
                }
            }
        }
        let mut request = Outgoing::get(&uri, JSON);
        // The body is passed on as it comes.
        request.head.headers.remove(ACCEPT_ENCODING);
        match forward::send(&self.upstream, &Credential::Node, request).await {
            Ok(response) if response.status() == StatusCode::OK => Ok(response.into_body()),
            Ok(response) => Err(format!("the API server answers {}", response.status())),
            Err(refusal) => Err(status::message(&refusal)),
        }
    }
}

/// `None` unless the pod is of a YurtStaticSet.
fn outline(pod: &Value) -> Option<Value> {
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
