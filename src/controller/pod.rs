//! The little of a Pod that the controllers read: well under a kilobyte, whatever its size.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::node::Truth;

const MIRROR: &str = "kubernetes.io/config.mirror";
/// Annotations under other prefixes are dropped.
const KEPT: [&str; 2] = ["holdfast/", "apps.openyurt.io/original-"];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct Pod {
    pub namespace: Box<str>,
    pub name: Box<str>,
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub node: Box<str>,
    /// `None` if it has none at all, kept or not, which a JSON patch must know.
    pub annotations: Option<Box<[Annotation]>>,
    pub tolerations: Box<[Toleration]>,
    /// It belongs to a DaemonSet or mirrors a static pod, so it has nowhere to move to.
    pub pinned: bool,
    pub terminating: bool,
    pub running: bool,
    pub ready: Option<Truth>,
    pub ready_reason: Box<str>,
    /// ContainersReady and every readiness gate are True: kubelet's last word was Ready.
    pub fit: bool,
}

pub type Annotation = (Box<str>, Box<str>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    /// Empty matches every key.
    pub key: Box<str>,
    pub effect: Effect,
    #[serde(rename = "tolerationSeconds")]
    pub seconds: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Effect {
    #[default]
    #[serde(rename = "")]
    Any,
    NoExecute,
    #[serde(other)]
    Scheduling,
}

impl Pod {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        let mut all = self.annotations.iter().flatten();
        all.find(|(name, _)| **name == *key)
            .map(|(_, value)| &**value)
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
    namespace: Box<str>,
    name: Box<str>,
    uid: Box<str>,
    resource_version: Box<str>,
    annotations: BTreeMap<Box<str>, Box<str>>,
    owner_references: Vec<Owner>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Box<str>,
    tolerations: Box<[Toleration]>,
    readiness_gates: Vec<Gate>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: Truth,
    reason: Box<str>,
}

impl From<Wire> for Pod {
    fn from(wire: Wire) -> Self {
        let Wire {
            metadata,
            spec,
            status,
        } = wire;
        let condition = |name: &str| status.conditions.iter().find(|c| c.r#type == name);
        let holds = |name: &str| condition(name).is_some_and(|c| c.status == Truth::True);
        let ready = condition("Ready");
        let annotations = metadata.annotations;
        let mirror = annotations.get(MIRROR).is_some_and(|hash| !hash.is_empty());
        let kept = |(key, _): &Annotation| KEPT.iter().any(|prefix| key.starts_with(prefix));
        Self {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            node: spec.node_name,
            annotations: (!annotations.is_empty())
                .then(|| annotations.into_iter().filter(kept).collect()),
            tolerations: spec.tolerations,
            pinned: mirror || (metadata.owner_references.iter()).any(|o| o.kind == "DaemonSet"),
            terminating: metadata.deletion_timestamp.is_some(),
            running: status.phase == "Running",
            ready: ready.map(|c| c.status),
            ready_reason: ready.map(|c| c.reason.clone()).unwrap_or_default(),
            fit: holds("ContainersReady")
                && (spec.readiness_gates.iter()).all(|gate| holds(&gate.condition_type)),
        }
    }
}
