//! One redb file: its tables, and the transactions on them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::sync::Arc;

use redb::{
    CompactionMode, Database, Error, ReadableDatabase, ReadableTable, StorageBackend, Table,
    TableDefinition, TableError,
};

use super::checksums::Checksummed;
use super::codec::{Codec, SampleRow};
use super::database::{BucketHeader, Encoded, RowId, row_cost};
use super::versions::{RowVersion, VisibleRevisions};

type Raw = &'static [u8];
/// A bucket's id to its encoded [`BucketHeader`].
const HEADERS: TableDefinition<Raw, Raw> = TableDefinition::new("headers");
/// A [`row_key`] to the encoded value, which is empty for a deletion.
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");

/// The kernel caches the file anyway.
const CACHE_BYTES: usize = 128 << 10;

/// The one file format that our redb reads and writes.
const FILE_FORMAT: u8 = 3;
/// Where a file gives its format: first in each of its header's two commit slots.
const FILE_FORMAT_AT: [usize; 2] = [64, 192];

/// A row's key in the table. It sorts by bucket, then by the row's own key, then by sequence number.
pub fn row_key(id: u64, key: &str, seq: u64) -> Vec<u8> {
    [&id.to_be_bytes(), key.as_bytes(), &[0], &seq.to_be_bytes()].concat()
}

fn parse_row_key(row_key: &[u8]) -> Result<(&str, u64), Error> {
    let parts = row_key
        .get(8..)
        .and_then(<[u8]>::split_last_chunk)
        .and_then(|(key, seq)| {
            Some((
                str::from_utf8(key.strip_suffix(&[0])?).ok()?,
                u64::from_be_bytes(*seq),
            ))
        });
    parts.ok_or_else(|| Error::Corrupted("a row has a malformed key".into()))
}

/// The range of table keys for a bucket's rows, starting at `from`.
fn span(id: u64, from: Bound<&str>) -> (Vec<u8>, [u8; 8]) {
    let start = match from {
        Bound::Included(key) => row_key(id, key, 0),
        Bound::Excluded(key) => row_key(id, key, u64::MAX),
        Bound::Unbounded => id.to_be_bytes().into(),
    };
    (start, id.saturating_add(1).to_be_bytes())
}

/// What a snapshot asks for.
pub struct Scan {
    pub id: u64,
    pub from: Bound<Arc<str>>,
    pub seq: u64,
    pub void: Vec<u64>,
    pub max_rows: usize,
    pub max_bytes: usize,
}

/// The visible version of some rows, deletions included.
#[derive(Default)]
pub struct RowPage {
    pub rows: BTreeMap<Arc<str>, (u64, Encoded)>,
    /// The last key that the page covers, unless it reaches the end of the bucket.
    pub until: Option<Arc<str>>,
    bytes: usize,
}

impl RowPage {
    /// Takes versions in order, until it returns false.
    pub fn offer(
        &mut self,
        scan: &Scan,
        key: &str,
        seq: u64,
        value: impl FnOnce() -> Encoded,
    ) -> bool {
        if let Some((last, _)) = self.rows.last_key_value()
            && **last != *key
            && (self.rows.len() >= scan.max_rows || self.bytes >= scan.max_bytes)
        {
            self.until = Some(last.clone());
            return false;
        }
        if seq <= scan.seq && !scan.void.contains(&seq) {
            let value = value();
            self.bytes += value.as_ref().map_or(0, |value| value.len());
            self.rows.insert(key.into(), (seq, value));
        }
        true
    }
}

/// With more than this, a sweep looks at every row.
const MAX_SUPERSEDED_KEYS: usize = 256;

/// One bucket's part in a commit.
pub struct BucketChange {
    pub id: u64,
    /// Brought up to date by the commit.
    pub header: BucketHeader,
    pub visible: VisibleRevisions,
    pub rows: Vec<(RowId, Encoded)>,
    pub sample: Option<SampleRow>,
    /// Whether to delete the versions that nobody sees any more.
    pub sweep: bool,
    /// The keys that have such versions, or will. Brought up to date by the commit. If they are not
    /// known, a sweep looks at every row.
    pub superseded: Option<Vec<Arc<str>>>,
}

/// Every bucket's id, in order, with its header; `None` where that is damaged.
pub type Headers = Vec<(u64, Option<BucketHeader>)>;

/// Whether the file's content is wrong. Any other error may pass.
pub fn is_damage(cause: &Error) -> bool {
    match cause {
        Error::Corrupted(_) | Error::UpgradeRequired(_) => true,
        Error::Io(cause) => matches!(
            cause.kind(),
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof
        ),
        _ => false,
    }
}

/// redb calls a file of another format corrupted, but the release that wrote it can still read it.
/// Damage does not change both slots alike, and leave the file's first bytes.
fn check_format(backend: &impl StorageBackend) -> Result<(), Error> {
    let mut header = [0; 256];
    if backend.len()? < header.len() as u64 {
        return Ok(());
    }
    backend.read(0, &mut header)?;
    let [format, again] = FILE_FORMAT_AT.map(|at| header[at]);
    if !header.starts_with(b"redb") || format != again || matches!(format, 0 | FILE_FORMAT) {
        return Ok(());
    }
    Err(Error::Io(io::Error::other(format!(
        "a database file has redb's format {format} and this release reads only {FILE_FORMAT}; it is left as it is, so install the release that wrote it or move the store away"
    ))))
}

pub struct DbFile {
    db: Database,
    pub writable: bool,
}

impl DbFile {
    pub fn open(backend: impl StorageBackend, writable: bool) -> Result<Self, Error> {
        check_format(&backend)?;
        // Without the check, a damaged page gives wrong reads or a panic.
        let db = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .set_check_integrity_on_open(true)
            .create_with_backend(Checksummed::new(backend))?;
        Ok(Self { db, writable })
    }

    pub fn headers(&self, codec: &Codec) -> Result<Headers, Error> {
        let table = match self.db.begin_read()?.open_table(HEADERS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
            table => table?,
        };
        let mut headers = Vec::new();
        for entry in table.iter()? {
            let (id, stored) = entry?;
            let header = codec.decode(id.value(), stored.value()).ok();
            let header = header.and_then(|json| serde_json::from_slice(&json).ok());
            headers.extend(
                id.value()
                    .try_into()
                    .map(|id| (u64::from_be_bytes(id), header)),
            );
        }
        Ok(headers)
    }

    pub fn scan(&self, scan: &Scan) -> Result<RowPage, Error> {
        let table = self.db.begin_read()?.open_table(ROWS)?;
        let (start, end) = span(scan.id, scan.from.as_ref().map(|key| &**key));
        let mut page = RowPage::default();
        for entry in table.range(&start[..]..&end[..])? {
            let (row_key, value) = entry?;
            let (key, seq) = parse_row_key(row_key.value())?;
            if !page.offer(scan, key, seq, || {
                Some(value.value()).filter(|v| !v.is_empty()).map(Arc::from)
            }) {
                break;
            }
        }
        Ok(page)
    }

    pub fn commit(
        &self,
        codec: &Codec,
        changes: &mut [BucketChange],
        removed: &[u64],
    ) -> Result<(), Error> {
        let transaction = self.db.begin_write()?;
        {
            let mut headers = transaction.open_table(HEADERS)?;
            let mut rows = transaction.open_table(ROWS)?;
            for &id in removed {
                let (start, end) = span(id, Bound::Unbounded);
                rows.retain_in(&start[..]..&end[..], |_, _| false)?;
                headers.remove(&id.to_be_bytes()[..])?;
            }
            for change in changes {
                apply(&mut rows, codec, change)?;
                let id = change.id.to_be_bytes();
                let header = serde_json::to_vec(&change.header).map_err(io::Error::from)?;
                headers.insert(&id[..], &codec.encode(&id, &header, false)[..])?;
            }
        }
        Ok(transaction.commit()?)
    }

    pub fn compact(&mut self) -> Result<(), Error> {
        self.db.compact(CompactionMode::Balanced)?;
        Ok(())
    }
}

fn apply(
    table: &mut Table<Raw, Raw>,
    codec: &Codec,
    change: &mut BucketChange,
) -> Result<(), Error> {
    let BucketChange {
        id,
        header,
        visible,
        rows,
        sample,
        sweep,
        superseded,
    } = change;
    let mut swept = None;
    if *sweep {
        swept = superseded
            .replace(Vec::new())
            .filter(|_| header.void.is_empty());
        header.garbage = None;
        header.void.retain(|seq| visible.staging == Some(*seq));
    }
    let is_appended = sample.is_none() && append(table, *id, rows, visible, header)?;
    let mut merge = |table: &mut Table<Raw, Raw>, key: &Arc<str>, new: &[(RowId, Encoded)]| {
        if merge_versions(table, *id, key, new, visible, header)?
            && let Some(keys) = superseded.as_mut().filter(|keys| !keys.contains(key))
        {
            keys.push(key.clone());
            superseded.take_if(|keys| keys.len() > MAX_SUPERSEDED_KEYS);
        }
        Ok::<_, Error>(())
    };
    if !is_appended {
        for versions in rows.chunk_by(|a, b| a.0.0 == b.0.0) {
            let mut versions = versions.to_vec();
            for ((key, seq), value) in &mut versions {
                if let (Some(sample), Some(value)) = (&sample, value)
                    && SampleRow::is_needed_for(value)
                {
                    let row_key = row_key(*id, key, *seq);
                    let plain = sample.decode(&row_key, value).map_err(io::Error::other)?;
                    *value = codec.encode(&row_key, &plain, false).into();
                }
            }
            merge(table, &versions[0].0.0, &versions)?;
        }
    }
    if !*sweep {
        return Ok(());
    }
    if let Some(keys) = swept {
        return keys.iter().try_for_each(|key| merge(table, key, &[]));
    }
    let mut last: Option<Arc<str>> = None;
    loop {
        let (start, end) = span(
            *id,
            last.as_deref().map_or(Bound::Unbounded, Bound::Excluded),
        );
        let Some(entry) = table.range(&start[..]..&end[..])?.next() else {
            break;
        };
        let key = parse_row_key(entry?.0.value())?.0.into();
        merge(table, &key, &[])?;
        last = Some(key);
    }
    Ok(())
}

/// Appends rows that are all new and have no stored row between them, as in a first list. This fills each
/// page, where single inserts would leave it half empty. Returns false, and does nothing, for other rows.
fn append(
    table: &mut Table<Raw, Raw>,
    id: u64,
    rows: &[(RowId, Encoded)],
    visible: &VisibleRevisions,
    header: &mut BucketHeader,
) -> Result<bool, Error> {
    let [((first, _), _), .., ((last, _), _)] = rows else {
        return Ok(false);
    };
    let stays = |((key, seq), value): &(RowId, Encoded)| {
        let (seq, deleted) = (*seq, value.is_none());
        !key.contains('\0') && visible.keep(&[RowVersion { seq, deleted }])[0] && !deleted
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
        header.bytes += row_cost(key, Some(value));
        cursor.insert_before(&row_key(id, key, *seq)[..], value)?;
    }
    cursor.close()?;
    Ok(true)
}

/// Adds `new` versions of one row, and deletes those of its versions that no reader can see.
/// Returns whether it has left any for a later sweep.
fn merge_versions(
    table: &mut Table<Raw, Raw>,
    id: u64,
    key: &str,
    new: &[(RowId, Encoded)],
    visible: &VisibleRevisions,
    header: &mut BucketHeader,
) -> Result<bool, Error> {
    let mut all = BTreeMap::new();
    let (first, last) = (row_key(id, key, 0), row_key(id, key, u64::MAX));
    for entry in table.range(&first[..]..&last[..])? {
        let (row_key, value) = entry?;
        let (_, seq) = parse_row_key(row_key.value())?;
        all.insert(seq, (value.value().is_empty(), None));
    }
    for ((_, seq), value) in new {
        let bytes = value.as_deref().unwrap_or_default();
        all.insert(*seq, (value.is_none(), Some(bytes)));
    }
    let versions: Vec<_> = all
        .iter()
        .map(|(&seq, &(deleted, _))| RowVersion { seq, deleted })
        .collect();

    let (mut earlier_kept, mut has_garbage) = (false, false);
    for ((&seq, &(deleted, new)), keep) in all.iter().zip(visible.keep(&versions)) {
        let row_key = row_key(id, key, seq);
        let replaced = match (keep, new) {
            (false, _) => table.remove(&row_key[..])?,
            (true, Some(value)) => {
                header.bytes += row_cost(key, Some(value));
                table.insert(&row_key[..], value)?
            }
            (true, None) => None,
        };
        header.bytes = header
            .bytes
            .saturating_sub(replaced.map_or(0, |old| row_cost(key, Some(old.value()))));
        if keep && (earlier_kept || deleted) {
            header.garbage = header.garbage.max(Some(seq));
            has_garbage = true;
        }
        earlier_kept |= keep;
    }
    Ok(has_garbage)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

    use redb::BackendError;

    use super::super::backend::OverlayFile;
    use super::*;

    /// Fails the one read at which the count reaches zero.
    #[derive(Debug)]
    struct Failing(OverlayFile, Arc<AtomicIsize>);

    impl StorageBackend for Failing {
        fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
            match self.1.fetch_sub(1, Relaxed) {
                0 => Err(io::Error::from(nix::errno::Errno::EIO).into()),
                _ => self.0.read(offset, out),
            }
        }

        fn len(&self) -> Result<u64, BackendError> {
            self.0.len()
        }

        fn set_len(&self, len: u64) -> Result<(), BackendError> {
            self.0.set_len(len)
        }

        fn sync_data(&self) -> Result<(), BackendError> {
            self.0.sync_data()
        }

        fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
            self.0.write(offset, data)
        }
    }

    /// After a power cut redb falls back on the commit before one that it cannot verify.
    #[test]
    fn no_failed_read_passes_for_damage_or_for_a_torn_commit() {
        const COMMITS: u64 = 8;
        let dir = tempfile::tempdir().unwrap();
        let [closed, cut] = ["closed", "cut"].map(|name| dir.path().join(name));
        let db = Database::create(&closed).unwrap();
        for id in 0..COMMITS {
            let transaction = db.begin_write().unwrap();
            let mut table = transaction.open_table(HEADERS).unwrap();
            table.insert(&id.to_be_bytes()[..], &[0; 3000][..]).unwrap();
            drop(table);
            transaction.commit().unwrap();
        }
        std::fs::copy(&closed, &cut).unwrap();
        drop(db);

        let codec = Codec::new(&Default::default());
        for path in [closed, cut] {
            let header = std::fs::read(&path).unwrap();
            assert_eq!(FILE_FORMAT_AT.map(|at| header[at]), [FILE_FORMAT; 2]);
            for failing in 0.. {
                let left = Arc::new(AtomicIsize::new(failing));
                let file = OverlayFile::new(std::fs::File::open(&path).unwrap()).unwrap();
                let opened = DbFile::open(Failing(file, left.clone()), false);
                match opened.and_then(|file| file.headers(&codec)) {
                    Ok(headers) => {
                        assert_eq!(headers.len() as u64, COMMITS, "{path:?}, read {failing}")
                    }
                    Err(cause) => assert!(!is_damage(&cause), "{path:?}, read {failing}: {cause}"),
                }
                if left.load(Relaxed) >= 0 {
                    assert!(failing > COMMITS as isize);
                    break;
                }
            }
        }
    }
}
