//! Directories that go away when the test process does, however it ends.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub fn directory() -> PathBuf {
    // Statics are never dropped, so a shell waits for our end of its pipe to close.
    static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
        let root = tempfile::TempDir::with_prefix("holdfast-").unwrap().keep();
        let janitor = Command::new("sh")
            .args(["-c", r#"read -r _; sleep 1; rm -rf "$0""#])
            .arg(&root)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        (root, janitor.unwrap())
    });
    tempfile::tempdir_in(&ROOT.0).unwrap().keep()
}
