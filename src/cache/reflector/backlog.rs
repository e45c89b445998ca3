//! What a watch has missed, judged by what it brought before. A busy watch that is resumed after
//! an outage repeats every state that its objects had, and a list brings only the last.

use std::time::Duration;

use tokio::time::Instant;

/// The pace is that of the last one or two of these.
const PERIOD: Duration = Duration::from_secs(15);
/// A list ends the clients' watches, so it must save a good deal.
const LEAST_BYTES: f64 = (1 << 20) as f64;
const TIMES_THE_VIEW: f64 = 2.0;

pub struct Backlog {
    since: Instant,
    last: Instant,
    bytes: usize,
}

impl Backlog {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            last: now,
            bytes: 0,
        }
    }

    pub fn note(&mut self, bytes: usize, now: Instant) {
        if self.bytes == 0 || now > self.last + PERIOD {
            *self = Self::new(now);
        } else if now > self.since + 2 * PERIOD {
            (self.since, self.bytes) = (now - (now - self.since) / 2, self.bytes / 2);
        }
        (self.last, self.bytes) = (now, self.bytes.saturating_add(bytes));
    }

    /// `broke` is when the watch was found to have ended.
    pub fn outweighs(&self, view_bytes: u64, broke: Instant, now: Instant) -> bool {
        // A burst is no pace, and neither is what had stopped long before the break.
        let was_steady = self.last >= self.since + PERIOD / 5 && broke <= self.last + PERIOD;
        let missed = (now - self.last).div_duration_f64(self.last - self.since) * self.bytes as f64;
        was_steady && missed > LEAST_BYTES.max(TIMES_THE_VIEW * view_bytes as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_outage_under_steady_change_is_worth_a_list() {
        // Bytes a second, for how many seconds; seconds until the break is found, and until now.
        for (pace, seconds, broke, now, view_bytes, expected) in [
            (300_000, 100, 13, 30, 1 << 20, true),
            (300_000, 5, 0, 30, 1 << 20, true),
            (300_000, 100, 0, 2, 1 << 20, false),
            (300_000, 100, 13, 30, 20 << 20, false),
            (300_000, 100, 60, 90, 1 << 20, false),
            (9_000_000, 1, 0, 30, 1 << 20, false),
            (1000, 100, 13, 600, 1000, false),
        ] {
            let start = Instant::now();
            let at = |second: u64| start + Duration::from_secs(second);
            let mut backlog = Backlog::new(start);
            (1..=seconds).for_each(|second| backlog.note(pace, at(second)));
            let found = backlog.outweighs(view_bytes, at(seconds + broke), at(seconds + now));
            assert_eq!(found, expected, "{pace} {seconds} {broke} {now}");
        }
    }
}
