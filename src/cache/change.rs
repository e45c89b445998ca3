//! What a reply says has become of an object. Pure.

use bytes::Bytes;
use hyper::{Method, StatusCode};
use serde::Deserialize;

use super::key::{RecordKey, ViewKey};
use crate::api::Version;
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::object::{Object, split_key};
use crate::api::path::{Resource, Target};
use crate::auth::Identity;

pub struct Change {
    /// Without a name, it may be any object of the collection.
    pub target: Target,
    pub state: NewState,
}

#[derive(Debug, PartialEq)]
pub enum NewState {
    /// With the object, if the reply holds all of it.
    Version(Version, Option<Bytes>),
    /// The UID is empty if the reply does not give it.
    Deleted {
        uid: String,
    },
    Unknown,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Deletion {
    metadata: Terminating,
    /// Of a `Status`.
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Terminating {
    deletion_timestamp: Option<String>,
    deletion_grace_period_seconds: u64,
    finalizers: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    uid: String,
}

impl Change {
    pub fn unknown(target: &Target) -> Self {
        Self {
            target: target.clone(),
            state: NewState::Unknown,
        }
    }

    /// Of the object that a view holds under this key.
    pub fn of_row(resource: &Resource, key: &str) -> Self {
        let (namespace, name) = split_key(key);
        Self::unknown(&Target {
            resource: resource.clone(),
            namespace: namespace.into(),
            name: name.into(),
            subresource: String::new(),
        })
    }

    /// From the body of a successful write's reply.
    pub fn of_write(target: &Target, method: &Method, body: &Bytes) -> Self {
        let mut change = Self::unknown(target);
        let Ok(object) = Object::parse(body) else {
            return change;
        };
        if target.name.is_empty() {
            change.target.name = object.metadata.name.to_string();
        }
        let Deletion { metadata, details } = serde_json::from_slice(body).unwrap_or_default();
        // An update that takes the last finalizer deletes the object, and still returns it. A
        // Namespace has further finalizers in its spec.
        let finalized = metadata.deletion_timestamp.is_some()
            && metadata.deletion_grace_period_seconds == 0
            && metadata.finalizers.is_empty()
            && !target.resource.is("", "namespaces");
        change.state = match &*object.kind {
            "Status" if method == Method::DELETE => NewState::Deleted { uid: details.uid },
            "Status" => NewState::Unknown,
            _ if finalized => NewState::Deleted {
                uid: object.metadata.uid.into(),
            },
            _ => NewState::of_object(&object, body, &target.subresource),
        };
        change
    }

    /// `None` if the reply to this get is not about an object's state.
    pub fn of_get(key: &RecordKey, reply: &Reply) -> Option<Self> {
        let state = match reply.status() {
            _ if key.resource.plural.is_empty() => return None,
            StatusCode::NOT_FOUND if key.subresource.is_empty() => {
                NewState::Deleted { uid: String::new() }
            }
            StatusCode::OK => {
                let object = Object::parse(reply.body()).ok()?;
                let is_whole = key.media_type == MediaType::Full;
                match NewState::of_object(&object, reply.body(), &key.subresource) {
                    NewState::Version(at, body) => NewState::Version(at, body.filter(|_| is_whole)),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let target = key.target();
        Some(Self { target, state })
    }

    pub fn version(&self) -> Option<Version> {
        match self.state {
            NewState::Version(version, _) => Some(version),
            _ => None,
        }
    }

    pub fn concerns_record(&self, identity: &Identity, key: &RecordKey) -> bool {
        let (namespace, name) = (&self.target.namespace, &self.target.name);
        key.identity == *identity
            && self.is_of(&key.resource)
            && key.namespace == *namespace
            && (name.is_empty() || key.name == *name)
    }

    pub fn concerns_view(&self, key: &ViewKey) -> bool {
        let (namespace, name) = (&self.target.namespace, &self.target.name);
        let any = key.selection.name().filter(|_| name.is_empty());
        self.is_of(&key.resource) && key.may_hold(namespace, any.unwrap_or(name))
    }

    /// Every version of an API serves the same objects.
    fn is_of(&self, resource: &Resource) -> bool {
        resource.is(self.target.resource.group(), &self.target.resource.plural)
    }
}

impl NewState {
    /// A Scale has the version of what it scales.
    fn of_object(object: &Object, body: &Bytes, subresource: &str) -> Self {
        match object.metadata.version() {
            0 => Self::Unknown,
            version => Self::Version(version, (subresource != "scale").then(|| body.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_writes_reply_tells_what_became_of_the_object() {
        let terminating = |grace: u64, finalizers: &[&str]| {
            json!({"metadata": {
                "uid": "u", "resourceVersion": "7", "deletionTimestamp": "now",
                "deletionGracePeriodSeconds": grace, "finalizers": finalizers,
            }})
        };
        let status = json!({"kind": "Status", "details": {"uid": "u"}});
        for (method, reply, expected) in [
            (
                Method::PUT,
                json!({"metadata": {"resourceVersion": "7"}}),
                "version 7",
            ),
            (Method::DELETE, terminating(30, &[]), "version 7"),
            (Method::DELETE, terminating(0, &["a"]), "version 7"),
            (Method::PATCH, terminating(0, &[]), "deleted u"),
            (Method::DELETE, status.clone(), "deleted u"),
            (Method::POST, status, "unknown"),
            (Method::PUT, json!({"metadata": {}}), "unknown"),
        ] {
            let change = Change::of_write(&Target::default(), &method, &reply.to_string().into());
            let found = match change.state {
                NewState::Version(version, _) => format!("version {version}"),
                NewState::Deleted { uid } => format!("deleted {uid}"),
                NewState::Unknown => "unknown".into(),
            };
            assert_eq!(found, expected, "{method} {reply}");
        }
    }
}
