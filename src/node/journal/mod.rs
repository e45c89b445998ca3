//! The writes that kubelet made offline and will not make again. They are on flash before kubelet is
//! answered, are shown to every reader, and are replayed when the link returns.

mod change;
mod replay;

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Notify, watch};

pub use change::{Change, Field, Owned};

use crate::cache::Cache;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::Upstream;

/// What the journal may take. Only the last state of each field is kept.
const MAX_BYTES: usize = 256 << 10;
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

pub struct Journal {
    stored: Arc<PersistentMap<Entry>>,
    changes: watch::Sender<Arc<Vec<Change>>>,
    added: Notify,
}

impl Journal {
    pub(super) fn start(
        node: &str,
        store: &Store,
        upstream: Arc<Upstream>,
        cache: Arc<Cache>,
    ) -> Arc<Self> {
        let journal = Arc::new(Self {
            stored: PersistentMap::start(store, Tier::Boot, "journal"),
            changes: watch::Sender::default(),
            added: Notify::new(),
        });
        tokio::spawn(replay::run(journal.clone(), node.into(), upstream, cache));
        journal
    }

    pub async fn loaded(&self) {
        self.stored.loaded().await;
        self.publish();
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Vec<Change>>> {
        self.changes.subscribe()
    }

    /// Returns once no change waits for its replay.
    pub async fn replayed(&self) {
        let _ = self.subscribe().wait_for(|all| all.is_empty()).await;
    }

    /// The cloud's copy of an object as it is shown.
    pub async fn shown(&self, object: Owned, mut cloud: Value) -> Value {
        self.loaded().await;
        apply(&self.changes.borrow(), object, &mut cloud);
        cloud
    }

    /// Takes in that an object which was `shown` so is to be as `wanted`, and returns once that is on
    /// flash. `None` if they differ in more than their [`Field`]s, or there is no room.
    pub async fn record(&self, object: Owned, shown: &Value, wanted: &Value) -> Option<()> {
        (without_fields(shown)? == without_fields(wanted)?).then_some(())?;
        let changed = Field::differing(shown, wanted).into_iter();
        let changes = changed.map(|field| self.change(object, field, shown, wanted));
        self.add(changes.collect()).await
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
                entries.push(self.change(object, field, shown, shown));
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
        self.add(entries).await
    }

    fn change(
        &self,
        object: Owned,
        field: Field,
        shown: &Value,
        wanted: &Value,
    ) -> (String, Entry) {
        let mut change = Change {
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

    async fn add(&self, entries: Vec<(String, Entry)>) -> Option<()> {
        let mut all = self.stored.read(Clone::clone);
        all.extend(entries.iter().cloned());
        (serde_json::to_vec(&all).ok()?.len() <= MAX_BYTES).then_some(())?;
        for (key, entry) in entries {
            if self.stored.read(|all| all.get(&key) != Some(&entry)) {
                self.stored.insert(&key, entry);
            }
        }
        self.publish();
        self.added.notify_one();
        self.stored.commit_exempt().await;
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
