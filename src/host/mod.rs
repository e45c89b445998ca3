//! The kernel and the service manager.

pub mod clock;
pub mod files;
pub mod interface;
pub mod kubelet;
mod peer;
mod threads;

pub use peer::Peer;
pub use threads::blocking;
