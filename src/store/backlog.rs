//! Shrinks the rows that wait in memory for the write budget.
//!
//! In a busy cluster nearly every object changes between two batches, but each only a little. So a waiting row is
//! replaced with its difference from its version on flash, its *base*. The base stays on flash until the row gets
//! there itself, because only a commit changes the file, and a commit takes all of a bucket's rows.

use std::ops::Bound;
use std::sync::Arc;

use redb::Error;

use super::Tier;
use super::codec::{diff, is_diff};
use super::database::{BATCH_BYTES, BucketState, Database, DatabaseState, RowId};
use super::file::{Scan, row_key};

/// How much the backlog grows between two passes.
const GROWTH_BYTES: u64 = 256 << 10;
/// LZ4 looks back 64 KiB, so a value much larger than this would find nothing of its base.
const MAX_ROW_BYTES: usize = 32 << 10;

struct Waiting {
    id: u64,
    row: RowId,
    value: Arc<[u8]>,
    void: Vec<u64>,
}

/// After a failed write it is not certain what the file holds, so nothing is based on it.
pub fn has_grown(tier: Tier, state: &DatabaseState) -> bool {
    tier == Tier::Bulk
        && !state.behind
        && state.pending_bytes() > BATCH_BYTES.max(state.shrunk_to + GROWTH_BYTES)
}

/// Only the writer calls this, so no commit runs meanwhile.
pub fn shrink(database: &Database) {
    let mut waiting = Vec::new();
    for (&id, bucket) in &mut database.state.lock().buckets {
        take_new_rows(id, bucket, &mut waiting);
    }
    for waiting in waiting {
        match difference(database, &waiting) {
            Ok(Some(diff)) => {
                let _ = database.state.lock().edit(waiting.id, |bucket| {
                    if bucket.pending.get(&waiting.row) == Some(&Some(waiting.value)) {
                        bucket.add_pending(waiting.row, Some(diff.into()));
                    }
                });
            }
            Ok(None) => {}
            Err(_) => {
                database.state.lock().reopen = true;
                break;
            }
        }
    }
    let mut state = database.state.lock();
    state.shrunk_to = state.pending_bytes();
}

/// Staged rows stay new until they are published. Secret rows stay encrypted.
fn take_new_rows(id: u64, bucket: &mut BucketState, waiting: &mut Vec<Waiting>) {
    if bucket.flash_seq.is_none() || bucket.header.key_id.is_some() {
        return;
    }
    let tried = std::mem::replace(&mut bucket.shrunk_seq, bucket.header.seq);
    for (row, value) in bucket.pending.iter().filter(|(row, _)| row.1 > tried) {
        let is_whole = |value: &&Arc<[u8]>| !is_diff(value) && value.len() <= MAX_ROW_BYTES;
        waiting.extend(value.as_ref().filter(is_whole).map(|value| Waiting {
            id,
            row: row.clone(),
            value: value.clone(),
            void: bucket.header.void.clone(),
        }));
    }
}

/// `None` if the row has no base, or would not get smaller.
fn difference(database: &Database, waiting: &Waiting) -> Result<Option<Vec<u8>>, Error> {
    let (key, seq) = &waiting.row;
    let newest = Scan {
        id: waiting.id,
        from: Bound::Included(key.clone()),
        seq: u64::MAX,
        void: Vec::new(),
        max_rows: 1,
    };
    let page = database.file.read().as_ref().map(|file| file.scan(&newest));
    let base = (page.transpose()?)
        .and_then(|mut page| page.rows.pop())
        .filter(|base| base.key == *key && base.seq < *seq && !waiting.void.contains(&base.seq));
    let (codec, row_key) = (&database.common.codec, row_key(waiting.id, key, *seq));
    let diff = base.and_then(|base| {
        let base = base.decode(waiting.id, codec).ok()??;
        let value = codec.decode(&row_key, &waiting.value).ok()?;
        Some(diff(&row_key, &value, &base))
    });
    Ok(diff.filter(|diff| diff.len() < waiting.value.len()))
}
