//! What the server did, in each era of etcd. A restore begins a new era.

/// How many objects of each kind there can be.
pub const SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    ConfigMap,
    Pod,
    Service,
    Slice,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::ConfigMap, Self::Pod, Self::Service, Self::Slice];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    pub version: u64,
    /// No two writes have the same, in any era.
    pub stamp: u32,
    /// The label that selectors ask about.
    pub red: bool,
}

/// The objects of one kind.
pub type State = [Option<Object>; SLOTS];

#[derive(Clone, Copy)]
pub struct Change {
    pub version: u64,
    pub slot: usize,
    pub before: Option<Object>,
    pub after: State,
}

/// A whole history, with what it shares with earlier eras.
#[derive(Clone, Default)]
pub struct Era {
    changes: [Vec<Change>; Kind::ALL.len()],
    /// The last version that etcd is known to have reached.
    pub end: u64,
}

impl Era {
    /// The changes up to a version, and those after it.
    pub fn split(&self, kind: Kind, version: u64) -> (&[Change], &[Change]) {
        let changes = &self.changes[kind as usize];
        changes.split_at(changes.partition_point(|change| change.version <= version))
    }

    pub fn state(&self, kind: Kind, version: u64) -> State {
        let last = self.split(kind, version).0.last();
        last.map(|change| change.after).unwrap_or_default()
    }

    pub fn latest(&self, kind: Kind) -> State {
        self.state(kind, u64::MAX)
    }
}

#[derive(Default)]
pub struct Ledger {
    pub past: Vec<Era>,
    pub present: Era,
}

impl Ledger {
    pub fn record(&mut self, kind: Kind, slot: usize, version: u64, object: Option<Object>) {
        let mut after = self.present.latest(kind);
        let before = std::mem::replace(&mut after[slot], object);
        let changes = &mut self.present.changes[kind as usize];
        assert!(changes.last().is_none_or(|last| last.version < version));
        changes.push(Change {
            version,
            slot,
            before,
            after,
        });
    }

    /// Ends the present era at `end`, and goes on from an earlier version of it.
    pub fn restore(&mut self, end: u64, backup: u64) {
        self.present.end = end;
        self.past.push(self.present.clone());
        for changes in &mut self.present.changes {
            changes.retain(|change| change.version <= backup);
        }
    }
}
