//! What goes into one commit, and what memory may forget after it.

use std::time::Instant;

use super::change::BucketChange;
use super::database::{BucketHeader, BucketState, DatabaseState, Durability, RowId, row_cost};

/// A change dirties at least a page for its header and one for its rows.
const CHANGE_BYTES: u64 = 8 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// What must be written now.
    Urgent,
    /// Everything, if anything is due.
    Due,
    /// The same for the write-ahead log, which leaves out what it has already, and bookmarks.
    Log,
    /// Everything, for the last time.
    Last,
}

pub struct Batch {
    pub changes: Vec<BucketChange>,
    pub removed: Vec<u64>,
    scope: Scope,
    /// How many of the state's `removed` it has.
    new_removals: usize,
}

impl Scope {
    /// Whether a bucket is reason enough for a commit.
    fn is_called_for_by(self, bucket: &BucketState) -> bool {
        let least = match self {
            Self::Urgent => Durability::Now,
            Self::Due | Self::Log => Durability::Batch,
            Self::Last => Durability::Whenever,
        };
        self.must_take(bucket) || (self.may_take(bucket) && bucket.durability >= Some(least))
    }

    fn takes(self, bucket: &BucketState) -> bool {
        let rides_along = || match self {
            Self::Urgent => false,
            Self::Log => bucket.durability.is_some() && bucket.unlogged_rows().next().is_some(),
            Self::Due | Self::Last => bucket.durability.is_some() || bucket.needs_sweep(),
        };
        self.is_called_for_by(bucket) || (self.may_take(bucket) && rides_along())
    }

    fn may_take(self, bucket: &BucketState) -> bool {
        self == Self::Last || !bucket.deferred
    }

    /// Any commit to the file ends the log.
    fn must_take(self, bucket: &BucketState) -> bool {
        self != Self::Log && bucket.logged.is_some()
    }
}

impl Batch {
    /// Gathers a commit, unless nothing calls for one. `spent` is how much of the budget is gone.
    pub fn collect(state: &mut DatabaseState, scope: Scope, spent: u64) -> Option<Self> {
        state.update_deferred();
        let is_log = scope == Scope::Log;
        let mut removed = state.removed.clone();
        removed.extend(state.logged_removals.iter().filter(|_| !is_log));
        if removed.is_empty() && !state.buckets.values().any(|it| scope.is_called_for_by(it)) {
            return None;
        }
        state.commits += 1;
        let mut changes = Vec::new();
        for (&id, bucket) in state.buckets.iter_mut().filter(|(_, it)| scope.takes(it)) {
            (bucket.durability, bucket.maybe_on_flash) = (None, true);
            let rows = match is_log {
                true => Vec::from_iter(bucket.unlogged_rows()),
                false => Vec::from_iter(&bucket.pending),
            };
            changes.push(BucketChange {
                id,
                header: BucketHeader {
                    commit: state.commits,
                    spent,
                    ..bucket.header.clone()
                },
                visible: bucket.visible_revisions(),

                rows: Vec::from_iter(rows.into_iter().map(|(row, it)| (row.clone(), it.clone()))),
                sweep: bucket.needs_sweep(),
                superseded: bucket.superseded.clone(),
                edits: bucket.edits,
                expanded_by: 0,
                share: bucket.share.clone(),
            });
        }
        Some(Self {
            changes,
            removed,
            scope,
            new_removals: state.removed.len(),
        })
    }

    /// Each with its bucket's id. A deletion has no value.
    pub fn rows(&self) -> impl Iterator<Item = (u64, &RowId, Option<&[u8]>)> {
        self.changes.iter().flat_map(|change| {
            (change.rows.iter()).map(|(row, value)| (change.id, row, value.as_deref()))
        })
    }

    /// Of its rows.
    pub fn size(&self) -> u64 {
        self.changes.iter().map(size_of_rows).sum()
    }

    /// Divides what the commit wrote among its changes, by their size.
    pub fn charge(&self, written: u64) {
        let total = self.size() + CHANGE_BYTES * self.changes.len() as u64;
        for change in &self.changes {
            if let Some(share) = &change.share {
                let size = CHANGE_BYTES + size_of_rows(change);
                share.spend(written.saturating_mul(size) / total, Instant::now());
            }
        }
    }

    /// It was not written, so the next commit takes its buckets again.
    pub fn put_back(self, state: &mut DatabaseState) {
        for change in self.changes {
            let _ = state.edit(change.id, |it| it.durability = Some(Durability::Now));
        }
    }

    /// Notes that it is on flash. The buckets may have changed again meanwhile.
    pub fn record(self, state: &mut DatabaseState) {
        state.revision += 1;
        state.shrunk_to = 0;
        state.removed.drain(..self.new_removals);
        match self.scope {
            Scope::Log => state.logged_removals.extend(self.removed),
            _ => state.logged_removals.clear(),
        }
        for change in self.changes {
            let _ = state.edit(change.id, |bucket| {
                bucket.saved = change.edits;
                bucket.published_on_flash = change.header.meta.is_some();
                bucket.logged = (self.scope == Scope::Log).then_some(change.header.seq);
                if bucket.logged.is_none() {
                    forget_written(bucket, change);
                }
            });
        }
    }
}

fn size_of_rows(change: &BucketChange) -> u64 {
    let rows = change.rows.iter();
    let held: u64 = rows
        .map(|((key, _), it)| row_cost(key, it.as_deref()))
        .sum();
    held + change.expanded_by
}

fn forget_written(bucket: &mut BucketState, change: BucketChange) {
    for (row, written) in &change.rows {
        if bucket.pending.get(row) == Some(written) {
            bucket.drop_pending(row);
        }
    }
    let (before, after) = (&change.visible.void, &change.header.void);
    let swept = |seq: &u64| before.contains(seq) && !after.contains(seq);
    bucket.header.void.retain(|seq| !swept(seq));
    bucket.header.garbage = change.header.garbage;
    bucket.superseded = change.superseded;
    bucket.header.bytes = change.header.bytes;
    bucket.header.commit = change.header.commit;
    bucket.flash_seq = Some(change.header.seq);
}
