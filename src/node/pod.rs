//! The little of a pod that the agent keeps. Pure.

use serde::Deserialize;
use serde_json::Value;

use super::{Reference, reference};
use crate::api::object::{self, items};
use crate::api::pod::{Reachability, container_statuses, containers, has_ended, started};
use crate::auth::account_user;

const TOKEN_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Default)]
pub struct Pod {
    /// `namespace/name`.
    pub key: String,
    pub uid: String,
    /// As JSON, which takes far less memory than a map.
    pub labels: Box<str>,
    /// Its service account, as the API server names that user.
    pub user: String,
    pub has_ended: bool,
    pub is_terminating: bool,
    /// A controller would replace it if it ended, and it may run again under its own UID.
    pub is_replaceable: bool,
    /// When its containers last started, in seconds since 1970.
    pub starts: Vec<u64>,
    /// See [`token_holders`].
    pub token_holders: Vec<(String, u64)>,
    /// Each with whether the pod starts even if the object does not exist.
    pub references: Vec<(Reference, bool)>,
    /// The containers that do not start without their registry.
    pub always_pulled: Vec<String>,
    /// What it gets from device plugins and DRA drivers.
    pub devices: Vec<String>,
    pub reachability: Reachability,
    pub named_ports: Vec<NamedPort>,
    /// With its subdomain, if it has both.
    pub hostname: Option<(String, String)>,
}

pub struct NamedPort {
    pub name: String,
    pub protocol: String,
    pub number: u64,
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
        let is_pulled = |container: &&Value| container["imagePullPolicy"] == "Always";
        // A static pod's mirror belongs to the Node.
        let is_controller = |owner: &Value| owner["controller"] == true && owner["kind"] != "Node";
        let is_replaceable = metadata
            .owner_references
            .iter()
            .flatten()
            .any(is_controller)
            && spec["restartPolicy"] == "Always"
            && spec["activeDeadlineSeconds"].is_null();
        let mut pod = Self {
            key: object::key(&metadata.namespace, &metadata.name),
            uid: metadata.uid,
            labels: metadata.labels.unwrap_or_default().to_string().into(),
            user: account_user(&metadata.namespace, account),
            has_ended: has_ended(status),
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_replaceable,
            starts: container_statuses(status)
                .flat_map(starts)
                .flatten()
                .collect(),
            token_holders: token_holders(spec, status),
            references: Vec::new(),
            always_pulled: containers(spec).filter(is_pulled).map(name).collect(),
            devices,
            reachability: Reachability::of(status),
            named_ports: containers(spec)
                .flat_map(|it| items(it, "/ports"))
                .filter_map(named_port)
                .collect(),
            hostname: text(&spec["hostname"]).zip(text(&spec["subdomain"])),
        };
        // kubelet runs a static pod from its file, whatever the mirror says.
        if metadata.annotations.unwrap_or_default()["kubernetes.io/config.mirror"].is_null() {
            pod.references = reference::of_pod(&pod, spec);
        }
        Ok(pod)
    }

    pub fn starts_at_boot(&self) -> bool {
        !self.has_ended && !self.is_terminating
    }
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

fn named_port(port: &Value) -> Option<NamedPort> {
    Some(NamedPort {
        name: text(&port["name"])?,
        protocol: text(&port["protocol"])?,
        number: port["containerPort"].as_u64()?,
    })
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
            (vec!["init".into()], vec!["vendor.example/camera".into()])
        );
        assert!(pod("Succeeded").is_none() && pod("Failed").is_none());
    }
}
