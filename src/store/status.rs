//! How the store and its disk are doing, for the autonomy manager and for metrics.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::database::STALL;
use super::directory::{Directory, owner_only};
use super::lag::SLOW;
use super::{Store, Tier, wal};
use crate::host::blocking;
use crate::telemetry::metrics::Histogram;

/// What a commit may need. With less free than this, the disk is tried.
const HEADROOM: u64 = 1 << 20;

impl Store {
    /// Changes whenever what a boot would find may have.
    pub fn revision(&self) -> u64 {
        self.database(Tier::Boot).state.lock().revision
    }

    /// Why flash lags behind what was delivered, or the next commit would fail. An idle node writes
    /// so seldom that it would otherwise learn of a full disk hours late.
    pub async fn problem(&self) -> Option<String> {
        if let Some(cause) = self.common.lag.cause().or_else(|| self.scrub_error()) {
            return Some(cause);
        }
        self.on_disk(|directory| check_disk(directory).err())
            .await
            .unwrap_or_else(|| Some("the disk does not answer".into()))
    }

    /// Returns a message if a commit has been too slow within `span`.
    pub fn slowness(&self, span: Duration) -> Option<String> {
        self.common.lag.stalled_within(span).then(|| SLOW.into())
    }

    /// The disk space that the files take.
    pub async fn disk_bytes(&self) -> Option<u64> {
        let total = |directory: &Directory| {
            let names = [
                Tier::Boot.file_name(),
                Tier::Bulk.file_name(),
                wal::FILE_NAME,
            ];
            let files = names.map(|name| fs::metadata(directory.path(name)));
            files.iter().flatten().map(|file| file.blocks() * 512).sum()
        };
        self.on_disk(total).await
    }

    pub fn quota(&self) -> u64 {
        self.common.quota
    }

    pub fn written_bytes(&self, tier: Tier) -> u64 {
        self.database(tier).written_bytes.load(Relaxed)
    }

    pub fn commit_times(&self, tier: Tier) -> &Histogram {
        &self.database(tier).commit_times
    }

    /// Whether the store is known to be behind or damaged. It does not touch the disk.
    pub fn is_behind(&self) -> bool {
        self.common.lag.cause().is_some() || self.scrub_error().is_some()
    }

    pub fn is_over_budget(&self) -> bool {
        self.database(Tier::Bulk).budget_debt().is_some()
    }

    /// The owners whose changes wait in memory, since they have spent their share of the budget.
    pub fn over_share(&self) -> Vec<String> {
        self.common.shares.spent()
    }

    /// Runs `work` off the runtime, one call at a time, so that a hung disk holds at most one thread.
    pub(super) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> T + Send + 'static,
    ) -> Option<T> {
        let directory = self.common.directory.clone();
        let asked = async {
            let turn = self.common.disk_probe.clone().lock_owned().await;
            blocking(move || {
                let _turn = turn;
                work(&directory)
            })
            .await
        };
        tokio::time::timeout(STALL, asked).await.ok()
    }
}

fn check_disk(directory: &Directory) -> Result<(), String> {
    let disk = statvfs(&directory.path(""))
        .map_err(|cause| format!("its directory cannot be used: {}", cause.desc()))?;
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        return Err("the disk is read-only".into());
    }
    let free = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
    if free >= u128::from(HEADROOM) {
        return Ok(());
    }
    // Root may still have the file system's reserve.
    let path = directory.path("headroom");
    let fits = owner_only().open(&path).is_ok_and(|file| {
        fs::remove_file(&path).is_ok() && posix_fallocate(&file, 0, HEADROOM as _).is_ok()
    });
    fits.then_some(()).ok_or_else(|| "the disk is full".into())
}
