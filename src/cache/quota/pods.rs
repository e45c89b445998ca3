//! Keeps each pod's identity within its quota in the cache, so that what it asks for beyond that
//! pushes out only what it asked for before.

use std::sync::Arc;

use tokio::time::Instant;

use super::Usage;
use crate::auth::Identity;
use crate::cache::Cache;
use crate::cache::entry::{self, CacheEntry};
use crate::cache::key::{RecordKey, ViewKey};
use crate::cache::view::View;

/// How many views and records one identity may have, and all pods' together.
const ENTRIES: usize = 512;
const ENTRIES_IN_ALL: usize = 1280;
/// An entry counts once more for each of these in its query, which is held in memory.
const QUERY_BYTES: usize = 512;
const MODEST_BYTES: u64 = 256 << 10;
/// How many of all pods' views are followed on after their last watcher.
const LINGERING: usize = 64;

/// Whether the view may exist. If it does not yet, room is made for it.
pub fn admits_view(cache: &Cache, key: &ViewKey) -> bool {
    if key.identity == Identity::Node || cache.views.get(key).is_some() {
        return true;
    }
    end_lingering(cache);
    shrink(cache, &key.identity, |usage| usage.entries >= ENTRIES)
        && fits_among_pods(cache, &key.identity)
}

/// Whether the record may be written.
pub fn admits_record(cache: &Cache, key: &RecordKey) -> bool {
    let exists = cache.records.contains(key);
    let entries = ENTRIES + usize::from(exists);
    let too_much = |usage: &Usage| usage.entries >= entries || usage.bytes > max_bytes(cache);
    key.identity == Identity::Node
        || (!congests(cache, &key.identity)
            && shrink(cache, &key.identity, too_much)
            && (exists || fits_among_pods(cache, &key.identity)))
}

/// Whether the view may grow within its identity's quota.
pub fn admits_rows(cache: &Cache, view: &View) -> bool {
    if view.key.identity == Identity::Node {
        return true;
    }
    if congests(cache, &view.key.identity) {
        return false;
    }
    let too_much = |usage: &Usage| usage.bytes > max_bytes(cache);
    if cache.store.payload() <= max_bytes(cache) {
        return true;
    }
    // A view that may never fit must not push out everything else first.
    if view.size() > max_bytes(cache) / 2 {
        return !too_much(&usage(cache, &view.key.identity));
    }
    shrink(cache, &view.key.identity, too_much)
}

/// What is left of the room for unwritten changes is for the Services, and for those who hold little.
fn congests(cache: &Cache, identity: &Identity) -> bool {
    cache.store.is_congested() && usage(cache, identity).bytes > MODEST_BYTES
}

fn max_bytes(cache: &Cache) -> u64 {
    cache.store.capacity() / 2
}

/// Returns whether enough could be dropped.
fn shrink(cache: &Cache, identity: &Identity, too_much: impl Fn(&Usage) -> bool) -> bool {
    loop {
        let usage = usage(cache, identity);
        match (too_much(&usage), usage.oldest) {
            (false, _) => return true,
            (true, None) => return false,
            (true, Some((_, CacheEntry::Record(key)))) => cache.records.remove(&key),
            (true, Some((_, CacheEntry::View(view)))) => {
                view.discard();
                cache.views.remove(&view.key);
            }
        }
    }
}

fn usage(cache: &Cache, identity: &Identity) -> Usage {
    let mut usage = Usage::default();
    let weight =
        |query: [&str; 5]| 1 + query.iter().map(|part| part.len()).sum::<usize>() / QUERY_BYTES;
    cache.views.visit(identity, |view| {
        let (key, asked) = (&view.key, &view.key.selection);
        let (namespace, resource) = (&asked.namespace, &key.resource.plural);
        let entries = weight([
            resource,
            namespace,
            &asked.labels,
            &asked.fields,
            &key.extra,
        ]);
        // One that holds nothing goes before any that does.
        let used = if view.is_absent() {
            0
        } else {
            view.last_used()
        };
        let rank = (Arc::strong_count(view) == 1).then_some((false, used));
        usage.add(entries, view.size(), rank, || {
            CacheEntry::View(view.clone())
        });
    });
    cache.records.visit(identity, |key, record| {
        let (namespace, resource) = (&key.namespace, &key.resource.plural);
        let entries = weight([resource, namespace, &key.name, &key.subresource, &key.extra]);
        usage.add_record(entries, key, record);
    });
    usage
}

/// Whether the identity may have one more entry. Those above an equal share make room.
fn fits_among_pods(cache: &Cache, identity: &Identity) -> bool {
    let pods = (entry::identities(cache).into_iter()).filter(|pod| *pod != Identity::Node);
    let mut pods = Vec::from_iter(pods.map(|pod| (usage(cache, &pod).entries, pod)));
    let mut total: usize = pods.iter().map(|(entries, _)| entries).sum();
    let equal = ENTRIES_IN_ALL / pods.len().max(1);
    pods.sort_unstable();
    while let Some((entries, pod)) = pods.pop().filter(|_| total >= ENTRIES_IN_ALL) {
        let most = entries
            .saturating_sub(total + 1 - ENTRIES_IN_ALL)
            .max(equal);
        shrink(cache, &pod, |usage| usage.entries > most);
        total = total + usage(cache, &pod).entries - entries;
    }
    total < ENTRIES_IN_ALL || usage(cache, identity).entries <= equal
}

/// Otherwise clients that keep changing their queries would leave a trail of open watches.
fn end_lingering(cache: &Cache) {
    let (now, mut views) = (Instant::now(), cache.views.all());
    views.retain(|view| {
        view.key.identity != Identity::Node
            && view.read(|state| state.demand.lingers_until(now).is_some())
    });
    if views.len() >= LINGERING {
        (views.iter()).for_each(|view| view.update(|state| state.demand.stop_lingering()));
    }
}
