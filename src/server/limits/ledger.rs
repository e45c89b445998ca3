//! Who holds how much of the memory that is set aside for pods, and who must give way.
//!
//! The totals hold however many pods there are. When one is used up, a client that holds little
//! still gets its share: the connection of one that holds much is closed for it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::host::{self, priority::Queues};

/// Whose share something comes out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// Until a connection has shown a token. Pods with hostNetwork share an address.
    Address(IpAddr),
    /// The hash of an identity.
    Identity(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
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
    /// So much is no reason to close a connection, and may be taken from the reserve at a time.
    modest: usize,
    reserve: usize,
}

impl Pool {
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
/// A party is greedy once it has been refused so often, or has lost a connection, and until it has
/// been left in peace for a while.
const GREEDY_REFUSALS: u32 = 32;
const FORGIVEN: Duration = Duration::from_secs(30);
const REMEMBERED_PARTIES: usize = 1024;
/// How often free memory goes back to the kernel while pods are being refused.
const TRIM_INTERVAL: Duration = Duration::from_millis(200);

type Amounts = [usize; 3];

struct Connection {
    address: IpAddr,
    party: Party,
    held: Amounts,
    /// When each piece that waits to be read was made.
    pieces: Vec<Instant>,
    closed: watch::Sender<bool>,
}

#[derive(Default)]
pub struct Ledger {
    opened: u64,
    connections: BTreeMap<u64, Connection>,
    parties: BTreeMap<Party, (Amounts, Arc<Queues>)>,
    /// The greedy share one.
    greedy_queues: Arc<Queues>,
    total: Amounts,
    refusals: BTreeMap<Party, (u32, Instant)>,
    trimmed: Option<Instant>,
}

impl Ledger {
    /// Returns the connection's number, and what is set when it must close.
    pub fn open(&mut self, address: IpAddr) -> (u64, watch::Receiver<bool>) {
        let (closed, receiver) = watch::channel(false);
        self.opened += 1;
        let connection = Connection {
            address,
            party: Party::Address(address),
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
            self.subtract(connection.party, connection.held);
            connection.closed.send_replace(true);
        }
    }

    pub fn party(&self, id: u64) -> Option<Party> {
        Some(self.connections.get(&id)?.party)
    }

    /// Counts the connection, with all that it holds, against `party`.
    pub fn assign(&mut self, id: u64, party: Party) {
        if let Some(connection) = self.connections.get_mut(&id) {
            let earlier = std::mem::replace(&mut connection.party, party);
            let held = connection.held;
            self.subtract(earlier, held);
            self.add(party, held);
        }
    }

    pub fn held(&self, party: Party, pool: Pool) -> usize {
        (self.parties.get(&party)).map_or(0, |(held, _)| held[pool as usize])
    }

    pub fn queues(&self, id: u64, now: Instant) -> Arc<Queues> {
        let party = self.party(id).filter(|&party| !self.is_greedy(party, now));
        let own = party.and_then(|party| self.parties.get(&party));
        own.map_or(&self.greedy_queues, |(_, queues)| queues)
            .clone()
    }

    fn is_greedy(&self, party: Party, now: Instant) -> bool {
        let refusals = self.refusals.get(&party);
        refusals.is_some_and(|&(count, last)| count >= GREEDY_REFUSALS && now < last + FORGIVEN)
    }

    /// Whether the connection's party holds less than its own limit, not counting `taken`.
    pub fn is_within_share(&mut self, id: u64, pool: Pool, taken: usize, now: Instant) -> bool {
        let held = self.party(id).map(|party| self.held(party, pool));
        let within = held.is_some_and(|held| held < pool.limit().each + taken);
        if !within {
            self.blame(id, 1, now);
        }
        within
    }

    /// Returns whether there was room, or could be made. The last amount may overstep the limit, so
    /// that no single thing is too large.
    pub fn take(&mut self, id: u64, pool: Pool, amount: usize, now: Instant) -> bool {
        let Some(party) = self.party(id) else {
            return false;
        };
        let (limit, own) = (pool.limit(), self.held(party, pool));
        let all = limit.all + usize::from(amount <= limit.modest) * limit.reserve;
        if self.is_greedy(party, now) {
            // It is not blamed for this, or on a busy node it would never be forgiven.
            let total = self.total[pool as usize];
            if total >= all || total - own >= limit.all / 2 {
                self.trim(now);
                return false;
            }
        } else {
            while self.total[pool as usize] >= all {
                let Some(victim) = self.victim(party, pool, now) else {
                    self.blame(id, 1, now);
                    return false;
                };
                self.evict(victim, now);
            }
        }
        self.add(party, only(pool, amount));
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.held[pool as usize] += amount;
            (connection.pieces).extend((pool == Pool::Unread).then_some(now));
        }
        true
    }

    /// `taken` is the time that [`Ledger::take`] was given.
    pub fn give_back(&mut self, id: u64, pool: Pool, amount: usize, taken: Instant) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.held[pool as usize] -= amount;
        let piece = connection.pieces.iter().position(|&made| made == taken);
        if let Some(piece) = piece.filter(|_| pool == Pool::Unread) {
            connection.pieces.remove(piece);
        }
        let party = connection.party;
        self.subtract(party, only(pool, amount));
    }

    /// Closes a connection for what it holds.
    pub fn evict(&mut self, id: u64, now: Instant) {
        if let Some(Connection { address, .. }) = self.connections.get(&id) {
            tracing::warn!("closing a connection from {address}, which takes too much memory");
        }
        self.blame(id, GREEDY_REFUSALS, now);
        self.close(id);
    }

    /// The connection that must give way to `asking`, if any.
    fn victim(&self, asking: Party, pool: Pool, now: Instant) -> Option<u64> {
        let much = 2 * self.held(asking, pool) + pool.limit().modest;
        let rank = |connection: &Connection| {
            let (party, held) = (connection.party, connection.held[pool as usize]);
            let is_excessive = match pool {
                Pool::Unread => (connection.pieces.first()).is_some_and(|&at| at + STALLED <= now),
                Pool::Open | Pool::Refusals => self.held(party, pool) > much,
            };
            let is_greedy = self.is_greedy(party, now);
            let is_unknown = matches!(party, Party::Address(_));
            (party != asking && held > 0 && (is_greedy || is_excessive))
                .then(|| (is_greedy, is_unknown, self.held(party, pool), held))
        };
        let connections = self.connections.iter();
        let ranked = connections.filter_map(|(&id, connection)| Some((rank(connection)?, id)));
        Some(ranked.max()?.1)
    }

    /// Its address too, by which its next connection is first counted.
    fn blame(&mut self, id: u64, refusals: u32, now: Instant) {
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        let parties = [connection.party, Party::Address(connection.address)];
        self.trim(now);
        if self.refusals.len() >= REMEMBERED_PARTIES {
            self.refusals.clear();
        }
        for &party in &parties[usize::from(parties[0] == parties[1])..] {
            let (count, last) = self.refusals.entry(party).or_insert((0, now));
            let earlier = if now < *last + FORGIVEN { *count } else { 0 };
            (*count, *last) = (earlier.saturating_add(refusals), now);
        }
    }

    /// Or each kind of flood would add its peak to what the one before has left free.
    fn trim(&mut self, now: Instant) {
        if self.trimmed.is_none_or(|at| at + TRIM_INTERVAL <= now) {
            self.trimmed = Some(now);
            host::trim_memory();
        }
    }

    fn add(&mut self, party: Party, amounts: Amounts) {
        let (held, _) = self.parties.entry(party).or_default();
        for (pool, amount) in amounts.into_iter().enumerate() {
            held[pool] += amount;
            self.total[pool] += amount;
        }
    }

    fn subtract(&mut self, party: Party, amounts: Amounts) {
        let (held, _) = self.parties.entry(party).or_default();
        for (pool, amount) in amounts.into_iter().enumerate() {
            held[pool] -= amount;
            self.total[pool] -= amount;
        }
        if *held == Amounts::default() {
            self.parties.remove(&party);
        }
    }
}

fn only(pool: Pool, amount: usize) -> Amounts {
    let mut amounts = Amounts::default();
    amounts[pool as usize] = amount;
    amounts
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: usize = 16 << 10;

    fn connect(ledger: &mut Ledger, pod: u8) -> u64 {
        let (id, _) = ledger.open([10, 0, 0, pod].into());
        ledger.assign(id, Party::Identity(pod.into()));
        id
    }

    #[test]
    fn the_total_holds_and_a_modest_pod_is_served_however_many_are_greedy() {
        let (mut random, now) = (fastrand::Rng::with_seed(1), Instant::now());
        for pods in [1, 4, 250] {
            let mut ledger = Ledger::default();
            let modest = connect(&mut ledger, 0);
            for _ in 0..2000 {
                let greedy = connect(&mut ledger, random.u8(1..=pods));
                for _ in 0..50 {
                    if ledger.is_within_share(greedy, Pool::Open, 0, now) {
                        ledger.take(greedy, Pool::Open, REQUEST, now);
                    }
                }
                assert!(ledger.take(modest, Pool::Open, REQUEST, now), "{pods}");
                assert!(ledger.total[0] < Pool::Open.limit().all + REQUEST);
                ledger.give_back(modest, Pool::Open, REQUEST, now);
                if (ledger.connections.get(&greedy)).is_some_and(|it| it.held[0] == 0) {
                    ledger.close(greedy);
                }
            }
            (1..=ledger.opened).for_each(|id| ledger.close(id));
            assert_eq!((ledger.total, ledger.parties.len()), ([0; 3], 0));
        }
    }

    #[test]
    fn a_pod_can_read_two_large_objects_and_a_list_at_once_even_if_it_has_been_greedy() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        let earlier = connect(&mut ledger, 1);
        ledger.evict(earlier, now);
        let pod = connect(&mut ledger, 1);
        for piece in [1_000_000, 1_000_000, 64_000] {
            assert!(ledger.is_within_share(pod, Pool::Unread, 0, now));
            assert!(ledger.take(pod, Pool::Unread, piece, now));
        }
    }

    #[test]
    fn a_reply_gives_way_only_once_it_has_stalled_and_its_reader_is_forgiven_in_time() {
        let (mut ledger, now, all) = (Ledger::default(), Instant::now(), Pool::Unread.limit().all);
        let [slow, other] = [1, 2].map(|pod| connect(&mut ledger, pod));
        assert!(ledger.take(slow, Pool::Unread, all, now));
        assert!(!ledger.take(other, Pool::Unread, all, now));
        assert!(ledger.party(slow).is_some());

        assert!(ledger.take(other, Pool::Unread, all, now + STALLED));
        assert!(ledger.party(slow).is_none());
        let again = connect(&mut ledger, 1);
        assert!(!ledger.take(again, Pool::Unread, all, now + FORGIVEN));
        assert!(ledger.take(again, Pool::Unread, all, now + STALLED + FORGIVEN));
    }
}
