//! What is done to views and records alike.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::key::{RecordKey, is_secret};
use super::metadata::{Denial, EntryMetadata};
use super::view::{self, View};
use super::{Cache, record};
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

/// Those that have views or records.
pub(super) fn identities(cache: &Cache) -> HashSet<Identity> {
    HashSet::from_iter([cache.views.identities(), cache.records.identities()].concat())
}

pub(super) fn all_of(cache: &Cache, identity: &Identity) -> Vec<CacheEntry> {
    let mut entries = Vec::new();
    cache.views.visit(identity, |view| {
        entries.push(CacheEntry::View(view.clone()))
    });
    cache.records.visit(identity, |key, _| {
        entries.push(CacheEntry::Record(key.clone()))
    });
    entries
}

/// Whether an entry is stored, and its metadata and version pass a test.
pub(super) fn has_metadata(
    cache: &Cache,
    entry: &CacheEntry,
    test: impl Fn(&EntryMetadata, Version) -> bool,
) -> bool {
    match entry {
        CacheEntry::View(view) => view.read(|state| {
            state
                .contents
                .version()
                .is_some_and(|at| test(&state.metadata, at))
        }),
        CacheEntry::Record(key) => cache.records.has(key, |it| test(&it.metadata, it.version)),
    }
}

/// Whether it holds more than a refusal.
pub(super) fn has_objects(cache: &Cache, entry: &CacheEntry) -> bool {
    match entry {
        CacheEntry::View(view) => view
            .read(|state| (state.contents.head()).is_some_and(|head| !head.header.kind.is_empty())),
        CacheEntry::Record(key) => cache.records.has(key, record::Answer::has_body),
    }
}

pub(super) fn is_needed(cache: &Cache, entry: &CacheEntry) -> bool {
    match entry {
        CacheEntry::View(view) => view.is_needed(),
        CacheEntry::Record(key) => record::is_needed(cache, key),
    }
}

/// Changes an entry's metadata. If `change` says that it did, that is saved in the bucket that is returned.
pub(super) fn mark(
    cache: &Cache,
    entry: &CacheEntry,
    durability: Durability,
    change: impl FnOnce(&mut EntryMetadata) -> bool,
) -> Option<Bucket> {
    match entry {
        CacheEntry::View(view) => {
            view.update_quietly(|state| change(&mut state.metadata))
                .then_some(())?;
            view.save(durability);
            view.bucket()
        }
        CacheEntry::Record(key) => cache.records.with(key, |record| {
            change(&mut record.answer.metadata).then_some(())?;
            record.save(key, durability);
            Some(record.bucket.clone())
        })?,
    }
}

/// Suspends an entry that the server now forbids, or deletes it if that has lasted. Returns the
/// bucket of one that is newly suspended, to be committed before anyone is told.
pub(super) fn deny(cache: &Cache, entry: &CacheEntry, reply: &Reply) -> Option<Bucket> {
    let mut denial = Denial::AlreadySuspended;
    let suspended = mark(cache, entry, Durability::Now, |metadata| {
        denial = metadata.deny(reply, cache.upstream.recheck_readiness(), Instant::now());
        denial == Denial::Suspend
    });
    if denial == Denial::Delete {
        remove(cache, entry);
    }
    suspended.inspect(Bucket::exempt)
}

pub(super) fn remove(cache: &Cache, entry: &CacheEntry) {
    match entry {
        CacheEntry::View(view) => {
            view.close_watchers();
            view.discard();
        }
        CacheEntry::Record(key) => cache.records.remove(key),
    }
}

/// The node's own clients have none, and may spend the whole budget.
fn share_of(cache: &Cache, identity: &Identity) -> Option<Arc<Share>> {
    identity.user().map(|user| cache.store.share(user))
}

pub(super) fn new_bucket(cache: &Cache, view: &View) -> Bucket {
    let secret = is_secret(&view.key.resource);
    let bucket = cache.store.create(view.role.tier(), view::KIND, secret);
    charged(cache, bucket, &view.key.identity)
}

/// Has a bucket's writes to flash paid for by its identity.
pub(super) fn charged(cache: &Cache, bucket: Bucket, identity: &Identity) -> Bucket {
    if let Some(share) = share_of(cache, identity) {
        bucket.charge_to(share);
    }
    bucket
}

/// Puts an entry's changes on flash before a reader is told of them, if the reader can afford that.
pub(super) async fn commit_for(cache: &Cache, entry: &CacheEntry, reader: &Identity) {
    let bucket = match entry {
        CacheEntry::View(view) => view.bucket(),
        CacheEntry::Record(key) => cache.records.get(key).map(|it| it.bucket),
    };
    match (bucket, share_of(cache, reader)) {
        (Some(bucket), Some(share)) => bucket.commit_for(&share).await,
        (Some(bucket), None) => bucket.commit().await,
        (None, _) => {}
    }
}

/// Whether a pod's identity can afford to have a new answer on flash before it is delivered.
pub(super) fn can_afford_commit(cache: &Cache, identity: &Identity) -> bool {
    share_of(cache, identity).is_some_and(|share| share.is_ample())
}
