//! What a watch still has to bring, judged by what it has brought. A busy watch that is resumed
//! after an outage repeats every state that its objects had, and a list brings only the last.
//!
//! Versions count every change in the cluster. So the bytes that the last versions took tell how
//! many those up to the server's will take.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::Version;

/// Changes that had stopped for this long say nothing about the next.
const PAUSE: Duration = Duration::from_secs(15);
/// Fewer bytes are no guide, and more are too old to be one.
const LEAST_SAMPLE: usize = 128 << 10;
const MOST_SAMPLE: usize = 4 << 20;
/// A list ends the clients' watches, so it must save a good deal.
const LEAST_BYTES: f64 = (1 << 20) as f64;
const TIMES_THE_VIEW: f64 = 2.0;

#[derive(Default)]
pub struct Backlog {
    bytes: usize,
    versions: u64,
    last_change: Option<Instant>,
}

impl Backlog {
    /// Takes in changes of so many bytes, which have moved the view on by so many versions.
    pub fn note(&mut self, bytes: usize, versions: u64, now: Instant) {
        if self.had_stopped(now) {
            *self = Self::default();
        } else if self.bytes > MOST_SAMPLE {
            (self.bytes, self.versions) = (self.bytes / 2, self.versions / 2);
        }
        self.bytes += bytes;
        self.versions += versions;
        self.last_change = Some(now);
    }

    /// `broke` is when the watch was found to have ended.
    pub fn outweighs(&self, view_bytes: u64, behind: Version, broke: Instant) -> bool {
        let missed = self.bytes as f64 * behind as f64 / self.versions.max(1) as f64;
        self.bytes >= LEAST_SAMPLE
            && !self.had_stopped(broke)
            && missed > LEAST_BYTES.max(TIMES_THE_VIEW * view_bytes as f64)
    }

    fn had_stopped(&self, at: Instant) -> bool {
        self.last_change.is_none_or(|last| at > last + PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_far_more_changes_than_the_view_holds_are_worth_a_list() {
        // So many changes of 30 kB, each so many versions after the last; seconds until the break is
        // found; and how many versions the server is ahead.
        for (changes, apart, broke, behind, view_bytes, expected) in [
            (1000, 1, 13, 300, 1 << 20, true),
            (5, 1, 0, 300, 1 << 20, true),
            (1000, 1, 0, 20, 1 << 20, false),
            (1000, 1, 13, 300, 20 << 20, false),
            (1000, 1, 60, 300, 1 << 20, false),
            (1000, 100, 0, 300, 1 << 20, false),
            (2, 1, 0, 100_000, 1000, false),
        ] {
            let (mut backlog, now) = (Backlog::default(), Instant::now());
            (0..changes).for_each(|_| backlog.note(30_000, apart, now));
            let found = backlog.outweighs(view_bytes, behind, now + Duration::from_secs(broke));
            assert_eq!(found, expected, "{changes} {apart} {broke} {behind}");
        }
    }
}
