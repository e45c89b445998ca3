//! Waiting for a deadline that arriving data keeps putting off.

use tokio::time::{Instant, sleep_until};

/// Sleeps until `deadline`, which is asked again each time that it seems to have come.
pub async fn reached(deadline: impl Fn() -> Instant) {
    while Instant::now() < deadline() {
        sleep_until(deadline()).await;
    }
}
