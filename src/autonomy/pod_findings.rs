//! What `check` finds in the pods' specs and the Node alone. Pure.

use std::sync::Arc;
use std::time::Duration;

use super::node_object::NodeObject;
use super::{Finding, Findings};
use crate::node::{Pod, RestartPolicy};
use crate::policy::Autonomy;
use crate::telemetry::text::duration;

/// What the agent knows of one pod, besides its spec.
pub struct Conduct<'a> {
    /// Its containers that started before kubelet went through the agent.
    pub bypassing: Vec<&'a str>,
    /// What it wrote to as it started.
    pub wrote: Option<String>,
    /// kubelet is shown its real pull policies.
    pub pulls: bool,
    /// The URLs of the API servers.
    pub servers: &'a [String],
}

pub fn of_pod(pod: &Pod, conduct: Conduct, found: &mut Findings) {
    let mut add = |kind, problem: String, fix, is_obstacle| {
        found.add(Finding::new(kind, problem, fix).of(pod), is_obstacle);
    };
    if !conduct.bypassing.is_empty() {
        let problem = format!(
            "container {} started before kubelet went through the agent, so nothing that it reads from the API is stored",
            conduct.bypassing.join(", ")
        );
        let fix = "restart the pod while the link is up";
        // Most pods never call the API. One that was given an account of its own likely does.
        add("bypass", problem, fix, !pod.user.ends_with(":default"));
    }
    let is_named = |server: &&String| {
        pod.origins
            .iter()
            .any(|it| **it == *server.trim_end_matches(":443"))
    };
    if let Some(server) = conduct.servers.iter().find(is_named) {
        let problem = format!(
            "its spec names the API server by its URL {server}, which offline does not answer"
        );
        let fix = "leave the URL out, or write https://$(KUBERNETES_SERVICE_HOST):$(KUBERNETES_SERVICE_PORT)";
        add("bypass", problem, fix, false);
    }
    if let Some(what) = conduct.wrote {
        let problem = format!(
            "it wrote to the API ({what}) as it started, and offline most writes fail with 503"
        );
        let fix = "try an offline reboot; if it does not start, make it go on without that write";
        add("writes", problem, fix, false);
    }
    for part in pod.always_pulled.iter().filter(|_| conduct.pulls) {
        let problem = format!("{part}: Always, so it cannot start without its registry");
        let fix = "set imagePullPolicy: IfNotPresent, or give the agent --extra-resource-filters=imagepullpolicy; an image tagged latest, or not at all, defaults to Always";
        add("imagePullPolicy", problem, fix, true);
    }
    if pod.has_certificate {
        let problem = "it mounts a podCertificate, which kubelet must request anew after a boot";
        add(
            "podCertificate",
            problem.into(),
            "mount the certificate from a Secret",
            true,
        );
    }
    if pod.restart_policy == RestartPolicy::Never && !pod.starts.is_empty() && !pod.is_static {
        let problem =
            "it has restartPolicy: Never, so a reboot ends it, and offline nothing replaces it";
        add(
            "restartPolicy",
            problem.into(),
            "use OnFailure or Always",
            false,
        );
    }
    if pod.is_of_job {
        let problem = "it belongs to a Job. If an outage outlasts that Job's activeDeadlineSeconds, the cloud counts it as failed even if it finished here, and a CronJob's runs pile up and start together";
        let fix = "make activeDeadlineSeconds longer than an outage, and give a CronJob concurrencyPolicy: Forbid";
        add("job", problem.into(), fix, false);
    }
    if !pod.devices.is_empty() {
        let (risk, fix) = match pod.is_replaceable {
            true => (
                "starts late",
                "try an offline reboot, to see that the plugin starts",
            ),
            false => (
                "is refused for good",
                "run it under a Deployment or a DaemonSet",
            ),
        };
        let devices = pod.devices.join(", ");
        let problem = format!(
            "it uses a device plugin ({devices}), and {risk} if it comes up before the plugin"
        );
        add("devices", problem, fix, false);
    }
}

pub fn refused<'a>(
    pods: &'a [Arc<Pod>],
    node: &NodeObject,
) -> impl Iterator<Item = Finding> + use<'a> {
    let refusals = node.offer.refusals(pods.iter().map(|pod| &**pod));
    refusals.into_iter().map(|(pod, reason)| {
        let problem = format!("kubelet would refuse it at its next start: {reason}");
        Finding::new(
            "admission",
            problem,
            "put the Node back as it was, or change or move the pod",
        )
        .of(pod)
    })
}

/// `all` has the pods that are being deleted too.
pub fn half_rolled_out(all: &[Arc<Pod>]) -> Option<Finding> {
    let has_successor =
        |old: &Pod| (all.iter()).any(|new| new.starts_at_boot() && new.workload == old.workload);
    let lost =
        (all.iter()).filter(|pod| pod.is_terminating && pod.is_replaceable && !has_successor(pod));
    let problem = "it is being deleted, and no other pod of its workload is on this node";
    let fix = "if it is being replaced, keep the link up until the rollout has finished";
    Finding::new("rollout", problem, fix).of_any(lost)
}

/// The least time that the cloud leaves one of these pods, if that is less than was requested.
pub fn shortfall(pods: &[Arc<Pod>], node: &NodeObject) -> Option<Duration> {
    let short = pods.iter().filter(|pod| falls_short(pod, node));
    short
        .filter_map(|pod| pod.demand.tolerated_silence())
        .min()
        .map(Duration::from_secs)
}

/// It keeps no pod from starting, and so is only a warning.
pub fn unprotected(pods: &[Arc<Pod>], node: &NodeObject) -> Option<Finding> {
    let time = duration(shortfall(pods, node)?.as_secs());
    let (cause, fix) = match node.has_controller {
        false => (
            "no controller has taken up the request for autonomy",
            "install the chart, or see why holdfast-controller does not run",
        ),
        true => (
            "the controller has not given it the node's duration",
            "see the Node's events with `kubectl describe node`",
        ),
    };
    let problem = format!("{cause}, so the cloud would evict it after {time} of silence");
    Finding::new("controller", problem, fix)
        .of_any(pods.iter().filter(|pod| falls_short(pod, node)))
}

fn falls_short(pod: &Pod, node: &NodeObject) -> bool {
    let tolerated = pod.demand.tolerated_silence().filter(|_| !pod.is_static);
    let requested = node.autonomy.clone().unwrap_or_default();
    let requested = requested.min(pod.autonomy.unwrap_or(Autonomy::Forever));
    tolerated.is_some_and(|seconds| Autonomy::For(Duration::from_secs(seconds)) < requested)
}
