//! The webhook's certificates. Replicas share one authority through a Secret, and each signs a
//! serving certificate of its own, which is never stored. Neither expires: to replace them, empty
//! the Secret.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::certs::{self, Certified};
use crate::controller::api::{self, Api, Patch};

const SECRET: &str = "holdfast-controller-webhook";
const AUTHORITY: &str = "holdfast-controller webhook authority";
/// The Secret is polled, since watching it would take more rights.
const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct Identity {
    /// The authority's certificate, as base64 of PEM.
    pub ca_bundle: String,
    pub acceptor: TlsAcceptor,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error("cannot make a certificate: {0}")]
    Make(#[from] rcgen::Error),
    #[error("cannot use the certificate: {0}")]
    Use(#[from] rustls::Error),
}

/// Keeps `current` valid for `host`, and signed by the authority in the Secret.
pub async fn keep(
    api: &Api,
    namespace: &str,
    host: &str,
    current: &watch::Sender<Option<Identity>>,
) -> Infallible {
    let path = format!("/api/v1/namespaces/{namespace}/secrets/{SECRET}");
    loop {
        let pause = match refresh(api, &path, host, current).await {
            Ok(()) => POLL,
            // Another replica made the authority first.
            Err(Error::Api(cause)) if cause.code() == Some(409) => Duration::ZERO,
            Err(cause) => {
                warn!(
                    "cannot get the webhook's certificate from Secret {namespace}/{SECRET}, which the chart creates: {cause}"
                );
                RETRY
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn refresh(
    api: &Api,
    path: &str,
    host: &str,
    current: &watch::Sender<Option<Identity>>,
) -> Result<(), Error> {
    let secret: Value = api.get(path).await?;
    let (ca_bundle, key) = match stored_authority(&secret["data"]) {
        Some(authority) => authority,
        None => {
            let key = KeyPair::generate()?;
            let ca_bundle = BASE64_STANDARD.encode(authority().self_signed(&key)?.pem());
            let patch = json!({
                "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
                "data": {"ca.crt": ca_bundle, "ca.key": BASE64_STANDARD.encode(key.serialize_pem())},
            });
            api.patch::<Value>(path, Patch::Merge, &patch).await?;
            info!("made a certificate authority for the webhook");
            (ca_bundle, key)
        }
    };
    if (current.borrow().as_ref()).is_none_or(|identity| identity.ca_bundle != ca_bundle) {
        let acceptor = acceptor(key, host)?;
        current.send_replace(Some(Identity {
            ca_bundle,
            acceptor,
        }));
    }
    Ok(())
}

/// `None` unless the Secret holds an authority of our making, with its key.
fn stored_authority(data: &Value) -> Option<(String, KeyPair)> {
    let pem =
        |field: &str| String::from_utf8(BASE64_STANDARD.decode(data[field].as_str()?).ok()?).ok();
    let (certificate, key) = (pem("ca.crt")?, pem("ca.key")?);
    let chain = certs::certificates(&certificate).ok()?;
    let pair = Certified::new(chain, certs::private_key(&key).ok()?).ok()?;
    memchr::memmem::find(pair.chain.first()?, AUTHORITY.as_bytes())?;
    Some((
        BASE64_STANDARD.encode(certificate),
        KeyPair::from_pem(&key).ok()?,
    ))
}

fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, AUTHORITY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn acceptor(authority_key: KeyPair, host: &str) -> Result<TlsAcceptor, Error> {
    let mut params = CertificateParams::new([host.to_string()])?;
    params
        .distinguished_name
        .push(DnType::CommonName, crate::controller::NAME);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let certificate = params.signed_by(&key, &Issuer::new(authority(), authority_key))?;
    let certified = Certified {
        chain: vec![certificate.into()],
        key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
    };
    Ok(Arc::new(certified.into_server_config()?).into())
}
