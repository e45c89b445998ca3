//! A small, read-only Kubernetes API of this node alone, for the person beside the box. It answers from
//! what the agent has anyway, online and offline, so kubectl and k9s need to have read nothing before.

mod diagnosis;
mod discovery;
mod lists;
mod logs;
mod objects;

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use hyper::http::request::Parts;
use hyper::{Method, Response};

pub use diagnosis::{CLOUD_IS_CAUSE, WHY};
pub use logs::{Log, LogQuery};
pub use objects::Kind;

use crate::api::body::{self, Body, Reply};
use crate::api::path::Path;
use crate::api::request::{Get, RequestInfo, Subject};
use crate::api::status;
use crate::autonomy::Manager;
use crate::node::Node;
use crate::render::Renderer;
use crate::upstream::Upstream;

/// Where the admin listener serves it.
pub const PREFIX: &str = "/node";

pub struct LocalApi {
    pub node: Arc<Node>,
    pub renderer: Arc<Renderer>,
    pub manager: Arc<Manager>,
    pub upstream: Arc<Upstream>,
    pub pod_logs: PathBuf,
}

impl LocalApi {
    /// The request's path is without the [`PREFIX`].
    pub async fn answer(self: &Arc<Self>, head: &Parts, body: Bytes) -> Response<Body> {
        let answered = self.route(head, body).await;
        answered.unwrap_or_else(|reply| reply.map(body::full))
    }

    /// Every reply that is whole at once comes as the error.
    async fn route(self: &Arc<Self>, head: &Parts, body: Bytes) -> Result<Response<Body>, Reply> {
        if let Path::Resource(target) = Path::parse(head.uri.path()) {
            match (&head.method, &*target.resource.plural, &*target.subresource) {
                (&Method::GET, "pods", "log") => return logs::answer(self, &target, head).await,
                (&Method::POST, "selfsubjectaccessreviews", "") => {
                    return Err(discovery::review(&body));
                }
                (&Method::GET, _, "") => {}
                _ => {
                    return Err(status::forbidden(
                        "this kubeconfig only reads; `holdfast restart POD` restarts a pod's containers",
                    ));
                }
            }
        }
        match RequestInfo::parse(head) {
            RequestInfo::Get(Get {
                subject: Subject::Discovery(path),
                ..
            }) => Err(discovery::document(self, &path).await),
            RequestInfo::Get(Get {
                subject: Subject::Object(target),
                media_types,
                ..
            }) => Err(lists::get(self, &target, &media_types).await?),
            RequestInfo::List(list) => Err(lists::list(self, &list.collection).await?),
            RequestInfo::Watch(watch) => lists::watch(self.clone(), watch).await,
            RequestInfo::Invented => Err(lists::outdated()),
            _ => Err(discovery::not_served()),
        }
    }
}
