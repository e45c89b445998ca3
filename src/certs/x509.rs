//! Reads the fields of a certificate that the agent needs, and builds the parts that its own
//! certificates and requests share.

use std::collections::BTreeSet;
use std::net::IpAddr;

use der::asn1::{Any, Ia5String, ObjectIdentifier};
use der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use der::{Decode, Tag};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::name::{Name, RdnSequence};

/// What pods call the API server.
pub const SERVER_NAMES: [&str; 4] = [
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

/// The `Raw` profile accepts an overlong serial number, as the API server does.
pub fn parse(certificate: &[u8]) -> Option<CertificateInner<Raw>> {
    CertificateInner::from_der(certificate).ok()
}

/// The values that one attribute has in a certificate's subject.
pub fn subject_values(certificate: &[u8], attribute: ObjectIdentifier) -> Vec<String> {
    let parsed = parse(certificate);
    let subject = (parsed.iter()).flat_map(|parsed| parsed.tbs_certificate().subject().iter());
    subject
        .filter(|found| found.oid == attribute)
        .filter_map(|found| String::from_utf8(found.value.value().into()).ok())
        .collect()
}

pub fn name(organizations: &[String], common_name: &str) -> der::Result<Name> {
    let organizations = organizations.iter().map(|it| (ORGANIZATION_NAME, &**it));
    let mut name = RdnSequence::default();
    for (oid, text) in organizations.chain([(COMMON_NAME, common_name)]) {
        let value = Any::new(Tag::Utf8String, text.as_bytes())?;
        name.push(vec![AttributeTypeAndValue { oid, value }].try_into()?);
    }
    Ok(Name::hazmat_from_rdn_sequence(name))
}

/// The API server's DNS names, followed by these addresses.
pub fn server_names(addresses: &BTreeSet<IpAddr>) -> der::Result<SubjectAltName> {
    let names = SERVER_NAMES.map(|name| Ia5String::new(name).map(GeneralName::DnsName));
    let addresses = addresses.iter().map(|&address| Ok(address.into()));
    let all: der::Result<_> = names.into_iter().chain(addresses).collect();
    all.map(SubjectAltName)
}
