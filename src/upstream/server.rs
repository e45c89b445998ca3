//! One API server: its health, and its pools of connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use hyper::header::UPGRADE;
use hyper::http::request::Parts;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::connection::{Connection, Slot};
use super::dial::{DialError, LastHeard, SocketCounts, dial};
use super::endpoint::Endpoint;
use super::flow::Flow;
use super::metrics::RequestMetrics;
use super::tls::Tls;
use super::watchdog::RequestTimes;

/// The most streams on one connection, however many the server allows.
const MAX_STREAMS: usize = 250;

/// Requests in different pools never share a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Heartbeat,
    Node,
    /// For callers with their own tokens. These connections show no client certificate.
    Callers,
    /// Like `Callers`, for tokens that the server may reject.
    Unverified,
}

impl Pool {
    pub fn is_nodes(self) -> bool {
        matches!(self, Self::Heartbeat | Self::Node)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Unknown,
    Up {
        ready_since: Option<Instant>,
        node_accepted: bool,
    },
    Down,
}

impl Health {
    pub fn is_up(self) -> bool {
        matches!(self, Self::Up { .. })
    }

    pub fn accepts_node(self) -> bool {
        matches!(self, Self::Up { node_accepted, .. } if node_accepted)
    }

    pub fn ready_since(self) -> Option<Instant> {
        match self {
            Self::Up { ready_since, .. } => ready_since,
            Self::Unknown | Self::Down => None,
        }
    }
}

#[derive(Default)]
struct Connections {
    connections: Mutex<Vec<Arc<Connection>>>,
    /// A burst of requests shares one new connection.
    dialling: tokio::sync::Mutex<()>,
}

pub struct Server {
    pub endpoint: Endpoint,
    pub heard: Arc<LastHeard>,
    pub sockets: Arc<SocketCounts>,
    pub flow: Arc<Flow>,
    pub requests: Arc<RequestTimes>,
    pub own_reads: RequestMetrics,
    pub health: watch::Sender<Health>,
    /// Asks the monitor for a probe.
    pub probe_now: Notify,
    pools: [Connections; 4],
    multiplexes: AtomicBool,
    stream_limit: AtomicUsize,
}

impl Server {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            heard: Arc::default(),
            sockets: Arc::default(),
            flow: Flow::new(),
            requests: Arc::default(),
            own_reads: RequestMetrics::default(),
            health: watch::Sender::new(Health::Unknown),
            probe_now: Notify::new(),
            pools: Default::default(),
            multiplexes: AtomicBool::new(true),
            stream_limit: AtomicUsize::new(1),
        }
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    /// Takes the server's limits from a connection that has had a reply, and so its settings.
    pub fn learn_from(&self, connection: &Connection) {
        self.multiplexes.store(connection.is_http2(), Relaxed);
        if let Some(limit) = connection.stream_limit() {
            // A cancelled stream counts for a moment longer there than here.
            self.stream_limit
                .store((limit.min(MAX_STREAMS) * 9 / 10).max(1), Relaxed);
        }
    }

    /// Room for a request, or `None` if the server cannot be reached after all.
    pub async fn slot(&self, pool: Pool, head: &Parts, tls: &Tls) -> Option<Slot> {
        let mut health = self.health.subscribe();
        tokio::select! {
            biased;
            _ = health.wait_for(|health| *health == Health::Down) => None,
            slot = self.reach(pool, head.headers.contains_key(UPGRADE), tls) => slot.inspect_err(|_| self.probe_now.notify_one()).ok(),
        }
    }

    /// An upgrade takes a whole HTTP/1.1 connection.
    pub async fn reach(&self, pool: Pool, upgrade: bool, tls: &Tls) -> Result<Slot, DialError> {
        let members = &self.pools[pool as usize];
        let limit = || self.stream_limit.load(Relaxed);
        let http2 = self.multiplexes.load(Relaxed) && !upgrade;
        let pooled = || {
            let mut connections = members.connections.lock();
            connections.retain(|connection| !connection.is_closed());
            let mut suitable = connections.iter().filter(|it| it.is_http2() == http2);
            suitable.find_map(|connection| connection.slot(limit()))
        };
        if let Some(slot) = pooled() {
            return Ok(slot);
        }
        let _turn = match http2 {
            true => Some(members.dialling.lock().await),
            false => None,
        };
        if let Some(slot) = pooled() {
            return Ok(slot);
        }
        // Boxed, or every request would carry room for a TLS handshake.
        let connection = Box::pin(self.connect(pool, upgrade, tls)).await?;
        members.connections.lock().push(connection.clone());
        connection
            .slot(limit())
            .ok_or_else(|| DialError::Http(self.endpoint.address.clone(), "closed at once".into()))
    }

    async fn connect(
        &self,
        pool: Pool,
        upgrade: bool,
        tls: &Tls,
    ) -> Result<Arc<Connection>, DialError> {
        let config = tls.config(pool.is_nodes(), !upgrade);
        let (heard, sockets) = (self.heard.clone(), self.sockets.clone());
        let (stream, tcp) = dial(&self.endpoint, config, heard, sockets).await?;
        let connection = Connection::start(self, pool, stream, tcp).await;
        connection.map_err(|cause| DialError::Http(self.endpoint.address.clone(), cause))
    }

    fn for_each_connection(&self, visit: impl Fn(&Connection)) {
        for members in &self.pools {
            members.connections.lock().iter().for_each(|it| visit(it));
        }
    }

    pub fn retire_connections(&self) {
        self.for_each_connection(Connection::retire);
    }

    pub fn cut_connections_with_credit_over(&self, most: usize) {
        self.for_each_connection(|connection| {
            if connection.session.as_ref().map(|it| it.flow.credit()) > Some(most) {
                connection.tcp.cut();
            }
        });
    }

    pub fn cut_connections(&self) {
        for members in &self.pools {
            for connection in members.connections.lock().drain(..) {
                connection.tcp.cut();
            }
        }
    }
}
