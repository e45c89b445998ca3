//! Loopback addresses that stay free while a server restarts.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

/// The ports lie below the kernel's ephemeral range, so no outgoing connection takes one.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    loop {
        let port = 12_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port as u16));
        // Connecting, not binding: a child forked meanwhile would briefly hold a listener open.
        if TcpStream::connect(address).is_err() {
            return address;
        }
    }
}
