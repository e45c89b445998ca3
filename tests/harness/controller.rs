//! One replica of the built controller, on loopback ports of its own.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::{env, fs};

use serde_json::Value;

use super::chart::NAMESPACE;
use super::http::Client;
use super::ports::free_address;
use super::process::{Daemon, command};
use super::scratch;
use super::wait::eventually;

pub const BINARY: &str = env!("CARGO_BIN_EXE_holdfast-controller");

/// Changes to the public fields take effect at the next start.
pub struct Controller {
    /// The debug build, unless `HOLDFAST_TEST_CONTROLLER` names another.
    pub program: String,
    pub kubeconfig: PathBuf,
    pub flags: Vec<String>,
    pub health: SocketAddr,
    pub webhook: SocketAddr,
    /// Where the API server is told to call: `webhook`, unless replicas are to share an address.
    pub webhook_url: String,
    /// A network namespace to run in, other than the test process's.
    pub network: Option<PathBuf>,
    daemon: Option<Daemon>,
}

impl Controller {
    /// A replica that has not been started.
    pub fn new(kubeconfig: &Value) -> Self {
        let (file, webhook) = (scratch::directory().join("kubeconfig"), free_address());
        fs::write(&file, kubeconfig.to_string()).unwrap();
        Self {
            program: env::var("HOLDFAST_TEST_CONTROLLER").unwrap_or_else(|_| BINARY.into()),
            kubeconfig: file,
            flags: Vec::new(),
            health: free_address(),
            webhook,
            webhook_url: format!("https://{webhook}"),
            network: None,
            daemon: None,
        }
    }

    /// Starts it, after SIGKILL if it is running, and does not wait.
    pub fn spawn(&mut self) -> &mut Daemon {
        self.kill();

        let mut command = command(self.network.as_ref().map_or(&*self.program, |_| "nsenter"));
        if let Some(network) = &self.network {
            command
                .arg(format!("--net={}", network.display()))
                .arg(&self.program);
        }
        command
            .arg(format!("--kubeconfig={}", self.kubeconfig.display()))
            .arg(format!("--namespace={NAMESPACE}"))
            .arg(format!("--health-addr={}", self.health))
            .arg(format!("--webhook-bind-address={}", self.webhook.ip()))
            .arg(format!("--webhook-port={}", self.webhook.port()))
            .arg(format!("--webhook-url={}", self.webhook_url))
            .args(&self.flags);
        let log = scratch::directory().join("holdfast-controller.log");
        self.daemon.insert(Daemon::start(command, log))
    }

    /// Like [`Self::spawn`], but returns once it is ready.
    #[track_caller]
    pub fn start(&mut self) {
        let (health, daemon) = (self.client(), self.spawn());
        eventually("the controller is ready", || {
            daemon.assert_running();
            health.answers("/readyz")
        });
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.daemon.as_mut().unwrap().terminate()
    }

    pub fn daemon(&mut self) -> &mut Daemon {
        self.daemon.as_mut().unwrap()
    }

    /// The log since the last start.
    pub fn log(&self) -> String {
        self.daemon.as_ref().unwrap().log()
    }

    /// Talks to its health address.
    pub fn client(&self) -> Client {
        Client::new(self.health, None)
    }

    pub fn metrics(&self) -> String {
        self.client().get("/metrics").expect(200).text()
    }

    /// The value of a series, written as it is served: `name` or `name{label="value"}`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.metrics()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
