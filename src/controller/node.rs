//! The little of a Node that the controllers read.
//!
//! Times that others wrote stay text until they are needed: Kubernetes allows some that jiff does
//! not, and one of those must not hide the Node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::history::History;
use crate::policy::{self, Autonomy, BadDuration};

pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
pub const NO_EXECUTE: &str = "NoExecute";

/// Labels and annotations under other prefixes are dropped: some add-ons write hundreds.
const KEPT: [&str; 12] = [
    "kubernetes.io/",
    "beta.kubernetes.io/",
    "node.kubernetes.io/",
    "topology.kubernetes.io/",
    "failure-domain.beta.kubernetes.io/",
    "openyurt.io/",
    "apps.openyurt.io/",
    "node.openyurt.io/",
    "node.beta.openyurt.io/",
    "node.autonomy.openyurt.io/",
    "holdfast/",
    "holdfast.node-restriction.kubernetes.io/",
];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
    pub conditions: Vec<Condition>,
    /// Its InternalIPs.
    pub addresses: Vec<IpAddr>,
    /// The cache fills in the rest.
    pub history: History,
    /// The duration that a policy gives it, which its annotation may not have yet.
    pub policy: Option<String>,
    /// The controller is being uninstalled, so no request counts.
    pub is_withdrawn: bool,
}

/// Whole, so that a list of them can be written back.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl Taint {
    pub fn added(&self) -> Option<Timestamp> {
        self.time_added.as_ref()?.parse().ok()
    }

    fn is_for_outage(&self) -> bool {
        [NOT_READY, UNREACHABLE].contains(&self.key.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: Truth,
    pub reason: String,
    pub message: String,
    pub last_heartbeat_time: Option<String>,
    pub last_transition_time: Option<String>,
}

/// A condition's status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Truth {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Node {
    pub fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn condition(&self, r#type: &str) -> Option<&Condition> {
        self.conditions.iter().find(|c| c.r#type == r#type)
    }

    pub fn ready(&self) -> Option<Truth> {
        self.condition("Ready").map(|ready| ready.status)
    }

    /// It reports as not Ready, and not for a graceful shutdown, after which its pods are to return.
    pub fn is_faulty(&self) -> bool {
        let ready = self.condition("Ready");
        ready.is_some_and(|it| {
            it.status == Truth::False && !it.message.contains(policy::SHUTTING_DOWN)
        })
    }

    /// The NoExecute taints for not being Ready.
    pub fn outage_taints(&self) -> impl Iterator<Item = &Taint> {
        (self.taints.iter()).filter(|taint| taint.effect == NO_EXECUTE && taint.is_for_outage())
    }

    /// All other NoExecute taints.
    pub fn other_taints(&self) -> impl Iterator<Item = &Taint> {
        (self.taints.iter()).filter(|taint| taint.effect == NO_EXECUTE && !taint.is_for_outage())
    }

    /// What its annotations or its policy ask for.
    pub fn request(&self) -> Result<Autonomy, BadDuration> {
        let annotation = |key: &str| match key {
            _ if self.is_withdrawn => None,
            policy::POLICY_DURATION => self.policy.as_deref(),
            _ => self.annotation(key),
        };
        policy::autonomy(annotation, self.label(policy::EDGE_WORKER))
    }

    pub fn site(&self) -> Option<&str> {
        (self.label(policy::site::LABEL)).filter(|site| !site.is_empty() && !self.is_withdrawn)
    }

    /// Once policies, which may select by any, have been applied.
    pub fn drop_other_labels(&mut self) {
        self.labels = kept(std::mem::take(&mut self.labels));
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    creation_timestamp: Option<Time>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    addresses: Vec<Address>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

impl From<Wire> for Node {
    fn from(wire: Wire) -> Self {
        let metadata = wire.metadata;
        let internal = wire
            .status
            .addresses
            .iter()
            .filter(|it| it.r#type == "InternalIP");
        Self {
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            created: metadata.creation_timestamp.map(|t| t.0).unwrap_or_default(),
            labels: metadata.labels,
            annotations: kept(metadata.annotations),
            taints: wire.spec.taints,
            unschedulable: wire.spec.unschedulable,
            addresses: internal
                .filter_map(|it| it.address.parse().ok())
                .take(2)
                .collect(),
            conditions: wire.status.conditions,
            ..Self::default()
        }
    }
}

fn kept(mut map: BTreeMap<String, String>) -> BTreeMap<String, String> {
    map.retain(|key, _| KEPT.iter().any(|prefix| key.starts_with(prefix)));
    map
}
