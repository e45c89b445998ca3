//! The node's own CA, and the serving certificates that it signs.
//!
//! This uses x509-cert, since rcgen cannot put several organizations in a CSR, and always marks name
//! constraints as critical.
//! rcgen and x509-parser would add 66 and 117 kB to the agent, and x509-cert adds 87 kB.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::SystemTime;

use der::asn1::OctetString;
use der::oid::db::{rfc4519::COMMON_NAME, rfc5280::ID_KP_SERVER_AUTH};
use der::{Encode, Sequence};
use x509_cert::ext::pkix::constraints::name::GeneralSubtree;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages,
    NameConstraints, SubjectKeyIdentifier,
};
use x509_cert::ext::{Extension, ToExtension};
use x509_cert::time::{Time, Validity};
use x509_cert::{AlgorithmIdentifier, SubjectPublicKeyInfo, Version};
use x509_cert::{name::Name, serial_number::SerialNumber};

use super::key::{Key, KeyError, SIGNATURE_ALGORITHM};
use super::{Certified, to_pem, x509};

const AUTHORITY: &str = "holdfast node authority";
const SERVER: &str = "holdfast pod listener";

pub struct Authority {
    key: Key,
    certificate: Vec<u8>,
}

impl Authority {
    /// Returns a new CA, and the PEM to [`parse`](Self::parse) it from, which holds its key.
    pub fn generate() -> Result<(Self, String), KeyError> {
        let authority = Self::self_signed(Key::generate()?)?;
        let stored = authority.certificate_pem() + &authority.key.pem();
        Ok((authority, stored))
    }

    /// The CA may sign for no DNS name but the API server's, and those below them.
    fn self_signed(key: Key) -> Result<Self, KeyError> {
        let name = x509::name(&[], AUTHORITY)?;
        let subtree = |base| GeneralSubtree {
            base,
            minimum: 0,
            maximum: None,
        };
        let permitted = x509::server_names(&BTreeSet::new())?.0.into_iter();
        let constraints = NameConstraints {
            permitted_subtrees: Some(permitted.map(subtree).collect()),
            excluded_subtrees: None,
        };
        let no_intermediates = BasicConstraints {
            ca: true,
            path_len_constraint: Some(0),
        };
        let extensions = vec![
            no_intermediates.to_extension(&name, &[])?,
            KeyUsage(KeyUsages::KeyCertSign.into()).to_extension(&name, &[])?,
            SubjectKeyIdentifier(OctetString::new(key.id())?).to_extension(&name, &[])?,
            // They are not critical, or a library that does not know them would refuse the whole bundle.
            (false, &constraints).to_extension(&name, &[])?,
        ];
        let certificate = sign(&key, name, &key, extensions)?;
        Ok(Self { key, certificate })
    }

    /// Returns `None` unless the agent made this CA, and it is undamaged.
    pub fn parse(stored: &str) -> Option<Self> {
        let key = Key::load(super::private_key(stored).ok()?.secret_der())?;
        let certificate = super::certificates(stored).ok()?.first()?.to_vec();
        let ours = key.has_signed(&certificate)
            && x509::subject_values(&certificate, COMMON_NAME) == [AUTHORITY];
        ours.then_some(Self { key, certificate })
    }

    pub fn certificate_pem(&self) -> String {
        to_pem("CERTIFICATE", &self.certificate)
    }

    /// As PEM: a serving certificate for one address, its CA, and its key. The CA's key is thrown away,
    /// so whoever trusts that CA trusts nothing else by it.
    pub fn issue_once(address: IpAddr) -> Result<String, KeyError> {
        let (authority, _) = Self::generate()?;
        let Certified { chain, key } = authority.issue(&[address].into())?;
        Ok(super::bundle(&chain)
            + &authority.certificate_pem()
            + &to_pem("PRIVATE KEY", key.secret_der()))
    }

    /// A serving certificate for the API server's names and these addresses, with a new key.
    pub fn issue(&self, addresses: &BTreeSet<IpAddr>) -> Result<Certified, KeyError> {
        let (key, name) = (Key::generate()?, x509::name(&[], SERVER)?);
        let issuer = AuthorityKeyIdentifier {
            key_identifier: Some(OctetString::new(self.key.id())?),
            ..Default::default()
        };
        let not_a_ca = BasicConstraints {
            ca: false,
            path_len_constraint: None,
        };
        let extensions = vec![
            not_a_ca.to_extension(&name, &[])?,
            KeyUsage(KeyUsages::DigitalSignature.into()).to_extension(&name, &[])?,
            ExtendedKeyUsage(vec![ID_KP_SERVER_AUTH]).to_extension(&name, &[])?,
            issuer.to_extension(&name, &[])?,
            x509::server_names(addresses)?.to_extension(&name, &[])?,
        ];
        Ok(Certified {
            chain: vec![sign(&self.key, name, &key, extensions)?.into()],
            key: key.into_der(),
        })
    }
}

/// RFC 5280's `TBSCertificate`. x509-cert builds its own only for RustCrypto's signers, and ours is ring.
#[derive(Sequence)]
struct ToBeSigned {
    #[asn1(context_specific = "0")]
    version: Version,
    serial_number: SerialNumber,
    algorithm: AlgorithmIdentifier,
    issuer: Name,
    validity: Validity,
    subject: Name,
    public_key: SubjectPublicKeyInfo,
    #[asn1(context_specific = "3")]
    extensions: Vec<Extension>,
}

fn sign(
    authority: &Key,
    subject: Name,
    key: &Key,
    extensions: Vec<Extension>,
) -> Result<Vec<u8>, KeyError> {
    let content = ToBeSigned {
        version: Version::V3,
        // Each key is certified once, so its ID is a unique serial number.
        serial_number: SerialNumber::new(&[&[1], &key.id()[..]].concat())?,
        algorithm: SIGNATURE_ALGORITHM,
        issuer: x509::name(&[], AUTHORITY)?,
        // A node's clock may be wrong, so the certificate is valid at any time that Linux can have.
        validity: Validity::new(SystemTime::UNIX_EPOCH.try_into()?, Time::INFINITY),
        subject,
        public_key: key.public_key_info()?,
        extensions,
    };
    authority.sign(&content.to_der()?)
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
        for name in x509::SERVER_NAMES.into_iter().chain(addresses) {
            names(name).unwrap();
        }
        assert!(issued.names_address(&parsed[1]) && !issued.names_address(&[1; 4].into()));
        assert_eq!(issued.validity().unwrap().start, std::time::UNIX_EPOCH);
        assert!(names("example.com").is_err() && names("169.254.2.2").is_err());
    }

    /// Running pods trust the stored CA, and an OS image may roll back to the release that wrote it.
    #[test]
    fn a_ca_from_release_0_1_loads_and_a_new_one_has_the_same_content() {
        let stored = Authority::parse(include_str!("fixtures/pod-ca.pem")).unwrap();
        let content = |it: &[u8]| x509::parse(it).unwrap().tbs_certificate().clone();
        let again = Authority::self_signed(stored.key).unwrap();
        assert_eq!(content(&again.certificate), content(&stored.certificate));
    }

    #[test]
    fn damage_anywhere_in_the_certificate_is_noticed() {
        let (authority, stored) = Authority::generate().unwrap();
        let key = stored.strip_prefix(&authority.certificate_pem()).unwrap();
        for at in 0..authority.certificate.len() {
            let mut damaged = authority.certificate.clone();
            damaged[at] ^= 1;
            let stored = to_pem("CERTIFICATE", &damaged) + key;
            assert!(Authority::parse(&stored).is_none(), "byte {at}");
        }
        let other = Authority::generate().unwrap().0.certificate_pem();
        assert!(Authority::parse(&(other + key)).is_none());
    }
}
