//! The flags that say where the node's other programs keep their things.

use std::path::PathBuf;

use crate::autonomy::HostPaths;

#[derive(clap::Args)]
#[command(next_help_heading = "The node")]
pub struct HostFlags {
    /// kubelet's --root-dir, which has its config.yaml and its pods' directories
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_root_dir: PathBuf,
    /// The container runtime's socket, as kubelet is given it
    #[arg(long, value_name = "URL", default_value = "unix:///run/containerd/containerd.sock", value_parser = socket)]
    container_runtime_endpoint: PathBuf,
    /// Where the container runtime finds the network plugin's configuration
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// kubelet's podLogsDir
    #[arg(long, value_name = "DIR", default_value = "/var/log/pods")]
    pod_logs_dir: PathBuf,
}

impl HostFlags {
    pub fn paths(&self) -> HostPaths {
        HostPaths {
            kubelet_root: self.kubelet_root_dir.clone(),
            runtime_socket: self.container_runtime_endpoint.clone(),
            network_config: self.cni_conf_dir.clone(),
            pod_logs: self.pod_logs_dir.clone(),
        }
    }
}

fn socket(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text.trim().trim_start_matches("unix://"));
    (path.is_absolute().then_some(path)).ok_or("write it like unix:///run/crio/crio.sock")
}
