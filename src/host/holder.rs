//! Whether a socket is a pod's, by the processes that hold it.
//!
//! This is the fallback for kernels that do not report a socket's cgroup. It needs all of root's
//! capabilities, which the agent has in yurthub's unit but not in its own.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nix::libc::ESRCH;
use parking_lot::Mutex;

use super::blocking;
use super::peer::holds_pods;

/// The process that was last found, which mostly is kubelet.
static LAST: Mutex<Option<PathBuf>> = Mutex::new(None);
/// One lock for checking that process and one for searching all, so that kubelet never waits for a search.
static TURNS: [tokio::sync::Mutex<()>; 2] = [const { tokio::sync::Mutex::const_new(()) }; 2];

/// Returns `None` if the agent cannot see all processes of the host and of the pods.
pub async fn is_in_pod(inode: u32) -> io::Result<Option<bool>> {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let last = LAST.lock().clone();
    if let Some(process) = last {
        let (_turn, socket) = (TURNS[0].lock().await, socket.clone());
        let look = blocking(move || look_at(&process, &socket));
        if matches!(look.await, Ok(Process::Holder)) {
            return Ok(Some(false));
        }
    }
    let _turn = TURNS[1].lock().await;
    match blocking(move || search(&socket)).await {
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(None),
        verdict => verdict,
    }
}

enum Process {
    InPod,
    Holder,
    Other,
}

/// Looks outside the pods, so that a socket which nobody is seen to hold counts as a pod's.
fn search(socket: &Path) -> io::Result<Option<bool>> {
    // PID 1 is the host's, unless the agent is in a container or /proc hides other users' processes.
    match look_at(Path::new("/proc/1"), socket) {
        Ok(Process::Holder | Process::Other) => {}
        Err(cause) if !has_gone(&cause) => return Err(cause),
        Ok(Process::InPod) | Err(_) => return Ok(None),
    }
    let mut pods_in_sight = false;
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().parse::<u32>().is_err() {
            continue;
        }
        match look_at(&entry.path(), socket) {
            Ok(Process::Holder) => {
                *LAST.lock() = Some(entry.path());
                return Ok(Some(false));
            }
            Ok(Process::InPod) => pods_in_sight = true,
            Err(cause) if !has_gone(&cause) => return Err(cause),
            Ok(Process::Other) | Err(_) => {}
        }
    }
    Ok(pods_in_sight.then_some(true))
}

fn look_at(process: &Path, socket: &Path) -> io::Result<Process> {
    let cgroups = fs::read(process.join("cgroup"))?;
    if (String::from_utf8_lossy(&cgroups).split(['/', '\n'])).any(holds_pods) {
        return Ok(Process::InPod);
    }
    let descriptors = fs::read_dir(process.join("fd"))?.collect::<io::Result<Vec<_>>>()?;
    // A new socket mostly has a high number.
    for descriptor in descriptors.iter().rev() {
        match fs::read_link(descriptor.path()) {
            Ok(target) if target == socket => return Ok(Process::Holder),
            Err(cause) if !has_gone(&cause) => return Err(cause),
            _ => {}
        }
    }
    Ok(Process::Other)
}

fn has_gone(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::NotFound || cause.raw_os_error() == Some(ESRCH)
}
