//! PEM, and the X.509 in it.

use rustls::RootCertStore;

use super::der::{self, Attribute, SEQUENCE, value};
use super::{Authority, Certified, bundle, certificates, key_hash, private_key, sha256, x509};
use crate::fuzz::Check;

impl Check {
    pub fn pem(input: &[u8]) {
        let text = String::from_utf8_lossy(input);
        if let Ok(found) = certificates(&text) {
            assert_eq!(certificates(&bundle(&found)).as_ref(), Ok(&found));
            found.iter().for_each(|each| read_certificate(each));
        }
        if let Ok(key) = private_key(&text) {
            let again = private_key(&der::pem("PRIVATE KEY", key.secret_der()));
            assert_eq!(again, Ok(key));
        }
        if let Ok(pair) = Certified::parse(&text) {
            let _ = pair.names_address(&[127, 0, 0, 1].into());
        }
        let _ = Authority::parse(&text);
    }

    pub fn der(input: &[u8]) {
        read_certificate(input);
        let _ = private_key(&der::pem("PRIVATE KEY", input));

        // What our writer writes, at any length, our reader reads.
        let (name, empty) = (String::from_utf8_lossy(input), value(SEQUENCE, &[]));
        let subject = value(SEQUENCE, &[&Attribute::CommonName.with(&name)]);
        let key = value(SEQUENCE, &[input]);
        let signed = value(SEQUENCE, &[&empty.repeat(4), &subject, &key]);
        let written = der::seal(&signed, input);
        assert_eq!(x509::attributes(&written, Attribute::CommonName), [&*name]);
        assert_eq!(x509::key_and_rest(&written), Some((&key[..], &[][..])));
        assert_eq!(x509::signed_part(&written), Some((&signed[..], input)));
    }
}

fn read_certificate(certificate: &[u8]) {
    let _ = x509::signed_part(certificate);
    let _ = x509::attributes(certificate, Attribute::Organization);
    if let Some(validity) = x509::validity(certificate) {
        // This panics outside the years 1970 to 9999.
        for moment in [validity.start, validity.end] {
            let _ = humantime::format_rfc3339_seconds(moment).to_string();
        }
    }
    // A pin must be compared with the key that rustls goes on to trust.
    let (hash, mut trusted) = (key_hash(certificate), RootCertStore::empty());
    if trusted.add(certificate.into()).is_ok() && hash.is_some() {
        let key = value(SEQUENCE, &[&trusted.roots[0].subject_public_key_info]);
        assert_eq!(hash, Some(sha256(&key)));
    }
}
