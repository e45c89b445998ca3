//! A shared tick for all periodic work. On an idle node, waking up costs more than the work does.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;

/// When the next `period` of this run begins. Periods that divide each other begin together.
pub fn next_tick(period: Duration) -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    let passed = FIRST.elapsed().as_millis() / period.as_millis().max(1);
    *FIRST + period * (passed as u32 + 1)
}
