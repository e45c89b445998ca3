//! The store's directory: who may use it, whose it is, and its small files.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use super::codec::Key;
use crate::host::files;

/// The format that this release writes, and the newest that it reads.
const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const KEY: &str = "key";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot use {} as --root-dir: {cause}", path.display())]
    Directory { path: PathBuf, cause: io::Error },
    #[error("another holdfast is using {}; stop it, or give this one its own --root-dir", .0.display())]
    InUse(PathBuf),
    #[error("cannot start the store's thread: {0}")]
    Thread(io::Error),
    #[error("the kernel gives no random bytes for the store's key")]
    Random,
}

/// What tells one cluster from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterMarks {
    /// The UID of the Service `default/kubernetes`.
    pub service_uid: Option<String>,
    pub node_uid: Option<String>,
    /// Fingerprints of the trusted CA certificates.
    pub authorities: Vec<String>,
    pub servers: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    format: u32,
    /// OS images roll back, so a format that only adds things leaves this where it is.
    oldest_reader: u32,
    #[serde(default)]
    node: String,
    /// The CRC-32 of `node`. Without it, one flipped bit would make the store another node's.
    node_check: Option<u32>,
    #[serde(default)]
    cluster: ClusterMarks,
}

impl Manifest {
    fn is_plausible(&self) -> bool {
        let check = crc32fast::hash(self.node.as_bytes());
        let is_named = self.node_check.is_none_or(|stored| stored == check);
        // What a later format makes of the name is its own affair.
        self.oldest_reader <= self.format && (is_named || self.oldest_reader > FORMAT)
    }
}

#[derive(Default)]
struct Unsaved {
    key: bool,
    manifest: bool,
}

pub struct Home {
    root: PathBuf,
    dir: PathBuf,
    key: Key,
    /// Why the files must be left alone, if they must.
    off_limits: Option<String>,
    /// With whether it changed since `prepare` last looked. Never locked across disk I/O.
    manifest: Mutex<(Manifest, bool)>,
    unsaved: Mutex<Unsaved>,
    lock: Mutex<Option<File>>,
}

impl Home {
    /// Fails only for what an operator must put right. A full or read-only disk is left to
    /// [`Home::prepare`], so that an online node works on it.
    pub fn claim(root: &Path, node: &str) -> Result<Self, OpenError> {
        let dir = dir_in(root);
        let lock = match lock(root).and_then(|lock| make_dir(&dir).map(|()| lock)) {
            Ok(lock) => Some(lock),
            Err(cause) => match cause.kind() {
                ErrorKind::WouldBlock => return Err(OpenError::InUse(root.into())),
                ErrorKind::PermissionDenied
                | ErrorKind::NotADirectory
                | ErrorKind::AlreadyExists => {
                    return Err(OpenError::Directory {
                        path: root.into(),
                        cause,
                    });
                }
                _ => None,
            },
        };

        let mut stored = read_manifest(&dir).map_err(|cause| OpenError::Directory {
            path: root.into(),
            cause,
        })?;
        let off_limits = stored
            .as_ref()
            .and_then(|stored| objection(stored, node, &dir));
        if off_limits.is_some() || stored.as_ref().is_some_and(|stored| stored.node != node) {
            stored = None;
        }
        let stored_key = read_key(&dir);
        let mut key = stored_key.unwrap_or_default();
        if stored_key.is_none() {
            SystemRandom::new()
                .fill(&mut key)
                .map_err(|_| OpenError::Random)?;
        }
        let mut manifest = stored.unwrap_or_else(|| Manifest {
            format: FORMAT,
            oldest_reader: FORMAT,
            node: node.into(),
            ..Manifest::default()
        });
        let check = crc32fast::hash(node.as_bytes());
        let is_saved = manifest.node_check.replace(check).is_some();
        Ok(Self {
            root: root.into(),
            dir,
            key,
            off_limits,
            manifest: Mutex::new((manifest, false)),
            unsaved: Mutex::new(Unsaved {
                key: stored_key.is_none(),
                manifest: !is_saved,
            }),
            lock: Mutex::new(lock),
        })
    }

    /// For reading only: it takes no lock, and [`Home::admit`] refuses every write.
    pub fn visit(root: &Path) -> io::Result<Self> {
        let dir = dir_in(root);
        fs::read_dir(&dir)?;
        let stored = read_manifest(&dir)?;
        if let Some(reason) = stored
            .as_ref()
            .and_then(|stored| objection(stored, &stored.node, &dir))
        {
            return Err(io::Error::other(reason));
        }
        Ok(Self {
            root: root.into(),
            key: read_key(&dir).unwrap_or_default(),
            dir,
            off_limits: Some("it was opened for reading".into()),
            manifest: Mutex::new((stored.unwrap_or_default(), false)),
            unsaved: Mutex::default(),
            lock: Mutex::default(),
        })
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn cluster(&self) -> ClusterMarks {
        self.manifest.lock().0.cluster.clone()
    }

    /// Returns whether that was news.
    pub fn set_cluster(&self, marks: ClusterMarks) -> bool {
        let mut manifest = self.manifest.lock();
        let changed = manifest.0.cluster != marks;
        manifest.0.cluster = marks;
        manifest.1 |= changed;
        changed
    }

    /// Checks that the database files are ours to open.
    pub fn admit(&self) -> io::Result<()> {
        if let Some(reason) = &self.off_limits {
            return Err(io::Error::other(reason.clone()));
        }
        let mut held = self.lock.lock();
        if held.is_none() {
            *held = Some(lock(&self.root)?);
        }
        make_dir(&self.dir)
    }

    /// Saves the key and the manifest, which must be on flash before any row that depends on them.
    pub fn prepare(&self) -> io::Result<()> {
        self.admit()?;
        let mut unsaved = self.unsaved.lock();
        if unsaved.key {
            files::replace(&self.path(KEY), &self.key)?;
            unsaved.key = false;
        }
        let manifest = {
            let mut manifest = self.manifest.lock();
            unsaved.manifest |= std::mem::take(&mut manifest.1);
            unsaved.manifest.then(|| manifest.0.clone())
        };
        if let Some(manifest) = manifest {
            files::replace(&self.path(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)?;
            unsaved.manifest = false;
        }
        Ok(())
    }

    /// Makes created, renamed and removed files outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.dir)?.sync_all()
    }
}

pub fn owner(root: &Path) -> Option<String> {
    Some(read_manifest(&dir_in(root)).ok()??.node)
}

pub fn dir_in(root: &Path) -> PathBuf {
    root.join("store")
}

/// Opens for reading and writing, creating a file that only its owner can see.
pub fn owner_only() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

fn make_dir(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    match path.parent().filter(|parent| parent.is_dir()) {
        Some(parent) => File::open(parent)?.sync_all(),
        None => Ok(()),
    }
}

fn lock(root: &Path) -> io::Result<File> {
    if root.is_file() {
        return Err(ErrorKind::NotADirectory.into());
    }
    make_dir(root)?;
    let dir = File::open(root)?;
    match dir.try_lock() {
        Ok(()) => Ok(dir),
        Err(TryLockError::WouldBlock) => Err(ErrorKind::WouldBlock.into()),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

fn read_key(dir: &Path) -> Option<Key> {
    fs::read(dir.join(KEY)).ok()?.try_into().ok()
}

/// A damaged manifest counts as none: the rows prove themselves.
fn read_manifest(dir: &Path) -> io::Result<Option<Manifest>> {
    match fs::read(dir.join(MANIFEST)) {
        Ok(bytes) => Ok(serde_json::from_slice(&bytes)
            .ok()
            .filter(Manifest::is_plausible)),
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Err(cause),
        Err(_) => Ok(None),
    }
}

/// Why this store cannot be used, after moving another node's out of the way.
fn objection(stored: &Manifest, node: &str, dir: &Path) -> Option<String> {
    if stored.oldest_reader > FORMAT {
        return Some(format!(
            "{} has format {} and this release reads up to {FORMAT}; upgrade holdfast or move that directory away",
            dir.display(),
            stored.format
        ));
    }
    if stored.node == node {
        return None;
    }
    // Kept, since the cause may be no more than a mistyped --node-name.
    let aside = dir.with_extension("previous");
    let _ = fs::remove_dir_all(&aside);
    if let Err(cause) = fs::rename(dir, &aside) {
        return Some(format!(
            "it belongs to node {:?} and cannot be moved away: {cause}",
            stored.node
        ));
    }
    tracing::error!(
        "the store belongs to node {:?}, not {node:?}; moved it to {} and starting empty",
        stored.node,
        aside.display()
    );
    None
}
