//! The listener for pods. Whatever fails here is tried again, and stops nothing else.

mod certificate;
mod connection;
mod interface;
mod places;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::{Edge, Proxy};
use crate::certs::Authority;
use crate::present::PodListener;
use crate::uplink::Backoff;
use places::Places;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Settings {
    pub address: SocketAddr,
    /// The interface to make for the address, unless the host has it anyway.
    pub interface: Option<String>,
    pub root_dir: PathBuf,
}

struct Open {
    listener: TcpListener,
    address: SocketAddr,
    authority: Authority,
    acceptor: TlsAcceptor,
}

/// Serves until `stopping` is set, and tells `progress` how far it has got.
pub async fn run(
    settings: Settings,
    edge: Arc<Edge>,
    proxy: Arc<Proxy>,
    progress: watch::Sender<PodListener>,
    mut stopping: watch::Receiver<bool>,
) {
    let open = tokio::select! {
        open = keep_trying(&settings, &progress) => open,
        _ = stopping.changed() => return,
    };
    let (address, ip) = (open.address, open.address.ip().to_canonical());
    tracing::info!("serving pods on https://{address}");
    if ip.is_unspecified() {
        tracing::warn!(
            "pods are not sent to the agent, since {ip} is no address to send them to; see --enable-dummy-if and --bind-proxy-address"
        );
    } else if ip.is_loopback() {
        tracing::warn!(
            "pods are sent to {address}, which only those with hostNetwork can reach; see --enable-dummy-if and --bind-proxy-address"
        );
    }
    progress.send_modify(|progress| {
        progress.address = (!ip.is_unspecified()).then_some(address);
        progress.tried = true;
    });

    let acceptor = watch::Sender::new(open.acceptor);
    let mut places = Places::default();
    let accepting = super::accept(open.listener, stopping, |stream, client, stopping| {
        let Some(place) = places.take(client) else {
            return tracing::warn!("refusing a connection from {client}: pods have too many open");
        };
        let (acceptor, proxy) = (acceptor.borrow().clone(), proxy.clone());
        tokio::spawn(connection::serve(stream, acceptor, proxy, place, stopping));
    });
    tokio::select! {
        () = accepting => {}
        () = certificate::follow(&edge.replica, &open.authority, address, &acceptor) => {}
    }
}

async fn keep_trying(settings: &Settings, progress: &watch::Sender<PodListener>) -> Open {
    if let Some(name) = &settings.interface {
        interface::start(name.clone(), settings.address.ip()).await;
    }
    let (mut backoff, mut logged) = (Backoff::new(FIRST_PAUSE), String::new());
    loop {
        let cause = match open(settings, progress).await {
            Ok(open) => return open,
            Err(cause) => cause.to_string(),
        };
        if cause != logged {
            tracing::error!("pods cannot use the agent, which keeps trying: {cause}");
            logged = cause;
        }
        progress.send_if_modified(|progress| !std::mem::replace(&mut progress.tried, true));
        tokio::time::sleep(backoff.pause(LONGEST_PAUSE)).await;
    }
}

async fn open(settings: &Settings, progress: &watch::Sender<PodListener>) -> Result<Open, Failure> {
    let root = settings.root_dir.clone();
    let authority = tokio::task::spawn_blocking(move || certificate::authority(&root)).await??;
    let pem = Some(authority.certificate_pem());
    progress.send_if_modified(|now| std::mem::replace(&mut now.authority, pem.clone()) != pem);
    let flags = match settings.interface {
        Some(_) => "--dummy-if-ip and --proxy-secure-port",
        None => "--bind-proxy-address and --proxy-secure-port",
    };
    let listener = super::listen(settings.address, flags)?;
    let address = listener.local_addr()?;
    Ok(Open {
        acceptor: certificate::acceptor(&authority, address, &[])?,
        listener,
        address,
        authority,
    })
}
