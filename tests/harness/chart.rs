//! The Helm chart, installed by helm itself.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::cluster::Cluster;
use super::http::Client;
use super::pki::Authority;
use super::process::{output, tool};
use super::scratch;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/helm/holdfast");
/// Not kube-system, so that anything tied to that namespace shows.
pub const NAMESPACE: &str = "holdfast-system";
/// The controller, as the API server knows it.
pub const ACCOUNT: &str = "system:serviceaccount:holdfast-system:holdfast-controller";

/// The last release's.
pub fn released_chart() -> PathBuf {
    let source = output(&mut Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/released"
    )));
    Path::new(source.trim()).join("packaging/helm/holdfast")
}

pub struct Release {
    pub admin: Client,
    kubeconfig: Value,
    home: PathBuf,
}

impl Release {
    /// A release that has not been installed.
    pub fn on(cluster: &Cluster) -> Self {
        Self::at(cluster.address, &cluster.authority)
    }

    /// The same, for any API server that trusts `authority`.
    pub fn at(server: SocketAddr, authority: &Authority) -> Self {
        let credential = authority.issue("/O=system:masters/CN=helm");
        let kubeconfig = credential.kubeconfig(&format!("https://{server}"));
        let home = scratch::directory();
        fs::write(home.join("kubeconfig"), kubeconfig.to_string()).unwrap();
        Self {
            admin: Client::new(server, Some(credential.client_tls())),
            kubeconfig,
            home,
        }
    }

    pub fn helm(&self) -> Command {
        let mut helm = tool("helm");
        helm.current_dir(&self.home).env("HOME", &self.home).args([
            "--kubeconfig=kubeconfig",
            "--namespace",
            NAMESPACE,
        ]);
        helm
    }

    /// Installs or upgrades it, with values such as `requireGrant=true`.
    pub fn install(&self, values: &[&str]) {
        self.install_from(CHART.as_ref(), values);
    }

    pub fn install_from(&self, chart: &Path, values: &[&str]) {
        let mut helm = self.helm();
        helm.args(["upgrade", "--install", "--create-namespace", "holdfast"])
            .arg(chart);
        output(helm.args(values.iter().flat_map(|value| ["--set", value])));
    }

    /// A kubeconfig with a token of the chart's service account.
    pub fn account_kubeconfig(&self) -> Value {
        let path =
            format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/holdfast-controller/token");
        let request = json!({"spec": {"expirationSeconds": 86_400}});
        let reply = self.admin.post(&path, &request).ok();
        let mut kubeconfig = self.kubeconfig.clone();
        kubeconfig["users"][0]["user"] = json!({"token": reply["status"]["token"]});
        kubeconfig
    }
}
