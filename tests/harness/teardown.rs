//! Undoing what root did to the machine, however the test ends.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

/// A shell script that runs when this is dropped, or when the test process dies.
pub struct Teardown(Child);

impl Teardown {
    /// `script` finds `paths` in `$1` and so on. Fails without root, before anything is set up.
    pub fn new(script: &str, paths: &[&Path]) -> Self {
        let root = nix::unistd::geteuid().is_root();
        assert!(
            root,
            "this needs root; run it with `tests/run node` or `benches/run`"
        );
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r _; {script}"), "teardown"])
            .args(paths)
            .stdin(Stdio::piped())
            .process_group(0) // out of reach of Ctrl-C
            .spawn();
        Self(shell.unwrap())
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        // `wait` closes the pipe that the shell is reading.
        let status = self.0.wait().unwrap();
        assert!(
            status.success() || thread::panicking(),
            "teardown: {status}"
        );
    }
}
