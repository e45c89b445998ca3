//! The node's credentials: joining a cluster, reloading credentials as they change, and rotating the
//! certificates that are the agent's own.

mod bootstrap;
mod client;
mod csr;
mod discovery;
mod manager;
mod pki;
mod plugin;
mod renewal;
mod serving;
mod source;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

pub use bootstrap::Bootstrap;
pub use discovery::{JoinToken, Pin};
pub use manager::CertificateManager;
pub use source::certified_node;

use crate::certs::Credentials;
use crate::config::{Configuration, node_name};
use crate::host::{blocking, next_tick};
use crate::telemetry::BoxError;
use crate::upstream::{Balancing, Endpoint, Proxies, Upstream};
use manager::{Concern, Warning};
use plugin::PluginRunner;
use source::Loaded;

/// kubelet replaces its certificate long before it expires, so this need not be quick.
const JOINED_INTERVAL: Duration = Duration::from_secs(10);
const WAITING_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Mode {
    /// The kubeconfig's credentials, which kubelet renews
    KubeletCertificate,
    /// A certificate that the agent asks for and renews
    Token,
}

pub struct Settings {
    pub configuration: Arc<Configuration>,
    pub mode: Mode,
    pub bootstrap: Bootstrap,
    /// Whether to read yurthub's files, and ask for its kinds of certificate.
    pub as_yurthub: bool,
    pub root_dir: PathBuf,
    pub kubeconfig: PathBuf,
    /// Whether to wait for a missing kubeconfig, rather than fail.
    pub may_wait: bool,
    pub context: Option<String>,
    /// The name in the node's certificate overrides this.
    pub node: Option<String>,
    /// If this is empty, the kubeconfig's server is used.
    pub servers: Vec<String>,
    pub balancing: Balancing,
}

/// Keeps the upstream client supplied with the credentials from the node's files or its exec plugin.
pub struct Enrolment {
    pub certificates: Arc<CertificateManager>,
    /// Why the node has not joined yet, if it has not.
    pub waiting: Option<String>,
    current: Option<Credentials>,
    plugin: PluginRunner,
}

impl Enrolment {
    /// `stored_node` is the node that there is something stored for, if any.
    pub fn start(mut settings: Settings, stored_node: Option<String>) -> Result<Self, BoxError> {
        let certified = certified_node(&settings, stored_node.as_deref());
        if let Some(node) = &certified {
            settings.configuration.certify(node)?;
        }
        // kubelet's certificate may yet change its name, and the agent's own does not.
        let joins = settings.mode == Mode::Token;
        if joins && settings.node.is_some() && certified.is_some() {
            settings.node.clone_from(&certified);
        }
        settings.configuration.log_mistakes();
        let Loaded {
            mut cluster,
            credentials,
            held,
            plugin,
        } = source::read(&settings, None);
        let proxies = Proxies::new(cluster.proxy_url.as_deref());
        let endpoint =
            |url: &String| Endpoint::new(url, cluster.tls_server_name.as_deref(), &proxies);
        let endpoints: Result<_, _> = cluster.servers.iter().map(endpoint).collect();
        let upstream = Upstream::start(endpoints?, settings.balancing);
        let waiting = match (&credentials, stored_node) {
            (Ok(_), _) => None,
            // The store is what brings the pods back, so a file that a power cut has torn must not
            // stop it, nor make it seem another node's.
            (Err(_), Some(stored)) if joins || settings.may_wait || !cluster.servers.is_empty() => {
                cluster.node = certified.or(cluster.node).or(Some(stored));
                None
            }
            (Err(_), None) if joins => {
                settings.bootstrap.could_join(&cluster, &held)?;
                Some("the cluster has not issued its certificate yet".into())
            }
            (Err(error), None) if settings.may_wait && error.absent => Some(error.cause.clone()),
            (Err(error), _) => return Err(error.cause.clone().into()),
        };
        let node = match waiting.is_none() || joins {
            true => cluster.node.clone().map_or_else(host_name, Ok)?,
            false => String::new(),
        };
        let mut enrolment = Self {
            certificates: CertificateManager::new(settings, node, cluster, held, upstream),
            waiting,
            current: None,
            plugin: PluginRunner::default(),
        };
        // No boot waits for a plugin.
        if plugin.is_none() && enrolment.waiting.is_none() {
            enrolment.adopt(credentials.map_err(|error| Warning::unusable(error.cause)));
        }
        Ok(enrolment)
    }

    /// Returns once the servers or the node's name have changed, which needs a restart. The last good
    /// credentials stay in use while the files are unusable.
    pub async fn follow(mut self) {
        let certificates = self.certificates.clone();
        let waiting = self.waiting.is_some();
        let mut refreshing = None;
        loop {
            // Off the runtime's thread, since the files may be on the disk that hangs.
            let reader = certificates.clone();
            let (loaded, saved) = blocking(move || reader.save_and_read()).await;
            let moved = match &loaded.credentials {
                Ok(_) => waiting || loaded.cluster != certificates.cluster,
                // A bootstrap file has come, and says where to ask.
                Err(_) => {
                    certificates.settings.mode == Mode::Token
                        && certificates.cluster.servers.is_empty()
                        && !loaded.cluster.servers.is_empty()
                }
            };
            // A certificate that is only in memory would not outlive the fresh start.
            if moved && saved {
                return;
            }
            let works = !waiting && loaded.credentials.is_ok();
            Box::pin(self.take(loaded)).await;
            let configuration = certificates.configuration().clone();
            // This is not awaited: the config files may be on a hung disk while the credentials are not.
            if refreshing.as_ref().is_none_or(JoinHandle::is_finished) {
                refreshing = Some(spawn_blocking(move || configuration.refresh(works)));
            }
            let interval = match waiting {
                true => WAITING_INTERVAL,
                false => JOINED_INTERVAL,
            };
            let plugin = tokio::time::Instant::now() + self.plugin.due_in().min(interval);
            let due = next_tick(interval).min(plugin);
            let _ = tokio::time::timeout_at(due, certificates.reread.notified()).await;
        }
    }

    async fn take(&mut self, loaded: Loaded) {
        let credentials = match (loaded.credentials, &loaded.plugin) {
            (Err(error), _) => Err(Warning::unusable(error.cause)),
            (Ok(base), None) => Ok(base),
            (Ok(base), Some(plugin)) => {
                self.plugin.complete(&self.certificates, plugin, base).await
            }
        };
        if loaded.plugin.is_none() {
            self.plugin = PluginRunner::default();
        }
        if self.waiting.is_none() {
            self.adopt(credentials);
        }
        self.certificates.set_held(loaded.held);
    }

    fn adopt(&mut self, credentials: Result<Credentials, Warning>) {
        let adopted = credentials.and_then(|credentials| {
            if self.current.as_ref() != Some(&credentials) {
                let set = self.certificates.upstream.set_credentials(&credentials);
                set.map_err(|cause| Warning::unusable(cause.to_string()))?;
                // A token changes too often to be logged.
                let before = self.current.replace(credentials.clone());
                if before.is_some_and(|before| before.token == credentials.token) {
                    tracing::info!("using the node's new credentials");
                }
            }
            Ok(())
        });
        self.certificates.report(Concern::Files, adopted.err());
    }
}

fn host_name() -> Result<String, String> {
    nix::unistd::gethostname()
        .map_err(|cause| cause.to_string())
        .and_then(|name| node_name(&name.to_string_lossy()))
        .map_err(|cause| {
            format!("the host name will not do as the node's name ({cause}); give --node-name")
        })
}
