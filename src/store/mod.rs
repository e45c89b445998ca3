//! Crash-safe storage, and the only code that knows redb.
//!
//! The store holds [`Bucket`]s: rows in key order under a small header. A write takes effect in memory
//! at once and reaches flash later, as its [`Durability`] asks, so a bad disk costs durability and
//! nothing else. Each bucket reaches flash whole: after a power cut it is a state that it really had.

mod backend;
mod backlog;
mod batch;
mod bucket;
mod budget;
mod change;
mod checksums;
mod codec;
mod database;
mod directory;
mod file;
mod lag;
mod loading;
mod map;
mod owner;
mod scrub;
mod share;
mod snapshot;
mod status;
mod versions;
mod wal;
mod writer;

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::watch;

pub use bucket::{Bucket, Stage};
pub use database::Durability;
pub use directory::{ClusterIdentity, OpenError};
pub use loading::Loading;
pub use map::PersistentMap;
pub use owner::POD_AUTHORITY;
pub use scrub::ScrubDepth;
pub use share::Share;
pub use snapshot::{Row, Snapshot};

use budget::Budget;
use codec::Codec;
use database::Database;
use directory::Directory;
use lag::LagTracker;
use share::Shares;

/// redb rounds large values up to a power of two, leaves pages half full and grows a file by
/// doubling, so the files take up to this many times their payload.
const FILE_OVERHEAD: u64 = 4;

/// Which of the two files a bucket lives in. Neither shares the other's damage or delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// What a boot needs. Small, and exempt from the write budget.
    Boot,
    /// Everything else, flushed in batches.
    Bulk,
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::Boot, Self::Bulk];

    fn file_name(self) -> &'static str {
        match self {
            Self::Boot => "boot.redb",
            Self::Bulk => "bulk.redb",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub root_dir: PathBuf,
    pub node: String,
    /// Bytes that the files may take.
    pub quota: u64,
    /// Bytes that may be written in a day.
    pub write_budget: u64,
    /// How long a change may wait for its batch.
    pub flush_interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("it was removed from the store")]
    Gone,
    #[error("the store has no room for it")]
    NoRoom,
    #[error("its stored copy is damaged")]
    Damaged,
    #[error("the disk does not answer")]
    Unreadable,
}

/// What the two databases share.
struct Common {
    directory: Arc<Directory>,
    codec: Codec,
    budget: Arc<Budget>,
    shares: Shares,
    lag: LagTracker,
    quota: u64,
    /// Held by a boot commit. The bulk file's syncs wait for it.
    boot_turn: parking_lot::Mutex<()>,
    /// Held while the disk is probed; see `Store::on_disk`.
    disk_probe: Arc<tokio::sync::Mutex<()>>,
    losses: watch::Sender<()>,
    recoveries: watch::Sender<()>,
}

#[derive(Clone)]
pub struct Store {
    common: Arc<Common>,
    databases: [Arc<Database>; 2],
}

impl Store {
    /// Claims the directory and opens its files in the background; see [`Store::found`].
    pub fn open(settings: &Settings) -> Result<Self, OpenError> {
        let directory = Directory::claim(&settings.root_dir, &settings.node)?;
        let store = Self::new(directory, settings);
        for database in &store.databases {
            writer::spawn(database.clone()).map_err(OpenError::Thread)?;
        }
        Ok(store)
    }

    /// Opens these files of an agent that is stopped, and leaves them as they are.
    pub fn open_read_only(root_dir: &Path, tiers: &[Tier]) -> std::io::Result<Self> {
        let store = Self::new(Directory::read_only(root_dir)?, &Settings::default());
        for &tier in tiers {
            writer::open_read_only(store.database(tier))?;
        }
        Ok(store)
    }

    fn new(directory: Directory, settings: &Settings) -> Self {
        let directory = Arc::new(directory);
        let common = Arc::new(Common {
            codec: Codec::new(&directory.key()),
            budget: Arc::new(Budget::new(settings.write_budget)),
            shares: Shares::default(),
            lag: LagTracker::new(directory.clone()),
            quota: settings.quota,
            boot_turn: parking_lot::Mutex::new(()),
            disk_probe: Arc::default(),
            losses: watch::Sender::new(()),
            recoveries: watch::Sender::new(()),
            directory,
        });
        let databases = Tier::ALL
            .map(|tier| Arc::new(Database::new(tier, common.clone(), settings.flush_interval)));
        Self { common, databases }
    }

    fn database(&self, tier: Tier) -> &Arc<Database> {
        &self.databases[tier as usize]
    }

    /// The node whose store an earlier run left.
    pub fn node_of(root_dir: &Path) -> Option<String> {
        directory::owner(root_dir)
    }

    pub fn root_dir(&self) -> &Path {
        self.common.directory.root()
    }

    /// Starts a bucket, which exists on flash once something is published in it.
    /// The rows of a `secret` bucket are encrypted.
    pub fn create(&self, tier: Tier, kind: &str, secret: bool) -> Bucket {
        Bucket::create(self.database(tier), kind, secret)
    }

    /// An owner's share of the write budget; see [`Bucket::charge_to`].
    pub fn share(&self, owner: &str) -> Arc<Share> {
        self.common.shares.of(owner, &self.common.budget)
    }

    /// The buckets of one kind that an earlier run left, with their headers. On a bad disk this may
    /// take for ever; see [`Loading`].
    pub async fn found<M: DeserializeOwned>(&self, tier: Tier, kind: &str) -> Vec<(Bucket, M)> {
        let database = self.database(tier);
        database.wait_until(|state| state.opened).await;
        Bucket::of_kind(database, kind, |bucket| {
            std::mem::take(&mut bucket.unclaimed)
        })
    }

    /// Every bucket of one kind as it stands now, whoever owns it.
    pub fn buckets<M: DeserializeOwned>(&self, kind: &str) -> Vec<(Bucket, M)> {
        self.databases
            .iter()
            .flat_map(|database| Bucket::of_kind(database, kind, |_| true))
            .collect()
    }

    /// How much payload the quota allows.
    pub fn capacity(&self) -> u64 {
        self.common.quota / FILE_OVERHEAD
    }

    pub fn payload(&self) -> u64 {
        self.databases.iter().map(|it| it.payload()).sum()
    }

    pub fn over_quota(&self) -> bool {
        self.payload() > self.capacity()
    }

    /// Whether half of the memory for the bulk file's unwritten changes is taken, leaving aside
    /// those of owners who have spent their shares.
    pub fn is_congested(&self) -> bool {
        self.database(Tier::Bulk).state.lock().is_congested()
    }

    /// Fires when a damaged file took its buckets with it.
    pub fn losses(&self) -> watch::Receiver<()> {
        self.common.losses.subscribe()
    }

    /// Fires when a file that was behind, or damaged, takes writes again.
    pub fn recoveries(&self) -> watch::Receiver<()> {
        self.common.recoveries.subscribe()
    }

    /// The store stays behind after refusing a change that a boot needs, until `rewrite` has
    /// written all that was refused up to this call.
    pub fn rewrite_refused<F: Future>(&self, rewrite: F) -> impl Future<Output = ()> + use<F> {
        self.database(Tier::Boot).clone().rewrite_refused(rewrite)
    }

    pub fn cluster(&self) -> ClusterIdentity {
        self.common.directory.cluster()
    }

    /// Records which cluster the contents came from.
    pub fn set_cluster(&self, marks: ClusterIdentity) {
        if self.common.directory.set_cluster(marks) {
            self.database(Tier::Boot).flush_now();
        }
    }

    /// Returns once that is on flash, unless the disk fails or stalls.
    pub async fn commit_cluster(&self) {
        let _ = self.on_disk(Directory::prepare).await;
    }

    /// Removes every bucket. Returns once that is on flash, however long the disk takes, because only
    /// then may the store be marked as another cluster's.
    pub fn clear(&self) -> impl Future<Output = ()> + use<> {
        self.databases.iter().for_each(|database| database.clear());
        let databases = self.databases.clone();
        async move {
            for database in databases {
                database
                    .wait_until(|s| s.opened && s.removed.is_empty())
                    .await;
            }
        }
    }

    /// Says that the contents are current again after a run that ended behind.
    pub fn caught_up(&self) {
        self.common.lag.forget_earlier_run();
    }

    /// Starts writing to the database files what is waiting for its batch, or is only in the write-ahead log.
    pub fn flush(&self) {
        self.databases.iter().for_each(|it| it.flush_now());
    }

    /// Writes everything and closes the files. Gives up on a disk that does not answer.
    pub async fn close(&self) {
        self.databases.iter().for_each(|database| database.stop());
        let closed = async {
            for database in &self.databases {
                database.wait_until(|state| state.closed).await;
            }
        };
        if tokio::time::timeout(database::STALL, closed).await.is_err() {
            tracing::warn!("stopping without the last changes: the disk does not answer");
        }
    }
}
