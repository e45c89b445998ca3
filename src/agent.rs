//! Wires the agent together, and stops it.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::access::{Borrower, Lending};
use crate::certs::Credentials;
use crate::config::Kubeconfig;
use crate::server::control::Control;
use crate::server::{self, Admin, Edge, Proxy};
use crate::store::{self, Store};
use crate::uplink::{Balancing, Endpoint, Proxies, Uplink};

/// kubelet replaces its certificate long before it expires, so this need not be quick.
const CREDENTIALS_INTERVAL: Duration = Duration::from_secs(10);
/// How long requests under way get to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Every error here ends the process, so none needs telling from another.
type Fatal = Box<dyn Error + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum WorkingMode {
    /// Keep a replica, and report whether the node could reboot without the cloud
    Edge,
    /// Only forward: no store, and no autonomy
    Cloud,
}

pub struct Settings {
    pub working_mode: WorkingMode,
    pub kubeconfig: PathBuf,
    pub context: Option<String>,
    /// If there are none, the kubeconfig's.
    pub servers: Vec<String>,
    pub balancing: Balancing,
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub borrowers: Vec<Borrower>,
    pub store: store::Settings,
}

pub fn run(settings: Settings) -> Result<(), Fatal> {
    // Each watch holds a socket, and a full node has more than the usual soft limit.
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(32)
        .build()?;
    let result = runtime.block_on(serve(settings));
    // A thread that waits on a hung disk or resolver must not keep the process.
    runtime.shutdown_background();
    result
}

async fn serve(settings: Settings) -> Result<(), Fatal> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let kubeconfig = Kubeconfig::load(&settings.kubeconfig, settings.context.as_deref())?;
    let servers = if settings.servers.is_empty() {
        std::slice::from_ref(&kubeconfig.server)
    } else {
        &settings.servers
    };
    let proxies = Proxies::new(kubeconfig.proxy_url.as_deref());
    let endpoints = servers
        .iter()
        .map(|url| Endpoint::new(url, kubeconfig.tls_server_name.as_deref(), &proxies));
    let uplink = Uplink::start(endpoints.collect::<Result<_, _>>()?, settings.balancing);
    let mut credentials = CredentialSource {
        kubeconfig,
        uplink: uplink.clone(),
        current: None,
        failing: false,
    };
    let stores = settings.working_mode == WorkingMode::Edge;
    // With nothing stored, the agent is no use without them. With a store it is what brings the pods
    // back, so a certificate that a power cut has torn must not stop it.
    if let Err(cause) = credentials.refresh()
        && !(stores && Store::exists(&settings.store))
    {
        return Err(cause);
    }

    let store = stores.then(|| Store::open(&settings.store)).transpose()?;
    let proxy_listener = server::listen(
        settings.proxy_address,
        "--bind-proxy-address and --proxy-port",
    )?;
    let admin_listener = server::listen(settings.admin_address, "--bind-address and --serve-port")?;
    let node = &settings.store.node;
    tracing::info!(
        "holdfast {} serves node {node} on http://{}, with health on http://{}",
        env!("CARGO_PKG_VERSION"),
        proxy_listener.local_addr()?,
        admin_listener.local_addr()?
    );

    let edge = store.map(|store| Edge::start(node, store, uplink.clone()));
    let control = Control {
        node: node.clone(),
        uplink: uplink.clone(),
        edge: edge.clone(),
    };
    control.start(settings.store.root_dir.clone()).await;
    let lending = Lending::new(nix::unistd::geteuid().as_raw(), &settings.borrowers);
    let proxy = Proxy {
        uplink,
        lending,
        edge: edge.clone(),
    };
    let stopping = watch::Sender::new(false);
    tokio::spawn(server::serve(
        proxy_listener,
        Arc::new(proxy),
        stopping.subscribe(),
    ));
    tokio::spawn(server::serve(
        admin_listener,
        Arc::new(Admin { edge: edge.clone() }),
        stopping.subscribe(),
    ));
    tokio::spawn(credentials.follow());

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    stopping.send_replace(true);
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, stopping.closed()).await;
    if let Some(edge) = edge {
        edge.store.close().await;
    }
    tracing::info!("stopped");
    Ok(())
}

/// Hands the uplink whatever the kubeconfig's files hold now.
struct CredentialSource {
    kubeconfig: Kubeconfig,
    uplink: Arc<Uplink>,
    current: Option<Credentials>,
    failing: bool,
}

impl CredentialSource {
    fn refresh(&mut self) -> Result<(), Fatal> {
        let credentials = self.kubeconfig.credentials()?;
        if self.current.as_ref() != Some(&credentials) {
            self.uplink.set_credentials(&credentials)?;
            if self.current.replace(credentials).is_some() || self.failing {
                tracing::info!("using the node's new credentials");
            }
        }
        Ok(())
    }

    /// The last good ones stay in use while the files are unusable.
    async fn follow(mut self) -> Result<(), tokio::task::JoinError> {
        loop {
            // Off the runtime's thread, since the files may be on the disk that hangs.
            self = tokio::task::spawn_blocking(move || {
                let failure = self.refresh().err();
                if let Some(cause) = failure.as_ref().filter(|_| !self.failing) {
                    tracing::error!("{cause}");
                }
                self.failing = failure.is_some();
                self
            })
            .await?;
            tokio::time::sleep(CREDENTIALS_INTERVAL).await;
        }
    }
}
