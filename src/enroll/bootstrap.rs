//! The credentials with which a node asks for its first certificate, or for one after an expiry.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Mode;
use super::discovery::{self, JoinToken, Pin};
use super::manager::{CertificateManager, Warning};
use super::pki::Pki;
use super::source::{ClusterConfig, HeldCerts};
use crate::certs::{self, Credentials, Roots};
use crate::config::Kubeconfig;
use crate::host::blocking;

/// The cluster signs for a new token within moments.
const SIGNING_PAUSES: [u64; 3] = [500, 1000, 2000];

pub struct Bootstrap {
    pub file: Option<PathBuf>,
    pub token: Option<JoinToken>,
    pub pins: Vec<Pin>,
    /// Without pins, a server that knows the token is trusted.
    pub unpinned: bool,
    pub organizations: Vec<String>,
}

pub enum Source {
    File(PathBuf),
    Flag(JoinToken),
}

impl Bootstrap {
    /// Refuses flags with which a node that has nothing yet would wait for ever.
    pub(super) fn could_join(
        &self,
        cluster: &ClusterConfig,
        held: &HeldCerts,
    ) -> Result<(), &'static str> {
        match self.file {
            None if cluster.servers.is_empty() => Err("--join-token needs --server-addr"),
            None if held.roots.is_empty() && self.pins.is_empty() && !self.unpinned => {
                Err(discovery::NO_PIN)
            }
            _ => Ok(()),
        }
    }
}

impl CertificateManager {
    /// A token that was posted to `/v1/token` is the newest, so it comes first.
    pub(super) fn bootstrap_sources(&self) -> Vec<Source> {
        let (Bootstrap { file, token, .. }, pki) =
            (&self.settings.bootstrap, Pki::of(&self.settings));
        let file = file.clone().filter(|file| *file != pki.bootstrap());
        let files = [pki.bootstrap()].into_iter().chain(file).map(Source::File);
        files.chain(token.clone().map(Source::Flag)).collect()
    }

    /// Returns `None` if the source has no credentials. In an `outage`, they count only if they bring a CA
    /// that the node lacks, since no others would get further than the node's own.
    pub(super) async fn bootstrap_credentials(
        self: &Arc<Self>,
        source: Source,
        held: &HeldCerts,
        outage: bool,
    ) -> Result<Option<Credentials>, Warning> {
        let path = match source {
            Source::File(path) => path,
            Source::Flag(_) if outage => return Ok(None),
            Source::Flag(token) => {
                let roots = discovery::roots(self, &token, &held.roots).await;
                let roots = roots.map_err(|cause| {
                    let fix =
                        "check --server-addr, --join-token and --discovery-token-ca-cert-hash";
                    Warning::new(format!("cannot join with --join-token: {cause}"), fix)
                })?;
                // yurthub starts from that file, and without it needs a token that is still valid.
                if self.settings.as_yurthub && held.roots.is_empty() {
                    let _ = self.store_token(roots.clone(), token.whole()).await;
                }
                return Ok(Some(Credentials {
                    roots,
                    client: None,
                    token: certs::bearer(&token.whole()),
                }));
            }
        };
        let read = move || {
            let kubeconfig = Kubeconfig::load(&path, None).map_err(|cause| cause.to_string());
            let read =
                kubeconfig.and_then(|found| found.credentials().map_err(|cause| cause.to_string()));
            path.exists().then_some(read).transpose()
        };
        let credentials = blocking(read).await;
        let knows_more = |credentials: &Credentials| {
            let mut roots = credentials.roots.iter();
            self.settings.mode == Mode::Token && roots.any(|root| !held.roots.contains(root))
        };
        let credentials = credentials.map_err(Warning::needs_token)?;
        Ok(credentials.filter(|credentials| !outage || knows_more(credentials)))
    }

    /// Returns once `--bootstrap-file` has come, gone or changed.
    pub(super) async fn bootstrap_file_changes(&self, interval: Duration) {
        let Some(file) = &self.settings.bootstrap.file else {
            return std::future::pending().await;
        };
        let content = || {
            let file = file.clone();
            blocking(|| std::fs::read(file).ok())
        };
        let before = content().await;
        while content().await == before {
            sleep(interval).await;
        }
    }

    /// Keeps a bootstrap token for when it is needed, which may be now.
    pub async fn take_token(self: &Arc<Self>, token: &str) -> Result<(), String> {
        let mut roots = self.held.borrow().roots.clone();
        match self.settings.mode {
            // yurthub takes any token here, offline too, so this one is not tried until it is needed.
            Mode::KubeletCertificate if roots.is_empty() || certs::bearer(token).is_none() => {
                return Ok(());
            }
            Mode::KubeletCertificate => {}
            Mode::Token => {
                let token = JoinToken::parse(token)?;
                let mut found = discovery::roots(self, &token, &roots).await;
                for pause in SIGNING_PAUSES {
                    if matches!(found, Err(discovery::Error::Unsigned(_))) {
                        sleep(Duration::from_millis(pause)).await;
                        found = discovery::roots(self, &token, &roots).await;
                    }
                }
                roots = found.map_err(|cause| cause.to_string())?;
            }
        }
        self.store_token(roots, token.trim().into()).await?;
        self.retry.notify_one();
        Ok(())
    }

    async fn store_token(self: &Arc<Self>, roots: Roots, token: String) -> Result<(), String> {
        let certificates = self.clone();
        let store = move || {
            Pki::of(&certificates.settings).store_token(&certificates.cluster, &roots, &token)
        };
        let stored = blocking(store).await;
        stored.map_err(|cause| format!("cannot store it under --root-dir: {cause}"))
    }
}
