//! Gets: sent to the server, with their answers kept for an outage.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use hyper::{Response, StatusCode};
use tokio::time::Instant;

use super::Cache;
use super::change::Change;
use super::entry::CacheEntry;
use super::failure::{Failure, content_type, is_kept_refusal, is_no_answer};
use super::key::{RecordKey, ViewKey};
use super::monotonic::CATCH_UP_TIMEOUT;
use super::overlap::{InFlight, Order, order};
use super::record::version_in;
use super::refresh::is_built_in;
use super::seats::Seat;
use super::view::{Phase, View};
use crate::api::JSON;
use crate::api::body::{self, Body, Reply};
use crate::api::object::node_name;
use crate::api::request::Get;
use crate::auth::{Caller, Identity};
use crate::host::priority;
use crate::store::Tier;
use crate::upstream::{ANSWER_TIMEOUT, Outgoing, UpstreamError, Window};

/// How often a get is repeated while other replies keep overtaking it.
const REFETCHES: usize = 3;

/// A get on its way to the server.
pub struct Fetch<'a> {
    cache: &'a Arc<Cache>,
    caller: &'a Caller,
    get: &'a Get,
    /// Begins when it is first polled.
    sending: BoxFuture<'a, (Arc<InFlight>, Result<Response<Body>, UpstreamError>)>,
}

impl<'a> Fetch<'a> {
    pub fn new(
        cache: &'a Arc<Cache>,
        caller: &'a Caller,
        get: &'a Get,
        mut request: Outgoing,
    ) -> Self {
        request.ask_for_json(&get.forms);
        let sending = Box::pin(async move {
            let key = RecordKey::new(&caller.identity, get, &get.forms[0]);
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

    async fn keep(
        &mut self,
        in_flight: &InFlight,
        response: Result<Response<Body>, UpstreamError>,
    ) -> Result<Reply, Failure> {
        let (cache, caller, key) = (self.cache, self.caller, &in_flight.key);
        let mut reply = cache.buffer_in_turn(caller, response?).await?;
        if is_no_answer(reply.status(), caller, cache.is_record_needed(key)) {
            return Err(Failure::Refused(Box::new(reply)));
        }
        cache.ready(key.tier()).await;
        let is_news = (cache.note_in_order(caller, in_flight, self.get.latest, &mut reply)).await;
        // The node's clients are many, and kubelet must not wait for the lists of the others.
        if caller.identity != Identity::Node {
            // A pod may be slow to read, and its lists may need the seat to catch up.
            leave_seat(&mut reply);
            if let Some(change) = Change::of_get(key, &reply).filter(|_| is_news) {
                Box::pin(cache.reflect(caller, &change)).await;
            }
        }
        Ok(reply)
    }
}

impl Cache {
    /// Reads a reply that holds one object. Large ones take turns.
    pub async fn buffer(
        &self,
        caller: &Caller,
        response: Response<Body>,
    ) -> Result<Reply, UpstreamError> {
        let mut reply = self.buffer_in_turn(caller, response).await?;
        leave_seat(&mut reply);
        Ok(reply)
    }

    /// The same, but a huge reply keeps its turn, since storing it takes several times its size.
    async fn buffer_in_turn(
        &self,
        caller: &Caller,
        response: Response<Body>,
    ) -> Result<Reply, UpstreamError> {
        let (window, identity) = (Window::of(&response), &caller.identity);
        let seat = async {
            priority::reserve_reply().await;
            (self.pacing.large.take(identity).await, window.widen())
        };
        let mut kept = None;
        let huge_seat = async {
            priority::reserve_huge_reply().await;
            let seats = match identity {
                Identity::Node => &self.pacing.huge_replies,
                Identity::User { .. } => &self.pacing.huge,
            };
            kept = Some(seats.take(identity).await);
        };
        let mut reply = body::buffer_in_turn(response, seat, huge_seat).await;
        if let (Ok(reply), Some(seat)) = (&mut reply, kept) {
            reply.extensions_mut().insert(Arc::new(seat));
        }
        priority::settle_reply(reply.as_ref().map_or(0, |reply| reply.body().len()));
        reply.map_err(UpstreamError::Broken)
    }

    /// Keeps the reply to a get, unless what is stored may be newer. Returns whether it is news.
    async fn note_in_order(
        &self,
        caller: &Caller,
        request: &InFlight,
        latest: bool,
        reply: &mut Reply,
    ) -> bool {
        let key = &request.key;
        let stored = self
            .records
            .lock()
            .get(key)
            .map(|record| record.answer.clone());
        let stored = stored.filter(|answer| !answer.marks.doubted);
        match order(stored.as_ref(), reply, request.is_overtaken(), latest) {
            Order::Newer => {}
            Order::Older => return false,
            Order::Unknown => {
                self.outdate(&CacheEntry::Record(key.clone()), &key.identity, None);
                // The next reply may need it.
                leave_seat(reply);
                Box::pin(self.refetch(caller, key)).await;
                return true;
            }
            Order::RolledBack if is_built_in(&key.resource) => self.doubt_all(None),
            Order::RolledBack => {}
        }
        self.note(key.clone(), reply).await
    }

    /// Makes a get again, in its identity's name.
    pub(super) async fn refetch(&self, caller: &Caller, key: &RecordKey) {
        for _ in 0..REFETCHES {
            let request = self.overlaps.begin(key.clone());
            let outgoing = Outgoing::get(&key.uri(), &key.form.media_type(false));
            let fetched = async {
                let response =
                    self.upstream
                        .send_within(ANSWER_TIMEOUT, &caller.credential, outgoing);
                self.buffer(caller, response.await?).await
            };
            let Ok(reply) = fetched.await else { return };
            if is_no_answer(reply.status(), caller, self.is_record_needed(key)) {
                return;
            }
            if !request.is_overtaken() {
                self.note(key.clone(), &reply).await;
                return;
            }
        }
    }

    /// Keeps what the server has said about a get. Returns whether it is news.
    pub(super) async fn note(&self, key: RecordKey, reply: &Reply) -> bool {
        // kubelet exits if it gets a 404 for its CSINode and cannot create one; and it asks for
        // every pod that has left.
        let unwanted_404 = key.is_csi_node() || (key.is_plain() && key.resource.is("", "pods"));
        match reply.status() {
            StatusCode::OK if !content_type(reply).starts_with(JSON) => {}
            StatusCode::OK if self.is_held(&key, reply).await => self.forget(&key),
            StatusCode::NOT_FOUND if unwanted_404 => self.forget(&key),
            StatusCode::FORBIDDEN if self.records.lock().contains_key(&key) => {
                if let Some(suspended) = self.deny(&CacheEntry::Record(key), reply) {
                    suspended.commit().await;
                }
            }
            code if code == StatusCode::OK || is_kept_refusal(code, &key.identity) => {
                return self.record(key, reply).await;
            }
            _ => {}
        }
        false
    }

    /// The view of the small file that would hold this object.
    pub(super) fn holder(&self, key: &RecordKey) -> Option<Arc<View>> {
        let view = match key.resource.is("", "pods") {
            true => ViewKey::pods(&self.node),
            false => ViewKey::one_object(key.resource.clone(), &key.namespace, &key.name),
        };
        self.views
            .lock()
            .get(&view)
            .filter(|view| key.is_plain() && view.role.tier() == Tier::Boot)
            .cloned()
    }

    /// Waits until a followed view has stored the object in `reply`, which then needs no record.
    pub(super) async fn is_held(&self, key: &RecordKey, reply: &Reply) -> bool {
        let Some(view) = self.holder(key) else {
            return false;
        };
        if key.resource.is("", "pods") && node_name(reply.body()) != self.node {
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
}

fn leave_seat(reply: &mut Reply) {
    reply.extensions_mut().remove::<Arc<Seat>>();
}
