//! Makes room under the quota. The identity that has most gives up its longest unused, and what a
//! boot needs never goes.

pub mod pods;

use std::cmp::Reverse;

use tokio::time::Instant;

use super::Cache;
use super::entry::{self, CacheEntry};
use super::key::RecordKey;
use super::record::Record;
use super::view::View;
use crate::auth::Identity;
use crate::store::{StoreError, Tier};

/// Each view and record costs some memory whatever its size.
const MAX_ENTRIES: usize = 4096;

/// Whether an entry is followed, and when it was last used. The lowest goes first.
type Rank = (bool, u64);

/// What one identity has stored.
#[derive(Default)]
struct Usage {
    entries: usize,
    bytes: u64,
    /// The first to go of those that may.
    oldest: Option<(Rank, CacheEntry)>,
}

impl Usage {
    fn add(
        &mut self,
        entries: usize,
        bytes: u64,
        rank: Option<Rank>,
        entry: impl FnOnce() -> CacheEntry,
    ) {
        self.entries += entries;
        self.bytes += bytes;
        if let Some(rank) = rank
            && self.oldest.as_ref().is_none_or(|(old, _)| rank < *old)
        {
            self.oldest = Some((rank, entry()));
        }
    }

    fn add_record(&mut self, entries: usize, key: &RecordKey, record: &Record) {
        let rank = Some((false, record.answer.metadata.used));
        self.add(entries, record.bucket.size(), rank, || {
            CacheEntry::Record(key.clone())
        });
    }
}

/// Whether a view may grow.
pub(super) fn room_for(cache: &Cache, view: &View) -> Result<(), StoreError> {
    if !pods::admits_rows(cache, view) {
        return Err(StoreError::NoRoom);
    }
    if !is_crowded(cache) {
        return Ok(());
    }
    let needed = view.is_needed();
    // A view that will never fit must not push out everything else first.
    let hopeless = view.size() > cache.store.capacity() / 2;
    // kubelet may ask for a new pod's Secret before it is pinned.
    let for_a_boot = needed || view.role.tier() == Tier::Boot;
    let made =
        (needed || !hopeless) && make_room(cache, Some(&view.key.identity), Some(view), for_a_boot);
    if made || needed {
        Ok(())
    } else {
        Err(StoreError::NoRoom)
    }
}

/// Returns whether there is room. Followed views give way only to what a boot needs, or to an identity that has less.
pub(super) fn make_room(
    cache: &Cache,
    wanting: Option<&Identity>,
    growing: Option<&View>,
    needed: bool,
) -> bool {
    while is_crowded(cache) {
        match victim(cache, wanting, growing, needed) {
            Some(CacheEntry::View(view)) => {
                tracing::debug!("dropping {} to make room", view.key);
                if view.is_followed() {
                    view.store_failed(StoreError::NoRoom);
                }
                view.discard();
            }
            Some(CacheEntry::Record(key)) => cache.records.remove(&key),
            None => return false,
        }
    }
    true
}

fn is_crowded(cache: &Cache) -> bool {
    let entries = || cache.views.count() + cache.records.count();
    if entries() > MAX_ENTRIES {
        cache.views.tidy(Instant::now());
    }
    entries() > MAX_ENTRIES || cache.store.over_quota()
}

/// Of the identity that has most, and never of one that has less than the one that wants more.
fn victim(
    cache: &Cache,
    wanting: Option<&Identity>,
    growing: Option<&View>,
    needed: bool,
) -> Option<CacheEntry> {
    let by_bytes = cache.store.over_quota();
    let mut usages = Vec::from_iter(entry::identities(cache).into_iter().map(|identity| {
        let usage = usage(cache, &identity, growing);
        let amount = if by_bytes {
            usage.bytes
        } else {
            usage.entries as u64
        };
        (amount, identity, usage.oldest)
    }));
    usages.sort_by_key(|(amount, ..)| Reverse(*amount));
    for (_, identity, oldest) in usages {
        let is_own = wanting == Some(&identity);
        // kubelet's and the shared views serve everyone.
        let gives_way = wanting.is_some() && !is_own && identity != Identity::Node;
        match oldest {
            Some(((followed, _), entry)) if !followed || needed || gives_way => {
                return Some(entry);
            }
            _ if is_own && !needed && identity != Identity::Node => return None,
            _ => {}
        }
    }
    None
}

/// Of what no boot needs.
fn usage(cache: &Cache, identity: &Identity, growing: Option<&View>) -> Usage {
    let (mut usage, now) = (Usage::default(), Instant::now());
    cache.views.visit(identity, |view| {
        let is_growing = growing.is_some_and(|growing| std::ptr::eq(growing, &**view));
        if !view.is_needed() {
            view.read(|state| {
                let rank = (state.contents.is_written() && !is_growing)
                    .then(|| (state.demand.is_followed(now), state.metadata.used));
                // What the node follows serves all its clients, and is not held against the rest.
                let is_common = *identity == Identity::Node && state.demand.is_followed(now);
                let bytes = if is_common { 0 } else { state.contents.size() };
                usage.add(1, bytes, rank, || CacheEntry::View(view.clone()));
            });
        }
    });
    cache.records.visit(identity, |key, record| {
        if !key.is_csi_node() && !record.answer.metadata.for_pods {
            usage.add_record(1, key, record);
        }
    });
    usage
}
