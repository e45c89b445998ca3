//! `holdfast kubelet attach` and `detach`, on a kubeadm node. `k0s.rs` has those of a k0s worker.
//!
//! A drop-in of kubelet's unit reads one file in kubelet's own directory. So `/etc` may be read-only,
//! and `kubeadm reset` detaches kubelet, as it must before the node can join again.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::detach::Dependents;
use super::flags::Flags;
use super::k0s::Worker;
use super::{BoxError, ask, kubeconfig};
use crate::host::kubelet::Service;
use crate::host::secret::{self, Secret};
use crate::host::{Peer, files};
use crate::server::control::Command;

/// Where kubeadm's unit keeps `--kubeconfig` and `--bootstrap-kubeconfig`.
const VARIABLE: &str = "KUBELET_KUBECONFIG_ARGS";
const WAIT_INTERVAL: Duration = Duration::from_secs(2);
/// Its presence keeps `holdfast-attach.service` from undoing the choice at the next boot.
const DETACHED: &str = "# `holdfast kubelet detach` pointed kubelet back at the API server.\n";

#[derive(clap::Args)]
pub struct Kubelet {
    #[command(subcommand)]
    action: Action,
    /// Where the two files for kubelet go
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/kubelet",
        global = true
    )]
    kubelet_dir: PathBuf,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Point kubelet at the agent, and restart it. Refuses unless the agent is ready
    Attach {
        /// Wait until the agent is ready, however long that takes
        #[arg(long)]
        wait: bool,
    },
    /// Point kubelet back at the API server, and restart it and the containers that dial the agent
    Detach {
        /// Even if the node is offline, or such a container would not start again
        #[arg(long)]
        force: bool,
    },
    /// Give kubelet a secret if this host cannot tell it from a pod. Its unit runs this at each start
    Prepare,
}

impl Kubelet {
    /// Whether it needs neither the agent nor its settings.
    pub fn is_standalone(&self) -> bool {
        matches!(self.action, Action::Prepare)
    }

    /// Returns what it did.
    pub fn run(&self, flags: Flags) -> Result<String, BoxError> {
        let root = &flags.root_dir;
        let directory = std::path::absolute(&self.kubelet_dir)?;
        let files = Files::of(&directory);
        let wait = match self.action {
            Action::Attach { wait } => wait,
            Action::Detach { force } => {
                return match Worker::find(&flags) {
                    Some(worker) => worker.detach(&flags, force),
                    None => files.detach(&flags, force),
                };
            }
            Action::Prepare => return files.prepare(),
        };
        loop {
            // Which kind of node this is shows only once it has joined.
            let (listener, worker) = (listener(root), Worker::find(&flags));
            match listener {
                Ok(listener) => {
                    return match worker {
                        Some(worker) => worker.attach(&flags, &listener),
                        None => files.attach(&listener, root),
                    };
                }
                Err(cause) if !wait => Err(format!(
                    "the agent is not ready: {cause}; see `holdfast check`, or use --wait"
                ))?,
                Err(_) if worker.map_or_else(|| files.is_detached(), |it| it.is_detached()) => {
                    return Ok("kubelet stays detached.".into());
                }
                Err(_) => std::thread::sleep(WAIT_INTERVAL),
            }
        }
    }
}

/// The agent's URL, if kubelet would find its pods there.
fn listener(root: &Path) -> Result<String, BoxError> {
    let status = ask::status(root)?;
    let mut obstacles = status.check.obstacles.iter();
    let lack = obstacles.find(|obstacle| ["missing", "agent"].contains(&&*obstacle.kind));
    match (status.listener, lack) {
        (Some(_), Some(lack)) if !status.link.up => {
            Err(format!("it is offline, and {}", lack.problem).into())
        }
        (Some(listener), _) => Ok(listener),
        (None, lack) => Err(lack.map_or("it has no listener", |it| &it.problem).into()),
    }
}

struct Files {
    environment: PathBuf,
    kubeconfig: PathBuf,
}

impl Files {
    fn of(directory: &Path) -> Self {
        Self {
            environment: directory.join("holdfast.env"),
            kubeconfig: directory.join("holdfast.kubeconfig"),
        }
    }

    /// The copies that hold kubelet's secret. The drop-in reads them last.
    fn with_secret() -> Self {
        Self::of(Path::new(secret::DIRECTORY))
    }

    fn flags(&self) -> String {
        format!(
            "--kubeconfig={} --bootstrap-kubeconfig=",
            self.kubeconfig.display()
        )
    }

    /// What the environment file holds while kubelet is attached.
    fn attached(&self) -> String {
        format!("{VARIABLE}=\"{}\"\n", self.flags())
    }

    fn is_detached(&self) -> bool {
        holds(&self.environment, DETACHED)
    }

    fn attach(&self, listener: &str, root: &Path) -> Result<String, BoxError> {
        let flags = self.flags();
        let service = Service::find();
        if let Some(objection) = service.as_ref().and_then(|unit| self.objection(unit)) {
            Err(format!("cannot attach kubelet: {objection}"))?;
        }
        let moved = write(&self.kubeconfig, &kubeconfig::of_server(listener))?;
        let environment = self.attached();
        if !holds(&self.environment, &environment) {
            ask::ask(root, &Command::Attaching, &mut |_| Ok(()))?;
        }
        write(&self.environment, &environment)?;
        Ok(match service {
            None => format!("No systemd runs here. Restart kubelet with {flags}"),
            Some(service) => format!(
                "kubelet points at {listener}{}.",
                self.settle(&service, true, moved)?
            ),
        })
    }

    /// The agent demands the secret whenever its file exists, so the file is made only for a kubelet that is
    /// about to be given it.
    fn prepare(&self) -> Result<String, BoxError> {
        if !holds(&self.environment, &self.attached()) || Peer::can_detect_pods() {
            if Path::new(secret::DIRECTORY).exists() {
                fs::remove_dir_all(secret::DIRECTORY)?;
            }
            return Ok("kubelet needs no secret.".into());
        }
        let kubeconfig = fs::read_to_string(&self.kubeconfig)?;
        let (before, after) = (kubeconfig.split_once("http://"))
            .ok_or_else(|| format!("{} names no listener", self.kubeconfig.display()))?;
        let (secret, copies) = (Secret::read_or_make()?, Self::with_secret());
        let kubeconfig = format!("{before}http://{}@{after}", secret.user_info());
        write(&copies.kubeconfig, &kubeconfig)?;
        write(&copies.environment, &copies.attached())?;
        Ok(format!("kubelet must start with {}", copies.flags()))
    }

    /// Why writing the files would change nothing.
    fn objection(&self, service: &Service) -> Option<String> {
        let environment = self.environment.display().to_string();
        if !service.mentions(VARIABLE) {
            Some(format!(
                "there is no kubelet.service that takes its kubeconfig from ${VARIABLE}, as kubeadm's does"
            ))
        } else if !service.mentions(&environment) {
            Some(format!(
                "kubelet.service does not read {environment}; install the drop-in 20-holdfast.conf, and run `systemctl daemon-reload`"
            ))
        } else if let Some([_, .., last]) = service.kubeconfigs().as_deref() {
            Some(format!(
                "it runs with a second --kubeconfig ({last}), which would win; remove that from kubeadm-flags.env or KUBELET_EXTRA_ARGS"
            ))
        } else {
            None
        }
    }

    fn detach(&self, flags: &Flags, force: bool) -> Result<String, BoxError> {
        let dependents =
            Dependents::of_detach(flags, holds(&self.environment, &self.attached()), force)?;
        if self.environment.parent().is_some_and(Path::exists) {
            write(&self.environment, DETACHED)?;
        }
        let Some(service) = Service::find() else {
            return Ok(format!(
                "No systemd runs here. Restart kubelet with its own kubeconfig.{}",
                dependents.left_running()
            ));
        };
        let restarted = self.settle(&service, false, false)?;
        Ok(format!(
            "kubelet points at the API server{restarted}.{}",
            dependents.restart(service.kubeconfigs().is_some())?
        ))
    }

    /// Restarts kubelet if its running arguments are out of date, so that a repeat finishes an interrupted
    /// run.
    fn settle(&self, service: &Service, attached: bool, moved: bool) -> Result<&str, BoxError> {
        let Some(kubeconfigs) = service.kubeconfigs() else {
            return Ok(" from its next start");
        };
        let ours = [&self.kubeconfig, &Self::with_secret().kubeconfig];
        let is_ours = |path: &&str| ours.iter().any(|ours| Path::new(path) == *ours);
        if kubeconfigs.last().is_some_and(is_ours) == attached && !moved {
            return Ok(" already");
        }
        service
            .restart()
            .map_err(|cause| format!("cannot restart kubelet: {cause}; see `systemctl status kubelet`, and run this again"))?;
        Ok(", and was restarted")
    }
}

pub(super) fn holds(path: &Path, content: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|present| present == content)
}

/// Returns whether that changed the file.
pub(super) fn write(path: &Path, content: &str) -> Result<bool, String> {
    if holds(path, content) {
        return Ok(false);
    }
    files::replace(path, content.as_bytes())
        .map(|()| true)
        .map_err(|cause| format!("cannot write {}: {cause}", path.display()))
}
