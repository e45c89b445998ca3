//! Atomic writes of small files. The temporary name is fixed, where tempfile's is random, so that repeated
//! power cuts leave no pile of files behind.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// `None` only if there is no such file. One that cannot be read just now must not be taken for lost.
pub fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(content) => Ok(Some(content)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(io::Error::new(
            cause.kind(),
            format!("cannot read {}: {cause}", path.display()),
        )),
    }
}

/// Afterwards the file has the old content or the new, and only its owner can read it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_through(&path.with_added_extension("new"), path, content)
}

/// Like [`replace`], but the caller names the temporary file.
pub fn replace_through(staged: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(staged)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(staged, path)?;
    sync_directory(path.parent().unwrap_or(path))
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Creates a directory and its parents, with access for the owner only.
pub fn make_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
}
