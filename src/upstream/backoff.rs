//! Growing, jittered pauses: thousands of nodes lose and regain a server together.
//!
//! backon would add 7 kB to the agent, and cannot change the limit from one pause to the next, as callers
//! do.

use std::time::Duration;

pub struct Backoff {
    first: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration) -> Self {
        Self { first, next: first }
    }

    /// Returns between half and all of a length that doubles up to `longest`.
    pub fn pause(&mut self, longest: Duration) -> Duration {
        let length = self.next.min(longest);
        self.next = length * 2;
        length.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_to_their_limit_and_differ() {
        fastrand::seed(1);
        let mut backoff = Backoff::new(Duration::from_secs(1));
        let lengths = [1, 2, 4, 5, 5].map(Duration::from_secs);
        let pauses = lengths.map(|_| backoff.pause(Duration::from_secs(5)));
        for (length, pause) in lengths.into_iter().zip(pauses) {
            assert!((length / 2..=length).contains(&pause));
        }
        assert_ne!(pauses[3], pauses[4]);
        backoff.reset();
        assert!(backoff.pause(Duration::MAX) <= Duration::from_secs(1));
    }
}
