//! Answers the requests of a caller who is known. [`plan`] decides, and the rest carries out its steps.

mod forward;
mod plan;
mod pod_write;
mod read;
mod review;
mod write;

use std::hash::Hash;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{ACCEPT, HeaderValue};
use hyper::http::request::Parts;

pub use forward::{Answer, Streamed, answer, forward, payload, strip_hop_headers};

use crate::api::body;
use crate::api::media_type::MediaType;
use crate::api::request::{Collection, List, RequestInfo, Watch};
use crate::auth::{Auth, Caller, Identity};
use crate::cache::{Cache, Stale, ViewFacts, Watcher, rights};
use crate::node::Node;
use crate::render::{Reader, Renderer, Warnings};
use crate::upstream::{Credential, Outgoing, Upstream};
use crate::writes::Row;
use crate::writes::pods::PodWrites;
use plan::{End, Link, Outcome, Situation, Step, plan};

/// Of a pod's path, query and `Accept` header, which are held in memory with what is stored.
const MAX_KEY_BYTES: usize = 8 << 10;

/// Marks a forwarded response to a request that will fail offline, and says why.
#[derive(Clone, Copy)]
pub struct Uncovered(pub &'static str);

/// Marks the response to a write that a rule would answer offline.
#[derive(Clone, Copy)]
pub struct Covered;

pub struct Proxy {
    upstream: Arc<Upstream>,
    cache: Arc<Cache>,
    renderer: Arc<Renderer>,
    auth: Arc<Auth>,
    node: Arc<Node>,
    writes: PodWrites,
    warnings: Warnings,
}

impl Proxy {
    pub fn new(upstream: Arc<Upstream>, writes: PodWrites) -> Self {
        Self {
            upstream,
            cache: writes.cache.clone(),
            renderer: writes.renderer.clone(),
            auth: writes.auth.clone(),
            node: writes.node.clone(),
            writes,
            warnings: Warnings::default(),
        }
    }

    /// Answers a request, and draws the consequences of that answer.
    pub async fn handle(&self, reader: &Reader, info: &RequestInfo, request: Outgoing) -> Answer {
        let (caller, digest) = (&reader.caller, request_digest(&request.head, info));
        let mut answer = self.dispatch(reader, info, request).await;
        let (Answer::Response(response) | Answer::Watch(response)) = &mut answer else {
            return answer;
        };
        if response.extensions().get::<Stale>().is_some() {
            self.warnings.add(response, reader, &self.auth.floor).await;
        } else if response.status() == StatusCode::FORBIDDEN {
            // In a task, so that a client cannot cut it short.
            let forbidden = rights::was_forbidden(self.cache.clone(), caller.clone(), digest);
            let _ = tokio::spawn(forbidden).await;
        } else if response.status().is_success() {
            rights::was_allowed(&self.cache, caller, digest);
        }
        answer
    }

    /// The larger steps are boxed, since hundreds of lists and watches may wait in here.
    async fn dispatch(&self, reader: &Reader, info: &RequestInfo, request: Outgoing) -> Answer {
        let caller = &reader.caller;
        let now = Situation {
            request: info,
            too_long: caller.identity != Identity::Node && key_bytes(&request.head) > MAX_KEY_BYTES,
            token: read::token(info),
            link: self.link(caller),
            view: ViewFacts::ABSENT,
        };
        let method = request.head.method.clone();
        let review = Row::of(&method, info, &self.node.name).and_then(|row| row.rule.review());
        if caller.identity != Identity::Node
            && !now.too_long
            && review.is_none()
            && let Some(row) = Box::pin(self.writes.classify(&method, info)).await
        {
            return Box::pin(pod_write::handle(self, reader, info, row, request)).await;
        }
        let (end, watcher) = match (plan(&now, Outcome::Arrived), info, collection(info)) {
            (Step::End(end), ..) => (end, None),
            (step, RequestInfo::Get(get), _) => {
                return answer(Box::pin(read::get(self, reader, get, request, now, step)).await);
            }
            (step, _, Some(asked)) => {
                match read::collection(self, reader, asked, now, step).await {
                    Ok(answer) => return answer,
                    Err(ended) => ended,
                }
            }
            _ => (End::Forward, None),
        };
        match (end, info) {
            (End::Refuse(reply), _) => answer(*reply),
            (End::Write, RequestInfo::Write(write)) => match review {
                Some(kind) => Box::pin(review::handle(self, caller, write, kind, request)).await,
                None => Box::pin(self.write(caller, write, request)).await,
            },
            (end, _) => Box::pin(self.pass_on(reader, info, request, end, watcher)).await,
        }
    }

    /// Forwards a request. A list or a watch still goes through the filters.
    async fn pass_on(
        &self,
        reader: &Reader,
        info: &RequestInfo,
        mut request: Outgoing,
        end: End,
        watcher: Option<Watcher>,
    ) -> Answer {
        let watcher = watcher.filter(|_| matches!(end, End::ForwardAndFollow));
        let relay = match collection(info) {
            Some(asked) => self.renderer.relay(reader, asked).await,
            None => None,
        };
        if relay.is_some() {
            request.ask_for_json(&[MediaType::Full]);
        }
        let mut response = match forward(&self.upstream, &reader.caller.credential, request).await {
            Answer::Response(response) => response,
            other => return other,
        };
        let watches = matches!(info, RequestInfo::Watch(_));
        if let Some(relay) = relay {
            response = relay.pass(response, watches);
        }
        if let End::Uncovered(reason) = end {
            response.extensions_mut().insert(Uncovered(reason));
        }
        match watches {
            true => Answer::Watch(response.map(|body| body::holding(body, watcher))),
            false => Answer::Response(response),
        }
    }

    /// Whether a reply with this code stands for an outage.
    fn means_offline(&self, caller: &Caller, code: StatusCode) -> bool {
        match code {
            StatusCode::UNAUTHORIZED => caller.supplied_by_agent,
            StatusCode::SERVICE_UNAVAILABLE => !self.upstream.link().serves(&caller.credential),
            _ => false,
        }
    }

    /// A server that has just started forbids falsely.
    fn is_refusal_true(&self) -> bool {
        !self.upstream.recheck_readiness().is_zero()
    }

    fn link(&self, caller: &Caller) -> Link {
        let link = self.upstream.link();
        Link {
            caller: link.serves(&caller.credential),
            node: link.serves(&Credential::Node),
        }
    }
}

/// What a list or a watch asks for.
pub fn collection(info: &RequestInfo) -> Option<&Collection> {
    match info {
        RequestInfo::List(List { collection, .. })
        | RequestInfo::Watch(Watch { collection, .. }) => Some(collection),
        _ => None,
    }
}

/// Equal for requests that an authorizer would not tell apart.
fn request_digest(head: &Parts, info: &RequestInfo) -> u32 {
    let mut digest = crc32fast::Hasher::new();
    head.method.hash(&mut digest);
    head.uri.path().hash(&mut digest);
    std::mem::discriminant(info).hash(&mut digest);
    let selection = collection(info).map(|asked| &asked.selection);
    selection.hash(&mut digest);
    digest.finalize()
}

fn key_bytes(head: &Parts) -> usize {
    let accept = head.headers.get_all(ACCEPT).iter().map(HeaderValue::len);
    head.uri.path().len() + head.uri.query().map_or(0, str::len) + accept.sum::<usize>()
}
