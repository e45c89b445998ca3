//! Whether the network plugin gives pods their addresses without the cloud. docs/plugins.md has the evidence.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use tokio::time::timeout;

use super::{FILE_TIME, Finding, Findings, PodRights, read};
use crate::api::object::items;
use crate::host::blocking;
use crate::node::Pod;

/// By their type in the configuration.
const SELF_SUFFICIENT: [&str; 7] = [
    "bridge",
    "flannel",
    "host-device",
    "ipvlan",
    "macvlan",
    "ptp",
    "vlan",
];
/// These read each pod that starts, and write to its annotations.
const ANNOTATING: [&str; 3] = ["calico", "multus", "multus-shim"];
const WHEREABOUTS: &str =
    "the IPAM plugin whereabouts claims each address in a pool that all nodes share";

pub async fn inspect(
    directory: &Path,
    pods: &[Arc<Pod>],
    rights: &PodRights,
    found: &mut Findings,
) {
    let (plugins, has_whereabouts) = plugins_in(directory).await.unwrap_or_default();
    let on_pod_network = || pods.iter().filter(|pod| !pod.is_on_host_network);
    let finding = |problem: &str, fix| Finding::new("network", problem, fix);
    if let Some((problem, fix)) = plugins.iter().find_map(obstacle) {
        return found
            .obstacles
            .extend(finding(problem, fix).of_any(on_pod_network()));
    }
    let types = Vec::from_iter(plugins.iter().filter_map(|it| it["type"].as_str()));
    let annotating = Vec::from_iter(types.iter().copied().filter(|it| ANNOTATING.contains(it)));
    let is_unseen = |pod: &&Arc<Pod>| {
        !pod.reachability.addresses.is_empty() && writers(pod, rights) < annotating.len()
    };
    let problem = format!(
        "the network plugin ({}) did not go through the agent when it set this pod up, so offline it could not do that again",
        annotating.join(", ")
    );
    let fix =
        "while the link is up, reboot the node, or delete first the plugin's pod and then this one";
    found
        .obstacles
        .extend(finding(&problem, fix).of_any(on_pod_network().filter(is_unseen)));

    let is_known = |it: &&str| SELF_SUFFICIENT.contains(it) || ANNOTATING.contains(it);
    let warning = match types.iter().find(|it| !it.starts_with("multus")) {
        Some(main) if is_known(main) => None,
        Some(main) => Some((
            format!("it is not known whether the network plugin {main} starts offline"),
            "try an offline reboot",
        )),
        None => Some((
            format!(
                "the network plugin was not checked, since {} has no configuration that can be read",
                directory.display()
            ),
            "say with --cni-conf-dir where the runtime finds it",
        )),
    };
    found
        .warnings
        .extend(warning.and_then(|(problem, fix)| finding(&problem, fix).of_any(on_pod_network())));
    let problem = format!("it has further networks, which may not start offline: {WHEREABOUTS}");
    let attached = on_pod_network().filter(|pod| has_whereabouts && pod.has_more_networks);
    found.warnings.extend(
        finding(
            &problem,
            "give those networks host-local or static addresses",
        )
        .of_any(attached),
    );
}

/// Why a plugin cannot work offline, and what would mend it.
fn obstacle(plugin: &Value) -> Option<(&'static str, &'static str)> {
    Some(
        match (plugin["type"].as_str()?, plugin["ipam"]["type"].as_str()) {
            ("cilium-cni", _) => (
                "Cilium does not start until it has written the new boot's ID to its CiliumNode, which other nodes act on",
                "no setting of Cilium's is known to mend that; use Calico with host-local addresses or flannel, or put the pod on the host's network",
            ),
            (_, Some("calico-ipam")) => (
                "Calico's own IPAM claims each address in a block that other nodes may borrow from",
                r#"set "ipam": {"type": "host-local", "subnet": "usePodCidr"} in Calico's CNI configuration and USE_POD_CIDR=true for calico-node, or with its operator spec.cni.ipam.type: HostLocal"#,
            ),
            (_, Some("whereabouts")) => (
                WHEREABOUTS,
                r#"set "ipam": {"type": "host-local"}, with a range for each node"#,
            ),
            ("calico", _) if plugin["datastore_type"] != "kubernetes" => (
                "Calico keeps its data in an etcd of its own, for which the agent does not stand in",
                r#"migrate Calico to "datastore_type": "kubernetes""#,
            ),
            _ => return None,
        },
    )
}

/// How many identities may annotate a pod offline.
fn writers(pod: &Pod, rights: &PodRights) -> usize {
    let own = rights.get(&pod.uid).into_iter().flatten();
    let annotating =
        own.filter(|it| it.target.resource.is("", "pods") && it.target.subresource == "status");
    HashSet::<_>::from_iter(annotating.map(|it| &it.identity)).len()
}

/// The plugins that every pod goes through, and whether whereabouts is installed. Runtimes use the first
/// file by name, and Multus hands on to those that it holds, or else to the next file.
async fn plugins_in(directory: &Path) -> Option<(Vec<Value>, bool)> {
    let is_config = |path: &PathBuf| {
        (path.extension()).is_some_and(|it| it == "conf" || it == "conflist" || it == "json")
    };
    let directory = directory.to_owned();
    let listed = blocking(move || {
        Some(Vec::from_iter(
            directory.read_dir().ok()?.flatten().map(|it| it.path()),
        ))
    });
    let mut paths = timeout(FILE_TIME, listed).await.ok()??;
    let has_whereabouts = paths.iter().any(|path| path.ends_with("whereabouts.d"));
    paths.retain(is_config);
    paths.sort();
    let mut plugins = Vec::new();
    for path in paths {
        flatten(
            &serde_json::from_slice(&read(path).await?).ok()?,
            &mut plugins,
        );
        if !plugins.iter().all(|it| {
            it["type"]
                .as_str()
                .is_some_and(|it| it.starts_with("multus"))
        }) {
            break;
        }
    }
    Some((plugins, has_whereabouts))
}

fn flatten(config: &Value, plugins: &mut Vec<Value>) {
    plugins.extend(config["type"].is_string().then(|| config.clone()));
    for inner in items(config, "/plugins").chain(items(config, "/delegates")) {
        flatten(inner, plugins);
    }
}
