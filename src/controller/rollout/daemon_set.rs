//! The DaemonSets that ask for a rollout, and the pod that pulls their images. Pure.

use serde::Deserialize;
use serde_json::{Value, json};

use super::member::REVISION_LABEL;
use crate::policy::PULL_FOR;

pub const STRATEGY: &str = "apps.openyurt.io/update-strategy";
const MAX_UNAVAILABLE: &str = "apps.openyurt.io/max-unavailable";
const DEFAULT_MAX_UNAVAILABLE: &str = "10%";
/// No image has it, so the runtime fetches the image and starts nothing. The chart's admission
/// policy lets the controller create no other pod.
const NO_PROGRAM: &str = "/holdfast-only-pulls-this-image";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// OpenYurt's `AdvancedRollingUpdate`.
    Rolling,
    /// The node's owner chooses the moment.
    Ota,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub generation: u64,
    annotations: Value,
    deletion_timestamp: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub min_ready_seconds: u64,
    update_strategy: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: u64,
    pub number_unavailable: u64,
}

/// A ControllerRevision. Images are taken from here, since the DaemonSet may have changed again.
#[derive(Deserialize)]
pub struct Revision {
    metadata: Value,
    pub revision: i64,
    data: Value,
}

impl Revision {
    pub fn is_of(&self, set: &DaemonSet) -> bool {
        self.metadata["ownerReferences"][0]["uid"] == set.metadata.uid
    }

    pub fn hash(&self) -> &str {
        self.metadata["labels"][REVISION_LABEL]
            .as_str()
            .unwrap_or_default()
    }
}

impl DaemonSet {
    /// `None` unless its rollouts are ours.
    pub fn strategy(&self) -> Option<Strategy> {
        let is_ours = self.spec.update_strategy["type"] == "OnDelete"
            && self.metadata.deletion_timestamp.is_none();
        match &*self.metadata.annotations[STRATEGY].as_str()?.to_lowercase() {
            "advancedrollingupdate" if is_ours => Some(Strategy::Rolling),
            "ota" if is_ours => Some(Strategy::Ota),
            _ => None,
        }
    }

    /// Of so many nodes. A percentage is rounded up.
    pub fn max_unavailable(&self, nodes: usize) -> Result<usize, String> {
        let text = self.metadata.annotations[MAX_UNAVAILABLE].as_str();
        let text = text.unwrap_or(DEFAULT_MAX_UNAVAILABLE).trim();
        match (
            text.strip_suffix('%').map(str::parse::<usize>),
            text.parse(),
        ) {
            (Some(Ok(percent @ 1..=100)), _) => Ok((nodes * percent).div_ceil(100)),
            (_, Ok(count @ 1..)) => Ok(count),
            _ => Err(format!(
                "{MAX_UNAVAILABLE} is {text:?}; write a number from 1, or a percentage such as 10%"
            )),
        }
    }

    pub fn reference(&self) -> Value {
        let Metadata {
            namespace,
            name,
            uid,
            ..
        } = &self.metadata;
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "namespace": namespace, "name": name, "uid": uid})
    }

    /// It is admitted under the restricted Pod Security Standard, and takes no room from other pods.
    pub fn pull_pod(&self, node: &str, revision: &Revision) -> Value {
        let (Metadata { name, uid, .. }, spec) =
            (&self.metadata, &revision.data["spec"]["template"]["spec"]);
        let wanted = ["initContainers", "containers"].into_iter();
        let wanted = wanted.filter_map(|list| spec[list].as_array()).flatten();
        let containers = wanted.map(|container| {
            json!({
                "name": container["name"], "image": container["image"], "imagePullPolicy": container["imagePullPolicy"],
                "command": [NO_PROGRAM],
                "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "100m", "memory": "32Mi"}},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            })
        });
        // One name for each node, so that a second create fails.
        let stem = format!("{name:.40}");
        let suffix =
            ring::digest::digest(&ring::digest::SHA256, format!("{uid}/{node}").as_bytes());
        let suffix = String::from_iter(
            suffix.as_ref()[..6]
                .iter()
                .map(|byte| format!("{byte:02x}")),
        );
        let mut pod = json!({
            "metadata": {
                "name": format!("{}-pull-{suffix}", stem.trim_end_matches(['.', '-'])),
                "labels": {PULL_FOR: revision.hash()},
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid}],
            },
            "spec": {
                "nodeName": node, "containers": Value::from_iter(containers), "restartPolicy": "Never",
                "automountServiceAccountToken": false, "enableServiceLinks": false, "terminationGracePeriodSeconds": 1,
                "dnsPolicy": "Default",
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            },
        });
        // With the host's network it starts even if the DaemonSet is a broken network plugin.
        for field in [
            "imagePullSecrets",
            "serviceAccountName",
            "tolerations",
            "hostNetwork",
            "runtimeClassName",
        ] {
            pod["spec"][field] = spec[field].clone();
        }
        pod
    }
}
