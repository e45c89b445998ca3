//! kubelet's own writes. Online they go to the server like any other. Offline these few are
//! answered here, because refusing them would stop pods or fill the journal.

mod status;
mod status_patch;
mod table;
mod token;

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::CONTENT_TYPE;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use status_patch::StatusPatch;
pub use table::Chore;

use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::request::RequestInfo;
use crate::api::status::{already_exists, is_no_answer, json_reply, unavailable};
use crate::auth::{Auth, Caller};
use crate::cache::Cache;
use crate::render::{Reader, Renderer};
use crate::upstream::{Credential, Outgoing, Patience, Payload, Upstream, UpstreamError};

pub struct Writes {
    node: String,
    upstream: Arc<Upstream>,
    cache: Arc<Cache>,
    renderer: Arc<Renderer>,
    auth: Arc<Auth>,
    statuses: status::Statuses,
    /// The pods that were last given a placeholder, so that each is logged once.
    placeholders: parking_lot::Mutex<std::collections::VecDeque<String>>,
}

impl Writes {
    pub fn start(
        node: &str,
        upstream: Arc<Upstream>,
        cache: Arc<Cache>,
        renderer: Arc<Renderer>,
        auth: Arc<Auth>,
    ) -> Arc<Self> {
        let writes = Arc::new(Self {
            node: node.into(),
            upstream,
            cache,
            renderer,
            auth,
            statuses: Default::default(),
            placeholders: Default::default(),
        });
        tokio::spawn(writes.clone().settle_statuses());
        writes
    }

    pub fn chore(&self, method: &Method, call: &RequestInfo) -> Option<Chore> {
        Chore::of(method, call, &self.node)
    }

    pub async fn handle(
        &self,
        chore: Chore,
        call: &RequestInfo,
        head: Parts,
        body: Bytes,
    ) -> Reply {
        let mut request = Outgoing::new(head, Payload::Whole(body.clone()));
        if let Chore::Token {
            namespace,
            service_account,
        } = &chore
        {
            return self.token(namespace, service_account, request, &body).await;
        }
        request.heartbeat = chore.is_heartbeat();
        let method = request.head.method.clone();
        let content_type = request.head.headers.get(CONTENT_TYPE).cloned();
        // Only kubelet repeats what the cloud has not heard. Anyone else's patch would be lost.
        let is_kubelet = Reader::name_in(&request.head) == "kubelet";
        let patch = || StatusPatch::parse(content_type.as_ref()?, &body).filter(|_| is_kubelet);
        let write = match call {
            RequestInfo::Write(write) if self.cache.records_write(&Caller::node(), write) => {
                Some(write)
            }
            _ => None,
        };
        let is_cheaper =
            chore == Chore::NodeStatus && write.is_some() && request.prefers_protobuf();
        let protobuf = self.cache.node_protobuf().filter(|_| is_cheaper);
        if write.is_some() && protobuf.is_none() {
            request.ask_for_json(&[MediaType::Full]);
        }
        let registered = || {
            self.cache
                .stored_object(Resource::core("nodes"), "", &self.node)
        };
        let patience = if chore == Chore::Register && registered().await.is_none() {
            Patience::Full
        } else {
            Patience::Brief
        };
        let cause = match self.send(request, patience).await {
            Ok(mut reply) => {
                protobuf.inspect(|protobuf| protobuf.make_json(&mut reply));
                if let Some(write) = write {
                    self.cache
                        .written(&Caller::node(), write, &method, &reply)
                        .await;
                }
                if let Chore::PodStatus { namespace, name } = &chore {
                    if reply.status().is_success() {
                        self.status_was_heard(namespace, name);
                    } else if is_unheard(reply.status()) {
                        // kubelet is told, and tries again; but the power may go first.
                        self.keep_status(namespace, name, patch()).await;
                    }
                }
                return reply;
            }
            Err(cause) => cause,
        };

        // A server that is slow, or has dropped one connection, is not away.
        let is_away = matches!(cause, UpstreamError::NodeRejected)
            || !self.upstream.link().serves(&Credential::Node);
        let is_own = || table::name_in(&body).is_some_and(|name| name == self.node);
        let echo = |code: StatusCode| {
            let mut reply = json_reply(code, body.clone());
            if let Some(value) = &content_type {
                reply.headers_mut().insert(CONTENT_TYPE, value.clone());
            }
            reply
        };
        let answer = match chore {
            Chore::Register if is_own() => registered()
                .await
                .map(|_| already_exists("nodes", &self.node)),
            Chore::PodStatus { namespace, name } => {
                let kept = self.keep_status(&namespace, &name, patch()).await;
                kept.filter(|_| is_away)
            }
            _ if !is_away => None,
            Chore::ReadLease => Some(json_reply(StatusCode::OK, table::lease(&self.node))),
            Chore::CreateLease if is_own() => Some(echo(StatusCode::CREATED)),
            Chore::RenewLease if is_own() => Some(echo(StatusCode::OK)),
            // With the cloud's copy kubelet keeps sending its whole difference, so the cloud
            // catches up without any replay.
            Chore::NodeStatus => registered().await.filter(|stored| {
                let node = serde_json::from_slice(stored.body());
                (patch().zip(node.ok())).is_some_and(|(patch, node)| patch.will_be_repeated(&node))
            }),
            _ => None,
        };
        answer.unwrap_or_else(|| unavailable(&cause.to_string()))
    }

    async fn local_pod(&self, namespace: &str, name: &str) -> Option<Reply> {
        let pod = self
            .cache
            .stored_object(Resource::core("pods"), namespace, name)
            .await?;
        (crate::api::object::node_name(pod.body()) == self.node).then_some(pod)
    }

    async fn send(&self, request: Outgoing, patience: Patience) -> Result<Reply, UpstreamError> {
        if !self.upstream.is_online(&Credential::Node, patience).await {
            return Err(self.upstream.obstacle());
        }
        let reply = self.upstream.fetch(&Credential::Node, request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            Err(UpstreamError::NodeRejected)
        } else {
            Ok(reply)
        }
    }
}

/// Whether a server that is recovering may say this to any of kubelet's writes.
fn is_unheard(code: StatusCode) -> bool {
    code == StatusCode::FORBIDDEN || is_no_answer(code)
}
