//! A small ext4 file system that can hang, fill up or turn read-only.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

use crate::harness::process::output;
use crate::harness::scratch;
use crate::teardown::Teardown;

pub struct Disk {
    pub path: PathBuf,
    _teardown: Teardown,
}

/// Every write and sync on the disk waits until this is dropped.
pub struct Freeze(#[expect(dead_code, reason = "it acts when dropped")] Teardown);

impl Disk {
    pub fn new() -> Self {
        let directory = scratch::directory();
        let (image, path) = (directory.join("image"), directory.join("mount"));
        let _teardown = Teardown::new(r#"umount --lazy "$1""#, &[&path]);
        fs::create_dir(&path).unwrap();
        File::create(&image).unwrap().set_len(128 << 20).unwrap();
        output(
            Command::new("mkfs.ext4")
                .args(["-q", "-b4096", "-m0"])
                .arg(&image),
        );
        output(Command::new("mount").arg("-oloop").args([&image, &path]));
        Self { path, _teardown }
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
