//! Keeps damage that happens under an open file from reaching redb.
//!
//! redb checks its pages when it opens a file, and trusts them from then on: a damaged one would
//! make it panic, or leave rows out. So each block's checksum is noted when that check reads it or
//! a commit writes it, and a later read that differs is an error. That takes 1 KiB for each MiB.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

/// redb's page size. Only its header is smaller, and that is read only on opening.
const BLOCK: usize = 4096;
const UNKNOWN: u32 = 0;

#[derive(Debug)]
pub struct Checksummed<M> {
    backend: M,
    sums: Mutex<Vec<u32>>,
    /// As redb has found or made it. It panics if the length changes in any other way.
    len: AtomicU64,
}

impl<M: StorageBackend> Checksummed<M> {
    pub fn new(backend: M) -> Result<Self, BackendError> {
        Ok(Self {
            len: backend.len()?.into(),
            backend,
            sums: Mutex::default(),
        })
    }

    /// Gives `visit` what is noted for each block that `data` touches, and its sum if it is whole.
    fn each_block(
        &self,
        offset: u64,
        mut data: &[u8],
        mut visit: impl FnMut(&mut u32, Option<u32>),
    ) {
        let mut index = (offset / BLOCK as u64) as usize;
        let mut room = BLOCK - (offset % BLOCK as u64) as usize;
        let mut sums = self.sums.lock();
        while !data.is_empty() {
            let part;
            (part, data) = data.split_at(room.min(data.len()));
            if sums.len() <= index {
                sums.resize(index + 1, UNKNOWN);
            }
            let sum = (part.len() == BLOCK).then(|| crc32fast::hash(part).max(UNKNOWN + 1));
            visit(&mut sums[index], sum);
            (index, room) = (index + 1, BLOCK);
        }
    }
}

impl<M: StorageBackend> StorageBackend for Checksummed<M> {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.len.load(Relaxed))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.backend.read(offset, out)?;
        let mut intact = true;
        self.each_block(offset, out, |noted, sum| match sum {
            Some(sum) if *noted == UNKNOWN => *noted = sum,
            Some(sum) => intact &= *noted == sum,
            None => {}
        });
        if intact {
            return Ok(());
        }
        let cause = format!("the page at {offset} is not what was written");
        Err(io::Error::new(ErrorKind::InvalidData, cause).into())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.sums.lock().truncate((len / BLOCK as u64) as usize);
        self.backend.set_len(len)?;
        self.len.store(len, Relaxed);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.backend.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        // After a failure redb keeps the page in memory, or gives the file up.
        self.backend.write(offset, data)?;
        self.len.fetch_max(offset + data.len() as u64, Relaxed);
        self.each_block(offset, data, |noted, sum| *noted = sum.unwrap_or(UNKNOWN));
        Ok(())
    }
}
