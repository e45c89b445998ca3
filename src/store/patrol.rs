//! Looks for damage under a running agent, which would otherwise show only at the next boot.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use redb::Error;

use super::file::{DbFile, is_damage};
use super::medium::Shadowed;
use super::shelf::Shelf;
use super::{Store, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// That the files are still there, and the small ones are right.
    Glance,
    /// Also that a boot would find in them all that was committed.
    Thorough,
}

#[derive(Clone)]
pub enum Flaw {
    Damaged(String),
    /// That may pass.
    Unreadable(String),
}

/// Tells a file from one that has taken its name.
pub type FileId = (u64, u64);

pub fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

impl Store {
    /// What it finds is logged, and shows in [`Store::trouble`]. On a disk that hangs, so does this.
    pub async fn inspect(&self, depth: Depth) {
        for shelf in &self.shelves {
            shelf.signal(|state| state.inspect = state.inspect.max(Some(depth)));
        }
        for shelf in &self.shelves {
            shelf
                .wait_until(|state| state.inspect.is_none() && !state.inspecting)
                .await;
        }
    }

    /// Gives up the files that were found damaged. That is for when they can be refilled: until
    /// then, the pages that are intact are worth more than an empty file.
    pub fn mend(&self) {
        for shelf in &self.shelves {
            if matches!(shelf.state.lock().flaw, Some(Flaw::Damaged(_))) {
                shelf.signal(|state| state.reopen = true);
            }
        }
    }

    pub(super) fn flaw(&self) -> Option<String> {
        self.shelves.iter().find_map(|shelf| {
            let (Flaw::Damaged(flaw) | Flaw::Unreadable(flaw)) = shelf.state.lock().flaw.clone()?;
            Some(flaw)
        })
    }
}

/// Runs on the writer's thread, so that no commit is under way. `open` is the file that it writes.
pub fn inspect(shelf: &Shelf, open: FileId, depth: Depth) {
    if shelf.tier == Tier::Boot && shelf.common.home.find_damage() {
        shelf.flush_now();
    }
    let earlier = shelf.state.lock().flaw.clone();
    let depth = match earlier {
        Some(Flaw::Damaged(_)) => return,
        Some(Flaw::Unreadable(_)) => Depth::Thorough,
        None => depth,
    };
    let name = shelf.tier.file_name();
    let flaw = check(shelf, open, depth).err().map(|cause| {
        if is_damage(&cause) {
            Flaw::Damaged(format!("{name} is damaged: {cause}"))
        } else {
            Flaw::Unreadable(format!("{name} cannot be read: {cause}"))
        }
    });
    match (&flaw, earlier) {
        (Some(Flaw::Damaged(flaw)), _) => {
            tracing::error!("{flaw}; it will be refilled once the link works")
        }
        (Some(Flaw::Unreadable(flaw)), None) => tracing::error!("{flaw}"),
        _ => {}
    }
    shelf.state.lock().flaw = flaw;
}

fn check(shelf: &Shelf, open: FileId, depth: Depth) -> Result<(), Error> {
    let damaged = |how: &str| Err(Error::Corrupted(how.into()));
    let path = shelf.common.home.path(shelf.tier.file_name());
    match fs::metadata(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return damaged("it was removed"),
        Ok(found) if file_id(&found) != open => return damaged("it was replaced"),
        Ok(_) => {}
        Err(cause) => return Err(cause.into()),
    }
    if depth == Depth::Glance {
        return Ok(());
    }
    let file = File::open(&path)?;
    if shelf.tier == Tier::Boot {
        // A boot reads the flash, whose rot the kernel's cache would hide.
        let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
    let headers = DbFile::open(Shadowed::new(file)?, false)?.headers(&shelf.common.codec)?;
    let state = shelf.state.lock();
    if state.lost(&headers).is_empty() && state.strays(&headers).is_empty() {
        Ok(())
    } else {
        damaged("it lacks the latest commits")
    }
}
