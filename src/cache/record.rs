//! Recorded gets: the server's last answer about one object or discovery document.

use serde::{Deserialize, Serialize};

use super::Cache;
use super::failure::{Refusal, content_type};
use super::key::{RecordKey, is_secret};
use super::marks::Marks;
use super::view::{SEEDED, State};
use crate::api::Version;
use crate::api::body::{HUGE_OBJECT_BYTES, Reply};
use crate::api::object::Object;
use crate::store::{Bucket, Durability, Tier};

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

impl Answer {
    /// It keeps its body while a 403 suspends it.
    pub fn has_body(&self) -> bool {
        self.digest.1 > 0 || (self.marks.refusal.is_none() && self.version == SEEDED)
    }
}

/// 0 if it has none.
pub fn version_in(reply: &Reply) -> Version {
    Object::parse(reply.body()).map_or(0, |object| object.metadata.version())
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub key: RecordKey,
    pub answer: Answer,
}

#[derive(Clone)]
pub struct Record {
    pub set: Bucket,
    pub answer: Answer,
}

impl Record {
    /// Stores changed marks.
    pub fn save(&self, key: &RecordKey, durability: Durability) {
        let _ = self.set.write(
            &Stored {
                key: key.clone(),
                answer: self.answer.clone(),
            },
            [],
            durability,
        );
    }
}

impl Cache {
    pub(super) fn adopt_record(&self, set: Bucket, Stored { key, answer }: Stored) {
        let mut records = self.records.lock();
        if records.contains_key(&key) {
            return set.remove();
        }
        records.insert(key, Record { set, answer });
    }

    /// Whether a boot depends on the answer to this get.
    pub(super) fn is_record_needed(&self, key: &RecordKey) -> bool {
        let for_pods = |record: &Record| record.answer.marks.for_pods;
        let is_marked = self.records.lock().get(key).is_some_and(for_pods);
        is_marked || key.is_csi_node() || self.holder(key).is_some_and(|view| view.is_needed())
    }

    /// Records a 200 or a refusal, and returns whether that is news. The first answer to a question,
    /// one that ends a 403, and every one that a boot needs, is on flash when this returns.
    pub(super) async fn record(&self, key: RecordKey, reply: &Reply) -> bool {
        self.ready(key.tier()).await;
        // Before the old one is looked up, since making room may drop it.
        let admitted = self.admits_record(&key);
        let found = reply.status().is_success();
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
        let doubted = std::mem::take(&mut answer.marks.doubted);
        let (version, digest) = if found {
            let digest = (crc32fast::hash(reply.body()), reply.body().len());
            (version_in(reply), digest)
        } else {
            let known = if doubted { 0 } else { answer.version };
            (self.listed_version(&key).max(known), (0, 0))
        };
        let was_denied = answer.marks.is_denied();
        let marks_changed = answer.marks.answered((!found).then(|| Refusal::of(reply)))
            | answer.marks.caught_up(u64::MAX)
            | doubted;
        let changed = old.is_none()
            || marks_changed
            || digest != answer.digest
            || (found && version != answer.version);
        (answer.version, answer.content_type, answer.digest) =
            (version, content_type(reply), digest);
        (answer.marks.used, answer.marks.confirmed) =
            (self.next_use(), self.auth.floor.last_heard());
        if changed {
            self.overlaps.overtake(|other| *other == key);
        }

        let needed = key.is_csi_node() || answer.marks.for_pods;
        if changed && !(admitted && self.make_room(Some(&key.identity), None, needed)) && !needed {
            self.forget(&key);
            return true;
        }
        let commits = old.is_none()
            || (was_denied && found)
            || key.tier() == Tier::Boot
            || (changed
                && reply.body().len() >= HUGE_OBJECT_BYTES
                && key.identity.user().is_some())
            || (changed && self.can_afford_commit(&key.identity));
        let durability = if commits {
            Durability::Now
        } else {
            Durability::Batch
        };
        let new_set = || {
            let set = self
                .store
                .create(key.tier(), KIND, is_secret(&key.resource));
            self.charged(set, &key.identity)
        };
        let set = old.as_ref().map_or_else(new_set, |old| old.set.clone());
        let stored = Stored { key, answer };
        let row = [(BODY, found.then_some(&reply.body()[..]))];
        if changed && set.write(&stored, row, durability).is_err() {
            // For a boot, the answer before is better than none.
            if old.is_none() || !needed {
                set.remove();
                self.forget(&stored.key);
            }
            return true;
        }
        let record = Record {
            set: set.clone(),
            answer: stored.answer,
        };
        self.records.lock().insert(stored.key, record);
        if commits {
            set.commit().await;
        }
        changed
    }

    /// The newest version that the identity has listed of a record's resource.
    fn listed_version(&self, key: &RecordKey) -> Version {
        let views = self.views_of(&key.identity, &key.resource);
        let version = |state: &State| state.contents.version().filter(|_| !state.marks.doubted);
        views
            .iter()
            .filter_map(|view| view.read(version))
            .max()
            .unwrap_or(0)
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
}
