//! The bytes of the write-ahead log. Pure.
//!
//! Each commit is a frame of whole blocks, so a torn write cannot reach the one before it. A frame is its
//! [`Base`], the length of its entries, their CRC-32, and the entries. An entry is a key and a value as
//! redb's tables have them, each behind its length. All numbers are big-endian.

/// What a file system and a card write at the least.
const BLOCK: usize = 4096;
const HEAD_BYTES: usize = 20;

/// The one state of the database file that a frame continues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Base {
    pub checkpoint: u64,
    /// Of the table of headers. A release that knows no log changes this, and not the number.
    pub digest: u32,
}

pub type Entry<'a> = (&'a [u8], &'a [u8]);

pub struct Frame(Vec<u8>);

impl Frame {
    pub fn new(base: Base) -> Self {
        let mut bytes = Vec::with_capacity(BLOCK);
        bytes.extend(base.checkpoint.to_be_bytes());
        bytes.extend(base.digest.to_be_bytes());
        bytes.resize(HEAD_BYTES, 0);
        Self(bytes)
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        for part in [key, value] {
            self.0.extend((part.len() as u32).to_be_bytes());
            self.0.extend_from_slice(part);
        }
    }

    pub fn finish(self) -> Vec<u8> {
        let mut bytes = self.0;
        let length = (bytes.len() - HEAD_BYTES) as u32;
        bytes[12..16].copy_from_slice(&length.to_be_bytes());
        let sum = checksum(&bytes[..16], &bytes[HEAD_BYTES..]);
        bytes[16..HEAD_BYTES].copy_from_slice(&sum.to_be_bytes());
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        bytes
    }
}

fn checksum(head: &[u8], entries: &[u8]) -> u32 {
    let mut sum = crc32fast::Hasher::new();
    sum.update(head);
    sum.update(entries);
    sum.finalize()
}

/// What a log adds to a database file.
#[derive(Debug, Default, PartialEq)]
pub struct Contents<'a> {
    /// Of its unbroken run of commits, oldest first.
    pub entries: Vec<Entry<'a>>,
    /// Whether it shows that later commits were made, which cannot be used.
    pub has_gap: bool,
    /// The highest number that any of its frames continues.
    pub last_checkpoint: u64,
}

pub fn read(log: &[u8], base: Base) -> Contents<'_> {
    let (mut contents, mut at, mut end) = (Contents::default(), 0, 0);
    while at < log.len() {
        let Some((found, mut entries)) = frame_at(&log[at..]) else {
            at += BLOCK;
            continue;
        };
        let next = at + (HEAD_BYTES + entries.len()).next_multiple_of(BLOCK);
        contents.last_checkpoint = contents.last_checkpoint.max(found.checkpoint);
        if found == base && at == end {
            let entry = || Some((part(&mut entries)?, part(&mut entries)?));
            contents.entries.extend(std::iter::from_fn(entry));
            end = next;
        } else {
            contents.has_gap |= found == base || found.checkpoint > base.checkpoint;
        }
        at = next;
    }
    contents
}

fn frame_at(bytes: &[u8]) -> Option<(Base, &[u8])> {
    let (checkpoint, rest) = bytes.split_first_chunk()?;
    let (digest, rest) = rest.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let entries = rest.get(..u32::from_be_bytes(*length) as usize)?;
    let base = Base {
        checkpoint: u64::from_be_bytes(*checkpoint),
        digest: u32::from_be_bytes(*digest),
    };
    (checksum(&bytes[..16], entries) == u32::from_be_bytes(*sum)).then_some((base, entries))
}

fn part<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let part;
    (part, *bytes) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some(part)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn base(checkpoint: u64, digest: u32) -> Base {
        Base { checkpoint, digest }
    }

    /// A frame for each value.
    fn log(base: Base, values: &[Vec<u8>]) -> Vec<u8> {
        let frames = values.iter().flat_map(|value| {
            let mut frame = Frame::new(base);
            frame.push(b"key", value);
            frame.finish()
        });
        frames.collect()
    }

    #[test]
    fn only_frames_that_continue_this_very_state_count() {
        let mut bytes = log(base(7, 1), &[vec![1], vec![2]]);
        bytes.extend(log(base(6, 1), &[vec![3]]));
        bytes.extend([0; BLOCK]);
        for (file, entries, has_gap) in [
            (base(7, 1), 2, false),
            (base(8, 1), 0, false),
            // Another release has written to the file.
            (base(7, 2), 0, false),
            // The file has lost its last commit.
            (base(6, 1), 0, true),
        ] {
            let found = read(&bytes, file);
            let found = (found.entries.len(), found.has_gap, found.last_checkpoint);
            assert_eq!(found, (entries, has_gap, 7), "{file:?}");
        }
    }

    #[test]
    fn damage_leaves_the_commits_before_it_and_shows_unless_it_hit_the_last() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let count = rng.usize(1..6);
            let values = Vec::from_iter((0..count).map(|_| vec![rng.u8(..); rng.usize(..9000)]));
            let hit = rng.usize(..count);
            let start = log(base(1, 1), &values[..hit]).len();
            let mut bytes = log(base(1, 1), &values);
            bytes[start + rng.usize(..HEAD_BYTES + 11 + values[hit].len())] ^= 1 << rng.u8(..8);

            let found = read(&bytes, base(1, 1));
            let kept = values[..hit].iter().map(|it| (&b"key"[..], &it[..]));
            assert_eq!(found.entries, Vec::from_iter(kept));
            assert_eq!(found.has_gap, hit + 1 < count);
        }
    }
}
