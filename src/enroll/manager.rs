//! The state that the certificate tasks share, and their warnings for the operator.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::pki::{Issued, Pki};
use super::renewal::Schedule;
use super::source::{self, ClusterConfig, HeldCerts, Loaded};
use super::{Mode, Settings, client};
use crate::cache::Cache;
use crate::certs::{Certified, Subject};
use crate::config::Configuration;
use crate::host::blocking;
use crate::telemetry::text::timestamp;
use crate::upstream::{Credential, Upstream};

const NEW_TOKEN: &str = r#"make a token with `kubeadm token create`, and as root on this node run: curl -d '{"jointoken":"TOKEN"}' http://127.0.0.1:10267/v1/token"#;

#[derive(Clone, Copy)]
pub enum Concern {
    Files,
    Saving,
    Client,
    Serving,
}

#[derive(Clone, PartialEq)]
pub struct Warning {
    pub problem: String,
    pub fix: String,
}

impl Warning {
    pub(super) fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            problem: problem.into(),
            fix: fix.into(),
        }
    }

    pub(super) fn unusable(cause: String) -> Self {
        Self::new(cause, "restore the file, or join the node anew")
    }

    pub(super) fn needs_token(problem: impl Into<String>) -> Self {
        Self::new(problem, NEW_TOKEN)
    }

    pub(super) fn unsaved(cause: std::io::Error) -> Self {
        Self::new(
            format!("a new certificate is only in memory, since it cannot be stored: {cause}"),
            "free or repair the disk under --root-dir",
        )
    }
}

pub struct CertificateManager {
    pub upstream: Arc<Upstream>,
    pub(super) settings: Settings,
    /// Empty while the agent waits for kubelet to join.
    pub node: String,
    pub(super) cluster: ClusterConfig,
    pub(super) held: watch::Sender<HeldCerts>,
    /// Triggers a read of the credential files.
    pub(super) reread: Notify,
    /// Fires when there may be a new bootstrap credential.
    pub(super) retry: Notify,
    /// The cluster-signed certificate that pods are shown.
    pub(super) serving: watch::Sender<Option<Certified>>,
    unsaved: Mutex<Option<Issued>>,
    /// Indexed by [`Concern`].
    warnings: Mutex<[Option<Warning>; 4]>,
}

impl CertificateManager {
    pub(super) fn new(
        settings: Settings,
        node: String,
        cluster: ClusterConfig,
        held: HeldCerts,
        upstream: Arc<Upstream>,
    ) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            settings,
            node,
            cluster,
            held: watch::Sender::new(held),
            reread: Notify::new(),
            retry: Notify::new(),
            serving: watch::Sender::new(None),
            unsaved: Mutex::default(),
            warnings: Mutex::default(),
        })
    }

    /// From now on, asks for a client certificate whenever one is needed.
    pub fn start_rotation(self: &Arc<Self>, cache: Option<Arc<Cache>>) {
        if !self.node.is_empty() {
            let schedule = Schedule::new(&self.node, cache);
            tokio::spawn(client::run(self.clone(), schedule));
        }
    }

    pub fn configuration(&self) -> &Arc<Configuration> {
        &self.settings.configuration
    }

    pub fn serving_expiry(&self) -> Option<SystemTime> {
        Some(self.serving.borrow().as_ref()?.validity()?.end)
    }

    /// What a client certificate for this node says.
    pub(super) fn subject(&self, organizations: &[&str]) -> Subject {
        Subject {
            common_name: format!("system:node:{}", self.node),
            organizations: organizations.iter().map(|&name| name.into()).collect(),
            addresses: Default::default(),
        }
    }

    /// The server answers, and does not take the node's credentials.
    pub(super) fn is_refused(&self) -> bool {
        let link = self.upstream.link();
        link.is_up() && !link.serves(&Credential::Node)
    }

    /// Whether a bootstrap file is about to be used. `yurtadm renew certificate` removes it as soon
    /// as the agent says that it is ready.
    pub async fn needs_bootstrap_file(&self) -> bool {
        let file = self.settings.bootstrap.file.clone();
        let wanted = self.settings.mode == Mode::Token && self.is_refused();
        let Some(file) = file.filter(|_| wanted) else {
            return false;
        };
        blocking(move || file.exists()).await
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings = self.warnings.lock().clone();
        if self.is_refused() {
            let now = self.upstream.best_time();
            let problem = match self.upstream.certificate_expiry().filter(|end| *end <= now) {
                Some(end) => format!(
                    "the node's certificate expired at {}, so the API server refuses it",
                    timestamp(end)
                ),
                None => "the API server refuses the node's credentials".into(),
            };
            let rejoining = warnings[Concern::Client as usize].take();
            let warning = match rejoining {
                Some(why) => Warning::new(format!("{problem}; {}", why.problem), why.fix),
                None if self.held.borrow().label.is_some() => Warning::needs_token(problem),
                None => Warning::new(problem, "renew the kubeconfig's token, or check its plugin"),
            };
            warnings[Concern::Client as usize] = Some(warning);
        }
        warnings.into_iter().flatten().collect()
    }

    /// Sets or clears a warning, and logs it if it is new.
    pub(super) fn report(&self, concern: Concern, warning: Option<Warning>) {
        let known = &mut self.warnings.lock()[concern as usize];
        if let Some(Warning { problem, fix }) = warning.as_ref().filter(|_| *known != warning) {
            tracing::warn!(event = "credentials", "{problem}; {fix}");
        }
        *known = warning;
    }

    pub(super) fn set_held(&self, now: HeldCerts) {
        let differs = |held: &mut HeldCerts| std::mem::replace(held, now) != *held;
        self.held.send_if_modified(differs);
    }

    pub(super) fn put_to_use(&self, issued: Issued) {
        *self.unsaved.lock() = Some(issued);
        self.reread.notify_one();
    }

    /// Saves any new certificate and reads the files. The flag is true if nothing is left unsaved. It blocks.
    pub(super) fn save_and_read(&self) -> (Loaded, bool) {
        let mut unsaved = self.unsaved.lock().clone();
        if let Some(issued) = &unsaved {
            let pki = Pki::of(&self.settings);
            let stored = pki.store_client(self.settings.mode, &self.cluster, issued);
            if stored.is_ok() {
                self.unsaved.lock().take_if(|newest| newest == issued);
                unsaved = None;
            }
            self.report(Concern::Saving, stored.err().map(Warning::unsaved));
        }
        let loaded = source::read(&self.settings, unsaved.as_ref());
        (loaded, unsaved.is_none())
    }
}
