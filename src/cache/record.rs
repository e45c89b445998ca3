//! Recorded gets: the server's last answer about one object or discovery document.

use serde::{Deserialize, Serialize};

use super::failure::{Refusal, content_type};
use super::key::{RecordKey, is_secret};
use super::metadata::EntryMetadata;
use super::quota::{self, pods};
use super::view::{SEEDED, State};
use super::{Cache, entry, get};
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
    #[serde(rename = "marks")]
    pub metadata: EntryMetadata,
}

impl Answer {
    /// It keeps its body while a 403 suspends it.
    pub fn has_body(&self) -> bool {
        self.digest.1 > 0 || (self.metadata.refusal.is_none() && self.version == SEEDED)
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
    pub bucket: Bucket,
    pub answer: Answer,
}

impl Record {
    /// Stores changed metadata.
    pub fn save(&self, key: &RecordKey, durability: Durability) {
        let (key, answer) = (key.clone(), self.answer.clone());
        let _ = self.bucket.write(&Stored { key, answer }, [], durability);
    }
}

/// Whether a boot depends on the answer to this get.
pub(super) fn is_needed(cache: &Cache, key: &RecordKey) -> bool {
    let is_pinned = cache.records.has(key, |it| it.metadata.for_pods);
    is_pinned || key.is_csi_node() || get::holder(cache, key).is_some_and(|view| view.is_needed())
}

/// Records a 200 or a refusal, and returns whether that is news. The first answer to a request,
/// one that ends a 403, and every one that a boot needs, is on flash when this returns.
pub(super) async fn put(cache: &Cache, key: RecordKey, reply: &Reply) -> bool {
    cache.startup.ready(key.tier()).await;
    // Before the old one is looked up, since making room may drop it.
    let admitted = pods::admits_record(cache, &key);
    let found = reply.status().is_success();
    let old = cache
        .records
        .get(&key)
        .filter(|record| !record.bucket.is_gone());
    let mut answer = (old.clone()).map_or_else(Answer::default, |old| old.answer);
    let invalidated = std::mem::take(&mut answer.metadata.invalidated);
    let (version, digest) = if found {
        let digest = (crc32fast::hash(reply.body()), reply.body().len());
        (version_in(reply), digest)
    } else {
        let known = if invalidated { 0 } else { answer.version };
        (listed_version(cache, &key).max(known), (0, 0))
    };
    let was_denied = answer.metadata.is_denied();
    let metadata_changed = answer
        .metadata
        .answered((!found).then(|| Refusal::of(reply)))
        | answer.metadata.caught_up(u64::MAX)
        | invalidated;
    let changed = old.is_none()
        || metadata_changed
        || digest != answer.digest
        || (found && version != answer.version);
    (answer.version, answer.content_type, answer.digest) = (version, content_type(reply), digest);
    (answer.metadata.used, answer.metadata.confirmed) =
        (cache.next_use(), cache.auth.floor.last_heard());
    if changed {
        cache.overlaps.overtake(|other| *other == key);
    }

    let needed = key.is_csi_node() || answer.metadata.for_pods;
    if changed
        && !(admitted && quota::make_room(cache, Some(&key.identity), None, needed))
        && !needed
    {
        cache.records.remove(&key);
        return true;
    }
    let commits = old.is_none()
        || (was_denied && found)
        || key.tier() == Tier::Boot
        || (changed && reply.body().len() >= HUGE_OBJECT_BYTES && key.identity.user().is_some())
        || (changed && entry::can_afford_commit(cache, &key.identity));
    let durability = if commits {
        Durability::Now
    } else {
        Durability::Batch
    };
    let new_bucket = || {
        let bucket = cache
            .store
            .create(key.tier(), KIND, is_secret(&key.resource));
        entry::charged(cache, bucket, &key.identity)
    };
    let bucket = old
        .as_ref()
        .map_or_else(new_bucket, |old| old.bucket.clone());
    let stored = Stored { key, answer };
    let row = [(BODY, found.then_some(&reply.body()[..]))];
    if changed && bucket.write(&stored, row, durability).is_err() {
        // For a boot, the answer before is better than none.
        if old.is_none() || !needed {
            bucket.remove();
            cache.records.remove(&stored.key);
        }
        return true;
    }
    cache.records.insert(bucket.clone(), stored);
    if commits {
        bucket.commit().await;
    }
    changed
}

/// The newest version that the identity has listed of a record's resource.
fn listed_version(cache: &Cache, key: &RecordKey) -> Version {
    let views = cache.views.of(&key.identity, &key.resource);
    let version = |state: &State| {
        state
            .contents
            .version()
            .filter(|_| !state.metadata.invalidated)
    };
    let versions = views.iter().filter_map(|view| view.read(version));
    versions.max().unwrap_or(0)
}
