//! Credentials for the API server, the PEM that they come in, and the node's own CA.

mod authority;
mod key;
mod x509;

use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use der::asn1::AnyRef;
use der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use der::{Encode, Tag};
use hyper::header::HeaderValue;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{RootCertStore, ServerConfig};
use x509_cert::ext::pkix::SubjectAltName;

pub use authority::Authority;
pub use key::{Key, Subject};

/// The CAs that the API server is verified with.
pub type Roots = Vec<CertificateDer<'static>>;

/// Whom to trust as the API server, and how to prove who we are.
#[derive(Clone, PartialEq)]
pub struct Credentials {
    pub roots: Roots,
    pub client: Option<Certified>,
    /// A whole `Authorization` value, marked sensitive.
    pub token: Option<HeaderValue>,
}

/// A certificate, its intermediates, and the key that belongs to it.
#[derive(PartialEq)]
pub struct Certified {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl Clone for Certified {
    fn clone(&self) -> Self {
        Self {
            chain: self.chain.clone(),
            key: self.key.clone_key(),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("roots", &self.roots.len())
            .field("client", &self.client)
            .field("token", &self.token.is_some())
            .finish()
    }
}

impl fmt::Debug for Certified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certified")
            .field("chain", &self.chain.len())
            .finish_non_exhaustive()
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PemError {
    #[error("it holds no PEM certificate (-----BEGIN CERTIFICATE-----)")]
    NoCertificate,
    #[error("it holds no PEM private key (PKCS#1, PKCS#8 or SEC1)")]
    NoKey,
    #[error("a PEM block in it is cut short or is not base64")]
    Damaged,
    #[error("none of its certificates is valid X.509")]
    UnusableRoots,
    #[error("the key is encrypted, which is not supported; decrypt it with `openssl pkey`")]
    EncryptedKey,
    #[error(
        "the key is damaged or of an unsupported type; \
         use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"
    )]
    UnusableKey,
    #[error("the key does not match the client certificate")]
    KeyMismatch,
}

impl Certified {
    pub fn into_server_config(self) -> Result<ServerConfig, rustls::Error> {
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(self.chain, self.key)
    }

    pub fn leaf(&self) -> &[u8] {
        self.chain.first().map_or(&[], |leaf| leaf)
    }

    pub fn validity(&self) -> Option<Range<SystemTime>> {
        let validity = *x509::parse(self.leaf())?.tbs_certificate().validity();
        Some(validity.not_before.into()..validity.not_after.into())
    }

    pub fn common_name(&self) -> Option<String> {
        x509::subject_values(self.leaf(), COMMON_NAME).pop()
    }

    pub fn has_organization(&self, name: &str) -> bool {
        x509::subject_values(self.leaf(), ORGANIZATION_NAME).contains(&name.into())
    }

    pub fn names_address(&self, address: &IpAddr) -> bool {
        let found =
            x509::parse(self.leaf()).and_then(|it| it.tbs_certificate().get_extension().ok()?);
        found.is_some_and(|(_, SubjectAltName(names))| names.contains(&(*address).into()))
    }

    /// Reads a PEM text that holds both the chain and the key.
    pub fn parse(pem: &str) -> Result<Self, PemError> {
        Self::new(certificates(pem)?, private_key(pem)?)
    }

    /// Pairs a chain with its key, so that a wrong key is named here and not by a failed handshake.
    pub fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, PemError> {
        let leaf = chain.first().ok_or(PemError::NoCertificate)?;
        let signer = any_supported_type(&key).map_err(|_| PemError::UnusableKey)?;
        let public = signer.public_key().ok_or(PemError::UnusableKey)?;
        // rustls's own check refuses X.509 v1, which the API server accepts. DER has one encoding
        // per value, so a certificate of any version holds its public key's bytes as they are.
        memchr::memmem::find(leaf, &public).ok_or(PemError::KeyMismatch)?;
        Ok(Self { chain, key })
    }
}

/// The hash that kubeadm pins a CA by. It is taken of the very key that rustls would trust.
pub fn key_hash(certificate: &[u8]) -> Option<String> {
    let mut trusted = RootCertStore::empty();
    trusted.add(certificate.into()).ok()?;
    let content = &trusted.roots.first()?.subject_public_key_info;
    let key = AnyRef::new(Tag::Sequence, content).ok()?;
    Some(sha256(&key.to_der().ok()?))
}

/// Returns the digest in hex.
pub fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    let digits = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
    digits.collect()
}

pub fn bundle(certificates: &[CertificateDer<'_>]) -> String {
    let blocks = certificates.iter().map(|der| to_pem("CERTIFICATE", der));
    blocks.collect()
}

fn to_pem(label: &str, der: &[u8]) -> String {
    let line = |bytes| BASE64_STANDARD.encode(bytes) + "\n";
    let lines: String = der.chunks(48).map(line).collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

/// Returns the `Authorization` header for a token, unless the token is malformed.
pub fn bearer(token: &str) -> Option<HeaderValue> {
    let mut value = Some(token.trim())
        .filter(|token| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic()))
        .and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok())?;
    value.set_sensitive(true);
    Some(value)
}

/// Every certificate in `pem`, in order.
pub fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let found: Vec<_> = blocks(pem)
        .filter(|block| block.label == "CERTIFICATE")
        .map(|block| block.der().map(CertificateDer::from))
        .collect::<Result<_, _>>()?;
    if found.is_empty() {
        return Err(PemError::NoCertificate);
    }
    Ok(found)
}

/// The certificates in `pem` that can anchor trust. As in Go, one bad entry does not spoil a bundle.
pub fn roots(pem: &str) -> Result<Roots, PemError> {
    let mut found = certificates(pem)?;
    found.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    if found.is_empty() {
        return Err(PemError::UnusableRoots);
    }
    Ok(found)
}

/// The first private key in `pem`.
pub fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>, PemError> {
    let block = blocks(pem)
        .find(|block| block.label.ends_with("PRIVATE KEY"))
        .ok_or(PemError::NoKey)?;
    if block.label.starts_with("ENCRYPTED") || block.body.is_some_and(|b| b.contains("DEK-Info:")) {
        return Err(PemError::EncryptedKey);
    }
    // The content decides the form: some tools put PKCS#8 under an "RSA PRIVATE KEY" label.
    PrivateKeyDer::try_from(block.der()?).map_err(|_| PemError::UnusableKey)
}

struct Block<'a> {
    label: &'a str,
    /// `None` when the block has no end.
    body: Option<&'a str>,
}

impl Block<'_> {
    fn der(&self) -> Result<Vec<u8>, PemError> {
        self.body.and_then(decode_base64).ok_or(PemError::Damaged)
    }
}

/// Finds blocks by their markers alone, so that indentation and surrounding text do not matter. The strict
/// PEM readers of rustls and der refuse some of the forms in the tests below.
fn blocks(pem: &str) -> impl Iterator<Item = Block<'_>> {
    pem.split("-----BEGIN ").skip(1).map(|text| {
        let (label, rest) = text.split_once("-----").unwrap_or((text, ""));
        let body = rest.split_once("-----END ").map(|(body, _)| body);
        Block { label, body }
    })
}

/// Decodes base64 that may be wrapped over lines.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let joined: String = text.split_whitespace().collect();
    BASE64_STANDARD.decode(joined).ok()
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and builds for every target"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[cfg(test)]
pub mod fixtures {
    pub const CA: &str = include_str!("fixtures/ca.crt");
    pub const EC_CERTIFICATE: &str = include_str!("fixtures/ec-v1.crt");
    pub const EC_KEY: &str = include_str!("fixtures/ec.key");
    pub const RSA_CERTIFICATE: &str = include_str!("fixtures/rsa-v1.crt");
    pub const RSA_KEY: &str = include_str!("fixtures/rsa.key");
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/certs.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::fixtures::*;
    use super::*;

    fn pair(certificate: &str, key: &str) -> Result<Certified, PemError> {
        Certified::new(certificates(certificate)?, private_key(key)?)
    }

    #[test]
    fn keys_in_every_usual_form_pair_with_v1_certificates() {
        let rsa_pkcs8 = include_str!("fixtures/rsa-pkcs8.key");
        let mislabelled = rsa_pkcs8.replace("PRIVATE", "RSA PRIVATE");
        for key in [RSA_KEY, rsa_pkcs8, &mislabelled] {
            assert_eq!(pair(RSA_CERTIFICATE, key).err(), None);
        }
        let ec_pkcs8 = include_str!("fixtures/ec-pkcs8.key");
        let with_parameters = include_str!("fixtures/ec-with-parameters.key");
        for key in [EC_KEY, ec_pkcs8, with_parameters] {
            assert_eq!(pair(EC_CERTIFICATE, key).err(), None);
        }
        let v1 = pair(EC_CERTIFICATE, EC_KEY).unwrap();
        assert!(v1.validity().is_some() && v1.common_name().is_some());
    }

    #[test]
    fn how_the_file_was_saved_does_not_matter() {
        let both = format!("{EC_CERTIFICATE}{CA}{EC_KEY}");
        let expected = pair(&format!("{EC_CERTIFICATE}{CA}"), EC_KEY).unwrap();
        assert_eq!(expected.chain.len(), 2);
        for text in [
            both.replace('\n', "\r\n"),
            both.replace('\n', "  \n    "),
            both.trim_end().to_owned(),
            format!("\u{feff}{both}"),
            format!("{EC_KEY}Bag Attributes\n  name: x\n{EC_CERTIFICATE}subject=y\n{CA}the end"),
        ] {
            assert_eq!(pair(&text, &text).unwrap(), expected);
        }
    }

    #[test]
    fn a_key_that_cannot_work_is_refused_for_its_cause() {
        let refusal = |key| pair(EC_CERTIFICATE, key).unwrap_err();
        let legacy = include_str!("fixtures/encrypted.key");
        let pkcs8 = include_str!("fixtures/encrypted-pkcs8.key");
        let p521 = include_str!("fixtures/p521.key");
        assert_eq!(refusal(legacy), PemError::EncryptedKey);
        assert_eq!(refusal(pkcs8), PemError::EncryptedKey);
        assert_eq!(refusal(p521), PemError::UnusableKey);
        assert_eq!(refusal(RSA_KEY), PemError::KeyMismatch);
        assert_eq!(refusal(EC_CERTIFICATE), PemError::NoKey);
        assert_eq!(refusal(&EC_KEY[..100]), PemError::Damaged);
    }

    #[test]
    fn a_bundle_needs_one_usable_root() {
        let junk = "-----BEGIN CERTIFICATE-----\nanVuaw==\n-----END CERTIFICATE-----\n";
        assert_eq!(roots(&format!("{junk}{CA}")), certificates(CA));
        assert_eq!(roots(junk), Err(PemError::UnusableRoots));
        assert_eq!(roots(EC_KEY), Err(PemError::NoCertificate));
    }

    #[test]
    fn debug_shows_no_secret() {
        let credentials = Credentials {
            roots: roots(CA).unwrap(),
            client: pair(EC_CERTIFICATE, EC_KEY).ok(),
            token: Some(HeaderValue::from_static("Bearer hunter2")),
        };
        assert_eq!(
            format!("{credentials:?}"),
            "Credentials { roots: 1, client: Some(Certified { chain: 1, .. }), token: true }"
        );
    }
}
