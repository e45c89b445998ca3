//! The writes in the [`table`]: here the node's, and in [`pods`] those of callers with a token. Each is sent to the API server, and its result is recorded. If
//! the server does not take it, its rule may answer instead.

mod edit;
mod event;
mod journaled;
mod lease;
pub mod pods;
mod shutdown;
mod status_patch;
mod table;
mod token;

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use serde_json::Value;

pub use table::{Row, Rule};

use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::object::{self, Object};
use crate::api::path::{Resource, Target};
use crate::api::pod::has_ended;
use crate::api::protobuf;
use crate::api::request::{RequestInfo, Write};
use crate::api::status::{already_exists, is_no_answer, json_reply, unavailable};
use crate::api::token::issued;
use crate::auth::{Auth, Caller, Identity};
use crate::cache::{Cache, recall, write};
use crate::node::{LocalStatus, Node, Owned, Token, Writer};
use crate::render::Reader;
use crate::upstream::{Credential, Outgoing, Payload, StartupTimeout, Upstream, UpstreamError};
use status_patch::StatusPatch;
use table::Owner;
use token::Replays;

const VOLUMES_IN_USE: &str = "volumesInUse";

pub struct Writes {
    node: Arc<Node>,
    upstream: Arc<Upstream>,
    cache: Arc<Cache>,
    auth: Arc<Auth>,
    replays: Replays,
    ends: shutdown::Ends,
}

/// A request that has a row.
struct Request<'a> {
    row: &'a Row,
    method: Method,
    target: &'a Target,
    content_type: Option<HeaderValue>,
    body: Bytes,
    is_kubelets: bool,
    /// Set if the cache keeps the object that the server answers with.
    cached: Option<&'a Write>,
    /// Set if it asks for a token that is bound to a pod.
    token: Option<Token>,
}

/// Why the server has not taken a write.
#[derive(Clone, Copy, PartialEq)]
enum Unheard {
    /// A server that is recovering may give this code to any of kubelet's writes.
    Refused(StatusCode),
    /// The server is slow, or has dropped one connection.
    NoReply,
    Offline,
}

impl Request<'_> {
    /// Only kubelet repeats what the cloud has not heard. Anyone else's patch would be lost.
    fn repeated_patch(&self, stored: &Reply) -> Option<(StatusPatch, Value)> {
        let patch = self.patch()?;
        let object = serde_json::from_slice(stored.body()).ok()?;
        (self.is_kubelets && patch.will_be_repeated(&object)).then_some((patch, object))
    }

    fn patch(&self) -> Option<StatusPatch> {
        StatusPatch::parse(self.content_type.as_ref()?, &self.body)
    }

    /// Whether it may write a field that the journal has.
    fn follows_journal(&self) -> bool {
        self.row.rule == Rule::Journaled
            || (self.row.rule == Rule::StoredNode && self.patch().is_some_and(|it| !it.is_report()))
    }

    /// The whole object that it sends, as JSON or protobuf.
    fn object(&self) -> Option<Value> {
        protobuf::written_object(&self.body)
    }

    fn key(&self) -> String {
        object::key(&self.target.namespace, &self.target.name)
    }
}

impl Writes {
    pub fn new(
        node: Arc<Node>,
        upstream: Arc<Upstream>,
        cache: Arc<Cache>,
        auth: Arc<Auth>,
    ) -> Self {
        Self {
            node,
            upstream,
            cache,
            auth,
            replays: Replays::default(),
            ends: shutdown::Ends::default(),
        }
    }

    pub fn classify(&self, method: &Method, info: &RequestInfo) -> Option<&'static Row> {
        Row::of(method, info, &self.node.name).filter(|row| row.owner != Owner::Nobody)
    }

    pub async fn handle(&self, row: &Row, info: &RequestInfo, head: Parts, body: Bytes) -> Reply {
        let nothing = Target::default();
        let target = table::target_of(info).unwrap_or(&nothing);
        let is_token = row.rule == Rule::LastToken;
        let request = Request {
            row,
            method: head.method.clone(),
            target,
            content_type: head.headers.get(CONTENT_TYPE).cloned(),
            is_kubelets: Reader::name_in(&head) == "kubelet",
            cached: match info {
                RequestInfo::Write(it) if write::records_write(&Caller::node(), it) => Some(it),
                _ => None,
            },
            token: is_token.then(|| token::requested(target, &body)).flatten(),
            body,
        };
        let (unheard, refusal) = match self.send(&request, head).await {
            Ok(reply) if reply.status().is_success() => {
                self.record(&request, &reply).await;
                return reply;
            }
            Ok(reply) if reply.status() == 403 || is_no_answer(reply.status()) => {
                (Unheard::Refused(reply.status()), reply)
            }
            Ok(reply) => return reply,
            Err(cause) => {
                let why = match (is_token, &request.token) {
                    (false, _) => "",
                    (true, None) => ", and only tokens that are bound to a pod are kept",
                    (true, Some(_)) => ", and the pod is not one of this node's",
                };
                let is_offline = matches!(cause, UpstreamError::NodeRejected)
                    || !self.upstream.link().serves(&Credential::Node);
                let unheard = match is_offline {
                    true => Unheard::Offline,
                    false => Unheard::NoReply,
                };
                (unheard, unavailable(&format!("{cause}{why}")))
            }
        };
        self.answer(&request, unheard).await.unwrap_or(refusal)
    }

    async fn send(&self, request: &Request<'_>, mut head: Parts) -> Result<Reply, UpstreamError> {
        // A write that has no stored answer waits longer for the link.
        let has_answer = match (request.row.rule, &request.token) {
            (Rule::AlreadyExists, _) => self.node.journal.shown(&Owned::Node).await.is_some(),
            (_, Some(token)) => self.auth.tokens.has(&token.key()).await,
            (rule, None) => rule != Rule::LastToken,
        };
        let startup_timeout = match has_answer {
            true => StartupTimeout::Brief,
            false => StartupTimeout::Full,
        };
        let kept_back = self.without_shutdown(request).await;
        let body =
            kept_back.inspect(|body| _ = head.headers.insert(CONTENT_LENGTH, body.len().into()));
        let body = body.unwrap_or_else(|| request.body.clone());
        let mut outgoing = Outgoing::new(head, Payload::Whole(body));
        outgoing.heartbeat = request.row.is_heartbeat();
        let is_cached = request.cached.is_some();
        let is_cheaper = request.row.rule == Rule::StoredNode && outgoing.prefers_protobuf();
        let protobuf = (self.cache.client.node_protobuf()).filter(|_| is_cached && is_cheaper);
        // A token is read from either encoding, and protobuf is the shorter.
        let needs_json = is_cached || (request.token.is_some() && !outgoing.prefers_protobuf());
        if needs_json && protobuf.is_none() {
            outgoing.ask_for_json(&[MediaType::Full]);
        }
        let online = self.upstream.is_online(&Credential::Node, startup_timeout);
        if !online.await {
            return Err(self.upstream.unavailable_reason());
        }
        if request.follows_journal() {
            self.node
                .journal
                .await_replay(&Identity::Node, &Owned::Node)
                .await;
        }
        let mut reply = self.upstream.fetch(&Credential::Node, outgoing).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            return Err(UpstreamError::NodeRejected);
        }
        protobuf.inspect(|protobuf| protobuf.make_json(&mut reply));
        Ok(reply)
    }

    /// What the cloud is to hear instead, if this reports that a graceful shutdown has ended a pod.
    async fn without_shutdown(&self, request: &Request<'_>) -> Option<Bytes> {
        let is_status = request.row.rule == Rule::LocalStatus && request.is_kubelets;
        (is_status && shutdown::may_end_a_pod(&request.body)).then_some(())?;
        self.node.pods.sync().await;
        let pod = self.node.pods.get(&request.key())?;
        let node = self.node.journal.shown(&Owned::Node).await?;
        shutdown::is_to_return(&pod, &node).then_some(())?;
        let patch = shutdown::without_end(&request.body)?;
        (self.ends.is_news(&pod) || self.node.kubelet.is_shutting_down())
            .then(|| patch.to_string().into())
    }

    /// Takes in the reply to a write that succeeded.
    async fn record(&self, request: &Request<'_>, reply: &Reply) {
        if let Some(write) = request.cached {
            let (caller, method) = (Caller::node(), &request.method);
            write::written(&self.cache, &caller, write, method, reply).await;
        }
        if let Some(token) = &request.token
            && let Some(issued) = issued(reply)
        {
            token.record(&self.auth, issued).await;
        }
        match request.row.rule {
            Rule::LocalStatus => self.node.statuses.heard(&request.key()),
            Rule::Event => _ = event::heard(&self.node.events, reply),
            Rule::StoredNode if request.is_kubelets => {
                let fields = request.patch().map(|it| it.fields()).unwrap_or_default();
                self.node.journal.overtaken(&Owned::Node, &fields).await;
                self.node.kubelet.reported(reply.body());
            }
            _ => {}
        }
    }

    /// `None` if the rule does not apply after all.
    async fn answer(&self, request: &Request<'_>, unheard: Unheard) -> Option<Reply> {
        let (Request { row, body, .. }, node) = (request, &self.node.name);
        let body_must_name_node = row.owner == Owner::NewNode || row.rule == Rule::Echo;
        if body_must_name_node && table::name_in(body)? != *node {
            return None;
        }
        match (row.rule, unheard) {
            (Rule::AlreadyExists, Unheard::NoReply | Unheard::Offline) => {
                self.register(request).await
            }
            (Rule::InventedLease, Unheard::Offline) => {
                Some(json_reply(StatusCode::OK, table::lease(node)))
            }
            (Rule::Echo, Unheard::Offline) => {
                let mut reply = match request.method {
                    Method::POST => json_reply(StatusCode::CREATED, body.clone()),
                    _ => json_reply(StatusCode::OK, body.clone()),
                };
                if let Some(value) = &request.content_type {
                    reply.headers_mut().insert(CONTENT_TYPE, value.clone());
                }
                Some(reply)
            }
            (Rule::StoredNode, Unheard::Offline) => self.patch_node(request).await,
            (Rule::Journaled, Unheard::Offline) if request.is_kubelets => {
                let shown = self.node.journal.shown(&Owned::CSINode).await?;
                self.journal(Owned::CSINode, &shown, request.object()?)
                    .await
            }
            // Online kubelet is told, and tries again; but the power may go first.
            (Rule::LocalStatus, _) => {
                (self.keep_status(request).await).filter(|_| unheard == Unheard::Offline)
            }
            // kubelet does not send an Event again, whatever the error.
            (Rule::Event, _) if unheard != Unheard::Refused(StatusCode::FORBIDDEN) => {
                event::answer(&self.node.events, request).await
            }
            (Rule::LastToken, _) => self.last_token(request, unheard).await,
            _ => None,
        }
    }

    /// Returns the cloud's copy of the pod.
    async fn keep_status(&self, request: &Request<'_>) -> Option<Reply> {
        let stored = self.local_pod(request, &request.target.name).await?;
        let (patch, mut pod) = request.repeated_patch(&stored)?;
        let earlier = self.node.statuses.get(&request.key()).await;
        let finished = earlier.filter(|it| it.finished && pod["metadata"]["uid"] == it.uid);
        // The difference is from what kubelet was shown.
        let mut merged = (finished.as_ref()).map_or_else(|| pod["status"].take(), |it| it.status());
        patch.apply_to(&mut merged);
        *pod.get_mut("status")? = merged;
        let (status, has_ended) = (LocalStatus::of(&pod), has_ended(&pod["status"]));
        if status.finished || finished.is_none() {
            self.node.statuses.set(&request.key(), status).await;
            if has_ended {
                self.node.replacements.ended(&request.key()).await;
            }
        }
        Some(stored)
    }

    async fn last_token(&self, request: &Request<'_>, unheard: Unheard) -> Option<Reply> {
        let token = request.token.as_ref()?;
        // A server that is recovering must not stop a boot. But a ready one will soon give a real
        // token, which is worth the wait if none is on record.
        if let Unheard::Refused(code) = unheard
            && !self.auth.tokens.has(&token.key()).await
            && !(is_no_answer(code) && self.upstream.recheck_readiness().is_zero())
        {
            return None;
        }
        let stored = self.local_pod(request, &token.pod_name).await?;
        (Object::parse(stored.body()).ok()?.metadata.uid == token.pod_uid).then_some(())?;
        Some(self.replays.reply(&self.auth, token).await)
    }

    async fn register(&self, request: &Request<'_>) -> Option<Reply> {
        let node = self.node.journal.shown(&Owned::Node).await?;
        if request.is_kubelets {
            let csi_node = self
                .node
                .journal
                .shown(&Owned::CSINode)
                .await
                .unwrap_or_default();
            (self.node.journal.register(&request.body, &node, &csi_node)).await?;
        }
        Some(already_exists("nodes", &self.node.name))
    }

    async fn patch_node(&self, request: &Request<'_>) -> Option<Reply> {
        let patch = request.patch().filter(|_| request.is_kubelets)?;
        let mut node = self.node.journal.shown(&Owned::Node).await?;
        if !patch.will_be_repeated(&node) {
            let wanted = patch.applied_if_not_to_status(&node)?;
            return self.journal(Owned::Node, &node, wanted).await;
        }
        let mut reported = node.clone();
        patch.apply_to(reported.get_mut("status")?);
        // If there is no room, kubelet is shown the cloud's and sends its own again.
        (self
            .node
            .journal
            .add_changes(&Writer::kubelet(), &Owned::Node, &node, &reported))
        .await;
        self.node.kubelet.reported(reported.to_string().as_bytes());
        // kubelet mounts an attached volume only once a reply lists it here.
        let status = node.get_mut("status")?.as_object_mut()?;
        status.remove(VOLUMES_IN_USE);
        status.extend(
            reported["status"]
                .get(VOLUMES_IN_USE)
                .map(|it| (VOLUMES_IN_USE.into(), it.clone())),
        );
        Some(json_reply(StatusCode::OK, node.to_string()))
    }

    async fn journal(&self, object: Owned, shown: &Value, wanted: Value) -> Option<Reply> {
        journaled::is_allowed(shown, &wanted).then_some(())?;
        self.node
            .journal
            .record(&Writer::kubelet(), &object, shown, &wanted)
            .await?;
        Some(json_reply(StatusCode::OK, wanted.to_string()))
    }

    async fn local_pod(&self, request: &Request<'_>, name: &str) -> Option<Reply> {
        let (pods, namespace) = (Resource::core("pods"), &request.target.namespace);
        let pod = recall::stored_object(&self.cache, pods, namespace, name).await?;
        (object::node_name(pod.body()) == self.node.name).then_some(pod)
    }
}
