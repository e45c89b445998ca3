//! The thread that opens a database's file, writes to it, and keeps trying when the disk is bad.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use redb::Error;

use super::backend::{BudgetedFile, OverlayFile, SYNC_COST};
use super::database::{BucketHeader, BucketState, Database, DatabaseState, Durability, row_cost};
use super::directory::owner_only;
use super::file::{BucketChange, DbFile, Headers, is_damage};
use super::scrub::{self, FileId, file_id};
use super::{FILE_OVERHEAD, Tier};

/// Commits are at least this far apart, so that a burst of changes shares a few.
const GROUPING: Duration = Duration::from_millis(20);
/// A change dirties at least a page for its header and one for its rows.
const CHANGE_BYTES: u64 = 8 << 10;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub fn spawn(database: Arc<Database>) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(database.tier.file_name().into());
    let mut writer = Writer {
        database,
        not_before: Instant::now(),
        retry: FIRST_RETRY,
        short_of_budget: false,
        compacted_len: 0,
        writing: None,
    };
    thread.spawn(move || writer.run()).map(drop)
}

/// Opens the file with no thread, and never writes to it.
pub fn open_read_only(database: &Database) -> io::Result<()> {
    let name = database.tier.file_name();
    let backend = match File::open(database.common.directory.path(name)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            reconcile(database, Default::default());
            return Ok(());
        }
        file => OverlayFile::new(file?)?,
    };
    let unreadable = |cause: Error| io::Error::other(format!("{name}: {cause}"));
    let file = DbFile::open(backend, false).map_err(unreadable)?;
    let headers = file.headers(&database.common.codec).map_err(unreadable)?;
    reconcile(database, headers);
    *database.file.write() = Some(file);
    Ok(())
}

struct Writer {
    database: Arc<Database>,
    not_before: Instant,
    retry: Duration,
    short_of_budget: bool,
    compacted_len: u64,
    /// The file, while it is open for writing.
    writing: Option<FileId>,
}

/// What one commit writes.
struct Batch {
    changes: Vec<BucketChange>,
    removed: Vec<u64>,
}

impl Batch {
    /// Divides what the commit wrote among its changes, by their size.
    fn charge(&self, written: u64) {
        let size = |change: &BucketChange| {
            let rows = change.rows.iter();
            let costs = rows.map(|((key, _), value)| row_cost(key, value.as_deref()));
            CHANGE_BYTES + costs.sum::<u64>()
        };
        let total: u64 = self.changes.iter().map(size).sum();
        for change in &self.changes {
            if let Some(share) = &change.share {
                share.spend(written.saturating_mul(size(change)) / total, Instant::now());
            }
        }
    }
}

impl Writer {
    fn run(&mut self) {
        if let Err(cause) = self.open(false) {
            self.failed(&cause);
        }
        loop {
            let (everything, stopping) = self.wait();
            match self.write(everything, stopping) {
                Ok(()) => self.succeeded(),
                Err(cause) => self.failed(&cause),
            }
            if stopping {
                break;
            }
        }
        *self.database.file.write() = None;
        self.database.state.lock().closed = true;
        self.database.progress.send_replace(());
    }

    /// Sleeps until a write is due. Returns whether it is a whole batch, and whether it is the last.
    fn wait(&mut self) -> (bool, bool) {
        let database = &*self.database;
        let mut state = database.state.lock();
        // A write that is due goes between two scrubs.
        let mut inspected = false;
        while !state.stopping {
            if let Some(depth) = state.inspect.take_if(|_| !inspected) {
                (state.inspecting, inspected) = (true, true);
                if let Some(open) = self.writing {
                    MutexGuard::unlocked(&mut state, || scrub::inspect(database, open, depth));
                }
                state.inspecting = false;
                database.progress.send_replace(());
                continue;
            }
            inspected = false;
            let now = Instant::now();
            let mut due = if state.urgent || state.reopen {
                Some(now)
            } else {
                state.batch_due
            };
            if due.is_some_and(|due| due <= now)
                && !state.reopen
                && let Some(debt) = database.budget_debt()
                && !state.buckets.values().any(|bucket| bucket.is_exempt())
            {
                if !std::mem::replace(&mut self.short_of_budget, true) {
                    tracing::warn!(
                        "the write budget is spent; all but what a boot needs is now stored later (see --write-budget)"
                    );
                }
                due = Some(now + debt + GROUPING);
            }
            match due.map(|due| due.max(self.not_before)) {
                Some(due) if due <= now => {
                    state.urgent = false;
                    let batch = state.batch_due.take_if(|due| *due <= now).is_some();
                    return (batch || database.tier == Tier::Boot, false);
                }
                _ if state.inspect.is_some() => {}
                Some(due) => drop(database.wake_writer.wait_until(&mut state, due)),
                None => database.wake_writer.wait(&mut state),
            }
        }
        (true, true)
    }

    fn write(&mut self, everything: bool, stopping: bool) -> Result<(), Error> {
        let database = self.database.clone();
        let reopen = std::mem::take(&mut database.state.lock().reopen);
        if reopen || self.writing.is_none() {
            self.open(reopen)?;
        }
        database.common.directory.prepare()?;
        let spent = database.common.budget.spent(Instant::now());
        let Some(mut batch) = collect(&mut database.state.lock(), everything, stopping, spent)
        else {
            // Whoever waits for a bucket that has just been deferred must hear of it.
            database.progress.send_replace(());
            return Ok(());
        };
        let (began, written) = (Instant::now(), database.written_bytes.load(Relaxed));
        let result = {
            let _turn = (database.tier == Tier::Boot).then(|| database.common.boot_turn.lock());
            let file = database.file.read();
            let file = file.as_ref().ok_or(Error::DatabaseClosed);
            file.and_then(|file| {
                file.commit(&database.common.codec, &mut batch.changes, &batch.removed)
            })
        };
        database.commit_times.observe(began.elapsed());
        if let Err(cause) = result {
            let mut state = database.state.lock();
            for change in &batch.changes {
                let _ = state.edit(change.id, |bucket| {
                    bucket.durability = Some(Durability::Now)
                });
            }
            drop(state);
            // redb refuses even reads after an I/O error.
            let _ = self.open(true);
            return Err(cause);
        }
        batch.charge(database.written_bytes.load(Relaxed) - written + SYNC_COST);
        record(&mut database.state.lock(), batch);
        database.progress.send_replace(());
        self.compact_if_oversized()
    }

    fn succeeded(&mut self) {
        let now = Instant::now();
        self.retry = FIRST_RETRY;
        self.not_before = now + GROUPING;
        self.database.wrote();
        if self.short_of_budget && self.database.common.budget.is_ample(now) {
            self.short_of_budget = false;
            tracing::info!("writes are within the budget again");
        }
    }

    fn failed(&mut self, cause: &Error) {
        self.not_before = Instant::now() + self.retry;
        self.retry = (self.retry * 2).min(LAST_RETRY);
        self.database.fell_behind(&cause.to_string());
    }

    /// A file grows by doubling and keeps its high-water mark, which the quota must not pay for.
    fn compact_if_oversized(&mut self) -> Result<(), Error> {
        let database = &*self.database;
        let common = &database.common;
        let len = |tier: Tier| {
            fs::metadata(common.directory.path(tier.file_name())).map_or(0, |meta| meta.len())
        };
        let own = len(database.tier);
        let worthwhile = own > self.compacted_len.saturating_mul(3) / 2
            || own > 2 * FILE_OVERHEAD * database.payload();
        if Tier::ALL.map(len).iter().sum::<u64>() > common.quota
            && own > common.quota / 2
            && own != self.compacted_len
            && worthwhile
        {
            let result = database.file.write().as_mut().map(DbFile::compact);
            self.compacted_len = len(database.tier);
            tracing::debug!(
                file = database.tier.file_name(),
                "compacted from {own} to {} bytes",
                self.compacted_len
            );
            if let Some(Err(_)) = result {
                self.open(true)?;
            }
        }
        Ok(())
    }

    /// Opens the file for writing. Failing that, leaves it open for reading if it can.
    /// `must_reopen` says that it cannot be read as it is open now.
    fn open(&mut self, must_reopen: bool) -> Result<(), Error> {
        let database = &*self.database;
        let directory = &database.common.directory;
        self.writing = None;
        directory.ensure_owned()?;
        database.common.codec.rekey(&directory.key());
        let path = directory.path(database.tier.file_name());
        let (mut id, mut was_empty) = (None, None);
        let mut for_writing = || {
            let file = owner_only().open(&path)?;
            let found = file.metadata()?;
            if found.len() == 0 {
                directory.sync()?;
            }
            id = Some(file_id(&found));
            was_empty.get_or_insert(found.len() == 0);
            Ok::<_, Error>(BudgetedFile::new(file, database))
        };

        let backend = for_writing();
        let mut slot = database.file.write();
        if !must_reopen && slot.as_ref().is_some_and(|file| !file.writable) && backend.is_err() {
            return backend.map(drop);
        }
        *slot = None;
        let mut opened = backend.and_then(|backend| DbFile::open(backend, true));
        if let Some(damage) = opened.as_ref().err().filter(|cause| is_damage(cause)) {
            let aside = path.with_extension("damaged");
            fs::rename(&path, &aside)?;
            tracing::error!(
                "{} is damaged and will be refilled; moved it to {}: {damage}",
                path.display(),
                aside.display()
            );
            opened = for_writing().and_then(|backend| DbFile::open(backend, true));
        }
        let for_reading = || DbFile::open(OverlayFile::new(File::open(&path)?)?, false);
        let (file, result) = match opened {
            Ok(file) => (file, Ok(())),
            Err(cause) => match for_reading() {
                Ok(file) => (file, Err(cause)),
                Err(_) => return Err(cause),
            },
        };
        if was_empty == Some(true) && directory.was_used() && !database.state.lock().opened {
            tracing::error!("{} is lost and will be refilled", path.display());
        }
        reconcile(database, file.headers(&database.common.codec)?);
        self.writing = id.filter(|_| file.writable);
        *slot = Some(file);
        drop(slot);
        database.progress.send_replace(());
        result
    }
}

/// Loads the buckets of an earlier run. When the file is reopened, finds those that were lost instead.
fn reconcile(database: &Database, headers: Headers) {
    let (common, mut state) = (&database.common, database.state.lock());
    let key_id = common.codec.key_id();
    let newest = (headers.iter().filter_map(|entry| entry.1.as_ref()))
        .map(|header| (header.commit, header.spent))
        .max();
    let (commits, spent) = newest.unwrap_or_default();
    state.commits = state.commits.max(commits);
    state.scrub_error = None;

    let mut lost = state.lost(&headers);
    if !lost.is_empty() {
        tracing::error!(
            file = database.tier.file_name(),
            "{} stored entries are lost to damage; they will be refilled",
            lost.len()
        );
    }
    // These were sealed while the stored key could not be read.
    lost.extend(state.ids(&|_, bucket| bucket.header.key_id.is_some_and(|id| id != key_id)));
    lost.iter().for_each(|&id| state.remove(id));
    if !lost.is_empty() {
        common.losses.send_replace(());
        common.recoveries.send_replace(());
    }
    if std::mem::replace(&mut state.opened, true) {
        for id in state.leftovers(&headers) {
            state.removed.push(id);
            state.schedule(Durability::Now);
        }
        return;
    }
    common.budget.resume(spent, Instant::now());
    let mut unreadable = 0;
    for (id, header) in headers {
        match header.filter(|header| header.key_id.is_none_or(|id| id == key_id)) {
            Some(header) if header.meta.is_some() && !state.cleared => {
                state.insert(id, BucketState::found(header))
            }
            header => {
                unreadable += usize::from(header.is_none());
                state.removed.push(id);
                state.schedule(Durability::Batch);
            }
        }
    }
    if unreadable > 0 {
        tracing::error!(
            file = database.tier.file_name(),
            "{unreadable} stored entries are damaged or their key is lost; they will be refilled"
        );
    }
}

/// Gathers a commit, unless nothing calls for one.
fn collect(
    state: &mut DatabaseState,
    everything: bool,
    stopping: bool,
    spent: u64,
) -> Option<Batch> {
    // What goes into a commit, and what is reason enough for one.
    let (included, reason) = match (everything, stopping) {
        (true, true) => (Durability::Whenever, Durability::Whenever),
        (true, false) => (Durability::Whenever, Durability::Batch),
        (false, _) => (Durability::Now, Durability::Now),
    };
    state.update_deferred();
    let may_go = |bucket: &BucketState| stopping || !bucket.deferred;
    let calls_for_it = |bucket: &BucketState| may_go(bucket) && bucket.durability >= Some(reason);
    if state.removed.is_empty() && !state.buckets.values().any(|bucket| calls_for_it(bucket)) {
        return None;
    }
    state.commits += 1;
    let mut changes = Vec::new();
    for (&id, bucket) in &mut state.buckets {
        let sweep = bucket.needs_sweep();
        if !may_go(bucket) || (bucket.durability < Some(included) && !(sweep && everything)) {
            continue;
        }
        (bucket.durability, bucket.maybe_on_flash) = (None, true);
        let pending = bucket.pending.iter();
        changes.push(BucketChange {
            id,
            header: BucketHeader {
                commit: state.commits,
                spent,
                ..bucket.header.clone()
            },
            visible: bucket.visible_revisions(),
            sample: bucket.sample.clone(),
            rows: Vec::from_iter(pending.map(|(row, value)| (row.clone(), value.clone()))),
            sweep,
            superseded: bucket.superseded.clone(),
            edits: bucket.edits,
            share: bucket.share.clone(),
        });
    }
    let removed = state.removed.clone();
    Some(Batch { changes, removed })
}

/// Forgets what a commit has put on flash. The buckets may have changed again meanwhile.
fn record(state: &mut DatabaseState, batch: Batch) {
    state.revision += 1;
    state.removed.drain(..batch.removed.len());
    for change in batch.changes {
        let _ = state.edit(change.id, |bucket| {
            for (row, written) in &change.rows {
                if bucket.pending.get(row) == Some(written) {
                    bucket.drop_pending(row);
                }
            }
            let (before, after) = (&change.visible.void, &change.header.void);
            let swept = |seq: &u64| before.contains(seq) && !after.contains(seq);
            bucket.header.void.retain(|seq| !swept(seq));
            bucket.header.garbage = change.header.garbage;
            bucket.superseded = change.superseded;
            bucket.header.bytes = change.header.bytes;
            bucket.header.commit = change.header.commit;
            bucket.saved = change.edits;
            bucket.published_on_flash = change.header.meta.is_some();
            bucket.flash_seq = Some(change.header.seq);
        });
    }
}
