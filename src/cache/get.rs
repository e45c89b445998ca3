//! Gets: sent to the server, with their answers kept for an outage.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use hyper::{Response, StatusCode};
use tokio::time::Instant;

use super::Cache;
use super::change::Change;
use super::client::leave_seat;
use super::entry::{self, CacheEntry};
use super::failure::{Failure, content_type, is_kept_refusal, is_no_answer};
use super::key::{RecordKey, ViewKey};
use super::monotonic::{self, CATCH_UP_TIMEOUT};
use super::overlap::{InFlight, Order, order};
use super::record::{self, version_in};
use super::refresh;
use super::view::{Phase, View};
use crate::api::JSON;
use crate::api::body::{Body, Reply};
use crate::api::object::node_name;
use crate::api::request::Get;
use crate::auth::{Caller, Identity};
use crate::store::Tier;
use crate::upstream::{ANSWER_TIMEOUT, Outgoing, UpstreamError};

/// How often a get is repeated while other replies keep overtaking it.
const REFETCHES: usize = 3;

type Sent = Result<Response<Body>, UpstreamError>;

/// A get on its way to the server.
pub struct Fetch<'a> {
    cache: &'a Arc<Cache>,
    caller: &'a Caller,
    get: &'a Get,
    /// Begins when it is first polled.
    sending: BoxFuture<'a, (Arc<InFlight>, Sent)>,
}

impl<'a> Fetch<'a> {
    pub fn new(
        cache: &'a Arc<Cache>,
        caller: &'a Caller,
        get: &'a Get,
        mut request: Outgoing,
    ) -> Self {
        request.ask_for_json(&get.media_types);
        let sending = Box::pin(async move {
            let key = RecordKey::new(&caller.identity, get, &get.media_types[0]);
            let in_flight = cache.overlaps.begin(key);
            (
                in_flight,
                cache.upstream.ask(&caller.credential, request).await,
            )
        });
        Self {
            cache,
            caller,
            get,
            sending,
        }
    }

    /// The server's answer, once that is kept for an outage. `None` if it is overdue and the caller
    /// is not `patient`; only then may this be called again.
    pub async fn reply(&mut self, patient: bool) -> Option<Result<Reply, Failure>> {
        let began = Instant::now();
        tokio::select! {
            (in_flight, response) = &mut self.sending => Some(self.keep(&in_flight, response).await),
            () = self.cache.upstream.overdue(ANSWER_TIMEOUT, || began), if !patient => None,
        }
    }

    async fn keep(&mut self, in_flight: &InFlight, response: Sent) -> Result<Reply, Failure> {
        let (cache, caller, key) = (self.cache, self.caller, &in_flight.key);
        let mut reply = cache.client.buffer_in_turn(caller, response?).await?;
        if is_no_answer(reply.status(), caller, record::is_needed(cache, key)) {
            return Err(Failure::Refused(Box::new(reply)));
        }
        cache.startup.ready(key.tier()).await;
        let is_news = (keep_in_order(cache, caller, in_flight, self.get.latest, &mut reply)).await;
        // The node's clients are many, and kubelet must not wait for the lists of the others.
        if caller.identity != Identity::Node {
            // A pod may be slow to read, and its lists may need the seat to catch up.
            leave_seat(&mut reply);
            if let Some(change) = Change::of_get(key, &reply).filter(|_| is_news) {
                Box::pin(monotonic::reflect(cache, caller, &change)).await;
            }
        }
        Ok(reply)
    }
}

/// Keeps the reply to a get, unless what is stored may be newer. Returns whether it is news.
async fn keep_in_order(
    cache: &Cache,
    caller: &Caller,
    request: &InFlight,
    latest: bool,
    reply: &mut Reply,
) -> bool {
    let key = &request.key;
    let stored = cache.records.get(key).map(|record| record.answer);
    let stored = stored.filter(|answer| !answer.metadata.invalidated);
    match order(stored.as_ref(), reply, request.is_overtaken(), latest) {
        Order::Newer => {}
        Order::Older => return false,
        Order::Unknown => {
            monotonic::outdate(cache, &CacheEntry::Record(key.clone()), &key.identity, None);
            // The next reply may need it.
            leave_seat(reply);
            Box::pin(refetch(cache, caller, key)).await;
            return true;
        }
        // An aggregated API counts versions in its own way, which says nothing about etcd.
        Order::RolledBack if key.resource.is_built_in() => refresh::invalidate_all(cache, None),
        Order::RolledBack => {}
    }
    keep(cache, key.clone(), reply).await
}

/// Makes a get again, in its identity's name.
pub(super) async fn refetch(cache: &Cache, caller: &Caller, key: &RecordKey) {
    for _ in 0..REFETCHES {
        let request = cache.overlaps.begin(key.clone());
        let outgoing = Outgoing::get(&key.uri(), &key.media_type.accept_header(false));
        let fetched = async {
            let response = cache
                .upstream
                .send_within(ANSWER_TIMEOUT, &caller.credential, outgoing);
            cache.client.buffer(caller, response.await?).await
        };
        let Ok(reply) = fetched.await else { return };
        if is_no_answer(reply.status(), caller, record::is_needed(cache, key)) {
            return;
        }
        if !request.is_overtaken() {
            keep(cache, key.clone(), &reply).await;
            return;
        }
    }
}

/// Keeps what the server has said about a get. Returns whether it is news.
pub(super) async fn keep(cache: &Cache, key: RecordKey, reply: &Reply) -> bool {
    // kubelet exits if it gets a 404 for its CSINode and cannot create one; and it asks for
    // every pod that has left.
    let unwanted_404 = key.is_csi_node() || (key.is_plain() && key.resource.is("", "pods"));
    match reply.status() {
        StatusCode::OK if !content_type(reply).starts_with(JSON) => {}
        StatusCode::OK if is_held(cache, &key, reply).await => cache.records.remove(&key),
        StatusCode::NOT_FOUND if unwanted_404 => cache.records.remove(&key),
        StatusCode::FORBIDDEN if cache.records.contains(&key) => {
            if let Some(suspended) = entry::deny(cache, &CacheEntry::Record(key), reply) {
                suspended.commit().await;
            }
        }
        code if code == StatusCode::OK || is_kept_refusal(code, &key.identity) => {
            return record::put(cache, key, reply).await;
        }
        _ => {}
    }
    false
}

/// The view of the small file that would hold this object.
pub(super) fn holder(cache: &Cache, key: &RecordKey) -> Option<Arc<View>> {
    let view = match key.resource.is("", "pods") {
        true => ViewKey::pods(&cache.node),
        false => ViewKey::one_object(key.resource.clone(), &key.namespace, &key.name),
    };
    cache
        .views
        .get(&view)
        .filter(|view| key.is_plain() && view.role.tier() == Tier::Boot)
}

/// Waits until a followed view has stored the object in `reply`, which then needs no record.
pub(super) async fn is_held(cache: &Cache, key: &RecordKey, reply: &Reply) -> bool {
    let Some(view) = holder(cache, key) else {
        return false;
    };
    if key.resource.is("", "pods") && node_name(reply.body()) != cache.node {
        return false;
    }
    let version = version_in(reply);
    let reached = view.until(|state| match state.contents.version() {
        _ if state.status.phase() < Phase::Asking => Some(false),
        stored => (stored >= Some(version)).then_some(true),
    });
    tokio::time::timeout(CATCH_UP_TIMEOUT, reached)
        .await
        .unwrap_or(false)
}
