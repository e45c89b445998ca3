//! Who is at the other end of a connection, and what answers them.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use super::limits::Account;
use crate::auth::PeerAuthenticator;
use crate::host::secret::Secret;
use crate::host::{Peer, holder};
use crate::proxy::Answer;

/// Connections that may be a pod's count against nobody while they are looked into.
static UNDECIDED: Semaphore = Semaphore::const_new(1024);
/// How long a new connection has to show kubelet's secret, and how long when there are that many.
const SECRET_TIMEOUTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(10)];

pub type Answering = BoxFuture<'static, Answer>;

/// A listener's routes.
pub trait Handler: Send + Sync {
    fn handle(self: Arc<Self>, request: Request<Incoming>, client: Arc<Client>) -> Answering;
}

pub struct Client {
    pub handler: Arc<dyn Handler>,
    /// `None` on the listener for pods.
    pub ends: Option<Ends>,
    /// `None` for the node's own processes, which no pod may crowd out.
    pub account: Option<Arc<Account>>,
}

impl Client {
    /// Hands a request to the handler, within the limits if it is a pod's.
    pub fn handle(self: Arc<Self>, request: Request<Incoming>) -> Answering {
        match self.account.clone() {
            Some(account) => Box::pin(account.handle(request, self)),
            None => self.handler.clone().handle(request, self),
        }
    }
}

pub struct Ends {
    local: SocketAddr,
    pub remote: SocketAddr,
    /// Only what was found. A lookup that failed is made again.
    peer: OnceLock<Peer>,
    held_in_pod: OnceCell<Option<bool>>,
}

impl Ends {
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        Ok(Self {
            local: stream.local_addr()?,
            remote: stream.peer_addr()?,
            peer: OnceLock::new(),
            held_in_pod: OnceCell::new(),
        })
    }

    /// Whether the connection is of one of the node's own processes.
    pub async fn is_nodes(&self, stream: &TcpStream, peers: &PeerAuthenticator) -> bool {
        let Some(peer) = self.owner().ok().flatten().filter(|_| self.is_loopback()) else {
            return false;
        };
        if peer.in_pod.is_some() || !peers.depends_on_place(&peer) {
            return peers.check(Some(&peer)).is_ok();
        }
        let undecided = UNDECIDED.try_acquire();
        let peer = match Secret::read() {
            Ok(Some(secret)) => {
                let limit = SECRET_TIMEOUTS[usize::from(undecided.is_err())];
                let _ = timeout(limit, stream.peek(&mut [0])).await;
                return secret.is_in_first_bytes(stream);
            }
            Ok(None) if undecided.is_ok() => self.peer(None).await.ok().flatten(),
            _ => None,
        };
        peers.check(peer.as_ref()).is_ok()
    }

    pub fn is_loopback(&self) -> bool {
        [self.local, self.remote]
            .iter()
            .all(|address| address.ip().to_canonical().is_loopback())
    }

    /// The process at the other end, if it is on this host. Where the kernel cannot tell whether
    /// that is in a pod, kubelet's secret does, which a request may have `shown`; or else `/proc`.
    pub async fn peer(&self, shown: Option<HeaderValue>) -> io::Result<Option<Peer>> {
        let Some(mut peer) = self.owner()? else {
            return Ok(None);
        };
        if peer.in_pod.is_none() && peer.is_privileged() {
            peer.in_pod = match Secret::read()? {
                Some(secret) => Some(!shown.is_some_and(|it| secret.matches(it.as_bytes()))),
                None => {
                    *(self.held_in_pod)
                        .get_or_try_init(|| holder::is_in_pod(peer.inode))
                        .await?
                }
            };
        }
        Ok(Some(peer))
    }

    fn owner(&self) -> io::Result<Option<Peer>> {
        if self.peer.get().is_none()
            && (self.is_loopback() || self.local.ip() == self.remote.ip())
            && let Some(found) = Peer::of(self.local, self.remote)?
        {
            let _ = self.peer.set(found);
        }
        Ok(self.peer.get().copied())
    }
}
