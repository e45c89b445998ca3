//! PEM, and the X.509 in it.

use der::Encode;
use der::oid::db::rfc4519::ORGANIZATION_NAME;

use super::{
    Authority, Certified, bundle, certificates, key_hash, private_key, sha256, to_pem, x509,
};
use crate::fuzz::Check;

impl Check {
    pub fn pem(input: &[u8]) {
        let text = String::from_utf8_lossy(input);
        if let Ok(found) = certificates(&text) {
            assert_eq!(certificates(&bundle(&found)).as_ref(), Ok(&found));
            found.iter().for_each(|each| read_certificate(each));
        }
        if let Ok(key) = private_key(&text) {
            let again = private_key(&to_pem("PRIVATE KEY", key.secret_der()));
            assert_eq!(again, Ok(key));
        }
        if let Ok(pair) = Certified::parse(&text) {
            let _ = pair.names_address(&[127, 0, 0, 1].into());
        }
        let _ = Authority::parse(&text);
    }

    pub fn der(input: &[u8]) {
        read_certificate(input);
        let _ = private_key(&to_pem("PRIVATE KEY", input));
    }
}

fn read_certificate(certificate: &[u8]) {
    let _ = x509::subject_values(certificate, ORGANIZATION_NAME);
    let hash = key_hash(certificate);
    let Some(parsed) = x509::parse(certificate) else {
        return;
    };
    let content = parsed.tbs_certificate();
    // This panics outside the years 1970 to 9999.
    for moment in [content.validity().not_before, content.validity().not_after] {
        let _ = humantime::format_rfc3339_seconds(moment.into()).to_string();
    }
    // rustls and x509-cert must agree on which key a pin is compared with.
    if let (Some(hash), Ok(key)) = (hash, content.subject_public_key_info().to_der()) {
        assert_eq!(hash, sha256(&key));
    }
}
