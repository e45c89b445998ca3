//! A small secret map that is kept whole in memory, and in a bucket of the store.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::watch;

use super::bucket::to_meta;
use super::{Bucket, Durability, Loading, Row, Share, Store, StoreError, Tier};

const READ_PAUSE: Duration = Duration::from_secs(1);
/// While no commit is possible, each entry that comes and goes leaves a deletion waiting in memory. With this
/// many more rows waiting than twice its entries, a map moves to a new bucket, which needs none of them.
const MAX_SPARE_ROWS: usize = 256;

/// A map's entries as rows of JSON. The code that stores them sees only this, so it is compiled once
/// and not for each type of value.
trait Entries: Send {
    fn count(&self) -> usize;
    fn rows(&self) -> Vec<Row>;
    /// An entry that is there already wins.
    fn add_stored(&mut self, row: Row);
}

impl<V: Serialize + DeserializeOwned + Send> Entries for HashMap<String, V> {
    fn count(&self) -> usize {
        self.len()
    }

    fn rows(&self) -> Vec<Row> {
        let row = |(key, value): (&String, &V)| {
            let (key, value) = (key.as_str().into(), serde_json::to_vec(value).ok()?);
            Some(Row { key, value })
        };
        self.iter().filter_map(row).collect()
    }

    fn add_stored(&mut self, row: Row) {
        if let Ok(value) = serde_json::from_slice(&row.value) {
            self.entry(row.key.to_string()).or_insert(value);
        }
    }
}

struct Contents<E: ?Sized = dyn Entries> {
    store: Store,
    tier: Tier,
    kind: &'static str,
    bucket: Option<Bucket>,
    entries: E,
}

pub struct PersistentMap<V> {
    contents: Arc<Mutex<Contents<HashMap<String, V>>>>,
    loading: Loading,
}

/// A map's bucket needs no metadata.
#[derive(Serialize)]
struct NoMeta {}

impl<V: Serialize + DeserializeOwned + Send + 'static> PersistentMap<V> {
    pub fn start(store: &Store, tier: Tier, kind: &'static str) -> Arc<Self> {
        let contents = Arc::new(Mutex::new(Contents {
            store: store.clone(),
            tier,
            kind,
            bucket: None,
            entries: HashMap::new(),
        }));
        let untyped: Arc<Mutex<Contents>> = contents.clone();
        let loading = Loading::default();
        let read_stored = load(untyped.clone(), store.clone(), tier, kind);
        loading.start(store, tier, read_stored);
        tokio::spawn(restore(Arc::downgrade(&untyped), store.losses()));
        Arc::new(Self { contents, loading })
    }

    pub async fn loaded(&self) {
        self.loading.done().await;
    }

    pub fn read<T>(&self, look: impl FnOnce(&HashMap<String, V>) -> T) -> T {
        look(&self.contents.lock().entries)
    }

    pub fn insert(&self, key: &str, value: V) {
        self.insert_with(key, value, Durability::Batch);
    }

    pub fn insert_with(&self, key: &str, value: V, durability: Durability) {
        let json = serde_json::to_vec(&value).ok();
        let mut contents = self.contents.lock();
        contents.entries.insert(key.into(), value);
        Contents::write(&mut *contents, key, json.as_deref(), durability);
    }

    pub fn retain(&self, keep: impl FnMut(&str, &V) -> bool) {
        self.retain_with(keep, Durability::Batch);
    }

    pub fn retain_with(&self, mut keep: impl FnMut(&str, &V) -> bool, durability: Durability) {
        let mut contents = self.contents.lock();
        let dropped = contents.entries.extract_if(|key, it| !keep(key, it));
        for (key, _) in Vec::from_iter(dropped) {
            Contents::write(&mut *contents, &key, None, durability);
        }
    }

    /// Drops all but `count` of the entries that are `among` some kind, the lowest in `order` first.
    pub fn keep_newest(&self, count: usize, order: impl Fn(&V) -> u64, among: impl Fn(&V) -> bool) {
        let mut orders: Vec<_> = self.read(|entries| {
            let entries = entries.values().filter(|entry| among(entry));
            entries.map(&order).collect()
        });
        orders.sort_unstable();
        if let Some(&too_old) = orders.iter().nth_back(count) {
            self.retain(|_, entry| !among(entry) || order(entry) > too_old);
        }
    }

    /// Returns once the entries are on flash; see [`Bucket::commit`]. Writes them again if they were lost.
    pub async fn commit(&self) {
        commit(&*self.contents, Commit::WithinBudget).await;
    }

    /// See [`Bucket::commit_for`].
    pub async fn commit_for(&self, share: &Arc<Share>) {
        commit(&*self.contents, Commit::For(share)).await;
    }

    /// [`PersistentMap::commit`], whatever the budget; see [`Bucket::exempt`].
    pub async fn commit_exempt(&self) {
        commit(&*self.contents, Commit::Exempt).await;
    }
}

impl Contents {
    fn write(&mut self, key: &str, value: Option<&[u8]>, durability: Durability) {
        let write = |bucket: &Bucket| {
            bucket.write_regardless(to_meta(&NoMeta {}), &[(key, value)], durability)
        };
        let is_written = self.bucket.as_ref().map(write) == Some(Ok(()));
        if !is_written || (value.is_some() && self.has_too_many_deletions()) {
            self.rewrite(None);
        }
    }

    fn has_too_many_deletions(&self) -> bool {
        let waiting = self.bucket.as_ref().map_or(0, Bucket::pending_rows);
        waiting > 2 * self.entries.count() + MAX_SPARE_ROWS
    }

    /// Moves every entry to a new bucket, which replaces the map's own and one that was `merged` into
    /// it. If that is lost too, the next commit tries again.
    fn rewrite(&mut self, merged: Option<Bucket>) {
        let old = [self.bucket.take(), merged];
        // A secret bucket that is removed leaves flash with the next commit, so that must bring the new one.
        let durability = match old.iter().flatten().all(Bucket::is_gone) {
            true => Durability::Batch,
            false => Durability::Now,
        };
        let rows = self.entries.rows();
        self.bucket = (!rows.is_empty()).then(|| self.store.create(self.tier, self.kind, true));
        if let Some(bucket) = &self.bucket {
            let rows = Vec::from_iter(rows.iter().map(|row| (&*row.key, Some(&*row.value))));
            let _ = bucket.write_regardless(to_meta(&NoMeta {}), &rows, durability);
        }
        old.iter().flatten().for_each(Bucket::remove);
    }
}

fn intact_bucket(contents: &Mutex<Contents>) -> Option<Bucket> {
    let mut contents = contents.lock();
    if contents.bucket.as_ref().is_none_or(Bucket::is_gone) {
        contents.rewrite(None);
    }
    contents.bucket.clone()
}

#[derive(Clone, Copy)]
enum Commit<'a> {
    WithinBudget,
    For(&'a Arc<Share>),
    Exempt,
}

/// The entries may move to a new bucket while this waits. It then waits for that one.
async fn commit(contents: &Mutex<Contents>, how: Commit<'_>) {
    for _ in 0..2 {
        let Some(bucket) = intact_bucket(contents) else {
            return;
        };
        match how {
            Commit::WithinBudget => bucket.commit().await,
            Commit::For(share) => bucket.commit_for(share).await,
            Commit::Exempt => {
                bucket.exempt();
                bucket.commit().await;
            }
        }
        if !bucket.is_gone() {
            return;
        }
    }
}

/// Rewrites the entries from memory whenever a damaged file has lost them.
async fn restore(contents: Weak<Mutex<Contents>>, mut losses: watch::Receiver<()>) {
    while losses.changed().await.is_ok()
        && let Some(contents) = contents.upgrade()
    {
        commit(&contents, Commit::WithinBudget).await;
    }
}

/// Loads what an earlier run stored. Entries that this run has already inserted win.
async fn load(contents: Arc<Mutex<Contents>>, store: Store, tier: Tier, kind: &'static str) {
    for (bucket, IgnoredAny) in store.found(tier, kind).await {
        let mut stored = Vec::new();
        let read = read_rows(&bucket, &mut stored).await;
        // The store was cleared meanwhile, and this must not come back.
        if bucket.is_gone() {
            continue;
        }
        if let Err(cause) = read {
            tracing::error!("cannot read all stored {kind}: {cause}");
        }
        let mut contents = contents.lock();
        for row in stored {
            contents.entries.add_stored(row);
        }
        if read.is_ok() && contents.bucket.is_none() {
            contents.bucket = Some(bucket);
        } else {
            contents.rewrite(Some(bucket));
        }
    }
}

/// Retries until the disk answers, so that rows which cannot be read just now are not overwritten.
async fn read_rows(bucket: &Bucket, rows: &mut Vec<Row>) -> Result<(), StoreError> {
    let mut keep = |row: &Row| rows.push(row.clone());
    loop {
        match bucket.snapshot()?.for_each(&mut keep).await {
            Err(StoreError::Unreadable) => tokio::time::sleep(READ_PAUSE).await,
            read => return read,
        }
    }
}
