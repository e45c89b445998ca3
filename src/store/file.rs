//! One redb file: its tables, and the transactions on them.

use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::sync::Arc;

use redb::{
    CompactionMode, Database, Error, ReadableDatabase, ReadableTable, StorageBackend,
    TableDefinition, TableError,
};

use super::batch::Batch;
use super::checksums::Checksummed;
use super::codec::{Codec, is_diff, patch};
use super::database::{BucketHeader, Encoded};

use super::StoreError;
use super::wal::Base;

pub type Raw = &'static [u8];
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
pub fn span(id: u64, from: &Bound<Arc<str>>) -> (Vec<u8>, [u8; 8]) {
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

    use redb::BackendError;

    use super::super::backend::OverlayFile;
    use super::*;

    /// Fails the one read at which the count reaches zero. It grows by so many bytes each time that its length is
    /// asked for, like a file that another program is writing.
    #[derive(Debug)]
    struct Failing(OverlayFile, Arc<AtomicIsize>, u64);

    impl StorageBackend for Failing {
        fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
            match self.1.fetch_sub(1, Relaxed) {
                0 => Err(io::Error::from(nix::errno::Errno::EIO).into()),
                _ => self.0.read(offset, out),
            }
        }

        fn len(&self) -> Result<u64, BackendError> {
            self.0.set_len(self.0.len()? + self.2)?;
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

    #[test]
    fn a_file_that_grows_while_it_is_opened_causes_no_panic() {
        let file = tempfile::NamedTempFile::new().unwrap();
        drop(Database::create(file.path()).unwrap());
        let file = OverlayFile::new(file.reopen().unwrap()).unwrap();
        let growing = Failing(file, AtomicIsize::new(-1).into(), 4096);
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
                let opened = DbFile::open(Failing(file, left.clone(), 0), false);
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
