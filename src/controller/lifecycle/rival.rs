//! Noticing that another lifecycle controller is running.
//!
//! It announces itself nowhere. But the API server records who last wrote each field, so when a
//! node has just been tainted or marked Unknown, we look who did it.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use super::edits::is_ours;
use crate::controller::Context;
use crate::controller::cache::Change;
use crate::controller::node::{Node, Truth};

const RIVALS: [&str; 2] = ["kube-controller-manager", "yurt-manager"];
/// JSON pointers into `fieldsV1`.
const TAINTS: &str = "/f:spec/f:taints";
const READY: &str = r#"/f:status/f:conditions/k:{"type":"Ready"}/f:status"#;

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default, rename = "managedFields")]
    owners: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    manager: String,
    #[serde(rename = "fieldsV1")]
    fields: Value,
}

/// Ends once it has warned.
pub async fn look_out(context: &Context) {
    let changes = context.cache.subscribe();
    let mut known: HashMap<String, Arc<Node>> = HashMap::new();
    loop {
        let Change::Node(name) = changes.next().await else {
            continue;
        };
        let Some(node) = context.cache.node(&name) else {
            known.remove(&name);
            continue;
        };
        let before = known.insert(name, node.clone());
        let fields = before.map_or_else(Vec::new, |before| written(&before, &node));
        if fields.is_empty() {
            continue;
        }
        let Ok(Object { metadata }) = context.api.get(&node.path()).await else {
            continue;
        };
        let rival = metadata.owners.iter().find(|owner| {
            RIVALS.contains(&owner.manager.as_str())
                && (fields.iter()).any(|field| owner.fields.pointer(field).is_some())
        });
        if let Some(Owner { manager, .. }) = rival {
            warn!(
                "the node lifecycle controller of {manager} is running too (it has just changed \
                 node {}), and will mark the pods of autonomous nodes NotReady; add \
                 -nodelifecycle to its --controllers, or drop --node-lifecycle",
                node.name
            );
            return;
        }
    }
}

/// The fields that have changed as a lifecycle controller would change them.
fn written(before: &Node, after: &Node) -> Vec<&'static str> {
    let tainted = (after.taints.iter()).any(|t| is_ours(t) && !before.taints.contains(t));
    let silenced = after.ready() == Some(Truth::Unknown) && before.ready() != after.ready();
    let fields = [tainted.then_some(TAINTS), silenced.then_some(READY)];
    fields.into_iter().flatten().collect()
}
