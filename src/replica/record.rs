//! Recorded gets: the server's last answer about one object or discovery document.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Replica;
use super::failure::{Denial, Marks, Refusal, content_type};
use super::key::{RecordKey, ViewKey, is_secret};
use crate::api::Version;
use crate::api::body::Reply;
use crate::api::object::{Object, split_key};
use crate::store::{Set, Tier, Urgency};

pub const KIND: &str = "record";
/// The key of a record's only row.
pub const BODY: &str = "body";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    pub content_type: String,
    /// The object's version. For a 404, one that every object created later is above.
    pub version: Version,
    /// The body's CRC-32 and length.
    digest: (u32, usize),
    pub marks: Marks,
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub key: RecordKey,
    pub answer: Answer,
}

#[derive(Clone)]
pub struct Record {
    pub set: Set,
    pub answer: Answer,
}

impl Record {
    /// Stores changed marks.
    pub fn save(&self, key: &RecordKey, urgency: Urgency) {
        let _ = self.set.write(
            &Stored {
                key: key.clone(),
                answer: self.answer.clone(),
            },
            [],
            urgency,
        );
    }
}

impl Replica {
    pub(super) fn adopt_record(&self, set: Set, Stored { key, answer }: Stored) {
        let mut records = self.records.lock();
        if records.contains_key(&key) {
            return set.remove();
        }
        records.insert(key, Record { set, answer });
    }

    /// Whether a boot depends on what is recorded.
    pub(super) fn is_record_needed(&self, key: &RecordKey) -> bool {
        key.is_csi_node()
            || self
                .records
                .lock()
                .get(key)
                .is_some_and(|record| record.answer.marks.for_pods)
    }

    /// Records a 200 or a refusal. The first answer to a question, one that ends a 403, and every one
    /// that a boot needs, is on flash when this returns.
    pub(super) async fn record(&self, key: RecordKey, reply: &Reply) {
        self.ready(key.tier()).await;
        // Before the old one is looked up, since making room may drop it.
        let admitted = self.admits_record(&key);
        let found = reply.status().is_success();
        let version = if found {
            Object::parse(reply.body()).map_or(0, |object| object.metadata.version())
        } else {
            self.views_of(&key.identity, &key.resource)
                .iter()
                .filter_map(|view| view.read(|state| state.version()))
                .max()
                .unwrap_or(0)
        };
        let old = self
            .records
            .lock()
            .get(&key)
            .filter(|record| !record.set.is_gone())
            .cloned();
        let mut answer = old
            .as_ref()
            .map(|old| old.answer.clone())
            .unwrap_or_default();
        let digest = if found {
            (crc32fast::hash(reply.body()), reply.body().len())
        } else {
            (0, 0)
        };
        let was_denied = (answer.marks.refusal.as_ref()).is_some_and(|refusal| refusal.code == 403);
        let refusal_changed = answer.marks.answered((!found).then(|| Refusal::of(reply)));
        let changed = old.is_none()
            || refusal_changed
            || digest != answer.digest
            || (found && version != answer.version);
        answer.version = if found {
            version
        } else {
            version.max(answer.version)
        };
        (answer.content_type, answer.digest, answer.marks.used) =
            (content_type(reply), digest, self.next_use());

        let needed = key.is_csi_node() || answer.marks.for_pods;
        if changed && !(admitted && self.make_room(None, needed)) && !needed {
            return self.forget(&key);
        }
        let urgency = if old.is_none() || (was_denied && found) || key.tier() == Tier::Boot {
            Urgency::Now
        } else {
            Urgency::Batch
        };
        let set = old.map_or_else(
            || {
                self.store
                    .create(key.tier(), KIND, is_secret(&key.resource))
            },
            |old| old.set,
        );
        let stored = Stored { key, answer };
        let written = !changed
            || set
                .write(
                    &stored,
                    [(BODY, found.then_some(&reply.body()[..]))],
                    urgency,
                )
                .is_ok();
        self.records.lock().insert(
            stored.key.clone(),
            Record {
                set: set.clone(),
                answer: stored.answer,
            },
        );
        if !written {
            self.forget(&stored.key);
        } else if urgency == Urgency::Now {
            set.commit().await;
        }
    }

    /// Suspends a record that the server now forbids.
    pub(super) fn deny_record(&self, key: &RecordKey, reply: &Reply) {
        let mut records = self.records.lock();
        let Some(record) = records.get_mut(key) else {
            return;
        };
        match record
            .answer
            .marks
            .deny(reply, self.uplink.recheck_readiness(), Instant::now())
        {
            Denial::Suspend => record.save(key, Urgency::Now),
            Denial::AlreadySuspended => {}
            Denial::Delete => drop(records.remove(key).inspect(|record| record.set.remove())),
        }
    }

    pub(super) fn forget(&self, key: &RecordKey) {
        if let Some(record) = self.records.lock().remove(key) {
            record.set.remove();
        }
    }

    /// The records of one object, in every form.
    pub(super) fn records_of(&self, object: &RecordKey) -> Vec<RecordKey> {
        self.records
            .lock()
            .range(object..)
            .map(|(key, _)| key)
            .take_while(|key| key.is_same_object(object))
            .cloned()
            .collect()
    }

    /// An object has left a view, so an older get of it must not bring it back.
    pub(super) fn forget_deleted(&self, view: &ViewKey, object_key: &str) {
        let (namespace, name) = split_key(object_key);
        let object = RecordKey {
            identity: view.identity.clone(),
            ..RecordKey::of_node(view.resource.clone(), namespace, name)
        };
        for key in self.records_of(&object) {
            if self
                .records
                .lock()
                .get(&key)
                .is_some_and(|record| record.answer.marks.refusal.is_none())
            {
                self.forget(&key);
            }
        }
    }
}
