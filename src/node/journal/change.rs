//! The fields that are journaled, and what becomes of a change to one. Pure.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::object::items;
use crate::api::patch;
use crate::api::path::Resource;
use crate::auth::Identity;

const EARLIER_VALUES: usize = 8;

/// The objects that have this node's name, and that only it writes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Owned {
    Node,
    CSINode,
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
}

/// The last state that a field was given. Null stands for an absent one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The node, or the service account of one of its pods.
    pub writer: Identity,
    pub object: Owned,
    pub uid: String,
    pub field: Field,
    /// What the cloud had.
    pub base: Value,
    /// What it was last given before. A replay that was cut short may have left one in the cloud.
    pub earlier: Vec<Value>,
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
    pub fn of(resource: &Resource) -> Option<Self> {
        match (&*resource.api_version, &*resource.plural) {
            ("v1", "nodes") => Some(Self::Node),
            ("storage.k8s.io/v1", "csinodes") => Some(Self::CSINode),
            _ => None,
        }
    }

    pub fn resource(self) -> Resource {
        match self {
            Self::Node => Resource::nodes(),
            Self::CSINode => Resource::csi_nodes(),
        }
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
        fields
    }

    pub fn is_of_status(&self) -> bool {
        matches!(self, Self::Addresses | Self::Allocatable(_))
    }

    /// The merge patch of a Node that gives it this value.
    pub fn patch(&self, value: &Value) -> Value {
        match self {
            Self::Annotation(key) => json!({"metadata": {"annotations": {key: value}}}),
            Self::Label(key) => json!({"metadata": {"labels": {key: value}}}),
            Self::Addresses => json!({"status": {"addresses": value}}),
            Self::Allocatable(key) => json!({"status": {"allocatable": {key: value}}}),
            Self::Driver(_) => json!({}),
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
        let older = last.earlier.iter().filter(|value| **value != last.value);
        let values = [&last.value]
            .into_iter()
            .chain(older)
            .filter(|value| **value != self.value);
        self.earlier = values.take(EARLIER_VALUES).cloned().collect();
    }

    pub fn key(&self) -> String {
        json!([self.object, self.field]).to_string()
    }

    /// Judged by the object alone, so that a replay which was cut short can simply begin again.
    pub fn replay(&self, cloud: &Value) -> Replay {
        let (now, is_new) = (self.field.get(cloud), cloud["metadata"]["uid"] != self.uid);
        // A driver is replaced in two writes, and is absent between them.
        let has_room = now.is_null() && (is_new || matches!(self.field, Field::Driver(_)));
        if *now == self.value {
            Replay::Needless
        } else if *now == self.base || has_room || self.earlier.contains(now) {
            Replay::Due
        } else if self.base == self.value || self.field.is_of_status() {
            Replay::Needless
        } else {
            Replay::Conflict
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
            Field::Addresses => return write!(f, "the Node's addresses"),
        };
        write!(f, "the {:?}'s {what} {name:?}", self.object)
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
                writer: Identity::Node,
                object: Owned::Node,
                uid: "same".into(),
                field: Field::Label("key".into()),
                base: base.into(),
                earlier: vec!["earlier".into()],
                value: value.into(),
            };
            let cloud = json!({"metadata": {"uid": uid, "labels": {"key": now}}});
            assert_eq!(change.replay(&cloud), expected, "{change:?} {cloud}");
        }
    }
}
