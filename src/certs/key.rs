//! A key of the agent's own making, and a request to have it certified.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

use super::der::{self, Attribute, BIT_STRING, INTEGER, SEQUENCE, SET, pem, value};

const EC_P256: &[u8] =
    b"\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
const EXTENSION_REQUEST: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x0e";

#[derive(Debug, thiserror::Error)]
#[error("the kernel gives no random bytes for a key")]
pub struct NoRandomness;

/// Whom a certificate is to name.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub common_name: String,
    pub organizations: Vec<String>,
    /// A server's, which then has the API server's names too.
    pub addresses: BTreeSet<IpAddr>,
}

pub struct Key {
    pair: EcdsaKeyPair,
    pkcs8: Vec<u8>,
}

impl Key {
    pub fn generate() -> Result<Self, NoRandomness> {
        let random = SystemRandom::new();
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &random);
        Self::load(pkcs8.map_err(|_| NoRandomness)?.as_ref()).ok_or(NoRandomness)
    }

    pub(super) fn load(pkcs8: &[u8]) -> Option<Self> {
        let random = SystemRandom::new();
        Some(Self {
            pair: EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8, &random).ok()?,
            pkcs8: pkcs8.to_vec(),
        })
    }

    pub fn id(&self) -> Vec<u8> {
        digest(&SHA256, self.pair.public_key().as_ref()).as_ref()[..16].to_vec()
    }

    pub fn pem(&self) -> String {
        pem("PRIVATE KEY", &self.pkcs8)
    }

    pub(super) fn into_der(self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.pkcs8).into()
    }

    pub(super) fn public_key_info(&self) -> Vec<u8> {
        let public = value(BIT_STRING, &[&[0], self.pair.public_key().as_ref()]);
        value(SEQUENCE, &[EC_P256, &public])
    }

    /// `content` with its signature, as certificates and requests have it.
    pub(super) fn sign(&self, content: &[u8]) -> Result<Vec<u8>, NoRandomness> {
        let signature = self.pair.sign(&SystemRandom::new(), content);
        Ok(der::seal(
            content,
            signature.map_err(|_| NoRandomness)?.as_ref(),
        ))
    }

    pub(super) fn signed(&self, content: &[u8], signature: &[u8]) -> bool {
        let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, self.pair.public_key());
        public.verify(content, signature).is_ok()
    }

    /// PKCS #10, as PEM.
    pub fn request(&self, subject: &Subject) -> Result<String, NoRandomness> {
        let organizations = subject.organizations.iter();
        let mut name: Vec<u8> = organizations
            .flat_map(|name| Attribute::Organization.with(name))
            .collect();
        name.extend(Attribute::CommonName.with(&subject.common_name));
        let mut attributes = Vec::new();
        if !subject.addresses.is_empty() {
            let extensions = value(SEQUENCE, &[&der::alternative_names(&subject.addresses)]);
            attributes = value(SEQUENCE, &[EXTENSION_REQUEST, &value(SET, &[&extensions])]);
        }
        let content = value(
            SEQUENCE,
            &[
                &value(INTEGER, &[&[0]]),
                &value(SEQUENCE, &[&name]),
                &self.public_key_info(),
                &value(0xa0, &[&attributes]),
            ],
        );
        Ok(pem("CERTIFICATE REQUEST", &self.sign(&content)?))
    }
}
