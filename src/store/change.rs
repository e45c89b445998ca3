//! Applies one bucket's changes to the table of rows, and deletes the versions that nobody can see any more.

use std::io;
use std::ops::Bound;
use std::sync::Arc;

use redb::{Error, ReadableTable, Table};

use super::Share;
use super::codec::{Codec, is_diff, patch};
use super::database::{BucketHeader, Encoded, RowId, row_cost};
use super::file::{Raw, parse_row_key, row_key, span};
use super::versions::{RowVersion, VisibleRevisions};

/// With more than this, a sweep looks at every row.
const MAX_SUPERSEDED_KEYS: usize = 256;

type PendingRows = Vec<(RowId, Encoded)>;

/// One bucket's part in a commit.
pub struct BucketChange {
    pub id: u64,
    /// Brought up to date by the commit.
    pub header: BucketHeader,
    pub visible: VisibleRevisions,
    pub rows: PendingRows,
    /// How much larger the rows that waited as diffs are on flash. Brought up to date by the commit.
    pub expanded_by: u64,
    /// Whether to delete the versions that nobody sees any more.
    pub sweep: bool,
    /// The keys that have such versions, or will. Brought up to date by the commit. If they are not
    /// known, a sweep looks at every row.
    pub superseded: Option<Vec<Arc<str>>>,
    /// The bucket's count of edits when the commit began.
    pub edits: u64,
    /// Who pays for it.
    pub share: Option<Arc<Share>>,
}

impl BucketChange {
    pub fn encoded_header(&self, codec: &Codec) -> io::Result<Vec<u8>> {
        let header = serde_json::to_vec(&self.header)?;
        Ok(codec.encode(&self.id.to_be_bytes(), &header, false))
    }

    pub fn apply(&mut self, table: &mut Table<Raw, Raw>, codec: &Codec) -> Result<(), Error> {
        let mut to_sweep = None;
        if self.sweep {
            let superseded = self.superseded.replace(Vec::new());
            to_sweep = superseded.filter(|_| self.header.void.is_empty());
            self.header.garbage = None;
            self.header
                .void
                .retain(|seq| self.visible.staging == Some(*seq));
        }
        if !self.append(table)? {
            let rows = std::mem::take(&mut self.rows);
            for versions in rows.chunk_by(|a, b| a.0.0 == b.0.0) {
                let versions = self.expand(table, versions.to_vec(), codec)?;
                self.merge(table, &versions[0].0.0, &versions)?;
            }
            self.rows = rows;
        }
        match to_sweep {
            Some(keys) => keys.iter().try_for_each(|key| self.merge(table, key, &[])),
            None if self.sweep => self.sweep_every_row(table),
            None => Ok(()),
        }
    }

    /// Encodes for flash the values that waited as diffs. One whose base is damaged stays a diff, so that a
    /// reader finds it damaged too.
    fn expand(
        &mut self,
        table: &Table<Raw, Raw>,
        mut rows: PendingRows,
        codec: &Codec,
    ) -> Result<PendingRows, Error> {
        for ((key, seq), value) in &mut rows {
            let Some(diff) = value.as_mut().filter(|value| is_diff(value)) else {
                continue;
            };
            let (first, own) = (row_key(self.id, key, 0), row_key(self.id, key, *seq));
            let Some(entry) = table.range(&first[..]..=&own[..])?.next_back() else {
                continue;
            };
            let (base_key, base) = entry?;
            let plain = codec.decode(base_key.value(), base.value());
            // A commit that failed may have reached the disk all the same.
            let plain = match base_key.value() == own {
                true => plain,
                false => plain.and_then(|base| patch(&own, diff, &base)),
            };
            if let Ok(plain) = plain {
                let whole = codec.encode(&own, &plain, false);
                self.expanded_by += whole.len().saturating_sub(diff.len()) as u64;
                *diff = whole.into();
            }
        }
        Ok(rows)
    }

    fn sweep_every_row(&mut self, table: &mut Table<Raw, Raw>) -> Result<(), Error> {
        let mut from = Bound::Unbounded;
        loop {
            let (start, end) = span(self.id, &from);
            let Some(entry) = table.range(&start[..]..&end[..])?.next() else {
                return Ok(());
            };
            let key = parse_row_key(entry?.0.value())?.0.into();
            self.merge(table, &key, &[])?;
            from = Bound::Excluded(key);
        }
    }

    /// Appends rows that are all new and have no stored row between them, as in a first list. This fills each
    /// page, where single inserts would leave it half empty. Returns false, and does nothing, for other rows.
    fn append(&mut self, table: &mut Table<Raw, Raw>) -> Result<bool, Error> {
        let (id, rows) = (self.id, &self.rows[..]);
        let [((first, _), _), .., ((last, _), _)] = rows else {
            return Ok(false);
        };
        let stays = |((key, seq), value): &(RowId, Encoded)| {
            let (seq, deleted) = (*seq, value.is_none());
            !key.contains('\0') && self.visible.keep(&[RowVersion { seq, deleted }])[0] && !deleted
        };
        let (first, last) = (row_key(id, first, 0), row_key(id, last, u64::MAX));
        if !(rows.is_sorted_by(|a, b| a.0.0 < b.0.0) && rows.iter().all(stays))
            || table.range(&first[..]..&last[..])?.next().is_some()
        {
            return Ok(false);
        }
        let mut cursor = table.lower_bound_mut(Bound::Included(&first[..]))?;
        for ((key, seq), value) in rows {
            let value = value.as_deref().unwrap_or_default();
            self.header.bytes += row_cost(key, Some(value));
            cursor.insert_before(&row_key(id, key, *seq)[..], value)?;
        }
        cursor.close()?;
        Ok(true)
    }

    /// Adds `new` versions of one row, and deletes those of its versions that no reader can see.
    /// Notes the key if it leaves any for a later sweep.
    fn merge(
        &mut self,
        table: &mut Table<Raw, Raw>,
        key: &Arc<str>,
        new: &[(RowId, Encoded)],
    ) -> Result<(), Error> {
        let (id, header) = (self.id, &mut self.header);
        let mut versions: Vec<RowVersion> = Vec::new();
        let mut note = |seq, deleted| match versions.binary_search_by_key(&seq, |it| it.seq) {
            Ok(at) => versions[at].deleted = deleted,
            Err(at) => versions.insert(at, RowVersion { seq, deleted }),
        };
        let (first, last) = (row_key(id, key, 0), row_key(id, key, u64::MAX));
        for entry in table.range(&first[..]..&last[..])? {
            let (row_key, value) = entry?;
            note(parse_row_key(row_key.value())?.1, value.value().is_empty());
        }
        for ((_, seq), value) in new {
            note(*seq, value.is_none());
        }

        let (mut earlier_kept, mut has_garbage) = (false, false);
        for (version, keep) in versions.iter().zip(self.visible.keep(&versions)) {
            let row_key = row_key(id, key, version.seq);
            let replaced = match new.iter().find(|((_, seq), _)| *seq == version.seq) {
                _ if !keep => table.remove(&row_key[..])?,
                Some((_, value)) => {
                    let value = value.as_deref().unwrap_or_default();
                    header.bytes += row_cost(key, Some(value));
                    table.insert(&row_key[..], value)?
                }
                None => None,
            };
            let freed = replaced.map_or(0, |old| row_cost(key, Some(old.value())));
            header.bytes = header.bytes.saturating_sub(freed);
            if keep && (earlier_kept || version.deleted) {
                header.garbage = header.garbage.max(Some(version.seq));
                has_garbage = true;
            }
            earlier_kept |= keep;
        }
        if has_garbage
            && let Some(keys) = self.superseded.as_mut().filter(|keys| !keys.contains(key))
        {
            keys.push(key.clone());
            self.superseded
                .take_if(|keys| keys.len() > MAX_SUPERSEDED_KEYS);
        }
        Ok(())
    }
}
