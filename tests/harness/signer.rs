//! A cluster that takes bootstrap tokens, with kube-controller-manager approving and signing.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::objects::{items, name, named};
use super::process::{Daemon, output, tool};
use super::scratch;
use super::wait::eventually;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// Tokens in this group have their requests approved, as kubeadm's do.
pub const APPROVED: &str = "system:bootstrappers:approved";

pub struct Signer {
    pub cluster: Arc<Cluster>,
    _manager: Daemon,
}

impl Signer {
    /// Its certificates last 20 s.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Signer> = LazyLock::new(Signer::start);
        &SHARED
    }

    fn start() -> Self {
        let cluster = Cluster::start(&["--enable-bootstrap-token-auth"]);
        let (admin, authority) = (&cluster.admin, cluster.authority.own());
        let requests = "system:certificates.k8s.io:certificatesigningrequests";
        let mut reader = named("cluster-info");
        reader["rules"] = json!([{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cluster-info"], "verbs": ["get"]}]);
        admin.post(&format!("{RBAC}/clusterroles"), &reader).ok();
        for (role, group) in [
            ("system:node-bootstrapper".into(), "system:bootstrappers"),
            (format!("{requests}:nodeclient"), APPROVED),
            (format!("{requests}:selfnodeclient"), "system:nodes"),
            ("cluster-info".into(), "system:unauthenticated"),
        ] {
            let mut binding = named(&format!("test:{group}"));
            binding["roleRef"] = json!({"kind": "ClusterRole", "name": role});
            binding["subjects"] = json!([{"kind": "Group", "name": group}]);
            admin
                .post(&format!("{RBAC}/clusterrolebindings"), &binding)
                .ok();
        }
        let pem = BASE64_STANDARD.encode(fs::read(&authority.certificate).unwrap());
        let mut info = named("cluster-info");
        info["data"] = json!({"kubeconfig": format!(
            "apiVersion: v1\nclusters:\n- cluster:\n    certificate-authority-data: {pem}\n    server: {}\n  name: \"\"\n\
             contexts: null\ncurrent-context: \"\"\nkind: Config\npreferences: {{}}\nusers: null\n",
            cluster.url()
        )});
        admin
            .post("/api/v1/namespaces/kube-public/configmaps", &info)
            .ok();

        let directory = scratch::directory();
        let master = cluster.authority.issue("/O=system:masters/CN=manager");
        let kubeconfig = master.kubeconfig(&cluster.url()).to_string();
        fs::write(directory.join("kubeconfig"), kubeconfig).unwrap();
        let mut manager = tool("kube-controller-manager");
        manager
            .current_dir(&directory)
            .args([
                "--kubeconfig=kubeconfig",
                "--secure-port=0",
                "--leader-elect=false",
            ])
            .arg("--controllers=csrapproving,csrsigning,bootstrapsigner")
            .arg("--cluster-signing-duration=20s")
            .arg("--cluster-signing-cert-file")
            .arg(&authority.certificate)
            .arg("--cluster-signing-key-file")
            .arg(&authority.key);
        Self {
            _manager: Daemon::start(manager, directory.join("kube-controller-manager.log")),
            cluster,
        }
    }

    /// A new bootstrap token, which the cluster has signed for.
    pub fn token(&self, group: &str) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("t{:05}", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut secret = named(&format!("bootstrap-token-{id}"));
        secret["type"] = json!("bootstrap.kubernetes.io/token");
        secret["stringData"] = json!({
            "token-id": id,
            "token-secret": "hunter2hunter2xx",
            "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true",
            "auth-extra-groups": group,
        });
        let admin = &self.cluster.admin;
        admin
            .post("/api/v1/namespaces/kube-system/secrets", &secret)
            .ok();
        eventually("cluster-info is signed", || {
            admin.get(CLUSTER_INFO).ok()["data"][format!("jws-kubeconfig-{id}")].is_string()
        });
        format!("{id}.hunter2hunter2xx")
    }

    /// As kubeadm's documentation works it out.
    pub fn pin(&self) -> String {
        let script = r#"openssl x509 -pubkey -noout -in "$0" | openssl pkey -pubin -outform der | sha256sum"#;
        let authority = &self.cluster.authority.own().certificate;
        let sum = output(Command::new("sh").args(["-c", script]).arg(authority));
        format!("sha256:{}", &sum[..64])
    }

    /// A node's requests to one signer, each with what openssl reads in it.
    pub fn requests(&self, node: &str, signer: &str) -> Vec<(Value, String)> {
        let path = format!("{REQUESTS}?fieldSelector=spec.signerName%3Dkubernetes.io/{signer}");
        let list = self.cluster.admin.get(&path).ok();
        let describe = |request: &Value| {
            let file = scratch::directory().join("csr");
            let pem = BASE64_STANDARD.decode(request["spec"]["request"].as_str().unwrap());
            fs::write(&file, pem.unwrap()).unwrap();
            let words = "req -noout -text -verify -nameopt compat -in".split(' ');
            let text = output(Command::new("openssl").args(words).arg(file));
            (request.clone(), text)
        };
        let subject = format!("CN=system:node:{node}\n");
        let all = items(&list).iter().map(describe);
        all.filter(|(_, text)| text.contains(&subject)).collect()
    }

    /// `verdict` is `Approved` or `Denied`.
    pub fn decide(&self, request: &Value, verdict: &str) {
        let condition = json!({"type": verdict, "status": "True", "message": "by the test"});
        let path = format!("{REQUESTS}/{}/approval", name(request));
        let patch = json!({"status": {"conditions": [condition]}});
        self.cluster.admin.patch(&path, &patch).ok();
    }
}
