//! A small secret map that is kept whole in memory, and in a bucket of the store.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::watch;

use super::bucket::to_meta;
use super::{Bucket, Durability, Loading, Row, Share, Store, StoreError, Tier};

const READ_PAUSE: Duration = Duration::from_secs(1);

struct Contents<V> {
    entries: BTreeMap<String, V>,
    bucket: Option<Bucket>,
}

pub struct PersistentMap<V> {
    store: Store,
    tier: Tier,
    kind: &'static str,
    contents: Mutex<Contents<V>>,
    loading: Loading,
}

/// A map's bucket needs no metadata.
#[derive(Serialize)]
struct NoMeta {}

impl<V: Serialize + DeserializeOwned + Send + 'static> PersistentMap<V> {
    pub fn start(store: &Store, tier: Tier, kind: &'static str) -> Arc<Self> {
        let contents = Mutex::new(Contents {
            entries: BTreeMap::new(),
            bucket: None,
        });
        let map = Arc::new(Self {
            store: store.clone(),
            tier,
            kind,
            contents,
            loading: Loading::default(),
        });
        let loader = map.clone();
        map.loading
            .start(store, tier, async move { loader.load().await });
        tokio::spawn(Self::restore(Arc::downgrade(&map), store.losses()));
        map
    }

    /// Rewrites the entries from memory whenever a damaged file has lost them.
    async fn restore(map: Weak<Self>, mut losses: watch::Receiver<()>) {
        while losses.changed().await.is_ok()
            && let Some(map) = map.upgrade()
        {
            map.commit().await;
        }
    }

    pub async fn loaded(&self) {
        self.loading.done().await;
    }

    /// Loads what an earlier run stored. Entries that this run has already inserted win.
    async fn load(&self) {
        for (bucket, IgnoredAny) in self.store.found(self.tier, self.kind).await {
            let mut stored = Vec::new();
            let read = read_rows(&bucket, &mut |row| {
                let value = serde_json::from_slice(&row.value);
                stored.extend(value.map(|value| (row.key.to_string(), value)));
            })
            .await;
            // The store was cleared meanwhile, and this must not come back.
            if bucket.is_gone() {
                continue;
            }
            if let Err(cause) = read {
                tracing::error!("cannot read all stored {}: {cause}", self.kind);
            }
            let mut contents = self.contents.lock();
            for (key, value) in stored {
                contents.entries.entry(key).or_insert(value);
            }
            if read.is_ok() && contents.bucket.is_none() {
                contents.bucket = Some(bucket);
            } else {
                bucket.remove();
                self.rewrite(&mut contents);
            }
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(&BTreeMap<String, V>) -> T) -> T {
        look(&self.contents.lock().entries)
    }

    pub fn insert(&self, key: &str, value: V) {
        self.insert_with(key, value, Durability::Batch);
    }

    pub fn insert_with(&self, key: &str, value: V, durability: Durability) {
        let json = serde_json::to_vec(&value).ok();
        let mut contents = self.contents.lock();
        contents.entries.insert(key.into(), value);
        self.write(&mut contents, key, json.as_deref(), durability);
    }

    pub fn retain(&self, mut keep: impl FnMut(&str, &V) -> bool) {
        let mut contents = self.contents.lock();
        let dropped: Vec<_> = contents
            .entries
            .extract_if(.., |key, value| !keep(key, value))
            .collect();
        for (key, _) in dropped {
            self.write(&mut contents, &key, None, Durability::Batch);
        }
    }

    /// Drops all but `count` of the entries that are `among` some kind, the lowest in `order` first.
    pub fn keep_newest(&self, count: usize, order: impl Fn(&V) -> u64, among: impl Fn(&V) -> bool) {
        let mut orders: Vec<_> = self.read(|entries| {
            entries
                .values()
                .filter(|entry| among(entry))
                .map(&order)
                .collect()
        });
        orders.sort_unstable();
        if let Some(&too_old) = orders.iter().nth_back(count) {
            self.retain(|_, entry| !among(entry) || order(entry) > too_old);
        }
    }

    /// Returns once the entries are on flash; see [`Bucket::commit`]. Writes them again if they were lost.
    pub async fn commit(&self) {
        if let Some(bucket) = self.intact_bucket() {
            bucket.commit().await;
        }
    }

    /// See [`Bucket::commit_for`].
    pub async fn commit_for(&self, share: &Arc<Share>) {
        if let Some(bucket) = self.intact_bucket() {
            bucket.commit_for(share).await;
        }
    }

    /// [`PersistentMap::commit`], whatever the budget; see [`Bucket::exempt`].
    pub async fn commit_exempt(&self) {
        self.intact_bucket().inspect(Bucket::exempt);
        self.commit().await;
    }

    fn intact_bucket(&self) -> Option<Bucket> {
        let mut contents = self.contents.lock();
        if contents.bucket.as_ref().is_none_or(Bucket::is_gone) {
            self.rewrite(&mut contents);
        }
        contents.bucket.clone()
    }

    fn write(
        &self,
        contents: &mut Contents<V>,
        key: &str,
        value: Option<&[u8]>,
        durability: Durability,
    ) {
        let written = contents.bucket.as_ref().map(|bucket| {
            bucket.write_regardless(to_meta(&NoMeta {}), &[(key, value)], durability)
        });
        if written != Some(Ok(())) {
            self.rewrite(contents);
        }
    }

    /// Moves every entry to a new bucket. If that is lost too, the next commit tries again.
    fn rewrite(&self, contents: &mut Contents<V>) {
        let json =
            |(key, value): (&String, &V)| Some((key.clone(), serde_json::to_vec(value).ok()?));
        let rows: Vec<_> = contents.entries.iter().filter_map(json).collect();
        let new = (!rows.is_empty()).then(|| self.store.create(self.tier, self.kind, true));
        if let Some(bucket) = &new {
            let rows = rows
                .iter()
                .map(|(key, value)| (key.as_str(), Some(value.as_slice())));
            let _ = bucket.write_regardless(
                to_meta(&NoMeta {}),
                &Vec::from_iter(rows),
                Durability::Batch,
            );
        }
        if let Some(old) = std::mem::replace(&mut contents.bucket, new) {
            old.remove();
        }
    }
}

/// Retries until the disk answers, so that rows which cannot be read just now are not overwritten.
async fn read_rows(
    bucket: &Bucket,
    visit: &mut (dyn FnMut(&Row) + Send),
) -> Result<(), StoreError> {
    loop {
        match bucket.snapshot()?.for_each(&mut *visit).await {
            Err(StoreError::Unreadable) => tokio::time::sleep(READ_PAUSE).await,
            read => return read,
        }
    }
}
