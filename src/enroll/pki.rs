//! The agent's own certificates on disk. They are laid out as yurthub's, so that each can take over
//! from the other.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::source::ClusterConfig;
use super::{Mode, Settings};
use crate::certs::{self, Roots};
use crate::config::Kubeconfig;
use crate::host::files;

#[derive(Clone, Copy, PartialEq)]
pub enum CertKind {
    Client,
    /// Replaces a certificate of kubelet's that the server no longer accepts.
    StandIn,
    Serving,
}

impl CertKind {
    pub fn of(mode: Mode) -> Self {
        match mode {
            Mode::KubeletCertificate => Self::StandIn,
            Mode::Token => Self::Client,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Client => "yurthub",
            Self::StandIn => "stand-in",
            Self::Serving => "yurthub-server",
        }
    }
}

/// A new client certificate with its key.
#[derive(Clone, PartialEq)]
pub struct Issued {
    pub pem: String,
    /// The CAs that the server was verified with.
    pub roots: Roots,
}

pub struct Pki<'a>(&'a Path);

impl<'a> Pki<'a> {
    pub fn of(settings: &'a Settings) -> Self {
        Self(&settings.root_dir)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("yurthub.conf")
    }

    pub fn bootstrap(&self) -> PathBuf {
        self.0.join("bootstrap-hub.conf")
    }

    pub fn authority(&self) -> PathBuf {
        self.directory().join("ca.crt")
    }

    pub fn current(&self, kind: CertKind) -> PathBuf {
        self.directory()
            .join(format!("{}-current.pem", kind.name()))
    }

    fn directory(&self) -> PathBuf {
        self.0.join("pki")
    }

    fn prepare(&self) -> io::Result<()> {
        files::make_directory(&self.directory())?;
        files::sync_directory(self.0)
    }

    /// Stores a certificate behind a symlink, since client-go's certificate store replaces only symlinks.
    pub fn store(&self, kind: CertKind, pem: &str) -> io::Result<()> {
        self.prepare()?;
        let (directory, current) = (self.directory(), self.current(kind));
        let hash = certs::sha256(pem.as_bytes());
        let name = format!("{}-{}.pem", kind.name(), &hash[..16]);
        files::replace(&directory.join(&name), pem.as_bytes())?;
        let previous = fs::read_link(&current);
        let staged = current.with_added_extension("new");
        let _ = fs::remove_file(&staged);
        symlink(&name, &staged)?;
        fs::rename(staged, current)?;
        files::sync_directory(&directory)?;
        // Only the file name is used, so that nothing outside this directory is ever removed.
        let previous = previous.iter().find_map(|path| path.file_name());
        if let Some(previous) = previous.filter(|previous| **previous != *name) {
            let _ = fs::remove_file(directory.join(previous));
        }
        Ok(())
    }

    /// The certificate comes last, so that one is never there without the rest.
    pub fn store_client(
        &self,
        mode: Mode,
        cluster: &ClusterConfig,
        issued: &Issued,
    ) -> io::Result<()> {
        if mode == Mode::Token {
            self.prepare()?;
            let current = std::path::absolute(self.current(CertKind::Client))?;
            // Fail if the CA file cannot be read, since it may hold roots that are known nowhere else.
            files::read(&self.authority())?;
            let known = Kubeconfig::of_files(self.authority(), current.clone()).roots();
            let known = known.unwrap_or_default();
            if !issued.roots.iter().all(|root| known.contains(root)) {
                files::replace(&self.authority(), certs::bundle(&issued.roots).as_bytes())?;
            }
            let current = current.to_string_lossy();
            let user = json!({"client-certificate": current, "client-key": current});
            let content = kubeconfig(cluster, &issued.roots, user);
            files::replace(&self.kubeconfig(), &content)?;
        }
        self.store(CertKind::of(mode), &issued.pem)
    }

    pub fn store_token(
        &self,
        cluster: &ClusterConfig,
        roots: &Roots,
        token: &str,
    ) -> io::Result<()> {
        self.prepare()?;
        let user = json!({"token": token});
        files::replace(&self.bootstrap(), &kubeconfig(cluster, roots, user))
    }
}

fn kubeconfig(cluster: &ClusterConfig, roots: &Roots, user: Value) -> Vec<u8> {
    let server = cluster.servers.first().map_or("", |server| server.trim());
    let server = match server.contains("://") {
        true => server.into(),
        false => format!("https://{server}"),
    };
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kubernetes", "cluster": cluster.to_json(server.into(), roots)}],
        "users": [{"name": "node", "user": user}],
        "contexts": [{"name": "node", "context": {"cluster": "kubernetes", "user": "node"}}],
        "current-context": "node",
    });
    format!("{kubeconfig:#}\n").into()
}
