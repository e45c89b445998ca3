//! What `holdfast status` shows. Its JSON is an interface: fields may be added, never changed.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::clients::Uncovered;
use super::condition::Condition;
use super::node_object::NodeObject;
use super::{Finding, Outage, Verdict};
use crate::enroll::CertificateManager;
use crate::policy::Autonomy;
use crate::site::SiteStatus;
use crate::telemetry::text::timestamp;
use crate::upstream::{Credential, Upstream};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node: String,
    /// `edge`, `cloud`, or `waiting` until the node has joined. Only the first has autonomy and a store.
    pub working_mode: String,
    /// The URL for kubelet, once it is served.
    pub listener: Option<String>,
    /// This host cannot tell a pod's socket from its own, so root in a pod can act as the node.
    #[serde(default)]
    pub lends_by_uid_alone: bool,
    pub link: Link,
    /// Also `None` while the stored Node cannot be read.
    pub autonomy: Option<AutonomyStatus>,
    pub store: Option<StoreStatus>,
    pub certificate_expiry: Option<String>,
    /// Of the cluster-signed certificate that pods are shown in yurthub's place.
    pub serving_certificate_expiry: Option<String>,
    /// `None` if the node is in no site.
    #[serde(default)]
    pub site: Option<SiteStatus>,
    pub check: Verdict,
    pub not_covered: Vec<Uncovered>,
    /// The last ones, from the newest.
    #[serde(default)]
    pub outages: Vec<Outage>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    /// Whether the node can use the API server.
    pub up: bool,
    pub since: String,
    pub seconds: u64,
    pub cause: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AutonomyStatus {
    pub requested: bool,
    /// `annotation`, `policy` or `label`, even if that switches it off.
    #[serde(default)]
    pub source: Option<String>,
    /// `None` for ever, or if not requested.
    pub duration_seconds: Option<u64>,
    /// The least that a pod tolerates, if that is less than was requested.
    #[serde(default)]
    pub tolerated_seconds: Option<u64>,
    /// The cloud starts counting later, so its pods have at least this long. `None` if it has no
    /// end, or the length of the outage is unknown.
    pub seconds_left: Option<u64>,
    /// As the cloud last had it.
    pub condition: Option<Condition>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    pub bytes: Option<u64>,
    pub quota_bytes: u64,
    /// Views and records.
    pub entries: usize,
    /// How long ago the server last vouched for it; `None` if that is unknown.
    pub age_seconds: Option<u64>,
    /// The write budget is spent, so a power cut would lose the changes that no boot needs.
    #[serde(default)]
    pub over_budget: bool,
    /// The users whose own changes it would lose, since they have spent their share.
    #[serde(default)]
    pub over_share: Vec<String>,
}

impl AutonomyStatus {
    pub(super) fn new(
        node: Option<NodeObject>,
        shortfall: Option<Duration>,
        offline_for: Option<Duration>,
    ) -> Self {
        let duration = match node.as_ref().map(|node| &node.autonomy) {
            Some(Ok(Autonomy::For(duration))) => Some(*duration),
            _ => None,
        };
        let left = shortfall.or(duration).zip(offline_for);
        Self {
            requested: node.as_ref().is_some_and(NodeObject::requests_autonomy),
            source: node.as_ref().and_then(|node| node.source).map(String::from),
            duration_seconds: duration.map(|duration| duration.as_secs()),
            tolerated_seconds: shortfall.map(|time| time.as_secs()),
            seconds_left: left.map(|(all, spent)| all.saturating_sub(spent).as_secs()),
            condition: node.and_then(|node| node.condition),
        }
    }
}

impl Status {
    pub fn of_cloud_node(node: &str, upstream: &Upstream) -> Self {
        let check = Verdict::without_manager(
            "the agent runs with --working-mode=cloud, and stores nothing",
            "run it with --working-mode=edge",
        );
        Self::new(node, "cloud", upstream, None, check)
    }

    pub fn before_joining(cause: &str, upstream: &Upstream) -> Self {
        let check = Verdict::without_manager(
            format!("the agent is waiting for this node to join ({cause})"),
            "run `kubeadm join`, or say with --kubeconfig where the node's credentials are",
        );
        Self::new("", "waiting", upstream, None, check)
    }

    /// Adds what stands between the node and its credentials.
    pub fn add_credentials(&mut self, certificates: &CertificateManager) {
        self.serving_certificate_expiry = certificates.serving_expiry().map(timestamp);
        let warnings = certificates.warnings().into_iter();
        let findings = warnings.map(|it| Finding::new("credentials", it.problem, &it.fix));
        self.check.warnings.splice(..0, findings);
    }

    pub(super) fn new(
        node: &str,
        working_mode: &str,
        upstream: &Upstream,
        offline_for: Option<Duration>,
        check: Verdict,
    ) -> Self {
        let up = upstream.link().serves(&Credential::Node);
        let (changed, cause) = upstream.last_change();
        let outage = offline_for.filter(|_| !up);
        let lasted = outage.unwrap_or_else(|| changed.elapsed());
        let since = SystemTime::now().checked_sub(lasted);
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            node: node.into(),
            working_mode: working_mode.into(),
            listener: None,
            lends_by_uid_alone: false,
            link: Link {
                up,
                since: timestamp(since.unwrap_or(SystemTime::UNIX_EPOCH)),
                seconds: lasted.as_secs(),
                cause: (!up).then_some(cause),
            },
            autonomy: None,
            store: None,
            certificate_expiry: upstream.certificate_expiry().map(timestamp),
            serving_certificate_expiry: None,
            site: None,
            check,
            not_covered: Vec::new(),
            outages: Vec::new(),
        }
    }
}
