//! A card that turns slow, or stops taking writes, when the test says so.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::agent::Agent;
use crate::harness::process::output;
use crate::harness::scratch;

/// Preloaded into the agent. Each setting is the length of a file, and is looked at throughout.
const SHIM: &str = r#"
#include <errno.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
static long setting(const char *path) {
    struct stat file;
    return stat(path, &file) ? 0 : file.st_size;
}
static int slowly(long call, int file) {
    for (int waited = 0; waited < setting(DIRECTORY "/delay"); waited += 100) usleep(100000);
    return syscall(call, file);
}
int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
ssize_t pwrite64(int file, const void *data, size_t length, off_t at) {
    static _Atomic long used;
    long error = setting(DIRECTORY "/error");
    if (error && (used += length) > setting(DIRECTORY "/room")) return errno = error, -1;
    return syscall(SYS_pwrite64, file, data, length, at);
}
"#;

pub struct Card(PathBuf);

impl Card {
    /// From the agent's next start. It must be linked dynamically.
    pub fn under(agent: &mut Agent) -> Self {
        let directory = scratch::directory();
        let [source, shim] = ["shim.c", "shim.so"].map(|name| directory.join(name));
        fs::write(&source, format!("#define DIRECTORY {directory:?}{SHIM}")).unwrap();
        let mut cc = Command::new("cc");
        output(cc.args(["-shared", "-fPIC", "-o"]).args([&shim, &source]));
        let preload = ("LD_PRELOAD", shim.display().to_string());
        agent.environment.push(preload);
        Self(directory)
    }

    /// Of each sync, also of one that is under way.
    pub fn delay(&self, milliseconds: u64) {
        set(&self.0.join("delay"), milliseconds);
    }

    /// The databases take so many more bytes, and then give this error number, or with 0 none.
    pub fn fail_after(&self, bytes: u64, error: i32) {
        set(&self.0.join("room"), bytes);
        set(&self.0.join("error"), error as u64);
    }
}

fn set(path: &Path, value: u64) {
    let mut options = fs::File::options();
    let file = options.create(true).append(true).open(path).unwrap();
    file.set_len(value).unwrap();
}
