//! Local truth: the statuses that kubelet has reported, and the cloud has not heard.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Renderer;
use crate::api::object::{self, items, service_of_slice};
use crate::api::path::Resource;
use crate::api::pod::{container_statuses, has_ended};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LocalStatus {
    pub uid: String,
    /// The pod's whole status, as JSON.
    pub status: Arc<str>,
    /// It ran to its end, and must not run again.
    pub finished: bool,
}

impl LocalStatus {
    pub fn of(pod: &Value) -> Self {
        Self {
            uid: pod["metadata"]["uid"].as_str().unwrap_or_default().into(),
            status: pod["status"].to_string().into(),
            finished: ran_to_its_end(pod),
        }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.status).unwrap_or_default()
    }
}

/// Not one that shutdown, admission, eviction or a power cut ended: offline, nothing replaces it.
fn ran_to_its_end(pod: &Value) -> bool {
    let status = &pod["status"];
    let ends: Vec<_> = container_statuses(status)
        .filter_map(|container| container["state"].get("terminated"))
        .map(|end| end["reason"].as_str().unwrap_or_default())
        .collect();
    matches!(
        pod["spec"]["restartPolicy"].as_str(),
        Some("Never" | "OnFailure")
    ) && has_ended(status)
        && status["reason"].as_str().is_none_or(str::is_empty)
        && !holds(status, "DisruptionTarget")
        && (status["phase"] == "Succeeded" || !ends.is_empty())
        && !ends.iter().any(|reason| reason.ends_with("Unknown"))
}

fn holds(status: &Value, condition: &str) -> bool {
    items(status, "/conditions").any(|each| each["type"] == condition && each["status"] == "True")
}

#[derive(Clone, Default, PartialEq)]
pub struct Local {
    /// By the pod's key.
    pub reports: BTreeMap<String, LocalStatus>,
    /// Then the cloud has the word on pods again. Their endpoints stay corrected until it has heard.
    pub online: bool,
    /// The Services with `publishNotReadyAddresses`.
    pub always_ready: Arc<BTreeSet<String>>,
}

impl Local {
    pub fn bears_on(&self, resource: &Resource) -> bool {
        !self.reports.is_empty() && (resource.is("", "pods") || *resource == Resource::slices())
    }

    pub fn concerns(&self, resource: &Resource, node: &str, key: &str, json: &[u8]) -> bool {
        let mentions = |text: &str| object::mentions(json, text);
        self.bears_on(resource)
            && match resource.is("", "pods") {
                true => self.reports.contains_key(key),
                false => {
                    mentions(node) && self.reports.values().any(|report| mentions(&report.uid))
                }
            }
    }

    /// kubelet gets the cloud's copy, so that it keeps sending its whole difference from that.
    pub fn correct_pod(&self, key: &str, pod: &mut Value, for_kubelet: bool) {
        let Some(report) = self.reports.get(key) else {
            return;
        };
        let applies = match for_kubelet {
            true => report.finished,
            false => !self.online,
        };
        if applies
            && pod["metadata"]["uid"] == report.uid
            && pod.get("spec").is_some()
            && !has_ended(&pod["status"])
        {
            pod["status"] = report.status();
        }
    }

    /// Does for this node's pods what the EndpointSlice controller would.
    pub fn correct_slice(&self, key: &str, json: &[u8], slice: &mut Value) {
        let always_ready =
            service_of_slice(key, json).is_some_and(|of| self.always_ready.contains(&of));
        let ipv6 = slice["addressType"] == "IPv6";
        let Some(Value::Array(endpoints)) = slice.get_mut("endpoints") else {
            return;
        };
        endpoints.retain_mut(|endpoint| {
            let uid = &endpoint["targetRef"]["uid"];
            let Some(report) = self.reports.values().find(|report| *uid == report.uid) else {
                return true;
            };
            let status = report.status();
            let addresses = items(&status, "/podIPs").map(|address| &address["ip"]);
            let mut addresses = [&status["podIP"]]
                .into_iter()
                .chain(addresses)
                .filter_map(Value::as_str);
            // Its old address may be another pod's by now.
            let Some(address) = addresses.find(|ip| !ip.is_empty() && ip.contains(':') == ipv6)
            else {
                return false;
            };
            let serving = holds(&status, "Ready");
            let terminating = endpoint["conditions"]["terminating"] == true;
            let ready = always_ready || (serving && !terminating);
            let change =
                json!({"addresses": [address], "conditions": {"ready": ready, "serving": serving}});
            crate::api::patch::merge(endpoint, &change, false);
            !has_ended(&status)
        });
    }
}

impl Renderer {
    /// By the pod's key.
    pub async fn reports(&self) -> BTreeMap<String, LocalStatus> {
        self.reports.loaded().await;
        self.reports.read(Clone::clone)
    }

    /// Returns once it is on flash. `None` withdraws the pod's report.
    pub async fn report(&self, key: &str, report: Option<LocalStatus>) {
        self.reports.loaded().await;
        if self
            .reports
            .read(|reports| reports.get(key) == report.as_ref())
        {
            return;
        }
        match report {
            Some(report) => self.reports.insert(key, report),
            None => self.reports.retain(|other, _| other != key),
        }
        self.show_reports();
        self.reports.commit().await;
    }

    /// For when the pods that they were laid over are gone from the store.
    pub fn forget_reports(&self) {
        self.reports.retain(|_, _| false);
        self.show_reports();
    }

    pub fn set_online(&self, online: bool) {
        self.change_local(|local| local.online = online);
    }

    pub(super) fn show_reports(&self) {
        self.change_local(|local| local.reports = self.reports.read(Clone::clone));
    }

    pub(super) fn change_local(&self, change: impl FnOnce(&mut Local)) {
        self.inputs
            .send_if_modified(|inputs| super::informer::revise(&mut inputs.local, change));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_ended_by_itself_has_finished() {
        let ended = |phase: &str, reason: &str| json!({"phase": phase, "containerStatuses": [{"state": {"terminated": {"reason": reason}}}]});
        let with = |mut status: Value, field: &str, value: Value| {
            status[field] = value;
            status
        };
        let done = || ended("Succeeded", "Completed");
        let disrupted = json!([{"type": "DisruptionTarget", "status": "True"}]);
        for (policy, status, finished) in [
            ("Never", done(), true),
            ("OnFailure", done(), true),
            ("Never", ended("Failed", "Error"), true),
            ("Always", done(), false),
            ("OnFailure", ended("Running", "Error"), false),
            ("Never", ended("Failed", "Unknown"), false),
            ("Never", ended("Failed", "ContainerStatusUnknown"), false),
            ("Never", with(done(), "reason", "Terminated".into()), false),
            ("Never", with(done(), "conditions", disrupted), false),
            (
                "Never",
                json!({"phase": "Failed", "reason": "OutOfcpu"}),
                false,
            ),
        ] {
            let pod = json!({"spec": {"restartPolicy": policy}, "status": status});
            assert_eq!(LocalStatus::of(&pod).finished, finished, "{pod}");
        }
    }
}
