//! Why a pod is not running, and whether the cloud's absence is the cause.

use serde_json::Value;

use super::LocalApi;
use super::objects::Objects;
use crate::api::object::{items, mentions};
use crate::api::pod::{container_statuses, has_ended, holds, runtime_uid};
use crate::upstream::Credential;

/// The annotations that the local API gives such a pod. The second is `yes`, `likely` or `no`.
pub const WHY: &str = "holdfast/why";
pub const CLOUD_IS_CAUSE: &str = "holdfast/cloud-is-cause";

/// What is known of a pod, besides its status.
#[derive(Default)]
struct Evidence {
    is_offline: bool,
    /// The message of its last warning Event.
    warning: Option<String>,
    /// Its last request that the agent could not answer in this outage.
    unanswered: Option<String>,
}

pub async fn annotate(api: &LocalApi, pods: &mut Objects) {
    api.node.events.loaded().await;
    let (events, is_offline) = (
        api.node.events.all(),
        !api.upstream.link().serves(&Credential::Node),
    );
    for (_, json) in pods {
        let Ok(mut pod @ Value::Object(_)) = serde_json::from_slice(json) else {
            continue;
        };
        if is_well(&pod) {
            continue;
        }
        let uid = runtime_uid(&pod);
        let own = events
            .iter()
            .rev()
            .filter(|(_, json)| mentions(json.as_bytes(), uid));
        let mut own = own.filter_map(|(_, json)| serde_json::from_str::<Value>(json).ok());
        let warning = own.find(|event| event["type"] == "Warning");
        let evidence = Evidence {
            is_offline,
            warning: warning.and_then(|event| event["message"].as_str().map(String::from)),
            unanswered: api
                .manager
                .clients
                .unanswered_of(uid)
                .filter(|_| is_offline),
        };
        let (why, cloud) = diagnose(&pod, &evidence);
        let annotations = &mut pod["metadata"]["annotations"];
        (annotations[WHY], annotations[CLOUD_IS_CAUSE]) = (why.into(), cloud.into());
        *json = pod.to_string().into();
    }
}

fn is_well(pod: &Value) -> bool {
    let status = &pod["status"];
    let runs = |container: &Value| container["state"]["running"].is_object();
    let serves = holds(status, "Ready") && items(status, "/containerStatuses").any(runs);
    (serves && pod["metadata"]["deletionTimestamp"].is_null()) || status["phase"] == "Succeeded"
}

/// Pure.
fn diagnose(pod: &Value, evidence: &Evidence) -> (String, &'static str) {
    let (status, text) = (&pod["status"], |value: &Value| {
        value.as_str().unwrap_or_default().to_owned()
    });
    let offline = |cloud| if evidence.is_offline { cloud } else { "no" };
    let name = format!(
        "-n {} {}",
        text(&pod["metadata"]["namespace"]),
        text(&pod["metadata"]["name"])
    );
    let last_warning = || match &evidence.warning {
        // Every refusal of the agent's own begins so.
        Some(warning) => (
            format!(": {warning}"),
            if warning.contains("holdfast: ") {
                offline("yes")
            } else {
                "no"
            },
        ),
        None => (String::new(), "no"),
    };
    if pod["metadata"]["deletionTimestamp"].is_string() {
        return (
            "it is being deleted, and only the cloud can replace it".into(),
            offline("yes"),
        );
    }
    if has_ended(status) && status["message"].is_string() {
        let why = format!(
            "kubelet has ended it ({}): {}",
            text(&status["reason"]),
            text(&status["message"])
        );
        return (why, "no");
    }
    let is_stuck = |container: &&Value| {
        container["ready"] != true && container["state"]["terminated"]["exitCode"] != 0
    };
    let Some(container) = container_statuses(status)
        .find(is_stuck)
        .or_else(|| items(status, "/containerStatuses").find(|it| it["ready"] != true))
    else {
        return match container_statuses(status).next() {
            Some(_) => (
                "a readiness gate is not True, or the node is not Ready".into(),
                offline("likely"),
            ),
            None => (
                format!(
                    "kubelet has not started it{}; see `systemctl status kubelet`",
                    last_warning().0
                ),
                last_warning().1,
            ),
        };
    };
    let (which, state) = (text(&container["name"]), &container["state"]);
    let reason = text(&state["waiting"]["reason"]);
    let logs = format!("see `holdfast logs {name} -c {which}`");
    let (unanswered, by_cloud) = match &evidence.unanswered {
        Some(request) => (
            format!(", and its request {request} needs the cloud"),
            "likely",
        ),
        None => (String::new(), "no"),
    };
    let end = match &*reason {
        "CrashLoopBackOff" => &container["lastState"]["terminated"],
        _ => &state["terminated"],
    };
    if end.is_object() {
        let why = format!(
            "container {which} exited with {} ({}){unanswered}; {logs}",
            end["exitCode"],
            text(&end["reason"])
        );
        (why, by_cloud)
    } else if state["running"].is_object() {
        (
            format!(
                "container {which} runs, but is not ready{}{unanswered}; {logs}",
                last_warning().0
            ),
            by_cloud,
        )
    } else if reason.contains("Image") {
        let why = format!(
            "container {which} cannot get its image {}; import it, or let it be pulled",
            text(&container["image"])
        );
        (
            why,
            offline(if reason.contains("Never") || reason.contains("Invalid") {
                "no"
            } else {
                "likely"
            }),
        )
    } else {
        let (detail, cloud) = match state["waiting"]["message"].as_str() {
            Some(message) => (format!(": {message}"), "no"),
            None => last_warning(),
        };
        (
            format!(
                "container {which} is waiting ({reason}){detail}; see `holdfast events --for pod/{}` and `holdfast check`",
                text(&pod["metadata"]["name"])
            ),
            cloud,
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_cloud_is_blamed_only_offline_and_with_evidence() {
        let waiting = |reason: &str| json!({"state": {"waiting": {"reason": reason}}, "lastState": {"terminated": {"exitCode": 3, "reason": "Error"}}});
        let not_stored = "MountVolume.SetUp failed: holdfast: the API server cannot be reached";
        for (container, warning, unanswered, words, cloud) in [
            (
                waiting("CrashLoopBackOff"),
                None,
                None,
                "exited with 3 (Error); see `holdfast logs -n a b",
                "no",
            ),
            (
                waiting("CrashLoopBackOff"),
                None,
                Some("PUT leases"),
                "PUT leases needs the cloud",
                "likely",
            ),
            (
                waiting("ImagePullBackOff"),
                None,
                None,
                "cannot get its image",
                "likely",
            ),
            (
                waiting("ErrImageNeverPull"),
                None,
                None,
                "cannot get its image",
                "no",
            ),
            (
                waiting("ContainerCreating"),
                Some(not_stored),
                None,
                "MountVolume",
                "yes",
            ),
            (
                waiting("ContainerCreating"),
                Some("no such directory"),
                None,
                "no such directory",
                "no",
            ),
            (
                json!({"state": {"running": {}}}),
                Some("Readiness probe failed"),
                None,
                "not ready: Readiness",
                "no",
            ),
        ] {
            let pod = json!({"metadata": {"namespace": "a", "name": "b"}, "status": {"containerStatuses": [container]}});
            let mut evidence = Evidence {
                is_offline: true,
                warning: warning.map(String::from),
                unanswered: unanswered.map(String::from),
            };
            let (why, blamed) = diagnose(&pod, &evidence);
            assert!(why.contains(words) && blamed == cloud, "{why}: {blamed}");
            (evidence.is_offline, evidence.unanswered) = (false, None);
            assert_eq!(diagnose(&pod, &evidence).1, "no");
        }
    }
}
