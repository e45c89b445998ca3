//! The few pieces of DER that certificates and requests for them are written with.

use std::collections::BTreeSet;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};

/// What pods call the API server.
pub const NAMES: [&str; 4] = [
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const SEQUENCE: u8 = 0x30;
pub const SET: u8 = 0x31;
pub const DNS_NAME: u8 = 0x82;
const IP_ADDRESS: u8 = 0x87;

// Whole values.
pub const TRUE: &[u8] = b"\x01\x01\xff";
pub const ECDSA_WITH_SHA256: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";

/// The last arc of each one's identifier, under 2.5.4.
#[derive(Clone, Copy)]
pub enum Attribute {
    CommonName = 3,
    Organization = 10,
}

impl Attribute {
    pub fn id(self) -> [u8; 3] {
        [0x55, 4, self as u8]
    }

    pub fn with(self, text: &str) -> Vec<u8> {
        let (id, text) = (value(0x06, &[&self.id()]), value(0x0c, &[text.as_bytes()]));
        value(SET, &[&value(SEQUENCE, &[&id, &text])])
    }
}

/// The last arc of each one's identifier, under 2.5.29.
#[derive(Clone, Copy)]
pub enum Extension {
    SubjectKeyId = 14,
    KeyUsage = 15,
    SubjectAltName = 17,
    BasicConstraints = 19,
    NameConstraints = 30,
    AuthorityKeyId = 35,
    ExtendedKeyUsage = 37,
}

impl Extension {
    pub fn with(self, content: &[u8]) -> Vec<u8> {
        // Not the name constraints: a library that does not know them would refuse the whole bundle.
        let critical = matches!(self, Self::KeyUsage | Self::BasicConstraints);
        let id = [0x06, 3, 0x55, 0x1d, self as u8];
        let critical = if critical { TRUE } else { &[] };
        value(SEQUENCE, &[&id, critical, &value(OCTET_STRING, &[content])])
    }
}

pub fn address(address: &IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => value(IP_ADDRESS, &[&address.octets()]),
        IpAddr::V6(address) => value(IP_ADDRESS, &[&address.octets()]),
    }
}

/// The extension that names the API server, and these addresses.
pub fn alternative_names(addresses: &BTreeSet<IpAddr>) -> Vec<u8> {
    let names = NAMES.map(|name| value(DNS_NAME, &[name.as_bytes()]));
    let addresses: Vec<u8> = addresses.iter().flat_map(address).collect();
    Extension::SubjectAltName.with(&value(SEQUENCE, &[&names.concat(), &addresses]))
}

pub fn seal(signed: &[u8], signature: &[u8]) -> Vec<u8> {
    let signature = value(BIT_STRING, &[&[0], signature]);
    value(SEQUENCE, &[signed, ECDSA_WITH_SHA256, &signature])
}

pub fn value(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = content.len().to_be_bytes();
    let digits = &length[content.len().leading_zeros() as usize / 8..];
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], &content[..]].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], digits, &content].concat(),
    }
}

pub fn pem(label: &str, der: &[u8]) -> String {
    let lines = der
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n");
    let lines: String = lines.collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}
