//! The boot file's write-ahead log.
//!
//! kubelet waits while a pod's change goes to flash, and the smallest commit of redb's writes ten pages. So a small
//! commit is one block here instead, and its rows stay in memory. A *checkpoint* is a commit to the database file
//! that holds all that was logged, after which the log begins again at its start.

mod frame;
mod replay;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use redb::{Error, StorageBackend};

use super::backend::BudgetedFile;
use super::batch::Batch;

use super::database::Database;
use super::directory::{Directory, owner_only};
use super::file::{DbFile, row_key};
use crate::host::files;
use frame::Frame;

pub use frame::Base;
pub use replay::Recovered;

pub const FILE_NAME: &str = "boot.wal";
/// The longest that a change is only in the log.
pub const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(600);
const LOG_BYTES: u64 = 256 << 10;
/// A larger commit would gain too little from being written twice.
const MAX_FRAME_BYTES: u64 = 64 << 10;
/// How long all commits go to the database file after the log has failed, and after an upgrade from format 1.
/// A boot loader may give a new OS image up after a power cut, and the older release would not read the log.
const PROBATION: Duration = Duration::from_secs(3600);

pub struct Wal {
    not_before: Instant,
    /// The number of the last checkpoint.
    checkpoint: u64,
    /// `None` until this run has made a checkpoint, so that nothing is appended behind a torn frame.
    position: Option<Position>,
}

struct Position {
    file: BudgetedFile,
    base: Base,
    end: u64,
    /// Where the last frame is, and how it begins.
    last: Option<(u64, Vec<u8>)>,
}

impl Wal {
    /// Returns it with what the last run left in it.
    pub fn open(database: &Database, file: &DbFile) -> Result<(Self, Recovered), Error> {
        let directory = &database.common.directory;
        let (base, log) = (file.base()?, files::read(&directory.path(FILE_NAME))?);
        let log = log.unwrap_or_default();
        let contents = frame::read(&log, base);
        let is_cut_short = directory.has_wal() && (log.len() as u64) < LOG_BYTES;
        // A file with no checkpoint is new, and its loss is reported by itself.
        if base.checkpoint > 0 && (contents.has_gap || is_cut_short) {
            tracing::error!("{FILE_NAME} is damaged, and the last changes may be lost");
            database.common.lag.lost_earlier_changes();
        }
        let is_upgrade = directory.was_used() && !directory.has_wal();
        let wal = Self {
            not_before: Instant::now() + PROBATION * is_upgrade.into(),
            checkpoint: base.checkpoint.max(contents.last_checkpoint),
            position: None,
        };
        Ok((
            wal,
            Recovered::of(&contents.entries, &database.common.codec)?,
        ))
    }

    /// Ends the appending, and returns the number for the checkpoint that must come first.
    pub fn next_checkpoint(&mut self, database: &Database) -> u64 {
        // The checkpoint would mend it without a word.
        self.scrub(database);
        self.close();
        self.checkpoint += 1;
        self.checkpoint
    }

    pub fn close(&mut self) {
        self.position = None;
    }

    pub fn is_open(&self) -> bool {
        self.position.is_some()
    }

    /// Begins again after a checkpoint.
    pub fn restart(&mut self, database: &Database) {
        if Instant::now() >= self.not_before {
            let started = Position::start(database);
            self.position = started.inspect_err(|cause| self.failed(cause)).ok();
        }
    }

    /// Returns whether the batch is on flash. If not, it needs a checkpoint.
    pub fn append(&mut self, database: &Database, batch: &Batch) -> bool {
        let Some(position) = &mut self.position else {
            return false;
        };
        let appended = position.append(database, batch);
        appended.unwrap_or_else(|cause| {
            self.failed(&cause);
            false
        })
    }

    /// Returns whether a boot would find its last frame, as far as one look at the page cache tells. If not, it
    /// needs a checkpoint, which mends it from memory.
    pub fn scrub(&mut self, database: &Database) -> bool {
        let Some(position) = &self.position else {
            return true;
        };
        match position.is_in_place(&database.common.directory) {
            Ok(true) => return true,
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return false,
            _ => tracing::error!("{FILE_NAME} is damaged, and will be written again"),
        }
        match position.last {
            Some(_) => self.close(),
            None => self.restart(database),
        }
        false
    }

    fn failed(&mut self, cause: &Error) {
        tracing::warn!("cannot write {FILE_NAME}, so changes cost more flash for an hour: {cause}");
        self.not_before = Instant::now() + PROBATION;
        self.close();
    }
}

impl Position {
    fn start(database: &Database) -> Result<Self, Error> {
        let base = (database.file.read().as_ref().ok_or(Error::DatabaseClosed)?).base()?;
        Ok(Self {
            file: allocate(database)?,
            base,
            end: 0,
            last: None,
        })
    }

    fn is_in_place(&self, directory: &Directory) -> io::Result<bool> {
        let file = File::open(directory.path(FILE_NAME))?;
        if file.metadata()?.len() < LOG_BYTES {
            return Ok(false);
        }
        let Some((at, start)) = &self.last else {
            return Ok(true);
        };
        let mut found = vec![0; start.len()];
        file.read_exact_at(&mut found, *at)?;
        Ok(found == *start)
    }

    fn append(&mut self, database: &Database, batch: &Batch) -> Result<bool, Error> {
        let room = MAX_FRAME_BYTES.min(LOG_BYTES - self.end);
        if batch.size() > room {
            return Ok(false);
        }
        let frame = self.encode(database, batch)?;
        if frame.len() as u64 > room {
            return Ok(false);
        }
        self.file.write(self.end, &frame)?;
        self.file.sync_data()?;
        self.last = Some((self.end, frame[..64].into()));
        self.end += frame.len() as u64;
        Ok(true)
    }

    fn encode(&self, database: &Database, batch: &Batch) -> io::Result<Vec<u8>> {
        let mut frame = Frame::new(self.base);
        for id in &batch.removed {
            frame.push(&id.to_be_bytes(), &[]);
        }
        for change in &batch.changes {
            let header = change.encoded_header(&database.common.codec)?;
            frame.push(&change.id.to_be_bytes(), &header);
        }
        for (id, (key, seq), value) in batch.rows() {
            frame.push(&row_key(id, key, *seq), value.unwrap_or_default());
        }
        Ok(frame.finish())
    }
}

/// Opens the log with all its blocks written, so that a sync has no metadata to write.
fn allocate(database: &Database) -> Result<BudgetedFile, Error> {
    const ZEROS: usize = 16 << 10;
    let directory = &database.common.directory;
    let file = BudgetedFile::new(owner_only().open(directory.path(FILE_NAME))?, database);
    if file.len()? < LOG_BYTES {
        for at in (0..LOG_BYTES).step_by(ZEROS) {
            file.write(at, &[0; ZEROS])?;
        }
        file.sync_data()?;
        directory.sync()?;
    }
    directory.note_wal()?;
    Ok(file.allocated())
}
