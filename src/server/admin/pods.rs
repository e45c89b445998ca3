//! `/pods`: this node's pods, as a PodList.

use http_body_util::BodyExt;
use hyper::header::ACCEPT_ENCODING;
use hyper::{Response, StatusCode};
use serde_json::json;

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
    pub(super) async fn pods(&self, in_pod: bool) -> Result<Response<Body>, Refusal> {
        let listed = match self.list_pods().await {
            Ok(list) if in_pod => static_pods(list).await.map_err(|cause| cause.to_string()),
            listed => listed,
        };
        listed
            .map(|body| typed(JSON, body))
            .map_err(|cause| Refusal::logged("Get pod list failed", &cause))
    }

    async fn list_pods(&self) -> Result<Body, String> {
        let selection = Selection::by_field("", "spec.nodeName", &self.node);
        let uri = selection.uri(&Resource::core("pods"), "", &[("resourceVersion", "0")]);
        let mut request = Outgoing::get(&uri, JSON);
        // The body is passed on as it comes.
        request.head.headers.remove(ACCEPT_ENCODING);
        let answer = match &self.router.role {
            Role::Waiting(_) => return Err(NOT_JOINED.into()),
            Role::Cloud => forward(&self.router.upstream, &Credential::Node, request).await,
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

/// All that a pod gets. OpenYurt's upgrade worker waits until a static pod runs with a new hash.
async fn static_pods(mut list: Body) -> Result<Body, BodyError> {
    let (mut splitter, mut items) = (Splitter::default(), Vec::new());
    while let Some(frame) = list.frame().await {
        let piece = frame?.into_data().unwrap_or_default();
        let mut rest = &piece[..];
        while let Some(pod) = splitter.next_item(&mut rest)? {
            items.extend(outline(&serde_json::from_slice(&pod)?));
        }
    }
    splitter.finish()?;
    let list = json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items});
    Ok(body::full(list.to_string().into()))
}
