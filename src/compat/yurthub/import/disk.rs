//! Reads yurthub's disk cache, and never changes it. Every call here blocks.
//!
//! An object lies at `COMPONENT/RESOURCE/[NAMESPACE/]NAME`. To replace a file or a directory,
//! yurthub renames it to `tmp_NAME`, writes the new one, and deletes the old. If both are there,
//! one of them is whole and nothing tells which, so they are read as one: the new over the old.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::object::{self, Metadata};
use crate::api::path::Resource;
use crate::api::{MAX_OBJECT_BYTES, Version};

/// The directory of what kubelet has read.
pub const KUBELET: &str = "kubelet";
const BACKUP: &str = "tmp_";
const INTERNAL: &str = "_internal";

/// A resource, with what is needed to find its objects and to check them.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub name: &'static str,
    pub namespaced: bool,
}

impl Kind {
    pub fn resource(&self) -> Resource {
        Resource::new(self.api_version, self.plural)
    }

    /// Where the objects of a namespace may lie, given where all of this kind do.
    fn of_namespace(&self, top: &[PathBuf], namespace: &str) -> Vec<PathBuf> {
        match self.namespaced {
            true => copies(top, namespace),
            false => top.into(),
        }
    }
}

/// Why the cache cannot be relied on for something.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    #[error("yurthub has not cached it")]
    Absent,
    #[error("{} is damaged", .0.display())]
    Torn(PathBuf),
    #[error("yurthub was stopped while it wrote {}", .0.display())]
    Unfinished(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, String),
    #[error("it holds nothing of this node")]
    Foreign,
    #[error("the cached list lacks {0}")]
    Lacks(String),
}

#[derive(Debug)]
pub struct Cached {
    /// `namespace/name`.
    pub key: String,
    pub version: Version,
    /// On one line.
    pub json: Vec<u8>,
}

#[derive(Clone)]
pub struct DiskCache {
    root: PathBuf,
    /// Directories are named by the plural alone, without version and group.
    legacy: bool,
}

impl DiskCache {
    pub fn open(root: &Path) -> Result<Self, Flaw> {
        let holds_bare_directory = |component: &String| {
            let entries = fs::read_dir(root.join(component)).into_iter().flatten();
            component != INTERNAL
                && entries.flatten().any(|entry| {
                    !entry.file_name().as_encoded_bytes().contains(&b'.') && entry.path().is_dir()
                })
        };
        let legacy = names(&[root.into()])?.iter().any(holds_bare_directory);
        Ok(Self {
            root: root.into(),
            legacy,
        })
    }

    /// The clients whose reads it holds.
    pub fn components(&self) -> Vec<String> {
        let names = names(std::slice::from_ref(&self.root)).unwrap_or_default();
        let is_component = |name: &String| name != INTERNAL && self.root.join(name).is_dir();
        names.into_iter().filter(is_component).collect()
    }

    pub fn object(&self, component: &str, kind: Kind, key: &str) -> Result<Cached, Flaw> {
        let (namespace, name) = object::split_key(key);
        let directories = kind.of_namespace(&self.directories(component, kind), namespace);
        first_whole(&directories, kind, namespace, name)
    }

    /// Visits every whole object until `visit` returns false. An error says why they are not all.
    pub fn list(
        &self,
        component: &str,
        kind: Kind,
        mut visit: impl FnMut(Cached) -> bool,
    ) -> Result<(), Flaw> {
        let top = self.directories(component, kind);
        let namespaces = names(&top)?;
        let mut flaw = unfinished(&top);
        let namespaces = match kind.namespaced {
            true => Vec::from_iter(namespaces),
            false => vec![String::new()],
        };
        for namespace in namespaces {
            let directories = kind.of_namespace(&top, &namespace);
            flaw = flaw.or(unfinished(&directories));
            for name in names(&directories)? {
                match first_whole(&directories, kind, &namespace, &name).map(&mut visit) {
                    Ok(true) => {}
                    Ok(false) => return Ok(()),
                    Err(found) => flaw = flaw.or(Some(found)),
                }
            }
        }
        flaw.map_or(Ok(()), Err)
    }

    /// The body of a discovery request.
    pub fn discovery(&self, path: &str) -> Option<Vec<u8>> {
        let name = match path {
            "/version" => "version".into(),
            path => path.replace('/', "_"),
        };
        let body = read(&self.root.join(name)).ok()?;
        serde_json::from_slice::<IgnoredAny>(&body).ok()?;
        Some(body)
    }

    fn directories(&self, component: &str, kind: Kind) -> Vec<PathBuf> {
        let name = match kind.api_version.split_once('/') {
            _ if self.legacy => kind.plural.into(),
            Some((group, version)) => format!("{}.{version}.{group}", kind.plural),
            None => format!("{}.{}.core", kind.plural, kind.api_version),
        };
        copies(&[self.root.join(component)], &name)
    }
}

/// Where something may lie, the newest first.
fn copies(parents: &[PathBuf], name: &str) -> Vec<PathBuf> {
    let both = |parent: &PathBuf| [parent.join(name), parent.join(format!("{BACKUP}{name}"))];
    parents.iter().flat_map(both).collect()
}

/// What any of the copies of a directory holds. A backup counts under the name of its original.
fn names(directories: &[PathBuf]) -> Result<BTreeSet<String>, Flaw> {
    let mut names: Option<BTreeSet<String>> = None;
    for directory in directories {
        let unreadable = |cause: io::Error| Flaw::Unreadable(directory.clone(), cause.to_string());
        let entries = match fs::read_dir(directory) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            entries => entries.map_err(unreadable)?,
        };
        let names = names.get_or_insert_default();
        for entry in entries {
            let name = entry.map_err(unreadable)?.file_name();
            let name = name.to_string_lossy();
            names.insert(name.strip_prefix(BACKUP).unwrap_or(&name).into());
        }
    }
    names.ok_or(Flaw::Absent)
}

/// A first list leaves an empty backup while it is written, and then neither copy need be whole.
fn unfinished(directories: &[PathBuf]) -> Option<Flaw> {
    fn holds_a_file(path: &Path) -> bool {
        fs::read_dir(path).map_or(true, |entries| {
            entries.flatten().any(|entry| holds_a_file(&entry.path()))
        })
    }
    let mut pairs = directories.chunks_exact(2);
    let pair = pairs.find(|pair| pair[1].is_dir() && !holds_a_file(&pair[1]))?;
    Some(Flaw::Unfinished(pair[0].clone()))
}

fn first_whole(
    directories: &[PathBuf],
    kind: Kind,
    namespace: &str,
    name: &str,
) -> Result<Cached, Flaw> {
    let mut flaw = None;
    for path in copies(directories, name) {
        let found = match read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) => Flaw::Unreadable(path, cause.to_string()),
            Ok(json) => match check(json, kind, object::key(namespace, name)) {
                Some(cached) => return Ok(cached),
                None => Flaw::Torn(path),
            },
        };
        flaw.get_or_insert(found);
    }
    Err(flaw.unwrap_or(Flaw::Absent))
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)?
        .take(MAX_OBJECT_BYTES as u64)
        .read_to_end(&mut content)?;
    Ok(content)
}

/// The files have no checksum, so one counts as whole if it is the object that its path names.
fn check(mut json: Vec<u8>, kind: Kind, key: String) -> Option<Cached> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Typed<'a> {
        kind: &'a str,
        api_version: &'a str,
        #[serde(borrow)]
        metadata: Metadata<'a>,
    }
    let typed: Typed = serde_json::from_str(str::from_utf8(&json).ok()?).ok()?;
    let version = typed.metadata.version();
    let fits = (typed.kind, typed.api_version) == (kind.name, kind.api_version)
        && typed.metadata.key() == key
        && json.trim_ascii_start().starts_with(b"{");
    // In valid JSON a raw newline is only ever white space.
    json.retain(|&byte| byte != b'\n');
    fits.then_some(Cached { key, version, json })
}

#[cfg(any(test, fuzzing))]
#[path = "../../../../tests/fuzz/checks/cache.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::compat::yurthub::import::kinds::PODS;

    /// Each file is a path under `kubelet/` and a version; 0 tears it, and a final `/` makes a directory.
    fn listed(files: &[(&str, Version)]) -> (Vec<String>, Result<(), Flaw>) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("_internal/restmapper")).unwrap();
        for (file, version) in files {
            let path = root.path().join("kubelet").join(file);
            if file.ends_with('/') {
                fs::create_dir_all(path).unwrap();
                continue;
            }
            let mut parts = file.rsplit('/').map(|part| part.trim_start_matches(BACKUP));
            let metadata = json!({"name": parts.next(), "namespace": parts.next(), "resourceVersion": version.to_string()});
            let pod = json!({"kind": "Pod", "apiVersion": "v1", "metadata": metadata});
            let text = format!("{pod}\n");
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, if *version == 0 { &text[..40] } else { &text }).unwrap();
        }
        let mut found = Vec::new();
        let result = DiskCache::open(root.path())
            .unwrap()
            .list("kubelet", PODS, |pod| {
                assert!(!pod.json.contains(&b'\n'));
                found.push(format!("{}@{}", pod.key, pod.version));
                true
            });
        (found, result)
    }

    #[test]
    fn the_newest_whole_copy_of_each_object_counts() {
        for files in [
            &[("pods.v1.core/a/x", 2), ("pods.v1.core/b/y", 3)][..],
            &[("pods/a/x", 2), ("pods/b/y", 3), ("pods.v1.core/c/z", 1)],
            &[("pods/a/x", 0), ("pods/a/tmp_x", 2), ("pods/b/tmp_y", 3)],
            &[("pods/a/x", 2), ("pods/a/tmp_x", 1), ("pods/tmp_b/y", 3)],
            // The backup was half deleted; the new list half written; not yet begun.
            &[("pods/a/x", 2), ("pods/b/y", 3), ("tmp_pods/a/x", 1)],
            &[("pods/a/x", 2), ("tmp_pods/a/x", 1), ("tmp_pods/b/y", 3)],
            &[("tmp_pods.v1.core/a/x", 2), ("tmp_pods.v1.core/b/y", 3)],
            &[("tmp_pods/a/x", 2), ("tmp_pods/b/y", 3)],
        ] {
            let whole = (vec!["a/x@2".into(), "b/y@3".into()], Ok(()));
            assert_eq!(listed(files), whole, "{files:?}");
        }
    }

    #[test]
    fn a_list_that_may_lack_something_says_so() {
        let (found, torn) = listed(&[("pods/a/x", 0), ("pods/b/y", 3)]);
        assert!(found == ["b/y@3"] && matches!(torn, Err(Flaw::Torn(_))));
        for backup in ["tmp_pods/", "tmp_pods/a/", "pods/tmp_a/"] {
            let first = listed(&[("pods/a/x", 2), (backup, 0)]).1;
            assert!(matches!(first, Err(Flaw::Unfinished(_))), "{backup}");
        }
        let metadata = "partialobjectmetadatas.v1.meta.k8s.io/pods.v1.core/a/x";
        assert_eq!(listed(&[(metadata, 2)]), (vec![], Err(Flaw::Absent)));
        assert_eq!(listed(&[("pods.v1.core/", 0)]), (vec![], Ok(())));
    }
}
