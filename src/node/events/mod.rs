//! The node's Events. Those that the cloud has not heard wait on flash for the link. Those that it has
//! are kept for an hour too, since a node may not list Events, and offline nobody could.

mod replay;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use crate::api::object;
use crate::auth::{Auth, Identity};
use crate::host::clock;
use crate::store::{Durability, PersistentMap, Store, Tier};
use crate::upstream::Upstream;

const ALL_BYTES: usize = 512 << 10;
/// Of those that the cloud has. This is all that an online node spends on Events.
const SENT_BYTES: usize = 128 << 10;
/// Of those that one service account wrote, and of all accounts'. They push none of kubelet's out.
const ACCOUNT_BYTES: usize = 32 << 10;
const ALL_ACCOUNTS_BYTES: usize = 128 << 10;
const MAX_EVENT_BYTES: usize = 8 << 10;
/// As long as the API server keeps one.
const SENT_SECONDS: u64 = 3600;
const TALLY: &str = "tally";

/// Counts over the life of the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Those that came while the cloud could not be told. A repeat counts too.
    pub events: u64,
    pub warnings: u64,
    /// Those that had no room, or that the server refused.
    pub dropped: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Kept {
    json: Arc<str>,
    is_sent: bool,
    is_warning: bool,
    /// When it last changed here, in seconds since 1970.
    changed: u64,
    #[serde(default)]
    writer: Identity,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Entry {
    Event(Kept),
    Tally(Tally),
}

pub struct Events {
    stored: Arc<PersistentMap<Entry>>,
    changed: watch::Sender<()>,
    first_tally: OnceLock<Tally>,
}

impl Events {
    pub(super) fn start(store: &Store, upstream: Arc<Upstream>, auth: Arc<Auth>) -> Arc<Self> {
        let events = Arc::new(Self {
            stored: PersistentMap::start(store, Tier::Bulk, "events"),
            changed: Default::default(),
            first_tally: OnceLock::new(),
        });
        tokio::spawn(replay::run(events.clone(), upstream, auth));
        events
    }

    /// Returns the tally as the last run left it.
    pub async fn loaded(&self) -> Tally {
        self.stored.loaded().await;
        *self.first_tally.get_or_init(|| self.tally())
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Takes in one that the cloud has.
    pub fn heard(&self, event: Value) {
        self.keep(event, true, &Identity::Node);
    }

    /// Takes in one for the cloud, or a later state of one. `None` if it has no name, or is too large.
    pub async fn add(&self, event: Value) -> Option<()> {
        self.add_as(&Identity::Node, event).await
    }

    /// Takes in a new one from a pod. `None` also if its name is taken, or its account has no room.
    pub async fn add_for(&self, account: &Identity, key: &str, event: Value) -> Option<()> {
        self.loaded().await;
        let size = event.to_string().len();
        let fits = self.stored.read(|all| {
            let bytes = |counts: &dyn Fn(&Identity) -> bool| -> usize {
                let waiting = events_in(all).filter(|(_, it)| !it.is_sent && counts(&it.writer));
                size + waiting.map(|(_, it)| it.json.len()).sum::<usize>()
            };
            !all.contains_key(key)
                && bytes(&|writer| writer == account) <= ACCOUNT_BYTES
                && bytes(&|writer| writer.user().is_some()) <= ALL_ACCOUNTS_BYTES
                && bytes(&|_| true) <= ALL_BYTES
        });
        fits.then_some(())?;
        self.add_as(account, event).await
    }

    async fn add_as(&self, writer: &Identity, event: Value) -> Option<()> {
        self.loaded().await;
        let is_warning = event["type"] == "Warning";
        self.keep(event, false, writer)?;
        self.count(|tally| {
            tally.events += 1;
            tally.warnings += u64::from(is_warning);
        });
        Some(())
    }

    /// Returns once all are on flash.
    pub async fn commit(&self) {
        self.stored.commit().await;
    }

    pub async fn get(&self, key: &str) -> Option<Value> {
        self.loaded().await;
        self.stored.read(|all| match all.get(key)? {
            Entry::Event(kept) => serde_json::from_str(&kept.json).ok(),
            Entry::Tally(_) => None,
        })
    }

    /// Their keys and JSON, in the order in which they last changed.
    pub fn all(&self) -> Vec<(String, Arc<str>)> {
        self.select(|_| true)
            .into_iter()
            .map(|(key, kept)| (key, kept.json))
            .collect()
    }

    pub fn waiting(&self) -> usize {
        self.stored
            .read(|all| events_in(all).filter(|(_, kept)| !kept.is_sent).count())
    }

    pub fn tally(&self) -> Tally {
        self.stored.read(|all| match all.get(TALLY) {
            Some(Entry::Tally(tally)) => *tally,
            _ => Tally::default(),
        })
    }

    fn select(&self, wanted: fn(&Kept) -> bool) -> Vec<(String, Kept)> {
        let mut selected: Vec<_> = self.stored.read(|all| {
            let events = events_in(all).filter(|(_, kept)| wanted(kept));
            events
                .map(|(key, kept)| (key.clone(), kept.clone()))
                .collect()
        });
        selected.sort_unstable_by(|one, other| {
            (one.1.changed, &one.0).cmp(&(other.1.changed, &other.0))
        });
        selected
    }

    fn keep(&self, mut event: Value, is_sent: bool, writer: &Identity) -> Option<()> {
        let metadata = event.get_mut("metadata")?.as_object_mut()?;
        metadata.retain(|field, _| {
            matches!(
                field.as_str(),
                "name" | "namespace" | "annotations" | "labels"
            )
        });
        let key = object::key(
            metadata.get("namespace")?.as_str()?,
            metadata.get("name")?.as_str()?,
        );
        (event["kind"], event["apiVersion"]) = ("Event".into(), "v1".into());
        let json = Some(event.to_string()).filter(|json| json.len() <= MAX_EVENT_BYTES)?;
        let changed = clock::now().unwrap_or_default();
        self.put(
            &key,
            Kept {
                json: json.into(),
                is_sent,
                is_warning: event["type"] == "Warning",
                changed,
                writer: writer.clone(),
            },
        );
        if is_sent {
            let has_expired = |it: &Kept| it.is_sent && it.changed.abs_diff(changed) > SENT_SECONDS;
            self.forget(|_, kept| has_expired(kept));
        }
        while let Some((excess, was_sent)) = self.stored.read(|all| excess(all, is_sent)) {
            self.forget(|key, _| key == excess);
            if !was_sent {
                self.count(|tally| tally.dropped += 1);
            }
        }
        Some(())
    }

    /// The server has had its say on this state of an Event. A later one still waits.
    fn settle(&self, key: &str, sent: &Kept) {
        if self
            .stored
            .read(|all| matches!(all.get(key), Some(Entry::Event(now)) if now == sent))
        {
            self.stored.insert(
                key,
                Entry::Event(Kept {
                    is_sent: true,
                    ..sent.clone()
                }),
            );
        }
    }

    /// What the cloud has is not worth a write of its own.
    fn put(&self, key: &str, kept: Kept) {
        let durability = if kept.is_sent {
            Durability::Whenever
        } else {
            Durability::Batch
        };
        self.stored.insert_with(key, Entry::Event(kept), durability);
        self.changed.send_replace(());
    }

    fn forget(&self, goes: impl Fn(&str, &Kept) -> bool) {
        let stays =
            |key: &str, entry: &Entry| !matches!(entry, Entry::Event(kept) if goes(key, kept));
        self.stored.retain_with(stays, Durability::Whenever);
    }

    fn count(&self, change: impl FnOnce(&mut Tally)) {
        let mut tally = self.tally();
        change(&mut tally);
        self.stored.insert(TALLY, Entry::Tally(tally));
    }
}

fn events_in(all: &HashMap<String, Entry>) -> impl Iterator<Item = (&String, &Kept)> {
    all.iter().filter_map(|(key, entry)| match entry {
        Entry::Event(kept) => Some((key, kept)),
        Entry::Tally(_) => None,
    })
}

/// While they take too much: the next to go, and whether the cloud has it. Warnings go last.
fn excess(all: &HashMap<String, Entry>, is_online: bool) -> Option<(String, bool)> {
    let bytes = |only_sent: bool| -> usize {
        let counted = events_in(all).filter(|(_, kept)| kept.is_sent || !only_sent);
        counted.map(|(_, kept)| kept.json.len()).sum()
    };
    (bytes(false) > ALL_BYTES || (is_online && bytes(true) > SENT_BYTES)).then_some(())?;
    let (key, kept) =
        events_in(all).min_by_key(|(key, it)| (!it.is_sent, it.is_warning, it.changed, *key))?;
    Some((key.clone(), kept.is_sent))
}
