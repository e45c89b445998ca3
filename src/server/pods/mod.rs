//! The listener for pods. Whatever fails here is tried again, and stops nothing else.

mod certificate;
mod connection;
mod interface;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;

use super::limits::CONNECTION_BYTES;
use super::{Edge, Router};
use crate::certs::{Authority, Certified};
use crate::enroll::CertificateManager;
use crate::host::blocking;
use crate::render::PodListener;
use crate::upstream::Backoff;
use certificate::Faces;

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
    faces: Faces,
}

/// Serves until `stopping` is set, and tells `progress` how far it has got.
pub async fn run(
    settings: Settings,
    edge: Arc<Edge>,
    router: Arc<Router>,
    certificates: Arc<CertificateManager>,
    progress: watch::Sender<PodListener>,
    mut stopping: watch::Receiver<bool>,
) {
    let opening = async {
        let own = super::local_address(settings.address).ip();
        let signed = certificates.serving_certificates(own, edge.cache.clone());
        let signed = signed.await;
        (keep_trying(&settings, &signed, &progress).await, signed)
    };
    let (open, signed) = tokio::select! {
        opened = opening => opened,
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
        progress.cluster_signed = open.faces.is_cluster_signed();
        progress.tried = true;
    });

    let faces = parking_lot::Mutex::new(open.faces);
    let show = |new: Faces| {
        let signed = new.is_cluster_signed();
        *faces.lock() = new;
        progress
            .send_if_modified(|now| std::mem::replace(&mut now.cluster_signed, signed) != signed);
    };
    let accepting = super::accept(open.listener, stopping, |stream, client, stopping| {
        let Ok(account) = router.limits.admit(&stream, client, CONNECTION_BYTES) else {
            return;
        };
        let (acceptor, router) = (faces.lock().acceptor(), router.clone());
        tokio::spawn(async move {
            let serving = connection::serve(stream, acceptor, router, account.clone(), stopping);
            account.unless_closed(Box::pin(serving)).await
        });
    });
    tokio::select! {
        () = accepting => {}
        () = certificate::follow(&edge.cache, &open.authority, address, signed, show) => {}
    }
}

async fn keep_trying(
    settings: &Settings,
    signed: &watch::Receiver<Option<Certified>>,
    progress: &watch::Sender<PodListener>,
) -> Open {
    if let Some(name) = &settings.interface {
        interface::start(name.clone(), settings.address.ip()).await;
    }
    let (mut backoff, mut logged) = (Backoff::new(FIRST_PAUSE), String::new());
    loop {
        let signed = signed.borrow().clone();
        let cause = match open(settings, signed, progress).await {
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

async fn open(
    settings: &Settings,
    signed: Option<Certified>,
    progress: &watch::Sender<PodListener>,
) -> Result<Open, Failure> {
    let root = settings.root_dir.clone();
    let authority = match blocking(move || certificate::authority(&root)).await {
        // The cluster's certificate serves, so a full disk is no reason to turn pods away.
        Err(cause) if signed.is_some() => {
            tracing::error!("{cause}");
            Authority::generate()?.0
        }
        authority => authority?,
    };
    let pem = Some(authority.certificate_pem());
    progress.send_if_modified(|now| std::mem::replace(&mut now.authority, pem.clone()) != pem);
    let flags = match settings.interface {
        Some(_) => "--dummy-if-ip and --proxy-secure-port",
        None => "--bind-proxy-address and --proxy-secure-port",
    };
    // First, since systemd would keep the port of an attempt that failed.
    let faces = Faces::new(&authority, settings.address, &[], signed)?;
    let listener = super::listen(settings.address, flags, false)?;
    Ok(Open {
        faces,
        address: listener.local_addr()?,
        listener,
        authority,
    })
}
