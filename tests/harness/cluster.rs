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
use super::wait::within;

pub struct Cluster {
    pub address: SocketAddr,
    pub authority: Authority,
    /// May do anything, and talks to the server directly.
    pub admin: Client,
    pub serving: Credential,
    directory: PathBuf,
    flags: Vec<String>,
    daemons: Mutex<Vec<Daemon>>,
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
            daemons: Mutex::default(),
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
        self.daemons.lock().unwrap()[1].pid()
    }

    pub fn audit_log(&self) -> PathBuf {
        self.directory.join("audit.log")
    }

    pub fn stop(&self) {
        self.daemons.lock().unwrap().clear();
    }

    /// Starts both servers on the data that they left. The watch history starts afresh.
    pub fn resume(&self) {
        let [clients, peers] = [(); 2].map(|()| format!("http://{}", free_address()));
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
                &clients,
                "--secure-port",
                &self.address.port().to_string(),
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

        let mut daemons = vec![
            Daemon::start(server, self.directory.join("kube-apiserver.log")),
            Daemon::start(etcd, self.directory.join("etcd.log")),
        ];
        within(Duration::from_secs(180), "kube-apiserver is ready", || {
            daemons.iter_mut().for_each(Daemon::assert_running);
            self.admin.answers("/readyz")
                && self.admin.answers("/api/v1/namespaces/kube-node-lease")
                && self
                    .admin
                    .answers("/api/v1/namespaces/default/services/kubernetes")
        });
        *self.daemons.lock().unwrap() = daemons;
    }

    /// Copies etcd's data, across a restart.
    pub fn back_up(&self) {
        self.stop();
        output(
            Command::new("cp")
                .current_dir(&self.directory)
                .args(["-a", "etcd", "backup"]),
        );
        self.resume();
    }

    /// Goes back to the copy, resourceVersions included.
    pub fn restore(&self) {
        self.stop();
        fs::remove_dir_all(self.directory.join("etcd")).unwrap();
        fs::rename(self.directory.join("backup"), self.directory.join("etcd")).unwrap();
        self.resume();
    }

    /// The audit events of the requests that the server has received from a user.
    pub fn requests_by(&self, user: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.directory.join("audit.log")).unwrap();
        let user = format!(r#""username":"{user}""#);
        log.split_inclusive('\n')
            .filter(|line| line.ends_with('\n') && line.contains(&user))
            .filter(|line| line.contains(r#""stage":"RequestReceived""#))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}
