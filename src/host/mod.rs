//! The kernel and the service manager.

#[cfg(all(target_env = "musl", not(any(test, fuzzing))))]
mod allocator;
pub mod clock;
pub mod files;
pub mod interface;
pub mod kubelet;
mod netlink;
mod peer;
mod threads;

pub use peer::Peer;
pub use threads::blocking;
