//! One owner's share of the write budget.
//!
//! An owner may have spent a third of what the budget has left. So each of many greedy owners gets
//! less, and some is always left for the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::budget::Budget;

const OF_WHAT_IS_LEFT: f64 = 1.0 / 3.0;
/// The least share, as a part of a full budget. It lets an owner write when ownerless buckets take the rest.
const AT_LEAST: f64 = 1.0 / 32.0;
/// An owner that has no buckets is forgotten once it has spent less than this part of a full budget.
/// So about a thousand such owners are remembered at most.
const NEGLIGIBLE: f64 = 1.0 / 1024.0;

pub struct Share {
    budget: Arc<Budget>,
    spent: Mutex<(f64, Instant)>,
}

impl Share {
    /// Adds to what was spent, which fades as the budget refills. Returns the sum.
    pub(super) fn spend(&self, bytes: u64, now: Instant) -> f64 {
        let mut spent = self.spent.lock();
        let elapsed = now.saturating_duration_since(spent.1);
        let faded = spent.0 * (-elapsed.div_duration_f64(self.budget.refill_time())).exp();
        *spent = (faded + bytes as f64, now.max(spent.1));
        spent.0
    }

    /// The used fraction of the share, which is 1 when all of it is spent.
    fn used(&self, now: Instant) -> f64 {
        let allowed = self.budget.spend(0, now) * OF_WHAT_IS_LEFT;
        self.spend(0, now) / allowed.max(self.budget.capacity() * AT_LEAST)
    }

    /// While the share is spent, its owner's changes wait in memory.
    pub fn is_spent(&self) -> bool {
        self.used(Instant::now()) > 1.0
    }

    /// Whether its owner can afford a commit for what could also wait for the next batch.
    pub fn is_ample(&self) -> bool {
        self.used(Instant::now()) < 0.5
    }
}

#[derive(Default)]
pub struct Shares(Mutex<HashMap<Box<str>, Arc<Share>>>);

impl Shares {
    pub fn of(&self, owner: &str, budget: &Arc<Budget>) -> Arc<Share> {
        let (mut shares, now) = (self.0.lock(), Instant::now());
        if let Some(share) = shares.get(owner) {
            return share.clone();
        }
        let negligible = budget.capacity() * NEGLIGIBLE;
        shares.retain(|_, share| Arc::strong_count(share) > 1 || share.spend(0, now) > negligible);
        let share = Arc::new(Share {
            budget: budget.clone(),
            spent: Mutex::new((0.0, now)),
        });
        shares.insert(owner.into(), share.clone());
        share
    }

    /// The owners whose shares are spent.
    pub fn spent(&self) -> Vec<String> {
        let shares = self.0.lock();
        let spent = shares.iter().filter(|(_, share)| share.is_spent());
        let mut owners = Vec::from_iter(spent.map(|(owner, _)| owner.to_string()));
        owners.sort();
        owners
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_owner_that_has_left_is_remembered_only_if_it_spent_much() {
        let (budget, shares) = (Arc::new(Budget::new(1_000_000_000)), Shares::default());
        let spend = |owner: &str, bytes| shares.of(owner, &budget).spend(bytes, Instant::now());
        spend("greedy", 100_000_000);
        for pod in 0..5000 {
            spend(&format!("pod-{pod}"), 50_000);
        }
        assert_eq!(shares.0.lock().len(), 2);
        assert_eq!(shares.spent(), ["greedy"]);
    }

    #[test]
    fn greedy_owners_get_like_parts_and_leave_the_budget_out_of_debt() {
        for (count, least, most) in [(1, 250, 300), (4, 170, 210), (20, 35, 45)] {
            let (budget, shares) = (Arc::new(Budget::new(1_000_000_000)), Shares::default());
            let owners = Vec::from_iter((0..count).map(|n| shares.of(&n.to_string(), &budget)));
            let (start, mut megabytes) = (Instant::now(), vec![0; count]);
            for second in (0..86_400).step_by(5) {
                let now = start + Duration::from_secs(second);
                for (share, written) in owners.iter().zip(&mut megabytes) {
                    if share.used(now) <= 1.0 {
                        share.spend(1_000_000, now);
                        budget.spend(1_000_000, now);
                        *written += 1;
                    }
                }
                assert_eq!(budget.debt(now), None, "{count} owners, at {second} s");
            }
            let is_fair = |written: &u32| (least..=most).contains(written);
            assert!(megabytes.iter().all(is_fair), "{megabytes:?}");
        }
    }
}
