//! One request to the kernel, and its reply.
//!
//! The typed crates are large for our three requests: netlink-packet-route would add 201 kB to the agent,
//! and netlink-packet-sock-diag 37 kB, without decoding the socket's cgroup.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

/// The size of the `nlmsghdr` with which each message begins.
pub const HEADER_SIZE: usize = 16;

pub fn open(protocol: SockProtocol) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Netlink, SockType::Datagram, flags, protocol)
}

/// The kernel answers during `send`, so there is never anything to wait for.
pub fn ask(protocol: SockProtocol, kind: u16, flags: i32, content: &[u8]) -> nix::Result<Vec<u8>> {
    let mut message = Vec::from(((HEADER_SIZE + content.len()) as u32).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
    message.extend([0; 8]); // sequence and port
    message.extend(content);
    let netlink = open(protocol)?;
    socket::send(netlink.as_raw_fd(), &message, MsgFlags::empty())?;
    let mut reply = vec![0; 1024];
    let length = socket::recv(netlink.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    reply.truncate(length);
    Ok(reply)
}

/// The bytes of a reply's field.
pub fn at<const N: usize>(reply: &[u8], offset: usize) -> nix::Result<[u8; N]> {
    let field = reply.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or(Errno::EBADMSG)
}

/// Of an error message, which is an `nlmsghdr` and the number negated. Zero is an acknowledgement.
pub fn error_number(reply: &[u8]) -> nix::Result<i32> {
    Ok(i32::from_ne_bytes(at(reply, HEADER_SIZE)?).wrapping_neg())
}
