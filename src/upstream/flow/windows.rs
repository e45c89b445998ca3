//! Divides flow-control credit. Stream windows bound memory, and connection windows bound the link's queue.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::congestion::{Congestion, Meter};
use crate::upstream::server::Pool;

/// What a stream that nobody reads holds, unless it has been granted more.
pub const INITIAL_STREAM_WINDOW: usize = 16 << 10;
/// A few gets and lists at a time begin with this, which holds any reply that is not gzipped.
const OPENING_WINDOW: usize = 128 << 10;
const OPENINGS: usize = 4;
/// A wide window is what this many bytes a second need, within these bounds.
const FAST_LINK: f64 = 12.5e6;
const NARROWEST_WIDE: usize = 64 << 10;
const WIDEST: usize = 1 << 20;
/// The pods' wide windows share this.
const PODS_WIDE: usize = 3 << 19;
/// A reader that keeps up gets this many times what it has read in a round trip.
const STREAM_GAIN: usize = 4;
/// Credit cannot be taken back. So if readers stop, and the node's or the pods' streams then hold
/// this much beyond their initial windows, the one that holds most is reset. Widened streams are
/// spared, and count only against watches, which can be resumed.
const MAX_UNREAD: usize = 5 << 19;

/// This is HTTP/2's default, and is all that heartbeats need.
const INITIAL_CONNECTION_WINDOW: usize = 65_535;
const MIN_CONNECTION_WINDOW: usize = 4 << 10;
/// While the node waits for a reply, it has this many shares of the link to the pods' one.
const NODE_SHARES: usize = 7;

pub type ConnectionId = u64;

/// A stream's ID, or 0 for its connection, and how much more it may send.
pub type Grant = (u32, usize);

/// What is known of a reply when its request is sent.
#[derive(Clone, Copy, Default)]
pub struct ReplyHint {
    /// It is a get or a list.
    pub awaited: bool,
    pub wide: bool,
}

#[derive(Default)]
struct Stream {
    /// The aim for `credit` and `unread` together.
    window: usize,
    /// What the server may still send.
    credit: usize,
    unread: usize,
    read: Meter,
    /// It is a get or a list.
    awaited: bool,
    has_opening: bool,
    /// Its reader has widened it, and accounts for the memory itself.
    widened: bool,
    ended: bool,
}

impl Stream {
    /// Small grants are put off, since each costs a packet.
    fn due(&mut self, most: usize) -> Option<usize> {
        let window = self.window.min(most).max(INITIAL_STREAM_WINDOW);
        let due = window.saturating_sub(self.credit + self.unread);
        let least = (window / 8).max(INITIAL_STREAM_WINDOW / 2);
        (!self.ended && due >= least).then(|| {
            self.credit += due;
            due
        })
    }

    fn excess(&self) -> usize {
        match self.widened {
            true => 0,
            false => self.unread.saturating_sub(INITIAL_STREAM_WINDOW),
        }
    }
}

struct Connection {
    pool: Pool,
    credit: usize,
    streams: HashMap<u32, Stream>,
    arrivals: Meter,
    /// Until when it counts as using its share of the link.
    busy_until: Instant,
    /// How many gets and lists are under way, and until when they count as making progress.
    awaited: usize,
    moving_until: Instant,
    unsent: Vec<Grant>,
}

impl Connection {
    fn shares(&self, now: Instant) -> usize {
        match self.pool == Pool::Node && self.awaited > 0 && now < self.moving_until {
            true => NODE_SHARES,
            false => usize::from(now < self.busy_until),
        }
    }
}

/// The windows of all connections to one server.
pub struct Windows {
    pub congestion: Congestion,
    connections: HashMap<ConnectionId, Connection>,
    next_id: ConnectionId,
    /// The node waits for a reply.
    pods_yield: bool,
}

impl Windows {
    pub fn new() -> Self {
        Self {
            congestion: Congestion::new(Duration::ZERO),
            connections: HashMap::new(),
            next_id: 0,
            pods_yield: false,
        }
    }

    pub fn connect(&mut self, pool: Pool, now: Instant) -> ConnectionId {
        let connection = Connection {
            pool,
            credit: INITIAL_CONNECTION_WINDOW,
            streams: HashMap::new(),
            arrivals: Meter::default(),
            busy_until: now,
            awaited: 0,
            moving_until: now,
            unsent: Vec::new(),
        };
        self.next_id += 1;
        self.connections.insert(self.next_id, connection);
        self.next_id
    }

    pub fn disconnect(&mut self, id: ConnectionId) {
        self.connections.remove(&id);
    }

    pub fn credit(&self, id: ConnectionId) -> usize {
        self.connections.get(&id).map_or(0, |it| it.credit)
    }

    pub fn open(&mut self, id: ConnectionId, stream: u32, hint: ReplyHint, now: Instant) {
        let ReplyHint { awaited, wide } = hint;
        let has_opening = awaited
            && !wide
            // On a slow link it would only lengthen the queue.
            && self.congestion.window >= OPENING_WINDOW / 2
            && self.peers(id).filter(|(.., it)| it.has_opening).count() < OPENINGS;
        let opening = OPENING_WINDOW.min(self.wide());
        let moving_until = self.moving_until(now);
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if awaited {
            connection.awaited += 1;
            connection.moving_until = moving_until;
        }
        let new = Stream {
            window: INITIAL_STREAM_WINDOW,
            credit: INITIAL_STREAM_WINDOW,
            awaited,
            has_opening,
            ..Stream::default()
        };
        connection.streams.insert(stream, new);
        if wide {
            self.set_widened(id, stream, true);
        } else if has_opening {
            self.change(id, stream, |stream| stream.window = opening);
        }
        self.grant(id, now);
    }

    pub fn close(&mut self, id: ConnectionId, stream: u32, now: Instant) {
        if let Some(connection) = self.connections.get_mut(&id)
            && connection
                .streams
                .remove(&stream)
                .is_some_and(|it| it.awaited)
        {
            connection.awaited -= 1;
            self.grant_all(now);
        }
    }

    /// Returns a stream that must be reset, if too much is unread now.
    pub fn arrived(
        &mut self,
        (id, stream): (ConnectionId, u32),
        bytes: usize,
        is_last: bool,
        now: Instant,
    ) -> Option<(ConnectionId, u32)> {
        self.congestion.arrived(bytes, now);
        let (delay, moving_until) = (self.congestion.target_delay(), self.moving_until(now));
        let connection = self.connections.get_mut(&id)?;
        connection.credit = connection.credit.saturating_sub(bytes);
        connection.arrivals.add(bytes, delay, now);
        if connection.arrivals.bytes >= self.congestion.window / 8 {
            connection.busy_until = now + delay;
        }
        let (mut excess, mut is_watch) = (0, false);
        if let Some(stream) = connection.streams.get_mut(&stream) {
            stream.credit = stream.credit.saturating_sub(bytes);
            stream.unread += bytes;
            stream.ended = is_last;
            (excess, is_watch) = (stream.excess(), !stream.awaited);
            if stream.awaited {
                connection.moving_until = moving_until;
            }
        }
        self.grant(id, now);
        let too_much = |held: fn(&Stream) -> usize| {
            excess > 0 && self.peers(id).map(|(.., it)| held(it)).sum::<usize>() > MAX_UNREAD
        };
        let (id, stream) = if is_watch && excess > OPENING_WINDOW && too_much(|it| it.unread) {
            (id, stream)
        } else if too_much(Stream::excess) {
            let (id, stream, _) = self.peers(id).max_by_key(|(.., it)| it.excess())?;
            (id, stream)
        } else {
            return None;
        };
        self.close(id, stream, now);
        Some((id, stream))
    }

    pub fn read(&mut self, id: ConnectionId, stream: u32, bytes: usize, now: Instant) {
        let span = self.congestion.span();
        self.change(id, stream, |stream| {
            stream.unread = stream.unread.saturating_sub(bytes);
            stream.read.add(bytes, span, now);
        });
    }

    /// Records that the reader has consumed everything, and waits for more.
    pub fn drained(&mut self, id: ConnectionId, stream: u32) {
        let wide = self.wide();
        self.change(id, stream, |stream| {
            // Padding arrives and is never read.
            stream.unread = 0;
            stream.window = (STREAM_GAIN * stream.read.bytes)
                .min(wide)
                .max(stream.window);
        });
    }

    pub fn set_widened(&mut self, id: ConnectionId, stream: u32, widened: bool) {
        let window = match widened {
            true => self.wide(),
            false => INITIAL_STREAM_WINDOW,
        };
        self.change(id, stream, |stream| {
            (stream.window, stream.widened) = (window, widened);
        });
    }

    pub fn grant_all(&mut self, now: Instant) {
        for id in Vec::from_iter(self.connections.keys().copied()) {
            self.grant(id, now);
        }
    }

    /// Pods also yield to the node when uploading, since the node's acknowledgements travel that way.
    pub fn upload_weight(&self, pool: Pool) -> usize {
        match self.pods_yield && !pool.is_nodes() {
            true => NODE_SHARES,
            false => 1,
        }
    }

    pub fn has_grants(&self, id: ConnectionId) -> bool {
        (self.connections.get(&id)).is_some_and(|connection| !connection.unsent.is_empty())
    }

    /// Takes the grants for the connection, and for its streams up to `last_stream`.
    pub fn take_grants(&mut self, id: ConnectionId, last_stream: u32) -> Vec<Grant> {
        let unsent = self.connections.get_mut(&id).map(|it| &mut it.unsent);
        let is_open = |(stream, _): &mut Grant| *stream <= last_stream;
        unsent.map_or_else(Vec::new, |unsent| unsent.extract_if(.., is_open).collect())
    }

    fn wide(&self) -> usize {
        let needed = self.congestion.round_trip.as_secs_f64() * FAST_LINK;
        (needed as usize).clamp(NARROWEST_WIDE, WIDEST)
    }

    /// A reply that the server is slow to make does not keep the link from others for longer.
    fn moving_until(&self, now: Instant) -> Instant {
        now + 2 * self.congestion.target_delay()
    }

    /// The node's streams if the connection is the node's, and else the pods'.
    fn peers(&self, id: ConnectionId) -> impl Iterator<Item = (ConnectionId, u32, &Stream)> {
        let of_node = self.connections.get(&id).map(|it| it.pool.is_nodes());
        let connections = self.connections.iter();
        connections
            .filter(move |(_, connection)| Some(connection.pool.is_nodes()) == of_node)
            .flat_map(|(&id, it)| it.streams.iter().map(move |(&at, stream)| (id, at, stream)))
    }

    fn change(
        &mut self,
        id: ConnectionId,
        stream: u32,
        change: impl FnOnce(&mut Stream),
    ) -> Option<()> {
        let connection = self.connections.get_mut(&id)?;
        let state = connection.streams.get_mut(&stream)?;
        change(state);
        let most = match (connection.pool.is_nodes(), state.widened) {
            (true, _) => usize::MAX,
            // The pods' connection may have spare credit, which a large stream window would release at once.
            _ if self.pods_yield => self.congestion.window / (2 * NODE_SHARES),
            (false, true) => PODS_WIDE / self.peers(id).filter(|(.., it)| it.widened).count(),
            (false, false) => usize::MAX,
        };
        let connection = self.connections.get_mut(&id)?;
        let due = connection.streams.get_mut(&stream)?.due(most)?;
        connection.unsent.push((stream, due));
        Some(())
    }

    /// Tops a connection up to its share of the link. What has arrived has left the link, read or
    /// not, so no reader holds up another.
    fn grant(&mut self, id: ConnectionId, now: Instant) {
        self.pods_yield = (self.connections.values()).any(|it| it.shares(now) == NODE_SHARES);
        let others = self.connections.iter().filter(|(other, _)| **other != id);
        let others: usize = others.map(|(_, other)| other.shares(now)).sum();
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let own = connection.shares(now).max(1);
        let window = match connection.pool {
            Pool::Heartbeat => INITIAL_CONNECTION_WINDOW,
            _ => (self.congestion.window * own / (own + others)).max(MIN_CONNECTION_WINDOW),
        };
        let due = window.saturating_sub(connection.credit);
        if due >= window / 4 {
            connection.credit += due;
            connection.unsent.push((0, due));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WATCH: ReplyHint = ReplyHint {
        awaited: false,
        wide: false,
    };
    const GET: ReplyHint = ReplyHint {
        awaited: true,
        wide: false,
    };

    fn fast_link() -> (Windows, [ConnectionId; 2], Instant) {
        let (mut windows, now) = (Windows::new(), Instant::now());
        windows.congestion = Congestion::new(Duration::from_millis(600));
        windows.congestion.arrived(1 << 20, now);
        let ids = [Pool::Node, Pool::Callers].map(|pool| windows.connect(pool, now));
        (windows, ids, now)
    }

    /// Lets all come that the stream has credit for.
    fn flood(windows: &mut Windows, id: ConnectionId, stream: u32) -> (usize, Option<u32>) {
        let credit = windows.connections[&id].streams[&stream].credit;
        let reset = windows.arrived((id, stream), credit, false, Instant::now());
        (credit, reset.map(|(_, stream)| stream))
    }

    #[test]
    fn only_a_stream_that_is_read_or_widened_gets_more() {
        let (mut windows, [_, pods], now) = fast_link();
        for stream in [1, 3, 5] {
            windows.open(pods, stream, WATCH, now);
            assert_eq!(flood(&mut windows, pods, stream).0, INITIAL_STREAM_WINDOW);
        }
        windows.read(pods, 3, INITIAL_STREAM_WINDOW, now);
        windows.drained(pods, 3);
        windows.set_widened(pods, 5, true);
        let next = [1, 3, 5].map(|stream| flood(&mut windows, pods, stream).0);
        assert_eq!(next, [0, 64 << 10, WIDEST - INITIAL_STREAM_WINDOW]);
        assert!(windows.credit(pods) > WIDEST);
    }

    #[test]
    fn readers_that_stop_lose_their_streams_before_memory_runs_out() {
        let (mut windows, [node, pods], now) = fast_link();
        windows.open(node, 1, WATCH, now);
        windows.set_widened(node, 1, true);
        windows.set_widened(node, 1, false);
        flood(&mut windows, node, 1);
        let mut resets = 0;
        for stream in (1..100).step_by(2) {
            windows.open(pods, stream, WATCH, now);
            windows.read(pods, stream, WIDEST, now);
            windows.drained(pods, stream);
            resets += flood(&mut windows, pods, stream).1.iter().count();
        }
        assert_eq!((resets, windows.peers(node).count()), (48, 1));
    }

    #[test]
    fn beside_full_wide_windows_a_watch_is_reset_and_a_get_is_not() {
        let (mut windows, [_, pods], now) = fast_link();
        for stream in [1, 3, 9] {
            windows.open(pods, stream, GET, now);
            windows.set_widened(pods, stream, true);
            assert_eq!(flood(&mut windows, pods, stream).1, None);
        }
        for (stream, hint, reset) in [(5, WATCH, Some(5)), (7, GET, None)] {
            windows.open(pods, stream, hint, now);
            windows.read(pods, stream, WIDEST, now);
            windows.drained(pods, stream);
            assert_eq!(flood(&mut windows, pods, stream).1, reset);
        }
    }

    #[test]
    fn pods_yield_only_while_the_node_waits() {
        let (mut windows, [node, pods], now) = fast_link();
        let whole = windows.congestion.window;
        let next_flight = |windows: &mut Windows, now| {
            windows.arrived((pods, 1), windows.credit(pods), false, now);
            windows.credit(pods)
        };
        windows.open(node, 1, WATCH, now);
        assert_eq!(next_flight(&mut windows, now), whole);
        windows.open(node, 3, GET, now);
        assert_eq!(next_flight(&mut windows, now), whole / 8);
        let weights = [Pool::Node, Pool::Callers].map(|pool| windows.upload_weight(pool));
        assert_eq!(weights, [1, NODE_SHARES]);
        windows.close(node, 3, now);
        assert_eq!(windows.credit(pods), whole);
        windows.open(node, 5, GET, now);
        assert_eq!(
            next_flight(&mut windows, now + Duration::from_secs(5)),
            whole
        );
    }

    #[test]
    fn pods_share_their_wide_windows_and_get_little_while_the_node_waits() {
        let (mut windows, [node, pods], now) = fast_link();
        let widen = |windows: &mut Windows, stream| {
            windows.open(pods, stream, WATCH, now);
            windows.set_widened(pods, stream, true);
            windows.connections[&pods].streams[&stream].credit >> 10
        };
        assert_eq!(
            [1, 3, 5].map(|it| widen(&mut windows, it)),
            [1024, 768, 512]
        );
        windows.open(node, 1, GET, now);
        assert_eq!(widen(&mut windows, 7), 109);
    }

    #[test]
    fn a_stream_is_granted_nothing_before_its_request_is_sent() {
        let (mut windows, [node, _], now) = fast_link();
        windows.open(node, 3, GET, now);
        let streams = |grants: Vec<Grant>| Vec::from_iter(grants.iter().map(|grant| grant.0));
        assert_eq!(streams(windows.take_grants(node, 1)), [0]);
        assert_eq!(streams(windows.take_grants(node, 3)), [3]);
    }
}
