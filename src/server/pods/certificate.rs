//! What the listener shows pods: a certificate from the node's own CA, which is kept beside the
//! store so that it outlives one, or else from the cluster.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::Failure;
use crate::api::object::cluster_ips;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, lister, recall};
use crate::certs::{Authority, Certified};
use crate::host::files;
use crate::server::http::HTTP2;
use crate::server::local_address;
use crate::store::POD_AUTHORITY;

/// A burst of changes to Services is looked at once.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const READ_PAUSE: Duration = Duration::from_secs(5);

/// The stored CA, or else a new one once that is on flash.
pub fn authority(root: &Path) -> Result<Authority, Failure> {
    let path = root.join(POD_AUTHORITY);
    let cannot = |verb, cause| format!("cannot {verb} the node's CA {}: {cause}", path.display());
    match fs::read(&path) {
        Ok(stored) => {
            if let Some(authority) = Authority::parse(&String::from_utf8_lossy(&stored)) {
                return Ok(authority);
            }
            let aside = path.with_added_extension("damaged");
            fs::rename(&path, &aside).map_err(|cause| cannot("set aside", cause))?;
            tracing::error!(
                "the node's CA is damaged, and is now {}; running containers that have loaded it must be restarted",
                aside.display()
            );
        }
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        // It may yet be read, and running pods trust no other.
        Err(cause) => return Err(cannot("read", cause).into()),
    }
    let (authority, stored) = Authority::generate()?;
    files::replace(&path, stored.as_bytes()).map_err(|cause| cannot("store", cause))?;
    tracing::info!("made a CA for this node's pods in {}", path.display());
    Ok(authority)
}

/// The certificates that the listener chooses from.
pub struct Faces {
    local: TlsAcceptor,
    signed: Option<(TlsAcceptor, Range<SystemTime>)>,
}

impl Faces {
    pub fn new(
        authority: &Authority,
        listener: SocketAddr,
        cluster_ips: &[IpAddr],
        signed: Option<Certified>,
    ) -> Result<Self, Failure> {
        let own = local_address(listener).ip();
        let local = authority.issue(&cluster_ips.iter().copied().chain([own]).collect())?;
        let signed = signed.filter(|signed| signed.names_address(&own));
        Ok(Self {
            local: acceptor(local)?,
            signed: signed.and_then(|signed| {
                let validity = signed.validity()?;
                Some((acceptor(signed).ok()?, validity))
            }),
        })
    }

    /// Pods share this box's clock, and would refuse the cluster's certificate outside its dates.
    fn signed(&self) -> Option<&TlsAcceptor> {
        let (acceptor, validity) = self.signed.as_ref()?;
        validity.contains(&SystemTime::now()).then_some(acceptor)
    }

    pub fn is_cluster_signed(&self) -> bool {
        self.signed().is_some()
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.signed().unwrap_or(&self.local).clone()
    }
}

fn acceptor(certificate: Certified) -> Result<TlsAcceptor, Failure> {
    let mut config = certificate.into_server_config()?;
    config.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Takes up each new certificate from the cluster, and keeps the API server's cluster IPs in the
/// node's own, since kube-proxy sends those here too.
pub async fn follow(
    cache: &Cache,
    authority: &Authority,
    listener: SocketAddr,
    mut signed: watch::Receiver<Option<Certified>>,
    show: impl Fn(Faces),
) {
    let services = Resource::services;
    let mut lister = lister::observe(cache, services(), Selection::default()).await;
    let (mut named, mut renewed) = (Vec::new(), false);
    let mut listed = false;
    loop {
        listed = lister.news().map_or(listed, |content| content.is_some());
        let stored = recall::stored_object(cache, services(), "default", "kubernetes");
        let found = Box::pin(stored)
            .await
            .map(|reply| cluster_ips(reply.body()));
        // The disk may have stalled, or the store be withheld. No news comes when that passes.
        let unread = listed && found.is_none();
        if let Some(found) = found.filter(|found| *found != named) {
            (named, renewed) = (found, true);
        }
        if std::mem::take(&mut renewed) {
            let signed = signed.borrow_and_update().clone();
            match Faces::new(authority, listener, &named, signed) {
                Ok(faces) => show(faces),
                Err(cause) => tracing::error!("cannot make a certificate for pods: {cause}"),
            }
        }
        let services_change = async {
            if !named.is_empty() {
                tokio::time::sleep(MIN_INTERVAL).await;
            }
            lister.has_news().await;
        };
        tokio::select! {
            () = services_change => {}
            () = tokio::time::sleep(READ_PAUSE), if unread => {}
            Ok(()) = signed.changed() => renewed = true,
        }
    }
}
