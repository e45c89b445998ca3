//! Keeps a line that repeats from filling the journal and wearing the flash.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

/// Each place in the code may log this many lines at once, and then one in each interval.
const BURST: u32 = 30;
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RateLimit(Mutex<HashMap<Identifier, TokenBucket>>);

struct TokenBucket {
    /// When the whole burst is available again.
    restored: Instant,
    dropped: u64,
}

impl TokenBucket {
    /// If a line may be logged now, how many were dropped before it.
    fn take(&mut self, now: Instant) -> Option<u64> {
        let restored = self.restored.max(now) + INTERVAL;
        if restored > now + INTERVAL * BURST {
            self.dropped += 1;
            return None;
        }
        self.restored = restored;
        Some(std::mem::take(&mut self.dropped))
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let place = event.metadata();
        if *place.level() >= Level::DEBUG || place.target() == module_path!() {
            return true;
        }
        let now = Instant::now();
        let (allowed, dropped) = {
            let mut places = self.0.lock();
            let bucket = places.entry(place.callsite()).or_insert(TokenBucket {
                restored: now,
                dropped: 0,
            });
            (bucket.take(now), bucket.dropped)
        };
        match (allowed, dropped) {
            (Some(dropped @ 1..), _) => {
                tracing::info!("{dropped} lines like the next were left out")
            }
            (None, 1) => tracing::info!(
                "a line of {} repeats, and is shown only once a minute",
                place.target()
            ),
            _ => {}
        }
        allowed.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_one_line_a_minute_passes_and_counts_the_rest() {
        let start = Instant::now();
        let mut bucket = TokenBucket {
            restored: start,
            dropped: 0,
        };
        let mut hundred_at = |minute: u32| -> Vec<u64> {
            let taken = (0..100).filter_map(|_| bucket.take(start + INTERVAL * minute));
            taken.collect()
        };
        assert_eq!(hundred_at(0), [0; 30]);
        assert_eq!(hundred_at(1), [70]);
        assert_eq!(hundred_at(3), [99, 0]);
        assert_eq!(hundred_at(1000).len(), 30);
    }
}
