//! Looks for damage under a running agent, which would otherwise show only at the next boot.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use redb::Error;

use super::backend::OverlayFile;
use super::database::Database;
use super::file::{DbFile, is_damage};
use super::{Store, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScrubDepth {
    /// Checks that the files still exist, and that the key and the manifest are right.
    Quick,
    /// Also checks that a boot would find everything that was committed.
    Thorough,
}

#[derive(Clone)]
pub enum ScrubError {
    Damaged(String),
    /// An I/O error, which may be temporary.
    Unreadable(String),
}

/// A device and an inode, which tell a file from another that has taken its name.
pub type FileId = (u64, u64);

pub fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

impl Store {
    /// Scrubs both files. Errors are logged, and show in [`Store::problem`]. It hangs if the disk does.
    pub async fn scrub(&self, depth: ScrubDepth) {
        for database in &self.databases {
            database.signal(|state| state.inspect = state.inspect.max(Some(depth)));
        }
        for database in &self.databases {
            database
                .wait_until(|state| state.inspect.is_none() && !state.inspecting)
                .await;
        }
    }

    /// Discards the files that were found damaged. Call it only when they can be refilled: until then, their
    /// intact pages are worth more than an empty file.
    pub fn discard_damaged(&self) {
        for database in &self.databases {
            let found = database.state.lock().scrub_error.clone();
            if let Some(ScrubError::Damaged(_)) = found {
                database.signal(|state| state.reopen = true);
            }
        }
    }

    pub(super) fn scrub_error(&self) -> Option<String> {
        self.databases.iter().find_map(|database| {
            let (ScrubError::Damaged(scrub_error) | ScrubError::Unreadable(scrub_error)) =
                database.state.lock().scrub_error.clone()?;
            Some(scrub_error)
        })
    }
}

/// Runs on the writer's thread, so that no commit is under way. `open` is the file that it writes.
pub fn inspect(database: &Database, open: FileId, depth: ScrubDepth) {
    if database.tier == Tier::Boot && database.common.directory.find_damage() {
        database.flush_now();
    }
    let earlier = database.state.lock().scrub_error.clone();
    let depth = match earlier {
        Some(ScrubError::Damaged(_)) => return,
        Some(ScrubError::Unreadable(_)) => ScrubDepth::Thorough,
        None => depth,
    };
    let name = database.tier.file_name();
    let scrub_error = check(database, open, depth).err().map(|cause| {
        if is_damage(&cause) {
            ScrubError::Damaged(format!("{name} is damaged: {cause}"))
        } else {
            ScrubError::Unreadable(format!("{name} cannot be read: {cause}"))
        }
    });
    match (&scrub_error, earlier) {
        (Some(ScrubError::Damaged(scrub_error)), _) => {
            tracing::error!("{scrub_error}; it will be refilled once the link works")
        }
        (Some(ScrubError::Unreadable(scrub_error)), None) => tracing::error!("{scrub_error}"),
        _ => {}
    }
    database.state.lock().scrub_error = scrub_error;
}

fn check(database: &Database, open: FileId, depth: ScrubDepth) -> Result<(), Error> {
    let damaged = |how: &str| Err(Error::Corrupted(how.into()));
    let path = database.common.directory.path(database.tier.file_name());
    match fs::metadata(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return damaged("it was removed"),
        Ok(found) if file_id(&found) != open => return damaged("it was replaced"),
        Ok(_) => {}
        Err(cause) => return Err(cause.into()),
    }
    if depth == ScrubDepth::Quick {
        return Ok(());
    }
    let file = File::open(&path)?;
    if database.tier == Tier::Boot {
        // Drop the page cache, which would hide damage that a boot would read from flash.
        let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
    let headers = DbFile::open(OverlayFile::new(file)?, false)?.headers(&database.common.codec)?;
    let state = database.state.lock();
    if state.lost(&headers).is_empty() && state.leftovers(&headers).is_empty() {
        Ok(())
    } else {
        damaged("it lacks the latest commits")
    }
}
