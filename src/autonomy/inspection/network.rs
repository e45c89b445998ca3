//! Whether the network plugin gives pods their addresses without the cloud.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use tokio::time::timeout;

use super::{FILE_TIME, Finding, Findings, read};
use crate::api::object::items;
use crate::host::blocking;
use crate::node::Pod;

/// By their type in the configuration. docs/operate.md has the evidence.
const SELF_SUFFICIENT: &str = "bridge flannel host-device ipvlan macvlan ptp vlan";
const DEPENDENT: &str = "calico cilium-cni multus multus-shim";

pub async fn inspect(directory: &Path, pods: &[Arc<Pod>], found: &mut Findings) {
    let plugins = plugins_in(directory).await.unwrap_or_default();
    let is_among = |names: &str, plugin: &str| names.split(' ').any(|name| name == plugin);
    let dependent = plugins.iter().find(|plugin| is_among(DEPENDENT, plugin));
    let (list, problem, fix) = match (dependent, plugins.first()) {
        (Some(plugin), _) => (
            &mut found.obstacles,
            format!(
                "the network plugin {plugin} must write to the API server before a pod gets its address"
            ),
            "use flannel or bridge, or put the pod on the host's network",
        ),
        (None, Some(plugin)) if is_among(SELF_SUFFICIENT, plugin) => return,
        (None, Some(plugin)) => (
            &mut found.warnings,
            format!("it is not known whether the network plugin {plugin} starts offline"),
            "try an offline reboot",
        ),
        (None, None) => (
            &mut found.warnings,
            format!(
                "the network plugin was not checked, since {} has no configuration that can be read",
                directory.display()
            ),
            "say with --cni-conf-dir where the runtime finds it",
        ),
    };
    let on_pod_network = pods.iter().filter(|pod| !pod.is_on_host_network);
    list.extend(Finding::new("network", problem, fix).of_any(on_pod_network));
}

/// Runtimes use the first file by name.
async fn plugins_in(directory: &Path) -> Option<Vec<String>> {
    let is_config = |path: &PathBuf| {
        (path.extension()).is_some_and(|it| it == "conf" || it == "conflist" || it == "json")
    };
    let directory = directory.to_owned();
    let first = blocking(move || {
        let entries = directory.read_dir().ok()?.flatten();
        entries.map(|entry| entry.path()).filter(is_config).min()
    });
    let config: Value =
        serde_json::from_slice(&read(timeout(FILE_TIME, first).await.ok()??).await?).ok()?;
    let plugins = items(&config, "/plugins").chain([&config]);
    Some(
        plugins
            .filter_map(|it| it["type"].as_str().map(String::from))
            .collect(),
    )
}
