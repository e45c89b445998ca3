//! What was written offline to the node's own objects. It is on flash before the writer is answered,
//! is shown to every reader, and is replayed in the writer's name when the link returns.

mod change;
mod replay;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::timeout;

pub use change::{Change, Field, Owned, Writer};

use self::replay::Replayer;
use super::{Events, Pods};
use crate::api::path::Target;
use crate::auth::{Auth, Identity};
use crate::cache::{Cache, recall};
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::Upstream;

/// What kubelet's changes may take. Only the last state of each field is kept.
const NODE_BYTES: usize = 256 << 10;
/// What those of all service accounts may take, those of one, and those of one to one object. A
/// network plugin takes some 2 KiB for each pod.
const ALL_ACCOUNTS_BYTES: usize = 1 << 20;
const ACCOUNT_BYTES: usize = 512 << 10;
const OBJECT_BYTES: usize = 16 << 10;
/// How long a write waits for the replay of those before it.
const REPLAY_TIME: Duration = Duration::from_secs(5);
const REGISTRATION: &str = "registration";
/// What kubelet notes of its CSI drivers on the Node, besides their topology labels.
const CSI_NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

/// By the objects that have any.
pub type Changes = BTreeMap<Owned, Vec<Change>>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Entry {
    Change(Box<Change>),
    /// kubelet's create of its Node, in base64, in case the cloud has deleted that meanwhile.
    Registration(String),
}

impl Entry {
    fn of(change: Change) -> Self {
        Self::Change(change.into())
    }

    fn writer(&self) -> &Identity {
        match self {
            Self::Change(change) => &change.writer.identity,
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
    changes: watch::Sender<Arc<Changes>>,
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

    pub fn subscribe(&self) -> watch::Receiver<Arc<Changes>> {
        self.changes.subscribe()
    }

    /// Waits a while for the replay of what this identity wrote to an object.
    pub async fn await_replay(&self, writer: &Identity, object: &Owned) {
        let mut changes = self.subscribe();
        let is_theirs = |change: &Change| change.writer.identity == *writer;
        // kubelet's go together, after its registration.
        let replayed = changes.wait_for(|all| {
            let mut concerned = all
                .iter()
                .filter(|(it, _)| *it == object || *writer == Identity::Node);
            !concerned.any(|(_, changes)| changes.iter().any(is_theirs))
        });
        let _ = timeout(REPLAY_TIME, replayed).await;
    }

    /// The server has taken a later write of these fields.
    pub async fn overtaken(&self, object: &Owned, fields: &[Field]) {
        let changes = self
            .changes
            .borrow()
            .get(object)
            .cloned()
            .unwrap_or_default();
        let older = changes.into_iter().filter(|it| fields.contains(&it.field));
        let older = Vec::from_iter(older.map(Entry::of));
        if !older.is_empty() {
            self.remove(&older).await;
        }
    }

    /// The cloud's copy as it is stored, with what the journal has changed.
    pub async fn shown(&self, object: &Owned) -> Option<Value> {
        let Target {
            resource,
            namespace,
            name,
            ..
        } = object.target(&self.node);
        let stored = recall::stored_object(&self.cache, resource, &namespace, &name);
        let mut cloud = serde_json::from_slice(stored.await?.body()).ok()?;
        self.loaded().await;
        apply(&self.changes.borrow(), object, &mut cloud);
        Some(cloud)
    }

    /// Takes in that an object which was `shown` so is to be as `wanted`, and returns once that is on
    /// flash. `None` if they differ in more than their [`Field`]s, or there is no room.
    pub async fn record(
        &self,
        writer: &Writer,
        object: &Owned,
        shown: &Value,
        wanted: &Value,
    ) -> Option<()> {
        (without_fields(shown)? == without_fields(wanted)?).then_some(())?;
        self.add_changes(writer, object, shown, wanted).await
    }

    /// The same, for the fields alone.
    pub async fn add_changes(
        &self,
        writer: &Writer,
        object: &Owned,
        shown: &Value,
        wanted: &Value,
    ) -> Option<()> {
        let changed = Field::differing(shown, wanted).into_iter();
        let changes =
            Vec::from_iter(changed.map(|it| self.change(writer, object, it, shown, wanted)));
        match changes.is_empty() {
            true => Some(()),
            false => self.add(&writer.identity, object, changes).await,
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
                entries.push(self.change(&Writer::kubelet(), &object, field, shown, shown));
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
        self.add(&Identity::Node, &Owned::Node, entries).await
    }

    fn change(
        &self,
        writer: &Writer,
        object: &Owned,
        field: Field,
        shown: &Value,
        wanted: &Value,
    ) -> (String, Entry) {
        let mut change = Change {
            writer: writer.clone(),
            object: object.clone(),
            uid: shown["metadata"]["uid"].as_str().unwrap_or_default().into(),
            base: field.get(shown).clone(),
            earlier: Vec::new(),
            value: field.get(wanted).clone(),
            field,
        };
        if let Some(Entry::Change(last)) = self.stored.read(|all| all.get(&change.key()).cloned()) {
            change.supersede(&last);
        }
        (change.key(), Entry::of(change))
    }

    async fn add(
        &self,
        writer: &Identity,
        object: &Owned,
        entries: Vec<(String, Entry)>,
    ) -> Option<()> {
        let share = writer.user().map(|user| self.store.share(user));
        let has_room = self.stored.read(|all| {
            let kept = all
                .iter()
                .filter(|(key, _)| entries.iter().all(|(new, _)| new != *key));
            fits(
                kept.map(|it| it.1).chain(entries.iter().map(|it| &it.1)),
                writer,
                object,
            )
        });
        (has_room && share.as_ref().is_none_or(|it| it.is_ample())).then_some(())?;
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
        let mut changes = Changes::new();
        for change in changes_in(&self.entries()) {
            changes
                .entry(change.object.clone())
                .or_default()
                .push(change);
        }
        if **self.changes.borrow() != changes {
            self.changes.send_replace(changes.into());
        }
    }
}

/// Whether these entries are within the bounds that concern one writer of one object.
fn fits<'a>(entries: impl Iterator<Item = &'a Entry>, writer: &Identity, object: &Owned) -> bool {
    let (mut accounts, mut own, mut of_object) = (0, 0, 0);
    for entry in entries {
        let bytes = serde_json::to_vec(entry).map_or(0, |json| json.len());
        if entry.writer().user().is_some() {
            accounts += bytes;
        }
        if entry.writer() == writer {
            own += bytes;
            if matches!(entry, Entry::Change(change) if change.object == *object) {
                of_object += bytes;
            }
        }
    }
    match writer {
        Identity::Node => own <= NODE_BYTES,
        _ => accounts <= ALL_ACCOUNTS_BYTES && own <= ACCOUNT_BYTES && of_object <= OBJECT_BYTES,
    }
}

/// Lays changes over the cloud's copy of an object.
pub fn apply(changes: &Changes, object: &Owned, cloud: &mut Value) {
    for change in changes.get(object).into_iter().flatten() {
        if change.concerns(cloud) && *change.field.get(cloud) != change.value {
            change.field.set(cloud, &change.value);
        }
    }
}

fn changes_in(entries: &[Entry]) -> Vec<Change> {
    let change = |entry: &Entry| match entry {
        Entry::Change(change) => Some(Change::clone(change)),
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
