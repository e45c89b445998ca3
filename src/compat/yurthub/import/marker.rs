//! Remembers which cache was met, outside the store: one that is lost must not be refilled from a
//! cache that the server has long overtaken.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::Version;
use crate::host::files;

const FILE: &str = "import.json";
const READ_ATTEMPTS: usize = 10;
const READ_PAUSE: Duration = Duration::from_millis(200);

/// Changes whenever yurthub has reached the server, and needs no clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The version of the node's Lease, which yurthub renews every 10 s.
    pub lease: Option<Version>,
    /// The highest version of the Lease, the Node and its pods.
    pub newest: Version,
}

impl Fingerprint {
    /// A cache that has merely lost files has not moved on. One from a restored etcd has.
    fn has_moved_on_from(self, earlier: Self) -> bool {
        self.newest > earlier.newest || (self.lease.is_some() && self.lease != earlier.lease)
    }
}

/// What the import could not cover, in words for the operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gaps {
    pub obstacles: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marker {
    /// `None` if the cache could not be read.
    pub fingerprint: Option<Fingerprint>,
    /// The server has been reached since, so this cache is never imported again.
    pub superseded: bool,
    pub gaps: Gaps,
    /// There may be a marker, but the disk would not say. Nothing is imported on a guess.
    #[serde(skip)]
    pub unreadable: bool,
}

impl Marker {
    pub fn met(fingerprint: Fingerprint) -> Self {
        Self {
            fingerprint: Some(fingerprint),
            ..Self::default()
        }
    }

    /// Blocks for a moment on a disk that gives errors.
    pub fn read(root: &Path) -> Option<Self> {
        for _ in 0..READ_ATTEMPTS {
            match files::read(&root.join(FILE)) {
                Ok(stored) => return serde_json::from_slice(&stored?).ok(),
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => break,
                Err(_) => std::thread::sleep(READ_PAUSE),
            }
        }
        Some(Self {
            superseded: true,
            unreadable: true,
            ..Self::default()
        })
    }

    /// Never in place of one that cannot be read.
    pub fn write(&self, root: &Path) -> io::Result<()> {
        files::read(&root.join(FILE))?;
        files::replace(&root.join(FILE), &serde_json::to_vec_pretty(self)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// Empty the store, and fill it from the cache.
    Replace,
    /// Add whatever an earlier start did not get to.
    Resume,
    Ignore,
}

/// `own` is the highest version in the store, if that has a pod list from the server.
pub fn decide(marker: Option<&Marker>, disk: Fingerprint, own: Option<Version>) -> Decision {
    let superseded = marker.is_some_and(|marker| marker.superseded);
    match (marker.and_then(|marker| marker.fingerprint), own) {
        _ if marker.is_some_and(|marker| marker.unreadable) => Decision::Ignore,
        // The server has been reached since yurthub last was, though the marker missed that.
        (Some(met), Some(own)) if met.newest < disk.newest && disk.newest <= own => {
            Decision::Ignore
        }
        (Some(met), _) if disk.has_moved_on_from(met) => Decision::Replace,
        (Some(_), None) if !superseded => Decision::Resume,
        (None, Some(own)) if disk.newest > own => Decision::Replace,
        (None, None) if !superseded => Decision::Replace,
        _ => Decision::Ignore,
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::*;
    use super::*;

    #[test]
    fn a_marker_that_cannot_be_read_allows_no_import_and_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join(FILE);
        std::os::unix::fs::symlink(&path, &path).unwrap();
        let disk = Fingerprint {
            lease: None,
            newest: 50,
        };
        let marker = Marker::read(root.path());
        for own in [None, Some(40)] {
            assert_eq!(decide(marker.as_ref(), disk, own), Ignore);
        }
        assert!(Marker::met(disk).write(root.path()).is_err() && path.is_symlink());
    }

    #[test]
    fn a_cache_is_imported_only_while_it_is_the_newest_that_the_node_has_seen() {
        let at = |lease, newest| Fingerprint { lease, newest };
        let met = at(Some(50), 50);
        for (marker, disk, own, expected) in [
            (None, met, None, Replace),
            (None, met, Some(40), Replace),
            (None, met, Some(60), Ignore),
            (Some((Some(met), false)), met, None, Resume),
            (Some((Some(met), false)), met, Some(60), Ignore),
            (Some((Some(met), true)), met, None, Ignore),
            (Some((Some(met), true)), at(None, 45), Some(60), Ignore),
            (Some((Some(met), true)), at(Some(90), 90), Some(60), Replace),
            (Some((Some(met), true)), at(Some(20), 45), Some(60), Replace),
            (Some((Some(met), true)), at(Some(55), 55), Some(60), Ignore),
            (Some((None, true)), met, None, Ignore),
        ] {
            let marker = marker.map(|(fingerprint, superseded)| Marker {
                fingerprint,
                superseded,
                ..Marker::default()
            });
            let decision = decide(marker.as_ref(), disk, own);
            assert_eq!(decision, expected, "{marker:?} {disk:?} {own:?}");
        }
    }
}
