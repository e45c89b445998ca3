//! Keeps each pod's identity within its portion of the cache, so that what it asks for beyond that
//! pushes out only what it asked for before.

use std::sync::Arc;

use tokio::time::Instant;

use super::Cache;
use super::entry::CacheEntry;
use super::key::{RecordKey, ViewKey};
use super::view::View;
use crate::auth::Identity;

/// How many views and records one identity may have, and all pods' together.
const ENTRIES: usize = 512;
const ENTRIES_IN_ALL: usize = 1280;
/// An entry counts once more for each of these in its question, which is held in memory.
const QUESTION_BYTES: usize = 512;
const MODEST_BYTES: u64 = 256 << 10;
/// How many of all pods' views are followed on after their last watcher.
const LINGERING: usize = 64;

#[derive(Default)]
struct Portion {
    entries: usize,
    bytes: u64,
    /// Of what is not in use, the longest unused.
    oldest: Option<(u64, CacheEntry)>,
}

impl Portion {
    fn offer(&mut self, used: u64, entry: impl FnOnce() -> CacheEntry) {
        if self.oldest.as_ref().is_none_or(|(old, _)| used < *old) {
            self.oldest = Some((used, entry()));
        }
    }
}

impl Cache {
    /// Whether the view may exist. If it does not yet, room is made for it.
    pub(super) fn admits_view(&self, key: &ViewKey) -> bool {
        if key.identity == Identity::Node || self.views.lock().contains_key(key) {
            return true;
        }
        self.end_lingering();
        self.shrink(&key.identity, |portion| portion.entries >= ENTRIES)
            && self.fits_among_pods(&key.identity)
    }

    /// Whether the record may be written.
    pub(super) fn admits_record(&self, key: &RecordKey) -> bool {
        let exists = self.records.lock().contains_key(key);
        let entries = ENTRIES + usize::from(exists);
        let too_much =
            |portion: &Portion| portion.entries >= entries || portion.bytes > self.portion_bytes();
        key.identity == Identity::Node
            || (!self.congests(&key.identity)
                && self.shrink(&key.identity, too_much)
                && (exists || self.fits_among_pods(&key.identity)))
    }

    /// Whether the view may grow within its identity's portion.
    pub(super) fn admits_rows(&self, view: &View) -> bool {
        if view.key.identity == Identity::Node {
            return true;
        }
        if self.congests(&view.key.identity) {
            return false;
        }
        let too_much = |portion: &Portion| portion.bytes > self.portion_bytes();
        if self.store.payload() <= self.portion_bytes() {
            return true;
        }
        // A view that may never fit must not push out everything else first.
        if view.size() > self.portion_bytes() / 2 {
            return !too_much(&self.portion(&view.key.identity));
        }
        self.shrink(&view.key.identity, too_much)
    }

    /// What is left of the room for unwritten changes is for the Services, and for those who hold little.
    fn congests(&self, identity: &Identity) -> bool {
        self.store.is_congested() && self.portion(identity).bytes > MODEST_BYTES
    }

    fn portion_bytes(&self) -> u64 {
        self.store.capacity() / 2
    }

    /// Returns whether enough could be dropped.
    fn shrink(&self, identity: &Identity, too_much: impl Fn(&Portion) -> bool) -> bool {
        loop {
            let portion = self.portion(identity);
            match (too_much(&portion), portion.oldest) {
                (false, _) => return true,
                (true, None) => return false,
                (true, Some((_, CacheEntry::Record(key)))) => self.forget(&key),
                (true, Some((_, CacheEntry::View(view)))) => {
                    view.discard();
                    self.views.lock().remove(&view.key);
                }
            }
        }
    }

    fn portion(&self, identity: &Identity) -> Portion {
        let mut portion = Portion::default();
        let weight = |question: [&str; 5]| {
            1 + question.iter().map(|part| part.len()).sum::<usize>() / QUESTION_BYTES
        };
        self.visit_views(identity, |view| {
            let (key, asked) = (&view.key, &view.key.selection);
            let (namespace, resource) = (&asked.namespace, &key.resource.plural);
            portion.entries += weight([
                resource,
                namespace,
                &asked.labels,
                &asked.fields,
                &key.extra,
            ]);
            portion.bytes += view.size();
            // One that holds nothing goes before any that does.
            let used = if view.is_absent() {
                0
            } else {
                view.last_used()
            };
            if Arc::strong_count(view) == 1 {
                portion.offer(used, || CacheEntry::View(view.clone()));
            }
        });
        self.visit_records(identity, |key, record| {
            let (namespace, resource) = (&key.namespace, &key.resource.plural);
            portion.entries +=
                weight([resource, namespace, &key.name, &key.subresource, &key.extra]);
            portion.bytes += record.set.size();
            portion.offer(record.answer.marks.used, || CacheEntry::Record(key.clone()));
        });
        portion
    }

    /// Whether the identity may have one more entry. Those above an equal share make room.
    fn fits_among_pods(&self, identity: &Identity) -> bool {
        let pods = (self.identities().into_iter()).filter(|pod| *pod != Identity::Node);
        let mut pods = Vec::from_iter(pods.map(|pod| (self.portion(&pod).entries, pod)));
        let mut total: usize = pods.iter().map(|(entries, _)| entries).sum();
        let equal = ENTRIES_IN_ALL / pods.len().max(1);
        pods.sort_unstable();
        while let Some((entries, pod)) = pods.pop().filter(|_| total >= ENTRIES_IN_ALL) {
            let most = entries
                .saturating_sub(total + 1 - ENTRIES_IN_ALL)
                .max(equal);
            self.shrink(&pod, |portion| portion.entries > most);
            total = total + self.portion(&pod).entries - entries;
        }
        total < ENTRIES_IN_ALL || self.portion(identity).entries <= equal
    }

    /// Otherwise clients that keep changing their questions would leave a trail of open watches.
    fn end_lingering(&self) {
        let (now, mut views) = (Instant::now(), self.all_views());
        views.retain(|view| {
            view.key.identity != Identity::Node
                && view.read(|state| state.demand.lingers_until(now).is_some())
        });
        if views.len() >= LINGERING {
            (views.iter()).for_each(|view| view.update(|state| state.demand.stop_lingering()));
        }
    }
}
