//! kubelet mounts a PersistentVolume only while the Node matches its affinity.

use std::sync::Arc;

use serde_json::Value;

use super::{Context, Finding};
use crate::cache::persisted;
use crate::node::{Kind, NodeSelector, Offer, Pod, Reference};

pub async fn obstacles(context: &Context, pods: &[Arc<Pod>], node: &Offer) -> Vec<Finding> {
    let mut found = Vec::new();
    for pod in pods {
        let claims = pod
            .references
            .iter()
            .filter(|it| it.0.is(Kind::PersistentVolumeClaim));
        for claim in Vec::from_iter(claims.map(|it| &it.0)) {
            if let Some((volume, affinity)) = affinity_of(context, claim).await
                && !affinity.matches(node)
            {
                let problem = format!(
                    "the Node's labels no longer match the node affinity of {volume}, so kubelet would not mount it again"
                );
                found.push(
                    Finding::new("admission", problem, "give the Node its label back").of(pod),
                );
            }
        }
    }
    found
}

async fn affinity_of(context: &Context, claim: &Reference) -> Option<(Reference, NodeSelector)> {
    let volume = context.node.graph.lock().edges(claim).pop()?;
    let json = persisted::object(&context.cache, &volume.target()?.1).await;
    let object: Value = serde_json::from_slice(&json.ok()??).ok()?;
    Some((
        volume,
        NodeSelector::parse(&object["spec"]["nodeAffinity"]["required"])?,
    ))
}
