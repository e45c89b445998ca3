//! Learns the cluster's CA from its `cluster-info`, as `kubeadm join` does.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac;
use serde_json::Value;

use super::manager::CertificateManager;
use crate::api::JSON;
use crate::certs::{self, Credentials, Roots};
use crate::config::Kubeconfig;
use crate::upstream::{BootstrapClient, Outgoing, TlsError};

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
pub const NO_PIN: &str = "the cluster's CA is not known; give --discovery-token-ca-cert-hash, or --discovery-token-unsafe-skip-ca-verification to trust any server that knows the token";

#[derive(Clone)]
pub struct JoinToken {
    id: String,
    secret: String,
}

impl JoinToken {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let fits = |part: &str, length| {
            let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
            part.len() == length && part.bytes().all(allowed)
        };
        match text.trim().split_once('.') {
            Some((id, secret)) if fits(id, 6) && fits(secret, 16) => Ok(Self {
                id: id.into(),
                secret: secret.into(),
            }),
            _ => Err("a bootstrap token is 6 small letters or digits, a dot, and 16 more"),
        }
    }

    pub(super) fn whole(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }

    /// `signature` is a JWS without its payload.
    fn signed(&self, content: &str, signature: &str) -> bool {
        signature.split_once("..").is_some_and(|(header, tag)| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
            let message = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
            let tag = BASE64_URL_SAFE_NO_PAD.decode(tag).unwrap_or_default();
            hmac::verify(&key, message.as_bytes(), &tag).is_ok()
        })
    }
}

/// The SHA-256 of a CA's public key.
#[derive(Clone)]
pub struct Pin(String);

impl Pin {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.to_ascii_lowercase();
        let hex = |hash: &&str| hash.len() == 64 && hash.bytes().all(|b| b.is_ascii_hexdigit());
        let hash = text.strip_prefix("sha256:").filter(hex);
        Ok(Self(hash.ok_or("write sha256: and 64 hex digits")?.into()))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("the API server answers {0} to an anonymous read of kube-public/cluster-info")]
    Withheld(u16),
    #[error("the cluster has not signed cluster-info for the token {0}, which may have expired")]
    Unsigned(String),
    #[error("the signature of cluster-info does not fit the token")]
    Forged,
    #[error("cluster-info holds no CA")]
    Empty,
    #[error("the cluster's CA matches no --discovery-token-ca-cert-hash")]
    Unpinned,
    #[error("{NO_PIN}")]
    NoPin,
}

/// Returns the cluster's CAs, always as read from a verified server. The token itself is never sent.
pub async fn roots(
    certificates: &CertificateManager,
    token: &JoinToken,
    known: &Roots,
) -> Result<Roots, Error> {
    let verified = async |roots: Roots| {
        let credentials = Credentials {
            roots,
            client: None,
            token: None,
        };
        let client = certificates.upstream.bootstrap_client(&credentials)?;
        read(&client, token).await
    };
    let bootstrap = &certificates.settings.bootstrap;
    if !known.is_empty() {
        match verified(known.clone()).await {
            // The CA may have been replaced, which only a pin can show.
            Err(Error::Unreachable(_)) if !bootstrap.pins.is_empty() => {}
            outcome => return outcome,
        }
    } else if bootstrap.pins.is_empty() && !bootstrap.unpinned {
        return Err(Error::NoPin);
    }
    let mut offered = read(&certificates.upstream.insecure_client()?, token).await?;
    if !bootstrap.pins.is_empty() {
        // Only pinned CAs are kept, since anyone with the token could have added one to the bundle.
        offered.retain(|root| {
            let hash = certs::key_hash(root).unwrap_or_default();
            bootstrap.pins.iter().any(|pin| pin.0 == hash)
        });
    }
    match offered.is_empty() {
        true => Err(Error::Unpinned),
        false => verified(offered).await,
    }
}

async fn read(client: &BootstrapClient, token: &JoinToken) -> Result<Roots, Error> {
    let reply = client.fetch(Outgoing::get(CLUSTER_INFO, JSON)).await;
    let reply = reply.map_err(Error::Unreachable)?;
    if !reply.status().is_success() {
        return Err(Error::Withheld(reply.status().as_u16()));
    }
    let data = &serde_json::from_slice::<Value>(reply.body()).unwrap_or_default()["data"];
    let content = data["kubeconfig"].as_str().unwrap_or_default();
    match data[format!("jws-kubeconfig-{}", token.id)].as_str() {
        None => Err(Error::Unsigned(token.id.clone())),
        Some(signature) if !token.signed(content, signature) => Err(Error::Forged),
        Some(_) => Kubeconfig::published_roots(content).ok_or(Error::Empty),
    }
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/join.rs"]
mod fuzz;
