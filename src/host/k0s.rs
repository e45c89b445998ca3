//! Where a k0s worker keeps its things, and what `holdfast kubelet attach` puts beside its kubeconfig.

use std::fs;
use std::path::{Path, PathBuf};

pub const KUBEADM_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBECONFIG: &str = "/var/lib/k0s/kubelet.conf";

pub const KUBELET_CONFIG: &str = "/run/k0s/kubelet/config.yaml";
pub const RUNTIME_SOCKET: &str = "/run/k0s/containerd.sock";
/// The first line of a kubeconfig that points at the agent.
pub const ATTACHED: &str =
    "# `holdfast kubelet attach` wrote this. The original ends in .direct.\n";

/// The node's kubeconfig, given the one that is set. Where kubeadm's is absent, that of k0s stands for it.
pub fn or_workers(kubeconfig: &Path) -> &Path {
    let is_worker =
        kubeconfig == KUBEADM_KUBECONFIG && !kubeconfig.exists() && Path::new(KUBECONFIG).exists();
    if is_worker {
        Path::new(KUBECONFIG)
    } else {
        kubeconfig
    }
}

/// Whether it is in a data directory of k0s.
pub fn is_workers(kubeconfig: &Path) -> bool {
    kubeconfig == KUBECONFIG || kubeconfig.with_file_name("worker-profile.yaml").exists()
}

pub fn is_attached(kubeconfig: &Path) -> bool {
    fs::read(kubeconfig).is_ok_and(|text| text.starts_with(ATTACHED.as_bytes()))
}

/// The kubeconfig that points at the real API server.
pub fn direct(kubeconfig: &Path) -> PathBuf {
    match or_workers(kubeconfig) {
        attached if is_attached(attached) => original(attached),
        other => other.into(),
    }
}

pub fn original(kubeconfig: &Path) -> PathBuf {
    kubeconfig.with_added_extension("direct")
}

/// The certificate and key that the agent shows to k0s and its kubelet.
pub fn serving_certificate(kubeconfig: &Path) -> PathBuf {
    kubeconfig.with_file_name("holdfast-serving.pem")
}
