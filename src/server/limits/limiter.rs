//! Tracks how much of the pods' memory each flow holds, and picks the connection to close when it runs out.
//!
//! The totals hold however many pods there are. When one is used up, a flow that holds little still gets its
//! share: a connection of a flow that holds much is closed to make room.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::host::{self, priority::Queues};

/// Whom usage is counted against, like a flow distinguisher in API Priority and Fairness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FlowKey {
    /// Used until a connection has shown a token. Pods with hostNetwork share an address.
    Address(IpAddr),
    /// The hash of an identity.
    Identity(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// Bytes that connections and open requests take.
    Open,
    /// Bytes of replies that wait to be read.
    Unread,
    /// How many refusals wait to be read.
    Refusals,
}

pub struct Limit {
    pub each: usize,
    pub all: usize,
    /// A flow that holds this little is never evicted. Amounts up to this size may also use the reserve.
    modest: usize,
    reserve: usize,
}

impl Quota {
    pub const fn limit(self) -> Limit {
        let (each, all, modest, reserve) = match self {
            Self::Open => (3 << 20, 27 << 18, 96 << 10, 0),
            Self::Unread => (2 << 20, 3 << 19, 192 << 10, 1 << 20),
            Self::Refusals => (256, 512, 8, 0),
        };
        Limit {
            each,
            all,
            modest,
            reserve,
        }
    }
}

/// A reply that has waited for so long is not being read.
const STALLED: Duration = Duration::from_secs(1);
/// A flow counts as greedy after this many refusals or one eviction, until it has had none for a while.
const GREEDY_REFUSALS: u32 = 32;
const PENALTY_TIME: Duration = Duration::from_secs(30);
const REMEMBERED_FLOWS: usize = 1024;
/// How often free memory goes back to the kernel while pods are being refused.
const TRIM_INTERVAL: Duration = Duration::from_millis(200);

type Amounts = [usize; 3];

struct Connection {
    address: IpAddr,
    flow: FlowKey,
    held: Amounts,
    /// When each piece that waits to be read was made.
    pieces: Vec<Instant>,
    closed: watch::Sender<bool>,
}

#[derive(Default)]
pub struct Limiter {
    opened: u64,
    connections: HashMap<u64, Connection>,
    flows: HashMap<FlowKey, (Amounts, Arc<Queues>)>,
    /// All greedy flows share these queues.
    greedy_queues: Arc<Queues>,
    total: Amounts,
    refusals: HashMap<FlowKey, (u32, Instant)>,
    trimmed: Option<Instant>,
}

impl Limiter {
    /// Returns the connection's ID, and a flag that is set when it must close.
    pub fn open(&mut self, address: IpAddr) -> (u64, watch::Receiver<bool>) {
        let (closed, receiver) = watch::channel(false);
        self.opened += 1;
        let connection = Connection {
            address,
            flow: FlowKey::Address(address),
            held: Amounts::default(),
            pieces: Vec::new(),
            closed,
        };
        self.connections.insert(self.opened, connection);
        (self.opened, receiver)
    }

    /// Frees all that the connection holds.
    pub fn close(&mut self, id: u64) {
        if let Some(connection) = self.connections.remove(&id) {
            self.subtract(connection.flow, connection.held);
            connection.closed.send_replace(true);
        }
    }

    pub fn flow(&self, id: u64) -> Option<FlowKey> {
        Some(self.connections.get(&id)?.flow)
    }

    /// Moves the connection, with all that it holds, to `flow`.
    pub fn assign(&mut self, id: u64, flow: FlowKey) {
        if let Some(connection) = self.connections.get_mut(&id) {
            let earlier = std::mem::replace(&mut connection.flow, flow);
            let held = connection.held;
            self.subtract(earlier, held);
            self.add(flow, held);
        }
    }

    pub fn held(&self, flow: FlowKey, quota: Quota) -> usize {
        (self.flows.get(&flow)).map_or(0, |(held, _)| held[quota as usize])
    }

    pub fn queues(&self, id: u64, now: Instant) -> Arc<Queues> {
        let flow = self.flow(id).filter(|&flow| !self.is_greedy(flow, now));
        let own = flow.and_then(|flow| self.flows.get(&flow));
        own.map_or(&self.greedy_queues, |(_, queues)| queues)
            .clone()
    }

    fn is_greedy(&self, flow: FlowKey, now: Instant) -> bool {
        let refusals = self.refusals.get(&flow);
        refusals.is_some_and(|&(count, last)| count >= GREEDY_REFUSALS && now < last + PENALTY_TIME)
    }

    /// Whether the connection's flow holds less than its own limit, not counting `taken`.
    pub fn is_within_share(&mut self, id: u64, quota: Quota, taken: usize, now: Instant) -> bool {
        let held = self.flow(id).map(|flow| self.held(flow, quota));
        let within = held.is_some_and(|held| held < quota.limit().each + taken);
        if !within {
            self.penalize(id, 1, now);
        }
        within
    }

    /// Returns whether there was room, or could be made. The last amount may overstep the limit, so
    /// that no single thing is too large.
    pub fn take(&mut self, id: u64, quota: Quota, amount: usize, now: Instant) -> bool {
        let Some(flow) = self.flow(id) else {
            return false;
        };
        let (limit, own) = (quota.limit(), self.held(flow, quota));
        let all = limit.all + usize::from(amount <= limit.modest) * limit.reserve;
        if self.is_greedy(flow, now) {
            // This refusal is not counted, or on a busy node the flow would stay greedy for ever.
            let total = self.total[quota as usize];
            if total >= all || total - own >= limit.all / 2 {
                self.trim(now);
                return false;
            }
        } else {
            while self.total[quota as usize] >= all {
                let Some(victim) = self.victim(flow, quota, now) else {
                    self.penalize(id, 1, now);
                    return false;
                };
                self.evict(victim, now);
            }
        }
        self.add(flow, only(quota, amount));
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.held[quota as usize] += amount;
            (connection.pieces).extend((quota == Quota::Unread).then_some(now));
        }
        true
    }

    /// `taken` is the time that [`Limiter::take`] was given.
    pub fn give_back(&mut self, id: u64, quota: Quota, amount: usize, taken: Instant) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.held[quota as usize] -= amount;
        let piece = connection.pieces.iter().position(|&made| made == taken);
        if let Some(piece) = piece.filter(|_| quota == Quota::Unread) {
            connection.pieces.remove(piece);
        }
        let flow = connection.flow;
        self.subtract(flow, only(quota, amount));
    }

    /// Closes a connection that holds too much.
    pub fn evict(&mut self, id: u64, now: Instant) {
        if let Some(Connection { address, .. }) = self.connections.get(&id) {
            tracing::warn!("closing a connection from {address}, which takes too much memory");
        }
        self.penalize(id, GREEDY_REFUSALS, now);
        self.close(id);
    }

    /// The connection that must give way to `asking`, if any.
    fn victim(&self, asking: FlowKey, quota: Quota, now: Instant) -> Option<u64> {
        let much = 2 * self.held(asking, quota) + quota.limit().modest;
        let rank = |connection: &Connection| {
            let (flow, held) = (connection.flow, connection.held[quota as usize]);
            let is_excessive = match quota {
                Quota::Unread => (connection.pieces.first()).is_some_and(|&at| at + STALLED <= now),
                Quota::Open | Quota::Refusals => self.held(flow, quota) > much,
            };
            let is_greedy = self.is_greedy(flow, now);
            let is_unknown = matches!(flow, FlowKey::Address(_));
            (flow != asking && held > 0 && (is_greedy || is_excessive))
                .then(|| (is_greedy, is_unknown, self.held(flow, quota), held))
        };
        let connections = self.connections.iter();
        let ranked = connections.filter_map(|(&id, connection)| Some((rank(connection)?, id)));
        Some(ranked.max()?.1)
    }

    /// Counts refusals against the flow and its address, since its next connection starts under the address.
    fn penalize(&mut self, id: u64, refusals: u32, now: Instant) {
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        let flows = [connection.flow, FlowKey::Address(connection.address)];
        self.trim(now);
        if self.refusals.len() >= REMEMBERED_FLOWS {
            self.refusals.clear();
        }
        for &flow in &flows[usize::from(flows[0] == flows[1])..] {
            let (count, last) = self.refusals.entry(flow).or_insert((0, now));
            if now >= *last + PENALTY_TIME {
                *count = 0;
            }
            (*count, *last) = (count.saturating_add(refusals), now);
        }
    }

    /// Returns free memory to the kernel, so that the peaks of different kinds of flood do not add up.
    fn trim(&mut self, now: Instant) {
        if self.trimmed.is_none_or(|at| at + TRIM_INTERVAL <= now) {
            self.trimmed = Some(now);
            host::trim_memory();
        }
    }

    fn add(&mut self, flow: FlowKey, amounts: Amounts) {
        let (held, _) = self.flows.entry(flow).or_default();
        for (quota, amount) in amounts.into_iter().enumerate() {
            held[quota] += amount;
            self.total[quota] += amount;
        }
    }

    fn subtract(&mut self, flow: FlowKey, amounts: Amounts) {
        let (held, _) = self.flows.entry(flow).or_default();
        for (quota, amount) in amounts.into_iter().enumerate() {
            held[quota] -= amount;
            self.total[quota] -= amount;
        }
        if *held == Amounts::default() {
            self.flows.remove(&flow);
        }
    }
}

fn only(quota: Quota, amount: usize) -> Amounts {
    let mut amounts = Amounts::default();
    amounts[quota as usize] = amount;
    amounts
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: usize = 16 << 10;

    fn connect(limiter: &mut Limiter, pod: u8) -> u64 {
        let (id, _) = limiter.open([10, 0, 0, pod].into());
        limiter.assign(id, FlowKey::Identity(pod.into()));
        id
    }

    #[test]
    fn the_total_holds_and_a_modest_pod_is_served_however_many_are_greedy() {
        let (mut random, now) = (fastrand::Rng::with_seed(1), Instant::now());
        for pods in [1, 4, 250] {
            let mut limiter = Limiter::default();
            let modest = connect(&mut limiter, 0);
            for _ in 0..2000 {
                let greedy = connect(&mut limiter, random.u8(1..=pods));
                for _ in 0..50 {
                    if limiter.is_within_share(greedy, Quota::Open, 0, now) {
                        limiter.take(greedy, Quota::Open, REQUEST, now);
                    }
                }
                assert!(limiter.take(modest, Quota::Open, REQUEST, now), "{pods}");
                assert!(limiter.total[0] < Quota::Open.limit().all + REQUEST);
                limiter.give_back(modest, Quota::Open, REQUEST, now);
                if (limiter.connections.get(&greedy)).is_some_and(|it| it.held[0] == 0) {
                    limiter.close(greedy);
                }
            }
            (1..=limiter.opened).for_each(|id| limiter.close(id));
            assert_eq!((limiter.total, limiter.flows.len()), ([0; 3], 0));
        }
    }

    #[test]
    fn a_pod_can_read_two_large_objects_and_a_list_at_once_even_if_it_has_been_greedy() {
        let (mut limiter, now) = (Limiter::default(), Instant::now());
        let earlier = connect(&mut limiter, 1);
        limiter.evict(earlier, now);
        let pod = connect(&mut limiter, 1);
        for piece in [1_000_000, 1_000_000, 64_000] {
            assert!(limiter.is_within_share(pod, Quota::Unread, 0, now));
            assert!(limiter.take(pod, Quota::Unread, piece, now));
        }
    }

    #[test]
    fn a_reply_gives_way_only_once_it_has_stalled_and_its_reader_is_forgiven_in_time() {
        let (mut limiter, now) = (Limiter::default(), Instant::now());
        let all = Quota::Unread.limit().all;
        let [slow, other] = [1, 2].map(|pod| connect(&mut limiter, pod));
        assert!(limiter.take(slow, Quota::Unread, all, now));
        assert!(!limiter.take(other, Quota::Unread, all, now));
        assert!(limiter.flow(slow).is_some());

        assert!(limiter.take(other, Quota::Unread, all, now + STALLED));
        assert!(limiter.flow(slow).is_none());
        let again = connect(&mut limiter, 1);
        assert!(!limiter.take(again, Quota::Unread, all, now + PENALTY_TIME));
        assert!(limiter.take(again, Quota::Unread, all, now + STALLED + PENALTY_TIME));
    }
}
