//! Limits on pods' use of the agent's memory and time, so that no pod, and no number of pods, can take what
//! kubelet or another pod needs.

mod limiter;
mod metered;
mod request;
mod unread;

use std::future::poll_fn;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::{Mutex, MutexGuard};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

pub use metered::Metered;

use crate::host::priority::Queues;
use limiter::{FlowKey, Limiter, Quota};
use metered::ReadBuffers;

/// What an idle connection takes, with TLS and HTTP/2.
pub const CONNECTION_BYTES: usize = 28 << 10;
/// The kernel would let megabytes wait for each stalled reader, and counts them as the agent's.
const SOCKET_BYTES: usize = 64 << 10;

/// Shared by all listeners.
#[derive(Default)]
pub struct Limits {
    limiter: Mutex<Limiter>,
    hasher: RandomState,
    /// Pods' work takes turns, and between two of them the node's own goes first.
    turns: tokio::sync::Mutex<()>,
}

/// A pod's connection, against which all that it causes is counted.
pub struct Account {
    limits: Arc<Limits>,
    id: u64,
    closed: watch::Receiver<bool>,
    buffers: Mutex<ReadBuffers>,
}

/// An amount of quota, which is released when this is dropped.
pub struct Permit {
    account: Arc<Account>,
    quota: Quota,
    amount: usize,
    taken: Instant,
}

impl Limits {
    /// `bytes` is what the connection takes at the least. An error says which limit has been reached.
    pub fn admit(
        self: &Arc<Self>,
        stream: &TcpStream,
        address: IpAddr,
        bytes: usize,
    ) -> Result<Arc<Account>, String> {
        let _ = setsockopt(stream, sockopt::SndBuf, &SOCKET_BYTES);
        let (id, closed) = self.limiter.lock().open(address);
        let account = Arc::new(Account {
            limits: self.clone(),
            id,
            closed,
            buffers: Mutex::default(),
        });
        if account.is_within_share(Quota::Open, 0) && account.grow(bytes) {
            return Ok(account);
        }
        let refusal = format!(
            "too many connections from {address}; {}",
            limit(Quota::Open)
        );
        tracing::warn!("refusing a connection: {refusal}");
        Err(refusal)
    }
}

fn limit(quota: Quota) -> String {
    let [each, all] = [quota.limit().each, quota.limit().all].map(|bytes| bytes >> 10);
    format!("the limit is {each} KiB for each identity and {all} KiB in all")
}

impl Account {
    fn limiter(&self) -> MutexGuard<'_, Limiter> {
        self.limits.limiter.lock()
    }

    pub fn is_identified(&self) -> bool {
        !matches!(self.limiter().flow(self.id), Some(FlowKey::Address(_)))
    }

    /// From now on it is counted against this identity, and not against its address.
    pub fn identify(&self, identity: impl Hash) {
        let flow = FlowKey::Identity(self.limits.hasher.hash_one(identity));
        self.limiter().assign(self.id, flow);
    }

    /// Does `work`, unless the connection must close first.
    pub async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut closed = self.closed.clone();
        tokio::select! {
            biased;
            _ = closed.wait_for(|&closed| closed) => None,
            done = work => Some(done),
        }
    }

    /// Does `work` one step at a time, each in its turn. It must hold no lock that the node needs.
    pub async fn in_turns<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            self.turn().await;
            self.buffers.lock().begin_step();
            let mut stepped = false;
            let step = poll_fn(|cx| match std::mem::replace(&mut stepped, true) {
                false => work.as_mut().poll(cx).map(Some),
                true => Poll::Ready(None),
            });
            if let Some(done) = step.await {
                return done;
            }
        }
    }

    fn queues(&self) -> Arc<Queues> {
        self.limiter().queues(self.id, Instant::now())
    }

    async fn turn(&self) {
        let queues = self.queues();
        let _first = queues.work.lock().await;
        let _turn = self.limits.turns.lock().await;
        // It resumes once the sockets have been looked at, and what was ready has run.
        tokio::task::yield_now().await;
    }

    fn is_within_share(&self, quota: Quota, taken: usize) -> bool {
        let now = Instant::now();
        self.limiter().is_within_share(self.id, quota, taken, now)
    }

    /// Takes more memory, which is held until the connection closes. Returns whether there was room.
    pub fn grow(&self, bytes: usize) -> bool {
        let now = Instant::now();
        self.limiter().take(self.id, Quota::Open, bytes, now)
    }

    /// Takes quota even past the flow's own limit, for what cannot be refused.
    fn hold(self: &Arc<Self>, quota: Quota, amount: usize) -> Option<Permit> {
        let taken = Instant::now();
        let granted = self.limiter().take(self.id, quota, amount, taken);
        granted.then(|| Permit {
            account: self.clone(),
            quota,
            amount,
            taken,
        })
    }

    fn take(self: &Arc<Self>, quota: Quota, amount: usize) -> Option<Permit> {
        (self.is_within_share(quota, 0)).then(|| self.hold(quota, amount))?
    }

    fn evict(&self) {
        self.limiter().evict(self.id, Instant::now());
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.limiter().close(self.id);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        (self.account.limiter()).give_back(self.account.id, self.quota, self.amount, self.taken);
    }
}
