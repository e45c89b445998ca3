//! What is done to views and records alike.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::Cache;
use super::key::{RecordKey, ViewKey, is_secret};
use super::marks::{Denial, Marks};
use super::view::{self, View};
use crate::api::Version;
use crate::api::body::Reply;
use crate::api::path::Resource;
use crate::auth::Identity;
use crate::store::{Bucket, Durability, Share};

#[derive(Clone)]
pub enum CacheEntry {
    View(Arc<View>),
    Record(RecordKey),
}

impl CacheEntry {
    /// That of a discovery document is empty.
    pub fn resource(&self) -> &Resource {
        match self {
            Self::View(view) => &view.key.resource,
            Self::Record(key) => &key.resource,
        }
    }
}

impl Cache {
    /// Those that have views or records.
    pub(super) fn identities(&self) -> BTreeSet<Identity> {
        let (views, records) = (self.views.lock(), self.records.lock());
        let of_records = records.keys().map(|key| &key.identity);
        let all = BTreeSet::from_iter(views.keys().map(|key| &key.identity).chain(of_records));
        all.into_iter().cloned().collect()
    }

    pub(super) fn entries_of(&self, identity: &Identity) -> Vec<CacheEntry> {
        let mut entries = Vec::new();
        self.visit_views(identity, |view| {
            entries.push(CacheEntry::View(view.clone()))
        });
        self.visit_records(identity, |key, _| {
            entries.push(CacheEntry::Record(key.clone()))
        });
        entries
    }

    pub(super) fn visit_views(&self, identity: &Identity, mut visit: impl FnMut(&Arc<View>)) {
        let first = ViewKey {
            identity: identity.clone(),
            ..ViewKey::default()
        };
        let views = self.views.lock();
        let own = views.range::<ViewKey, _>(&first..);
        own.take_while(|(key, _)| key.identity == *identity)
            .for_each(|(_, view)| visit(view));
    }

    pub(super) fn visit_records(
        &self,
        identity: &Identity,
        mut visit: impl FnMut(&RecordKey, &super::Record),
    ) {
        let first = RecordKey {
            identity: identity.clone(),
            ..RecordKey::default()
        };
        let records = self.records.lock();
        let own = records.range(first..);
        own.take_while(|(key, _)| key.identity == *identity)
            .for_each(|(key, record)| visit(key, record));
    }

    /// Whether an entry is stored, and its marks and version pass a test.
    pub(super) fn is_marked(
        &self,
        entry: &CacheEntry,
        test: impl Fn(&Marks, Version) -> bool,
    ) -> bool {
        match entry {
            CacheEntry::View(view) => view.read(|state| {
                state
                    .contents
                    .version()
                    .is_some_and(|at| test(&state.marks, at))
            }),
            CacheEntry::Record(key) => (self.records.lock().get(key))
                .is_some_and(|record| test(&record.answer.marks, record.answer.version)),
        }
    }

    /// Whether it holds more than a refusal.
    pub(super) fn has_objects(&self, entry: &CacheEntry) -> bool {
        match entry {
            CacheEntry::View(view) => view.read(|state| {
                (state.contents.head()).is_some_and(|head| !head.frame.kind.is_empty())
            }),
            CacheEntry::Record(key) => {
                (self.records.lock().get(key)).is_some_and(|record| record.answer.has_body())
            }
        }
    }

    pub(super) fn is_needed(&self, entry: &CacheEntry) -> bool {
        match entry {
            CacheEntry::View(view) => view.is_needed(),
            CacheEntry::Record(key) => self.is_record_needed(key),
        }
    }

    /// Changes an entry's marks. If `change` says that it did, they are saved in the set that is returned.
    pub(super) fn mark(
        &self,
        entry: &CacheEntry,
        durability: Durability,
        change: impl FnOnce(&mut Marks) -> bool,
    ) -> Option<Bucket> {
        match entry {
            CacheEntry::View(view) => {
                view.update_quietly(|state| change(&mut state.marks))
                    .then_some(())?;
                view.save(durability);
                view.bucket()
            }
            CacheEntry::Record(key) => {
                let mut records = self.records.lock();
                let record = records.get_mut(key)?;
                change(&mut record.answer.marks).then_some(())?;
                record.save(key, durability);
                Some(record.set.clone())
            }
        }
    }

    /// Suspends an entry that the server now forbids, or deletes it if that has lasted. Returns the
    /// set of one that is newly suspended, to be committed before anyone is told.
    pub(super) fn deny(&self, entry: &CacheEntry, reply: &Reply) -> Option<Bucket> {
        let mut denial = Denial::AlreadySuspended;
        let suspended = self.mark(entry, Durability::Now, |marks| {
            denial = marks.deny(reply, self.upstream.recheck_readiness(), Instant::now());
            denial == Denial::Suspend
        });
        if denial == Denial::Delete {
            self.remove(entry);
        }
        suspended.inspect(Bucket::exempt)
    }

    pub(super) fn remove(&self, entry: &CacheEntry) {
        match entry {
            CacheEntry::View(view) => {
                view.close_watchers();
                view.discard();
            }
            CacheEntry::Record(key) => self.forget(key),
        }
    }

    /// The node's own clients have none, and may spend the whole budget.
    fn share_of(&self, identity: &Identity) -> Option<Arc<Share>> {
        identity.user().map(|user| self.store.share(user))
    }

    pub(super) fn new_bucket(&self, view: &View) -> Bucket {
        let secret = is_secret(&view.key.resource);
        let bucket = self.store.create(view.role.tier(), view::KIND, secret);
        self.charged(bucket, &view.key.identity)
    }

    /// Has a set's writes to flash paid for by its identity.
    pub(super) fn charged(&self, set: Bucket, identity: &Identity) -> Bucket {
        if let Some(share) = self.share_of(identity) {
            set.charge_to(share);
        }
        set
    }

    /// Puts an entry's changes on flash before a reader is told of them, if the reader can afford that.
    pub(super) async fn commit_for(&self, entry: &CacheEntry, reader: &Identity) {
        let set = match entry {
            CacheEntry::View(view) => view.bucket(),
            CacheEntry::Record(key) => self.records.lock().get(key).map(|it| it.set.clone()),
        };
        match (set, self.share_of(reader)) {
            (Some(set), Some(share)) => set.commit_for(&share).await,
            (Some(set), None) => set.commit().await,
            (None, _) => {}
        }
    }

    /// Whether a pod's identity can afford to have a new answer on flash before it is delivered.
    pub(super) fn can_afford_commit(&self, identity: &Identity) -> bool {
        self.share_of(identity)
            .is_some_and(|share| share.is_ample())
    }
}
