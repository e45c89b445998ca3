//! The kernel, the service manager and the container runtime.

#[cfg(any(test, all(target_env = "musl", not(fuzzing))))]
mod allocator;
mod beat;
pub mod clock;
pub mod container_log;
pub mod fd_store;
pub mod files;
pub mod holder;
pub mod interface;
pub mod k0s;
pub mod kubelet;
mod netlink;
mod peer;
pub mod priority;
pub mod runtime;
pub mod secret;
mod threads;

pub use beat::next_tick;
pub use peer::Peer;
pub use threads::blocking;

/// Gives the kernel what a burst has left free.
pub fn trim_memory() {
    #[cfg(all(target_env = "musl", not(any(test, fuzzing))))]
    allocator::ALLOCATOR.trim();
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "nix has no wrapper for it")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
