//! The thread that opens a database's file, writes to it, and keeps trying when the disk is bad.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use redb::Error;

use super::backend::{BudgetedFile, OverlayFile, SYNC_COST};
use super::batch::{Batch, Scope};
use super::database::{BucketState, Database, Durability};
use super::directory::owner_only;
use super::file::{DbFile, Headers, is_damage};
use super::scrub::{self, FileId, ScrubDepth, file_id};
use super::wal::{CHECKPOINT_INTERVAL, Recovered, Wal};
use super::{FILE_OVERHEAD, Tier, backlog};

/// Commits are at least this far apart, so that a burst of changes shares a few.
const GROUPING: Duration = Duration::from_millis(20);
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
        wal: None,
    };
    thread.spawn(move || writer.run()).map(drop)
}

/// Opens the file with no thread, and never writes to it.
pub fn open_read_only(database: &Database) -> io::Result<()> {
    let name = database.tier.file_name();
    let backend = match File::open(database.common.directory.path(name)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            reconcile(database, Headers::new(), Recovered::default());
            return Ok(());
        }
        file => OverlayFile::new(file?)?,
    };
    let unreadable = |cause: Error| io::Error::other(format!("{name}: {cause}"));
    let file = DbFile::open(backend, false).map_err(unreadable)?;
    let headers = file.headers(&database.common.codec).map_err(unreadable)?;
    let recovered = match database.tier {
        Tier::Boot => Wal::open(database, &file).map_err(unreadable)?.1,
        Tier::Bulk => Recovered::default(),
    };
    reconcile(database, headers, recovered);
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
    /// The boot file's, once it has been read.
    wal: Option<Wal>,
}

impl Writer {
    fn run(&mut self) {
        if let Err(cause) = self.open(false) {
            self.failed(&cause);
        }
        loop {
            let scope = self.wait();
            match self.write(scope) {
                Ok(()) => self.succeeded(),
                Err(cause) => self.failed(&cause),
            }
            if scope == Scope::Last {
                break;
            }
        }
        *self.database.file.write() = None;
        self.database.state.lock().closed = true;
        self.database.progress.send_replace(());
    }

    /// Sleeps until a write is due.
    fn wait(&mut self) -> Scope {
        let database = &*self.database;
        let mut state = database.state.lock();
        // A write that is due goes between two scrubs.
        let mut inspected = false;
        while !state.stopping {
            if let Some(depth) = state.inspect.take_if(|_| !inspected) {
                (state.inspecting, inspected) = (true, true);
                if let Some(open) = self.writing {
                    let is_in_place = MutexGuard::unlocked(&mut state, || {
                        scrub::inspect(database, open, depth);
                        self.wal.as_mut().is_none_or(|wal| wal.scrub(database))
                    });
                    // Memory has all that the log has, so a checkpoint mends any damage to it.
                    if depth == ScrubDepth::Thorough || !is_in_place {
                        state.checkpoint_due = state.checkpoint_due.map(|_| Instant::now());
                    }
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
                state
                    .batch_due
                    .into_iter()
                    .chain(state.checkpoint_due)
                    .min()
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
                    let checkpoint = state.checkpoint_due.take_if(|due| *due <= now).is_some();
                    return match &self.wal {
                        Some(wal) if wal.is_open() && !checkpoint => Scope::Log,
                        _ if batch || database.tier == Tier::Boot => Scope::Due,
                        _ => Scope::Urgent,
                    };
                }
                _ if state.inspect.is_some() => {}
                _ if backlog::has_grown(database.tier, &state) => {
                    MutexGuard::unlocked(&mut state, || backlog::shrink(database));
                }
                Some(due) => drop(database.wake_writer.wait_until(&mut state, due)),
                None => database.wake_writer.wait(&mut state),
            }
        }
        Scope::Last
    }

    fn write(&mut self, mut scope: Scope) -> Result<(), Error> {
        let database = self.database.clone();
        let reopen = std::mem::take(&mut database.state.lock().reopen);
        if reopen || self.writing.is_none() {
            self.open(reopen)?;
            // The file may not be the one that the log continues.
            if scope == Scope::Log {
                scope = Scope::Due;
            }
        }
        database.common.directory.prepare()?;
        let spent = database.common.budget.spent(Instant::now());
        let Some(mut batch) = Batch::collect(&mut database.state.lock(), scope, spent) else {
            // Whoever waits for a bucket that has just been deferred must hear of it.
            database.progress.send_replace(());
            return Ok(());
        };
        let (began, written) = (Instant::now(), database.written_bytes.load(Relaxed));
        let turn = (database.tier == Tier::Boot).then(|| database.common.boot_turn.lock());
        let result = match &mut self.wal {
            Some(wal) if scope == Scope::Log => Ok(wal.append(&database, &batch)),
            _ => self.commit(&mut batch).map(|()| true),
        };
        drop(turn);
        if !matches!(result, Ok(true)) {
            batch.put_back(&mut database.state.lock());
            // redb refuses even reads after an I/O error.
            result.inspect_err(|_| _ = self.open(true))?;
            return self.write(Scope::Due);
        }
        database.commit_times.observe(began.elapsed());
        batch.charge(database.written_bytes.load(Relaxed) - written + SYNC_COST);
        let mut state = database.state.lock();
        batch.record(&mut state);
        state.checkpoint_due = match scope {
            Scope::Log => state.checkpoint_due.or(Some(began + CHECKPOINT_INTERVAL)),
            // One that was asked for meanwhile stands.
            _ => state.checkpoint_due.filter(|due| *due <= Instant::now()),
        };
        drop(state);
        database.progress.send_replace(());
        if scope == Scope::Log {
            return Ok(());
        }
        if let Some(wal) = self.wal.as_mut().filter(|_| scope != Scope::Last) {
            wal.restart(&database);
        }
        self.compact_if_oversized()
    }

    fn commit(&mut self, batch: &mut Batch) -> Result<(), Error> {
        let checkpoint = (self.wal.as_mut()).map(|wal| wal.next_checkpoint(&self.database));
        let file = self.database.file.read();
        let file = file.as_ref().ok_or(Error::DatabaseClosed)?;
        file.commit(&self.database.common.codec, batch, checkpoint)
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
        self.wal.iter_mut().for_each(Wal::close);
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
        self.wal.iter_mut().for_each(Wal::close);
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
        let headers = file.headers(&database.common.codec)?;
        let mut recovered = Recovered::default();
        if database.tier == Tier::Boot && self.wal.is_none() {
            let wal;
            (wal, recovered) = Wal::open(database, &file)?;
            self.wal = Some(wal);
        }
        reconcile(database, headers, recovered);
        self.writing = id.filter(|_| file.writable);
        *slot = Some(file);
        drop(slot);
        database.progress.send_replace(());
        result
    }
}

/// Loads the buckets of an earlier run. When the file is reopened, finds those that were lost instead.
fn reconcile(database: &Database, headers: Headers, recovered: Recovered) {
    let (common, mut state) = (&database.common, database.state.lock());
    let key_id = common.codec.key_id();
    let newest = (headers.iter().filter_map(|entry| entry.1.as_ref()))
        .chain(recovered.headers())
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
    if !recovered.is_empty() {
        state.schedule(Durability::Batch);
    }
    let found = headers
        .into_iter()
        .map(|(id, it)| (id, it.map(BucketState::found)));
    let mut found = BTreeMap::from_iter(found);
    recovered.apply(&mut found);
    let mut unreadable = 0;
    for (id, bucket) in found {
        match bucket.filter(|it| it.header.key_id.is_none_or(|id| id == key_id)) {
            Some(bucket) if bucket.header.meta.is_some() && !state.cleared => {
                state.insert(id, bucket)
            }
            bucket => {
                unreadable += usize::from(bucket.is_none());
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
