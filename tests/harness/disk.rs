//! An ext4 file system that counts its writes, and can hang, fill up or turn read-only.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use nix::libc;

use super::process::output;
use super::scratch;
use super::teardown::Teardown;

pub struct Disk {
    pub path: PathBuf,
    /// A loop device keeps counting from one use to the next.
    written_before: u64,
    _teardown: Teardown,
}

/// Every write and sync on the disk waits until this is dropped.
pub struct Freeze(#[expect(dead_code, reason = "it acts when dropped")] Teardown);

impl Disk {
    pub fn new() -> Self {
        Self::of_size(128 << 20)
    }

    pub fn of_size(bytes: u64) -> Self {
        let directory = scratch::directory();
        let (image, path) = (directory.join("image"), directory.join("mount"));
        let _teardown = Teardown::new(r#"umount --lazy "$1""#, &[&path]);
        fs::create_dir(&path).unwrap();
        File::create(&image).unwrap().set_len(bytes).unwrap();
        output(
            Command::new("mkfs.ext4")
                .args(["-q", "-b4096", "-m0"])
                // Otherwise the kernel finishes the job later, among the writes that are counted.
                .arg("-Elazy_itable_init=0,lazy_journal_init=0")
                .arg(&image),
        );
        output(Command::new("mount").arg("-oloop").args([&image, &path]));
        let mut disk = Self {
            path,
            written_before: 0,
            _teardown,
        };
        disk.written_before = disk.written_bytes();
        disk
    }

    /// What has reached the device so far, the journal included.
    pub fn written_bytes(&self) -> u64 {
        let device = self.path.metadata().unwrap().dev();
        let (major, minor) = (libc::major(device), libc::minor(device));
        let counts = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).unwrap();
        let sectors: u64 = counts.split_whitespace().nth(6).unwrap().parse().unwrap();
        sectors * 512 - self.written_before
    }

    pub fn sync(&self) {
        output(Command::new("sync").arg("-f").arg(&self.path));
    }

    pub fn freeze(&self) -> Freeze {
        let thaw = Teardown::new(r#"fsfreeze --unfreeze "$1""#, &[&self.path]);
        output(Command::new("fsfreeze").arg("--freeze").arg(&self.path));
        Freeze(thaw)
    }

    pub fn fill(&self) {
        let mut ballast = File::create(self.path.join("ballast")).unwrap();
        // A sync gives back blocks that ext4 had only reserved, so go round until none comes back.
        let mut length = None;
        while length.replace(ballast.metadata().unwrap().len()) != length {
            let error =
                std::iter::repeat_with(|| ballast.write_all(&[1; 4096])).find_map(Result::err);
            assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
            ballast.sync_all().unwrap();
        }
    }

    pub fn make_room(&self) {
        fs::remove_file(self.path.join("ballast")).unwrap();
    }

    /// `mode` is `ro` or `rw`. The first fails while a file is open for writing.
    pub fn remount(&self, mode: &str) {
        output(
            Command::new("mount")
                .arg(format!("-oremount,{mode}"))
                .arg(&self.path),
        );
    }
}
