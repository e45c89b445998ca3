//! Could this node reboot offline now? Also covers what is not the cache's fault.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Manager;
use super::audit::{Audit, Cause, Missing};
use super::pod::Pod;
use super::publish::NodeObject;
use crate::compat::yurthub::import::Gaps;
use crate::config::Mistake;
use crate::policy::Autonomy;
use crate::render::filter::Filter;
use crate::telemetry::text::timestamp;

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    /// For programs: docs/reference/monitoring.md lists them.
    pub kind: String,
    /// As `namespace/name`; none if it concerns the whole node.
    pub pods: Vec<String>,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    pub fn new(kind: &str, problem: impl Into<String>, fix: &str) -> Self {
        Self {
            kind: kind.into(),
            pods: Vec::new(),
            problem: problem.into(),
            fix: fix.into(),
        }
    }

    pub(super) fn of_pod(self, pod: &Pod) -> Self {
        Self {
            pods: vec![pod.key.clone()],
            ..self
        }
    }

    fn of_missing(item: &Missing) -> Self {
        let (kind, fix) = match item.cause {
            Cause::Absent if item.pods.is_empty() => {
                ("missing", "let kubelet register it, and check --node-name")
            }
            Cause::Absent => ("missing", "create it, or remove the pod's reference to it"),
            Cause::Unbound => ("missing", "provide a volume for it"),
            Cause::Failed(_) => ("missing", "remove that cause; the agent keeps trying"),
            Cause::NotFetched => ("missing", "bring the link up; the agent then fetches it"),
            Cause::Disk(_) => (
                "store",
                "free or repair the disk under --root-dir, and bring the link up; the agent then catches up",
            ),
        };
        Self {
            pods: item.pods.iter().cloned().collect(),
            ..Self::new(kind, item.describe(), fix)
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// There is no obstacle.
    pub ready: bool,
    pub obstacles: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Verdict {
    /// For a node on which no manager runs.
    pub fn without_manager(problem: impl Into<String>, fix: &str) -> Self {
        Self {
            ready: false,
            obstacles: vec![Finding::new("agent", problem, fix)],
            warnings: Vec::new(),
        }
    }

    /// They are no obstacles, since the agent starts in spite of them.
    pub fn with_mistakes(mut self, mistakes: &[Mistake]) -> Self {
        let fix = "correct it, try `holdfast config check`, and restart the agent; until then the last good value applies";
        let finding = |mistake: &Mistake| Finding::new("config", mistake.to_string(), fix);
        self.warnings.splice(..0, mistakes.iter().map(finding));
        self
    }

    /// Adds what an import from yurthub could not cover, if the node relies on one.
    pub fn with_import(mut self, missing: Option<Gaps>) -> Self {
        let Some(missing) = missing else { return self };
        let finding = |problem: String| {
            Finding::new(
                "import",
                problem,
                "bring the link up; the agent then replaces all that it imported",
            )
        };
        let unconfirmed = "the API server has not been reached since the agent took over from yurthub; \
            of what pods read, only Services, EndpointSlices and the needs of kube-proxy, CoreDNS and flannel were imported";
        self.obstacles
            .extend(missing.obstacles.into_iter().map(finding));
        self.warnings.push(finding(unconfirmed.into()));
        self.warnings
            .extend(missing.warnings.into_iter().map(finding));
        self.ready = self.obstacles.is_empty();
        self
    }
}

impl Manager {
    pub(super) fn serves_kubelet(&self) -> bool {
        self.cache.pods_are_watched() || self.clients.kubelet_called_lately()
    }

    pub(super) fn verdict(&self, audit: &Audit, node: Option<&NodeObject>) -> Verdict {
        let (mut obstacles, mut warnings) = (Vec::new(), Vec::new());
        for item in &audit.missing {
            let mut finding = Finding::of_missing(item);
            if item.is_the_pods_own() {
                finding.problem += "; the pod cannot start, online or offline";
                warnings.push(finding);
            } else {
                obstacles.push(finding);
            }
        }
        if !self.serves_kubelet() {
            let fix = "start kubelet with a kubeconfig whose server is the agent's listener, http://127.0.0.1:10261 by default";
            obstacles.push(Finding::new(
                "kubelet",
                "kubelet does not go through the agent",
                fix,
            ));
        }
        let elders = self.renderer.elders();
        let pulls = !self
            .renderer
            .facts()
            .enabled
            .contains(&Filter::ImagePullPolicy);
        for pod in audit.pods.iter() {
            if let Some(containers) = elders.get(&pod.key) {
                let problem = format!(
                    "container {} started before kubelet went through the agent, so nothing that it reads from the API is stored",
                    containers.join(", ")
                );
                let finding =
                    Finding::new("bypass", problem, "restart the pod while the link is up");
                // Most pods never call the API. One that was given an account of its own likely does.
                match pod.user.ends_with(":default") {
                    true => warnings.push(finding.of_pod(pod)),
                    false => obstacles.push(finding.of_pod(pod)),
                }
            }
            warnings.extend(self.writer_warning(pod));
            for container in pod.always_pulled.iter().filter(|_| pulls) {
                let problem = format!(
                    "container {container} has imagePullPolicy: Always, so it cannot start without its registry"
                );
                obstacles.push(Finding::new("imagePullPolicy", problem, "set imagePullPolicy: IfNotPresent; an image tagged latest, or not at all, defaults to Always").of_pod(pod));
            }
            if !pod.devices.is_empty() {
                let problem = format!(
                    "it uses a device plugin ({}), and kubelet rejects such a pod for good if it comes up before the plugin",
                    pod.devices.join(", ")
                );
                warnings.push(
                    Finding::new(
                        "devices",
                        problem,
                        "try an offline reboot, or mount the device with hostPath",
                    )
                    .of_pod(pod),
                );
            }
        }
        match node.map(|node| node.autonomy.clone()) {
            Some(Err(bad)) => warnings.push(Finding::new(
                "duration",
                bad.to_string(),
                "correct the annotation; until then the node is not autonomous",
            )),
            autonomy => warnings.extend(certificate_warning(
                self.upstream.certificate_expiry(),
                autonomy.and_then(Result::ok).unwrap_or_default(),
                SystemTime::now(),
            )),
        }
        Verdict {
            ready: obstacles.is_empty(),
            obstacles,
            warnings,
        }
        .with_import(self.imported.borrow().clone())
    }
}

fn certificate_warning(
    expiry: Option<SystemTime>,
    autonomy: Autonomy,
    now: SystemTime,
) -> Option<Finding> {
    let when = timestamp(expiry?);
    let problem = match (expiry?.duration_since(now), autonomy) {
        (Err(_), _) => format!("the node's certificate expired at {when}"),
        (Ok(left), Autonomy::For(duration)) if left >= duration => return None,
        (Ok(_), Autonomy::No) => return None,
        (Ok(_), _) => format!(
            "the node's certificate expires at {when}, before the autonomy duration would end; after that its pods run on, but it cannot reconnect"
        ),
    };
    Some(Finding::new(
        "certificate",
        problem,
        "renew it, or have the cluster issue longer ones (--cluster-signing-duration)",
    ))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_certificate_is_warned_of_when_an_outage_could_outlast_it() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let lasting = |seconds| Autonomy::For(Duration::from_secs(seconds));
        for (expiry, autonomy, warned) in [
            (Some(200), lasting(100), false),
            (Some(200), lasting(101), true),
            (Some(200), Autonomy::Forever, true),
            (Some(200), Autonomy::No, false),
            (Some(99), Autonomy::No, true),
            (None, Autonomy::Forever, false),
        ] {
            assert_eq!(
                certificate_warning(expiry.map(at), autonomy, at(100)).is_some(),
                warned,
                "{expiry:?} {autonomy:?}"
            );
        }
    }
}
