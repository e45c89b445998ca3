//! etcd, kube-apiserver and kube-controller-manager on loopback, with the chart installed.

#![allow(dead_code)]

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::chart::Release;
use crate::harness::cluster::Cluster;
use crate::harness::controller::Controller;
use crate::harness::fake_node::FakeNode;
use crate::harness::http::Client;
use crate::harness::objects::{items, named};
use crate::harness::process::{Daemon, tool};
use crate::harness::scratch;
use crate::harness::wait::within;

/// How long a node may be silent before its Ready is Unknown.
pub const GRACE: Duration = Duration::from_secs(8);

pub struct Options {
    /// Whether kube-controller-manager runs its node lifecycle controller.
    pub stock_lifecycle: bool,
    /// The chart's `nodeLifecycle`, and `--node-lifecycle` for each [`Plane::controller`].
    pub node_lifecycle: bool,
    /// Flags for both lifecycle controllers. They replace the plane's own of the same name.
    pub lifecycle_flags: Vec<String>,
    /// Controllers besides taint eviction and EndpointSlices, such as `replicaset-controller`.
    pub controllers: Vec<&'static str>,
    /// Further flags for kube-controller-manager alone, and for kube-apiserver.
    pub manager_flags: Vec<&'static str>,
    pub server_flags: Vec<&'static str>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            stock_lifecycle: true,
            node_lifecycle: false,
            lifecycle_flags: Vec::new(),
            controllers: Vec::new(),
            manager_flags: Vec::new(),
            server_flags: Vec::new(),
        }
    }
}

impl Options {
    /// Ours in place of the stock lifecycle controller.
    pub fn node_lifecycle() -> Self {
        Self {
            stock_lifecycle: false,
            node_lifecycle: true,
            ..Self::default()
        }
    }

    fn lifecycle_flags(&self) -> Vec<String> {
        let mut flags = vec![
            "--node-monitor-period=1s".to_owned(),
            format!("--node-monitor-grace-period={}s", GRACE.as_secs()),
            "--node-startup-grace-period=20s".to_owned(),
            "--node-eviction-rate=100".to_owned(),
        ];
        let name = |flag: &str| flag.split('=').next().map(str::to_owned);
        flags.retain(|own| {
            !self
                .lifecycle_flags
                .iter()
                .any(|flag| name(flag) == name(own))
        });
        flags.extend(self.lifecycle_flags.iter().cloned());
        flags
    }
}

/// It starts with no nodes. Kubernetes evicts nothing while every node is silent, nor from a small
/// zone where three or more, and 55%, are: keep Ready nodes, or set `--unhealthy-zone-threshold=1`.
pub struct Plane {
    manager: Mutex<Option<Daemon>>,
    pub cluster: Arc<Cluster>,
    pub admin: Client,
    pub release: Release,
    options: Options,
}

impl Plane {
    pub fn start(options: Options) -> Self {
        let cluster = Cluster::start(&options.server_flags);
        let release = Release::on(&cluster);
        release.install(&[&format!("nodeLifecycle={}", options.node_lifecycle)]);
        let plane = Self {
            manager: Mutex::default(),
            admin: cluster.admin.clone(),
            cluster,
            release,
            options,
        };
        let accounts = "/api/v1/namespaces/default/serviceaccounts";
        plane.admin.post(accounts, &named("default")).ok();
        plane.restart_manager();
        plane
    }

    /// Starts kube-controller-manager, after SIGKILL if it is running.
    pub fn restart_manager(&self) {
        self.stop_manager();
        let directory = scratch::directory();
        let credential = self
            .cluster
            .authority
            .issue("/CN=system:kube-controller-manager");
        let kubeconfig = credential.kubeconfig(&self.cluster.url());
        fs::write(directory.join("kubeconfig"), kubeconfig.to_string()).unwrap();
        let mut controllers = vec!["taint-eviction-controller", "endpointslice-controller"];
        controllers.extend(&self.options.controllers);
        controllers.extend(
            self.options
                .stock_lifecycle
                .then_some("node-lifecycle-controller"),
        );

        let mut command = tool("kube-controller-manager");
        command
            .current_dir(&directory)
            .args([
                "--kubeconfig=kubeconfig",
                "--use-service-account-credentials",
            ])
            .args(["--secure-port=0", "--leader-elect=false", "--v=1"])
            .arg(format!("--controllers={}", controllers.join(",")))
            .args(self.options.lifecycle_flags())
            .args(&self.options.manager_flags);
        let mut daemon = Daemon::start(command, directory.join("kube-controller-manager.log"));
        within(
            Duration::from_secs(180),
            "the controllers have started",
            || {
                daemon.assert_running();
                daemon.log().matches("\"Started controller\"").count() >= controllers.len()
            },
        );
        *self.manager.lock().unwrap() = Some(daemon);
    }

    pub fn stop_manager(&self) {
        *self.manager.lock().unwrap() = None;
    }

    /// A replica that has not been started.
    pub fn replica(&self) -> Controller {
        let mut controller = Controller::new(&self.release.account_kubeconfig());
        if self.options.node_lifecycle {
            controller.flags.push("--node-lifecycle".to_owned());
            controller.flags.extend(self.options.lifecycle_flags());
        }
        controller
    }

    /// A replica that is ready, with further flags.
    pub fn controller(&self, flags: &[&str]) -> Controller {
        let mut controller = self.replica();
        controller
            .flags
            .extend(flags.iter().map(|&flag| flag.to_owned()));
        controller.start();
        controller
    }

    pub fn node(&self, name: &str) -> FakeNode {
        FakeNode::register(&self.admin, name, &json!({}))
    }

    pub fn node_in_zone(&self, name: &str, zone: &str) -> FakeNode {
        let labels = json!({"topology.kubernetes.io/zone": zone});
        FakeNode::register(&self.admin, name, &labels)
    }

    /// The events about the objects of this name.
    pub fn events(&self, name: &str) -> Vec<Value> {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={name}");
        items(&self.admin.get(&path).ok()).to_vec()
    }
}

/// A name that no other test has, for those that share a plane.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
