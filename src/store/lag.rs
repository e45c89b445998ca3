//! Tracks whether flash lags behind what was delivered. It logs that, and leaves a marker file for the next
//! start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Tier;
use super::directory::{Directory, owner_only};

const MARKER: &str = "behind";
pub const SLOW: &str = "commits have been taking over 5 s";

#[derive(Default)]
struct Lag {
    /// For each file that is behind, why.
    tiers: [Option<String>; 2],
    earlier_run: bool,
    last_stall: Option<Instant>,
}

#[derive(Clone)]
pub struct LagTracker {
    directory: Arc<Directory>,
    lag: Arc<Mutex<Lag>>,
    marking: Arc<Mutex<()>>,
}

impl LagTracker {
    pub fn new(directory: Arc<Directory>) -> Self {
        let earlier_run = directory.path(MARKER).try_exists().unwrap_or(true);
        if earlier_run {
            tracing::warn!(
                "the last run could not store all that it delivered; until the link is up, answers may be older than those"
            );
        }
        let lag = Arc::new(Mutex::new(Lag {
            earlier_run,
            ..Lag::default()
        }));
        Self {
            directory,
            lag,
            marking: Arc::default(),
        }
    }

    pub fn fell_behind(&self, tier: Tier, cause: &str) {
        let earlier = self.lag.lock().tiers[tier as usize].replace(cause.into());
        if earlier.is_none() {
            tracing::error!(
                event = "store-behind",
                file = tier.file_name(),
                "the store is behind, so autonomy is lost until it heals: {cause}"
            );
            self.mark();
        }
    }

    pub fn stalled(&self) {
        self.lag.lock().last_stall = Some(Instant::now());
    }

    pub fn stalled_within(&self, span: Duration) -> bool {
        let last = self.lag.lock().last_stall;
        last.is_some_and(|last| last.elapsed() < span)
    }

    pub fn healed(&self, tier: Tier) {
        let earlier = self.lag.lock().tiers[tier as usize].take();
        if earlier.is_some() {
            tracing::info!(
                event = "store-caught-up",
                file = tier.file_name(),
                "the store has caught up"
            );
            self.mark();
        }
    }

    pub fn cause(&self) -> Option<String> {
        let lag = self.lag.lock();
        let earlier = lag
            .earlier_run
            .then(|| "the last run could not store all that it delivered".into());
        lag.tiers.iter().flatten().next().cloned().or(earlier)
    }

    pub fn lost_earlier_changes(&self) {
        self.lag.lock().earlier_run = true;
        self.mark();
    }

    pub fn forget_earlier_run(&self) {
        if std::mem::take(&mut self.lag.lock().earlier_run) {
            self.mark();
        }
    }

    /// Updates the marker on its own thread, because the disk may be what hangs. An empty file fits on most
    /// full disks. Where it does not, only the log records the lag.
    fn mark(&self) {
        let tracker = self.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            let _turn = tracker.marking.lock();
            let behind = {
                let lag = tracker.lag.lock();
                lag.earlier_run || lag.tiers.iter().any(Option::is_some)
            };
            let marker = tracker.directory.path(MARKER);
            tracker.directory.ensure_owned()?;
            if behind {
                owner_only().open(marker)?;
            } else {
                std::fs::remove_file(marker)?;
            }
            tracker.directory.sync()
        });
    }
}
