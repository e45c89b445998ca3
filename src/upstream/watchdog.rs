//! Pings a silent connection, and closes it if it stays silent. Pings cost money on a metered link, so none
//! is sent while other traffic shows that the connection is alive.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::connection::Connection;
use super::server::Server;
use crate::host::next_tick;

/// After how much silence the heartbeats' connection, which stands for the link, is pinged.
const HEARTBEAT_PING: Duration = Duration::from_millis(5500);
/// No ping is needed if kubelet's next Lease renewal comes within this time. Between two renewals a TCP
/// keepalive is sent instead, which costs less than half as much.
const NEXT_RENEWAL: Duration = Duration::from_secs(12);
/// The others only need to outlast a NAT's memory. This puts one ping between the bookmarks that
/// come each minute, as client-go does.
const OTHER_PING: Duration = Duration::from_millis(31_500);
/// How long a request waits in silence, besides the round trip, before a ping asks whether that
/// is the link's doing or the server's.
const REQUEST_PING: Duration = Duration::from_millis(1500);
/// The time between further pings while the request keeps waiting.
const SLOW_REQUEST_PING: Duration = Duration::from_secs(3);
/// How long a ping or a request may go unanswered while nothing at all arrives from that server.
pub const PONG_TIMEOUT: Duration = Duration::from_millis(7500);
/// How long a connection may be silent while others to that server are not, and may hold it up.
const HEARTBEAT_SILENCE: Duration = Duration::from_millis(29_500);
const OTHER_SILENCE: Duration = Duration::from_secs(44);
const BEAT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// What the watchdog of a server's heartbeat connection knows of the requests to that server.
#[derive(Default)]
pub struct RequestTimes {
    last_heartbeat: Mutex<Option<Instant>>,
    /// Since when a request has waited without any data arriving.
    unanswered: Mutex<Option<Instant>>,
    changed: Notify,
}

impl Server {
    /// To be polled while a request waits for its reply.
    pub async fn watch_request(&self, heartbeat: bool) -> ! {
        let (requests, began) = (&self.requests, Instant::now());
        if heartbeat {
            *requests.last_heartbeat.lock() = Some(began);
        }
        let silent_since = || self.heard.silent_since(began);
        let mut wait = REQUEST_PING + self.flow.round_trip();
        loop {
            let since = silent_since();
            sleep_until(since + wait).await;
            if since == silent_since() {
                // A heartbeat counts as a ping itself, so its timeout runs from when it was sent.
                requests.ping(since, if heartbeat { since } else { Instant::now() });
                sleep(SLOW_REQUEST_PING).await;
                wait = SLOW_REQUEST_PING;
            }
        }
    }
}

/// `requests` is given for the heartbeats' connection.
pub async fn run(connection: Arc<Connection>, requests: Option<Arc<RequestTimes>>) {
    let (started, tcp) = (Instant::now(), &connection.tcp);
    let mut pinged = None;
    loop {
        let now = Instant::now();
        let mut next = next_tick(BEAT);
        if let Some(session) = &connection.session {
            let heard = tcp.heard.last().unwrap_or(started);
            let server_heard = tcp.server_heard.last().unwrap_or(started);
            let (ping_due, longest_silence) = match &requests {
                Some(requests) => (requests.ping_due(heard, server_heard), HEARTBEAT_SILENCE),
                None => (heard + OTHER_PING, OTHER_SILENCE),
            };
            if now < ping_due {
                next = next.min(ping_due);
            } else if pinged.replace(heard) != Some(heard) {
                let session = session.clone();
                tokio::spawn(async move { session.ping().await });
            }
            // The kernel stops counting its unanswered probes when a renewal is sent.
            let probed = requests.as_ref().and_then(|_| tcp.acknowledged());
            let asked = probed.map_or(ping_due, |last| ping_due.min(last + HEARTBEAT_PING));
            let server_silent = asked.max(server_heard) + PONG_TIMEOUT;
            let deadline = server_silent.min(heard + longest_silence);
            if deadline <= now {
                connection.cut_for_silence(server_silent <= now);
            }
            // The answer to a ping moves the next one, and wakes nobody.
            next = next.min(deadline).min(now.max(ping_due) + HEARTBEAT_PING);
        }
        let keep_idle = requests.is_some() && connection.session.is_some();
        if !keep_idle && connection.idle_for() >= IDLE_TIMEOUT {
            connection.retire();
        }
        let asked = async {
            match &requests {
                Some(requests) => requests.changed.notified().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = connection.closed() => return connection.retire(),
            () = asked => {}
            () = sleep_until(next) => {}
        }
    }
}

impl RequestTimes {
    /// Records a ping as sent at `at`, unless an earlier one is still unanswered.
    fn ping(&self, silent_since: Instant, at: Instant) {
        let mut unanswered = self.unanswered.lock();
        *unanswered = unanswered
            .filter(|&earlier| silent_since <= earlier)
            .or(Some(at));
        self.changed.notify_waiters();
    }

    fn ping_due(&self, heard: Instant, server_heard: Instant) -> Instant {
        let renewal = self.last_heartbeat.lock().map(|last| last + NEXT_RENEWAL);
        let idle = (heard + HEARTBEAT_PING).max(renewal.unwrap_or(heard));
        let unanswered = self
            .unanswered
            .lock()
            .filter(|&since| server_heard <= since);
        unanswered.map_or(idle, |since| since.min(idle))
    }
}
