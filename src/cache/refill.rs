//! Fetches again what the bulk file has lost. Most of it would come back by itself, but a pod reads
//! some things only as it starts, and would miss them at the next boot. So the boot file keeps an
//! inventory of the bulk file's keys.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::entry::{self, CacheEntry};
use super::key::{RecordKey, ViewKey};
use super::quota::pods;
use super::{Cache, get, refresh};
use crate::auth::{Caller, Identity};
use crate::store::{Durability, PersistentMap, Store, Tier};

/// The inventory is in memory too, and no pod may fill the boot file with it.
const IDENTITY_BYTES: usize = 32 << 10;
const ALL_BYTES: usize = 256 << 10;
/// An identity's keys are looked at once in this time, and when their number changes, so many times at most.
const INTERVAL: Duration = Duration::from_secs(600);
const LOOKS: u8 = 4;
/// What the server has not given after so many tries is left to its next reader. After an outage
/// the first may fail, until kubelet has renewed the pod's token.
const TRIES: u8 = 10;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Key {
    View(ViewKey),
    Record(RecordKey),
}

pub struct Inventory {
    /// By an identity's JSON, the JSON of its keys without it.
    stored: Arc<PersistentMap<String>>,
    /// With how often each has been tried.
    lost: Mutex<Vec<(Key, u8)>>,
    /// Since when they are counted, and each identity's.
    looks: Mutex<(Instant, HashMap<Identity, Looks>)>,
}

/// How often an identity's keys were looked at, and how many it then had.
type Looks = (u8, usize);

impl Key {
    /// `None` unless the entry is in the bulk file.
    fn of(entry: CacheEntry) -> Option<Self> {
        match entry {
            CacheEntry::View(view) => (view.role.tier() == Tier::Bulk && !view.is_absent())
                .then(|| Self::View(ViewKey::clone(&view.key))),
            CacheEntry::Record(key) => (key.tier() == Tier::Bulk).then_some(Self::Record(key)),
        }
    }

    fn identity(&self) -> &Identity {
        match self {
            Self::View(key) => &key.identity,
            Self::Record(key) => &key.identity,
        }
    }

    fn with(mut self, identity: Identity) -> Self {
        match &mut self {
            Self::View(key) => key.identity = identity,
            Self::Record(key) => key.identity = identity,
        }
        self
    }

    fn is_stored(&self, cache: &Cache) -> bool {
        match self {
            Self::View(key) => (cache.views.get(key).and_then(|view| view.bucket()))
                .is_some_and(|it| !it.is_gone()),
            Self::Record(key) => cache.records.with(key, |it| it.bucket.is_gone()) == Some(false),
        }
    }
}

impl Inventory {
    pub fn start(store: &Store) -> Self {
        Self {
            stored: PersistentMap::start(store, Tier::Boot, "inventory"),
            lost: Mutex::default(),
            looks: Mutex::new((Instant::now(), HashMap::new())),
        }
    }

    /// Those who miss something, each once.
    pub fn losers(&self) -> BTreeSet<Identity> {
        self.lost
            .lock()
            .iter()
            .map(|(key, _)| key.identity().clone())
            .collect()
    }

    pub(super) fn retain(&self, stays: impl Fn(&Identity) -> bool) {
        self.lost.lock().retain(|(key, _)| stays(key.identity()));
        (self.stored)
            .retain(|identity, _| serde_json::from_str(identity).is_ok_and(|it| stays(&it)));
    }

    pub(super) async fn loaded(&self) {
        self.stored.loaded().await;
    }

    /// Those that it has keys of.
    pub(super) fn identities(&self) -> Vec<Identity> {
        let parse = |json: &String| serde_json::from_str(json).ok();
        self.stored
            .read(|all| all.keys().filter_map(parse).chain(self.losers()).collect())
    }
}

/// Finds what is lost, at the start and before the entries of a damaged file are forgotten.
pub(super) fn find_losses(cache: &Cache) {
    let inventory = &cache.inventory;
    let mut keys = BTreeSet::new();
    for identity in entry::identities(cache) {
        keys.extend(
            entry::all_of(cache, &identity)
                .into_iter()
                .filter_map(Key::of),
        );
    }
    for (identity, listed) in inventory.stored.read(Clone::clone) {
        let listed: Vec<Key> = serde_json::from_str(&listed).unwrap_or_default();
        if let Ok(identity) = serde_json::from_str::<Identity>(&identity) {
            keys.extend(listed.into_iter().map(|key| key.with(identity.clone())));
        }
    }
    let mut lost = inventory.lost.lock();
    keys.extend(lost.drain(..).map(|(key, _)| key));
    lost.extend(
        keys.into_iter()
            .filter(|key| !key.is_stored(cache))
            .map(|key| (key, 0)),
    );
    if !lost.is_empty() {
        cache.relist_needed.notify_one();
    }
}

/// Asks for what one identity has lost, in its own name. Without a `caller` that counts as a try.
pub(super) async fn fetch(cache: &Arc<Cache>, identity: &Identity, caller: Option<&Caller>) {
    let lost = &cache.inventory.lost;
    let own = Vec::from_iter(
        (lost.lock().iter().map(|(key, _)| key))
            .filter(|key| key.identity() == identity)
            .cloned(),
    );
    for key in own {
        match (&key, caller) {
            _ if key.is_stored(cache) => {}
            (Key::Record(key), Some(caller)) => get::refetch(cache, caller, key).await,
            (Key::View(key), Some(caller)) if pods::admits_view(cache, key) => {
                refresh::view(cache, &cache.view(key.clone()).await, caller).await;
            }
            _ => {}
        }
        let link = cache.upstream.link();

        if !link.is_up() || caller.is_some_and(|caller| !link.serves(&caller.credential)) {
            return;
        }
        let is_stored = key.is_stored(cache);
        lost.lock().retain_mut(|(other, tries)| {
            *tries += u8::from(*other == key);
            *other != key || (!is_stored && *tries < TRIES)
        });
    }
}

/// Brings the inventory up to date. It goes to flash with the boot file's next commit.
pub(super) fn take_inventory(cache: &Cache) {
    let (Inventory { stored, lost, .. }, mut looks) =
        (&cache.inventory, cache.inventory.looks.lock());
    if looks.0.elapsed() >= INTERVAL {
        *looks = (Instant::now(), HashMap::new());
    }
    for identity in entry::identities(cache) {
        let entries = entry::all_of(cache, &identity);
        let (times, count) = looks.1.entry(identity.clone()).or_default();
        let is_waiting = lost
            .lock()
            .iter()
            .any(|(key, _)| *key.identity() == identity);
        if is_waiting || *count == entries.len() || *times >= LOOKS {
            continue;
        }
        (*times, *count) = (*times + 1, entries.len());
        let name = serde_json::json!(identity).to_string();
        let others: usize = stored.read(|all| {
            all.iter()
                .filter(|it| *it.0 != name)
                .map(|it| it.1.len())
                .sum()
        });
        let mut room = IDENTITY_BYTES.min(ALL_BYTES.saturating_sub(others));
        let keys = entries.into_iter().filter_map(Key::of);
        let keys = keys.map(|key| serde_json::json!(key.with(Identity::Node)).to_string());
        let fitting = keys.take_while(|key| {
            room.checked_sub(key.len() + 1)
                .map(|left| room = left)
                .is_some()
        });
        let listed = format!("[{}]", Vec::from_iter(fitting).join(","));
        if stored.read(|all| all.get(&name) != Some(&listed)) {
            stored.insert_with(&name, listed, Durability::Whenever);
        }
    }
}
