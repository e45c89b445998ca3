//! A site's roster, and its ConfigMap.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::witnesses::{Finding, Silence};
use crate::controller::NAME;
use crate::controller::cache::Cache;
use crate::controller::node::Node;
use crate::controller::pod::Pod;
use crate::policy::site::{BoundPod, KEY, MAX_MEMBERS, Member, PORT, ROSTER_FILE, Roster};

/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 900 << 10;
/// A node writes its annotations as it likes. An honest key has 124 characters.
const MAX_KEY: usize = 256;

/// The little of a stored roster that tells whether it is right.
#[derive(Clone, Deserialize)]
#[serde(from = "Wire")]
pub struct Stored {
    pub name: String,
    pub version: String,
    pub roll_call: String,
    digest: u64,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Value,
    #[serde(default)]
    data: HashMap<String, String>,
}

impl From<Wire> for Stored {
    fn from(wire: Wire) -> Self {
        let text = wire.data.get(ROSTER_FILE).map_or("", String::as_str);
        let field = |name: &str| wire.metadata[name].as_str().unwrap_or_default().into();
        Self {
            name: field("name"),
            version: field("resourceVersion"),
            roll_call: serde_json::from_str::<Roster>(text)
                .unwrap_or_default()
                .roll_call,
            digest: digest(text),
        }
    }
}

impl Stored {
    pub fn holds(&self, text: &str) -> bool {
        self.digest == digest(text)
    }
}

fn digest(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}

/// As JSON. That of a site that is too large is empty, and comes with the reason: an old one would keep
/// letting in nodes that have left.
pub fn text(
    cache: &Cache,
    site: &str,
    nodes: &[Arc<Node>],
    findings: &[Finding],
    roll_call: String,
) -> (String, Option<String>) {
    let entry = |(node, finding): (&Arc<Node>, &Finding)| {
        Some((node.name.clone(), member(cache, node, finding)?))
    };
    let mut roster = Roster {
        site: site.into(),
        roll_call,
        ..Roster::default()
    };
    let empty = json!(roster).to_string();
    if nodes.len() > MAX_MEMBERS {
        return (
            empty,
            Some(format!("Site {site} has more than {MAX_MEMBERS} nodes")),
        );
    }
    roster.members = nodes.iter().zip(findings).filter_map(entry).collect();
    match serde_json::to_string(&roster) {
        Ok(text) if text.len() <= MAX_BYTES => (text, None),
        _ => (
            empty,
            Some(format!("The pods of site {site} do not fit in a ConfigMap")),
        ),
    }
}

fn member(cache: &Cache, node: &Node, finding: &Finding) -> Option<Member> {
    let bound = |pod: &Arc<Pod>| {
        Some(BoundPod {
            name: format!("{}/{}", pod.namespace, pod.name).into(),
            uid: pod.uid.clone(),
            backend: *pod.selectable.clone().filter(|_| !pod.terminating)?,
        })
    };
    Some(Member {
        key: node
            .annotation(KEY)
            .filter(|key| key.len() <= MAX_KEY)?
            .into(),
        addresses: node.addresses.clone(),
        port: node.annotation(PORT)?.parse().ok()?,
        dead: finding.silence == Some(Silence::Dead),
        pods: cache.pods_on(&node.name).iter().filter_map(bound).collect(),
    })
}

/// With the version of the one that it replaces.
pub fn config_map(name: &str, version: Option<&str>, text: &str) -> Value {
    json!({
        "metadata": {"name": name, "resourceVersion": version, "labels": {"app.kubernetes.io/managed-by": NAME}},
        "data": {ROSTER_FILE: text},
    })
}
