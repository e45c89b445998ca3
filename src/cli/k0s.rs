//! `holdfast kubelet attach` and `detach` on a k0s worker.
//!
//! k0s reads its profile with kubelet's kubeconfig before it starts a kubelet, so that file itself must
//! point at the agent. It also takes the CA and the client certificate from there, which client-go
//! reads only for a server that has TLS.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::detach::Dependents;
use super::flags::Flags;
use super::kubelet::{holds, write};
use super::{BoxError, ask};
use crate::auth::AllowedPeer;
use crate::certs::{self, Authority, Certified};
use crate::config::Kubeconfig;
use crate::host::kubelet::K0sWorker;
use crate::host::{Peer, k0s};
use crate::server::control::Command;

const LOAD_BALANCER: &str = "/run/k0s/nllb";
const ATTACHED: &str = "attached\n";
const DETACHED: &str = "detached\n";

pub struct Worker {
    kubeconfig: PathBuf,
    /// How k0s was last restarted. Its presence keeps `holdfast-attach.service` from undoing the choice.
    state: PathBuf,
}

impl Worker {
    /// `None` if this node is no k0s worker that has joined.
    pub fn find(flags: &Flags) -> Option<Self> {
        let kubeconfig = k0s::or_workers(&flags.kubeconfig);
        k0s::is_workers(kubeconfig).then(|| Self {
            kubeconfig: kubeconfig.into(),
            state: kubeconfig.with_file_name("holdfast.state"),
        })
    }

    pub fn is_detached(&self) -> bool {
        holds(&self.state, DETACHED)
    }

    pub fn attach(&self, flags: &Flags, listener: &str) -> Result<String, BoxError> {
        let (service, was_attached) = (K0sWorker::find(), k0s::is_attached(&self.kubeconfig));
        let is_online = ask::host(&flags.root_dir)?.is_online;
        if let Some(objection) = objection(flags, service.as_ref(), is_online || was_attached) {
            Err(format!("cannot attach k0s: {objection}"))?;
        }
        let address = listener.trim_start_matches("http://").parse()?;
        let attached = self.pointing_at(address)?;
        if !was_attached {
            write(
                &k0s::original(&self.kubeconfig),
                &fs::read_to_string(&self.kubeconfig)?,
            )?;
            ask::ask(&flags.root_dir, &Command::Attaching, &mut |_| Ok(()))?;
        }
        let outcome = self.switch(service, &attached, ATTACHED)?;
        Ok(format!("k0s points at https://{address}{outcome}."))
    }

    pub fn detach(&self, flags: &Flags, force: bool) -> Result<String, BoxError> {
        let dependents = Dependents::of_detach(flags, k0s::is_attached(&self.kubeconfig), force)?;
        let direct = k0s::direct(&self.kubeconfig);
        let direct = fs::read_to_string(&direct).map_err(|cause| {
            format!(
                "cannot read {}: {cause}; join the node anew",
                direct.display()
            )
        })?;
        let service = K0sWorker::find().filter(|it| it.is_installed);
        let restarts = service.is_some();
        let outcome = self.switch(service, &direct, DETACHED)?;
        let containers = if restarts {
            dependents.restart(true)?
        } else {
            dependents.left_running()
        };
        Ok(format!(
            "k0s points at the API server{outcome}.{containers}"
        ))
    }

    /// The kubeconfig for that, with the node's own certificate and the cluster's CA as before.
    fn pointing_at(&self, listener: SocketAddr) -> Result<String, BoxError> {
        let direct = Kubeconfig::load(&k0s::direct(&self.kubeconfig), None)?;
        let [certificate, key] = direct.client_files().ok_or("cannot attach k0s: its kubeconfig names no file with the node's certificate; join the node with a token")?;
        let path = k0s::serving_certificate(&self.kubeconfig);
        let fits =
            |pem: &String| Certified::parse(pem).is_ok_and(|it| it.names_address(&listener.ip()));
        let serving = match fs::read_to_string(&path).ok().filter(fits) {
            Some(earlier) => earlier,
            None => Authority::issue_once(listener.ip())?,
        };
        write(&path, &serving)?;
        let mut roots = direct.roots()?;
        roots.extend(certs::certificates(&serving)?.pop());
        let cluster = json!({"server": format!("https://{listener}"), "certificate-authority-data": BASE64_STANDARD.encode(certs::bundle(&roots))});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "holdfast",
            "clusters": [{"name": "holdfast", "cluster": cluster}],
            "users": [{"name": "node", "user": {"client-certificate": certificate, "client-key": key}}],
            "contexts": [{"name": "holdfast", "context": {"cluster": "holdfast", "user": "node"}}],
        });
        Ok(format!("{}{kubeconfig:#}\n", k0s::ATTACHED))
    }

    /// The state is written last, so that a repeat finishes an interrupted run.
    fn switch(
        &self,
        service: Option<K0sWorker>,
        kubeconfig: &str,
        state: &str,
    ) -> Result<&str, BoxError> {
        let was_never_attached = state == DETACHED && !k0s::original(&self.kubeconfig).exists();
        let is_settled = was_never_attached || holds(&self.state, state);
        let outcome = match (write(&self.kubeconfig, kubeconfig)?, service) {
            (false, _) if is_settled => " already",
            (_, None) => " once it is restarted",
            (_, Some(service)) => {
                service.restart().map_err(|cause| format!("cannot restart k0s: {cause}; see `systemctl status k0sworker`, and run this again"))?;
                ", and was restarted"
            }
        };
        write(&self.state, state)?;
        Ok(outcome)
    }
}

fn objection(
    flags: &Flags,
    service: Option<&K0sWorker>,
    has_profile: bool,
) -> Option<&'static str> {
    let lends_to_pods = (flags.lend_node_identity.iter())
        .any(|it| matches!(it, AllowedPeer::Pods | AllowedPeer::Anyone));
    Some(if service.is_some_and(|it| !it.is_installed) {
        "there is no k0sworker.service; a controller has the API server at hand, and needs no agent"
    } else if Path::new(LOAD_BALANCER).exists() {
        "its node-local load balancing would take kubelet past the agent; turn that off, and give the agent the servers with --server-addr"
    } else if !lends_to_pods && !Peer::can_detect_pods() {
        "with cgroup v1 the agent cannot tell its kubelet from a pod that runs as root; boot with systemd.unified_cgroup_hierarchy=1, or accept that with --lend-node-identity=pods"
    } else if !has_profile {
        "the node is offline, and k0s must read its worker profile through the agent once; wait for the link"
    } else {
        return None;
    })
}
