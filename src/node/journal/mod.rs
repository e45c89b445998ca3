//! What was written offline to the node's own objects. It is on flash before the writer is answered,
//! is shown to every reader, and is replayed in the writer's name when the link returns.

mod change;
mod replay;

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::timeout;

pub use change::{Change, Field, Owned};

use self::replay::Replayer;
use super::{Events, Pods};
use crate::auth::{Auth, Identity};
use crate::cache::{Cache, recall};
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::Upstream;

/// What the journal may take. Only the last state of each field is kept.
const MAX_BYTES: usize = 256 << 10;
/// Pods may fill half of that, and each service account this much.
const ACCOUNT_BYTES: usize = 16 << 10;
/// How long a write waits for the replay of those before it.
const REPLAY_TIME: Duration = Duration::from_secs(5);
const REGISTRATION: &str = "registration";
/// What kubelet notes of its CSI drivers on the Node, besides their topology labels.
const CSI_NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Entry {
    Change(Change),
    /// kubelet's create of its Node, in base64, in case the cloud has deleted that meanwhile.
    Registration(String),
}

impl Entry {
    fn writer(&self) -> &Identity {
        match self {
            Self::Change(change) => &change.writer,
            Self::Registration(_) => &Identity::Node,
        }
    }
}

pub struct Journal {
    node: String,
    store: Store,
    cache: Arc<Cache>,
    loaded: OnceCell<()>,
    stored: Arc<PersistentMap<Entry>>,
    changes: watch::Sender<Arc<Vec<Change>>>,
    added: Notify,
}

impl Journal {
    pub(super) fn start(
        node: &str,
        store: &Store,
        upstream: &Arc<Upstream>,
        auth: &Arc<Auth>,
        cache: &Arc<Cache>,
        pods: &Arc<Pods>,
        events: &Arc<Events>,
    ) -> Arc<Self> {
        let journal = Arc::new(Self {
            node: node.into(),
            store: store.clone(),
            cache: cache.clone(),
            loaded: OnceCell::new(),
            stored: PersistentMap::start(store, Tier::Boot, "journal"),
            changes: watch::Sender::default(),
            added: Notify::new(),
        });
        let replayer = Replayer {
            node: node.into(),
            upstream: upstream.clone(),
            auth: auth.clone(),
            cache: cache.clone(),
            pods: pods.clone(),
            events: events.clone(),
        };
        tokio::spawn(replayer.run(journal.clone()));
        journal
    }

    pub async fn loaded(&self) {
        let load = async || {
            self.stored.loaded().await;
            self.publish();
        };
        self.loaded.get_or_init(load).await;
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Vec<Change>>> {
        self.changes.subscribe()
    }

    /// Waits a while for the replay of what this writer wrote.
    pub async fn await_replay(&self, writer: &Identity) {
        let mut changes = self.subscribe();
        let replayed = changes.wait_for(|all| all.iter().all(|it| it.writer != *writer));
        let _ = timeout(REPLAY_TIME, replayed).await;
    }

    /// The server has taken a later write of these fields of the Node.
    pub async fn overtaken(&self, fields: &[Field]) {
        let is_older = |it: &&Change| it.object == Owned::Node && fields.contains(&it.field);
        let changes = self.changes.borrow().clone();
        let older = Vec::from_iter(changes.iter().filter(is_older).cloned().map(Entry::Change));
        if !older.is_empty() {
            self.remove(&older).await;
        }
    }

    /// The cloud's copy as it is stored, with what the journal has changed.
    pub async fn shown(&self, object: Owned) -> Option<Value> {
        let stored = recall::stored_object(&self.cache, object.resource(), "", &self.node);
        let mut cloud = serde_json::from_slice(stored.await?.body()).ok()?;
        self.loaded().await;
        apply(&self.changes.borrow(), object, &mut cloud);
        Some(cloud)
    }

    /// Takes in that an object which was `shown` so is to be as `wanted`, and returns once that is on
    /// flash. `None` if they differ in more than their [`Field`]s, or there is no room.
    pub async fn record(
        &self,
        writer: &Identity,
        object: Owned,
        shown: &Value,
        wanted: &Value,
    ) -> Option<()> {
        (without_fields(shown)? == without_fields(wanted)?).then_some(())?;
        self.add_changes(writer, object, shown, wanted).await
    }

    /// The same, for the fields alone.
    pub async fn add_changes(
        &self,
        writer: &Identity,
        object: Owned,
        shown: &Value,
        wanted: &Value,
    ) -> Option<()> {
        let changed = Field::differing(shown, wanted).into_iter();
        let changes =
            Vec::from_iter(changed.map(|it| self.change(writer, object, it, shown, wanted)));
        match changes.is_empty() {
            true => Some(()),
            false => self.add(writer, changes).await,
        }
    }

    /// Takes in a registration. The Node and CSINode that are shown have what kubelet's CSI drivers
    /// wrote, which a Node that is made anew would lack.
    pub async fn register(&self, request: &[u8], node: &Value, csi_node: &Value) -> Option<()> {
        // The first will do, and a kubelet that keeps restarting must not wear the flash.
        let first = self.stored.read(|all| all.get(REGISTRATION).cloned());
        let registration = first.unwrap_or_else(|| Entry::Registration(STANDARD.encode(request)));
        let mut entries = vec![(REGISTRATION.into(), registration)];
        let mut keep = |object, field: Field, shown: &Value| {
            if !field.get(shown).is_null() {
                entries.push(self.change(&Identity::Node, object, field, shown, shown));
            }
        };
        keep(Owned::Node, Field::Annotation(CSI_NODE_IDS.into()), node);
        for field in Field::all_of(csi_node) {
            let keys = field.get(csi_node)["topologyKeys"]
                .as_array()
                .into_iter()
                .flatten();
            for key in keys.filter_map(Value::as_str) {
                keep(Owned::Node, Field::Label(key.into()), node);
            }
            keep(Owned::CSINode, field, csi_node);
        }
        self.add(&Identity::Node, entries).await
    }

    fn change(
        &self,
        writer: &Identity,
        object: Owned,
        field: Field,
        shown: &Value,
        wanted: &Value,
    ) -> (String, Entry) {
        let mut change = Change {
            writer: writer.clone(),
            object,
            uid: shown["metadata"]["uid"].as_str().unwrap_or_default().into(),
            base: field.get(shown).clone(),
            earlier: Vec::new(),
            value: field.get(wanted).clone(),
            field,
        };
        if let Some(Entry::Change(last)) = self.stored.read(|all| all.get(&change.key()).cloned()) {
            change.supersede(&last);
        }
        (change.key(), Entry::Change(change))
    }

    async fn add(&self, writer: &Identity, entries: Vec<(String, Entry)>) -> Option<()> {
        let mut all = self.stored.read(Clone::clone);
        all.extend(entries.iter().cloned());
        let bytes = |counts: &dyn Fn(&Identity) -> bool| -> usize {
            let counted = all.values().filter(|entry| counts(entry.writer()));
            counted.map(|entry| json!(entry).to_string().len()).sum()
        };
        let share = writer.user().map(|user| self.store.share(user));
        let has_room = share.as_ref().is_none_or(|share| {
            share.is_ample()
                && bytes(&|other| other == writer) <= ACCOUNT_BYTES
                && bytes(&|other| other.user().is_some()) <= MAX_BYTES / 2
        });
        (has_room && bytes(&|_| true) <= MAX_BYTES).then_some(())?;
        for (key, entry) in entries {
            if self.stored.read(|all| all.get(&key) != Some(&entry)) {
                self.stored.insert(&key, entry);
            }
        }
        self.publish();
        self.added.notify_one();
        match share {
            Some(share) => self.stored.commit_for(&share).await,
            None => self.stored.commit_exempt().await,
        }
        Some(())
    }

    /// Leaves an entry that has been written again since.
    async fn remove(&self, entries: &[Entry]) {
        self.stored.retain(|_, entry| !entries.contains(entry));
        self.publish();
        self.stored.commit_exempt().await;
    }

    fn entries(&self) -> Vec<Entry> {
        let mut all = Vec::from_iter(self.stored.read(Clone::clone));
        all.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        all.into_iter().map(|(_, entry)| entry).collect()
    }

    fn publish(&self) {
        let changes = changes_in(&self.entries());
        if **self.changes.borrow() != changes {
            self.changes.send_replace(changes.into());
        }
    }
}

/// Lays changes over the cloud's copy of an object.
pub fn apply(changes: &[Change], object: Owned, cloud: &mut Value) {
    for change in changes.iter().filter(|change| change.object == object) {
        if *change.field.get(cloud) != change.value {
            change.field.set(cloud, &change.value);
        }
    }
}

fn changes_in(entries: &[Entry]) -> Vec<Change> {
    let change = |entry: &Entry| match entry {
        Entry::Change(change) => Some(change.clone()),
        Entry::Registration(_) => None,
    };
    entries.iter().filter_map(change).collect()
}

/// What must stay the same, which includes the preconditions.
fn without_fields(object: &Value) -> Option<Value> {
    let mut rest = object.clone();
    let metadata = rest.get_mut("metadata")?.as_object_mut()?;
    for name in ["annotations", "labels", "managedFields"] {
        metadata.remove(name);
    }
    rest.get_mut("spec")?.as_object_mut()?.remove("drivers");
    Some(rest)
}
