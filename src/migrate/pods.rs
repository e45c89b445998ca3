//! The cached pods, checked against kubelet's own directory, and the tokens in their volumes.
//! Every call here blocks.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path};

use serde_json::Value;

use super::cache::{self, Cache, Cached, Flaw};
use super::kinds::PODS;
use crate::access::Arrival;
use crate::api::object::items;

const PROJECTED: &str = "volumes/kubernetes.io~projected";
const MIRROR: &str = "kubernetes.io/config.mirror";

pub struct Pod {
    pub cached: Cached,
    pub labels: Value,
    pub arrival: Arrival,
}

pub struct Pods {
    pub found: Vec<Pod>,
    /// Why they may not be all of the node's pods.
    pub flaw: Option<Flaw>,
    /// The highest version among them, and among those that were left out.
    pub newest: u64,
}

pub fn read(cache: &Cache, node: &str, kubelet_root: &Path) -> Pods {
    let directory = kubelet_root.join("pods");
    let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
    let mut unaccounted: BTreeSet<String> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    let (mut found, mut removed, mut newest) = (Vec::new(), Vec::new(), 0);
    let mut is_kubelets = false;
    let listed = cache.list("kubelet", PODS, |cached| {
        let pod: Value = serde_json::from_slice(&cached.json).unwrap_or_default();
        if pod["spec"]["nodeName"] == node {
            newest = newest.max(cached.version);
            let arrival = arrival(&pod, &directory);
            let has_directory = unaccounted.remove(&arrival.pod_uid);
            is_kubelets |= has_directory;
            // yurthub misses deletions. kubelet removes the directory of a pod that it has started
            // only after one; a static pod's has another name than its mirror.
            let was_deleted = !has_directory
                && pod["status"]["startTime"].is_string()
                && pod["metadata"]["annotations"][MIRROR].is_null();
            let labels = pod["metadata"]["labels"].clone();
            let place = if was_deleted {
                &mut removed
            } else {
                &mut found
            };
            place.push(Pod {
                cached,
                labels,
                arrival,
            });
        }
        true
    });
    // A directory that knows none of them, as under a wrong --kubelet-root-dir, proves nothing.
    if !is_kubelets {
        found.append(&mut removed);
    }
    let running = unaccounted
        .iter()
        .find(|uid| has_mounted_volume(&directory.join(uid)));
    let flaw = listed.err().or(match running {
        Some(uid) => Some(Flaw::Lacks(format!(
            "pod {uid}, whose volumes kubelet has mounted"
        ))),
        None => found
            .is_empty()
            .then(|| Flaw::Lacks("any pod of this node".into())),
    });
    Pods {
        found,
        flaw,
        newest,
    }
}

/// Projected volumes are in memory, so an orphaned directory has only empty ones after a reboot.
fn has_mounted_volume(pod: &Path) -> bool {
    let volumes = fs::read_dir(pod.join(PROJECTED)).into_iter().flatten();
    // A static pod's directory is named by a hash, not by a UUID.
    pod.file_name()
        .is_some_and(|name| name.as_encoded_bytes().contains(&b'-'))
        && volumes
            .flatten()
            .any(|volume| fs::read_dir(volume.path()).is_ok_and(|mut files| files.next().is_some()))
}

fn arrival(pod: &Value, directory: &Path) -> Arrival {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let pod_uid = text(&pod["metadata"]["uid"]);
    let mut tokens = Vec::new();
    for volume in items(pod, "/spec/volumes") {
        let sources = items(volume, "/projected/sources");
        for source in sources.filter_map(|source| source.get("serviceAccountToken")) {
            let path = Path::new(&pod_uid)
                .join(PROJECTED)
                .join(text(&volume["name"]))
                .join(text(&source["path"]));
            if path
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
                && let Ok(Ok(token)) = cache::read(&directory.join(path)).map(String::from_utf8)
                && !token.is_empty()
            {
                tokens.push((text(&source["audience"]), token));
            }
        }
    }
    let account = pod["spec"]["serviceAccountName"].as_str();
    Arrival {
        namespace: text(&pod["metadata"]["namespace"]),
        service_account: account.unwrap_or("default").into(),
        pod_uid,
        tokens,
    }
}
