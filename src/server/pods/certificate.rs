//! What the listener shows pods: a certificate from the node's own CA, which is kept beside the
//! store so that it outlives one.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use serde_json::Value;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::{Failure, connection};
use crate::api::call::Selection;
use crate::api::object::items;
use crate::api::path::Resource;
use crate::certs::Authority;
use crate::host::files;
use crate::replica::Replica;
use crate::server::local_address;

const FILE: &str = "pod-ca.pem";
/// A burst of changes to Services is looked at once.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// The stored CA, or else a new one once that is on flash.
pub fn authority(root: &Path) -> Result<Authority, Failure> {
    let path = root.join(FILE);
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

pub fn acceptor(
    authority: &Authority,
    listener: SocketAddr,
    cluster_ips: &[IpAddr],
) -> Result<TlsAcceptor, Failure> {
    let own = local_address(listener).ip();
    let (certificate, key) =
        authority.issue(&cluster_ips.iter().copied().chain([own]).collect())?;
    #[expect(deprecated, reason = "ring is the only provider that we link")]
    let provider = rustls::crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    config.alpn_protocols = vec![connection::HTTP2.into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Keeps the API server's cluster IPs in the certificate, since kube-proxy sends those here too.
pub async fn follow(
    replica: &Replica,
    authority: &Authority,
    listener: SocketAddr,
    current: &watch::Sender<TlsAcceptor>,
) {
    let services = Resource::services;
    let mut observer = replica.observe(services(), Selection::default()).await;
    let mut named = Vec::new();
    loop {
        observer.news();
        let stored = replica.stored_object(services(), "default", "kubernetes");
        let found = Box::pin(stored)
            .await
            .map(|reply| cluster_ips(reply.body()));
        if let Some(found) = found.filter(|found| *found != named) {
            match acceptor(authority, listener, &found) {
                Ok(acceptor) => {
                    current.send_replace(acceptor);
                    named = found;
                }
                Err(cause) => tracing::error!("cannot make a certificate for pods: {cause}"),
            }
        }
        if !named.is_empty() {
            tokio::time::sleep(MIN_INTERVAL).await;
        }
        observer.has_news().await;
    }
}

fn cluster_ips(service: &[u8]) -> Vec<IpAddr> {
    let service: Value = serde_json::from_slice(service).unwrap_or_default();
    let addresses = items(&service, "/spec/clusterIPs");
    addresses
        .filter_map(|address| address.as_str()?.parse().ok())
        .collect()
}
