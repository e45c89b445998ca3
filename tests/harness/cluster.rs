//! A real etcd and kube-apiserver on loopback. There are no controllers and no kubelet.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::http::Client;
use super::pki::{Authority, Credential};
use super::ports::free_address;
use super::process::{Daemon, output, tool};
use super::scratch;
use super::wait::{eventually, within};

/// A key of etcd's that Kubernetes does not use, in base64.
const SPARE_KEY: &str = "c3BhcmU=";

pub struct Cluster {
    pub address: SocketAddr,
    pub authority: Authority,
    /// May do anything, and talks to the server directly.
    pub admin: Client,
    pub serving: Credential,
    directory: PathBuf,
    flags: Vec<String>,
    /// Where etcd listens for clients.
    pub etcd_address: SocketAddr,
    server: Mutex<Option<Daemon>>,
    etcd: Mutex<Option<Daemon>>,
}

impl Cluster {
    /// The cluster for tests that neither stop nor reconfigure it.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Cluster>> = LazyLock::new(|| Cluster::start(&[]));
        SHARED.clone()
    }

    /// A cluster of the caller's own, with further flags for kube-apiserver.
    pub fn start(flags: &[&str]) -> Arc<Self> {
        let (address, authority) = (free_address(), Authority::generate());
        let admin = authority.issue("/O=system:masters/CN=admin");
        let cluster = Self {
            address,
            admin: Client::new(address, Some(admin.client_tls())),
            serving: authority.issue("/CN=kube-apiserver"),
            authority,
            directory: scratch::directory(),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
            etcd_address: free_address(),
            server: Mutex::default(),
            etcd: Mutex::default(),
        };
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "rules": [{"level": "None", "userGroups": ["system:masters"]}, {"level": "Metadata"}],
        });
        fs::write(cluster.directory.join("audit.json"), policy.to_string()).unwrap();
        cluster.resume();
        Arc::new(cluster)
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn etcd_pid(&self) -> u32 {
        self.etcd.lock().unwrap().as_ref().unwrap().pid()
    }

    pub fn audit_log(&self) -> PathBuf {
        self.directory.join("audit.log")
    }

    pub fn stop(&self) {
        self.stop_server();
        self.etcd.lock().unwrap().take();
    }

    /// Kills kube-apiserver, and leaves etcd running.
    pub fn stop_server(&self) {
        self.server.lock().unwrap().take();
    }

    /// Starts what is stopped, on the data that it left. The watch history starts afresh.
    pub fn resume(&self) {
        self.resume_etcd();
        let server = self.start_server(&self.admin, self.address, self.etcd_address);
        *self.server.lock().unwrap() = Some(server);
    }

    /// A second kube-apiserver, which reaches the same etcd at `etcd`; and its administrator.
    pub fn second_server(&self, address: SocketAddr, etcd: SocketAddr) -> (Daemon, Client) {
        let credential = self.authority.issue("/O=system:masters/CN=admin");
        let admin = Client::new(address, Some(credential.client_tls()));
        (self.start_server(&admin, address, etcd), admin)
    }

    fn resume_etcd(&self) {
        let mut running = self.etcd.lock().unwrap();
        if running.is_some() {
            return;
        }
        let [clients, peers] = [self.etcd_address, free_address()].map(|at| format!("http://{at}"));
        let mut etcd = tool("etcd");
        etcd.current_dir(&self.directory)
            .args(["--data-dir=etcd", "--unsafe-no-fsync"])
            .args([
                "--listen-client-urls",
                &clients,
                "--advertise-client-urls",
                &clients,
            ])
            .args([
                "--listen-peer-urls",
                &peers,
                "--initial-advertise-peer-urls",
                &peers,
            ])
            .arg(format!("--initial-cluster=default={peers}"));
        *running = Some(Daemon::start(etcd, self.directory.join("etcd.log")));
    }

    fn start_server(&self, admin: &Client, address: SocketAddr, etcd: SocketAddr) -> Daemon {
        let Credential {
            certificate,
            key,
            authority,
        } = &self.serving;
        let mut server = tool("kube-apiserver");
        server
            .current_dir(&self.directory)
            .args([
                "--etcd-servers",
                &format!("http://{etcd}"),
                "--secure-port",
                &address.port().to_string(),
            ])
            .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"])
            // The reconciler refuses to publish a loopback address.
            .args([
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/16",
            ])
            .args([
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction",
            ])
            .args([
                "--audit-policy-file=audit.json",
                "--audit-log-path=audit.log",
            ])
            .arg("--service-account-issuer=https://kubernetes.default.svc.cluster.local")
            .args(&self.flags);
        for (flag, file) in [
            ("--tls-cert-file", certificate),
            ("--tls-private-key-file", key),
            ("--client-ca-file", authority),
            ("--service-account-key-file", certificate),
            ("--service-account-signing-key-file", key),
        ] {
            server.arg(flag).arg(file);
        }

        let log = format!("kube-apiserver-{}.log", address.port());
        let mut server = Daemon::start(server, self.directory.join(log));
        within(Duration::from_secs(180), "kube-apiserver is ready", || {
            server.assert_running();
            self.etcd
                .lock()
                .unwrap()
                .iter_mut()
                .for_each(Daemon::assert_running);
            admin.answers("/readyz")
                && admin.answers("/api/v1/namespaces/kube-node-lease")
                && admin.answers("/api/v1/namespaces/default/services/kubernetes")
        });
        server
    }

    /// Copies etcd's data, across a restart.
    pub fn back_up(&self) {
        self.stop();
        self.copy("etcd", "backup");
        self.resume();
    }

    /// Goes back to the copy, resourceVersions included.
    pub fn restore(&self) {
        self.stop();
        self.copy("backup", "etcd");
        self.resume();
    }

    /// Goes back to the copy as `etcdutl` does with `--bump-revision` and `--mark-compacted`.
    pub fn restore_bumped(&self) {
        let reached = self.revision();
        self.stop();
        self.copy("backup", "etcd");
        self.resume_etcd();
        let etcd = Client::new(self.etcd_address, None);
        eventually("etcd is ready", || etcd.answers("/health"));
        self.advance_to(reached + 100);
        self.compact();
        self.resume();
    }

    /// etcd's revision, which no resourceVersion is beyond.
    pub fn revision(&self) -> u64 {
        let reply = self.ask_etcd("range", &json!({"key": SPARE_KEY}));
        reply["header"]["revision"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Raises the revision to this at least, and changes no object.
    pub fn advance_to(&self, revision: u64) {
        for _ in self.revision()..revision {
            self.ask_etcd("put", &json!({"key": SPARE_KEY}));
        }
    }

    /// Makes etcd forget all but the present state.
    pub fn compact(&self) {
        // It refuses to compact twice at one revision.
        self.advance_to(self.revision() + 1);
        self.ask_etcd("compaction", &json!({"revision": self.revision()}));
    }

    fn ask_etcd(&self, call: &str, request: &Value) -> Value {
        let etcd = Client::new(self.etcd_address, None);
        etcd.post(&format!("/v3/kv/{call}"), request).ok()
    }

    fn copy(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.directory.join(to));
        output(
            Command::new("cp")
                .current_dir(&self.directory)
                .args(["-a", from, to]),
        );
    }

    /// The audit events of the requests that the server has received from a user.
    pub fn requests_by(&self, user: &str) -> Vec<Value> {
        self.audited(user, "RequestReceived")
    }

    /// The same for those that it has answered, with their `responseStatus`.
    pub fn responses_to(&self, user: &str) -> Vec<Value> {
        self.audited(user, "ResponseComplete")
    }

    /// How many of a user's patches it has answered. One that met a conflict is made again, and counts once.
    pub fn patches_by(&self, user: &str) -> usize {
        let counts = |it: &&Value| it["verb"] == "patch" && it["responseStatus"]["code"] != 409;
        self.responses_to(user).iter().filter(counts).count()
    }

    fn audited(&self, user: &str, stage: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.directory.join("audit.log")).unwrap();
        let user = format!(r#""username":"{user}""#);
        let stage = format!(r#""stage":"{stage}""#);
        log.split_inclusive('\n')
            .filter(|line| line.ends_with('\n') && line.contains(&user) && line.contains(&stage))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

/// Whether a request is a list or a watch by which the agent only checks a right or a version.
pub fn is_probe(uri: &str) -> bool {
    let empty_watch = format!("resourceVersion={}", i64::MAX);
    let mut parts = uri.split(['?', '&']);
    parts.any(|part| part == "limit=1" || part == empty_watch)
}

/// Whether the tests run against Kubernetes 1.`minor` or later.
pub fn has_release(minor: u32) -> bool {
    static MINOR: LazyLock<u32> = LazyLock::new(|| {
        let version = output(tool("kube-apiserver").arg("--version"));
        version.split('.').nth(1).unwrap().parse().unwrap()
    });
    *MINOR >= minor
}
