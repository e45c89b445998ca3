//! A view's recent events. Bounded, so that a reflector never waits for a client.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::api::Version;
use crate::api::body::HUGE_OBJECT_BYTES;
use crate::api::watch::Event;

/// What one watch cache holds, and what all do together.
const OWN_BYTES: usize = 1 << 20;
const ALL_BYTES: usize = 3 << 20;
/// What a watch cache may hold even when the others have taken it all.
const FAIR_BYTES: usize = 16 << 10;
/// Long enough for a client to get from its list to its watch.
const MAX_AGE: Duration = Duration::from_secs(60);
/// How much a watcher takes at a time.
const READ_BYTES: usize = 32 << 10;

/// What all watch caches hold.
pub type WatchCacheBytes = Arc<AtomicUsize>;

#[derive(Default)]
pub struct WatchCache {
    events: VecDeque<(Instant, Arc<Event>)>,
    /// What some of them replaced.
    previous: HashMap<Version, Bytes>,
    bytes: usize,
    all_bytes: WatchCacheBytes,
    /// Every event after this version is here.
    pub floor: Version,
    /// Where the history began; what came before was never seen.
    pub origin: Version,
    /// The newest bookmark from the server.
    pub bookmark: Version,
}

impl WatchCache {
    pub fn new(all_bytes: WatchCacheBytes) -> Self {
        let mut empty = Self::default();
        empty.all_bytes = all_bytes;
        empty
    }

    pub fn restart(&mut self, version: Version) {
        self.trim(|_| true);
        (self.floor, self.origin, self.bookmark) = (version, version, 0);
    }

    pub fn extend(&mut self, events: impl IntoIterator<Item = Arc<Event>>, now: Instant) {
        self.trim(|watch_cache| watch_cache.bytes > OWN_BYTES || watch_cache.crowds());
        for event in events {
            self.count(&event.line);
            self.events.push_back((now, event));
        }
    }

    /// Once the watchers have had their turn, even the newest batch goes if all watch caches hold too much.
    pub fn give_way(&mut self) {
        self.trim(Self::crowds);
    }

    /// For a view that no watcher will read for a while.
    pub fn release(&mut self) {
        self.trim(|watch_cache| watch_cache.bytes > FAIR_BYTES);
    }

    /// For a pod's view. A client that misses this much lists again.
    pub fn shed_huge(&mut self, is_watched: bool) {
        let kept_in_all = if is_watched { ALL_BYTES / 2 } else { 0 };
        self.trim(|watch_cache| {
            watch_cache.bytes > HUGE_OBJECT_BYTES
                && watch_cache.all_bytes.load(Relaxed) > kept_in_all
        });
    }

    fn crowds(&self) -> bool {
        self.bytes > FAIR_BYTES && self.all_bytes.load(Relaxed) > ALL_BYTES
    }

    /// Keeps the object that an event replaced, for as long as the event.
    pub fn set_previous(&mut self, version: Version, object: Bytes) {
        self.count(&object);
        self.previous.insert(version, object);
    }

    pub fn previous(&self, version: Version) -> Option<Bytes> {
        self.previous.get(&version).cloned()
    }

    fn count(&mut self, held: &[u8]) {
        self.bytes += held.len();
        self.all_bytes.fetch_add(held.len(), Relaxed);
    }

    pub fn expire(&mut self, now: Instant) {
        self.trim(|it| {
            it.events
                .front()
                .is_some_and(|(at, _)| *at + MAX_AGE <= now)
        });
        self.events.shrink_to_fit();
        self.previous.shrink_to_fit();
    }

    /// Some of the events after `cursor`; at least one, if there is any.
    pub fn after(&self, cursor: Version) -> Vec<Arc<Event>> {
        // Watchers are mostly at the end, where a search from the middle would touch cold memory.
        let mut newest = self.events.iter().rev().take(2);
        let first = match newest.position(|(_, event)| event.version <= cursor) {
            Some(unread) => self.events.len() - unread,
            None => (self.events).partition_point(|(_, event)| event.version <= cursor),
        };
        let (mut taken, mut bytes) = (Vec::new(), 0);
        for (_, event) in self.events.range(first..) {
            bytes += event.line.len();
            if bytes > READ_BYTES && !taken.is_empty() {
                break;
            }
            taken.push(event.clone());
        }
        taken
    }

    fn trim(&mut self, too_much: impl Fn(&Self) -> bool) {
        while too_much(self)
            && let Some((_, event)) = self.events.pop_front()
        {
            self.floor = event.version;
            let previous = self.previous.remove(&event.version).unwrap_or_default();
            let freed = event.line.len() + previous.len();
            self.bytes -= freed;
            self.all_bytes.fetch_sub(freed, Relaxed);
        }
    }
}

impl Drop for WatchCache {
    fn drop(&mut self) {
        self.restart(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_every_event_once_or_finds_itself_below_the_floor() {
        let mut rng = fastrand::Rng::with_seed(1);
        let all = WatchCacheBytes::default();
        let mut watch_cache = WatchCache::new(all.clone());
        let (mut cursor, mut fell) = (0, 0);
        for version in 1..3000 {
            let padding = " ".repeat(rng.usize(..19_000));
            let object = format!(r#"{{"metadata":{{"resourceVersion":"{version}"}}}}"#);
            let line = format!(r#"{{"type":"ADDED","object":{object}{padding}}}"#);
            watch_cache.extend([Event::parse(line.into()).unwrap().into()], Instant::now());
            assert!(all.load(Relaxed) <= OWN_BYTES + 20_000);
            if cursor < watch_cache.floor {
                (cursor, fell) = (version, fell + 1);
            } else if rng.u8(0..4) == 0 {
                let before = cursor;
                for event in watch_cache.after(cursor) {
                    cursor += 1;
                    assert_eq!(event.version, cursor);
                }
                assert!(cursor > before);
            }
        }
        assert!(fell > 0);
        watch_cache.expire(Instant::now() + MAX_AGE);
        assert_eq!(
            (
                all.load(Relaxed),
                watch_cache.floor,
                watch_cache.after(0).len()
            ),
            (0, 2999, 0)
        );
    }
}
