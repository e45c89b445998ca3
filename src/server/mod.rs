//! The listeners.

mod admin;
mod client;
mod connection;
pub mod control;
mod edge;
mod http;
mod limits;
mod metrics;
pub mod pods;
mod route;
mod tls;
mod tunnel;
mod wire;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

pub use admin::{Admin, AdminSettings};
pub use edge::Edge;
pub use limits::Limits;
pub use route::Router;
pub use tls::NodeTls;

use crate::auth::PeerAuthenticator;
use crate::host::fd_store;
use client::Handler;
use connection::{Gate, NODE_CONNECTIONS};

/// kubelet opens a connection for each of its watches, hundreds at once on a full node.
const BACKLOG: u32 = 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// At a stop, a new connection has this long to send its request. Clients retry only on an old one.
const FIRST_REQUEST_TIME: Duration = Duration::from_millis(250);

/// What this run of the agent does.
#[derive(Clone)]
pub enum Role {
    /// The node has not joined, as this shows.
    Waiting(String),
    /// Everything is forwarded.
    Cloud,
    Edge(Arc<Edge>),
}

impl Role {
    pub fn edge(&self) -> Option<&Arc<Edge>> {
        match self {
            Self::Edge(edge) => Some(edge),
            Self::Waiting(_) | Self::Cloud => None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} (see {flags}): {cause}")]
pub struct ListenError {
    address: SocketAddr,
    flags: &'static str,
    cause: io::Error,
}

/// `flags` names those that set the address. On a box that `has_worked`, an address that the host
/// lacks is taken for one that is still to come, as by DHCP.
pub fn listen(
    address: SocketAddr,
    flags: &'static str,
    has_worked: bool,
) -> Result<TcpListener, ListenError> {
    let listen = || {
        if let Some(inherited) = fd_store::take(address) {
            inherited.set_nonblocking(true)?;
            return TcpListener::from_std(inherited);
        }
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        setsockopt(&socket, sockopt::IpFreebind, &has_worked)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        fd_store::add(listener.local_addr()?, listener.as_fd());
        Ok(listener)
    };
    listen().map_err(|cause| ListenError {
        address,
        flags,
        cause,
    })
}

/// Where this host's own processes reach a listener.
pub fn local_address(mut bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => bound.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => bound.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    bound
}

/// Serves until `stopping` is set. That is held until every connection has ended.
pub async fn serve(
    listener: TcpListener,
    handler: Arc<dyn Handler>,
    peers: Arc<PeerAuthenticator>,
    limits: Arc<Limits>,
    tls: Option<NodeTls>,
    stopping: watch::Receiver<bool>,
) {
    let gate = Arc::new(Gate {
        handler,
        peers,
        limits,
        tls,
        node_connections: Semaphore::new(NODE_CONNECTIONS),
    });
    accept(listener, stopping, |stream, _, stopping| {
        tokio::spawn(connection::serve(stream, gate.clone(), stopping));
    })
    .await;
}

async fn accept(
    listener: TcpListener,
    mut stopping: watch::Receiver<bool>,
    mut admit: impl FnMut(TcpStream, IpAddr, watch::Receiver<bool>),
) {
    let (mut failing, mut last) = (false, None);
    let connections = watch::Sender::new(false);
    loop {
        let accepted = tokio::select! {
        accepted = listener.accept() => accepted,
        _ = stopping.changed() => break, };
        match accepted {
            Ok((stream, client)) => {
                (failing, last) = (false, Some(Instant::now()));
                admit(stream, client.ip(), connections.subscribe());
            }
            Err(cause) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::error!("cannot accept connections: {cause}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    if let Some(last) = last {
        let _ = timeout_at(last + FIRST_REQUEST_TIME, connections.closed()).await;
    }
    connections.send_replace(true);
    connections.closed().await;
}
