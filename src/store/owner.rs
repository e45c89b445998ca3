//! Handles a root directory that is started under another node's name. The store and the CA that pods trust
//! belong to one node, so they are moved away together, and restored together.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::host::files;

/// The CA's file. It lies beside the store, so that it outlives one that is deleted.
pub const POD_AUTHORITY: &str = "pod-ca.pem";
/// Names the CA's node, for when no manifest does.
const NAME: &str = "pod-ca.pem.owner";
/// During a swap, the outgoing store is parked under this name inside the incoming one.
const LEAVING: &str = "leaving";

/// What happens to another owner's store. The cause may be only a mistyped name, so the last useful store is
/// kept as `store.previous`.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposal {
    /// It replaces the previous one.
    MoveAside,
    /// It changes places with the previous one, which is ours.
    Swap,
    /// It has never been online, and the previous one has.
    Discard,
}

impl Disposal {
    pub fn clear(self, dir: &Path, owner: &str) -> io::Result<()> {
        let previous = previous(dir);
        let shown = previous.display();
        let outcome = match self {
            Self::MoveAside => {
                remove(&previous)?;
                fs::rename(dir, &previous)?;
                format!("moved it to {shown} and starting empty")
            }
            Self::Swap => {
                remove(&previous.join(LEAVING))?;
                fs::rename(dir, previous.join(LEAVING))?;
                fs::rename(&previous, dir)?;
                fs::rename(dir.join(LEAVING), &previous)?;
                format!("exchanged it for this node's own, which was in {shown}")
            }
            Self::Discard => {
                remove(dir)?;
                "it has never been online, so removed it and starting empty".into()
            }
        };
        tracing::error!("the store belongs to {owner}; {outcome}");
        files::sync_directory(dir.parent().unwrap_or(dir))
    }
}

pub fn previous(dir: &Path) -> PathBuf {
    dir.with_extension("previous")
}

pub fn recorded_node(root: &Path) -> io::Result<Option<String>> {
    let name = files::read(&root.join(NAME))?;
    Ok(name.and_then(|name| String::from_utf8(name).ok()))
}

/// Puts the CA into the store that is about to leave.
pub fn pack_authority(root: &Path, dir: &Path) -> io::Result<()> {
    files::make_directory(dir)?;
    move_authority(root, dir)
}

/// Takes the CA out of a store that has come back, and records whose it is.
pub fn unpack_authority(root: &Path, dir: &Path, node: &str) -> io::Result<()> {
    move_authority(dir, root)?;
    if recorded_node(root)?.as_deref() != Some(node) {
        files::replace(&root.join(NAME), node.as_bytes())?;
    }
    Ok(())
}

fn move_authority(from: &Path, to: &Path) -> io::Result<()> {
    if from.join(POD_AUTHORITY).try_exists()? {
        fs::rename(from.join(POD_AUTHORITY), to.join(POD_AUTHORITY))?;
        files::sync_directory(to)?;
        files::sync_directory(from)?;
    }
    Ok(())
}

fn remove(dir: &Path) -> io::Result<()> {
    match fs::remove_dir_all(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
