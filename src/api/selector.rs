//! Label and field selectors, for views that hold more than a client asks for.
//!
//! Whatever the server might refuse or read otherwise does not parse here, and is left to the server.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::object::{mentions, split_key};
use super::path::Resource;
use super::request::{Selection, has_two_names};
use crate::policy::LabelSelector;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Field {
    Name,
    Namespace,
    /// By its path.
    OfService(&'static str),
    /// One of [`SNAPSHOT_FIELDS`].
    Other(&'static str),
}

const CLUSTER_IP: &str = "spec.clusterIP";
const TYPE: &str = "spec.type";

/// Further fields by which the server selects core resources. Each is a string at that path.
const SNAPSHOT_FIELDS: [(&str, &str); 4] = [
    (
        "events",
        "reason type involvedObject.apiVersion involvedObject.kind involvedObject.namespace involvedObject.name involvedObject.uid",
    ),
    ("namespaces", "status.phase"),
    (
        "pods",
        "spec.nodeName spec.restartPolicy spec.schedulerName spec.serviceAccountName status.phase",
    ),
    ("secrets", "type"),
];

#[derive(Debug)]
pub struct Selector {
    namespace: String,
    labels: LabelSelector,
    /// With whether they must be equal.
    fields: Vec<(Field, String, bool)>,
}

/// What selectors look at, besides an object's key.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Labels {
    metadata: Labelled,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct Labelled {
    labels: Option<BTreeMap<String, String>>,
}

impl Labels {
    pub fn of(json: &[u8]) -> Self {
        serde_json::from_slice(json).unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }
}

impl Selector {
    pub fn parse(resource: &Resource, selection: &Selection) -> Option<Self> {
        let is_other = |(field, ..): &(Field, String, bool)| matches!(field, Field::Other(_));
        Self::parse_for_snapshot(resource, selection).filter(|it| !it.fields.iter().any(is_other))
    }

    /// Also takes the fields whose changes a watcher would not be told of.
    pub fn parse_for_snapshot(resource: &Resource, selection: &Selection) -> Option<Self> {
        if has_two_names(&selection.fields) {
            return None;
        }
        let terms = selection.fields.split(',').filter(|term| !term.is_empty());
        Some(Self {
            namespace: selection.namespace.clone(),
            labels: LabelSelector::parse(&selection.labels)?,
            fields: terms
                .map(|term| parse_field(resource, term))
                .collect::<Option<_>>()?,
        })
    }

    /// Empty for all.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn needs_only_metadata(&self) -> bool {
        (self.fields.iter()).all(|(field, ..)| matches!(field, Field::Name | Field::Namespace))
    }

    pub fn required_name(&self) -> Option<&str> {
        let mut fields = self.fields.iter();
        fields
            .find_map(|(field, value, equal)| (*field == Field::Name && *equal).then_some(&**value))
    }

    /// The one value that it allows a label.
    pub fn required_label(&self, label: &str) -> Option<&str> {
        self.labels.required(label)
    }

    /// Whether it matches the object that a row of a Table describes.
    pub fn matches_row(&self, key: &str, row: &[u8]) -> bool {
        let row: Value = serde_json::from_slice(row).unwrap_or_default();
        self.matches(key, row["object"].to_string().as_bytes())
    }

    pub fn matches(&self, key: &str, json: &[u8]) -> bool {
        let (namespace, name) = split_key(key);
        let facets = LazyCell::new(|| Labels::of(json));
        let object = LazyCell::new(|| serde_json::from_slice::<Value>(json).unwrap_or_default());
        let field_holds = |(field, value, equal): &(Field, String, bool)| {
            let actual = match field {
                Field::Name => name,
                Field::Namespace => namespace,
                Field::OfService(CLUSTER_IP)
                    if value == "None" && !mentions(json, r#"IP":"None"#) =>
                {
                    ""
                }
                Field::OfService(path) | Field::Other(path) => {
                    let found = path.split('.').fold(&*object, |at, name| &at[name]);
                    found.as_str().unwrap_or_default()
                }
            };
            (actual == value) == *equal
        };
        // Selectors mostly keep out what is rare, so an object seldom needs parsing.
        let label = |key: &str| mentions(json, key).then(|| facets.label(key)).flatten();
        (self.namespace.is_empty() || self.namespace == namespace)
            && self.fields.iter().all(field_holds)
            && self.labels.matches(label)
    }
}

fn parse_field(resource: &Resource, term: &str) -> Option<(Field, String, bool)> {
    let (field, value) = term.split_once('=')?;
    let (field, value, equal) = match field.strip_suffix('!') {
        Some(field) => (field, value, false),
        None => (field, value.strip_prefix('=').unwrap_or(value), true),
    };
    let field = match field {
        "metadata.name" if !matches!(value, "" | "." | "..") => Field::Name,
        "metadata.namespace" if !value.is_empty() => Field::Namespace,
        CLUSTER_IP if resource.is("", "services") => Field::OfService(CLUSTER_IP),
        TYPE if resource.is("", "services") => Field::OfService(TYPE),
        _ => {
            let (_, fields) = SNAPSHOT_FIELDS
                .iter()
                .find(|(plural, _)| resource.is("", plural))?;
            Field::Other(fields.split(' ').find(|known| *known == field)?)
        }
    };
    (!value.contains(['=', '\\', '/', '%'])).then(|| (field, value.into(), equal))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(labels: &str, fields: &str) -> Option<bool> {
        let selection = Selection {
            namespace: "ns".into(),
            labels: labels.into(),
            fields: fields.into(),
        };
        let service =
            br#"{"metadata":{"labels":{"a":"1","x.io/b":""}},"spec":{"clusterIP":"None"}}"#;
        Some(Selector::parse(&Resource::core("services"), &selection)?.matches("ns/web", service))
    }

    #[test]
    fn what_the_server_might_read_otherwise_is_left_to_it() {
        for (labels, expected) in [
            ("a, !c, x.io/b=", Some(true)),
            ("a in (2, 1),c notin(1),c!=1,a>0", Some(true)),
            ("a<1", Some(false)),
            ("c=", Some(false)),
            ("a in ()", None),
            ("a,", None),
            ("a=1=", None),
            ("X.io/b", None),
            ("a>-1", None),
        ] {
            assert_eq!(matches(labels, ""), expected, "{labels}");
        }
        for (fields, expected) in [
            ("metadata.name==web,spec.type!=NodePort", Some(true)),
            ("spec.clusterIP!=None", Some(false)),
            ("spec.nodeName=a", None),
            ("metadata.name=b,metadata.name=a", None),
            ("metadata.name=a\\,b", None),
        ] {
            assert_eq!(matches("", fields), expected, "{fields}");
        }
    }
}
