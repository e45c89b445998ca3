//! All records, by their keys.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::key::RecordKey;
use super::record::{Answer, Record, Stored};
use crate::auth::Identity;
use crate::store::Bucket;

#[derive(Default)]
pub struct Records(Mutex<BTreeMap<RecordKey, Record>>);

impl Records {
    pub fn get(&self, key: &RecordKey) -> Option<Record> {
        self.0.lock().get(key).cloned()
    }

    pub fn contains(&self, key: &RecordKey) -> bool {
        self.0.lock().contains_key(key)
    }

    /// Whether there is such a record, and its answer passes a test.
    pub fn has(&self, key: &RecordKey, test: impl FnOnce(&Answer) -> bool) -> bool {
        self.with(key, |record| test(&record.answer)) == Some(true)
    }

    pub fn with<T>(&self, key: &RecordKey, look: impl FnOnce(&mut Record) -> T) -> Option<T> {
        self.0.lock().get_mut(key).map(look)
    }

    pub fn insert(&self, bucket: Bucket, Stored { key, answer }: Stored) {
        self.0.lock().insert(key, Record { bucket, answer });
    }

    /// Takes what an earlier run stored, unless this run has already got further.
    pub fn adopt(&self, bucket: Bucket, stored: Stored) {
        match self.contains(&stored.key) {
            true => bucket.remove(),
            false => self.insert(bucket, stored),
        }
    }

    pub fn remove(&self, key: &RecordKey) {
        if let Some(record) = self.0.lock().remove(key) {
            record.bucket.remove();
        }
    }

    /// Forgets those that the store no longer holds.
    pub fn drop_lost(&self) {
        self.0.lock().retain(|_, record| !record.bucket.is_gone());
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Sorted, and each once.
    pub fn identities(&self) -> Vec<Identity> {
        let all = self.0.lock();
        let mut identities = Vec::from_iter(all.keys().map(|key| &key.identity));
        identities.dedup();
        identities.into_iter().cloned().collect()
    }

    pub fn visit(&self, identity: &Identity, mut visit: impl FnMut(&RecordKey, &Record)) {
        let first = RecordKey {
            identity: identity.clone(),
            ..RecordKey::default()
        };
        let all = self.0.lock();
        let own = all
            .range(first..)
            .take_while(|(key, _)| key.identity == *identity);
        own.for_each(|(key, record)| visit(key, record));
    }

    /// Those of one object, in every media type.
    pub fn of_object(&self, object: &RecordKey) -> Vec<RecordKey> {
        let all = self.0.lock();
        let keys = all.range(object..).map(|(key, _)| key);
        keys.take_while(|key| key.is_same_object(object))
            .cloned()
            .collect()
    }
}
