//! Reads the credentials that a kubeconfig holds, or names the files of.

use std::path::{Path, PathBuf};
use std::{fs, io};

use hyper::header::HeaderValue;

use super::{EntryError, Fields, decode_text, yaml};
use crate::certs::{self, Certified, PemError};

/// Why the credentials that a kubeconfig names cannot be used just now.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("cannot read {origin}: {cause}")]
    Read { origin: String, cause: io::Error },
    #[error("cannot decode {origin}: it is not base64")]
    Decode { origin: String },
    #[error("cannot use {origin}: {cause}")]
    Pem { origin: String, cause: PemError },
    #[error("cannot use {origin}: a token must be one word of printable ASCII")]
    Token { origin: String },
}

pub fn read_pair(certificate: &Source, key: &Source) -> Result<Certified, CredentialError> {
    let certificate_pem = certificate.read()?;
    let chain = certs::certificates(&certificate_pem).map_err(|e| certificate.unusable(e))?;
    // Two reads of one file could fall on either side of a rotation.
    let key_pem = if key.location == certificate.location {
        certificate_pem
    } else {
        key.read()?
    };
    certs::private_key(&key_pem)
        .and_then(|der| Certified::new(chain, der))
        .map_err(|cause| key.unusable(cause))
}

pub fn read_token(source: &Source) -> Result<HeaderValue, CredentialError> {
    certs::bearer(&source.read()?).ok_or_else(|| CredentialError::Token {
        origin: source.origin(),
    })
}

/// Where one credential is kept, and the field that said so.
pub struct Source {
    field: &'static str,
    pub location: Location,
}

#[derive(PartialEq)]
pub enum Location {
    File(PathBuf),
    Base64(String),
    Literal(String),
}

/// A pair of alternative fields, such as `client-key` and `client-key-data`.
pub(super) struct PathOrData {
    field: &'static str,
    path: Option<String>,
    pub data: Option<String>,
}

impl PathOrData {
    pub fn read(fields: &mut Fields, field: &'static str) -> Result<Self, yaml::Error> {
        let path = fields.text(field)?;
        let data = fields.text(&format!("{field}-data"))?;
        Ok(Self { field, path, data })
    }

    pub fn check(self, directory: &Path) -> Result<Option<Source>, EntryError> {
        let location = match (self.path, self.data) {
            (Some(_), Some(_)) => return Err(EntryError::Both(self.field)),
            (Some(path), None) => Location::File(directory.join(path)),
            (None, Some(data)) => Location::Base64(data),
            (None, None) => return Ok(None),
        };
        Ok(Some(Source::new(self.field, location)))
    }
}

impl Source {
    pub fn new(field: &'static str, location: Location) -> Self {
        Self { field, location }
    }

    pub fn read(&self) -> Result<String, CredentialError> {
        let origin = self.origin();
        let bytes = match &self.location {
            Location::File(path) => {
                fs::read(path).map_err(|cause| CredentialError::Read { origin, cause })?
            }
            Location::Base64(data) => {
                certs::decode_base64(data).ok_or(CredentialError::Decode { origin })?
            }
            Location::Literal(text) => return Ok(text.clone()),
        };
        Ok(decode_text(&bytes))
    }

    fn origin(&self) -> String {
        let field = self.field;
        match &self.location {
            Location::File(path) if is_pasted_content(path) => {
                format!("{field}, which takes a path and seems to hold the content itself")
            }
            Location::File(path) => format!("{field} {}", path.display()),
            Location::Base64(_) => format!("{field}-data"),
            Location::Literal(_) => field.to_owned(),
        }
    }

    pub fn unusable(&self, cause: PemError) -> CredentialError {
        let origin = self.origin();
        CredentialError::Pem { origin, cause }
    }
}

/// A key or token under `client-key` or `tokenFile` must not be logged as a missing file's name.
fn is_pasted_content(path: &Path) -> bool {
    // How PEM, base64 of PEM, and a JSON web token begin.
    let path = path.to_string_lossy();
    ["-----BEGIN", "LS0tLS1CRUdJT", "/eyJ"]
        .iter()
        .any(|start| path.contains(start))
}
