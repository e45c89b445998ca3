//! The rules for callers with a token. Each applies only to a write that the server has taken from that
//! identity before.

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::HeaderValue;
use hyper::{Method, StatusCode};
use serde_json::Value;

pub use super::lease::{LeaseRequest, Leases};

use super::edit::{Edit, Rejection, is_same};
use super::table::{self, Row, Rule};
use super::{event, journaled, token};
use crate::api::body::Reply;
use crate::api::object::{self, mentions};
use crate::api::path::Target;
use crate::api::request::{RequestInfo, Write};
use crate::api::status::{already_exists, conflict, json_reply};
use crate::api::token::{TokenRequest, issued};
use crate::auth::{Auth, NODE, Need, Tokens, WriteRight};
use crate::cache::{Cache, recall, write};
use crate::node::{Field, Node, Owned, Pod, Writer};
use crate::render::{Reader, Renderer};
use crate::store::Store;

pub struct PodWrites {
    pub node: Arc<Node>,
    pub cache: Arc<Cache>,
    pub auth: Arc<Auth>,
    pub renderer: Arc<Renderer>,
    pub store: Store,
    pub leases: Arc<Leases>,
}

/// A request that has a row.
pub struct PodWrite<'a> {
    pub rule: Rule,
    pub reader: &'a Reader,
    pub method: Method,
    pub right: WriteRight,
    pub content_type: Option<HeaderValue>,
    /// `None` if it was not read, as when it is too large.
    pub body: Option<Bytes>,
}

impl PodWrite<'_> {
    pub fn target(&self) -> &Target {
        &self.right.target
    }

    fn key(&self) -> String {
        object::key(&self.target().namespace, &self.target().name)
    }

    fn edit(&self) -> Option<Edit> {
        Edit::parse(
            self.method == Method::PUT,
            self.content_type.as_ref(),
            self.body.as_ref()?,
        )
    }

    /// Of the object that it creates.
    fn new_name(&self) -> Option<String> {
        table::name_in(self.body.as_ref()?).filter(|name| !name.is_empty())
    }
}

impl PodWrites {
    pub async fn classify<'a>(
        &self,
        method: &Method,
        info: &'a RequestInfo,
    ) -> Option<(Rule, &'a Target)> {
        let (target, node) = (table::target_of(info)?, &self.node);
        if target.resource.is("", "pods") && method != Method::GET {
            node.pods.sync().await;
        }
        let is_local = || {
            node.pods
                .get(&object::key(&target.namespace, &target.name))
                .is_some()
        };
        Some((
            Row::of_pod(method, target, &node.name, &is_local)?.rule,
            target,
        ))
    }

    /// The pod that is calling, if it is one of this node's.
    pub async fn calling_pod(&self, request: &PodWrite<'_>) -> Option<Arc<Pod>> {
        let uid = request.reader.caller.pod_uid()?;
        self.node.pods.sync().await;
        self.node.pods.by_uid(&uid)
    }

    /// Lets what its writer wrote to the same object offline go first.
    pub async fn await_replay(&self, request: &PodWrite<'_>) {
        if let Some(object) = self.owned(request) {
            self.node
                .journal
                .await_replay(&request.right.identity, &object)
                .await;
        }
    }

    /// Takes in that the server has allowed it. `reply` is there if the rule needs it, and it is JSON.
    /// Returns whether the same would surely be answered offline.
    pub async fn record(
        &self,
        request: &PodWrite<'_>,
        code: StatusCode,
        reply: Option<&Reply>,
    ) -> bool {
        let (rights, right) = (&self.auth.write_rights, &request.right);
        let existed = code == StatusCode::CONFLICT
            && reply.is_some_and(|it| mentions(it.body(), "AlreadyExists"));
        let need = match request.rule {
            _ if !self.node.is_of_this_cluster().await => None,
            Rule::AlreadyExists if existed || code.is_success() => {
                let Some(name) = request.new_name() else {
                    return false;
                };
                let need = if existed {
                    Need::Start
                } else {
                    Need::Incidental
                };
                rights.learn(&right.named(&name), need).await;
                rights.learn(right, Need::Start).await;
                return existed;
            }
            _ if !code.is_success() => None,
            Rule::Journaled => self.record_owned(request, reply).await,
            Rule::LastToken => self.record_token(request, reply).await,
            Rule::LocalLease => self
                .calling_pod(request)
                .await
                .map(|pod| Need::Pod(pod.uid.clone())),
            Rule::Event => Some(Need::Start),
            _ => Some(Need::Incidental),
        };
        let Some(need) = need else {
            return false;
        };
        rights.learn(right, need).await;
        request.rule != Rule::Unchanged
    }

    /// `None` if the rule does not apply after all.
    pub async fn answer(&self, request: &PodWrite<'_>) -> Option<Reply> {
        let (right, target) = (&request.right, request.target());
        (self.auth.write_rights.has(right).await && self.node.is_of_this_cluster().await)
            .then_some(())?;
        match request.rule {
            Rule::AlreadyExists => {
                let name = request.new_name()?;
                let created = Target::new(target.resource.clone(), &target.namespace, &name);
                let exists = match recall::object(&self.cache, &right.identity, &created).await {
                    Some(stored) if stored.status() != StatusCode::FORBIDDEN => {
                        stored.status().is_success()
                    }
                    _ => self.auth.write_rights.has(&right.named(&name)).await,
                };
                exists.then(|| already_exists(&target.resource.plural, &name))
            }
            Rule::LastToken => {
                let (key, asked, _) = self.token_of(request).await?;
                Some(token::repeat(
                    target,
                    &asked,
                    &self.auth.tokens.replay(&key).await?,
                ))
            }
            Rule::Event => {
                self.store
                    .share(right.identity.user()?)
                    .is_ample()
                    .then_some(())?;
                let body = request.body.as_ref()?;
                event::create_for(&self.node.events, &right.identity, &target.namespace, body).await
            }
            Rule::Journaled | Rule::Unchanged => self.edit(request).await,
            _ => None,
        }
    }

    fn owned(&self, request: &PodWrite<'_>) -> Option<Owned> {
        let object = Owned::of(&request.target().resource, &request.key(), &self.node.name);
        object.filter(|_| request.rule == Rule::Journaled)
    }

    /// No right is noted for a write that could not be read offline either, so that `check` can tell.
    async fn record_owned(&self, request: &PodWrite<'_>, reply: Option<&Reply>) -> Option<Need> {
        let (object, edit) = (self.owned(request)?, request.edit()?);
        self.node.journal.overtaken(&object, &edit.fields()).await;
        // The journal starts from the node's copy, so that must not be older than this write either.
        let write = Write {
            target: request.target().clone(),
            accepts_json: true,
        };
        write::written(&self.cache, &NODE, &write, &request.method, reply?).await;
        Some(match object {
            Owned::Pod(key) => Need::Pod(self.node.pods.get(&key)?.uid.clone()),
            _ => Need::Start,
        })
    }

    async fn record_token(&self, request: &PodWrite<'_>, reply: Option<&Reply>) -> Option<Need> {
        let (key, asked, pod) = self.token_of(request).await?;
        let (token, share) = (
            issued(reply?)?,
            self.store.share(request.right.identity.user()?),
        );
        let is_for_server = asked.audiences.is_empty();
        self.auth
            .record_requested(&key, &pod.uid, token, is_for_server, &share)
            .await;
        Some(Need::Start)
    }

    /// The key of the token that is asked for, the request, and the pod that asks.
    async fn token_of(&self, request: &PodWrite<'_>) -> Option<(String, TokenRequest, Arc<Pod>)> {
        let (account, asked) = (
            request.target(),
            TokenRequest::parse(request.body.as_ref()?)?,
        );
        let pod = self.calling_pod(request).await?;
        let key = Tokens::requested_key(&account.namespace, &account.name, &pod.uid, &asked);
        Some((key, asked, pod))
    }

    async fn edit(&self, request: &PodWrite<'_>) -> Option<Reply> {
        let (target, shown) = (request.target(), self.shown(request).await?);
        let wanted = match request.edit()?.applied_to(target, &shown) {
            Ok(wanted) => wanted,
            Err(Rejection::Conflict) => {
                return Some(conflict(&target.resource.plural, &target.name));
            }
            Err(Rejection::Unknown) => return None,
        };
        if !is_same(&shown, &wanted) {
            self.journal(request, &shown, &wanted).await?;
        }
        Some(json_reply(
            StatusCode::OK,
            self.shown(request).await?.to_string(),
        ))
    }

    /// What the writer's get would show. The reply to a write has the whole object too, so where the
    /// writer has no copy of what this node owns, the node's will do.
    async fn shown(&self, request: &PodWrite<'_>) -> Option<Value> {
        let target = request.target();
        let whole = Target::new(target.resource.clone(), &target.namespace, &target.name);
        let own = recall::object(&self.cache, &request.right.identity, &whole).await;
        let stored = match own.filter(|it| it.status().is_success()) {
            None if request.rule == Rule::Journaled => {
                recall::object(&self.cache, &NODE.identity, &whole).await?
            }
            own => own?,
        };
        let shown = self.renderer.object(request.reader, &whole, stored).await;
        serde_json::from_slice(shown.status().is_success().then(|| shown.body())?).ok()
    }

    async fn journal(&self, request: &PodWrite<'_>, shown: &Value, wanted: &Value) -> Option<()> {
        let (object, journal) = (self.owned(request)?, &self.node.journal);
        let with_changes = |object: &Value| {
            let mut changed = object.clone();
            for field in Field::differing(shown, wanted) {
                field.set(&mut changed, field.get(wanted));
            }
            changed
        };
        let current = journal.shown(&object).await?;
        let is_possible = journaled::is_allowed_to_a_pod(request.target(), shown, wanted)
            && is_same(&with_changes(shown), wanted)
            && current["metadata"]["uid"] == shown["metadata"]["uid"]
            // The replay needs a token.
            && self.auth.caller_of(&request.right.identity).await.is_some();
        is_possible.then_some(())?;
        let writer = Writer {
            identity: request.right.identity.clone(),
            is_update: request.method == Method::PUT,
            subresource: request.target().subresource.clone(),
        };
        journal
            .add_changes(&writer, &object, &current, &with_changes(&current))
            .await
    }
}
