//! The queues in which pods' requests wait for the disk and for memory. The node's own requests skip them.
//!
//! The current request is task-local, so code that reads the disk or a reply need not know whose it is.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use crate::api::body::HUGE_OBJECT_BYTES;

/// Each client may always have one request in progress. These limit further ones, for one client and for all
/// together. The remaining requests wait.
const OWN_EXTRAS: usize = 16;
static EXTRAS: Semaphore = Semaphore::const_new(24);
/// Bytes for large replies that are buffered. Each reserves a fixed amount until its size is known.
static REPLIES: Semaphore = Semaphore::const_new(5 * HUGE_OBJECT_BYTES);
/// Only one huge reply is buffered at a time.
static HUGE_REPLY: Mutex<()> = Mutex::const_new(());
static DISK: Mutex<()> = Mutex::const_new(());
static LAST_READ: parking_lot::Mutex<Option<Instant>> = parking_lot::Mutex::new(None);
/// On a disk that is stuck for so long, reads must fail together and not one after another.
const STUCK: Duration = Duration::from_secs(1);

tokio::task_local! {
    static CURRENT: Arc<PodRequest>;
}

/// One client's queues. Only the first request in each competes with other clients.
pub struct Queues {
    pub work: Mutex<()>,
    first: Semaphore,
    extras: Semaphore,
    disk: Mutex<()>,
    replies: Mutex<()>,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            work: Mutex::default(),
            first: Semaphore::new(1),
            extras: Semaphore::new(OWN_EXTRAS),
            disk: Mutex::default(),
            replies: Mutex::default(),
        }
    }
}

/// The right to have a request answered.
pub struct Slot<'a> {
    /// The memory for an extra slot is already reserved.
    pub is_extra: bool,
    _permits: [Option<SemaphorePermit<'a>>; 2],
}

impl Queues {
    pub async fn slot(&self) -> Slot<'_> {
        let extra = async {
            [
                self.extras.acquire().await.ok(),
                EXTRAS.acquire().await.ok(),
            ]
        };
        let (is_extra, _permits) = tokio::select! {
            biased;
            permits = extra => (true, permits),
            first = self.first.acquire() => (false, [first.ok(), None]),
        };
        Slot { is_extra, _permits }
    }
}

pub struct PodRequest {
    queues: Arc<Queues>,
    reply: parking_lot::Mutex<Option<SemaphorePermit<'static>>>,
    huge: parking_lot::Mutex<Option<MutexGuard<'static, ()>>>,
}

impl PodRequest {
    pub fn new(queues: Arc<Queues>) -> Arc<Self> {
        let (reply, huge) = Default::default();
        Arc::new(Self {
            queues,
            reply,
            huge,
        })
    }

    pub async fn answer<T>(self: &Arc<Self>, answering: impl Future<Output = T>) -> T {
        let answer = CURRENT.scope(self.clone(), answering).await;
        drop((self.reply.lock().take(), self.huge.lock().take()));
        answer
    }

    /// Runs `work`, which makes the next piece of the reply, as part of this request.
    pub fn step<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }
}

/// Hold the result during a disk read, so that the node's reads wait for at most one pod's read.
pub async fn disk_turn() -> Option<MutexGuard<'static, ()>> {
    let request = CURRENT.try_with(Arc::clone).ok()?;
    let mut waiting = pin!(async {
        let _first = request.queues.disk.lock().await;
        let turn = DISK.lock().await;
        *LAST_READ.lock() = Some(Instant::now());
        turn
    });
    loop {
        match timeout(STUCK, &mut waiting).await {
            Ok(turn) => return Some(turn),
            Err(_) if LAST_READ.lock().is_some_and(|at| at.elapsed() < STUCK) => {}
            Err(_) => return None,
        }
    }
}

/// Waits for room to read a large reply whole. That is kept until the request has been answered.
pub async fn reserve_reply() {
    if let Ok(request) = CURRENT.try_with(Arc::clone)
        && request.reply.lock().is_none()
    {
        let _first = request.queues.replies.lock().await;
        let room = REPLIES.acquire_many(HUGE_OBJECT_BYTES as u32).await;
        *request.reply.lock() = room.ok();
    }
}

/// Like [`reserve_reply`], for a reply that has turned out to be huge.
pub async fn reserve_huge_reply() {
    if let Ok(request) = CURRENT.try_with(Arc::clone)
        && request.huge.lock().is_none()
    {
        let turn = HUGE_REPLY.lock().await;
        *request.huge.lock() = Some(turn);
    }
}

/// Whether the current request has done that already, and so keeps every other huge reply waiting.
pub fn has_huge_reply() -> bool {
    CURRENT.try_with(|request| request.huge.lock().is_some()) == Ok(true)
}

/// Gives back what a reply of this size does not need.
pub fn settle_reply(bytes: usize) {
    let _ = CURRENT.try_with(|request| {
        let mut room = request.reply.lock();
        let room = room.as_mut()?;
        room.split(room.num_permits().saturating_sub(bytes))
    });
}
