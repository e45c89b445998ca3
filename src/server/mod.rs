//! The listeners.

mod admin;
mod allowance;
mod connection;
pub mod control;
mod edge;
mod forward;
mod limits;
mod metrics;
pub mod pods;
mod route;
mod unread;
mod wire;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;

pub use admin::{Admin, AdminSettings};
pub use edge::{Edge, EdgeSettings};
pub use route::Proxy;

use crate::access::Lending;
use connection::Handler;
use limits::Connections;

/// kubelet opens a connection for each of its watches, hundreds at once on a full node.
const BACKLOG: u32 = 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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

/// `flags` names those that set the address.
pub fn listen(address: SocketAddr, flags: &'static str) -> Result<TcpListener, ListenError> {
    let listen = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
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

/// Serves until `stopping` is set. Each connection holds a copy of it until it has ended.
pub async fn serve(
    listener: TcpListener,
    handler: Arc<impl Handler>,
    lending: Arc<Lending>,
    stopping: watch::Receiver<bool>,
) {
    let connections = Arc::new(Connections::default());
    accept(listener, stopping, |stream, _, stopping| {
        let (handler, connections) = (handler.clone(), connections.clone());
        let serving = connection::serve(stream, handler, connections, lending.clone(), stopping);
        tokio::spawn(serving);
    })
    .await;
}

async fn accept(
    listener: TcpListener,
    mut stopping: watch::Receiver<bool>,
    mut admit: impl FnMut(TcpStream, IpAddr, watch::Receiver<bool>),
) {
    let mut failing = false;
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = stopping.changed() => return,
        };
        match accepted {
            Ok((stream, client)) => {
                failing = false;
                admit(stream, client.ip(), stopping.clone());
            }
            Err(cause) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::error!("cannot accept connections: {cause}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
