//! What the agents of a site and the controller tell each other, through Nodes and the roster. Pure.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Nodes with the same value are a site. kubelet may set no label with this suffix.
pub const LABEL: &str = "holdfast.node-restriction.kubernetes.io/site";

/// What an agent writes on its own Node: its public key, as the base64 of a SubjectPublicKeyInfo,
/// the port on which it listens for peers, and its [`Testimony`] as JSON.
pub const KEY: &str = "holdfast/site-key";
pub const PORT: &str = "holdfast/site-port";
pub const TESTIMONY: &str = "holdfast/site-peers";

/// Every cluster has this namespace, and keeps no ConfigMap there that a node must not read.
pub const ROSTER_NAMESPACE: &str = "kube-node-lease";
pub const ROSTER_PREFIX: &str = "holdfast-site-";
/// The entry of the ConfigMap.
pub const ROSTER_FILE: &str = "roster.json";
/// Each member keeps a connection to each other.
pub const MAX_MEMBERS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Roster {
    pub site: String,
    /// By the names of their Nodes.
    pub members: BTreeMap<String, Member>,
    /// Changes when the controller wants every witness to testify afresh.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub roll_call: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub key: String,
    /// Only hints: whoever has the key is the member.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    /// The cloud does not hear it, and neither does any witness.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dead: bool,
    /// Those that it may add to Services.
    pub pods: Arc<[BoundPod]>,
}

/// A pod that the cloud has bound to a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BoundPod {
    /// `namespace/name`.
    pub name: Box<str>,
    pub uid: Box<str>,
    pub backend: Selectable,
}

/// What decides whether a pod is in a Service's slices, and how.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Selectable {
    /// As `a=b,c=d`, which takes far less memory than a map.
    labels: Box<str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub ports: Box<[NamedPort]>,
    /// With its subdomain, if it has both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Box<(String, String)>>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NamedPort {
    pub name: Box<str>,
    pub protocol: Box<str>,
    pub container_port: u16,
}

/// Which of its peers an agent hears.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Testimony {
    pub hears: BTreeMap<String, bool>,
    /// That of the last roster that it has read.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub roll_call: String,
}

impl Selectable {
    /// Ports without a name are left out, and so is a `hostname` without a `subdomain`.
    pub fn new<'a>(
        labels: impl Iterator<Item = (&'a str, &'a str)>,
        ports: impl Iterator<Item = NamedPort>,
        hostname: &str,
        subdomain: &str,
    ) -> Self {
        let labels = Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}")));
        let is_named = !hostname.is_empty() && !subdomain.is_empty();
        Self {
            labels: labels.join(",").into(),
            ports: ports.filter(|port| !port.name.is_empty()).collect(),
            hostname: is_named.then(|| Box::new((hostname.into(), subdomain.into()))),
        }
    }

    /// A Service with an empty selector selects nothing.
    pub fn matches(&self, selector: &serde_json::Value) -> bool {
        let has = |(key, value): (&String, &serde_json::Value)| {
            let mut labels = self.labels.split(',').filter_map(|it| it.split_once('='));
            labels.any(|label| label.0 == key && *value == label.1)
        };
        (selector.as_object()).is_some_and(|all| !all.is_empty() && all.iter().all(has))
    }
}

/// Of a site's ConfigMap. A label's value may have characters that a name may not, so the checksum
/// keeps `Shop_1` apart from `shop-1`.
pub fn roster_name(site: &str) -> String {
    let plain = site.to_ascii_lowercase().replace(['_', '.'], "-");
    let checksum = crc32fast::hash(site.as_bytes());
    format!("{ROSTER_PREFIX}{plain}-{checksum:08x}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_selector_matches_only_whole_labels() {
        let labels = [("app", "web"), ("a.io/tier", "")].into_iter();
        let pod = Selectable::new(labels, [].into_iter(), "", "");
        for (selector, matches) in [
            (json!({"app": "web"}), true),
            (json!({"app": "web", "a.io/tier": ""}), true),
            (json!({"app": "we"}), false),
            (json!({"tier": ""}), false),
            (json!({"app": "web", "other": ""}), false),
            (json!({}), false),
            (json!(null), false),
        ] {
            assert_eq!(pod.matches(&selector), matches, "{selector}");
        }
    }

    #[test]
    fn sites_that_differ_only_in_what_a_name_lacks_have_rosters_of_their_own() {
        let [one, other] = ["Shop_1", "shop-1"].map(roster_name);
        assert!(one != other && one.starts_with("holdfast-site-shop-1-"));
    }
}
