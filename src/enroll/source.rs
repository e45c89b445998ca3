//! Finds the node's credentials among its files.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::pki::{CertKind, Issued, Pki};
use super::{Mode, Settings};
use crate::certs::{self, Certified, Credentials, Roots};
use crate::config::{CredentialError, Kubeconfig, Plugin, node_name};
use crate::host::{files, k0s};

/// yurthub reads these, whatever kubelet's kubeconfig says.
const KUBEADM_CA: &str = "/etc/kubernetes/pki/ca.crt";
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// Which cluster the agent talks to, and as which node. A change to it restarts the agent.
#[derive(Clone, Default, PartialEq)]
pub struct ClusterConfig {
    pub servers: Vec<String>,
    pub tls_server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub node: Option<String>,
}

pub struct ReadError {
    pub cause: String,
    /// A file does not exist, as before and during `kubeadm join`.
    pub absent: bool,
}

/// What the node holds now, which decides whether to ask for a certificate.
#[derive(Clone, Default, PartialEq)]
pub struct HeldCerts {
    pub roots: Roots,
    /// The agent's own certificate, if that is the one in use.
    pub own: Option<Certified>,
    /// The first line to store a new certificate with. It is `None` if the node uses no client certificate.
    pub label: Option<String>,
}

pub struct Loaded {
    pub cluster: ClusterConfig,
    pub credentials: Result<Credentials, ReadError>,
    pub held: HeldCerts,
    /// The exec plugin that supplies the token or the client certificate.
    pub plugin: Option<Plugin>,
}

/// `unsaved` is a new certificate that could not be written to disk yet.
pub fn read(settings: &Settings, unsaved: Option<&Issued>) -> Loaded {
    let pki = Pki::of(settings);
    let mut cluster = ClusterConfig {
        servers: settings.servers.clone(),
        node: settings.node.clone(),
        ..ClusterConfig::default()
    };
    let (mut held, mut plugin) = (HeldCerts::default(), None);
    let mut credentials = Err(ReadError {
        cause: format!(
            "{} holds no certificate of this node",
            pki.current(CertKind::Client).display()
        ),
        absent: true,
    });
    match settings.mode {
        Mode::KubeletCertificate => {
            credentials = kubelets(settings, &mut cluster).and_then(|mut kubeconfig| {
                let credentials = kubeconfig.credentials();
                plugin = kubeconfig.plugin.take();
                held.roots = kubeconfig.roots().unwrap_or_default();
                // A stand-in is for one certificate of kubelet's, and so ends when kubelet renews that.
                let client = credentials.iter().flat_map(|found| &found.client).next();
                let print = certs::sha256(client.map_or(&[], Certified::leaf));
                held.label = kubeconfig.has_certificate().then(|| format!("In place of {print}\n"));
                credentials.map_err(|cause| ReadError {
                    absent: matches!(&cause, CredentialError::Read { cause, .. } if cause.kind() == ErrorKind::NotFound),
                    cause: cause.to_string(),
                })
            });
        }
        Mode::Token => {
            let load = |path: &Path| Kubeconfig::load(path, None).ok();
            let own = load(&pki.kubeconfig());
            let files = Kubeconfig::of_files(pki.authority(), pki.current(CertKind::Client));
            let roots = files.roots().ok();
            let roots = roots.or_else(|| own.as_ref()?.roots().ok());
            held.roots = roots.unwrap_or_default();
            held.label = Some(String::new());
            let bootstrap = || load(settings.bootstrap.file.as_ref()?);
            if let Some(kubeconfig) = own.or_else(bootstrap) {
                cluster.follow(&kubeconfig);
            }
        }
    }
    if let Some(issued) = unsaved.filter(|_| held.roots.is_empty()) {
        held.roots.clone_from(&issued.roots);
    }
    let pem = match unsaved {
        Some(issued) => Some(issued.pem.clone()),
        None => fs::read_to_string(pki.current(CertKind::of(settings.mode))).ok(),
    };
    let is_labelled = |pem: &String| held.label.as_ref().is_some_and(|it| pem.starts_with(it));
    let any_name = settings.mode != Mode::Token || settings.node.is_none();
    held.own = (pem.filter(is_labelled))
        .and_then(|pem| Certified::parse(&pem).ok())
        .filter(|own| !held.roots.is_empty() && (any_name || node_of(own) == settings.node));
    if held.own.is_some() {
        credentials = Ok(Credentials {
            roots: held.roots.clone(),
            client: held.own.clone(),
            token: None,
        });
    }
    let client = credentials.iter().flat_map(|found| &found.client).next();
    cluster.node = client.and_then(node_of).or(cluster.node);
    Loaded {
        cluster,
        credentials,
        held,
        plugin,
    }
}

/// The name that the node's certificate gives it. If that cannot be read just now, the `stored`
/// one stands for it. The agent's own certificate counts only on the node that it has worked for:
/// a box may also be told to join under another name.
pub fn certified_node(settings: &Settings, stored: Option<&str>) -> Option<String> {
    if settings.mode == Mode::Token {
        let pem = files::read(&Pki::of(settings).current(CertKind::Client)).transpose()?;
        let own = pem.ok().and_then(|pem| String::from_utf8(pem).ok());
        let own = own.and_then(|pem| Certified::parse(&pem).ok());
        let is_its = own.is_none_or(|own| node_of(&own).as_deref() == stored);
        return stored.filter(|_| is_its).map(String::from);
    }
    match read(settings, None).credentials {
        Ok(credentials) => node_of(&credentials.client?),
        Err(_) => stored.map(String::from),
    }
}

fn kubelets(settings: &Settings, cluster: &mut ClusterConfig) -> Result<Kubeconfig, ReadError> {
    let path = &k0s::direct(&settings.kubeconfig);
    let loaded = Kubeconfig::load(path, settings.context.as_deref());
    if let Ok(kubeconfig) = &loaded {
        cluster.follow(kubeconfig);
    }
    if settings.as_yurthub && settings.may_wait && !cluster.servers.is_empty() {
        let files = Kubeconfig::of_files(KUBEADM_CA.into(), KUBELET_CERTIFICATE.into());
        if loaded.is_err() || files.credentials().is_ok() {
            return Ok(files);
        }
    }
    loaded.map_err(|cause| ReadError {
        cause: cause.to_string(),
        absent: matches!(path.try_exists(), Ok(false)),
    })
}

impl ClusterConfig {
    /// As a kubeconfig describes a cluster, and as an exec plugin is told of one.
    pub fn to_json(&self, server: Value, roots: &Roots) -> Value {
        json!({
            "server": server,
            "tls-server-name": self.tls_server_name,
            "proxy-url": self.proxy_url,
            "certificate-authority-data": BASE64_STANDARD.encode(certs::bundle(roots)),
        })
    }

    fn follow(&mut self, kubeconfig: &Kubeconfig) {
        if self.servers.is_empty() {
            self.servers.push(kubeconfig.server.clone());
        }
        self.tls_server_name.clone_from(&kubeconfig.tls_server_name);
        self.proxy_url.clone_from(&kubeconfig.proxy_url);
    }
}

fn node_of(certificate: &Certified) -> Option<String> {
    node_name(certificate.common_name()?.strip_prefix("system:node:")?).ok()
}
