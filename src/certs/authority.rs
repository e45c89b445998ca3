//! The node's own CA, and the serving certificates that it signs. Both have one fixed shape, which
//! takes far fewer bytes to write out than a library for certificates would add.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::der::{
    self, Attribute, DNS_NAME, ECDSA_WITH_SHA256, Extension, INTEGER, NAMES, OCTET_STRING,
    SEQUENCE, TRUE, pem, value,
};
use super::key::{Key, NoRandomness};
use super::{Certified, x509};

const AUTHORITY: &str = "holdfast node authority";
const SERVER: &str = "holdfast pod listener";

// Whole DER values.
const VERSION_3: &[u8] = b"\xa0\x03\x02\x01\x02";
const SERVER_AUTH: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01";
/// Linux has no time before 1970, and rustls refuses one. The end is RFC 5280's "never".
const ALWAYS: &[u8] = b"\x30\x20\x17\x0d700101000000Z\x18\x0f99991231235959Z";
const DIGITAL_SIGNATURE: &[u8] = b"\x03\x02\x07\x80";
const KEY_CERT_SIGN: &[u8] = b"\x03\x02\x02\x04";

pub struct Authority {
    key: Key,
    certificate: Vec<u8>,
}

impl Authority {
    /// A new one, and the PEM to [`parse`](Self::parse) it from, which holds its key. It can vouch
    /// for no DNS name but the API server's, and those below them.
    pub fn generate() -> Result<(Self, String), NoRandomness> {
        let key = Key::generate()?;
        let subtrees = NAMES.map(|name| value(SEQUENCE, &[&value(DNS_NAME, &[name.as_bytes()])]));
        let permitted = value(0xa0, &[&subtrees.concat()]);
        let no_intermediates = value(INTEGER, &[&[0]]);
        let extensions = [
            Extension::BasicConstraints.with(&value(SEQUENCE, &[TRUE, &no_intermediates])),
            Extension::KeyUsage.with(KEY_CERT_SIGN),
            Extension::SubjectKeyId.with(&value(OCTET_STRING, &[&key.id()])),
            Extension::NameConstraints.with(&value(SEQUENCE, &[&permitted])),
        ];
        let certificate = sign(&key, AUTHORITY, &key, &extensions)?;
        let authority = Self { key, certificate };
        let stored = authority.certificate_pem() + &authority.key.pem();
        Ok((authority, stored))
    }

    /// `None` unless it is an authority of our making, and undamaged.
    pub fn parse(stored: &str) -> Option<Self> {
        let key = Key::load(super::private_key(stored).ok()?.secret_der())?;
        let certificate = super::certificates(stored).ok()?.first()?.to_vec();
        let (signed, signature) = x509::signed_part(&certificate)?;
        let ours = key.signed(signed, signature)
            && der::seal(signed, signature) == certificate
            && x509::attributes(&certificate, Attribute::CommonName) == [AUTHORITY];
        ours.then_some(Self { key, certificate })
    }

    pub fn certificate_pem(&self) -> String {
        pem("CERTIFICATE", &self.certificate)
    }

    /// A serving certificate for the API server's names and these addresses, with a new key.
    pub fn issue(&self, addresses: &BTreeSet<IpAddr>) -> Result<Certified, NoRandomness> {
        let key = Key::generate()?;
        let issuer = value(0x80, &[&self.key.id()]);
        let extensions = [
            Extension::BasicConstraints.with(&value(SEQUENCE, &[])),
            Extension::KeyUsage.with(DIGITAL_SIGNATURE),
            Extension::ExtendedKeyUsage.with(&value(SEQUENCE, &[SERVER_AUTH])),
            Extension::AuthorityKeyId.with(&value(SEQUENCE, &[&issuer])),
            der::alternative_names(addresses),
        ];
        Ok(Certified {
            chain: vec![sign(&self.key, SERVER, &key, &extensions)?.into()],
            key: key.into_der(),
        })
    }
}

fn sign(
    authority: &Key,
    subject: &str,
    key: &Key,
    extensions: &[Vec<u8>],
) -> Result<Vec<u8>, NoRandomness> {
    let name = |name: &str| value(SEQUENCE, &[&Attribute::CommonName.with(name)]);
    authority.sign(&value(
        SEQUENCE,
        &[
            VERSION_3,
            // Each key is certified once. The first byte keeps the number positive and minimal.
            &value(INTEGER, &[&[1], &key.id()]),
            ECDSA_WITH_SHA256,
            &name(AUTHORITY),
            ALWAYS,
            &name(subject),
            &key.public_key_info(),
            &value(0xa3, &[&value(SEQUENCE, &[&extensions.concat()])]),
        ],
    ))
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
        let issued = authority.issue(&parsed.into()).unwrap();
        let certificate = ParsedCertificate::try_from(&issued.chain[0]).unwrap();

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
