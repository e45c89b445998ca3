//! What about a pod matters to an offline reboot. Pure.

use serde_json::Value;

use crate::api::object::items;
use crate::api::pod;
use crate::auth::account_user;
use crate::needs::{self, Needed};

#[derive(Debug, PartialEq, Eq)]
pub struct Pod {
    /// `namespace/name`.
    pub key: String,
    pub labels: Value,
    /// Its service account, as the API server names that user.
    pub user: String,
    /// When its containers last started, in seconds since 1970.
    pub starts: Vec<u64>,
    pub needs: Vec<Needed>,
    /// The containers that do not start without their registry.
    pub always_pulled: Vec<String>,
    /// What it gets from device plugins and DRA drivers.
    pub devices: Vec<String>,
}

impl Pod {
    /// `None` for a pod that a reboot would not start.
    pub fn parse(json: &[u8]) -> serde_json::Result<Option<Self>> {
        let pod: Value = serde_json::from_slice(json)?;
        if pod::has_ended(&pod["status"]) || !pod["metadata"]["deletionTimestamp"].is_null() {
            return Ok(None);
        }
        let each = |list: &str| items(&pod["spec"], list);
        let name = |item: &Value| item["name"].as_str().unwrap_or_default().to_owned();
        let containers = || each("/initContainers").chain(each("/containers"));
        let limits = containers()
            .filter_map(|container| container["resources"]["limits"].as_object())
            .flat_map(|limits| limits.keys());
        let is_extended = |resource: &&String| {
            resource
                .split_once('/')
                .is_some_and(|(domain, _)| !domain.ends_with("kubernetes.io"))
        };
        let mut devices: Vec<_> = limits
            .filter(is_extended)
            .cloned()
            .chain(each("/resourceClaims").map(name))
            .collect();
        devices.sort();
        devices.dedup();
        let found = needs::of_pod(json)?;
        Ok(Some(Self {
            key: format!("{}/{}", found.namespace, found.name),
            labels: pod["metadata"]["labels"].clone(),
            user: account_user(
                &found.namespace,
                pod["spec"]["serviceAccountName"]
                    .as_str()
                    .unwrap_or("default"),
            ),
            starts: pod::container_statuses(&pod["status"])
                .flat_map(|status| {
                    ["running", "terminated"].map(|state| pod::started(status, state))
                })
                .flatten()
                .collect(),
            needs: found.needs,
            always_pulled: containers()
                .filter(|container| container["imagePullPolicy"] == "Always")
                .map(name)
                .collect(),
            devices,
        }))
    }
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
        Pod::parse(pod.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn only_what_a_reboot_starts_counts() {
        let running = pod("Running").unwrap();
        assert_eq!(
            (running.always_pulled, running.devices),
            (vec!["init".into()], vec!["vendor.example/camera".into()])
        );
        assert_eq!((pod("Succeeded"), pod("Failed")), (None, None));
    }
}
