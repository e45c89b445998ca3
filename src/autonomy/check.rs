//! Could this node reboot offline now? Also covers what is not the cache's fault.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::audit::{Audit, Cause, Missing};
use super::node_object::NodeObject;
use crate::config::Mistake;
use crate::node::Pod;
use crate::policy::{Autonomy, DURATION};
use crate::render::UnknownPool;
use crate::telemetry::text::timestamp;

#[derive(Clone, Debug, Serialize, Deserialize)]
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

    pub(super) fn of(mut self, pod: &Pod) -> Self {
        self.pods.push(pod.key.clone());
        self
    }

    /// `None` if there is no pod.
    pub(super) fn of_any<'a>(self, pods: impl Iterator<Item = &'a Arc<Pod>>) -> Option<Self> {
        Some(pods.fold(self, |finding, pod| finding.of(pod))).filter(|it| !it.pods.is_empty())
    }

    pub(super) fn of_unknown_pool(pool: UnknownPool) -> Self {
        let (state, effect) = match pool.is_absent {
            true => ("does not exist", "have only this node's endpoints"),
            false => ("cannot be read", "have endpoints outside it"),
        };
        let problem = format!(
            "the node's pool {:?} {state}, so Services that keep to their pool {effect}",
            pool.name
        );
        Self::new(
            "pool",
            problem,
            "create the NodePool and let the node list and watch it, or correct the Node's label",
        )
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
            pods: item.pods.clone(),
            ..Self::new(kind, item.describe(), fix)
        }
    }
}

/// What another part of the agent knows about the next boot.
#[derive(Clone, Default)]
pub struct Findings {
    pub obstacles: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Findings {
    pub(super) fn add(&mut self, finding: Finding, is_obstacle: bool) {
        match is_obstacle {
            true => self.obstacles.push(finding),
            false => self.warnings.push(finding),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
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
            obstacles: vec![Finding::new("agent", problem, fix)],
            ..Self::default()
        }
    }

    /// They are no obstacles, since the agent starts in spite of them.
    pub fn with_mistakes(mut self, mistakes: &[Mistake]) -> Self {
        let fix = "correct it, try `holdfast config check`, and restart the agent; until then the last good value applies";
        let finding = |mistake: &Mistake| Finding::new("config", mistake.to_string(), fix);
        self.warnings.splice(..0, mistakes.iter().map(finding));
        self
    }

    /// Adds what others have found, and settles whether it is `ready`.
    pub fn with(mut self, found: Findings) -> Self {
        self.obstacles.extend(found.obstacles);
        self.warnings.extend(found.warnings);
        self.ready = self.obstacles.is_empty();
        self
    }

    /// What concerns the whole node.
    pub(super) fn of(audit: &Audit, serves_kubelet: bool) -> Self {
        let mut found = Findings::default();
        for item in &audit.missing {
            let mut finding = Finding::of_missing(item);
            if item.is_the_pods_own() {
                finding.problem += "; the pod cannot start, online or offline";
            }
            found.add(finding, !item.is_the_pods_own());
        }
        if !serves_kubelet {
            let problem = "kubelet does not go through the agent";
            let fix = "start kubelet with a kubeconfig whose server is the agent's listener, http://127.0.0.1:10261 by default";
            found.add(Finding::new("kubelet", problem, fix), true);
        }
        Self::default().with(found)
    }

    /// `expiry` is of the node's own certificate.
    pub(super) fn check_duration(&mut self, node: Option<&NodeObject>, expiry: Option<SystemTime>) {
        let autonomy = node.map_or(Ok(Autonomy::No), |node| node.autonomy.clone());
        self.warnings.extend(node.and_then(request_warning));
        self.warnings.extend(match autonomy {
            Ok(autonomy) => certificate_warning(expiry, autonomy, SystemTime::now()),
            Err(bad) => {
                let fix = "correct the annotation; until then the node is not autonomous";
                Some(Finding::new("duration", bad.to_string(), fix))
            }
        });
    }
}

fn request_warning(node: &NodeObject) -> Option<Finding> {
    let problem = match (node.has_request_in_label, node.source) {
        (true, _) => format!("the Node has a label {DURATION}, which does nothing"),
        (false, None) => "autonomy is not requested, so the cloud evicts this node's pods as on any node, after about five minutes of silence".into(),
        (false, Some(_)) => return None,
    };
    let fix =
        format!("add a policy to the chart, or annotate the Node with {DURATION}=72h, or with off");
    Some(Finding::new("request", problem, &fix))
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
    let fix = "renew it, or have the cluster issue longer ones (--cluster-signing-duration)";
    Some(Finding::new("certificate", problem, fix))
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
            let warning = certificate_warning(expiry.map(at), autonomy, at(100));
            assert_eq!(warning.is_some(), warned, "{expiry:?} {autonomy:?}");
        }
    }
}
