//! One redb file: its tables, and the transactions on them.

use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::sync::Arc;

use redb::{
    CompactionMode, Database, Error, ReadableDatabase, ReadableTable, StorageBackend, Table,
    TableDefinition, TableError,
};

use super::batch::Batch;
use super::checksums::Checksummed;
use super::codec::{Codec, is_diff, patch};
use super::database::{BucketHeader, Encoded, RowId, row_cost};
use super::versions::{RowVersion, VisibleRevisions};
use super::wal::Base;
use super::{Share, StoreError};

type Raw = &'static [u8];
/// A bucket's id to its encoded [`BucketHeader`].
const HEADERS: TableDefinition<Raw, Raw> = TableDefinition::new("headers");
/// The key in that table of the number of the last checkpoint.
const CHECKPOINT: Raw = b"";
/// A [`row_key`] to the encoded value, which is empty for a deletion.
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");

/// The kernel caches the file anyway.
const CACHE_BYTES: usize = 128 << 10;

/// A page of rows ends after this many stored bytes.
pub const PAGE_BYTES: usize = 32 << 10;

/// The one file format that our redb reads and writes.
const FILE_FORMAT: u8 = 3;
/// Where a file gives its format: first in each of its header's two commit slots.
const FILE_FORMAT_AT: [usize; 2] = [64, 192];

/// A row's key in the table. It sorts by bucket, then by the row's own key, then by sequence number.
pub fn row_key(id: u64, key: &str, seq: u64) -> Vec<u8> {
    [&id.to_be_bytes(), key.as_bytes(), &[0], &seq.to_be_bytes()].concat()
}

pub fn parse_row_key(row_key: &[u8]) -> Result<(&str, u64), Error> {
    let parse = || {
        let (key, seq) = row_key.get(8..)?.split_last_chunk()?;
        let key = str::from_utf8(key.strip_suffix(&[0])?).ok()?;
        Some((key, u64::from_be_bytes(*seq)))
    };
    parse().ok_or_else(|| Error::Corrupted("a row has a malformed key".into()))
}

pub fn decode_header(codec: &Codec, id: &[u8], stored: &[u8]) -> Option<BucketHeader> {
    serde_json::from_slice(&codec.decode(id, stored).ok()?).ok()
}

/// The range of table keys for a bucket's rows, starting at `from`.
fn span(id: u64, from: &Bound<Arc<str>>) -> (Vec<u8>, [u8; 8]) {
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
}

pub struct StoredRow {
    pub key: Arc<str>,
    pub seq: u64,
    pub value: Encoded,
    /// If the value is a diff, the version on flash that it is based on.
    base: Option<Box<Self>>,
}

impl StoredRow {
    /// `None` for a deletion.
    pub fn decode(&self, id: u64, codec: &Codec) -> Result<Option<Vec<u8>>, StoreError> {
        let row_key = row_key(id, &self.key, self.seq);
        let decode = |value| match &self.base {
            Some(base) => patch(
                &row_key,
                value,
                &base.decode(id, codec)?.unwrap_or_default(),
            ),
            None => codec.decode(&row_key, value),
        };
        self.value.as_deref().map(decode).transpose()
    }

    /// Takes the place of this row from flash with one from memory.
    fn overlay(&mut self, pending: Self) {
        let is_diff = pending.value.as_deref().is_some_and(is_diff);
        // The row may have reached flash since memory was read, and then its base may be gone.
        if self.seq < pending.seq || !is_diff {
            let stored = std::mem::replace(self, pending);
            self.base = is_diff.then(|| stored.into());
        }
    }
}

/// The visible version of some rows, deletions included.
#[derive(Default)]
pub struct RowPage {
    /// In key order.
    pub rows: Vec<StoredRow>,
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
        if let Some(last) = self.rows.last()
            && *last.key != *key
            && (self.rows.len() >= scan.max_rows || self.bytes >= PAGE_BYTES)
        {
            self.until = Some(last.key.clone());
            return false;
        }
        if seq <= scan.seq && !scan.void.contains(&seq) {
            let (key, value) = (Arc::from(key), value());
            self.bytes += value.as_ref().map_or(0, |value| value.len());
            self.rows.pop_if(|earlier| earlier.key == key);
            self.rows.push(StoredRow {
                key,
                seq,
                value,
                base: None,
            });
        }
        true
    }

    /// Lays a page of newer versions over this one, as far as both reach.
    pub fn overlay(&mut self, newer: Self) {
        for row in newer.rows {
            match self.rows.binary_search_by(|it| it.key.cmp(&row.key)) {
                Ok(at) => self.rows[at].overlay(row),
                Err(at) => self.rows.insert(at, row),
            }
        }
        self.until = self.until.take().into_iter().chain(newer.until).min();
        if let Some(until) = &self.until {
            self.rows.retain(|row| row.key <= *until);
        }
    }
}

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
            .create_with_backend(Checksummed::new(backend)?)?;
        Ok(Self { db, writable })
    }

    pub fn headers(&self, codec: &Codec) -> Result<Headers, Error> {
        let mut headers = Vec::new();
        self.each_header(&mut |key, stored| {
            if let Ok(id) = key.try_into() {
                headers.push((u64::from_be_bytes(id), decode_header(codec, key, stored)));
            }
        })?;
        Ok(headers)
    }

    pub fn base(&self) -> Result<Base, Error> {
        let (mut checkpoint, mut digest) = (0, crc32fast::Hasher::new());
        self.each_header(&mut |key, stored| {
            if let (CHECKPOINT, Ok(number)) = (key, stored.try_into()) {
                checkpoint = u64::from_be_bytes(number);
            }
            digest.update(key);
            digest.update(stored);
        })?;
        let digest = digest.finalize();
        Ok(Base { checkpoint, digest })
    }

    fn each_header(&self, visit: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), Error> {
        let table = match self.db.begin_read()?.open_table(HEADERS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(()),
            table => table?,
        };
        for entry in table.iter()? {
            let (key, stored) = entry?;
            visit(key.value(), stored.value());
        }
        Ok(())
    }

    pub fn scan(&self, scan: &Scan) -> Result<RowPage, Error> {
        let table = self.db.begin_read()?.open_table(ROWS)?;
        let (start, end) = span(scan.id, &scan.from);
        let mut page = RowPage::default();
        for entry in table.range(&start[..]..&end[..])? {
            let (row_key, value) = entry?;
            let (key, seq) = parse_row_key(row_key.value())?;
            let value = || Some(value.value()).filter(|v| !v.is_empty()).map(Arc::from);
            if !page.offer(scan, key, seq, value) {
                break;
            }
        }
        Ok(page)
    }

    pub fn commit(
        &self,
        codec: &Codec,
        batch: &mut Batch,
        checkpoint: Option<u64>,
    ) -> Result<(), Error> {
        let transaction = self.db.begin_write()?;
        {
            let mut headers = transaction.open_table(HEADERS)?;
            let mut rows = transaction.open_table(ROWS)?;
            for &id in &batch.removed {
                let (start, end) = span(id, &Bound::Unbounded);
                rows.retain_in(&start[..]..&end[..], |_, _| false)?;
                headers.remove(&id.to_be_bytes()[..])?;
            }
            for change in &mut batch.changes {
                change.apply(&mut rows, codec)?;
                headers.insert(
                    &change.id.to_be_bytes()[..],
                    &change.encoded_header(codec)?[..],
                )?;
            }
            if let Some(number) = checkpoint {
                headers.insert(CHECKPOINT, &number.to_be_bytes()[..])?;
            }
        }
        Ok(transaction.commit()?)
    }

    pub fn compact(&mut self) -> Result<(), Error> {
        self.db.compact(CompactionMode::Balanced)?;
        Ok(())
    }
}

impl BucketChange {
    pub fn encoded_header(&self, codec: &Codec) -> io::Result<Vec<u8>> {
        let header = serde_json::to_vec(&self.header)?;
        Ok(codec.encode(&self.id.to_be_bytes(), &header, false))
    }

    fn apply(&mut self, table: &mut Table<Raw, Raw>, codec: &Codec) -> Result<(), Error> {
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

    /// Is a block longer each time that it is asked, like a file that another program is writing.
    #[derive(Debug)]
    struct Growing(OverlayFile);

    impl StorageBackend for Growing {
        fn len(&self) -> Result<u64, BackendError> {
            self.0.set_len(self.0.len()? + 4096)?;
            self.0.len()
        }

        fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
            self.0.read(offset, out)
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

    #[test]
    fn a_file_that_grows_while_it_is_opened_causes_no_panic() {
        let file = tempfile::NamedTempFile::new().unwrap();
        drop(Database::create(file.path()).unwrap());
        let growing = Growing(OverlayFile::new(file.reopen().unwrap()).unwrap());
        assert!(DbFile::open(growing, false).is_ok());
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
