//! The little of a Pod that the controllers read: well under a kilobyte, whatever its size.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::node::Truth;
use super::rollout::Member;
use crate::policy::site::{NamedPort, Selectable};
use crate::policy::{self, Autonomy, IMAGE_READY, NEEDS_UPGRADE};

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
    pub created: Timestamp,
    pub node: Box<str>,
    /// `None` if it has none at all, kept or not, which a JSON patch must know. Those written
    /// through `pods/status` are dropped: a node may do that, and may not change tolerations.
    pub annotations: Option<Box<[Annotation]>>,
    pub tolerations: Box<[Toleration]>,
    /// It belongs to a DaemonSet or mirrors a static pod, so it has nowhere to move to.
    pub pinned: bool,
    pub terminating: bool,
    pub running: bool,
    pub ready: Option<Truth>,
    pub ready_reason: Box<str>,
    pub containers_ready: bool,
    /// Every readiness gate is True.
    pub gates_open: bool,
    /// If a DaemonSet owns it.
    pub member: Option<Box<Member>>,
    /// Unless it is a pod that runs to an end. Those come and go too often to be in a roster.
    pub selectable: Option<Box<Selectable>>,
}

pub type Annotation = (Box<str>, Box<str>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    /// Empty matches every key.
    pub key: Box<str>,
    pub operator: Operator,
    pub value: Box<str>,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Operator {
    #[default]
    #[serde(alias = "")]
    Equal,
    #[serde(other)]
    Exists,
}

impl Pod {
    /// The index of the toleration that the evictor takes for a NoExecute taint: the first to match.
    pub fn toleration_of(&self, key: &str, value: &str) -> Option<usize> {
        self.tolerations.iter().position(|toleration| {
            toleration.effect != Effect::Scheduling
                && ["", key].contains(&&*toleration.key)
                && (toleration.operator == Operator::Exists || *toleration.value == *value)
        })
    }

    /// What its own annotation asks for, if that can be read.
    pub fn request(&self) -> Option<Autonomy> {
        policy::parse(self.annotation(policy::POD_DURATION)?)
    }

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
    labels: BTreeMap<Box<str>, Box<str>>,
    annotations: BTreeMap<Box<str>, Box<str>>,
    owner_references: Vec<Owner>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<IgnoredAny>,
    managed_fields: Vec<Manager>,
}

/// The API server's record of who wrote what. No write to a subresource can alter it at will.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manager {
    subresource: String,
    #[serde(rename = "fieldsV1")]
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:metadata")]
    metadata: MetadataFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataFields {
    #[serde(rename = "f:annotations")]
    annotations: BTreeMap<String, IgnoredAny>,
}

impl Manager {
    fn wrote_through_status(&self, annotation: &str) -> bool {
        let mut fields = self.fields.metadata.annotations.keys();
        self.subresource == "status" && fields.any(|f| f.strip_prefix("f:") == Some(annotation))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    uid: Box<str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Box<str>,
    tolerations: Box<[Toleration]>,
    readiness_gates: Vec<Gate>,
    restart_policy: Box<str>,
    hostname: Box<str>,
    subdomain: Box<str>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    ports: Vec<NamedPort>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    container_statuses: Vec<ContainerStatus>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: Truth,
    reason: Box<str>,
    message: Box<str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    #[serde(rename = "imageID")]
    image_id: Box<str>,
}

fn member(metadata: &Metadata, status: &Status) -> Option<Box<Member>> {
    let set = (metadata.owner_references.iter()).find(|owner| owner.kind == "DaemonSet")?;
    let ((revision, is_pull), containers) = (
        Member::revision_in(&metadata.labels),
        &status.container_statuses,
    );
    let condition = |kind: &'static str| {
        let found = status.conditions.iter().find(|it| it.r#type == kind)?;
        Some((kind, found.status, found.message.clone()))
    };
    Some(Box::new(Member {
        set: set.uid.clone(),
        revision,
        is_pull,
        has_images: !containers.is_empty() && containers.iter().all(|it| !it.image_id.is_empty()),
        has_ended: matches!(&*status.phase, "Failed" | "Succeeded"),
        conditions: [NEEDS_UPGRADE, IMAGE_READY]
            .into_iter()
            .filter_map(condition)
            .collect(),
    }))
}

fn selectable(metadata: &Metadata, spec: &Spec, status: &Status) -> Option<Box<Selectable>> {
    let stays =
        *spec.restart_policy == *"Always" && !matches!(&*status.phase, "Failed" | "Succeeded");
    let labels = metadata
        .labels
        .iter()
        .map(|(key, value)| (&**key, &**value));
    let ports = (spec.init_containers.iter().chain(&spec.containers))
        .flat_map(|it| it.ports.iter().cloned());
    (stays && !metadata.labels.is_empty())
        .then(|| Selectable::new(labels, ports, &spec.hostname, &spec.subdomain).into())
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
        let (ready, member) = (condition("Ready"), member(&metadata, &status));
        let selectable = selectable(&metadata, &spec, &status);
        let annotations = metadata.annotations;
        let mirror = annotations.get(MIRROR).is_some_and(|hash| !hash.is_empty());
        let kept = |(key, _): &Annotation| {
            KEPT.iter().any(|prefix| key.starts_with(prefix))
                && !(metadata.managed_fields.iter()).any(|by| by.wrote_through_status(key))
        };
        Self {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            created: metadata.creation_timestamp.map(|t| t.0).unwrap_or_default(),
            node: spec.node_name,
            annotations: (!annotations.is_empty())
                .then(|| annotations.into_iter().filter(kept).collect()),
            tolerations: spec.tolerations,
            pinned: mirror || member.is_some(),
            member,
            selectable,
            terminating: metadata.deletion_timestamp.is_some(),
            running: status.phase == "Running",
            ready: ready.map(|c| c.status),
            ready_reason: ready.map(|c| c.reason.clone()).unwrap_or_default(),
            containers_ready: holds("ContainersReady"),
            gates_open: (spec.readiness_gates.iter()).all(|gate| holds(&gate.condition_type)),
        }
    }
}
