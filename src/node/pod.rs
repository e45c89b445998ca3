//! The little of a pod that the agent keeps. Pure.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::admission::Demand;
use super::{Reference, reference};
use crate::api::object::{self, items};
use crate::api::pod::{
    Reachability, TOKEN_MOUNT, container_statuses, containers, has_ended, seconds_of, started,
    words,
};
use crate::auth::account_user;
use crate::policy::site::{BoundPod, NamedPort, Selectable};
use crate::policy::{self, Autonomy};

#[derive(Default)]
pub struct Pod {
    /// `namespace/name`.
    pub key: String,
    pub uid: String,
    pub selectable: Selectable,
    /// Its service account, as the API server names that user.
    pub user: String,
    /// In seconds since 1970.
    pub created: u64,
    /// It mirrors a pod that kubelet runs from a file.
    pub is_static: bool,
    /// The same for the pods that replace each other in a rollout.
    pub workload: Box<str>,
    pub has_ended: bool,
    pub is_terminating: bool,
    pub restart_policy: RestartPolicy,
    /// A controller would replace it if it ended, and it may run again under its own UID.
    pub is_replaceable: bool,
    pub is_of_job: bool,
    /// When its containers last started, in seconds since 1970.
    pub starts: Vec<u64>,
    /// See [`token_holders`].
    pub token_holders: Vec<(String, u64)>,
    /// Each with whether the pod starts even if the object does not exist.
    pub references: Vec<(Reference, bool)>,
    /// Each once.
    pub images: Box<[Box<str>]>,
    pub pull_secrets: Box<[Box<str>]>,
    /// The pull policies that are `Always`, as in "container a has imagePullPolicy".
    pub always_pulled: Vec<String>,
    /// It mounts a `podCertificate`.
    pub has_certificate: bool,
    pub is_on_host_network: bool,
    pub uses_cluster_dns: bool,
    /// The schemes and hosts of the HTTPS URLs that its containers are given, without a port of 443.
    pub origins: Box<[Box<str>]>,
    pub demand: Demand,
    /// What it gets from device plugins and DRA drivers.
    pub devices: Vec<String>,
    pub reachability: Reachability,

    /// The name of the Service whose only endpoint it is on this node.
    pub local_endpoint_for: Option<String>,
    /// What its own annotation asks for.
    pub autonomy: Option<Autonomy>,
    /// See [`policy::OFFLINE_LEASES`].
    pub has_offline_leases: bool,
    /// It asks Multus for further networks.
    pub has_more_networks: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
pub enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    Never,
}

#[derive(Deserialize)]
struct Json {
    metadata: Metadata,
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    owner_references: Option<Vec<Value>>,
    labels: Option<Value>,
    annotations: Option<Value>,
}

impl Pod {
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let json: Json = serde_json::from_slice(json)?;
        let (metadata, spec, status) = (json.metadata, &json.spec, &json.status);
        let is_extended = |resource: &&String| {
            (resource.split_once('/')).is_some_and(|(domain, _)| !domain.ends_with("kubernetes.io"))
        };
        let mut devices: Vec<_> = containers(spec)
            .filter_map(|container| container["resources"]["limits"].as_object())
            .flat_map(|limits| limits.keys().filter(is_extended).cloned())
            .chain(items(spec, "/resourceClaims").map(name))
            .collect();
        devices.sort_unstable();
        devices.dedup();
        let account = spec["serviceAccountName"].as_str().unwrap_or("default");
        let starts = |container| ["running", "terminated"].map(|state| started(container, state));
        let image_volumes = || items(spec, "/volumes").filter(|it| it["image"].is_object());
        let pulled = containers(spec).filter(|it| it["imagePullPolicy"] == "Always");
        let pulled_volumes = image_volumes().filter(|it| it["image"]["pullPolicy"] == "Always");
        let images = containers(spec)
            .map(|it| &it["image"])
            .chain(image_volumes().map(|it| &it["image"]["reference"]));
        let mut projected = items(spec, "/volumes").flat_map(|it| items(it, "/projected/sources"));
        let is_on_host_network = spec["hostNetwork"] == true;
        let (labels, annotations) = (
            metadata.labels.unwrap_or_default(),
            metadata.annotations.unwrap_or_default(),
        );
        // A static pod's mirror belongs to the Node.
        let is_controller = |owner: &&Value| owner["controller"] == true && owner["kind"] != "Node";
        let controller = metadata
            .owner_references
            .iter()
            .flatten()
            .find(is_controller);
        let is_replaceable = controller.is_some()
            && spec["restartPolicy"] == "Always"
            && spec["activeDeadlineSeconds"].is_null();
        let mut pod = Self {
            key: object::key(&metadata.namespace, &metadata.name),
            uid: metadata.uid,
            selectable: selectable(&labels, spec),
            created: metadata
                .creation_timestamp
                .as_deref()
                .and_then(seconds_of)
                .unwrap_or(0),
            is_static: !annotations["kubernetes.io/config.mirror"].is_null(),
            workload: controller
                .map(|it| workload(&metadata.namespace, it, &labels))
                .unwrap_or_default(),
            user: account_user(&metadata.namespace, account),
            // One that only pulls images for a rollout never runs.
            has_ended: has_ended(status) || labels[policy::PULL_FOR].is_string(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            restart_policy: RestartPolicy::deserialize(&spec["restartPolicy"]).unwrap_or_default(),
            is_replaceable,
            is_of_job: controller.is_some_and(|it| it["kind"] == "Job"),
            starts: container_statuses(status)
                .flat_map(starts)
                .flatten()
                .collect(),
            token_holders: token_holders(spec, status),
            references: Vec::new(),
            images: distinct(images.filter_map(Value::as_str)),
            pull_secrets: distinct(
                items(spec, "/imagePullSecrets").filter_map(|it| it["name"].as_str()),
            ),
            always_pulled: (pulled.map(|it| format!("container {} has imagePullPolicy", name(it))))
                .chain(pulled_volumes.map(|it| format!("volume {} has pullPolicy", name(it))))
                .collect(),
            has_certificate: projected.any(|source| source["podCertificate"].is_object()),
            is_on_host_network,
            uses_cluster_dns: spec["dnsPolicy"] == "ClusterFirstWithHostNet"
                || (spec["dnsPolicy"] == "ClusterFirst" && !is_on_host_network),
            origins: distinct(containers(spec).flat_map(words).filter_map(origin_in)),
            demand: Demand::of(spec),
            devices,
            reachability: Reachability::of(status),

            local_endpoint_for: text(&annotations[policy::LOCAL_ENDPOINT_FOR]),
            autonomy: annotations[policy::POD_DURATION]
                .as_str()
                .and_then(policy::parse),
            has_offline_leases: annotations[policy::OFFLINE_LEASES] == "true",
            has_more_networks: annotations["k8s.v1.cni.cncf.io/networks"].is_string(),
        };
        // kubelet runs a static pod from its file, whatever the mirror says.
        if !pod.is_static {
            pod.references = reference::of_pod(&pod, spec, status);
        }
        Ok(pod)
    }

    pub fn starts_at_boot(&self) -> bool {
        !self.has_ended && !self.is_terminating
    }

    /// The key of the Service that it is [`Self::local_endpoint_for`].
    pub fn local_service(&self) -> Option<String> {
        let name = self
            .local_endpoint_for
            .as_ref()
            .filter(|_| self.starts_at_boot())?;
        Some(object::key(object::split_key(&self.key).0, name))
    }

    pub fn as_bound(&self) -> BoundPod {
        BoundPod {
            name: self.key.as_str().into(),
            uid: self.uid.as_str().into(),
            backend: self.selectable.clone(),
        }
    }
}

/// A Deployment's ReplicaSets differ only by the hash in their names.
fn workload(namespace: &str, controller: &Value, labels: &Value) -> Box<str> {
    let (name, hash) = (name(controller), text(&labels["pod-template-hash"]));
    let name = name
        .strip_suffix(&hash.unwrap_or_default())
        .unwrap_or(&name);
    format!("{namespace}/{}/{name}", controller["kind"]).into()
}

fn origin_in(word: &str) -> Option<&str> {
    const SCHEME: &str = "https://";
    let url = &word[word.find(SCHEME)?..];
    let is_of_host = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c);
    let rest = url[SCHEME.len()..].trim_start_matches(is_of_host);
    Some(url[..url.len() - rest.len()].trim_end_matches(":443"))
}

fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Box<[Box<str>]> {
    BTreeSet::from_iter(texts)
        .into_iter()
        .map(Box::from)
        .collect()
}

/// The running containers that hold a token for the API server, and when each started.
pub fn token_holders(spec: &Value, status: &Value) -> Vec<(String, u64)> {
    let holds_token = |status: &&Value| {
        containers(spec)
            .filter(|container| container["name"] == status["name"])
            .flat_map(|container| items(container, "/volumeMounts"))
            .any(|mount| mount["mountPath"] == TOKEN_MOUNT)
    };
    container_statuses(status)
        .filter(holds_token)
        .filter_map(|status| Some((name(status), started(status, "running")?)))
        .collect()
}

fn selectable(labels: &Value, spec: &Value) -> Selectable {
    let labels = labels.as_object().into_iter().flatten();
    let ports = containers(spec).flat_map(|it| items(it, "/ports"));
    Selectable::new(
        labels.filter_map(|(key, value)| Some((&**key, value.as_str()?))),
        ports.filter_map(|port| NamedPort::deserialize(port).ok()),
        spec["hostname"].as_str().unwrap_or_default(),
        spec["subdomain"].as_str().unwrap_or_default(),
    )
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

fn name(item: &Value) -> String {
    text(&item["name"]).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(phase: &str) -> Option<Pod> {
        let limits = json!({"cpu": "1", "hugepages-2Mi": "2Mi", "vendor.example/camera": "1", "kubernetes.io/own": "1"});
        let pod = json!({
            "metadata": {"namespace": "a", "name": "b", "uid": "1"},
            "spec": {
                "initContainers": [{"name": "init", "imagePullPolicy": "Always"}],
                "containers": [{"name": "main", "imagePullPolicy": "IfNotPresent", "resources": {"limits": limits}}],
                "ephemeralContainers": [{"name": "debug", "imagePullPolicy": "Always"}],
            },
            "status": {"phase": phase},
        });
        Some(Pod::parse(pod.to_string().as_bytes()).unwrap()).filter(Pod::starts_at_boot)
    }

    #[test]
    fn only_what_a_reboot_starts_counts() {
        let running = pod("Running").unwrap();
        assert_eq!(
            (running.always_pulled, running.devices),
            (
                vec!["container init has imagePullPolicy".into()],
                vec!["vendor.example/camera".into()]
            )
        );
        assert!(pod("Succeeded").is_none() && pod("Failed").is_none());
    }
}
