//! `/pods`: this node's pods, as a PodList.

use http_body_util::BodyExt;
use hyper::header::ACCEPT_ENCODING;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::{Admin, NOT_JOINED};
use crate::api::body::{self, Body, BodyError};
use crate::api::list::Splitter;
use crate::api::path::Resource;
use crate::api::request::{RequestInfo, Selection};
use crate::api::{JSON, status};
use crate::auth::Caller;
use crate::compat::yurthub::ota::outline;
use crate::compat::yurthub::reply::{Refusal, typed};
use crate::proxy::{Answer, forward};
use crate::render::Reader;
use crate::server::Role;
use crate::upstream::{Credential, Outgoing};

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
        let selection = Selection::by_field("", "spec.nodeName", &self.node);
        let uri = selection.uri(&Resource::core("pods"), "", &[("resourceVersion", "0")]);
        let mut request = Outgoing::get(&uri, JSON);
        // The body is passed on as it comes.
        request.head.headers.remove(ACCEPT_ENCODING);
        let answer = match &self.role {
            Role::Waiting(_) => return Err(NOT_JOINED.into()),
            Role::Cloud => forward(&self.upstream, &Credential::Node, request).await,
            Role::Edge(edge) => {
                let reader = Reader {
                    caller: Caller::node(),
                    name: "holdfast".into(),
                };
                let info = RequestInfo::parse(&request.head);
                Box::pin(edge.proxy.handle(&reader, &info, request)).await
            }
        };
        match answer {
            Answer::Response(list) if list.status() == StatusCode::OK => Ok(list.into_body()),
            Answer::Response(refusal) => {
                let refusal = body::buffer(refusal).await.map_err(|it| it.to_string())?;
                Err(status::message(&refusal))
            }
            Answer::Watch(_) | Answer::Upgrade(..) => Err("the answer is no list".into()),
        }
    }
}
