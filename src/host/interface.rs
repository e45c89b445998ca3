//! A network interface that only holds an address, made over rtnetlink.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, SockProtocol};
use tokio::io::unix::AsyncFd;

use super::netlink;

/// Vendor kernels often lack the first, but none runs pods without one of the others.
const KINDS: [&str; 3] = ["dummy", "bridge", "veth"];
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

// From linux/if_link.h and linux/if_addr.h.
const IFLA_IFNAME: u16 = 3;
const IFLA_LINKINFO: u16 = 18;
const IFLA_INFO_KIND: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_F_NODAD: u8 = 2;

/// Makes whatever is missing of the interface and its address. It may wait for the kernel to load
/// a driver.
pub fn ensure(name: &str, address: IpAddr) -> io::Result<()> {
    let index = match if_nametoindex(name) {
        Err(Errno::ENODEV) => {
            let kind = create(name)?;
            tracing::info!("made the interface {name}, of type {kind}");
            if_nametoindex(name)?
        }
        index => index?,
    };
    request(libc::RTM_NEWLINK, 0, &link_up(index))?;

    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    // An `ifaddrmsg`. With this scope, no other interface borrows the address as its source.
    let prefix = 8 * octets.len() as u8;
    let head = [family as u8, prefix, IFA_F_NODAD, libc::RT_SCOPE_LINK];
    let local = attribute(IFA_LOCAL, &octets);
    let message = [&head[..], &index.to_ne_bytes(), &local].concat();
    match request(libc::RTM_NEWADDR, CREATE, &message) {
        Ok(()) => tracing::info!("gave {name} the address {address}"),
        Err(Errno::EEXIST) => {}
        Err(cause) => return Err(cause.into()),
    }
    Ok(())
}

fn create(name: &str) -> nix::Result<&'static str> {
    let name = attribute(IFLA_IFNAME, &[name.as_bytes(), &[0]].concat());
    for kind in KINDS {
        let info = attribute(IFLA_LINKINFO, &attribute(IFLA_INFO_KIND, kind.as_bytes()));
        let message = [&link_up(0)[..], &name, &info].concat();
        match request(libc::RTM_NEWLINK, CREATE, &message) {
            Err(Errno::EOPNOTSUPP) => {}
            outcome => return outcome.map(|()| kind),
        }
    }
    Err(Errno::EOPNOTSUPP)
}

/// An `ifinfomsg`: no family or type, the index, the flags, and which of them to change.
fn link_up(index: u32) -> Vec<u8> {
    let up = libc::IFF_UP as u32;
    [0, index, up, up].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, content: &[u8]) -> Vec<u8> {
    let head = [4 + content.len() as u16, kind].map(u16::to_ne_bytes);
    let mut attribute = [head.as_flattened(), content].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}

fn request(kind: u16, flags: i32, content: &[u8]) -> nix::Result<()> {
    let flags = libc::NLM_F_ACK | flags;
    let reply = netlink::ask(SockProtocol::NetlinkRoute, kind, flags, content)?;
    outcome(&reply)
}

fn outcome(reply: &[u8]) -> nix::Result<()> {
    match netlink::error_number(reply)? {
        0 => Ok(()),
        number => Err(Errno::from_raw(number)),
    }
}

/// Whether some interface has this address.
pub fn is_local(address: IpAddr) -> bool {
    let all = nix::ifaddrs::getifaddrs().into_iter().flatten();
    all.filter_map(|interface| interface.address)
        .any(|own| match address {
            IpAddr::V4(address) => own.as_sockaddr_in().is_some_and(|own| own.ip() == address),
            IpAddr::V6(address) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == address),
        })
}

/// Tells when any of the host's addresses has come or gone, which a removed interface's do.
pub struct AddressChanges(AsyncFd<OwnedFd>);

impl AddressChanges {
    pub fn subscribe() -> io::Result<Self> {
        let netlink = netlink::open(SockProtocol::NetlinkRoute)?;
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        socket::bind(netlink.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        #[expect(
            deprecated,
            reason = "its successor is unsafe, and this is sound with an `OwnedFd`"
        )]
        AsyncFd::new(netlink).map(Self)
    }

    /// Returns once for all the changes since the last call.
    pub async fn next(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        let discard = || socket::recv(self.0.as_raw_fd(), &mut [0], MsgFlags::empty());
        while let Ok(_) | Err(Errno::ENOBUFS) = discard() {}
        ready.clear_ready();
        Ok(())
    }
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/interface.rs"]
mod fuzz;
