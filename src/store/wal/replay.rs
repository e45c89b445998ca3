//! Lays what the log holds over the buckets of the database file, in memory. So a disk that is full or
//! read-only gives the same answers, and the next checkpoint writes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use redb::Error;

use super::frame::Entry;
use crate::store::codec::Codec;
use crate::store::database::{BucketHeader, BucketState, Encoded, RowId};
use crate::store::file::{decode_header, parse_row_key};

#[derive(Default)]
pub struct Recovered(BTreeMap<u64, Logged>);

#[derive(Default)]
struct Logged {
    /// `None` if the bucket was removed.
    header: Option<BucketHeader>,
    rows: Vec<(RowId, Encoded)>,
}

impl Recovered {
    pub(super) fn of(entries: &[Entry], codec: &Codec) -> Result<Self, Error> {
        let mut buckets: BTreeMap<u64, Logged> = BTreeMap::new();
        for &(key, value) in entries {
            let Some((id, row)) = key.split_first_chunk() else {
                continue;
            };
            let bucket = buckets.entry(u64::from_be_bytes(*id)).or_default();
            if row.is_empty() {
                bucket.header = decode_header(codec, key, value);
            } else {
                let (key, seq) = parse_row_key(key)?;
                let value = (!value.is_empty()).then(|| Arc::from(value));
                bucket.rows.push(((key.into(), seq), value));
            }
        }
        Ok(Self(buckets))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn headers(&self) -> impl Iterator<Item = &BucketHeader> {
        self.0.values().filter_map(|logged| logged.header.as_ref())
    }

    /// `stored` has `None` for a bucket that is damaged, which stays so. One that was removed is left unpublished.
    pub fn apply(self, stored: &mut BTreeMap<u64, Option<BucketState>>) {
        for (id, logged) in self.0 {
            let absent = || BucketState {
                flash_seq: None,
                ..BucketState::found(BucketHeader::default())
            };
            let Some(bucket) = stored.entry(id).or_insert_with(|| Some(absent())) else {
                continue;
            };
            bucket.header = BucketHeader {
                commit: bucket.header.commit,
                ..logged.header.unwrap_or_default()
            };
            bucket.logged = Some(bucket.header.seq);
            for (row, value) in logged.rows {
                bucket.add_pending(row, value);
            }
        }
    }
}
