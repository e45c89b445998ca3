//! The clock's floor: a time that is known to have passed, whatever this box's clock says.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::SetOnce;
use tokio::time::Instant;

use crate::upstream::Upstream;

/// Times are in seconds since 1970, by the API server's clock.
pub struct ClockFloor {
    upstream: Arc<Upstream>,
    started: Instant,
    earlier_run: SetOnce<Option<u64>>,
}

impl ClockFloor {
    pub(super) fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            upstream,
            started: Instant::now(),
            earlier_run: SetOnce::new(),
        }
    }

    /// Takes in when an earlier run last heard the server.
    pub fn resume(&self, earlier_run: Option<u64>) {
        let _ = self.earlier_run.set(earlier_run);
    }

    pub async fn earlier_run(&self) -> Option<u64> {
        *self.earlier_run.wait().await
    }

    /// When this run last heard the server.
    pub fn last_heard(&self) -> Option<u64> {
        let time = self.upstream.server_time()?;
        Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
    }

    pub async fn now(&self) -> Option<u64> {
        let (time, then) = match self.last_heard().zip(self.upstream.last_heard()) {
            Some(heard) => heard,
            None => (self.earlier_run().await?, self.started),
        };
        Some(time.saturating_add(then.elapsed().as_secs()))
    }
}
