//! The cached pods, checked against kubelet's own directory, and the tokens in their volumes.
//! Every call here blocks.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path};

use serde_json::Value;

use super::disk::{self, Cached, DiskCache, Flaw};
use super::kinds::PODS;
use crate::api::object::items;
use crate::auth::ProvisionalPod;

const PROJECTED: &str = "volumes/kubernetes.io~projected";
const MIRROR: &str = "kubernetes.io/config.mirror";

pub struct Pod {
    pub cached: Cached,
    pub labels: Value,
    pub provisional: ProvisionalPod,
}

pub struct Pods {
    pub found: Vec<Pod>,
    /// Why they may not be all of the node's pods.
    pub flaw: Option<Flaw>,
    /// The highest version among them, and among those that were left out.
    pub newest: u64,
}

pub fn read(disk: &DiskCache, node: &str, kubelet_root: &Path) -> Pods {
    let directory = kubelet_root.join("pods");
    let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
    let mut unaccounted = BTreeSet::<String>::new();
    unaccounted.extend(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    let (mut found, mut removed, mut newest) = (Vec::new(), Vec::new(), 0);
    let mut is_kubelets = false;
    let listed = disk.list(disk::KUBELET, PODS, |cached| {
        let pod: Value = serde_json::from_slice(&cached.json).unwrap_or_default();
        if pod["spec"]["nodeName"] == node {
            newest = newest.max(cached.version);
            let provisional = provisional(&pod, &directory);
            let static_uid = pod["metadata"]["annotations"][MIRROR].as_str();
            let has_directory = unaccounted.remove(static_uid.unwrap_or(&provisional.pod_uid));
            is_kubelets |= has_directory;
            // yurthub misses deletions. kubelet removes the directory of a pod that it has started
            // only after one.
            let was_deleted = !has_directory && pod["status"]["startTime"].is_string();
            let pod = Pod {
                cached,
                labels: pod["metadata"]["labels"].clone(),
                provisional,
            };
            match was_deleted {
                true => removed.push(pod),
                false => found.push(pod),
            }
        }
        true
    });
    // A directory that knows none of them, as under a wrong --kubelet-root-dir, proves nothing.
    if !is_kubelets {
        found.append(&mut removed);
    }
    // yurthub misses arrivals too, as of all pods that came while it was replaced. Left out of the
    // list, they would lose their volumes. A static pod's directory is named by a hash.
    let unknown = unaccounted.iter().find(|uid| uid.contains('-'));
    let lacking = match unknown {
        _ if found.is_empty() => Some("any pod of this node".into()),
        Some(uid) => Some(format!(
            "the pod that kubelet keeps in {}",
            directory.join(uid).display()
        )),
        None => None,
    };
    Pods {
        found,
        flaw: listed.err().or(lacking.map(Flaw::Lacks)),
        newest,
    }
}

fn provisional(pod: &Value, directory: &Path) -> ProvisionalPod {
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
            let is_plain = |part| matches!(part, Component::Normal(_));
            if path.components().all(is_plain)
                && let Ok(Ok(token)) = disk::read(&directory.join(&path)).map(String::from_utf8)
                && !token.is_empty()
            {
                tokens.push((text(&source["audience"]), token));
            }
        }
    }
    let account = pod["spec"]["serviceAccountName"].as_str();
    ProvisionalPod {
        namespace: text(&pod["metadata"]["namespace"]),
        service_account: account.unwrap_or("default").into(),
        pod_uid,
        tokens,
    }
}
