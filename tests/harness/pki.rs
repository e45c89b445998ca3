//! A cluster's certificate authority, on top of the `openssl` command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde_json::{Value, json};

use super::{process, scratch};

pub const EC_KEY: &str = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256";
const SIGN: &str = "x509 -req -in csr -extfile ext -CA ca.crt -CAkey ca.key -CAcreateserial";

#[derive(Clone)]
pub struct Credential {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub authority: PathBuf,
}

pub struct Authority(Credential);

/// Runs `openssl` in a directory. The subject, which may hold spaces, comes apart.
fn openssl(directory: &Path, words: &str, subject: Option<&str>) {
    run(directory, &format!("openssl {words}"), subject);
}

fn run(directory: &Path, line: &str, subject: Option<&str>) {
    let (program, words) = line.split_once(' ').unwrap();
    let mut command = Command::new(program);
    command.current_dir(directory).args(words.split(' '));
    process::output(command.args(subject.into_iter().flat_map(|name| ["-subj", name])));
}

#[expect(
    deprecated,
    reason = "ring is the only provider that the package links"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

impl Authority {
    pub fn generate() -> Self {
        let directory = scratch::directory();
        openssl(&directory, &format!("{EC_KEY} -out key"), None);
        openssl(
            &directory,
            "req -x509 -key key -days 2 -out crt",
            Some("/CN=kubernetes"),
        );
        Self(Credential {
            certificate: directory.join("crt"),
            key: directory.join("key"),
            authority: directory.join("crt"),
        })
    }

    /// One that exists already.
    pub fn at(certificate: PathBuf, key: PathBuf) -> Self {
        Self(Credential {
            authority: certificate.clone(),
            certificate,
            key,
        })
    }

    pub fn own(&self) -> &Credential {
        &self.0
    }

    /// A certificate for a day, which begins at an offset such as `-2d`.
    pub fn issue_at(&self, subject: &str, offset: &str) -> Credential {
        let credential = self.issue(subject);
        let sign = format!("faketime -f {offset} openssl {SIGN} -days 1 -out crt");
        run(credential.key.parent().unwrap(), &sign, None);
        credential
    }

    /// A certificate for a client, or for a server on loopback.
    pub fn issue(&self, subject: &str) -> Credential {
        self.issue_with(subject, EC_KEY, 1)
    }

    /// `keygen` is the `openssl` command that makes the key, less its `-out`.
    pub fn issue_with(&self, subject: &str, keygen: &str, days: u32) -> Credential {
        let directory = scratch::directory();
        let (command, options) = keygen.split_once(' ').unwrap();
        openssl(&directory, &format!("{command} -out key {options}"), None);
        openssl(&directory, "req -new -key key -out csr", Some(subject));
        fs::write(
            directory.join("ext"),
            "subjectAltName=IP:127.0.0.1,DNS:localhost",
        )
        .unwrap();
        fs::copy(&self.0.certificate, directory.join("ca.crt")).unwrap();
        fs::copy(&self.0.key, directory.join("ca.key")).unwrap();
        openssl(&directory, &format!("{SIGN} -days {days} -out crt"), None);
        Credential {
            certificate: directory.join("crt"),
            key: directory.join("key"),
            authority: directory.join("ca.crt"),
        }
    }
}

impl Credential {
    pub fn kubeconfig(&self, server: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": self.authority}}],
            "users": [{"name": "test", "user": {"client-certificate": self.certificate, "client-key": self.key}}],
        })
    }

    /// Lays it out under a root directory as yurthub does. `stem` begins the files' names.
    pub fn install_as_yurthub(&self, root: &Path, stem: &str) {
        let pki = root.join("pki");
        fs::create_dir_all(&pki).unwrap();
        fs::copy(&self.authority, pki.join("ca.crt")).unwrap();
        let dated = pki.join(format!("{stem}-2020-01-02-03-04-05.pem"));
        let both = [&self.certificate, &self.key].map(|file| fs::read(file).unwrap());
        fs::write(&dated, both.concat()).unwrap();
        let current = pki.join(format!("{stem}-current.pem"));
        let _ = fs::remove_file(&current);
        std::os::unix::fs::symlink(dated, current).unwrap();
    }

    pub fn client_tls(&self) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(&self.authority).unwrap())
            .unwrap();
        let (chain, key) = self.load();
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        Arc::new(config.with_client_auth_cert(chain, key).unwrap())
    }

    pub fn server_tls(&self) -> Arc<ServerConfig> {
        let (chain, key) = self.load();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        Arc::new(config.with_single_cert(chain, key).unwrap())
    }

    fn load(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let certificate = CertificateDer::from_pem_file(&self.certificate).unwrap();
        (
            vec![certificate],
            PrivateKeyDer::from_pem_file(&self.key).unwrap(),
        )
    }
}
