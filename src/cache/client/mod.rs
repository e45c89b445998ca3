//! The cache's requests to the server. It keeps them from crowding the link, and shares what one has learnt.

mod encoding;
mod expiry;
mod seats;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::Response;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub use seats::{Seat, Seats};

use super::ListWatch;
use super::failure::Failure;
use super::key::Role;
use crate::api::body::{self, Body, Reply};
use crate::api::list::ListMeta;
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::protobuf::PROTOBUF_OR_JSON;
use crate::api::watch::EMPTY_WATCH;
use crate::api::{JSON, Version, status};
use crate::auth::{Caller, Identity};
use crate::host::priority;
use crate::upstream::{Outgoing, Upstream, UpstreamError, Window};
use encoding::{Encodings, Protobuf};
use expiry::Expiries;

// How many are under way at once: of the node, of all pods, and of one pod.
const LARGE_PAGES: [usize; 3] = [2, 2, 1];
/// kubelet asks for all that its pods mount together, and each round of seats costs a round trip.
const SMALL_REQUESTS: [usize; 3] = [128, 16, 8];
/// Fewer would leave a long link idle between one object's end and the next one's start.
const LARGE_OBJECTS: [usize; 3] = [3, 3, 2];
const HUGE_OBJECTS: [usize; 3] = [1, 1, 1];
/// A request that gets no reply for this long gives up its seat, so that one broken API cannot
/// hold up the rest.
pub const SEAT_TIME: Duration = Duration::from_secs(5);
/// The server ends every request but a watch after 60 s.
const REPLY_TIMEOUT: Duration = Duration::from_secs(70);
/// How long the version that one request saw stands for others.
const LAST_SEEN_AGE: Duration = Duration::from_secs(10);
/// And etcd's own, while the connection lasts, for the views that may take 30 s to resume.
const REVISION_AGE: Duration = Duration::from_secs(40);
/// A watch is skipped when another's 410 shows that its version is too old. This soon after a list
/// it is sent anyway, or a wrong guess would relist for ever.
const JUST_LISTED: Duration = Duration::from_secs(1);

#[derive(Default)]
struct LastSeen {
    seen: Mutex<Option<(Version, Instant)>>,
    probing: tokio::sync::Mutex<()>,
}

pub struct Client {
    upstream: Arc<Upstream>,
    encodings: Encodings,
    /// Held by a page that is large, which may then arrive ahead of its reader.
    pub pages: Seats,
    small: Seats,
    /// Held while a large object arrives, since each is whole in memory, and for a moment several times.
    pub large: Arc<Seats>,
    /// Held too while it is huge.
    pub huge: Arc<Seats>,
    /// The same for the reply to a get, which may wait for a view to have its object.
    huge_replies: Seats,
    last_progress: Mutex<Instant>,
    last_seen_versions: Mutex<HashMap<Resource, Arc<LastSeen>>>,
    /// etcd's own version, when it was asked for, and in which of the link's epochs.
    revision: Mutex<Option<(Version, Instant, u64)>>,
    expiries: Expiries,
}

impl Client {
    pub(super) fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            upstream,
            encodings: Encodings::default(),
            pages: Seats::new(LARGE_PAGES),
            small: Seats::new(SMALL_REQUESTS),
            large: Arc::new(Seats::new(LARGE_OBJECTS)),
            huge: Arc::new(Seats::new(HUGE_OBJECTS)),
            huge_replies: Seats::new(HUGE_OBJECTS),
            last_progress: Mutex::new(Instant::now()),
            last_seen_versions: Mutex::default(),
            revision: Mutex::default(),
            expiries: Expiries::default(),
        }
    }

    /// Notes that some list is getting on, which is a reason for those queued behind it to wait.
    pub fn progressed(&self) {
        *self.last_progress.lock() = Instant::now();
    }

    pub fn last_progress(&self) -> Instant {
        *self.last_progress.lock()
    }

    /// Notes the version in the reply to a request that was sent at `asked`.
    pub fn saw(&self, resource: &Resource, version: Version, asked: Instant) {
        *self.last_seen(resource).seen.lock() = Some((version, asked));
    }

    /// The same for a list of the latest state, whose version is that of all of etcd.
    pub fn saw_revision(&self, version: Version, asked: Instant, epoch: u64) {
        *self.revision.lock() = Some((version, asked, epoch));
    }

    pub fn tidy(&self) {
        let is_recent = |(_, at): (Version, Instant)| at.elapsed() < LAST_SEEN_AGE;
        let mut all = self.last_seen_versions.lock();
        all.retain(|_, it| Arc::strong_count(it) > 1 || it.seen.lock().is_some_and(is_recent));
    }

    /// `None` if a Node is to be asked for as JSON.
    pub fn node_protobuf(&self) -> Option<&Arc<Protobuf>> {
        self.encodings.of(&Resource::nodes())
    }

    /// Reads a reply that holds one object. Large ones wait for a seat.
    pub async fn buffer(
        &self,
        caller: &Caller,
        response: Response<Body>,
    ) -> Result<Reply, UpstreamError> {
        let mut reply = self.buffer_in_turn(caller, response).await?;
        leave_seat(&mut reply);
        Ok(reply)
    }

    /// The same, but a huge reply keeps its seat, since storing it takes several times its size.
    pub(super) async fn buffer_in_turn(
        &self,
        caller: &Caller,
        response: Response<Body>,
    ) -> Result<Reply, UpstreamError> {
        let (window, identity) = (Window::of(&response), &caller.identity);
        let seat = async {
            priority::reserve_reply().await;
            // A request that fetches again must not wait for a seat whose holder waits for it.
            let seat = match priority::has_huge_reply() {
                true => None,
                false => Some(self.large.take(identity).await),
            };
            (seat, window.widen())
        };
        let mut kept = None;
        let huge_seat = async {
            priority::reserve_huge_reply().await;
            let seats = match identity {
                Identity::Node => &self.huge_replies,
                Identity::User { .. } => &self.huge,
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

    /// Makes a request for a view, once it has a seat.
    pub(super) async fn ask_server(
        &self,
        ListWatch { view, caller, .. }: ListWatch<'_>,
        request: Request,
        parameters: &[(&str, &str)],
    ) -> Result<Begun, Failure> {
        let is_page = matches!(request, Request::Page { .. });
        let large = request == Request::Page { large: true };
        let gate = if large { &self.pages } else { &self.small };
        let mut seat = if view.role.goes_first() {
            None
        } else {
            // Pods that ask and leave would otherwise queue up lists for nobody, without end.
            let begins = is_page && parameters.iter().all(|(name, _)| *name != "continue");
            tokio::select! {
                biased;
                seat = gate.take(&view.key.identity) => Some(seat),
                () = view.until_abandoned(), if begins => {
                    view.close_watchers();
                    return Err(Failure::Link("nobody waits for it any more".into()));
                }
            }
        };
        // A mounted object's list costs no more than the watch that would be refused.
        let (expiries, resource) = (&self.expiries, &view.key.resource);
        let resumes_mounted = request == Request::Watch && view.role == Role::Mounted;
        if resumes_mounted
            && let Some(oldest) = expiries.oldest(resource)
            && let Some(version) = view.version().filter(|&held| held < oldest)
            && !view.read(|state| state.contents.was_listed_within(JUST_LISTED))
        {
            let expired = status::version_too_old(version, oldest);
            return Err(Failure::Refused(Box::new(expired)));
        }
        let sent = Instant::now();
        let protobuf = self.encodings.protobuf(&view.key, parameters);
        let accept = match request {
            // Its one object is thrown away, and may be a megabyte.
            Request::Probe => format!("{},{JSON}", MediaType::Metadata.accept_header(true)),
            _ if protobuf.is_some() => PROTOBUF_OR_JSON.into(),
            Request::Page { .. } | Request::Watch => view.key.media_type.accept_header(is_page),
        };
        let mut outgoing = Outgoing::get(&view.key.uri(parameters), &accept);
        if large || (request != Request::Probe && view.is_vital()) {
            outgoing.widen();
        }
        let upstream = &self.upstream;
        let mut sending =
            Box::pin(upstream.send_within(REPLY_TIMEOUT, &caller.credential, outgoing));
        let response = tokio::select! {
            response = &mut sending => response,
            () = sleep(SEAT_TIME) => {
                seat = None;
                sending.await
            }
        }?;
        let response = match protobuf {
            Some(protobuf) => protobuf.as_json(response),
            None => response,
        };
        if response.status() != hyper::StatusCode::OK {
            return Err(Failure::Refused(Box::new(body::buffer(response).await?)));
        }
        let response = match resumes_mounted {
            true => response.map(|events| expiries.observe(resource, events)),
            false => response,
        };
        Ok(Begun {
            response,
            sent,
            seat,
        })
    }

    /// Asks for one object, to learn whether `caller` may, and whether the server has reached
    /// `version`. Returns the version that it has.
    pub(super) async fn probe(
        &self,
        target: ListWatch<'_>,
        version: Version,
    ) -> Result<Version, Failure> {
        let version = version.max(1).to_string();
        let parameters = [
            ("limit", "1"),
            ("resourceVersion", &version),
            ("resourceVersionMatch", "NotOlderThan"),
        ];
        let begun = self.ask_server(target, Request::Probe, &parameters).await?;
        let reached = ListMeta::of(body::buffer(begun.response).await?.body())?.version();
        self.saw(&target.view.key.resource, reached, begun.sent);
        Ok(reached)
    }

    /// Opens a watch and drops it, to learn whether `caller` may. That costs half of a probe.
    pub(super) async fn probe_watch(&self, target: ListWatch<'_>) -> Result<(), Failure> {
        let begun = self.ask_server(target, Request::Watch, &EMPTY_WATCH);
        begun.await.map(drop)
    }

    /// Like [`Client::probe`], unless another request has found out since `since`.
    /// A watch from a version that the server has not reached gets 200 and silently skips events.
    pub(super) async fn check_reached(
        &self,
        target: ListWatch<'_>,
        version: Version,
        since: Option<Instant>,
    ) -> Result<Version, Failure> {
        let view = target.view;
        let suffices = |reached: Version, at: Instant| reached >= version && Some(at) >= since;
        let revision_age = match view.of_shared_resource {
            true => LAST_SEEN_AGE,
            false => REVISION_AGE,
        };
        let revision = *self.revision.lock();
        if let Some((reached, at, epoch)) = revision
            && epoch == self.upstream.link().epoch
            && is_in_main_etcd(&view.key.resource)
            && suffices(reached, at)
            && at.elapsed() < revision_age
        {
            return Ok(reached);
        }
        let last_seen = self.last_seen(&view.key.resource);
        let _alone = tokio::time::timeout(SEAT_TIME, last_seen.probing.lock()).await;
        let seen = *last_seen.seen.lock();
        match seen {
            Some((reached, at)) if suffices(reached, at) && at.elapsed() < LAST_SEEN_AGE => {
                Ok(reached)
            }
            _ => self.probe(target, version).await,
        }
    }

    fn last_seen(&self, resource: &Resource) -> Arc<LastSeen> {
        let mut all = self.last_seen_versions.lock();
        all.entry(resource.clone()).or_default().clone()
    }
}

/// Whether its versions are counted by the same etcd as the Services'. Large clusters give events
/// and pods one of their own, and extensions count for themselves.
fn is_in_main_etcd(resource: &Resource) -> bool {
    match resource.group() {
        "" => !matches!(&*resource.plural, "events" | "pods"),
        "apps" | "batch" => true,
        "discovery.k8s.io" | "networking.k8s.io" | "node.k8s.io" | "storage.k8s.io" => true,
        _ => false,
    }
}

/// A successful reply that has begun, and the seat that it holds until it is dropped.
pub struct Begun {
    pub response: Response<Body>,
    pub sent: Instant,
    pub seat: Option<Seat>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Page { large: bool },
    Probe,
    Watch,
}

/// For a reply from [`Client::buffer_in_turn`].
pub fn leave_seat(reply: &mut Reply) {
    reply.extensions_mut().remove::<Arc<Seat>>();
}
