//! Reading one state of a bucket, a few rows at a time, for as long as the reader likes.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use super::database::{Encoded, RowId};
use super::file::{PAGE_BYTES, RowPage, Scan, StoredRow};
use super::{Bucket, StoreError};

/// A page ends after this many rows, or after [`PAGE_BYTES`].
const PAGE_ROWS: usize = 64;
/// After this, an online client is better served by the cloud.
const READ_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub key: Arc<str>,
    pub value: Vec<u8>,
}

struct SnapshotPin {
    bucket: Bucket,
    seq: u64,
}

impl Drop for SnapshotPin {
    fn drop(&mut self) {
        let _ = self.bucket.with_state(|bucket| {
            if let Some(at) = bucket.pins.iter().position(|&pin| pin == self.seq) {
                bucket.pins.swap_remove(at);
            }
        });
    }
}

#[derive(Clone)]
pub struct Snapshot(Arc<SnapshotPin>);

impl Bucket {
    pub fn snapshot(&self) -> Result<Snapshot, StoreError> {
        let seq = self.with_state(|bucket| {
            bucket.pins.push(bucket.header.seq);
            bucket.header.seq
        })?;
        let bucket = self.clone();
        Ok(Snapshot(Arc::new(SnapshotPin { bucket, seq })))
    }
}

impl Snapshot {
    /// Equal for two snapshots that one run took of the same rows.
    pub fn id(&self) -> (u64, u64) {
        (self.0.bucket.id, self.0.seq)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let page = self.page(Bound::Included(key.into()), 1).await?;
        let row = page.rows.iter().find(|row| *row.key == *key);
        row.map_or(Ok(None), |row| self.decode(row))
    }

    /// The next few rows in key order; none at the end.
    pub async fn after(&self, key: Option<&str>) -> Result<Vec<Row>, StoreError> {
        let mut from = key.map_or(Bound::Unbounded, |key| Bound::Excluded(key.into()));
        loop {
            let page = self.page(from, PAGE_ROWS).await?;
            let mut rows = Vec::new();
            let mut bytes = 0;
            for row in page.rows {
                let Some(value) = self.decode(&row)? else {
                    continue;
                };
                bytes += value.len();
                let key = row.key;
                rows.push(Row { key, value });
                // Rows that compress very well would make a page of any size.
                if bytes > 4 * PAGE_BYTES {
                    break;
                }
            }
            match page.until {
                Some(until) if rows.is_empty() => from = Bound::Excluded(until),
                _ => return Ok(rows),
            }
        }
    }

    /// How many rows have a key that begins so.
    pub async fn count(&self, prefix: &str) -> Result<u64, StoreError> {
        let (mut count, mut from) = (0, Bound::Included(prefix.into()));
        loop {
            let page = self.page(from, PAGE_ROWS).await?;
            let counts = |row: &&StoredRow| row.value.is_some() && row.key.starts_with(prefix);
            count += page.rows.iter().filter(counts).count() as u64;
            let Some(until) = page.until.filter(|until| until.starts_with(prefix)) else {
                return Ok(count);
            };
            from = Bound::Excluded(until);
        }
    }

    /// Calls `visit` with every row.
    pub async fn for_each(&self, mut visit: impl FnMut(&Row)) -> Result<(), StoreError> {
        let mut last: Option<Arc<str>> = None;
        loop {
            let mut rows = self.after(last.as_deref()).await?;
            rows.iter().for_each(&mut visit);
            let Some(row) = rows.pop() else { return Ok(()) };
            last = Some(row.key);
        }
    }

    /// `None` for a deletion.
    fn decode(&self, row: &StoredRow) -> Result<Option<Vec<u8>>, StoreError> {
        let bucket = &self.0.bucket;
        row.decode(bucket.id, &bucket.database.common.codec)
    }

    /// Memory is read before flash: a row leaves memory only after it has reached flash, so it
    /// cannot slip between the two.
    async fn page(&self, from: Bound<Arc<str>>, max_rows: usize) -> Result<RowPage, StoreError> {
        let SnapshotPin { bucket, seq } = &*self.0;
        let (pending, scan) = bucket.with_state(|state| {
            let scan = Scan {
                id: bucket.id,
                from,
                seq: *seq,
                void: state.header.void.clone(),
                max_rows,
            };
            let pending = pending_page(&state.pending, &scan);
            (pending, state.flash_seq.map(|_| scan))
        })?;
        let Some(scan) = scan else { return Ok(pending) };
        let turn = crate::host::priority::disk_turn().await;
        let stored = tokio::time::timeout(READ_TIMEOUT, self.read_flash(scan)).await;
        drop(turn);
        let mut page = stored.map_err(|_| StoreError::Unreadable)??;
        // Rows may have gone with their bucket while they were being read.
        if bucket.is_gone() {
            return Err(StoreError::Gone);
        }
        page.overlay(pending);
        Ok(page)
    }

    async fn read_flash(&self, scan: Scan) -> Result<RowPage, StoreError> {
        let database = &self.0.bucket.database;
        let scan = Arc::new(scan);
        let mut has_failed = false;
        loop {
            let turn = database.readers.clone().acquire_owned().await;
            let mut progress = database.progress.subscribe();
            let (reader, scan) = (database.clone(), scan.clone());
            let read = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                reader.file.read().as_ref().map(|file| file.scan(&scan))
            });
            match read.await {
                Ok(Some(Ok(page))) => return Ok(page),
                _ if self.0.bucket.is_gone() => return Err(StoreError::Gone),
                Ok(Some(Err(redb::Error::PreviousIo))) => {}
                Ok(Some(Err(_))) => {
                    database.signal(|state| state.reopen = true);
                    if std::mem::replace(&mut has_failed, true) {
                        return Err(StoreError::Unreadable);
                    }
                }
                _ => return Err(StoreError::Unreadable),
            }
            // The writer is reopening the file, which tells damage from an error that passes.
            let _ = progress.changed().await;
        }
    }
}

fn pending_page(pending: &BTreeMap<RowId, Encoded>, scan: &Scan) -> RowPage {
    let from = match scan.from.clone() {
        Bound::Included(key) => Bound::Included((key, 0)),
        Bound::Excluded(key) => Bound::Excluded((key, u64::MAX)),
        Bound::Unbounded => Bound::Unbounded,
    };
    let mut page = RowPage::default();
    for ((key, seq), value) in pending.range((from, Bound::Unbounded)) {
        if !page.offer(scan, key, *seq, || value.clone()) {
            break;
        }
    }
    page
}
