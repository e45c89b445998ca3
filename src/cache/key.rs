//! What names a view or a record, and what each means to a boot. Pure.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::api::media_type::MediaType;
use crate::api::path::{Resource, Target};
use crate::api::request::{Collection, Get, Selection, Subject};
use crate::auth::Identity;
use crate::policy::site;
use crate::store::Tier;

const STORAGE: &str = "storage.k8s.io/v1";
const RUNTIME_CLASSES: (&str, &str) = ("node.k8s.io/v1", "runtimeclasses");
const TRUST_BUNDLES: (&str, &str) = ("certificates.k8s.io/v1beta1", "clustertrustbundles");

/// One list query of one identity.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct ViewKey {
    pub identity: Identity,
    pub resource: Resource,
    pub selection: Selection,
    #[serde(rename = "form")]
    pub media_type: MediaType,
    pub extra: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The pods of this node.
    Pods,
    /// Its Node.
    Node,
    /// One ConfigMap or Secret, as kubelet asks for it.
    Mounted,
    /// The roster of the node's site.
    Roster,
    /// All CSIDrivers, all RuntimeClasses, or all ClusterTrustBundles.
    Catalog,
    /// kubelet starts no container before it has read these, but they are many and change often.
    Services,
    Other,
}

impl Role {
    pub fn tier(self) -> Tier {
        match self {
            Self::Pods | Self::Node | Self::Mounted | Self::Roster | Self::Catalog => Tier::Boot,
            Self::Services | Self::Other => Tier::Bulk,
        }
    }

    /// Whether every boot needs it, whatever the pods are.
    pub fn is_always_needed(self) -> bool {
        !matches!(self, Self::Mounted | Self::Other)
    }

    /// Whether it goes before all others after a reconnect.
    pub fn goes_first(self) -> bool {
        matches!(self, Self::Pods | Self::Node)
    }
}

impl ViewKey {
    pub fn new(identity: &Identity, collection: &Collection, media_type: &MediaType) -> Self {
        Self {
            identity: identity.clone(),
            resource: collection.resource.clone(),
            selection: collection.selection.clone(),
            media_type: media_type.clone(),
            extra: collection.extra.clone(),
        }
    }

    pub fn of_node(resource: Resource, selection: Selection) -> Self {
        Self {
            resource,
            selection,
            ..Self::default()
        }
    }

    pub fn pods(node: &str) -> Self {
        Self::of_node(
            Resource::core("pods"),
            Selection::by_field("", "spec.nodeName", node),
        )
    }

    pub fn whole(resource: &Resource) -> Self {
        Self::of_node(resource.clone(), Selection::default())
    }

    pub fn one_object(resource: Resource, namespace: &str, name: &str) -> Self {
        Self::of_node(resource, Selection::by_name(namespace, name))
    }

    pub fn role(&self, node: &str) -> Role {
        if !self.is_plain() {
            return Role::Other;
        }
        let (resource, selection) = (&self.resource, &self.selection);
        match (&*resource.api_version, &*resource.plural) {
            ("v1", "pods") if *selection == Self::pods(node).selection => Role::Pods,
            ("v1", "nodes") if selection.name() == Some(node) => Role::Node,
            ("v1", "configmaps")
                if selection.namespace == site::ROSTER_NAMESPACE
                    && selection
                        .name()
                        .is_some_and(|it| it.starts_with(site::ROSTER_PREFIX)) =>
            {
                Role::Roster
            }
            ("v1", "configmaps" | "secrets")
                if selection.name().is_some() && !selection.namespace.is_empty() =>
            {
                Role::Mounted
            }
            (STORAGE, "csidrivers") | RUNTIME_CLASSES | TRUST_BUNDLES
                if !selection.has_selectors() =>
            {
                Role::Catalog
            }
            ("v1", "services")
                if selection.namespace.is_empty()
                    && selection.labels.is_empty()
                    && matches!(&*selection.fields, "" | "spec.clusterIP!=None") =>
            {
                Role::Services
            }
            _ => Role::Other,
        }
    }

    /// Whether it is what [`ViewKey::whole`] gives.
    pub fn is_whole(&self) -> bool {
        self.is_plain() && self.selection == Selection::default()
    }

    fn is_plain(&self) -> bool {
        self.identity == Identity::Node
            && self.media_type == MediaType::Full
            && self.extra.is_empty()
    }

    /// Whether the view could hold this object.
    pub fn may_hold(&self, namespace: &str, name: &str) -> bool {
        let selection = &self.selection;
        (selection.namespace.is_empty() || selection.namespace == namespace)
            && selection.name().is_none_or(|only| only == name)
    }

    /// Whether an object that it could hold, and lacks, does not exist.
    pub fn is_exhaustive(&self) -> bool {
        self.extra.is_empty()
            && (!self.selection.has_selectors() || self.selection.name().is_some())
    }

    /// Tables hold ages, which are right only when the server has just worked them out.
    pub fn can_be_followed(&self) -> bool {
        !matches!(self.media_type, MediaType::Table(_))
    }

    /// The path and query of its request, with more parameters.
    pub fn uri(&self, parameters: &[(&str, &str)]) -> String {
        self.selection.uri(&self.resource, &self.extra, parameters)
    }
}

impl fmt::Display for ViewKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Selection {
            namespace,
            labels,
            fields,
        } = &self.selection;
        write!(f, "{}", self.resource)?;
        for (word, value) in [("in", namespace), ("labelled", labels), ("with", fields)] {
            if !value.is_empty() {
                write!(f, " {word} {}", value.escape_debug())?;
            }
        }
        match &self.identity {
            Identity::Node => Ok(()),
            Identity::User { name, .. } => write!(f, " for {}", name.escape_debug()),
        }
    }
}

/// One get, made by one identity. A discovery document has no resource, and its path as its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordKey {
    pub identity: Identity,
    pub resource: Resource,
    pub namespace: String,
    pub name: String,
    pub subresource: String,
    #[serde(rename = "form")]
    pub media_type: MediaType,
    pub extra: String,
}

impl RecordKey {
    pub fn new(identity: &Identity, get: &Get, media_type: &MediaType) -> Self {
        let key = match &get.subject {
            Subject::Object(target) => Self {
                subresource: target.subresource.clone(),
                ..Self::of_object(identity, target)
            },
            Subject::Discovery(path) => Self {
                identity: identity.clone(),
                name: path.clone(),
                ..Self::default()
            },
        };
        Self {
            media_type: media_type.clone(),
            extra: get.extra.clone(),
            ..key
        }
    }

    /// The plain get of the whole object.
    pub fn of_object(identity: &Identity, target: &Target) -> Self {
        Self {
            identity: identity.clone(),
            ..Self::of_node(target.resource.clone(), &target.namespace, &target.name)
        }
    }

    pub fn of_node(resource: Resource, namespace: &str, name: &str) -> Self {
        Self {
            resource,
            namespace: namespace.into(),
            name: name.into(),
            ..Self::default()
        }
    }

    pub fn target(&self) -> Target {
        Target {
            resource: self.resource.clone(),
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            subresource: self.subresource.clone(),
        }
    }

    /// The path and query of its request.
    pub fn uri(&self) -> String {
        let mut uri = match self.resource.plural.is_empty() {
            true => self.name.clone(),
            false => self.resource.path(&self.namespace, &self.name),
        };
        for (separator, part) in [('/', &self.subresource), ('?', &self.extra)] {
            if !part.is_empty() {
                uri = format!("{uri}{separator}{part}");
            }
        }
        uri
    }

    pub fn is_same_object(&self, other: &Self) -> bool {
        (&self.identity, &self.resource) == (&other.identity, &other.resource)
            && (&self.namespace, &self.name) == (&other.namespace, &other.name)
    }

    /// Whether it is the node's get of a whole object.
    pub fn is_plain(&self) -> bool {
        self.identity == Identity::Node
            && self.media_type == MediaType::Full
            && self.subresource.is_empty()
            && self.extra.is_empty()
    }

    pub fn is_csi_node(&self) -> bool {
        self.is_plain() && self.resource.is("storage.k8s.io", "csinodes")
    }

    pub fn tier(&self) -> Tier {
        let for_a_boot = matches!(
            (&*self.resource.api_version, &*self.resource.plural),
            (
                "v1",
                "pods"
                    | "nodes"
                    | "configmaps"
                    | "secrets"
                    | "persistentvolumeclaims"
                    | "persistentvolumes"
            ) | (STORAGE, "csinodes" | "csidrivers" | "volumeattachments")
                | RUNTIME_CLASSES
                | ("resource.k8s.io/v1", "resourceclaims")
        );
        if self.is_plain() && for_a_boot {
            Tier::Boot
        } else {
            Tier::Bulk
        }
    }
}

pub fn is_secret(resource: &Resource) -> bool {
    resource.is("", "secrets")
}

/// Leases change every few seconds, and an old one would fake an election.
pub fn is_replicated(resource: &Resource) -> bool {
    !resource.is("coordination.k8s.io", "leases")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::request::RequestInfo;

    fn key(uri: &str) -> ViewKey {
        let RequestInfo::List(list) =
            RequestInfo::parse(&hyper::Request::get(uri).body(()).unwrap().into_parts().0)
        else {
            panic!("{uri}")
        };
        ViewKey::new(&Identity::Node, &list.collection, &MediaType::Full)
    }

    #[test]
    fn kubelets_own_lists_have_their_roles_and_are_asked_as_it_asked() {
        for (uri, role) in [
            (
                "/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-1",
                Role::Pods,
            ),
            (
                "/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-2",
                Role::Other,
            ),
            (
                "/api/v1/nodes?fieldSelector=metadata.name%3Dedge-1",
                Role::Node,
            ),
            (
                "/api/v1/namespaces/a/secrets?fieldSelector=metadata.name%3Db",
                Role::Mounted,
            ),
            (
                "/api/v1/namespaces/a/secrets?novel=1&labelSelector=a+in+%28x%29",
                Role::Other,
            ),
            ("/apis/storage.k8s.io/v1/csidrivers", Role::Catalog),
            (
                "/api/v1/services?fieldSelector=spec.clusterIP%21%3DNone",
                Role::Services,
            ),
        ] {
            assert_eq!(key(uri).role("edge-1"), role, "{uri}");
            assert_eq!(key(&key(uri).uri(&[("limit", "1")])), key(uri));
        }
    }
}
