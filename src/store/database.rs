//! The in-memory state of one database file: its buckets' headers, and the rows that are not on flash yet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, watch};

use super::file::{DbFile, Headers};
use super::scrub::{ScrubDepth, ScrubError};
use super::versions::VisibleRevisions;
use super::{Common, Share, StoreError, Tier};
use crate::telemetry::metrics::Histogram;

/// A commit that takes longer has failed, as far as those waiting for it are concerned.
pub const STALL: Duration = Duration::from_secs(5);
/// With this much waiting, the batch is written early.
pub const BATCH_BYTES: u64 = 1 << 20;
/// With this much waiting, for a bad disk or for the budget, writes are refused.
const MAX_PENDING_BYTES: u64 = 8 << 20;
/// Once the first amount is pending, each owner is held to the second. That leaves room for the small
/// changes of a full node's pods, and for the buckets that have no owner.
const CROWDED_BYTES: u64 = 6 << 20;
const CROWDED_OWNER_BYTES: u64 = 8 << 10;
/// The most that may wait in memory for owners who have spent their share. None of it is a huge row.
const MAX_DEFERRED_BYTES: u64 = 2 << 20;
const HUGE_ROW: usize = 256 << 10;
/// With more than this waiting in huge rows of all owners, no owner may add one. They are written one at a
/// time, and would pile up when nobody waits for a commit: on a stalled disk, or with the budget spent.
const MAX_HUGE_BYTES: usize = 1 << 20;
/// What a row costs besides its key and value, in memory and on flash alike.
const ROW_OVERHEAD: usize = 64;

/// When a change must reach flash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// With the next write that happens anyway.
    Whenever,
    /// Within the flush interval, budget permitting.
    Batch,
    Now,
}

/// A row's key, and the sequence number that wrote it.
pub type RowId = (Arc<str>, u64);
/// An encoded value, or `None` for a deletion.
pub type Encoded = Option<Arc<[u8]>>;

/// A bucket's stored header. Readers ignore fields that they do not know.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BucketHeader {
    pub kind: Box<str>,
    /// The owner's description of the published state; `None` until there is one.
    pub meta: Option<Arc<RawValue>>,
    /// Which key sealed the rows, if they are secret.
    pub key_id: Option<u32>,
    pub seq: u64,
    pub void: Vec<u64>,
    /// Superseded rows are still on flash. They can be deleted once every open snapshot is at or after this
    /// sequence number.
    pub garbage: Option<u64>,
    /// What the rows on flash take.
    pub bytes: u64,
    /// The number of the commit that wrote this. It shows a file that has gone back in time.
    #[serde(default)]
    pub commit: u64,
    /// How much of the write budget was gone by then.
    #[serde(default)]
    pub spent: u64,
}

#[derive(Default)]
pub struct BucketState {
    pub header: BucketHeader,
    pub pins: Vec<u64>,
    pub staging: Option<u64>,
    pub pending: BTreeMap<RowId, Encoded>,
    pub pending_bytes: u64,
    /// The rows up to this sequence number are as small as [`super::backlog`] can make them.
    pub shrunk_seq: u64,
    /// The keys that a sweep must look at, if they are known.
    pub superseded: Option<Vec<Arc<str>>>,
    pub durability: Option<Durability>,
    /// How many changes there were, and how many of them are on flash.
    pub edits: u64,
    pub saved: u64,
    /// Its sequence number in the write-ahead log, while that has changes which the file lacks.
    pub logged: Option<u64>,
    /// The sequence number in the file, once the bucket is there.
    pub flash_seq: Option<u64>,
    /// Whether a published state is on flash, and not only staged rows.
    pub published_on_flash: bool,
    /// Left by an earlier run, and not handed to its owner yet.
    pub unclaimed: bool,
    /// Whether a commit has included it, even one that failed.
    pub maybe_on_flash: bool,
    pub share: Option<Arc<Share>>,
    /// Whether its changes wait in memory for its share of the budget to refill.
    pub deferred: bool,
    /// This many of its changes are written whatever the budget.
    pub exempt: u64,
}

pub fn row_cost(key: &str, value: Option<&[u8]>) -> u64 {
    (key.len() + value.map_or(0, <[u8]>::len) + ROW_OVERHEAD) as u64
}

impl BucketState {
    pub fn new(header: BucketHeader) -> Self {
        Self {
            superseded: header.garbage.is_none().then(Vec::new),
            header,
            ..Self::default()
        }
    }

    pub fn found(header: BucketHeader) -> Self {
        Self {
            flash_seq: Some(header.seq),
            published_on_flash: true,
            unclaimed: true,
            maybe_on_flash: true,
            ..Self::new(header)
        }
    }

    pub fn visible_revisions(&self) -> VisibleRevisions {
        VisibleRevisions {
            published: self.header.seq,
            pins: self.pins.clone(),
            void: self.header.void.clone(),
            staging: self.staging,
        }
    }

    pub fn next_seq(&self) -> u64 {
        let void = self.header.void.iter().copied();
        void.fold(self.header.seq, u64::max) + 1
    }

    /// Whether flash has versions that nobody can see any more, and that may be deleted now.
    pub fn needs_sweep(&self) -> bool {
        let is_unpinned = |seq| self.pins.iter().all(|&pin| pin >= seq);
        self.staging.is_none()
            && (!self.header.void.is_empty() || self.header.garbage.is_some_and(is_unpinned))
    }

    pub fn touch(&mut self, durability: Durability) {
        self.edits += 1;
        self.durability = self.durability.max(Some(durability));
    }

    pub fn add_pending(&mut self, row: RowId, value: Encoded) {
        let key = row.0.clone();
        self.pending_bytes += row_cost(&key, value.as_deref());
        if let Some(replaced) = self.pending.insert(row, value) {
            self.pending_bytes -= row_cost(&key, replaced.as_deref());
        }
    }

    pub fn drop_pending(&mut self, row: &RowId) {
        if let Some(value) = self.pending.remove(row) {
            self.pending_bytes -= row_cost(&row.0, value.as_deref());
        }
        if self.pending.is_empty() {
            // An emptied map would keep its root node.
            self.pending = BTreeMap::new();
        }
    }

    /// Staged rows count until they are published.
    pub fn unlogged_rows(&self) -> impl Iterator<Item = (&RowId, &Encoded)> {
        self.pending
            .iter()
            .filter(|((_, seq), _)| Some(*seq) > self.logged)
    }

    pub fn is_exempt(&self) -> bool {
        self.saved < self.exempt
    }

    fn deferred_bytes(&self) -> u64 {
        if self.deferred { self.pending_bytes } else { 0 }
    }

    fn payload(&self) -> u64 {
        let meta = self.header.meta.as_ref().map_or(0, |meta| meta.get().len());
        self.header.bytes + self.pending_bytes + meta as u64
    }
}

#[derive(Default)]
pub struct DatabaseState {
    pub buckets: BTreeMap<u64, Box<BucketState>>,
    /// Buckets that are gone from memory and may still be on flash.
    pub removed: Vec<u64>,
    /// Those whose removal is in the write-ahead log, and not in the file.
    pub logged_removals: Vec<u64>,
    /// Buckets that are made together get neighbouring ids, and so share pages. Each run starts at
    /// random, since a bucket can be made before a slow file has shown which ids it holds.
    last_id: u64,
    flush_interval: Duration,
    payload: u64,
    pending_bytes: u64,
    /// How many of those are of deferred buckets.
    deferred_bytes: u64,
    /// What was pending when the backlog was last shrunk, unless there has been a commit since.
    pub shrunk_to: u64,
    /// Some bucket is to be written now.
    pub urgent: bool,
    /// When the next batch, which writes all buckets, is due.
    pub batch_due: Option<Instant>,
    /// When the file is to have all that the write-ahead log has.
    pub checkpoint_due: Option<Instant>,
    /// The buckets of an earlier run have been read.
    pub opened: bool,
    /// The store was cleared, so those buckets are deleted instead of loaded.
    pub cleared: bool,
    /// A reader met an I/O error, after which redb must be reopened.
    pub reopen: bool,
    /// The scrub that has been requested, and whether one is running.
    pub inspect: Option<ScrubDepth>,
    pub inspecting: bool,
    /// What the last scrub found.
    pub scrub_error: Option<ScrubError>,
    /// The number of the file's last commit.
    pub commits: u64,
    pub behind: bool,
    /// Counts commits and removals.
    pub revision: u64,
    /// How many changes that a boot needs were refused, and how many of them have since been rewritten.
    refused: u64,
    rewritten: u64,
    pub stopping: bool,
    pub closed: bool,
}

impl DatabaseState {
    /// Adds a new bucket, and returns its id.
    pub fn create(&mut self, header: BucketHeader) -> u64 {
        self.last_id += 1;
        self.insert(self.last_id, BucketState::new(header));
        self.last_id
    }

    pub fn insert(&mut self, id: u64, bucket: BucketState) {
        self.payload += bucket.payload();
        self.pending_bytes += bucket.pending_bytes;
        self.buckets.insert(id, Box::new(bucket));
    }

    pub fn remove(&mut self, id: u64) {
        if let Some(bucket) = self.buckets.remove(&id) {
            self.payload -= bucket.payload();
            self.pending_bytes -= bucket.pending_bytes;
            self.deferred_bytes -= bucket.deferred_bytes();
            self.removed.extend(bucket.maybe_on_flash.then_some(id));
            self.revision += 1;
        }
    }

    /// Changes a bucket, and keeps the totals right.
    pub fn edit<T>(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut BucketState) -> T,
    ) -> Result<T, StoreError> {
        let bucket = self.buckets.get_mut(&id).ok_or(StoreError::Gone)?;
        let (payload, pending) = (bucket.payload(), bucket.pending_bytes);
        let deferred = bucket.deferred_bytes();
        let result = change(bucket);
        bucket.deferred =
            !bucket.is_exempt() && bucket.share.as_deref().is_some_and(Share::is_spent);
        self.deferred_bytes = self.deferred_bytes + bucket.deferred_bytes() - deferred;
        self.payload = self.payload + bucket.payload() - payload;
        self.pending_bytes = self.pending_bytes + bucket.pending_bytes - pending;
        Ok(result)
    }

    /// The buckets for which a file with these headers lacks something that was committed.
    pub fn lost(&self, headers: &Headers) -> Vec<u64> {
        let intact = |id: u64, bucket: &BucketState| {
            let at = headers.binary_search_by_key(&id, |entry| entry.0).ok()?;
            let stored = headers[at].1.as_ref()?;
            Some(Some(stored.seq) >= bucket.flash_seq && stored.commit >= bucket.header.commit)
        };
        self.ids(&|id, bucket| bucket.flash_seq.is_some() && intact(id, bucket) != Some(true))
    }

    pub fn ids(&self, wanted: &dyn Fn(u64, &BucketState) -> bool) -> Vec<u64> {
        let found = self.buckets.iter().filter(|(id, it)| wanted(**id, it));
        found.map(|(id, _)| *id).collect()
    }

    /// The buckets in these headers that should no longer be in the file.
    pub fn leftovers(&self, headers: &Headers) -> Vec<u64> {
        (headers.iter().map(|entry| entry.0))
            .filter(|id| !self.buckets.contains_key(id) && !self.removed.contains(id))
            .filter(|id| !self.logged_removals.contains(id))
            .collect()
    }

    /// Recomputes which buckets with unwritten changes are deferred, and schedules another check if any is.
    pub fn update_deferred(&mut self) {
        for id in self.ids(&|_, bucket| bucket.share.is_some() && bucket.durability.is_some()) {
            let _ = self.edit(id, |_| ());
            if self.is_deferred(id) {
                self.batch_due_by(Instant::now() + self.flush_interval.max(STALL));
            }
        }
    }

    pub fn is_deferred(&self, id: u64) -> bool {
        self.buckets.get(&id).is_some_and(|bucket| bucket.deferred)
    }

    /// Whether a bucket's next rows must be refused, the largest of which has so many bytes.
    pub fn is_full(&self, id: u64, bytes: usize) -> bool {
        self.pending_bytes > MAX_PENDING_BYTES
            || (self.is_deferred(id)
                && (self.deferred_bytes > MAX_DEFERRED_BYTES || bytes > HUGE_ROW))
            || self.exceeds_owner_limit(id, bytes as u64)
            || (bytes > HUGE_ROW && self.is_owned(id) && self.owners_huge_bytes() > MAX_HUGE_BYTES)
    }

    fn is_owned(&self, id: u64) -> bool {
        self.buckets.get(&id).is_some_and(|it| it.share.is_some())
    }

    fn owners_huge_bytes(&self) -> usize {
        let owned = self.buckets.values().filter(|it| it.share.is_some());
        let rows = owned.flat_map(|bucket| bucket.pending.values().flatten());
        rows.map(|it| it.len()).filter(|&it| it > HUGE_ROW).sum()
    }

    fn exceeds_owner_limit(&self, id: u64, bytes: u64) -> bool {
        let owner = |bucket: &BucketState| bucket.share.as_ref().map(Arc::as_ptr);
        let waiting = |own| {
            let owned = self.buckets.values().filter(|it| owner(it) == Some(own));
            owned.map(|bucket| bucket.pending_bytes).sum::<u64>()
        };
        self.pending_bytes + bytes > CROWDED_BYTES
            && (self.buckets.get(&id).and_then(|bucket| owner(bucket)))
                .is_some_and(|own| waiting(own) + bytes > CROWDED_OWNER_BYTES)
    }

    pub fn pending_bytes(&self) -> u64 {
        self.pending_bytes
    }

    pub fn is_congested(&self) -> bool {
        self.writable_bytes() > MAX_PENDING_BYTES / 2
    }

    fn writable_bytes(&self) -> u64 {
        self.pending_bytes - self.deferred_bytes
    }

    /// Brings the next write forward as needed. Returns whether the writer must look again.
    pub fn schedule(&mut self, durability: Durability) -> bool {
        let before = (self.urgent, self.batch_due);
        let now = Instant::now();
        match durability {
            Durability::Whenever => {}
            Durability::Now => self.urgent = true,
            Durability::Batch if self.writable_bytes() > BATCH_BYTES => self.batch_due_by(now),
            Durability::Batch => self.batch_due_by(now + self.flush_interval),
        }
        before != (self.urgent, self.batch_due)
    }

    fn batch_due_by(&mut self, due: Instant) {
        self.batch_due = Some(self.batch_due.map_or(due, |earlier| earlier.min(due)));
    }
}

pub struct Database {
    pub tier: Tier,
    pub common: Arc<Common>,
    /// Never held across disk I/O.
    pub state: Mutex<DatabaseState>,
    pub wake_writer: Condvar,
    /// Fires when the writer has got somewhere.
    pub progress: watch::Sender<()>,
    pub file: RwLock<Option<DbFile>>,
    /// Bounds the threads that a hung disk can hold.
    pub readers: Arc<Semaphore>,
    pub written_bytes: Arc<AtomicU64>,
    pub commit_times: Histogram,
}

impl Database {
    pub fn new(tier: Tier, common: Arc<Common>, flush_interval: Duration) -> Self {
        Self {
            tier,
            common,
            state: Mutex::new(DatabaseState {
                last_id: fastrand::u64(..u64::MAX / 2),
                flush_interval,
                ..DatabaseState::default()
            }),
            wake_writer: Condvar::new(),
            progress: watch::Sender::new(()),
            file: RwLock::new(None),
            readers: Arc::new(Semaphore::new(1)),
            written_bytes: Arc::default(),
            commit_times: Histogram::default(),
        }
    }

    pub fn payload(&self) -> u64 {
        self.state.lock().payload
    }

    /// How long the write budget holds this file back.
    pub fn budget_debt(&self) -> Option<Duration> {
        let debt = self.common.budget.debt(Instant::now());
        debt.filter(|_| self.tier == Tier::Bulk)
    }

    pub async fn wait_until(&self, done: impl Fn(&DatabaseState) -> bool) {
        let mut progress = self.progress.subscribe();
        while !done(&self.state.lock()) {
            // The sender lives as long as `self`.
            let _ = progress.changed().await;
        }
    }

    /// From now until a write succeeds, nobody waits for a commit.
    pub fn fell_behind(&self, cause: &str) {
        self.signal(|state| {
            state.behind = true;
            state.batch_due_by(Instant::now());
            self.common.lag.fell_behind(self.tier, cause);
        });
        self.progress.send_replace(());
    }

    /// Records a successful write. The first one after falling behind lacks what was delivered while it ran,
    /// so the store has caught up only after the next.
    pub fn wrote(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.behind) {
            state.batch_due_by(Instant::now());
            self.common.recoveries.send_replace(());
        } else if state.rewritten == state.refused {
            self.common.lag.healed(self.tier);
        }
    }

    /// Records that a change which a boot needs was refused.
    pub fn refused_change(&self) {
        self.state.lock().refused += 1;
        self.fell_behind("too much is waiting to be written");
    }

    /// See [`super::Store::rewrite_refused`].
    pub fn rewrite_refused<F: Future>(self: Arc<Self>, rewrite: F) -> impl Future<Output = ()> {
        let refused = self.state.lock().refused;
        async move {
            if self.state.lock().rewritten != refused {
                rewrite.await;
                self.signal(|state| state.rewritten = state.rewritten.max(refused));
                self.flush_now();
            }
        }
    }

    /// Changes the state in a way that the writer must see.
    pub fn signal(&self, change: impl FnOnce(&mut DatabaseState)) {
        change(&mut self.state.lock());
        self.wake_writer.notify_one();
    }

    pub fn flush_now(&self) {
        self.signal(|state| {
            state.batch_due_by(Instant::now());
            state.checkpoint_due = state.batch_due;
        });
    }

    pub fn clear(&self) {
        self.signal(|state| {
            while let Some(&id) = state.buckets.keys().next() {
                state.remove(id);
            }
            state.cleared = true;
            state.urgent = true;
            state.checkpoint_due = Some(Instant::now());
        });
    }

    pub fn stop(&self) {
        self.signal(|state| state.stopping = true);
    }
}
