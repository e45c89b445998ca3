//! The daily write budget, as a token bucket that refills by the monotonic clock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const DAY: f64 = 86_400.0;
/// The share that may be spent at once, and the share that trickles in over a day. The rest is for
/// the commit that overdraws, and for what the file system writes beyond its charge.
const BURST: f64 = 0.25;
const TRICKLE: f64 = 0.65;

pub struct Budget {
    capacity: f64,
    per_second: f64,
    level: Mutex<(f64, Instant)>,
    resumed: AtomicU64,
}

impl Budget {
    pub fn new(bytes_per_day: u64) -> Self {
        let daily = bytes_per_day.max(1) as f64;
        Self {
            capacity: daily * BURST,
            per_second: daily * TRICKLE / DAY,
            level: Mutex::new((daily * BURST, Instant::now())),
            resumed: AtomicU64::new(0),
        }
    }

    /// What may be spent at once.
    pub fn capacity(&self) -> f64 {
        self.capacity
    }

    /// How long an empty budget takes to refill.
    pub fn refill_time(&self) -> Duration {
        Duration::from_secs_f64(self.capacity / self.per_second)
    }

    /// Takes `bytes` out, into debt if need be, and returns what is left.
    pub fn spend(&self, bytes: u64, now: Instant) -> f64 {
        let mut level = self.level.lock();
        let earned = now.saturating_duration_since(level.1).as_secs_f64() * self.per_second;
        let left = (level.0 + earned).min(self.capacity) - bytes as f64;
        *level = (left, now.max(level.1));
        left
    }

    /// How much of what may be spent at once is gone.
    pub fn spent(&self, now: Instant) -> u64 {
        (self.capacity - self.spend(0, now).max(0.0)) as u64
    }

    /// Carries on from an earlier run. No clock can be trusted with the time in between, so that
    /// earns nothing. A debt is forgiven, since the budget may have been lowered.
    /// Each file has a count of the same spending, and the higher one holds.
    pub fn resume(&self, spent: u64, now: Instant) {
        let more = spent.saturating_sub(self.resumed.fetch_max(spent, Relaxed));
        self.spend(more.min(self.spend(0, now).max(0.0) as u64), now);
    }

    /// How long until the debt is paid, if there is one.
    pub fn debt(&self, now: Instant) -> Option<Duration> {
        let left = self.spend(0, now);
        (left < 0.0).then(|| Duration::from_secs_f64((-left / self.per_second).min(DAY)))
    }

    /// Whether the budget has refilled to more than half.
    pub fn is_ample(&self, now: Instant) -> bool {
        self.spend(0, now) > self.capacity / 2.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_writer_of_large_batches_gets_most_of_the_budget_and_no_more() {
        let (daily, commit) = (1_000_000_000, 40_000_000);
        let budget = Budget::new(daily);
        let start = Instant::now();
        let mut written = 0;
        for second in 0..86_400 {
            let now = start + Duration::from_secs(second);
            if budget.debt(now).is_none() {
                budget.spend(commit, now);
                written += commit;
            }
        }
        assert_eq!(written, 920_000_000);
    }

    #[test]
    fn two_counts_of_the_same_spending_are_not_added() {
        for counts in [[100, 60], [60, 100]] {
            let (budget, now) = (Budget::new(1000), Instant::now());
            counts.iter().for_each(|&spent| budget.resume(spent, now));
            assert_eq!(budget.spent(now), 100);
        }
    }
}
