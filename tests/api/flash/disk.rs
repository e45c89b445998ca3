//! A disk that keeps no more than POSIX promises: what was not synced may be there, torn or gone.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::trace::Step;

const SECTOR: usize = 512;

enum Edit {
    Write(usize, Vec<u8>),
    Resize(usize),
    /// Names to set or clear, all or none.
    Entries(Vec<(OsString, Option<usize>)>),
}

#[derive(Clone)]
enum Content {
    File(Vec<u8>),
    Directory(BTreeMap<OsString, usize>),
    Symlink(PathBuf),
}

impl Content {
    fn apply(&mut self, edit: &Edit) {
        match (self, edit) {
            (Self::File(bytes), Edit::Resize(length)) => bytes.resize(*length, 0),
            (Self::File(bytes), Edit::Write(at, data)) => {
                bytes.resize(bytes.len().max(at + data.len()), 0);
                bytes[*at..][..data.len()].copy_from_slice(data);
            }
            (Self::Directory(entries), Edit::Entries(changes)) => {
                for (name, node) in changes {
                    match node {
                        Some(node) => entries.insert(name.clone(), *node),
                        None => entries.remove(name),
                    };
                }
            }
            _ => unreachable!(),
        }
    }
}

struct Node {
    synced: Content,
    /// Each with the number of its step.
    unsynced: Vec<(usize, Edit)>,
    length: usize,
}

pub struct Disk {
    nodes: Vec<Node>,
    paths: BTreeMap<PathBuf, usize>,
    steps: usize,
}

impl Disk {
    pub fn new() -> Self {
        let root = Node {
            synced: Content::Directory(BTreeMap::new()),
            unsynced: Vec::new(),
            length: 0,
        };
        Self {
            nodes: vec![root],
            paths: [(PathBuf::new(), 0)].into(),
            steps: 0,
        }
    }

    pub fn take(&mut self, step: &Step) {
        match step {
            Step::Create(path, _) if !self.paths.contains_key(path) => {
                self.add(path, Content::File(Vec::new()))
            }
            Step::Create(path, true) => self.resize(path, 0),
            Step::Create(_, false) | Step::Output(_) => {}
            Step::MakeDirectory(path) => self.add(path, Content::Directory(BTreeMap::new())),
            Step::Symlink(path, target) => self.add(path, Content::Symlink(target.clone())),
            Step::Rename(from, to) => {
                assert_eq!(from.parent(), to.parent());
                self.name(&[(from, None), (to, Some(self.paths[from]))]);
            }
            Step::Remove(path) => self.name(&[(path, None)]),
            Step::Resize(path, length) => self.resize(path, *length),
            Step::Write(path, at, data) => {
                let node = &mut self.nodes[self.paths[path]];
                let (mut at, mut rest) = (at.unwrap_or(node.length), &data[..]);
                node.length = node.length.max(at + data.len());
                while !rest.is_empty() {
                    let part;
                    (part, rest) = rest.split_at(rest.len().min(SECTOR - at % SECTOR));
                    node.unsynced
                        .push((self.steps, Edit::Write(at, part.into())));
                    at += part.len();
                }
            }
            Step::Sync(path, began) => {
                let node = &mut self.nodes[self.paths[path]];
                for (_, edit) in node.unsynced.extract_if(.., |(step, _)| *step < *began) {
                    node.synced.apply(&edit);
                }
            }
        }
        self.steps += 1;
    }

    fn resize(&mut self, path: &Path, length: usize) {
        let node = &mut self.nodes[self.paths[path]];
        node.length = length;
        node.unsynced.push((self.steps, Edit::Resize(length)));
    }

    fn add(&mut self, path: &Path, synced: Content) {
        self.name(&[(path, Some(self.nodes.len()))]);
        self.nodes.push(Node {
            synced,
            unsynced: Vec::new(),
            length: 0,
        });
    }

    fn name(&mut self, changes: &[(&Path, Option<usize>)]) {
        let directory = self.paths[changes[0].0.parent().unwrap()];
        let mut entries = Vec::new();
        for &(path, node) in changes {
            match node {
                Some(node) => self.paths.insert(path.into(), node),
                None => self.paths.remove(path),
            };
            entries.push((path.file_name().unwrap().into(), node));
        }
        let edit = (self.steps, Edit::Entries(entries));
        self.nodes[directory].unsynced.push(edit);
    }

    /// Replaces `root` with what a power cut could leave now.
    pub fn cut(&self, root: &Path, rng: &mut Rng) {
        let _ = fs::remove_dir_all(root);
        // Nearly all and nearly none are the hard cases, and fair coins would never give them.
        let kept = rng.choice([0.0, 0.05, 0.5, 0.95, 0.99, 1.0]).unwrap();
        self.leave(0, root, kept, rng);
    }

    fn leave(&self, node: usize, path: &Path, kept: f64, rng: &mut Rng) {
        let node = &self.nodes[node];
        let mut content = node.synced.clone();
        for (_, edit) in &node.unsynced {
            match edit {
                Edit::Resize(_) | Edit::Entries(_) if rng.bool() => content.apply(edit),
                Edit::Write(..) if rng.f64() < kept => content.apply(edit),
                Edit::Write(at, data) if kept > 0.0 && rng.u8(..4) == 0 => {
                    content.apply(&Edit::Write(*at, data[..rng.usize(..data.len())].into()))
                }
                _ => {}
            }
        }
        match content {
            Content::File(bytes) => fs::write(path, bytes).unwrap(),
            Content::Symlink(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            Content::Directory(entries) => {
                fs::create_dir(path).unwrap();
                for (name, node) in entries {
                    self.leave(node, &path.join(name), kept, rng);
                }
            }
        }
    }
}
