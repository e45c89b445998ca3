//! TLS settings, made from the node's credentials.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::header::HeaderValue;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};

use super::insecure::AnyCertificate;
use crate::certs::{Credentials, provider};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("the cluster's CA bundle holds no usable certificate")]
    NoAuthority,
    #[error("the node's credentials cannot be used for TLS: {0}")]
    Unusable(#[from] rustls::Error),
}

pub struct Tls {
    node: ClientConfig,
    /// This has its own session cache, since a resumed session would carry the node's identity.
    anonymous: ClientConfig,
    pub token: Option<HeaderValue>,
    pub authorities: Vec<String>,
    pub validity: Option<Range<SystemTime>>,
    /// The roots and the client's chain: all that a connection depends on.
    pub certificates: Vec<CertificateDer<'static>>,
}

impl Tls {
    pub fn insecure() -> Result<Self, TlsError> {
        let verifier = AnyCertificate(provider().signature_verification_algorithms);
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self {
            node: config.clone(),
            anonymous: config,
            token: None,
            authorities: Vec::new(),
            validity: None,
            certificates: Vec::new(),
        })
    }

    pub fn new(credentials: &Credentials) -> Result<Self, TlsError> {
        let provider = provider();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(credentials.roots.iter().cloned());
        if roots.is_empty() {
            return Err(TlsError::NoAuthority);
        }
        let fingerprint = |root: &rustls::pki_types::TrustAnchor| {
            format!("{:08x}", crc32fast::hash(&root.subject_public_key_info))
        };
        let authorities = roots.roots.iter().map(fingerprint).collect();
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let client = credentials.client.as_ref();
        let node = match client {
            Some(client) => {
                // Not `with_client_auth_cert`, which refuses the X.509 v1 certificates that the server takes.
                let key = (provider.key_provider).load_private_key(client.key.clone_key())?;
                let certified = CertifiedKey::new(client.chain.clone(), key);
                let resolver = Arc::new(SingleCertAndKey::from(certified));
                builder.clone().with_client_cert_resolver(resolver)
            }
            None => builder.clone().with_no_client_auth(),
        };
        let chain = client.into_iter().flat_map(|client| &client.chain);
        Ok(Self {
            node,
            anonymous: builder.with_no_client_auth(),
            token: credentials.token.clone(),
            authorities,
            validity: client.and_then(|client| client.validity()),
            certificates: credentials.roots.iter().chain(chain).cloned().collect(),
        })
    }

    pub fn config(&self, as_node: bool, offer_http2: bool) -> Arc<ClientConfig> {
        let mut config = if as_node { &self.node } else { &self.anonymous }.clone();
        config.alpn_protocols = match offer_http2 {
            true => vec![b"h2".into(), b"http/1.1".into()],
            false => vec![b"http/1.1".into()],
        };
        Arc::new(config)
    }
}
