//! The way to the API servers: connections, health and failover. The only code that dials.

mod backoff;
mod bootstrap;
mod caller_pools;
mod connection;
mod deadline;
mod dial;
mod endpoint;
mod flow;
mod http2;
mod insecure;
mod metrics;
mod monitor;
mod outgoing;
mod replay;
mod retry_after;
mod sampler;
mod server;
mod tls;
mod usage;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use hyper::header::{AUTHORIZATION, DATE, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub use backoff::Backoff;
pub use bootstrap::BootstrapClient;
pub use endpoint::{Endpoint, Proxies};
pub use flow::{Widened, Window};
pub use metrics::{Count, RequestLabels, RequestMetrics};
pub use outgoing::{Outgoing, Payload};
pub use replay::KEPT_BODY_BYTES;
pub use retry_after::MAX_RETRY_AFTER;
pub use tls::TlsError;

use crate::api::body::{self, Body, BodyError, Reply};
use crate::certs::Credentials;
use caller_pools::CallerPools;
use connection::SendError;
use flow::Flow;
use replay::Replay;
use retry_after::RetryAfter;
use server::{Health, Pool, Server};
use tls::Tls;

/// How long a reply that holds one object may take. Under kubelet's own 10 s, and well over what a
/// slow, busy link needs.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
/// How many times a request is sent to a server that leaves it unprocessed.
const ATTEMPTS: usize = 8;

/// How often refusals may cause the servers to be asked whether they are ready.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// Whom a request is sent as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credential {
    /// The kubeconfig's identity.
    Node,
    /// A caller's own `Authorization` header, sent on connections that show no client certificate.
    Caller(HeaderValue),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Balancing {
    /// Take turns among the servers that answer
    #[value(name = "rr", alias = "round-robin")]
    RoundRobin,
    /// Use the first server that answers
    Priority,
}

/// How long after its start the agent waits for a first sign of the server before it calls itself
/// offline. Once a server has sent anything, every request waits for the outcome.
#[derive(Clone, Copy, Debug)]
pub enum StartupTimeout {
    /// For a request that stored data satisfies.
    Boot,
    /// For a request that asks for the latest state, but can fall back on stored data.
    Brief,
    /// For a request that would otherwise get a 503.
    Full,
}

impl StartupTimeout {
    fn duration(self) -> Duration {
        Duration::from_millis(match self {
            Self::Boot => 50,
            Self::Brief => 500,
            Self::Full => 2500,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// No server has answered yet, and not all have failed.
    starting: bool,
    up: bool,
    /// Some server that is up takes the node's credentials.
    node_accepted: bool,
    /// Changes whenever a server may have been replaced by another.
    pub epoch: u64,
}

impl Link {
    pub fn is_up(&self) -> bool {
        self.up
    }

    /// Whether no server can be reached. In the first moments of a run that is not known yet.
    pub fn is_cut(&self) -> bool {
        !self.up && !self.starting
    }

    pub fn serves(&self, credential: &Credential) -> bool {
        match credential {
            Credential::Node => self.node_accepted,
            Credential::Caller(_) => self.up,
        }
    }

    fn rejects_node(&self) -> bool {
        self.up && !self.node_accepted
    }
}

#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("the API server cannot be reached")]
    Down,
    #[error("the API server does not accept this node's credentials")]
    NodeRejected,
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("the connection to the API server broke ({0})")]
    Broken(BodyError),
}

pub struct Upstream {
    servers: Vec<Arc<Server>>,
    balancing: Balancing,
    turn: AtomicUsize,
    tls: watch::Sender<Option<Arc<Tls>>>,
    link: watch::Sender<Link>,
    started: Instant,
    /// When the node last gained or lost the use of the link, and why it has none.
    last_change: parking_lot::Mutex<(Instant, String)>,
    /// The last `Date` of a server's own, and when it came.
    server_time: parking_lot::Mutex<Option<(SystemTime, Instant)>>,
    rechecked: parking_lot::Mutex<Option<Instant>>,
    retry_after: RetryAfter,
    caller_pools: CallerPools,
    traffic: RequestMetrics,
    outages: AtomicU64,
}

impl Upstream {
    /// Starts watching the servers. Nothing is dialled before [`Upstream::set_credentials`].
    pub fn start(endpoints: Vec<Endpoint>, balancing: Balancing) -> Arc<Self> {
        let starting = !endpoints.is_empty();
        let cause = match starting {
            true => "no server has answered yet",
            false => "the node has no usable kubeconfig",
        };
        let servers = endpoints.into_iter().map(Server::new).map(Arc::new);
        let upstream = Arc::new(Self {
            servers: servers.collect(),
            balancing,
            turn: AtomicUsize::new(0),
            tls: watch::Sender::new(None),
            link: watch::Sender::new(Link {
                starting,
                ..Link::default()
            }),
            started: Instant::now(),
            last_change: (Instant::now(), cause.into()).into(),
            server_time: Default::default(),
            rechecked: Default::default(),
            retry_after: RetryAfter::default(),
            caller_pools: CallerPools::default(),
            traffic: RequestMetrics::default(),
            outages: AtomicU64::new(0),
        });
        for server in &upstream.servers {
            tokio::spawn(monitor::run(upstream.clone(), server.clone()));
        }
        upstream
    }

    /// New requests use these. Those under way finish on the connections they have.
    pub fn set_credentials(&self, credentials: &Credentials) -> Result<(), TlsError> {
        let tls = Arc::new(Tls::new(credentials)?);
        let before = self.tls.send_replace(Some(tls.clone()));
        // A plugin's token changes every few minutes, and needs no new handshake.
        if before.is_some_and(|before| before.certificates != tls.certificates) {
            self.servers.iter().for_each(|it| it.retire_connections());
        }
        Ok(())
    }

    pub fn link(&self) -> Link {
        *self.link.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<Link> {
        self.link.subscribe()
    }

    pub fn servers(&self) -> Vec<String> {
        Vec::from_iter(self.servers.iter().map(|it| it.endpoint.to_string()))
    }

    /// Fingerprints of the trusted CA certificates.
    pub fn authorities(&self) -> Vec<String> {
        let tls = self.tls.borrow().clone();
        tls.map(|tls| tls.authorities.clone()).unwrap_or_default()
    }

    pub fn certificate_expiry(&self) -> Option<SystemTime> {
        Some(self.certificate_validity()?.end)
    }

    pub fn certificate_validity(&self) -> Option<std::ops::Range<SystemTime>> {
        self.tls.borrow().as_ref()?.validity.clone()
    }

    pub fn last_change(&self) -> (Instant, String) {
        self.last_change.lock().clone()
    }

    /// When a byte last came from any server.
    pub fn last_heard(&self) -> Option<Instant> {
        self.servers.iter().filter_map(|it| it.heard.last()).max()
    }

    /// Returns when `limit` has passed since `since`, and since the link was last full. So it is
    /// the server that has not answered, and no answer is waiting for its turn on the link.
    pub async fn overdue(&self, limit: Duration, since: impl Fn() -> Instant) {
        let congested = || self.flows().filter_map(Flow::last_queue).max();
        deadline::reached(|| congested().map_or_else(&since, |at| at.max(since())) + limit).await;
    }

    /// The longest round trip to a server, and the least rate in bytes a second that is known of one.
    pub fn measured(&self) -> (Duration, f64) {
        let round_trip = self.flows().map(Flow::round_trip).max();
        let rate = self.flows().map(Flow::rate).fold(f64::MAX, f64::min);
        (round_trip.unwrap_or_default(), rate)
    }

    fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.servers.iter().map(|server| &*server.flow)
    }

    /// What the server's clock said when it was last heard.
    pub fn server_time(&self) -> Option<SystemTime> {
        let (told, then) = (*self.server_time.lock())?;
        told.checked_add(self.last_heard()?.saturating_duration_since(then))
    }

    /// What the server's clock says now, if it can be heard.
    pub fn server_now(&self) -> Option<SystemTime> {
        let (told, then) = self.server_time.lock().filter(|_| self.link().up)?;
        told.checked_add(then.elapsed())
    }

    /// The server's time, or else this node's own.
    pub fn best_time(&self) -> SystemTime {
        self.server_now().unwrap_or_else(SystemTime::now)
    }

    /// Records the server's `Date`. Use it only on replies that no pod or extension server can have written.
    fn note_time(&self, headers: &HeaderMap) {
        let date = headers.get(DATE).and_then(|date| date.to_str().ok());
        if let Some(told) = date.and_then(|date| httpdate::parse_http_date(date).ok()) {
            *self.server_time.lock() = Some((told, Instant::now()));
        }
    }

    /// How long every server that is up has been ready without a break.
    pub fn ready_for(&self) -> Duration {
        let up = self.healths().filter(|health| health.is_up());
        let ready_for = up.map(|health| health.ready_since().map(|since| since.elapsed()));
        ready_for.min().flatten().unwrap_or_default()
    }

    fn healths(&self) -> impl Iterator<Item = Health> {
        self.servers.iter().map(|server| server.health())
    }

    /// Like [`Upstream::ready_for`], for deciding whether to believe a 403. A server can stop being ready
    /// and keep its connections, so this also triggers a probe, in time for the next 403.
    pub fn recheck_readiness(&self) -> Duration {
        let mut rechecked = self.rechecked.lock();
        if rechecked.is_none_or(|at| at.elapsed() >= RECHECK_INTERVAL) {
            *rechecked = Some(Instant::now());
            for server in &self.servers {
                server.probe_now.notify_one();
            }
        }
        self.ready_for()
    }

    /// Whether a request can be sent. Waits only in the first moments of a run.
    pub async fn is_online(
        &self,
        credential: &Credential,
        startup_timeout: StartupTimeout,
    ) -> bool {
        if self.link().starting {
            let mut changes = self.changes();
            let mut wait_for_outcome = async |limit| {
                let outcome = changes.wait_for(|link| !link.starting);
                let _ = timeout_at(self.started + limit, outcome).await;
            };
            wait_for_outcome(startup_timeout.duration()).await;
            if self.last_heard().is_some() {
                wait_for_outcome(ANSWER_TIMEOUT).await;
            }
        }
        self.link().serves(credential)
    }

    /// Why a request cannot be sent now.
    pub fn unavailable_reason(&self) -> UpstreamError {
        match self.link().rejects_node() {
            true => UpstreamError::NodeRejected,
            false => UpstreamError::Down,
        }
    }

    /// Sends a request, and returns once its reply has begun. An unprocessed request is retried on another
    /// connection. A write that the server may have processed is never sent again.
    pub async fn send(
        &self,
        credential: &Credential,
        request: Outgoing,
    ) -> Result<Response<Body>, UpstreamError> {
        let writes = request.writes();
        let Outgoing {
            mut head,
            payload,
            heartbeat,
        } = request;
        let tls = self.tls.borrow().clone().ok_or(UpstreamError::Down)?;
        let (pool, authorization) = match credential {
            Credential::Node if heartbeat => (Pool::Heartbeat, tls.token.as_ref()),
            Credential::Node => (Pool::Node, tls.token.as_ref()),
            Credential::Caller(own) => (self.caller_pools.pool(own), Some(own)),
        };
        head.headers.remove(AUTHORIZATION);
        head.headers
            .extend(authorization.map(|value| (AUTHORIZATION, value.clone())));
        let (topic, of_node) = (RequestLabels::of(&head), pool.is_nodes());
        let own_read = (of_node && topic.fills_a_view()).then(|| topic.clone());
        let in_flight = self.traffic.begin(topic, of_node, Count::Open);
        let replay = Replay::of(payload);

        let mut failure = self.unavailable_reason();
        for server in self.candidates(credential) {
            let mut has_broken = false;
            for _ in 0..ATTEMPTS {
                let Some(body) = replay.body() else {
                    return Err(failure);
                };
                let Some(slot) = server.slot(pool, &head, &tls).await else {
                    break;
                };
                let connection = slot.connection().clone();
                let sent = tokio::select! {
                    biased;
                    sent = slot.send(head.clone(), in_flight.request(body)) => sent,
                    never = server.watch_request(heartbeat) => never,
                };
                let response = match sent {
                    Ok(response) => response,
                    Err(error) if error.unprocessed => {
                        connection.retire();
                        continue;
                    }
                    Err(SendError { cause, .. }) => {
                        failure = UpstreamError::Broken(cause);
                        if writes {
                            return Err(failure);
                        }
                        match std::mem::replace(&mut has_broken, true) {
                            true => break,
                            false => continue,
                        }
                    }
                };
                let refused = response.status() == StatusCode::UNAUTHORIZED;
                match credential {
                    Credential::Node if refused => server.probe_now.notify_one(),
                    Credential::Node => {}
                    Credential::Caller(own) => self.caller_pools.note(own, refused),
                }
                // The server's GOAWAY may still be on its way.
                if refused && !of_node {
                    connection.retire();
                }
                if pool == Pool::Heartbeat {
                    self.note_time(response.headers());
                }
                let own_read =
                    own_read.map(|topic| server.own_reads.begin(topic, true, Count::Open));
                return Ok(response.map(|body| match own_read {
                    Some(open) => body::holding(in_flight.reply(body), open),
                    None => in_flight.reply(body),
                }));
            }
        }
        Err(failure)
    }

    /// Like [`Upstream::send`], but honours an earlier `Retry-After`, which a client that was served from
    /// the cache never saw. Heartbeats are always sent.
    pub async fn ask(
        &self,
        credential: &Credential,
        request: Outgoing,
    ) -> Result<Response<Body>, UpstreamError> {
        let key = (self.retry_after).key(self.link().epoch, credential, &request.head);
        if !request.heartbeat
            && let Some(refusal) = self.retry_after.refusal(key, Instant::now())
        {
            return Ok(refusal);
        }
        let response = self.send(credential, request).await?;
        let (code, headers) = (response.status(), response.headers());
        self.retry_after.note(key, code, headers, Instant::now());
        Ok(response)
    }

    /// Sends a request whose reply holds one object. Only the wait for its start is limited, since
    /// a large object on a slow link takes its time.
    ///
    /// A write is waited for as long as the link is alive. To give up would cancel it, and an
    /// admission webhook alone may take 30 s.
    pub async fn fetch(
        &self,
        credential: &Credential,
        request: Outgoing,
    ) -> Result<Reply, UpstreamError> {
        let writes = request.writes();
        let response = tokio::select! {
            biased;
            response = self.send_within(request.time_limit(), credential, request) => response?,
            () = self.fallen_silent(), if writes => return Err(UpstreamError::Timeout),
        };
        body::buffer(response).await.map_err(UpstreamError::Broken)
    }

    /// Returns when no server has sent a byte for [`ANSWER_TIMEOUT`], from now on. On a link that
    /// is alive, the answers to pings come more often.
    async fn fallen_silent(&self) {
        let began = Instant::now();
        deadline::reached(|| self.last_heard().unwrap_or(began).max(began) + ANSWER_TIMEOUT).await;
    }

    pub async fn send_within(
        &self,
        limit: Duration,
        credential: &Credential,
        request: Outgoing,
    ) -> Result<Response<Body>, UpstreamError> {
        tokio::time::timeout(limit, self.ask(credential, request))
            .await
            .map_err(|_| UpstreamError::Timeout)?
    }

    /// The servers to try, in order: ready ones before those that merely answer.
    fn candidates(&self, credential: &Credential) -> Vec<&Arc<Server>> {
        let usable = self.servers.iter().filter(|server| match credential {
            Credential::Node => server.health().accepts_node(),
            Credential::Caller(_) => server.health().is_up(),
        });
        let (mut ready, mut others): (Vec<_>, _) =
            usable.partition(|server| server.health().ready_since().is_some());
        if self.balancing == Balancing::RoundRobin && !ready.is_empty() {
            let turn = self.turn.fetch_add(1, Relaxed) % ready.len();
            ready.rotate_left(turn);
        }
        ready.append(&mut others);
        ready
    }

    /// Derives the link's state from the servers' health, and logs any change.
    fn refresh_link(&self, reconnected: bool, cause: &str) {
        let before = self.link();
        let up = self.healths().any(Health::is_up);
        let link = Link {
            starting: before.starting && !up && self.healths().any(|it| it == Health::Unknown),
            up,
            node_accepted: self.healths().any(Health::accepts_node),
            epoch: before.epoch + u64::from(reconnected),
        };
        if link.up && !before.up {
            tracing::info!(event = "link-up", "link is up");
        } else if !link.up && !link.starting && (before.up || before.starting) {
            tracing::warn!(
                event = "link-down",
                "link is down, serving from the replica: {cause}"
            );
        }
        {
            let mut last_change = self.last_change.lock();
            if link.node_accepted != before.node_accepted {
                last_change.0 = Instant::now();
                self.outages.fetch_add(before.node_accepted.into(), Relaxed);
            }
            last_change.1 = if link.up {
                UpstreamError::NodeRejected.to_string()
            } else {
                cause.into()
            };
        }
        if link.rejects_node() && !before.rejects_node() {
            tracing::error!(
                event = "node-rejected",
                "the API server answers 401 to this node's credentials, so the node counts as offline; check whether its certificate has expired"
            );
        } else if link.node_accepted && before.rejects_node() {
            tracing::info!("the API server accepts this node's credentials again");
        }
        self.link
            .send_if_modified(|current| std::mem::replace(current, link) != link);
    }
}
