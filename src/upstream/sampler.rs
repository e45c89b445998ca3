//! Measures a link while it is in use, by pings on the heartbeats' connection. Nothing else
//! travels there, so their delay is the link's own.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::flow::Sample;
use super::http2::Session;
use super::server::Server;

/// A link has slowed down if data comes in each of so many seconds, and a ping's answer does not.
const SLOW_SECONDS: usize = 5;
/// A connection is then ended if the credit that it has would last this many times as long.
const MAX_CREDIT_FACTOR: usize = 10;

/// The task, and the session that it pings on.
#[derive(Default)]
pub struct Sampler(Option<(AbortHandle, Arc<Session>)>);

impl Sampler {
    /// Moves to this connection, unless it is there already.
    pub fn follow(&mut self, server: &Arc<Server>, connection: &Connection) {
        if let Some(session) = &connection.session
            && (self.0.as_ref()).is_none_or(|(_, present)| !Arc::ptr_eq(present, session))
        {
            let task = tokio::spawn(run(server.clone(), session.clone())).abort_handle();
            if let Some((earlier, _)) = self.0.replace((task, session.clone())) {
                earlier.abort();
            }
        }
    }
}

/// Returns when the connection has ended.
async fn run(server: Arc<Server>, session: Arc<Session>) -> Option<()> {
    server.flow.restart(session.ping().await?);
    let count = |counter: &AtomicU64| counter.load(Relaxed) as usize;
    let (received, sent) = (&server.sockets.received, &server.sockets.sent);
    loop {
        server.flow.wants_sample.notified().await;
        let (began, before) = (Instant::now(), [count(received), count(sent)]);
        let mut ping = pin!(session.ping());
        // What had been received at the end of each second in a row that brought some.
        let mut totals = vec![count(received)];
        let delay = loop {
            if let Ok(delay) = timeout(Duration::from_secs(1), &mut ping).await {
                break delay?;
            }
            if totals.last() == Some(&count(received)) {
                totals.clear();
            } else if began.elapsed() > 2 * server.flow.round_trip() {
                server.flow.note_queue();
            }
            totals.push(count(received));
            if let Some([first, .., last]) = totals.last_chunk::<{ SLOW_SECONDS + 1 }>() {
                // Credit cannot be taken back, and heartbeats would queue behind all of it.
                let most = MAX_CREDIT_FACTOR * last.wrapping_sub(*first);
                server.cut_connections_with_credit_over(most.max(128 << 10));
            }
        };
        let sample = Sample {
            delay,
            received: count(received).wrapping_sub(before[0]),
            sent: count(sent).wrapping_sub(before[1]),
        };
        server.flow.sampled(sample, began);
    }
}
