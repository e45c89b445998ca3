//! A limited amount of something, shared out so that nobody can take it all.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

/// Whose share something comes out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// Every process that may act as the node.
    Node,
    /// The hash of a token that the API server has vouched for. Pods with hostNetwork share an address.
    Token(u64),
    Address(IpAddr),
}

#[derive(Clone, Copy)]
pub struct Limit {
    pub each: usize,
    pub all: usize,
    /// What a party may have even when the others have taken it all.
    pub fair: usize,
}

pub struct Allowance {
    limit: Limit,
    /// The sum, and its parts.
    held: Mutex<(usize, BTreeMap<Party, usize>)>,
}

/// Given back when it is dropped.
pub struct Share {
    of: Arc<Allowance>,
    party: Party,
    amount: usize,
}

impl Allowance {
    pub fn new(limit: Limit) -> Arc<Self> {
        let held = Mutex::default();
        Arc::new(Self { limit, held })
    }

    pub fn has_room(&self, party: Party) -> bool {
        let (Limit { each, all, fair }, held) = (self.limit, self.held.lock());
        let own = held.1.get(&party).copied().unwrap_or(0);
        own < fair || (own < each && held.0 < all)
    }

    /// The last share may overstep the limit, so that no single thing is too large.
    pub fn take(self: &Arc<Self>, party: Party, amount: usize) -> Option<Share> {
        self.has_room(party).then(|| {
            let mut held = self.held.lock();
            held.0 += amount;
            *held.1.entry(party).or_default() += amount;
            let of = self.clone();
            Share { of, party, amount }
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = self.of.held.lock();
        held.0 -= self.amount;
        if let Some(own) = held.1.remove(&self.party).filter(|&own| own > self.amount) {
            held.1.insert(self.party, own - self.amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greedy_leave_room_for_others_and_nothing_is_remembered_of_them() {
        let (each, all, fair) = (10, 25, 2);
        let allowance = Allowance::new(Limit { each, all, fair });
        let grab = |token| -> Vec<Share> {
            std::iter::from_fn(|| allowance.take(Party::Token(token), 1)).collect()
        };
        let mut held = [1, 2, 3, 4].map(grab);
        assert_eq!(held.each_ref().map(Vec::len), [10, 10, 5, 2]);
        held[0].truncate(4);
        assert_eq!(grab(5).len(), 4);
        drop(held);
        assert_eq!(*allowance.held.lock(), (0, BTreeMap::new()));
    }
}
