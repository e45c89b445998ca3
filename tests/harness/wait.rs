//! Waiting for a condition, up to a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything without a deadline of its own may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    within(PATIENCE, what, holds);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < limit, "not within {limit:?}: {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// For what must not happen: looks again and again until the time is up.
#[track_caller]
pub fn throughout(span: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    within(Duration::MAX, what, || {
        assert!(holds(), "no longer, after {:?}: {what}", start.elapsed());
        start.elapsed() >= span
    });
}
