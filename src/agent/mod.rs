//! Wires the agent together, and stops it.

mod edge;
mod supervision;

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use edge::EdgeSettings;

use crate::auth::{AllowedPeer, PeerAuthenticator};
use crate::enroll::{self, Enrolment};
use crate::host::{clock, fd_store};
use crate::render::PodListener;
use crate::server::control::{Control, Host};
use crate::server::{self, Admin, Limits, NodeTls, Role, Router};
use crate::store::{self, Store};
use crate::telemetry::BoxError;

/// How long requests under way get to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Settings {
    pub in_cloud: bool,
    pub enroll: enroll::Settings,
    pub edge: EdgeSettings,
    pub proxy_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub admin: server::AdminSettings,
    pub pods: server::pods::Settings,
    pub allowed_peers: Vec<AllowedPeer>,
    /// The node's name is filled in once it is known.
    pub store: store::Settings,
}

#[derive(PartialEq)]
enum End {
    Stop,
    StartAfresh,
}

pub fn run(settings: Settings) -> Result<(), BoxError> {
    clock::now()?;
    // Each watch holds a socket, and a full node has more than the usual soft limit.
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(32)
        // Over the 10 s between two looks at the disk, which would otherwise each start a thread.
        .thread_keep_alive(Duration::from_secs(12))
        .build()?;
    let end = runtime.block_on(serve(settings));
    // A thread that waits on a hung disk or resolver must not keep the process.
    runtime.shutdown_background();
    if end? == End::Stop {
        return Ok(());
    }
    fd_store::retain(&[]);
    // In the same process, so that this needs no service manager and upsets none.
    let mut arguments = std::env::args_os();
    let mut again = std::process::Command::new(std::env::current_exe()?);
    again.arg0(arguments.next().unwrap_or_default());
    Err(format!("cannot start afresh: {}", again.args(arguments).exec()).into())
}

async fn serve(mut settings: Settings) -> Result<End, BoxError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // yurthub writes its stacks for this one, so it must not be fatal.
    let _ignored = signal(SignalKind::user_defined1())?;
    // A cloud node's pods and kube-proxy count on yurthub's filters, which need the cache.
    let stores = !settings.in_cloud || settings.enroll.as_yurthub;
    let stored_node = stores.then(|| {
        let import = settings.edge.import.as_ref();
        let cached = import.is_some_and(|import| import.has_cache());
        Store::node_of(&settings.store.root_dir).or(settings.enroll.node.clone().filter(|_| cached))
    });
    let has_worked = matches!(stored_node, Some(Some(_)));
    let tls = NodeTls::new(settings.enroll.kubeconfig.clone());
    let enrolment = Enrolment::start(settings.enroll, stored_node.flatten())?;
    let certificates = enrolment.certificates.clone();
    let upstream = certificates.upstream.clone();
    let pod_listener = watch::Sender::new(PodListener::default());
    // Until the node has joined, its name is only the one that it asks for.
    let node = match enrolment.waiting {
        Some(_) => String::new(),
        None => certificates.node.clone(),
    };
    let paths = settings.edge.paths.clone();
    let role = match enrolment.waiting.clone() {
        Some(cause) => Role::Waiting(cause),
        None if stores => {
            settings.store.node.clone_from(&node);
            let store = Store::open(&settings.store)?;
            let listener = pod_listener.subscribe();
            Role::Edge(edge::start(&certificates, settings.edge, store, listener))
        }
        None => Role::Cloud,
    };
    if let Some(edge) = role.edge().filter(|_| !settings.in_cloud) {
        edge.manager.take_charge();
    }
    certificates.start_rotation(role.edge().map(|edge| edge.cache.clone()));

    let for_pods = role.edge().map(|_| settings.pods.address);
    fd_store::retain(&Vec::from_iter(
        for_pods
            .into_iter()
            .chain([settings.proxy_address, settings.admin_address]),
    ));
    let proxy_listener = server::listen(
        settings.proxy_address,
        "--bind-proxy-address and --proxy-port",
        has_worked,
    )?;
    let admin_listener = server::listen(
        settings.admin_address,
        "--bind-address and --serve-port",
        has_worked,
    )?;
    let version = env!("CARGO_PKG_VERSION");
    let proxy_address = server::local_address(proxy_listener.local_addr()?);
    match &role {
        Role::Waiting(cause) => {
            tracing::info!("holdfast {version} is waiting for this node to join: {cause}")
        }
        _ => tracing::info!(
            node = %node,
            "holdfast {version} serves node {node} on http://{}, with health on http://{}",
            proxy_listener.local_addr()?,
            admin_listener.local_addr()?
        ),
    }

    let own_uid = nix::unistd::geteuid().as_raw();
    let peers = Arc::new(PeerAuthenticator::new(own_uid, &settings.allowed_peers));
    let control = Control {
        peers: peers.clone(),
        node: node.clone(),
        listener: proxy_address,
        certificates: certificates.clone(),
        in_cloud: settings.in_cloud,
        role: role.clone(),
        host: Host {
            paths,
            pod_listener: settings.pods.address,
            admin_listener: server::local_address(admin_listener.local_addr()?),
            arguments: std::env::args_os()
                .map(|it| it.to_string_lossy().into())
                .collect(),
            is_online: false,
            serves_kubelet: false,
        },
    };
    control.start(settings.store.root_dir).await;
    let limits = Arc::new(Limits::default());
    let router = Arc::new(Router {
        upstream: upstream.clone(),
        peers: peers.clone(),
        role: role.clone(),
        requests: Default::default(),
        limits: limits.clone(),
    });
    let admin = Admin::new(settings.admin, &node, router.clone(), certificates.clone());
    let stopping = watch::Sender::new(false);
    if let Some(edge) = role.edge() {
        tokio::spawn(server::pods::run(
            settings.pods,
            edge.clone(),
            router.clone(),
            certificates.clone(),
            pod_listener,
            stopping.subscribe(),
        ));
    }
    tokio::spawn(server::serve(
        proxy_listener,
        router,
        peers.clone(),
        limits.clone(),
        Some(tls),
        stopping.subscribe(),
    ));
    tokio::spawn(server::serve(
        admin_listener,
        Arc::new(admin),
        peers,
        limits,
        None,
        stopping.subscribe(),
    ));
    supervision::start(proxy_address, upstream, role.clone());

    let end = tokio::select! {
        _ = terminate.recv() => End::Stop,
        _ = interrupt.recv() => End::Stop,
        () = enrolment.follow() => {
            tracing::info!("the node has joined, or its server or name has changed; starting afresh");
            End::StartAfresh
        }
    };
    stopping.send_replace(true);
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, stopping.closed()).await;
    if let Role::Edge(edge) = role {
        edge.store.close().await;
    }
    tracing::info!("stopped");
    Ok(end)
}
