//! The flags that say where the node's other programs keep their things.

use std::path::{Path, PathBuf};

use crate::autonomy::HostPaths;
use crate::host::k0s;

#[derive(clap::Args)]
#[command(next_help_heading = "The node")]
pub struct HostFlags {
    /// kubelet's --root-dir, which has its config.yaml and its pods' directories [default: /var/lib/kubelet, or that of k0s]
    #[arg(long, value_name = "DIR")]
    kubelet_root_dir: Option<PathBuf>,
    /// The container runtime's socket, as kubelet is given it [default: unix:///run/containerd/containerd.sock, or that of k0s]
    #[arg(long, value_name = "URL", value_parser = socket)]
    container_runtime_endpoint: Option<PathBuf>,
    /// Where the container runtime finds the network plugin's configuration
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// kubelet's podLogsDir
    #[arg(long, value_name = "DIR", default_value = "/var/log/pods")]
    pod_logs_dir: PathBuf,
}

impl HostFlags {
    pub fn paths(&self, kubeconfig: &Path) -> HostPaths {
        let kubeconfig = k0s::or_workers(kubeconfig);
        let is_k0s = k0s::is_workers(kubeconfig);
        let (root, socket) = match is_k0s {
            true => (kubeconfig.with_file_name("kubelet"), k0s::RUNTIME_SOCKET),
            false => ("/var/lib/kubelet".into(), "/run/containerd/containerd.sock"),
        };
        let kubelet_root = self.kubelet_root_dir.clone().unwrap_or(root);
        HostPaths {
            is_k0s,
            kubelet_config: if is_k0s {
                k0s::KUBELET_CONFIG.into()
            } else {
                kubelet_root.join("config.yaml")
            },
            kubelet_root,
            runtime_socket: self
                .container_runtime_endpoint
                .clone()
                .unwrap_or(socket.into()),
            network_config: self.cni_conf_dir.clone(),
            pod_logs: self.pod_logs_dir.clone(),
        }
    }
}

fn socket(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text.trim().trim_start_matches("unix://"));
    (path.is_absolute().then_some(path)).ok_or("write it like unix:///run/crio/crio.sock")
}
