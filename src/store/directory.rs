//! The store's directory: who may use it, whose it is, and its small files.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use super::Tier;
use super::codec::CipherKey;
use super::owner::{self, Disposal};
use crate::host::files;

/// The newest format that this release reads. It adds the write-ahead log to the first.
const FORMAT: u32 = 2;
/// A store has this until its log is made, and this format's readers can open it afterwards too.
const FIRST_FORMAT: u32 = 1;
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
pub struct ClusterIdentity {
    /// The UID of the Service `default/kubernetes`.
    pub service_uid: Option<String>,
    pub node_uid: Option<String>,
    /// Fingerprints of the trusted CA certificates.
    pub authorities: Vec<String>,
    pub servers: Vec<String>,
}

/// All that every format's manifest is sure to have.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Formats {
    format: u32,
    oldest_reader: u32,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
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
    cluster: ClusterIdentity,
    /// The CRC-32 of `cluster.authorities`. Without it, a flipped bit would cause the store to be withheld.
    authorities_check: Option<u32>,
}

impl Manifest {
    fn with_checksums(&self) -> Self {
        let check = |text: &str| Some(crc32fast::hash(text.as_bytes()));
        Self {
            node_check: check(&self.node),
            authorities_check: check(&self.cluster.authorities.join(",")),
            ..self.clone()
        }
    }

    fn was_online(&self) -> bool {
        self.cluster != ClusterIdentity::default()
    }

    /// `None` if it is damaged.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let Formats {
            format,
            oldest_reader,
        } = serde_json::from_slice(bytes).ok()?;
        let whole = serde_json::from_slice::<Self>(bytes).ok();
        if oldest_reader > format {
            None
        } else if oldest_reader > FORMAT {
            // A later format may define the other fields differently, so they are not checked.
            Some(Self {
                format,
                oldest_reader,
                ..whole.unwrap_or_default()
            })
        } else {
            whole.filter(|whole| {
                let due = whole.with_checksums();
                whole.node_check.or(due.node_check) == due.node_check
                    && whole.authorities_check.or(due.authorities_check) == due.authorities_check
            })
        }
    }
}

impl ClusterIdentity {
    fn contradict(&self, other: &Self) -> bool {
        let pairs = [
            (&self.service_uid, &other.service_uid),
            (&self.node_uid, &other.node_uid),
        ];
        let mut known = pairs.iter().filter(|(a, b)| a.is_some() && b.is_some());
        known.clone().next().is_some() && known.all(|(a, b)| a != b)
    }
}

#[derive(Default)]
struct Unsaved {
    key: bool,
    manifest: bool,
}

enum Ownership {
    /// The small files could not be read yet, so nothing may be written.
    Unread,
    Ours {
        /// An earlier run has written to it.
        used: bool,
    },
    /// Why the files must be left alone.
    OffLimits(String),
}

pub struct Directory {
    root: PathBuf,
    dir: PathBuf,
    /// This is a fresh key until the stored one has been read.
    key: Mutex<CipherKey>,
    ownership: Mutex<Ownership>,
    /// The flag says whether it has changed since `prepare` last ran. Never locked across disk I/O.
    manifest: Mutex<(Manifest, bool)>,
    unsaved: Mutex<Unsaved>,
    lock: Mutex<Option<File>>,
}

impl Directory {
    /// Fails only for what an operator must put right. A disk that is full, read-only or gives
    /// errors is left to [`Directory::prepare`], so that an online node works on it.
    pub fn claim(root: &Path, node: &str) -> Result<Self, OpenError> {
        let dir = dir_in(root);
        let unusable = |cause| OpenError::Directory {
            path: root.into(),
            cause,
        };
        let lock = match lock(root).and_then(|lock| make_dir(&dir).map(|()| lock)) {
            Ok(lock) => Some(lock),
            Err(cause) => match cause.kind() {
                ErrorKind::WouldBlock => return Err(OpenError::InUse(root.into())),
                ErrorKind::PermissionDenied
                | ErrorKind::NotADirectory
                | ErrorKind::AlreadyExists => return Err(unusable(cause)),
                _ => None,
            },
        };
        // The store is another user's.
        if let Err(cause) = File::open(dir.join(MANIFEST))
            && cause.kind() == ErrorKind::PermissionDenied
        {
            return Err(unusable(cause));
        }

        let mut key = CipherKey::default();
        SystemRandom::new()
            .fill(&mut key)
            .map_err(|_| OpenError::Random)?;
        let manifest = Manifest {
            format: FIRST_FORMAT,
            oldest_reader: FIRST_FORMAT,
            node: node.into(),
            ..Manifest::default()
        };
        let is_locked = lock.is_some();
        let directory = Self {
            root: root.into(),
            dir,
            key: Mutex::new(key),
            ownership: Mutex::new(Ownership::Unread),
            manifest: Mutex::new((manifest, false)),
            unsaved: Mutex::default(),
            lock: Mutex::new(lock),
        };
        if is_locked && let Ok(ownership) = directory.load() {
            *directory.ownership.lock() = ownership;
        }
        Ok(directory)
    }

    /// Loads the manifest and the key, and moves another owner's store away. It can be retried after an
    /// error.
    fn load(&self) -> io::Result<Ownership> {
        let text = files::read(&self.path(MANIFEST))?;
        let stored = text.as_deref().and_then(Manifest::parse);
        if let Some(reason) = stored.as_ref().and_then(|it| too_new(it, &self.dir)) {
            return Ok(Ownership::OffLimits(reason));
        }
        let mut key = read_key(&self.dir)?;
        let own = self.manifest.lock().0.clone();
        let owner = match &stored {
            Some(stored) => Some(stored.node.clone()),
            None => owner::recorded_node(&self.root)?,
        };
        let other_node = owner.filter(|owner| *owner != own.node);
        let other_owner = match &other_node {
            Some(node) => Some(format!("node {node:?}, not {:?}", own.node)),
            // The cluster is known here only if the store was read late, after the server had answered.
            None => (stored.as_ref())
                .filter(|stored| stored.cluster.contradict(&own.cluster))
                .map(|_| "another cluster".into()),
        };
        let mut used = text.is_some();
        if let Some(other_owner) = &other_owner {
            let previous = read_manifest(&owner::previous(&self.dir))?;
            let was_online = |it: &Option<Manifest>| it.as_ref().is_some_and(Manifest::was_online);
            let disposal = match &previous {
                Some(previous) if other_node.is_some() && previous.node == own.node => {
                    Disposal::Swap
                }
                _ if was_online(&previous) && !was_online(&stored) => Disposal::Discard,
                _ => Disposal::MoveAside,
            };
            let leaving =
                other_node.map_or(Ok(()), |_| owner::pack_authority(&self.root, &self.dir));
            if let Err(cause) = leaving.and_then(|()| disposal.clear(&self.dir, other_owner)) {
                let reason =
                    format!("it belongs to {other_owner} and cannot be moved away: {cause}");
                return Ok(Ownership::OffLimits(reason));
            }
            if disposal == Disposal::Swap {
                return self.load();
            }
            (key, used) = (None, false);
        } else if stored.is_none() && (used || has_rows(&self.dir)) {
            // A damaged manifest is treated as missing, since the rows have their own checksums.
            self.report(MANIFEST);
        }
        // A full or read-only disk must not keep the store from being read.
        if let Err(cause) = owner::unpack_authority(&self.root, &self.dir, &own.node) {
            tracing::warn!("cannot record whose the node's CA is: {cause}");
        }

        let mut unsaved = Unsaved {
            key: key.is_none(),
            manifest: true,
        };
        match key {
            Some(key) => *self.key.lock() = key,
            None if used => self.report(KEY),
            None => {}
        }
        if let Some(mut stored) = stored.filter(|_| other_owner.is_none()) {
            unsaved.manifest = stored != stored.with_checksums();
            let mut manifest = self.manifest.lock();
            if manifest.1 {
                stored.cluster = std::mem::take(&mut manifest.0.cluster);
            }
            manifest.0 = stored;
        }
        *self.unsaved.lock() = unsaved;
        Ok(Ownership::Ours { used })
    }

    fn report(&self, name: &str) {
        let path = self.path(name);
        tracing::error!("{} is damaged or lost, and is written anew", path.display());
    }

    /// Whether the key or the manifest is no longer as it was saved. The next write mends that.
    pub fn find_damage(&self) -> bool {
        let mut unsaved = self.unsaved.lock();
        let (key, (manifest, changed)) = (self.key(), self.manifest.lock().clone());
        let differs = |name, is_right: &dyn Fn(&[u8]) -> bool| {
            let found = files::read(&self.path(name));
            let differs = found.is_ok_and(|found| !found.is_some_and(|found| is_right(&found)));
            if differs {
                self.report(name);
            }
            differs
        };
        unsaved.key = unsaved.key || differs(KEY, &|found| found == key);
        unsaved.manifest = unsaved.manifest
            || changed
            || differs(MANIFEST, &|found| {
                Manifest::parse(found) == Some(manifest.with_checksums())
            });
        unsaved.key || unsaved.manifest
    }

    /// For reading only: it takes no lock, and [`Directory::ensure_owned`] refuses every write.
    pub fn read_only(root: &Path) -> io::Result<Self> {
        let dir = dir_in(root);
        fs::read_dir(&dir)?;
        let stored = read_manifest(&dir)?;
        if let Some(reason) = stored.as_ref().and_then(|stored| too_new(stored, &dir)) {
            return Err(io::Error::other(reason));
        }
        let key = read_key(&dir)?;
        Ok(Self {
            root: root.into(),
            key: Mutex::new(key.unwrap_or_default()),
            dir,
            ownership: Mutex::new(Ownership::OffLimits("it was opened for reading".into())),
            manifest: Mutex::new((stored.unwrap_or_default(), false)),
            unsaved: Mutex::default(),
            lock: Mutex::default(),
        })
    }

    pub fn key(&self) -> CipherKey {
        *self.key.lock()
    }

    /// Whether an earlier run should have left database files.
    pub fn was_used(&self) -> bool {
        matches!(*self.ownership.lock(), Ownership::Ours { used: true })
    }

    pub fn has_wal(&self) -> bool {
        self.manifest.lock().0.format > FIRST_FORMAT
    }

    /// Records that the write-ahead log exists, so that its loss shows.
    pub fn note_wal(&self) -> io::Result<()> {
        if !self.has_wal() {
            let mut manifest = self.manifest.lock();
            (manifest.0.format, manifest.1) = (FORMAT, true);
        }
        self.prepare()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn cluster(&self) -> ClusterIdentity {
        self.manifest.lock().0.cluster.clone()
    }

    /// Returns whether the value changed.
    pub fn set_cluster(&self, marks: ClusterIdentity) -> bool {
        let mut manifest = self.manifest.lock();
        let changed = manifest.0.cluster != marks;
        manifest.0.cluster = marks;
        manifest.1 |= changed;
        changed
    }

    /// Checks that the database files are ours to open.
    pub fn ensure_owned(&self) -> io::Result<()> {
        let mut held = self.lock.lock();
        if held.is_none() {
            *held = Some(lock(&self.root)?);
        }
        let mut ownership = self.ownership.lock();
        if matches!(*ownership, Ownership::Unread) {
            *ownership = self.load()?;
        }
        match &*ownership {
            Ownership::OffLimits(reason) => Err(io::Error::other(reason.clone())),
            _ => make_dir(&self.dir),
        }
    }

    /// Saves the key and the manifest, which must be on flash before any row that depends on them.
    pub fn prepare(&self) -> io::Result<()> {
        self.ensure_owned()?;
        let mut unsaved = self.unsaved.lock();
        if unsaved.key {
            files::replace(&self.path(KEY), &self.key())?;
            unsaved.key = false;
        }
        let manifest = {
            let mut manifest = self.manifest.lock();
            unsaved.manifest |= std::mem::take(&mut manifest.1);
            unsaved.manifest.then(|| manifest.0.with_checksums())
        };
        if let Some(manifest) = manifest {
            files::replace(&self.path(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)?;
            unsaved.manifest = false;
        }
        Ok(())
    }

    /// Makes created, renamed and removed files outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        files::sync_directory(&self.dir)
    }
}

/// The node that owns the store. If the manifest is unreadable, the CA's owner file names it.
pub fn owner(root: &Path) -> Option<String> {
    let dir = dir_in(root);
    let node = match read_manifest(&dir) {
        Ok(Some(manifest)) => manifest.node,
        Ok(None) if !has_rows(&dir) => return None,
        _ => owner::recorded_node(root).ok()??,
    };
    Some(node).filter(|node| !node.is_empty())
}

/// A damaged card gives blocks of all zeros or all ones, which must not become the key.
fn read_key(dir: &Path) -> io::Result<Option<CipherKey>> {
    let key = files::read(&dir.join(KEY))?.and_then(|key| CipherKey::try_from(key).ok());
    Ok(key.filter(|key| key.iter().any(|byte| *byte != key[0])))
}

fn has_rows(dir: &Path) -> bool {
    dir.join(Tier::Boot.file_name()).exists()
}

fn dir_in(root: &Path) -> PathBuf {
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
    files::make_directory(path)?;
    match path.parent().filter(|parent| parent.is_dir()) {
        Some(parent) => files::sync_directory(parent),
        None => Ok(()),
    }
}

fn lock(root: &Path) -> io::Result<File> {
    if root.is_file() {
        return Err(ErrorKind::NotADirectory.into());
    }
    make_dir(root)?;
    let dir = File::open(root)?;
    dir.try_lock()?;
    Ok(dir)
}

fn read_manifest(dir: &Path) -> io::Result<Option<Manifest>> {
    Ok(files::read(&dir.join(MANIFEST))?.and_then(|text| Manifest::parse(&text)))
}

fn too_new(stored: &Manifest, dir: &Path) -> Option<String> {
    (stored.oldest_reader > FORMAT).then(|| {
        format!(
            "{} has format {} and this release reads up to {FORMAT}; upgrade holdfast or move that directory away",
            dir.display(),
            stored.format
        )
    })
}
