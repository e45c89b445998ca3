//! The values with which the agent last worked, kept for a start at which the files have mistakes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf, absolute};

use super::Setting;

/// This file is in the root directory. It may hold a bootstrap token.
const FILE: &str = "last-good.json";
/// This symlink leads from the unit's state directory to the root directory, if the two differ.
const LINK: &str = "root-dir";

pub struct LastGood {
    pub settings: Vec<Setting>,
    pub root: PathBuf,
    /// The unit's state directory, which does not depend on any config file.
    pub state: Option<PathBuf>,
}

impl LastGood {
    /// `None` if no agent has worked in these directories.
    pub fn find(state: Option<&Path>, root: &Path) -> io::Result<Option<Vec<Setting>>> {
        let linked = state.map(|state| state.join(LINK));
        for root in [linked.as_deref(), state, Some(root)].into_iter().flatten() {
            match fs::read(root.join(FILE)) {
                Err(cause) if is_absence(&cause) => {}
                json => return Ok(Some(serde_json::from_slice(&json?)?)),
            }
        }
        Ok(None)
    }

    /// Writes only what has changed.
    pub(super) fn save(&self) -> io::Result<()> {
        let (path, json) = (self.root.join(FILE), serde_json::to_vec(&self.settings)?);
        if !fs::read(&path).is_ok_and(|stored| stored == json) {
            replace(&path, |staged| {
                let mut options = File::options();
                options.write(true).create_new(true).mode(0o600);
                let mut file = options.open(staged)?;
                file.write_all(&json)?;
                file.sync_all()
            })?;
        }
        let Some(state) = &self.state else {
            return Ok(());
        };
        let (link, root) = (state.join(LINK), absolute(&self.root)?);
        let wanted = (fs::canonicalize(state)? != fs::canonicalize(&root)?).then_some(root);
        match wanted {
            wanted if wanted == fs::read_link(&link).ok() => Ok(()),
            Some(root) => replace(&link, |staged| symlink(root, staged)),
            None => fs::remove_file(link),
        }
    }
}

fn is_absence(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// After a power cut, `path` is the old one or the new.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let staged = path.with_added_extension("new");
    let _ = fs::remove_file(&staged);
    make(&staged)?;
    fs::rename(staged, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
