//! systemd keeps a copy of each listener, and hands it to the next run. So during a restart a new
//! connection waits, and is not refused.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use listenfd::ListenFd;
use parking_lot::Mutex;
use sd_notify::{NotifyState, notify, notify_with_fds};

/// systemd closes its copy when it has read the message, and says nothing.
const CLOSE_TIME: Duration = Duration::from_secs(1);

/// The address of each that systemd has, with the listener if this run has yet to take it.
static STORED: Mutex<Vec<(SocketAddr, Option<TcpListener>)>> = Mutex::new(Vec::new());

/// Before any thread starts, since it changes the environment.
pub fn inherit() {
    let mut inherited = ListenFd::from_env();
    let listeners =
        (0..inherited.len()).filter_map(|index| inherited.take_tcp_listener(index).ok()?);
    *STORED.lock() = listeners
        .filter_map(|it| Some((it.local_addr().ok()?, Some(it))))
        .collect();
}

pub fn has(address: SocketAddr) -> bool {
    STORED.lock().iter().any(|(stored, _)| *stored == address)
}

pub fn take(address: SocketAddr) -> Option<TcpListener> {
    let mut stored = STORED.lock();
    stored
        .iter_mut()
        .find(|(stored, _)| *stored == address)?
        .1
        .take()
}

/// A unit without `FileDescriptorStoreMax` ignores it.
pub fn add(address: SocketAddr, listener: BorrowedFd) {
    let _ = notify_with_fds(
        &[NotifyState::FdStore, NotifyState::FdName(&name(address))],
        &[listener],
    );
    STORED.lock().push((address, None));
}

/// Frees every other port. The agent must not be listening on those.
pub fn retain(wanted: &[SocketAddr]) {
    let unwanted = |(address, _): &mut (SocketAddr, _)| !wanted.contains(address);
    let freed = Vec::from_iter(
        STORED
            .lock()
            .extract_if(.., unwanted)
            .map(|(address, _)| address),
    );
    let deadline = Instant::now() + CLOSE_TIME;
    for address in freed {
        let _ = notify(&[
            NotifyState::FdStoreRemove,
            NotifyState::FdName(&name(address)),
        ]);
        while TcpListener::bind(address).is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
            && Instant::now() < deadline
        {
            std::thread::sleep(CLOSE_TIME / 100);
        }
    }
}

/// A name may have no colon.
fn name(address: SocketAddr) -> String {
    address.to_string().replace(':', "_")
}
