//! A private key that the agent generates, and the certificate signing request (CSR) for it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use der::asn1::{Any, BitString};
use der::oid::db::rfc5912::{ECDSA_WITH_SHA_256, ID_EC_PUBLIC_KEY, SECP_256_R_1};
use der::{Decode, Encode, Sequence};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use x509_cert::ext::ToExtension;
use x509_cert::request::{CertReqInfo, ExtensionReq, Version};
use x509_cert::{AlgorithmIdentifier, SubjectPublicKeyInfo};

use super::{to_pem, x509};

pub const SIGNATURE_ALGORITHM: AlgorithmIdentifier = AlgorithmIdentifier {
    oid: ECDSA_WITH_SHA_256,
    parameters: None,
};

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the kernel gives no random bytes for a key")]
    NoRandomness,
    #[error("cannot encode a certificate: {0}")]
    Encoding(#[from] der::Error),
}

/// Whom a certificate is to name.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub common_name: String,
    pub organizations: Vec<String>,
    /// Empty for a client. A serving certificate also gets the API server's DNS names.
    pub addresses: BTreeSet<IpAddr>,
}

/// The outer layer of a certificate, and of a CSR.
#[derive(Sequence)]
struct Signed {
    content: Any,
    algorithm: AlgorithmIdentifier,
    signature: BitString,
}

pub struct Key {
    pair: EcdsaKeyPair,
    pkcs8: Vec<u8>,
}

impl Key {
    pub fn generate() -> Result<Self, KeyError> {
        let random = SystemRandom::new();
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &random);
        let key = pkcs8.ok().and_then(|pkcs8| Self::load(pkcs8.as_ref()));
        key.ok_or(KeyError::NoRandomness)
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
        to_pem("PRIVATE KEY", &self.pkcs8)
    }

    pub(super) fn into_der(self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.pkcs8).into()
    }

    pub(super) fn public_key_info(&self) -> der::Result<SubjectPublicKeyInfo> {
        Ok(SubjectPublicKeyInfo {
            algorithm: AlgorithmIdentifier {
                oid: ID_EC_PUBLIC_KEY,
                parameters: Some(SECP_256_R_1.into()),
            },
            subject_public_key: BitString::from_bytes(self.pair.public_key().as_ref())?,
        })
    }

    /// Wraps DER `content` with its signature, which makes it a certificate or a CSR.
    pub(super) fn sign(&self, content: &[u8]) -> Result<Vec<u8>, KeyError> {
        let signature = self.pair.sign(&SystemRandom::new(), content);
        let signature = signature.map_err(|_| KeyError::NoRandomness)?;
        let signed = Signed {
            content: Any::from_der(content)?,
            algorithm: SIGNATURE_ALGORITHM,
            signature: BitString::from_bytes(signature.as_ref())?,
        };
        Ok(signed.to_der()?)
    }

    pub(super) fn has_signed(&self, certificate: &[u8]) -> bool {
        let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, self.pair.public_key());
        let verify = |signed: Signed| {
            (signed.algorithm == SIGNATURE_ALGORITHM).then_some(())?;
            let (content, signature) = (signed.content.to_der().ok()?, signed.signature);
            public.verify(&content, signature.as_bytes()?).ok()
        };
        Signed::from_der(certificate).is_ok_and(|signed| verify(signed).is_some())
    }

    /// A PKCS #10 request, as PEM.
    pub fn request(&self, subject: &Subject) -> Result<String, KeyError> {
        let mut request = CertReqInfo {
            version: Version::V1,
            subject: x509::name(&subject.organizations, &subject.common_name)?,
            public_key: self.public_key_info()?,
            attributes: Default::default(),
        };
        if !subject.addresses.is_empty() {
            let names = x509::server_names(&subject.addresses)?;
            let extensions = ExtensionReq(vec![names.to_extension(&request.subject, &[])?]);
            request.attributes.insert(extensions.try_into()?)?;
        }
        let signed = self.sign(&request.to_der()?)?;
        Ok(to_pem("CERTIFICATE REQUEST", &signed))
    }
}
