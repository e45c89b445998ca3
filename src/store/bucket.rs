//! Writing to a bucket. Each bucket has one writer at a time.

use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use super::database::{BucketHeader, BucketState, Database, Durability, Encoded, STALL};
use super::file::row_key;
use super::lag::SLOW;
use super::{Share, StoreError, Tier, backlog};

/// How much of a stage is held in memory before it is written out.
const STAGE_BYTES: u64 = 512 << 10;

/// About what a commit of one small change writes.
const COMMIT_BYTES: u64 = 48 << 10;

/// A handle. The bucket stays in the store until it is [removed](Bucket::remove).
#[derive(Clone)]
pub struct Bucket {
    pub(super) database: Arc<Database>,
    pub(super) id: u64,
    secret: bool,
}

impl Bucket {
    pub(super) fn create(database: &Arc<Database>, kind: &str, secret: bool) -> Self {
        // Locked first, so that a change of key cannot miss this set.
        let mut state = database.state.lock();
        let header = BucketHeader {
            kind: kind.into(),
            key_id: secret.then(|| database.common.codec.key_id()),
            ..BucketHeader::default()
        };
        Self {
            database: database.clone(),
            id: state.create(header),
            secret,
        }
    }

    /// Buckets whose header this release cannot read are left for the one that can.
    pub(super) fn of_kind<M: DeserializeOwned>(
        database: &Arc<Database>,
        kind: &str,
        take: impl Fn(&mut BucketState) -> bool,
    ) -> Vec<(Self, M)> {
        let mut state = database.state.lock();
        let found = state.buckets.iter_mut().filter_map(|(&id, bucket)| {
            let header = &bucket.header;
            let meta = header.meta.as_ref().filter(|_| *header.kind == *kind)?;
            let meta = serde_json::from_str(meta.get()).ok()?;
            let handle = Self {
                database: database.clone(),
                id,
                secret: header.key_id.is_some(),
            };
            take(bucket).then_some((handle, meta))
        });
        found.collect()
    }

    /// From now on its writes to flash count against a share, and wait while that is spent.
    pub fn charge_to(&self, share: Arc<Share>) {
        let _ = self.with_state(|bucket| bucket.share = Some(share));
    }

    /// Flushes what was written so far, whatever the budget. Use it for rare changes that a power cut must
    /// not undo.
    pub fn exempt(&self) {
        let _ = self.edit(Durability::Now, |bucket| {
            bucket.exempt = bucket.edits;
            bucket.durability = bucket.durability.map(|_| Durability::Now);
        });
        self.database.wake_writer.notify_one();
    }

    /// Whether a reboot would find some state of it.
    pub fn is_on_flash(&self) -> bool {
        self.read(|bucket| bucket.published_on_flash)
            .unwrap_or(false)
    }

    /// Whether it was removed, or lost with a damaged file.
    pub fn is_gone(&self) -> bool {
        !self.database.state.lock().buckets.contains_key(&self.id)
    }

    /// About how many bytes it takes.
    pub fn size(&self) -> u64 {
        let size = self.read(|bucket| bucket.header.bytes + bucket.pending_bytes);
        size.unwrap_or(0)
    }

    /// How many rows and deletions the file does not have yet.
    pub(super) fn pending_rows(&self) -> usize {
        self.read(|bucket| bucket.pending.len()).unwrap_or(0)
    }

    fn read<T>(&self, look: impl FnOnce(&BucketState) -> T) -> Option<T> {
        Some(look(self.database.state.lock().buckets.get(&self.id)?))
    }

    /// Replaces the header and some rows in one step. A row without a value is deleted.
    pub fn write<'a>(
        &self,
        meta: &impl Serialize,
        rows: impl IntoIterator<Item = (&'a str, Option<&'a [u8]>)>,
        durability: Durability,
    ) -> Result<(), StoreError> {
        let rows: Vec<_> = rows.into_iter().collect();
        let values = rows.iter().filter_map(|(_, value)| *value);
        if let Some(largest) = values.map(<[u8]>::len).max() {
            self.check_room(largest)?;
        }
        self.write_regardless(to_meta(meta), &rows, durability)
    }

    /// [`Bucket::write`] for an owner that bounds its rows itself, so that they are never refused.
    pub(super) fn write_regardless(
        &self,
        meta: Arc<RawValue>,
        rows: &[(&str, Option<&[u8]>)],
        durability: Durability,
    ) -> Result<(), StoreError> {
        let seq = self.with_state(|bucket| bucket.next_seq())?;
        let rows = rows
            .iter()
            .map(|&(key, it)| (key.into(), self.encode(key, seq, it)));
        let rows: Vec<(Arc<str>, Encoded)> = rows.collect();
        self.edit(durability, |bucket| {
            if !rows.is_empty() {
                bucket.header.seq = seq;
            }
            bucket.touch(durability);
            bucket.header.meta = Some(meta);
            let visible = bucket.visible_revisions();
            for (key, value) in rows {
                let earlier = (key.clone(), 0)..(key.clone(), seq);
                let previous = bucket.pending.range(earlier).next_back();
                if let Some((previous, _)) = previous.filter(|(row, _)| !visible.sees(row.1, seq)) {
                    bucket.drop_pending(&previous.clone());
                }
                bucket.add_pending((key, seq), value);
            }
        })
    }

    /// Starts a change that is too large for memory. Nothing of it shows until it is published.
    pub fn stage(&self) -> Result<Stage, StoreError> {
        let seq = self.with_state(|bucket| {
            let seq = bucket.next_seq();
            bucket.header.void.push(seq);
            bucket.staging = Some(seq);
            seq
        })?;
        Ok(Stage {
            bucket: self.clone(),
            seq,
            rows: 0,
        })
    }

    /// Returns once what was written is on flash, or once that is not worth waiting for: the disk
    /// fails or stalls, or the budget or its share is spent. The store then catches up by itself.
    pub async fn commit(&self) {
        let edits = self.with_state(|bucket| (bucket.saved < bucket.edits).then_some(bucket.edits));
        let Ok(Some(edits)) = edits else { return };
        let _ = self.edit(Durability::Now, |bucket| {
            bucket.durability = bucket.durability.map(|_| Durability::Now)
        });
        let saved = self.database.wait_until(|state| {
            let is_done = |bucket: &BucketState| {
                bucket.saved >= edits
                    || bucket.deferred
                    || (!bucket.is_exempt() && self.database.budget_debt().is_some())
            };
            state.behind || (state.buckets.get(&self.id)).is_none_or(|bucket| is_done(bucket))
        });
        if tokio::time::timeout(STALL, saved).await.is_err() {
            self.database.common.lag.stalled();
            self.database.fell_behind(SLOW);
        }
    }

    /// Like [`Bucket::commit`], but only if changes are waiting for a batch and `share` can afford a commit.
    pub async fn commit_for(&self, share: &Arc<Share>) {
        let facts = self.with_state(|bucket| {
            let waits =
                bucket.saved < bucket.edits && bucket.durability != Some(Durability::Whenever);
            let owner = bucket.share.as_ref();
            (waits, owner.is_some_and(|owner| Arc::ptr_eq(owner, share)))
        });
        if let Ok((true, is_own)) = facts
            && share.is_ample()
        {
            if !is_own {
                share.spend(COMMIT_BYTES, Instant::now());
            }
            self.commit().await;
        }
    }

    pub fn remove(&self) {
        // Secret data is deleted from flash at once.
        let durability = if self.secret {
            Durability::Now
        } else {
            Durability::Batch
        };
        self.database.signal(|state| {
            state.remove(self.id);
            state.schedule(durability);
        });
    }

    fn encode(&self, key: &str, seq: u64, value: Option<&[u8]>) -> Encoded {
        let (codec, row_key) = (&self.database.common.codec, row_key(self.id, key, seq));
        Some(codec.encode(&row_key, value?, self.secret).into())
    }

    fn check_room(&self, bytes: usize) -> Result<(), StoreError> {
        if !self.database.state.lock().is_full(self.id, bytes) {
            return Ok(());
        }
        // The change will be delivered unstored. The bulk file may lag; what a boot needs may not.
        if self.database.tier == Tier::Boot {
            self.database.refused_change();
        }
        Err(StoreError::NoRoom)
    }

    /// Changes its state, and causes no write.
    pub(super) fn with_state<T>(
        &self,
        change: impl FnOnce(&mut BucketState) -> T,
    ) -> Result<T, StoreError> {
        self.database.state.lock().edit(self.id, change)
    }

    fn edit<T>(
        &self,
        durability: Durability,
        change: impl FnOnce(&mut BucketState) -> T,
    ) -> Result<T, StoreError> {
        let mut state = self.database.state.lock();
        let result = state.edit(self.id, change)?;
        let durability = match state.is_deferred(self.id) {
            true => durability.min(Durability::Batch),
            false => durability,
        };
        if state.schedule(durability) || backlog::has_grown(self.database.tier, &state) {
            self.database.wake_writer.notify_one();
        }
        Ok(result)
    }
}

pub fn to_meta(meta: &impl Serialize) -> Arc<RawValue> {
    to_raw_value(meta).expect("headers are plain data").into()
}

/// A staged change. Dropping it without publishing leaves the bucket as it was.
pub struct Stage {
    bucket: Bucket,
    seq: u64,
    rows: usize,
}

impl Stage {
    pub async fn put(&mut self, key: &str, value: Option<&[u8]>) -> Result<(), StoreError> {
        self.bucket.check_room(value.map_or(0, <[u8]>::len))?;
        let value = self.bucket.encode(key, self.seq, value);
        let held = self.bucket.with_state(|bucket| {
            bucket.add_pending((key.into(), self.seq), value);
            bucket.touch(Durability::Whenever);
            bucket.pending_bytes
        })?;
        self.rows += 1;
        if held > STAGE_BYTES {
            self.bucket.commit().await;
        }
        Ok(())
    }

    /// Whether no row was put.
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn publish(self, meta: &impl Serialize, durability: Durability) -> Result<(), StoreError> {
        let meta = to_meta(meta);
        self.bucket.edit(durability, |bucket| {
            bucket.staging = None;
            bucket.header.void.retain(|&seq| seq != self.seq);
            bucket.header.meta = Some(meta);
            if !self.is_empty() {
                bucket.header.seq = self.seq;
            }
            bucket.touch(durability);
        })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = self.bucket.with_state(|bucket| {
            if bucket.staging.take_if(|seq| *seq == self.seq).is_none() {
                return;
            }
            if self.rows == 0 {
                bucket.header.void.retain(|&seq| seq != self.seq);
                return;
            }
            let staged = bucket.pending.keys().filter(|row| row.1 == self.seq);
            for row in Vec::from_iter(staged.cloned()) {
                bucket.drop_pending(&row);
            }
        });
    }
}
