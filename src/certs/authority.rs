//! The node's own CA, and the serving certificates that it signs. Both have one fixed shape, which
//! takes far fewer bytes to write out than a library for certificates would add.

use std::collections::BTreeSet;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

use super::x509;

const AUTHORITY: &str = "holdfast node authority";
const SERVER: &str = "holdfast pod listener";
/// What pods call the API server. The CA can vouch for no other DNS name, save those below these.
const NAMES: [&str; 4] = [
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

const INTEGER: u8 = 0x02;
const BIT_STRING: u8 = 0x03;
const OCTET_STRING: u8 = 0x04;
const SEQUENCE: u8 = 0x30;
const DNS_NAME: u8 = 0x82;
const IP_ADDRESS: u8 = 0x87;

// Whole DER values.
const TRUE: &[u8] = b"\x01\x01\xff";
const VERSION_3: &[u8] = b"\xa0\x03\x02\x01\x02";
const COMMON_NAME: &[u8] = b"\x06\x03\x55\x04\x03";
const SERVER_AUTH: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01";
const ECDSA_WITH_SHA256: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";
const EC_P256: &[u8] =
    b"\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
/// Linux has no time before 1970, and rustls refuses one. The end is RFC 5280's "never".
const ALWAYS: &[u8] = b"\x30\x20\x17\x0d700101000000Z\x18\x0f99991231235959Z";
const DIGITAL_SIGNATURE: &[u8] = b"\x03\x02\x07\x80";
const KEY_CERT_SIGN: &[u8] = b"\x03\x02\x02\x04";

/// The last arc of each one's identifier, under 2.5.29.
#[derive(Clone, Copy)]
enum Extension {
    SubjectKeyId = 14,
    KeyUsage = 15,
    SubjectAltName = 17,
    BasicConstraints = 19,
    NameConstraints = 30,
    AuthorityKeyId = 35,
    ExtendedKeyUsage = 37,
}

impl Extension {
    fn with(self, content: &[u8]) -> Vec<u8> {
        // Not the name constraints: a library that does not know them would refuse the whole bundle.
        let critical = matches!(self, Self::KeyUsage | Self::BasicConstraints);
        let id = [0x06, 3, 0x55, 0x1d, self as u8];
        let critical = if critical { TRUE } else { &[] };
        value(SEQUENCE, &[&id, critical, &value(OCTET_STRING, &[content])])
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the kernel gives no random bytes for a key")]
pub struct NoRandomness;

pub struct Authority {
    key: EcdsaKeyPair,
    certificate: Vec<u8>,
}

impl Authority {
    /// A new one, and the PEM to [`parse`](Self::parse) it from, which holds its key.
    pub fn generate() -> Result<(Self, String), NoRandomness> {
        let (key, pkcs8) = new_key()?;
        let subtrees = NAMES.map(|name| value(SEQUENCE, &[&value(DNS_NAME, &[name.as_bytes()])]));
        let permitted = value(0xa0, &[&subtrees.concat()]);
        let no_intermediates = value(INTEGER, &[&[0]]);
        let extensions = [
            Extension::BasicConstraints.with(&value(SEQUENCE, &[TRUE, &no_intermediates])),
            Extension::KeyUsage.with(KEY_CERT_SIGN),
            Extension::SubjectKeyId.with(&value(OCTET_STRING, &[&key_id(&key)])),
            Extension::NameConstraints.with(&value(SEQUENCE, &[&permitted])),
        ];
        let certificate = sign(&key, AUTHORITY, &key, &extensions)?;
        let authority = Self { key, certificate };
        let stored = authority.certificate_pem() + &pem("PRIVATE KEY", &pkcs8);
        Ok((authority, stored))
    }

    /// `None` unless it is an authority of our making, and undamaged.
    pub fn parse(stored: &str) -> Option<Self> {
        let key = load_key(super::private_key(stored).ok()?.secret_der())?;
        let certificate = super::certificates(stored).ok()?.first()?.to_vec();
        let (signed, signature) = x509::signed_part(&certificate)?;
        let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key.public_key());
        public.verify(signed, signature).ok()?;
        let ours =
            seal(signed, signature) == certificate && x509::common_name(&certificate)? == AUTHORITY;
        ours.then_some(Self { key, certificate })
    }

    pub fn certificate_pem(&self) -> String {
        pem("CERTIFICATE", &self.certificate)
    }

    /// A serving certificate for the API server's names and these addresses, with a new key.
    pub fn issue(
        &self,
        addresses: &BTreeSet<IpAddr>,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), NoRandomness> {
        let (key, pkcs8) = new_key()?;
        let mut names = NAMES
            .map(|name| value(DNS_NAME, &[name.as_bytes()]))
            .concat();
        for address in addresses {
            names.extend(match address {
                IpAddr::V4(address) => value(IP_ADDRESS, &[&address.octets()]),
                IpAddr::V6(address) => value(IP_ADDRESS, &[&address.octets()]),
            });
        }
        let issuer = value(0x80, &[&key_id(&self.key)]);
        let extensions = [
            Extension::BasicConstraints.with(&value(SEQUENCE, &[])),
            Extension::KeyUsage.with(DIGITAL_SIGNATURE),
            Extension::ExtendedKeyUsage.with(&value(SEQUENCE, &[SERVER_AUTH])),
            Extension::AuthorityKeyId.with(&value(SEQUENCE, &[&issuer])),
            Extension::SubjectAltName.with(&value(SEQUENCE, &[&names])),
        ];
        let certificate = sign(&self.key, SERVER, &key, &extensions)?;
        Ok((certificate.into(), PrivatePkcs8KeyDer::from(pkcs8).into()))
    }
}

fn new_key() -> Result<(EcdsaKeyPair, Vec<u8>), NoRandomness> {
    let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new());
    let pkcs8 = pkcs8.map_err(|_| NoRandomness)?.as_ref().to_vec();
    Ok((load_key(&pkcs8).ok_or(NoRandomness)?, pkcs8))
}

fn load_key(pkcs8: &[u8]) -> Option<EcdsaKeyPair> {
    EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8, &SystemRandom::new()).ok()
}

fn key_id(key: &EcdsaKeyPair) -> Vec<u8> {
    digest(&SHA256, key.public_key().as_ref()).as_ref()[..16].to_vec()
}

fn sign(
    authority: &EcdsaKeyPair,
    subject: &str,
    key: &EcdsaKeyPair,
    extensions: &[Vec<u8>],
) -> Result<Vec<u8>, NoRandomness> {
    let name = |name: &str| {
        let attribute = value(SEQUENCE, &[COMMON_NAME, &value(0x0c, &[name.as_bytes()])]);
        value(SEQUENCE, &[&value(0x31, &[&attribute])])
    };
    let public = value(BIT_STRING, &[&[0], key.public_key().as_ref()]);
    let signed = value(
        SEQUENCE,
        &[
            VERSION_3,
            // Each key is certified once. The first byte keeps the number positive and minimal.
            &value(INTEGER, &[&[1], &key_id(key)]),
            ECDSA_WITH_SHA256,
            &name(AUTHORITY),
            ALWAYS,
            &name(subject),
            &value(SEQUENCE, &[EC_P256, &public]),
            &value(0xa3, &[&value(SEQUENCE, &[&extensions.concat()])]),
        ],
    );
    let signature = authority.sign(&SystemRandom::new(), &signed);
    Ok(seal(&signed, signature.map_err(|_| NoRandomness)?.as_ref()))
}

fn seal(signed: &[u8], signature: &[u8]) -> Vec<u8> {
    let signature = value(BIT_STRING, &[&[0], signature]);
    value(SEQUENCE, &[signed, ECDSA_WITH_SHA256, &signature])
}

fn value(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = content.len().to_be_bytes();
    let digits = &length[content.len().leading_zeros() as usize / 8..];
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], &content[..]].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], digits, &content].concat(),
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines = der
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n");
    let lines: String = lines.collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
    use rustls::pki_types::UnixTime;
    use rustls::server::ParsedCertificate;

    use super::*;

    #[test]
    fn a_serving_certificate_holds_for_its_names_at_any_time_and_under_no_other_authority() {
        let (_, stored) = Authority::generate().unwrap();
        let authority = Authority::parse(&stored).unwrap();
        let addresses = ["169.254.2.1", "fd00::2:1"];
        let parsed = addresses.map(|address| address.parse().unwrap());
        let (certificate, _) = authority.issue(&parsed.into()).unwrap();
        let certificate = ParsedCertificate::try_from(&certificate).unwrap();

        #[expect(deprecated, reason = "ring is the only provider that we link")]
        let provider = rustls::crypto::ring::default_provider();
        let trusted = |by: &Authority, seconds| {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(by.certificate.clone().into()).unwrap();
            let now = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            let algorithms = provider.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&certificate, &roots, &[], now, algorithms)
        };
        for seconds in [0, 1 << 31, 253_402_300_799] {
            trusted(&authority, seconds).unwrap();
        }
        assert!(trusted(&Authority::generate().unwrap().0, 0).is_err());

        let names = |name: &str| verify_server_name(&certificate, &name.try_into().unwrap());
        for name in NAMES.into_iter().chain(addresses) {
            names(name).unwrap();
        }
        assert!(names("example.com").is_err() && names("169.254.2.2").is_err());
    }

    #[test]
    fn damage_anywhere_in_the_certificate_is_noticed() {
        let (authority, stored) = Authority::generate().unwrap();
        let key = stored.strip_prefix(&authority.certificate_pem()).unwrap();
        for at in 0..authority.certificate.len() {
            let mut damaged = authority.certificate.clone();
            damaged[at] ^= 1;
            let stored = pem("CERTIFICATE", &damaged) + key;
            assert!(Authority::parse(&stored).is_none(), "byte {at}");
        }
        let other = Authority::generate().unwrap().0.certificate_pem();
        assert!(Authority::parse(&(other + key)).is_none());
    }
}
