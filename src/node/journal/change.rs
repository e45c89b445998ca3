//! The fields that are journaled, and what becomes of a change to one. Pure.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::object::{items, split_key};
use crate::api::patch;
use crate::api::path::{Resource, Target};
use crate::auth::Identity;
use crate::policy;

const EARLIER_VALUES: usize = 8;
const CONDITIONS: &str = "/status/conditions";

/// The conditions that kubelet and the agent keep, besides those whose type begins with `Pod`.
const KUBELETS_CONDITIONS: [&str; 9] = [
    "AllContainersRestarting",
    "ContainersReady",
    "DiskPressure",
    "DisruptionTarget",
    "Initialized",
    "MemoryPressure",
    "PIDPressure",
    "Ready",
    policy::CONDITION,
];

/// The objects that belong to this node alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Owned {
    Node,
    CSINode,
    /// By its key.
    Pod(String),
}

/// Who made a write and how, since the replay must take no other right.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Writer {
    pub identity: Identity,
    /// Otherwise it was a patch.
    pub is_update: bool,
    pub subresource: String,
}

impl Writer {
    pub fn kubelet() -> Self {
        Self {
            identity: Identity::Node,
            is_update: false,
            subresource: "status".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Field {
    Annotation(String),
    Label(String),
    /// Of a CSINode.
    Driver(String),
    /// Of a Node's status. kubelet would send these again, but it also acts on what it is shown:
    /// it gives containers the first address, and admits pods by what is allocatable.
    Addresses,
    Allocatable(String),
    /// Of a Node or a pod, by its type. It is never one of [`KUBELETS_CONDITIONS`].
    Condition(String),
}

/// The last state that a field was given. Null stands for an absent one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub writer: Writer,
    pub object: Owned,
    pub uid: String,
    pub field: Field,
    /// What the cloud had.
    pub base: Value,
    /// Digests of what it was last given before. A replay that was cut short may have left one in the cloud.
    pub earlier: Vec<u32>,
    pub value: Value,
}

#[derive(Debug, PartialEq)]
pub enum Replay {
    Needless,
    Due,
    /// The cloud has changed the field too, and wins.
    Conflict,
}

impl Owned {
    /// The object with this key, if it is of a resource that may be owned.
    pub fn of(resource: &Resource, key: &str, node: &str) -> Option<Self> {
        match (&*resource.api_version, &*resource.plural) {
            ("v1", "nodes") if key == node => Some(Self::Node),
            ("storage.k8s.io/v1", "csinodes") if key == node => Some(Self::CSINode),
            ("v1", "pods") => Some(Self::Pod(key.into())),
            _ => None,
        }
    }

    pub fn is_of(&self, resource: &Resource) -> bool {
        match self {
            Self::Node => resource.is("", "nodes"),
            Self::CSINode => resource.is("storage.k8s.io", "csinodes"),
            Self::Pod(_) => resource.is("", "pods"),
        }
    }

    pub fn key<'a>(&'a self, node: &'a str) -> &'a str {
        match self {
            Self::Node | Self::CSINode => node,
            Self::Pod(key) => key,
        }
    }

    pub fn target(&self, node: &str) -> Target {
        let resource = match self {
            Self::Node => Resource::nodes(),
            Self::CSINode => Resource::csi_nodes(),
            Self::Pod(_) => Resource::core("pods"),
        };
        let (namespace, name) = split_key(self.key(node));
        Target::new(resource, namespace, name)
    }
}

impl Field {
    /// Those that an object has.
    pub fn all_of(object: &Value) -> Vec<Self> {
        let keys = |map: &str| {
            let entries = object.pointer(map).and_then(Value::as_object);
            entries.into_iter().flatten().map(|(key, _)| key.clone())
        };
        let drivers = items(object, "/spec/drivers").filter_map(|it| it["name"].as_str());
        let mut fields = Vec::from_iter(drivers.map(|name| Self::Driver(name.into())));
        fields.extend(keys("/metadata/annotations").map(Self::Annotation));
        fields.extend(keys("/metadata/labels").map(Self::Label));
        fields.extend(keys("/status/allocatable").map(Self::Allocatable));
        fields.extend(object.pointer("/status/addresses").map(|_| Self::Addresses));
        let types = items(object, CONDITIONS).filter_map(|it| it["type"].as_str());
        let others = types.filter(|it| !it.starts_with("Pod") && !KUBELETS_CONDITIONS.contains(it));
        fields.extend(others.map(|it| Self::Condition(it.into())));
        fields
    }

    fn is_repeated_by_kubelet(&self) -> bool {
        matches!(self, Self::Addresses | Self::Allocatable(_))
    }

    /// The merge patch that gives it the value which it has in `object`.
    pub fn patch_from(&self, object: &Value) -> Value {
        match self {
            Self::Condition(_) => json!({"status": {"conditions": object["status"]["conditions"]}}),
            _ => self.patch(self.get(object)),
        }
    }

    fn patch(&self, value: &Value) -> Value {
        match self {
            Self::Annotation(key) => json!({"metadata": {"annotations": {key: value}}}),
            Self::Label(key) => json!({"metadata": {"labels": {key: value}}}),
            Self::Addresses => json!({"status": {"addresses": value}}),
            Self::Allocatable(key) => json!({"status": {"allocatable": {key: value}}}),
            Self::Driver(_) | Self::Condition(_) => json!({}),
        }
    }

    /// Those in which two states of an object differ.
    pub fn differing(one: &Value, other: &Value) -> Vec<Self> {
        let mut fields = [one, other].map(Self::all_of).concat();
        fields.retain(|field| field.get(one) != field.get(other));
        fields
    }

    pub fn get<'a>(&self, object: &'a Value) -> &'a Value {
        match self {
            Self::Annotation(key) => &object["metadata"]["annotations"][key],
            Self::Label(key) => &object["metadata"]["labels"][key],
            Self::Addresses => &object["status"]["addresses"],
            Self::Allocatable(key) => &object["status"]["allocatable"][key],
            Self::Driver(name) => {
                let found = items(object, "/spec/drivers").find(|it| it["name"] == *name);
                found.unwrap_or(&Value::Null)
            }
            Self::Condition(kind) => {
                let found = items(object, CONDITIONS).find(|it| it["type"] == *kind);
                found.unwrap_or(&Value::Null)
            }
        }
    }

    /// Leaves what is empty as the server would write it.
    pub fn set(&self, object: &mut Value, value: &Value) -> Option<()> {
        if let Self::Driver(name) = self {
            let others = items(object, "/spec/drivers").filter(|it| it["name"] != *name);
            let drivers = Vec::from_iter(others.chain([value]).filter(|it| !it.is_null()).cloned());
            let drivers = Some(drivers).filter(|all| !all.is_empty());
            (object.get_mut("spec")?.as_object_mut()?).insert("drivers".into(), drivers.into());
            return Some(());
        }
        if let Self::Condition(kind) = self {
            let mut all = Vec::from_iter(items(object, CONDITIONS).cloned());
            match all.iter_mut().find(|it| it["type"] == *kind) {
                Some(place) => place.clone_from(value),
                None => all.push(value.clone()),
            }
            all.retain(|it| !it.is_null());
            let all = Some(all).filter(|all| !all.is_empty());
            patch::merge(object, &json!({"status": {"conditions": all}}), false);
            return Some(());
        }
        patch::merge(object, &self.patch(value), false);
        let metadata = object.get_mut("metadata")?.as_object_mut()?;
        metadata.retain(|_, map| map.as_object().is_none_or(|map| !map.is_empty()));
        Some(())
    }
}

impl Change {
    /// Puts it in the place of an earlier change of the same field.
    pub fn supersede(&mut self, last: &Self) {
        self.base = last.base.clone();
        let (previous, own) = (digest(&last.value), digest(&self.value));
        let older = last.earlier.iter().copied().filter(|it| *it != previous);
        let digests = [previous].into_iter().chain(older).filter(|it| *it != own);
        self.earlier = digests.take(EARLIER_VALUES).collect();
    }

    pub fn key(&self) -> String {
        json!([self.object, self.field]).to_string()
    }

    /// A pod that is made anew under the same name is another pod. A Node is still this node.
    pub fn concerns(&self, object: &Value) -> bool {
        !matches!(self.object, Owned::Pod(_)) || object["metadata"]["uid"] == self.uid
    }

    /// Judged by the object alone, so that a replay which was cut short can simply begin again.
    pub fn replay(&self, cloud: &Value) -> Replay {
        let (now, is_new) = (self.field.get(cloud), cloud["metadata"]["uid"] != self.uid);
        // A driver is replaced in two writes, and is absent between them.
        let has_room = now.is_null() && (is_new || matches!(self.field, Field::Driver(_)));
        if *now == self.value || !self.concerns(cloud) {
            Replay::Needless
        } else if *now == self.base || has_room || self.earlier.contains(&digest(now)) {
            Replay::Due
        } else if self.base == self.value || self.field.is_repeated_by_kubelet() {
            Replay::Needless
        } else {
            Replay::Conflict
        }
    }
}

fn digest(value: &Value) -> u32 {
    crc32fast::hash(value.to_string().as_bytes())
}

impl fmt::Display for Owned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(key) => write!(f, "pod {key}"),
            other => write!(f, "the {other:?}"),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, name) = match &self.field {
            Field::Annotation(key) => ("annotation", key),
            Field::Label(key) => ("label", key),
            Field::Driver(name) => ("driver", name),
            Field::Allocatable(name) => ("allocatable", name),
            Field::Condition(kind) => ("condition", kind),
            Field::Addresses => return write!(f, "the Node's addresses"),
        };
        write!(f, "{}'s {what} {name:?}", self.object)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Replay::{Conflict, Due, Needless};
    use super::*;

    #[test]
    fn a_change_is_due_only_where_the_cloud_has_left_its_field_alone() {
        // What the cloud had, what kubelet wrote, and what the cloud has now, in which object.
        for (base, value, now, uid, expected) in [
            (None, Some("b"), None, "same", Due),
            (Some("a"), Some("b"), Some("a"), "same", Due),
            (Some("a"), None, Some("a"), "same", Due),
            (Some("a"), Some("b"), Some("b"), "same", Needless),
            (Some("a"), Some("b"), Some("c"), "same", Conflict),
            (Some("a"), Some("b"), None, "same", Conflict),
            (Some("a"), None, Some("c"), "same", Conflict),
            (Some("a"), Some("b"), None, "new", Due),
            (Some("a"), Some("b"), Some("earlier"), "same", Due),
            (Some("a"), Some("a"), Some("earlier"), "same", Due),
            (Some("a"), Some("a"), None, "new", Due),
            (Some("a"), Some("a"), None, "same", Needless),
            (Some("a"), Some("a"), Some("c"), "same", Needless),
        ] {
            let change = Change {
                writer: Writer::kubelet(),
                object: Owned::Node,
                uid: "same".into(),
                field: Field::Label("key".into()),
                base: base.into(),
                earlier: vec![digest(&"earlier".into())],
                value: value.into(),
            };
            let cloud = json!({"metadata": {"uid": uid, "labels": {"key": now}}});
            assert_eq!(change.replay(&cloud), expected, "{change:?} {cloud}");
        }
    }
}
