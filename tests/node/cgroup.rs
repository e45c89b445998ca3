//! A memory cap that the kernel enforces, as a service manager sets one.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::agent::Agent;

pub struct MemoryCap(PathBuf);

impl MemoryCap {
    /// From the agent's next start. Under cgroup v1 it nests below the caller's own limit.
    pub fn on(agent: &mut Agent, bytes: u64) -> Self {
        let name = format!("holdfast-cap-{}-{}", std::process::id(), agent.node);
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (directory, limit) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => (format!("memory{own}/{name}"), "memory.limit_in_bytes"),
            None => (name, "memory.max"),
        };
        let directory = Path::new("/sys/fs/cgroup").join(directory);
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join(limit), bytes.to_string()).unwrap();
        for swap in ["memory.swappiness", "memory.swap.max"] {
            let _ = fs::write(directory.join(swap), "0");
        }
        let members = directory.join("cgroup.procs").display().to_string();
        let enter = ["sh", "-c", r#"echo $$ >"$0" && exec "$@""#, &members];
        agent.program.splice(..0, enter.map(String::from));
        Self(directory)
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
