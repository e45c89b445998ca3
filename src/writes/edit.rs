//! What an update or a patch would make of an object. Pure.

use hyper::header::HeaderValue;
use serde_json::Value;

use crate::api::object::{items, items_mut};
use crate::api::path::Target;
use crate::api::{STRATEGIC_PATCH, patch, protobuf};
use crate::node::{Field, MERGE_PATCH};

/// What the server fills in where an update leaves it out.
const SERVERS_FIELDS: [&str; 5] = [
    "creationTimestamp",
    "generation",
    "namespace",
    "resourceVersion",
    "uid",
];

pub enum Edit {
    Update(Value),
    MergePatch(Value),
    StrategicPatch(Value),
}

#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// It is for another version.
    Conflict,
    /// Only the server can tell.
    Unknown,
}

impl Edit {
    /// `None` for a JSON patch or an apply, and for protobuf that cannot be read.
    pub fn parse(is_update: bool, content_type: Option<&HeaderValue>, body: &[u8]) -> Option<Self> {
        if is_update {
            return protobuf::written_object(body).map(Self::Update);
        }
        let patch = serde_json::from_slice(body).ok().filter(Value::is_object)?;
        match content_type?.to_str().ok()?.split(';').next()?.trim() {
            _ if has_directives(&patch) => None,
            MERGE_PATCH => Some(Self::MergePatch(patch)),
            STRATEGIC_PATCH => Some(Self::StrategicPatch(patch)),
            _ => None,
        }
    }

    /// The journal's fields that it names.
    pub fn fields(&self) -> Vec<Field> {
        let (Self::Update(json) | Self::MergePatch(json) | Self::StrategicPatch(json)) = self;
        Field::all_of(json)
    }

    pub fn applied_to(&self, target: &Target, shown: &Value) -> Result<Value, Rejection> {
        let resource = &target.resource;
        let is_kubelets = resource.is("", "pods") || resource.is("", "nodes");
        let mut wanted = shown.clone();
        match self {
            Self::MergePatch(patch) => patch::merge(&mut wanted, patch, false),
            // Elsewhere the merge keys are not known. A list that equals the stored one still changes nothing.
            Self::StrategicPatch(patch) if resource.is_built_in() => {
                patch::merge(&mut wanted, patch, is_kubelets)
            }
            Self::StrategicPatch(_) => return Err(Rejection::Unknown),
            Self::Update(object) => {
                wanted = completed(object, target, shown).ok_or(Rejection::Unknown)?;
                if is_kubelets {
                    restore_unknown_fields(&mut wanted, shown);
                }
            }
        }
        let keeps = |field: &str| wanted["metadata"][field] == shown["metadata"][field];
        match (keeps("name") && keeps("uid"), keeps("resourceVersion")) {
            (true, true) => Ok(wanted),
            (true, false) => Err(Rejection::Conflict),
            (false, _) => Err(Rejection::Unknown),
        }
    }
}

/// Whether the server would store the same for both.
pub fn is_same(one: &Value, other: &Value) -> bool {
    covers(one, other) && covers(other, one)
}

/// Whether `part` is `whole`, but for fields that it leaves out.
fn covers(whole: &Value, part: &Value) -> bool {
    let is_empty_map = |name: &str, value: &Value| {
        matches!(name, "annotations" | "labels")
            && value.as_object().is_some_and(|it| it.is_empty())
    };
    match (whole, part) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(name, value)| {
            value.is_null() || is_empty_map(name, value) || covers(&whole[name], value)
        }),
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len()
                && whole
                    .iter()
                    .zip(part)
                    .all(|(whole, part)| covers(whole, part))
        }
        _ => whole == part,
    }
}

/// But for the order of conditions, what they would do is not worked out here.
fn has_directives(patch: &Value) -> bool {
    match patch {
        Value::Object(fields) => fields.iter().any(|(name, value)| {
            (name.starts_with('$') && name != "$setElementOrder/conditions")
                || has_directives(value)
        }),
        Value::Array(items) => items.iter().any(has_directives),
        _ => false,
    }
}

/// An update's object, with what the server would take from the stored one.
fn completed(object: &Value, target: &Target, shown: &Value) -> Option<Value> {
    let (mut wanted, stored) = (object.clone(), &shown["metadata"]);
    let metadata = wanted.get_mut("metadata")?.as_object_mut()?;
    metadata.retain(|_, value| !value.is_null() && *value != "");
    // Outside the core group, many resources refuse an update that names no version.
    (metadata.contains_key("resourceVersion") || target.resource.group().is_empty())
        .then_some(())?;
    for field in SERVERS_FIELDS {
        metadata
            .entry(field)
            .or_insert_with(|| stored[field].clone());
    }
    metadata.insert("managedFields".into(), stored["managedFields"].clone());
    let fields = wanted.as_object_mut()?;
    if target.resource.is_built_in() {
        for field in ["apiVersion", "kind"] {
            fields.entry(field).or_insert_with(|| shown[field].clone());
        }
        if target.subresource == "status" {
            fields.insert("spec".into(), shown["spec"].clone());
        }
    }
    Some(wanted)
}

/// A client that is older than kubelet drops what it does not know of a status, and kubelet puts that back.
fn restore_unknown_fields(wanted: &mut Value, shown: &Value) {
    for condition in items_mut(wanted, "/status/conditions") {
        if let Some(whole) = items(shown, "/status/conditions").find(|it| covers(it, condition)) {
            condition.clone_from(whole);
        }
    }
    let Some((Value::Object(status), stored)) =
        wanted.get_mut("status").zip(shown["status"].as_object())
    else {
        return;
    };
    for (name, whole) in stored.iter().filter(|(name, _)| *name != "conditions") {
        if status.get(name).is_none_or(|part| covers(whole, part)) {
            status.insert(name.clone(), whole.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::path::Resource;

    /// "same", "changed", "conflict" or "unknown".
    fn outcome(api_version: &str, how: &str, edit: &Value) -> &'static str {
        let shown = json!({
            "apiVersion": api_version, "kind": "Thing", "spec": {"list": [1, 2], "volume": {}},
            "metadata": {"name": "a", "uid": "u", "resourceVersion": "7", "finalizers": ["f"], "managedFields": [1]},
        });
        let mut body = edit.clone();
        if how == "update" {
            body = shown.clone();
            patch::merge(&mut body, edit, false);
        }
        let content_type = HeaderValue::from_str(&format!("application/{how}-patch+json")).unwrap();
        let edit = Edit::parse(
            how == "update",
            Some(&content_type),
            body.to_string().as_bytes(),
        );
        let target = Target::new(Resource::new(api_version, "things"), "", "a");
        match edit.map(|it| it.applied_to(&target, &shown)) {
            Some(Ok(wanted)) if is_same(&wanted, &shown) => "same",
            Some(Ok(_)) => "changed",
            Some(Err(Rejection::Conflict)) => "conflict",
            _ => "unknown",
        }
    }

    #[test]
    fn an_edit_changes_nothing_only_where_the_server_would_say_so() {
        let metadata = |field: &str, value: Value| json!({"metadata": {field: value}});
        for (api_version, how, edit, expected) in [
            ("v1", "update", json!({}), "same"),
            (
                "v1",
                "update",
                metadata("managedFields", Value::Null),
                "same",
            ),
            ("v1", "update", metadata("labels", json!({})), "same"),
            (
                "v1",
                "update",
                metadata("resourceVersion", Value::Null),
                "same",
            ),
            (
                "a.test/v1",
                "update",
                metadata("resourceVersion", Value::Null),
                "unknown",
            ),
            (
                "v1",
                "update",
                metadata("resourceVersion", json!("6")),
                "conflict",
            ),
            ("v1", "update", metadata("uid", json!("other")), "unknown"),
            ("v1", "update", metadata("name", Value::Null), "unknown"),
            (
                "v1",
                "update",
                metadata("finalizers", Value::Null),
                "changed",
            ),
            ("v1", "update", json!({"spec": {"volume": null}}), "changed"),
            (
                "v1",
                "merge",
                json!({"spec": {"list": [1, 2], "absent": null}}),
                "same",
            ),
            ("v1", "merge", json!({"spec": {"list": [1]}}), "changed"),
            (
                "v1",
                "merge",
                metadata("resourceVersion", json!("8")),
                "conflict",
            ),
            ("v1", "strategic-merge", json!({}), "same"),
            (
                "v1",
                "strategic-merge",
                metadata("$deleteFromPrimitiveList/finalizers", json!(["f"])),
                "unknown",
            ),
            ("a.test/v1", "strategic-merge", json!({}), "unknown"),
            ("v1", "apply", json!({}), "unknown"),
        ] {
            assert_eq!(
                outcome(api_version, how, &edit),
                expected,
                "{api_version} {how} {edit}"
            );
        }
    }
}
