//! The socket through which `holdfast status` and the other commands ask a running agent.
//!
//! A client sends one [`Command`] as a line of JSON, and reads [`Line`]s.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{self, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::Role;
use crate::auth::PeerAuthenticator;
use crate::autonomy::{HostPaths, Status};
use crate::cache::{Query, inspect};
use crate::enroll::CertificateManager;
use crate::host::{blocking, files};
use crate::local_api::{Kind, LocalApi, Log, LogQuery};
use crate::upstream::{Credential, StartupTimeout};

const FILE: &str = "control.sock";
const MAX_COMMAND_BYTES: u64 = 4096;
/// For the config files, which may be on a disk that hangs.
const REREAD_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Command {
    Status,
    Cache(Query),
    /// Each item is an object.
    List(Kind),
    /// Each item is some lines.
    Log(LogQuery),
    /// The one item is a [`Host`].
    Host,
    /// kubelet, which went round the agent, is about to come through it.
    Attaching,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Line {
    Item(Value),
    Failed(String),
    /// The caller is neither root nor the agent's own user.
    Denied,
    End,
}

/// How the running agent is set up, which may differ from the config files.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub paths: HostPaths,
    pub pod_listener: std::net::SocketAddr,
    pub admin_listener: std::net::SocketAddr,
    pub arguments: Vec<String>,
    pub is_online: bool,
    pub serves_kubelet: bool,
}

/// Where the agent of one root directory listens.
struct Addresses {
    /// A socket's path may have only 107 bytes, so it goes through this directory's descriptor.
    _root: File,
    file: PathBuf,
    /// For a disk that is full or read-only, which is when an operator most wants to ask. Second
    /// choice, since it does not reach into other network namespaces.
    nameless: SocketAddr,
    owner: u32,
}

impl Addresses {
    fn of(root: &Path) -> io::Result<Self> {
        let root = File::open(root)?;
        let facts = root.metadata()?;
        let name = format!("holdfast/{}/{}", facts.dev(), facts.ino());
        Ok(Self {
            file: format!("/proc/self/fd/{}/{FILE}", root.as_raw_fd()).into(),
            nameless: SocketAddr::from_abstract_name(name)?,
            owner: facts.uid(),
            _root: root,
        })
    }
}

/// `None` if no agent is running there.
pub fn connect(root: &Path) -> io::Result<Option<net::UnixStream>> {
    let addresses = Addresses::of(root)?;
    let absent = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
    match net::UnixStream::connect(&addresses.file) {
        Err(cause) if absent.contains(&cause.kind()) => {}
        connected => return connected.map(Some),
    }
    let Ok(stream) = net::UnixStream::connect_addr(&addresses.nameless) else {
        return Ok(None);
    };
    // Anyone can take such a name.
    let peer = nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok([0, addresses.owner].contains(&peer.uid()).then_some(stream))
}

fn bind(root: &Path) -> io::Result<net::UnixListener> {
    if !root.is_dir() {
        files::make_directory(root)?;
    }
    if connect(root)?.is_some() {
        return Err(ErrorKind::AddrInUse.into());
    }
    let addresses = Addresses::of(root)?;
    let on_disk = || {
        let _ = fs::remove_file(&addresses.file);
        let listener = net::UnixListener::bind(&addresses.file)?;
        fs::set_permissions(&addresses.file, Permissions::from_mode(0o600))?;
        Ok::<_, io::Error>(listener)
    };
    let listener = on_disk().or_else(|_| net::UnixListener::bind_addr(&addresses.nameless))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub struct Control {
    pub node: String,
    pub certificates: Arc<CertificateManager>,
    pub peers: Arc<PeerAuthenticator>,
    /// It keeps a replica all the same, in yurthub's place.
    pub in_cloud: bool,
    /// Where kubelet reaches the agent.
    pub listener: std::net::SocketAddr,
    pub role: Role,
    pub host: Host,
}

impl Control {
    /// Returns once the socket is there, or after a moment if the disk hangs or refuses it.
    pub async fn start(self, root: PathBuf) {
        let (bound, is_bound) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(async move {
            let listener = blocking(move || bind(&root)).await;
            drop(bound);
            match listener.and_then(UnixListener::from_std) {
                Ok(listener) => Arc::new(self).accept(listener).await,
                Err(cause) => tracing::warn!(
                    "`holdfast status` and `check` will not reach this agent: {cause}"
                ),
            }
        });
        let _ = tokio::time::timeout(Duration::from_millis(50), is_bound).await;
    }

    async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(stream))),
                Err(_) => tokio::time::sleep(super::ACCEPT_PAUSE).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        if ![0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
            return send(&mut stream, &Line::Denied).await;
        }
        let mut command = String::new();
        BufReader::new((&mut stream).take(MAX_COMMAND_BYTES))
            .read_line(&mut command)
            .await?;
        let (results, mut produced) = mpsc::channel(1);
        let sending = async {
            while let Some(item) = produced.recv().await {
                send(&mut stream, &Line::Item(item))
                    .await
                    .inspect_err(|_| produced.close())?;
            }
            Ok::<_, io::Error>(())
        };
        let (outcome, sent) = tokio::join!(Box::pin(self.run(&command, results)), sending);
        sent?;
        let last = outcome.map_or_else(Line::Failed, |()| Line::End);
        send(&mut stream, &last).await
    }

    async fn run(&self, command: &str, results: mpsc::Sender<Value>) -> Result<(), String> {
        let command = serde_json::from_str(command).map_err(
            |_| "the running agent is of another version, and does not know this command; restart it with `systemctl restart holdfast`",
        )?;
        let upstream = &self.certificates.upstream;
        let mut status = match (command, &self.role) {
            (Command::Cache(query), Role::Edge(edge)) => {
                edge.cache.loaded().await;
                return inspect(&edge.store, &query, &results)
                    .await
                    .map_err(|cause| {
                        format!("cannot read the store: {cause}; see `holdfast check`")
                    });
            }
            (Command::Attaching, role) => {
                if let Some(edge) = role.edge() {
                    edge.node.bypass.forget_redirect().await;
                }
                return Ok(());
            }
            (Command::List(kind), Role::Edge(edge)) => {
                for (_, json) in edge.local.objects(kind).await? {
                    let _ = results
                        .send(serde_json::from_slice(&json).unwrap_or_default())
                        .await;
                }
                return Ok(());
            }
            (Command::Log(query), Role::Edge(edge)) => {
                return send_log(&edge.local, query, results).await;
            }
            (Command::Host, role) => {
                let host = Host {
                    is_online: upstream
                        .is_online(&Credential::Node, StartupTimeout::Full)
                        .await,
                    serves_kubelet: role.edge().is_none_or(|edge| edge.manager.serves_kubelet()),
                    ..self.host.clone()
                };
                let _ = results.send(serde_json::json!(host)).await;
                return Ok(());
            }
            (Command::Cache(_) | Command::List(_) | Command::Log(_), Role::Waiting(_)) => {
                return Err("this node has not joined a cluster yet, so nothing is stored; see `holdfast status`".into());
            }
            (Command::Cache(_) | Command::List(_) | Command::Log(_), Role::Cloud) => {
                return Err(
                    "the agent runs with --working-mode=cloud, and stores nothing; use kubectl"
                        .into(),
                );
            }
            (Command::Status, Role::Edge(edge)) => edge.manager.status().await,
            (Command::Status, Role::Cloud) => Status::of_cloud_node(&self.node, upstream),
            (Command::Status, Role::Waiting(cause)) => Status::before_joining(cause, upstream),
        };
        status.add_credentials(&self.certificates);
        let configuration = self.certificates.configuration().clone();
        let _ = tokio::time::timeout(REREAD_TIME, blocking(move || configuration.reread())).await;
        status.check = (status.check).with_mistakes(&self.certificates.configuration().mistakes());
        status.lends_by_uid_alone = self.peers.is_by_uid_alone();
        if !matches!(self.role, Role::Waiting(_)) {
            if self.in_cloud {
                status.working_mode = "cloud".into();
            }
            status.listener = Some(format!("http://{}", self.listener));
        }
        let status = serde_json::to_value(status).map_err(|cause| cause.to_string())?;
        let _ = results.send(status).await;
        Ok(())
    }
}

async fn send_log(
    api: &Arc<LocalApi>,
    query: LogQuery,
    results: mpsc::Sender<Value>,
) -> Result<(), String> {
    let opened = Log::open(api, query).await;
    let mut log = opened.map_err(|refusal| {
        let status: Value = serde_json::from_slice(refusal.body()).unwrap_or_default();
        status["message"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("holdfast: ")
            .to_owned()
    })?;
    let unreadable = |cause| format!("cannot read the log: {cause}; check the disk");
    while let Some(lines) = log.next().await.map_err(unreadable)? {
        if results.send(lines.into()).await.is_err() {
            break;
        }
    }
    Ok(())
}

async fn send(stream: &mut UnixStream, line: &Line) -> io::Result<()> {
    let mut json = serde_json::to_vec(line)?;
    json.push(b'\n');
    stream.write_all(&json).await
}
