//! The flags of the admin routes.

use std::path::PathBuf;

use crate::server::AdminSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Upgrades")]
pub struct AdminFlags {
    /// kubelet's directory of static pods, in which an OTA upgrade replaces a manifest
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/manifests")]
    pod_manifest_path: PathBuf,
}

impl AdminFlags {
    pub fn settings(self) -> AdminSettings {
        AdminSettings {
            manifests: self.pod_manifest_path,
        }
    }
}
