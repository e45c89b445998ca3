//! HTTP/2's flow control, fitted to the link.
//!
//! [`congestion`] finds how much the link holds. [`windows`] shares that out among connections, and
//! memory among streams. Both are pure. [`frames`] puts their grants on the wire, and [`uploads`]
//! paces the other direction.

mod congestion;
mod frames;
mod uploads;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use hyper::Response;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use congestion::Sample;
pub use frames::FlowControlled;
pub use windows::{INITIAL_STREAM_WINDOW, ReplyHint};

use super::server::Pool;
use congestion::Congestion;
use uploads::Uploads;
use windows::{ConnectionId, Grant, Windows};

/// h2's receiving end of a reply. Taking it out resets the stream, which frees the unread data.
pub type Received = Arc<Mutex<Option<h2::RecvStream>>>;

struct State {
    windows: Windows,
    /// Wakes the tasks that write to the connections.
    wakers: HashMap<ConnectionId, Waker>,
    replies: HashMap<(ConnectionId, u32), Received>,
    /// Replies whose streams must be reset, which cannot be done from within h2.
    to_reset: Vec<Received>,
    last_queue: Option<Instant>,
}

/// Flow control for all connections to one server.
pub struct Flow {
    state: Mutex<State>,
    /// Fires when a ping should measure the link.
    pub wants_sample: Notify,
    /// Upload pacing for the pods, and for the node.
    uploads: [Uploads; 2],
}

impl Flow {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                windows: Windows::new(),
                wakers: HashMap::new(),
                replies: HashMap::new(),
                to_reset: Vec::new(),
                last_queue: None,
            }),
            wants_sample: Notify::new(),
            uploads: [false, true].map(Uploads::new),
        })
    }

    pub fn connect(self: &Arc<Self>, pool: Pool) -> ConnectionFlow {
        ConnectionFlow {
            id: self.change(|windows, now| windows.connect(pool, now)),
            flow: self.clone(),
            pool,
        }
    }

    /// Forgets what the link was like, since it may be another now.
    pub fn restart(&self, round_trip: Duration) {
        self.change(|windows, _| windows.congestion = Congestion::new(round_trip));
    }

    pub fn sampled(&self, sample: Sample, sent: Instant) {
        self.change(|windows, now| {
            windows.congestion.sampled(sample, sent);
            windows.grant_all(now);
        });
    }

    pub fn round_trip(&self) -> Duration {
        self.state.lock().windows.congestion.round_trip
    }

    /// The link's rate in bytes a second, as far as it has been measured.
    pub fn rate(&self) -> f64 {
        let congestion = &self.state.lock().windows.congestion;
        congestion.window as f64 / congestion.target_delay().as_secs_f64()
    }

    /// Records that the link is congested: data is arriving, and the answer to a ping is late.
    pub fn note_queue(&self) {
        self.state.lock().last_queue = Some(Instant::now());
    }

    /// When data last came through a full link.
    pub fn last_queue(&self) -> Option<Instant> {
        self.state.lock().last_queue
    }

    fn change<T>(&self, change: impl FnOnce(&mut Windows, Instant) -> T) -> T {
        let State {
            windows, wakers, ..
        } = &mut *self.state.lock();
        let result = change(windows, Instant::now());
        for (_, waker) in wakers.extract_if(|id, _| windows.has_grants(*id)) {
            waker.wake();
        }
        result
    }
}

/// One connection's handle on the [`Flow`].
#[derive(Clone)]
pub struct ConnectionFlow {
    flow: Arc<Flow>,
    id: ConnectionId,
    pool: Pool,
}

impl ConnectionFlow {
    pub fn open(&self, stream: u32, hint: ReplyHint) -> StreamFlow {
        (self.flow).change(|windows, now| windows.open(self.id, stream, hint, now));
        StreamFlow(StreamRef {
            flow: self.flow.clone(),
            connection: self.id,
            stream,
        })
    }

    /// What the server may still send.
    pub fn credit(&self) -> usize {
        self.flow.state.lock().windows.credit(self.id)
    }

    /// Waits until some of `wanted` bytes of a request's body may be sent, and returns how many.
    pub async fn admit(
        &self,
        wanted: usize,
        ping: impl Future<Output = Option<Duration>>,
    ) -> usize {
        if self.pool == Pool::Heartbeat {
            return wanted;
        }
        let (guess, weight) = self.flow.change(|windows, _| {
            // Links are mostly slower towards the server.
            let guess = (windows.congestion.window / 4).max(16 << 10);
            (guess, windows.upload_weight(self.pool))
        });
        let drain = async {
            let delay = ping.await.unwrap_or_default();
            delay.saturating_sub(self.flow.round_trip())
        };
        let uploads = &self.flow.uploads[usize::from(self.pool.is_nodes())];
        uploads.admit(wanted, guess, weight, drain).await
    }

    /// Resets the streams that hold too much unread data. Call it whenever h2 has run.
    pub fn reset_streams(&self) {
        let to_reset = std::mem::take(&mut self.flow.state.lock().to_reset);
        for reply in to_reset {
            reply.lock().take();
        }
    }

    fn arrived(&self, stream: u32, bytes: usize, is_last: bool) {
        let (flow, now) = (&self.flow, Instant::now());
        let to_reset =
            flow.change(|windows, _| windows.arrived((self.id, stream), bytes, is_last, now));
        let state = &mut *flow.state.lock();
        (state.to_reset).extend(to_reset.and_then(|to_reset| state.replies.remove(&to_reset)));
        if self.pool != Pool::Heartbeat {
            if state.windows.congestion.has_queue() {
                state.last_queue = Some(now);
            }
            if state.windows.congestion.wants_sample(now) {
                flow.wants_sample.notify_waiters();
            }
        }
    }

    /// Takes the grants that are ready to send. The waker is woken when there are more.
    fn take_grants(&self, last_stream: u32, waker: &Waker) -> Vec<Grant> {
        let mut state = self.flow.state.lock();
        state.wakers.insert(self.id, waker.clone());
        state.windows.take_grants(self.id, last_stream)
    }

    fn close(&self) {
        let mut state = self.flow.state.lock();
        state.windows.disconnect(self.id);
        state.wakers.remove(&self.id);
    }
}

#[derive(Clone)]
struct StreamRef {
    flow: Arc<Flow>,
    connection: ConnectionId,
    stream: u32,
}

impl StreamRef {
    fn set_widened(&self, widened: bool) {
        (self.flow).change(|windows, _| windows.set_widened(self.connection, self.stream, widened));
    }
}

/// One stream's handle on the [`Flow`]. Dropping it closes the stream's window.
pub struct StreamFlow(StreamRef);

impl StreamFlow {
    pub fn window(&self) -> Window {
        Window(Some(self.0.clone()))
    }

    pub fn replied(&self, reply: Received) {
        let Self(at) = self;
        (at.flow.state.lock().replies).insert((at.connection, at.stream), reply);
    }

    pub fn read(&self, bytes: usize) {
        let Self(at) = self;
        (at.flow).change(|windows, now| windows.read(at.connection, at.stream, bytes, now));
    }

    pub fn drained(&self) {
        let Self(at) = self;
        (at.flow).change(|windows, _| windows.drained(at.connection, at.stream));
    }
}

impl Drop for StreamFlow {
    fn drop(&mut self) {
        let Self(at) = self;
        (at.flow).change(|windows, now| windows.close(at.connection, at.stream, now));
        let _reply = (at.flow.state.lock().replies).remove(&(at.connection, at.stream));
    }
}

/// Marks a request whose window is [widened](Window::widen) from the start, and for good.
#[derive(Clone)]
pub struct Wide;

/// Lets a reader announce a large reply, so that the stream's window is widened in advance.
#[derive(Clone, Default)]
pub struct Window(Option<StreamRef>);

impl Window {
    /// Over HTTP/1.1 it does nothing.
    pub fn of<B>(response: &Response<B>) -> Self {
        response.extensions().get().cloned().unwrap_or_default()
    }

    /// Until the result is dropped, up to a megabyte may arrive before it is read. So callers
    /// must see to it that only a few do this at once.
    pub fn widen(&self) -> Widened {
        self.0.iter().for_each(|at| at.set_widened(true));
        Widened(self.clone())
    }
}

pub struct Widened(Window);

impl Drop for Widened {
    fn drop(&mut self) {
        self.0.0.iter().for_each(|at| at.set_widened(false));
    }
}
