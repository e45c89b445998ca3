//! The storage backends through which redb reads and writes its files.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::database::Database;
use super::{Common, Tier};

/// The most that the bulk file leaves unsynced. A boot commit may have to wait for that much.
const BULK_STRIDE: u64 = 512 << 10;
/// About what a journalling file system adds to a sync.
pub const SYNC_COST: u64 = 16 << 10;
/// How often ext4 commits its journal by itself.
const JOURNAL_INTERVAL: Duration = Duration::from_secs(5);

/// A file whose writes are charged to the budget.
pub struct BudgetedFile {
    file: File,
    tier: Tier,
    common: Arc<Common>,
    unsynced: AtomicU64,
    written: Arc<AtomicU64>,
    /// The least time between two charges of [`SYNC_COST`], and when the next is due.
    journal_interval: Duration,
    journal_due: Mutex<Instant>,
}

impl BudgetedFile {
    pub fn new(file: File, database: &Database) -> Self {
        Self {
            file,
            tier: database.tier,
            common: database.common.clone(),
            written: database.written_bytes.clone(),
            unsynced: AtomicU64::new(0),
            journal_interval: Duration::ZERO,
            journal_due: Mutex::new(Instant::now()),
        }
    }

    /// For a file whose blocks are only overwritten from now on. Its syncs force no commit of the journal,
    /// which has only the file's time of change to record.
    pub fn allocated(self) -> Self {
        Self {
            journal_interval: JOURNAL_INTERVAL,
            ..self
        }
    }

    fn journal_cost(&self, now: Instant) -> u64 {
        let mut due = self.journal_due.lock();
        if now < *due {
            return 0;
        }
        *due = now + self.journal_interval;
        SYNC_COST
    }
}

impl fmt::Debug for BudgetedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.tier.file_name())
    }
}

impl StorageBackend for BudgetedFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.file.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.file.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        if self.tier == Tier::Bulk {
            drop(self.common.boot_turn.try_lock_for(super::database::STALL));
        }
        let (written, now) = (self.unsynced.swap(0, Relaxed), Instant::now());
        self.common
            .budget
            .spend(written + self.journal_cost(now), now);
        Ok(self.file.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.file.write_all_at(data, offset)?;
        self.written.fetch_add(data.len() as u64, Relaxed);
        let unsynced = self.unsynced.fetch_add(data.len() as u64, Relaxed);
        if self.tier == Tier::Bulk && unsynced >= BULK_STRIDE {
            self.sync_data()?;
        }
        Ok(())
    }
}

/// A file that cannot be written, as on a card that turned read-only. Opening after a power cut
/// takes a few writes for the repair, which are kept in memory here.
#[derive(Debug)]
pub struct OverlayFile {
    file: File,
    file_len: u64,
    len: AtomicU64,
    writes: Mutex<Vec<(u64, Vec<u8>)>>,
}

impl OverlayFile {
    pub fn new(file: File) -> std::io::Result<Self> {
        let file_len = file.metadata()?.len();
        Ok(Self {
            file,
            file_len,
            len: file_len.into(),
            writes: Mutex::default(),
        })
    }
}

impl StorageBackend for OverlayFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.len.load(Relaxed))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let end = offset + out.len() as u64;
        let (on_file, beyond) =
            out.split_at_mut((self.file_len.clamp(offset, end) - offset) as usize);
        self.file.read_exact_at(on_file, offset)?;
        beyond.fill(0);
        for (at, data) in self.writes.lock().iter() {
            let (from, to) = (offset.max(*at), end.min(at + data.len() as u64));
            if from < to {
                out[(from - offset) as usize..(to - offset) as usize]
                    .copy_from_slice(&data[(from - at) as usize..(to - at) as usize]);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.len.store(len, Relaxed);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.writes.lock().push((offset, data.to_vec()));
        Ok(())
    }
}
