//! An edge node's requests: each goes to the part that can also answer it offline.

use std::hash::Hash;
use std::sync::Arc;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use tokio::sync::watch;

use super::connection::Answer;
use super::forward::{self, answer, forward, payload};
use crate::api::media_type::MediaType;
use crate::api::object::mentions;
use crate::api::path::{Path, Resource};
use crate::api::request::{Get, List, RequestInfo, Subject, Watch, Write};
use crate::api::{body, status};
use crate::auth::{self, Auth, Caller, Identity};
use crate::autonomy::Manager;
use crate::cache::{Cache, Change, NEVER_STORED, Outcome, Stale};
use crate::compat::yurthub::import::{self, Import};
use crate::config::Configuration;
use crate::node::Node;
use crate::render::{self, PodListener, Reader, Renderer, Warnings};
use crate::store::{Store, Tier};
use crate::upstream::{Credential, Outgoing, Patience, Upstream};
use crate::writes::{Row, Rule, Writes};

/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;
/// Of a pod's questions. What is stored is held in memory under its question.
const MAX_QUESTION_BYTES: usize = 8 << 10;

pub struct EdgeSettings {
    pub configuration: Arc<Configuration>,
    pub also_shared: Vec<Resource>,
    pub present: render::Settings,
    pub import: Option<import::Settings>,
}

/// All that `--working-mode=cloud` leaves out, except in yurthub's place.
pub struct Edge {
    pub store: Store,
    pub cache: Arc<Cache>,
    pub(super) node: Arc<Node>,
    pub(super) renderer: Arc<Renderer>,
    pub manager: Arc<Manager>,
    upstream: Arc<Upstream>,
    auth: Arc<Auth>,
    writes: Writes,
    warnings: Warnings,
}

impl Edge {
    pub fn start(
        node: &str,
        settings: EdgeSettings,
        store: Store,
        upstream: Arc<Upstream>,
        listener: watch::Receiver<PodListener>,
    ) -> Arc<Self> {
        let auth = Arc::new(Auth::start(&store, upstream.clone(), node));
        let cache = Cache::start(
            node,
            &settings.also_shared,
            store.clone(),
            upstream.clone(),
            auth.clone(),
        );
        let model = Node::start(node, &store, &upstream, &auth, &cache);
        let renderer = Renderer::start(model.clone(), settings.present, cache.clone(), listener);
        let import = Import {
            node: node.into(),
            store: store.clone(),
            upstream: upstream.clone(),
            auth: auth.clone(),
            cache: cache.clone(),
            model: model.clone(),
        };
        let imported = import.start(settings.import);
        Arc::new(Self {
            writes: Writes::new(model.clone(), upstream.clone(), cache.clone(), auth.clone()),
            manager: Manager::start(
                model.clone(),
                store.clone(),
                upstream.clone(),
                cache.clone(),
                &renderer,
                auth.clone(),
                imported,
                settings.configuration,
            ),
            node: model,
            store,
            upstream,
            cache,
            renderer,
            auth,
            warnings: Warnings::default(),
        })
    }

    pub(super) async fn for_node(
        &self,
        call: RequestInfo,
        mut head: Parts,
        body: Incoming,
    ) -> Answer {
        let row = self.writes.classify(&head.method, &call);
        let reader = Reader {
            caller: Caller::node(),
            name: Reader::name_in(&head),
        };
        if row.is_some_and(Row::renews_lease) || reader.is_kubelet() {
            self.manager.clients.kubelet_called();
            self.node.bypass.kubelet_called();
        }
        let Some(row) = row else {
            return self
                .dispatch(&reader, call, Outgoing::new(head, payload(body)))
                .await;
        };
        answer(match Limited::new(body, MAX_BODY_BYTES).collect().await {
            Ok(body) => {
                let mut body = body.to_bytes();
                if row.rule == Rule::StoredNode {
                    body = Box::pin(self.manager.add_heartbeat(&mut head, body)).await;
                }
                let handling = self.writes.handle(row, &call, head, body);
                match (Box::pin(handling).await, &call) {
                    (reply, RequestInfo::Write(write)) => {
                        self.renderer.object(&reader, &write.target, reply).await
                    }
                    (reply, _) => reply,
                }
            }
            Err(cause) if cause.is::<LengthLimitError>() => {
                status::too_large("the request's body is over 3 MiB")
            }
            Err(cause) => status::bad_request(&format!("cannot read the request's body: {cause}")),
        })
    }

    /// Whose a token is, if the API server has vouched for it before.
    pub(super) async fn identity_of(&self, authorization: &HeaderValue) -> Option<Identity> {
        Some(self.auth.recognise(authorization).await?.identity)
    }

    pub(super) async fn for_bearer(
        &self,
        authorization: HeaderValue,
        call: RequestInfo,
        head: Parts,
        body: Incoming,
    ) -> Answer {
        let reads = matches!(
            call,
            RequestInfo::Get(_) | RequestInfo::List(_) | RequestInfo::Watch(_)
        );
        self.cache.released(Tier::Boot).await;
        let made_up = auth::is_made_up(&authorization);
        let mut caller = if made_up {
            None
        } else if reads || matches!(call, RequestInfo::Write(_)) {
            self.auth.identify(&authorization).await
        } else {
            self.auth.recognise(&authorization).await
        };
        if caller.is_none() && (made_up || !self.upstream.link().is_up()) {
            caller = self.visitor(&authorization).await;
        }
        if made_up && caller.is_none() {
            return answer(status::unauthorized(
                "this token was made up during an outage; kubelet replaces it once the link is up",
            ));
        }
        let request = Outgoing::new(head, payload(body));
        let Some(caller) = caller else {
            if reads && !self.upstream.link().is_up() {
                // Clients exit at a 401, so one is given only where the server surely would.
                return answer(match self.auth.has_expired(&authorization).await {
                    true => status::unauthorized("this token has expired"),
                    false => status::unavailable(
                        "the API server cannot be reached, and has not vouched for this token on this node",
                    ),
                });
            }
            let reason = if reads {
                Some("the API server does not say whose its token is")
            } else {
                call.uncovered()
            };
            return self
                .pass_on(&Credential::Caller(authorization), request, reason)
                .await;
        };
        // What is only passed through may come from a pod or an extension, whose 401 means nothing.
        let from_server = reads
            || matches!(call, RequestInfo::Write(Write { ref target, .. }) if target.subresource != "proxy");
        if let RequestInfo::Write(write) = &call {
            self.manager.writers.wrote(&caller.identity, &write.target);
        }
        let name = Reader::name_in(&request.head);
        let caller = self.cache.interned(caller);
        let reader = Reader { caller, name };
        let answer = self.dispatch(&reader, call, request).await;
        let refused = matches!(&answer, Answer::Response(response) | Answer::Watch(response) if response.status() == StatusCode::UNAUTHORIZED);
        if refused && from_server && !reader.caller.supplied_by_agent {
            self.auth.revoke(&authorization).await;
        }
        answer
    }

    /// A pod that was taken over from yurthub, as long as the API server cannot be asked about it.
    async fn visitor(&self, authorization: &HeaderValue) -> Option<Caller> {
        let visitor = self.auth.visitor(authorization).await?;
        let online = self.upstream.is_online(&visitor.credential, Patience::Boot);
        (!online.await).then_some(visitor)
    }

    /// Answers a request, and draws the consequences of that answer.
    async fn dispatch(&self, reader: &Reader, call: RequestInfo, request: Outgoing) -> Answer {
        let (caller, digest) = (&reader.caller, request_digest(&request.head, &call));
        let mut answer = self.find_answer(reader, call, request).await;
        let (Answer::Response(response) | Answer::Watch(response)) = &mut answer else {
            return answer;
        };
        if response.extensions().get::<Stale>().is_some() {
            self.warnings.add(response, reader, &self.auth.floor).await;
        } else if response.status() == StatusCode::FORBIDDEN {
            // In a task, so that a client cannot cut it short.
            let _ = tokio::spawn(self.cache.clone().was_forbidden(caller.clone(), digest)).await;
        } else if response.status().is_success() {
            self.cache.was_allowed(caller, digest);
        }
        answer
    }

    async fn find_answer(
        &self,
        reader: &Reader,
        call: RequestInfo,
        mut request: Outgoing,
    ) -> Answer {
        let caller = &reader.caller;
        let outcome = match &call {
            _ if caller.identity != Identity::Node && is_too_long(&request.head) => {
                Outcome::Uncovered("its path, query and Accept header are over 8 KiB")
            }
            RequestInfo::Get(get @ Get { subject, .. }) if Cache::records_get(get) => {
                // Boxed, like the writes, since hundreds of lists and watches may wait in here.
                let reply = Box::pin(self.cache.get(caller, get, request)).await;
                return answer(match subject {
                    Subject::Object(target) => self.renderer.object(reader, target, reply).await,
                    Subject::Discovery(_) => reply,
                });
            }
            RequestInfo::Invented => Outcome::Reply(status::expired(
                "that resourceVersion is of an object as this node shows it; list again without one",
            )),
            RequestInfo::Write(write) if Cache::may_be_changed_by(write) => {
                return Box::pin(self.write(caller, write, request)).await;
            }
            RequestInfo::List(list) => self.renderer.list(reader, list).await,
            RequestInfo::Watch(watch) => self.renderer.watch(reader, watch).await,
            RequestInfo::Get(_) => Outcome::Uncovered(NEVER_STORED),
            _ => call
                .uncovered()
                .map_or(Outcome::Forward(None), Outcome::Uncovered),
        };
        let watches = matches!(call, RequestInfo::Watch(_));
        let (reason, watcher) = match outcome {
            Outcome::Serve(response) if watches => return Answer::Watch(response),
            Outcome::Serve(response) => return Answer::Response(response),
            Outcome::Reply(reply) => return answer(reply),
            Outcome::Forward(watcher) => (None, watcher),
            Outcome::Uncovered(reason) => (Some(reason), None),
        };
        let relay = match &call {
            RequestInfo::List(List { collection, .. })
            | RequestInfo::Watch(Watch { collection, .. }) => {
                self.renderer.relay(reader, collection).await
            }
            _ => None,
        };
        if relay.is_some() {
            request.ask_for_json(&[MediaType::Full]);
        }
        let response = match (
            self.pass_on(&caller.credential, request, reason).await,
            relay,
        ) {
            (Answer::Response(response), Some(relay)) => relay.pass(response, watches),
            (Answer::Response(response), None) => response,
            (other, _) => return other,
        };
        match watches {
            true => Answer::Watch(response.map(|body| body::holding(body, watcher))),
            false => Answer::Response(response),
        }
    }

    /// Forwards a request. If it works, and for some `reason` will not offline, the operator is told.
    async fn pass_on(
        &self,
        credential: &Credential,
        request: Outgoing,
        reason: Option<&str>,
    ) -> Answer {
        let uncovered = reason.map(|reason| {
            (
                Reader::name_in(&request.head),
                Path::subject(request.head.uri.path()),
                reason,
            )
        });
        let answer = Box::pin(forward(&self.upstream, credential, request)).await;
        if let (Some((client, subject, reason)), Answer::Response(response)) = (uncovered, &answer)
            && response.status().is_success()
        {
            self.manager.clients.not_covered(&client, &subject, reason);
        }
        answer
    }

    /// Forwards a write, and brings what its caller has stored up to date with it.
    async fn write(&self, caller: &Caller, write: &Write, mut request: Outgoing) -> Answer {
        let method = request.head.method.clone();
        let pending = self.cache.begin_write(caller, write, &method).await;
        if pending.wants_reply {
            request.ask_for_json(&[MediaType::Full]);
        }
        let options = (method == Method::DELETE).then(|| request.overhear(MAX_QUESTION_BYTES));
        let response = match forward::send(&self.upstream, &caller.credential, request).await {
            Ok(response) => response,
            Err(refusal) => return answer(refusal),
        };
        if !response.status().is_success() {
            return Answer::Response(response);
        }
        // A delete's `dryRun` comes in its body. In JSON and protobuf its only value is this.
        let maybe_dry_run = options.is_some_and(|options| mentions(&options.lock(), "All"));
        let unknown = Change::unknown(&write.target);
        let (change, answer) = if maybe_dry_run || !pending.wants_reply {
            (unknown, Answer::Response(response))
        } else {
            match self.cache.buffer(caller, response).await {
                Ok(reply) => (
                    Change::of_write(&write.target, &method, reply.body()),
                    answer(reply),
                ),
                Err(cause) => {
                    let message = format!("{cause}; the write may or may not have been made");
                    (unknown, answer(status::unavailable(&message)))
                }
            }
        };
        self.cache.end_write(caller, pending, &change).await;
        answer
    }
}

/// Equal for requests that an authorizer would not tell apart.
fn request_digest(head: &Parts, call: &RequestInfo) -> u32 {
    let mut digest = crc32fast::Hasher::new();
    (&head.method, head.uri.path(), std::mem::discriminant(call)).hash(&mut digest);
    if let RequestInfo::List(List { collection, .. })
    | RequestInfo::Watch(Watch { collection, .. }) = call
    {
        collection.selection.hash(&mut digest);
    }
    digest.finalize()
}

fn is_too_long(head: &Parts) -> bool {
    let accept = head.headers.get_all(ACCEPT).iter().map(HeaderValue::len);
    let target = head.uri.path().len() + head.uri.query().map_or(0, str::len);
    target + accept.sum::<usize>() > MAX_QUESTION_BYTES
}
