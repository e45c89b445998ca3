//! Who holds the other end of a TCP connection on this host.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::SockProtocol;
use parking_lot::Mutex;

use super::netlink::{self, HEADER_SIZE, at};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub uid: u32,
    /// Whether the socket was made in a pod's cgroup. `None` when this host cannot tell: Linux is
    /// older than 5.8 or lacks sock_diag, or the pods' cgroup2 hierarchy is not in our sight.
    pub in_pod: Option<bool>,
    pub inode: u32,
}

impl Peer {
    /// Whether it is root or the agent's own user.
    pub fn is_privileged(&self) -> bool {
        self.uid == 0 || self.uid == nix::unistd::geteuid().as_raw()
    }

    /// Whether this host can be relied on to tell pods' sockets from others. With cgroup v1 beside
    /// v2, it may cease to once a container has started.
    pub fn can_detect_pods() -> bool {
        let placed = || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
            let near = listener.local_addr().ok()?;
            let far = TcpStream::connect(near).ok()?;
            Self::of(near, far.local_addr().ok()?).ok()??.in_pod
        };
        Path::new(UNIFIED).join("cgroup.controllers").exists() && placed().is_some()
    }

    /// The owner of the far end of an accepted connection, if that is a live socket on this host.
    pub fn of(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Peer>> {
        let (local, remote) = (canonical(local), canonical(remote));
        let socket = match sock_diag(remote, local) {
            Ok(socket) => socket,
            // A kernel without tcp_diag says the same, but says it of our own end too.
            Err(Errno::ENOENT) if sock_diag(local, remote).is_ok() => None,
            Err(
                Errno::ENOENT
                | Errno::EAFNOSUPPORT
                | Errno::EPROTONOSUPPORT
                | Errno::EOPNOTSUPP
                | Errno::EINVAL
                | Errno::EACCES
                | Errno::EPERM,
            ) => proc_net(remote, local)?,
            Err(errno) => return Err(errno.into()),
        };
        let Some(Socket { uid, inode, cgroup }) = socket else {
            return Ok(None);
        };
        let in_pod = match cgroup {
            Some(id) => in_pod(id, || sock_diag(local, remote).ok()??.cgroup)?,
            None => None,
        };
        Ok(Some(Peer { uid, in_pod, inode }))
    }
}

/// A connected socket that some process holds open.
#[derive(Debug, PartialEq)]
struct Socket {
    uid: u32,
    inode: u32,
    cgroup: Option<u64>,
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

// From linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_CGROUP_ID: u16 = 21;
const TCP_LISTEN: u8 = 10;
const STATE_AT: usize = HEADER_SIZE + 1;
const UID_AT: usize = HEADER_SIZE + 64;
const INODE_AT: usize = HEADER_SIZE + 68;
const ATTRIBUTES_AT: usize = HEADER_SIZE + 72;

/// Asks the kernel for the one socket that is bound to `from` and connected to `to`.
fn sock_diag(from: SocketAddr, to: SocketAddr) -> nix::Result<Option<Socket>> {
    let (protocol, request) = (SockProtocol::NetlinkSockDiag, request(from, to));
    parse_reply(&netlink::ask(protocol, SOCK_DIAG_BY_FAMILY, 0, &request)?)
}

/// An `inet_diag_req_v2`.
fn request(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let family = match from {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    let mut message = vec![family as u8, libc::IPPROTO_TCP as u8, 0, 0];
    message.extend([0xff; 4]); // any state
    message.extend(from.port().to_be_bytes());
    message.extend(to.port().to_be_bytes());
    for address in [from, to] {
        match address.ip() {
            IpAddr::V4(ip) => message.extend(ip.octets().into_iter().chain([0; 12])),
            IpAddr::V6(ip) => message.extend(ip.octets()),
        }
    }
    message.extend(1u32.to_ne_bytes()); // bound to no interface, or to loopback
    message.extend([0xff; 8]); // no cookie
    message
}

/// An `nlmsghdr`, then an error number or an `inet_diag_msg` with its attributes.
fn parse_reply(reply: &[u8]) -> nix::Result<Option<Socket>> {
    if u16::from_ne_bytes(at(reply, 4)?) != SOCK_DIAG_BY_FAMILY {
        return Err(Errno::from_raw(netlink::error_number(reply)?));
    }
    // With no such connection the kernel offers a listener on that port. A closed socket has no
    // inode, and may claim to be root's.
    if at(reply, STATE_AT)? == [TCP_LISTEN] || at(reply, INODE_AT)? == [0; 4] {
        return Ok(None);
    }
    let mut cgroup = None;
    let mut offset = ATTRIBUTES_AT;
    while offset < reply.len() {
        if u16::from_ne_bytes(at(reply, offset + 2)?) == INET_DIAG_CGROUP_ID {
            cgroup = Some(u64::from_ne_bytes(at(reply, offset + 4)?));
        }
        let length = usize::from(u16::from_ne_bytes(at(reply, offset)?));
        offset += length.max(4).next_multiple_of(4);
    }
    let uid = u32::from_ne_bytes(at(reply, UID_AT)?);
    let inode = u32::from_ne_bytes(at(reply, INODE_AT)?);
    Ok(Some(Socket { uid, inode, cgroup }))
}

/// The slow way, for kernels without sock_diag. An IPv6 socket may hold an IPv4 connection.
fn proc_net(from: SocketAddr, to: SocketAddr) -> io::Result<Option<Socket>> {
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let file = match File::open(table) {
            Err(error) if error.kind() == ErrorKind::NotFound && table.ends_with('6') => break,
            file => file?,
        };
        for row in BufReader::new(file).lines() {
            if let Some(socket) = owner_in_row(&row?, from, to) {
                return Ok(Some(socket));
            }
        }
    }
    Ok(None)
}

fn owner_in_row(row: &str, from: SocketAddr, to: SocketAddr) -> Option<Socket> {
    let columns: Vec<_> = row.split_ascii_whitespace().collect();
    let [_, source, destination, _, _, _, _, uid, _, inode, ..] = columns[..] else {
        return None;
    };
    let live = row_address(source)? == from && row_address(destination)? == to && inode != "0";
    live.then_some(Socket {
        uid: uid.parse().ok()?,
        inode: inode.parse().ok()?,
        cgroup: None,
    })
}

/// The address is printed as 32-bit words in the host's byte order.
fn row_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut octets = Vec::with_capacity(16);
    for start in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?;
        octets.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&octets[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(canonical(SocketAddr::new(ip, port)))
}

/// Where cgroup v2 is on a host that has no v1.
const UNIFIED: &str = "/sys/fs/cgroup";
const ROOT_CGROUP: u64 = 1;
const REMEMBERED_CGROUPS: usize = 256;

/// Whether cgroup `id` is a pod's. IDs are not reused and cgroups cannot move, so a verdict holds.
fn in_pod(id: u64, own_cgroup: impl FnOnce() -> Option<u64>) -> io::Result<Option<bool>> {
    static VERDICTS: Mutex<Vec<(u64, bool)>> = Mutex::new(Vec::new());
    let mut verdicts = VERDICTS.lock();
    if let Some(&(_, verdict)) = verdicts.iter().find(|(known, _)| *known == id) {
        return Ok(Some(verdict));
    }
    let Some(mount) = cgroup2_mount(&String::from_utf8_lossy(&fs::read("/proc/self/mounts")?))
    else {
        return Ok(None);
    };
    // Before Linux 5.15, the use of v1's network controllers puts every new socket in the root.
    // Where even the agent has a cgroup of its own, no process is really there.
    if id == ROOT_CGROUP
        && mount != Path::new(UNIFIED)
        && !(fs::read_to_string("/proc/self/cgroup")?.lines()).any(|line| line == "0::/")
    {
        return Ok(None);
    }
    let whole = fs::metadata(&mount)?.ino() == ROOT_CGROUP;
    // In a cgroup namespace, the root cgroup and the agent's own may not be visible.
    let verdict = if !whole && (id == ROOT_CGROUP || own_cgroup() == Some(id)) {
        Some(false)
    } else {
        search(&mount, id, whole)?
    };
    if let Some(verdict) = verdict {
        if verdicts.len() == REMEMBERED_CGROUPS {
            verdicts.clear();
        }
        verdicts.push((id, verdict));
    }
    Ok(verdict)
}

/// Finds the last cgroup2 mount under /sys. Earlier ones may be covered, and others may be a container's.
fn cgroup2_mount(mounts: &str) -> Option<PathBuf> {
    mounts.lines().rev().find_map(|line| {
        let mut columns = line.split(' ').skip(1);
        let (path, kind) = (columns.next()?, columns.next()?);
        (kind == "cgroup2" && path.starts_with("/sys/")).then(|| path.into())
    })
}

/// Looks for `id` among the cgroups that are not pods', so that one which has been removed counts
/// as a pod's. `whole` says that `mount` is the root of the hierarchy.
fn search(mount: &Path, id: u64, whole: bool) -> io::Result<Option<bool>> {
    // An ID is the directory's inode number, of which a 32-bit kernel shows the lower half.
    let is_sought = |inode: u64| inode as u32 == id as u32;
    if is_sought(fs::metadata(mount)?.ino()) {
        return Ok(Some(false));
    }
    let mut pods_in_sight = whole;
    let mut pending = vec![mount.to_owned()];
    while let Some(directory) = pending.pop() {
        let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = match entries {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                continue;
            }
            entries => entries?,
        };
        for entry in entries {
            if !entry.file_type()?.is_dir() {
                continue;
            } else if holds_pods(&entry.file_name().to_string_lossy()) {
                pods_in_sight = true;
            } else if is_sought(entry.ino()) {
                return Ok(Some(false));
            } else {
                pending.push(entry.path());
            }
        }
    }
    Ok(pods_in_sight.then_some(true))
}

/// `kubepods` under the cgroupfs driver; `kubepods.slice` or `ROOT-kubepods.slice` under systemd's.
pub(super) fn holds_pods(name: &str) -> bool {
    name.split(['-', '.']).any(|word| word == "kubepods")
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/peer.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::Shutdown;

    use super::*;

    struct Connection {
        client: TcpStream,
        accepted: TcpStream,
        local: SocketAddr,
        remote: SocketAddr,
    }

    fn connect(listen_on: &str, dial: &str) -> Connection {
        let listener = TcpListener::bind((listen_on, 0)).unwrap();
        let client = TcpStream::connect((dial, listener.local_addr().unwrap().port())).unwrap();
        let (accepted, remote) = listener.accept().unwrap();
        let local = accepted.local_addr().unwrap();
        Connection {
            client,
            accepted,
            local,
            remote,
        }
    }

    /// The far end's uid, on which sock_diag and /proc must agree.
    fn uid(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
        let uid = Peer::of(local, remote).unwrap().map(|peer| peer.uid);
        let from_proc = proc_net(canonical(remote), canonical(local)).unwrap();
        assert_eq!(from_proc.map(|socket| socket.uid), uid);
        uid
    }

    fn own_uid() -> Option<u32> {
        Some(nix::unistd::geteuid().as_raw())
    }

    #[test]
    fn the_owner_is_found_over_ipv4_ipv6_and_mapped_addresses() {
        for (listen_on, dial) in [
            ("127.0.0.1", "127.0.0.1"),
            ("::1", "::1"),
            ("::ffff:127.0.0.1", "127.0.0.1"),
            ("127.0.0.1", "::ffff:127.0.0.1"),
        ] {
            let connection = connect(listen_on, dial);
            let found = uid(connection.local, connection.remote);
            assert_eq!(found, own_uid(), "{dial} to {listen_on}");
        }
    }

    #[test]
    fn a_half_closed_socket_has_an_owner_and_a_closed_one_has_none() {
        let mut connection = connect("127.0.0.1", "127.0.0.1");
        connection.client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(connection.accepted.read(&mut [0]).unwrap(), 0);
        assert_eq!(uid(connection.local, connection.remote), own_uid());
        drop(connection.client);
        assert_eq!(uid(connection.local, connection.remote), None);
        drop(connection.accepted); // TIME_WAIT
        assert_eq!(uid(connection.local, connection.remote), None);
    }

    #[test]
    fn a_listener_on_the_far_port_is_not_the_peer() {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [local, remote] = listeners.each_ref().map(|l| l.local_addr().unwrap());
        assert_eq!(uid(local, remote), None);
        assert_eq!(uid(local, "192.0.2.1:4000".parse().unwrap()), None);
    }

    #[test]
    fn pods_are_told_from_services_under_every_cgroup_driver() {
        let mount = tempfile::tempdir().unwrap();
        for (cgroup, expected) in [
            ("", false),
            ("system.slice/kubelet.service", false),
            ("edge.slice/notkubepods", false),
            ("kubepods/besteffort/pod1/abc", true),
            ("edge/kubepods/pod1", true),
            ("kubepods.slice/kubepods-pod1.slice/crio-abc.scope", true),
            ("edge.slice/edge-kubepods.slice/abc.scope/init.scope", true),
        ] {
            let path = mount.path().join(cgroup);
            fs::create_dir_all(&path).unwrap();
            let id = fs::metadata(path).unwrap().ino();
            let verdict = search(mount.path(), id, true).unwrap();
            assert_eq!(verdict, Some(expected), "{cgroup}");
        }
    }

    #[test]
    fn a_vanished_cgroup_counts_as_a_pod_wherever_pods_can_be_seen() {
        let mount = tempfile::tempdir().unwrap();
        let verdict = |whole| search(mount.path(), u64::MAX, whole).unwrap();
        assert_eq!(verdict(true), Some(true));
        assert_eq!(verdict(false), None);
        fs::create_dir(mount.path().join("kubepods")).unwrap();
        assert_eq!(verdict(false), Some(true));
    }

    #[test]
    fn the_hierarchy_is_found_on_unified_and_hybrid_hosts() {
        let unified = "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\nnone /run/cni/cg cgroup2 rw 0 0\n";
        let legacy = "tmpfs /sys/fs/cgroup tmpfs ro 0 0\ncgroup /sys/fs/cgroup/cpu cgroup rw 0 0\n";
        let hybrid = format!("{legacy}cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n");
        let found = [unified, &hybrid, legacy].map(cgroup2_mount);
        let expected = [Some("/sys/fs/cgroup"), Some("/sys/fs/cgroup/unified"), None];
        assert_eq!(found, expected.map(|path| path.map(PathBuf::from)));
    }
}
