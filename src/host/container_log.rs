//! A container's log, as the runtime writes it: a time, a stream, `F` or `P`, and the text. A line with
//! `P` continues in the next. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::telemetry::text::plain;

/// Runtimes break lines at 16 KiB.
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// How many lines from the end.
    pub tail: Option<u64>,
    /// In seconds since 1970.
    pub since: Option<u64>,
    pub timestamps: bool,
}

pub struct ContainerLog {
    path: PathBuf,
    file: File,
    /// Where the first line that has not been read begins.
    offset: u64,
    /// What has been read of a line that continues.
    begun: Vec<u8>,
    options: Options,
}

/// The logs in a container's directory, from the newest. Each is of one start.
pub fn runs(directory: &Path) -> Vec<PathBuf> {
    let number = |path: &Path| {
        path.file_name()?
            .to_str()?
            .strip_suffix(".log")?
            .parse::<u64>()
            .ok()
    };
    let paths = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut paths = Vec::from_iter(paths.filter(|path| number(path).is_some()));
    paths.sort_unstable_by_key(|path| std::cmp::Reverse(number(path)));
    paths
}

impl ContainerLog {
    pub fn open(path: PathBuf, options: Options) -> io::Result<Self> {
        let mut file = File::open(&path)?;
        let offset = options
            .tail
            .map_or(Ok(0), |lines| start_of_tail(&mut file, lines))?;
        Ok(Self {
            path,
            file,
            offset,
            begun: Vec::new(),
            options,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The next lines, with all that could drive a terminal escaped. `None` at the end, for now.
    pub fn read(&mut self) -> io::Result<Option<String>> {
        // Asked first, so that nothing is written to the old file between its last read and the change.
        let inode = self.file.metadata()?.ino();
        let is_rotated = fs::metadata(&self.path).is_ok_and(|now| now.ino() != inode);
        let mut block = vec![0; BLOCK_BYTES];
        let count = self.file.read_at(&mut block, self.offset)?;
        let end = memchr::memrchr(b'\n', &block[..count]).map(|at| at + 1);
        let Some(end) = end.or((count == BLOCK_BYTES).then_some(count)) else {
            if is_rotated {
                (self.file, self.offset) = (File::open(&self.path)?, 0);
            }
            return Ok(is_rotated.then(String::new));
        };
        self.offset += end as u64;
        let mut text = String::new();
        for line in block[..end].split(|byte| *byte == b'\n') {
            self.take(line, &mut text);
        }
        Ok(Some(text))
    }

    /// A last line that was never ended.
    pub fn finish(&mut self) -> String {
        printable(&std::mem::take(&mut self.begun))
    }

    /// What is no line of a log, as the zeros that a power cut leaves, is passed over.
    fn take(&mut self, line: &[u8], out: &mut String) -> Option<()> {
        let mut parts = line.splitn(4, |byte| *byte == b' ');
        let time = std::str::from_utf8(parts.next()?)
            .ok()?
            .trim_start_matches('\0');
        let (tags, text) = (parts.nth(1)?, parts.next().unwrap_or_default());
        (Some(seconds_of(time)?) >= self.options.since).then_some(())?;
        if self.options.timestamps && self.begun.is_empty() {
            self.begun.extend([time, " "].concat().bytes());
        }
        self.begun.extend_from_slice(text);
        if !tags.starts_with(b"P") {
            self.begun.pop_if(|last| *last == b'\r');
            *out += &(self.finish() + "\n");
        } else if self.begun.len() > BLOCK_BYTES {
            *out += &self.finish();
        }
        Some(())
    }
}

fn printable(text: &[u8]) -> String {
    Vec::from_iter(String::from_utf8_lossy(text).split('\t').map(plain)).join("\t")
}

/// Runtimes write the box's own time zone, which humantime does not read.
fn seconds_of(time: &str) -> Option<u64> {
    let local = crate::api::pod::seconds_of(&format!("{}Z", time.get(..19)?))?;
    let zone = time[19..].trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
    let Some((hours, minutes)) = zone.get(1..)?.split_once(':') else {
        return Some(local);
    };
    let offset =
        60 * (60 * u64::from(hours.parse::<u8>().ok()?) + u64::from(minutes.parse::<u8>().ok()?));
    if zone.starts_with('-') {
        Some(local + offset)
    } else {
        local.checked_sub(offset)
    }
}

fn start_of_tail(file: &mut File, lines: u64) -> io::Result<u64> {
    let (mut end, mut left, mut block) =
        (file.seek(SeekFrom::End(0))?, lines, vec![0; BLOCK_BYTES]);
    while end > 0 {
        let start = end.saturating_sub(BLOCK_BYTES as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for at in memchr::memrchr_iter(b'\n', block) {
            let Some(fewer) = left.checked_sub(1) else {
                return Ok(start + at as u64 + 1);
            };
            left = fewer;
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &[u8] = b"1970-01-01T03:00:10.5+02:00 stdout F one\tred \x1b[31m\r\n\
        1970-01-01T01:00:20Z stderr P tw\xc3\n\
        1970-01-01T01:00:20Z stderr F \xb6\n\
        \0\0\0\n\
        1969-12-31T23:59:59Z stdout F\n\
        1970-01-01T00:30:30.000000001-00:30 stdout F three \xff\n\
        1970-01-01T01:00:40Z stdout F not yet whole";

    fn read_all(log: &mut ContainerLog) -> String {
        std::iter::from_fn(|| log.read().unwrap()).collect()
    }

    #[test]
    fn lines_are_joined_chosen_and_made_harmless() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("0.log");
        fs::write(&path, LOG).unwrap();
        let all = "one\tred \\u{1b}[31m\ntwö\nthree \u{fffd}\n";
        for (tail, since, expected) in [
            (None, None, all),
            (Some(99), None, all),
            (Some(1), None, "three \u{fffd}\n"),
            (Some(0), None, ""),
            (None, Some(3611), "twö\nthree \u{fffd}\n"),
            (None, Some(3631), ""),
        ] {
            let mut log = ContainerLog::open(
                path.clone(),
                Options {
                    tail,
                    since,
                    timestamps: false,
                },
            )
            .unwrap();
            assert_eq!(read_all(&mut log), expected, "{tail:?} {since:?}");
        }
    }

    #[test]
    fn a_rotation_loses_no_line() {
        let directory = tempfile::tempdir().unwrap();
        let [path, rotated, older] =
            ["10.log", "10.log.1", "9.log"].map(|name| directory.path().join(name));
        let write = |path: &Path, text: &str| {
            fs::write(path, format!("2020-01-01T00:00:00Z stdout F {text}\n")).unwrap()
        };
        write(&path, "old");
        write(&older, "earlier run");
        let mut log = ContainerLog::open(path.clone(), Options::default()).unwrap();
        fs::rename(&path, rotated).unwrap();
        write(&path, "new");
        assert_eq!(read_all(&mut log), "old\nnew\n");
        assert_eq!(runs(directory.path()), [path, older]);
    }
}
