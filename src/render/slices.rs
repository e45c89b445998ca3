//! Finds the EndpointSlices of a Service, or of a local pod, in the shared view.
//!
//! Nearly all slices are named after their Service, so the order of the rows finds them. Only the
//! others are indexed, and those that name this node. Many nodes never ask, and build no index.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::Mutex;

use crate::api::object::{items, mentions, service_of_slice};
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, Lister, lister};
use crate::store::{Snapshot, StoreError};

pub struct SliceIndex {
    node: String,
    cache: Arc<Cache>,
    state: Mutex<Option<(Lister, Index)>>,
}

/// An owner is a Service's key or a pod's UID.
#[derive(Default)]
struct Index {
    slices: HashMap<String, Vec<String>>,
    owners: HashMap<String, Vec<String>>,
}

impl SliceIndex {
    pub fn new(node: &str, cache: Arc<Cache>) -> Arc<Self> {
        let (node, state) = (node.into(), Mutex::new(None));
        Arc::new(Self { node, cache, state })
    }

    /// At least the keys of those in `rows` that belong to these Services or pods, and have not
    /// changed since.
    pub async fn find(
        self: &Arc<Self>,
        rows: &Snapshot,
        services: &[String],
        pod_uids: &[String],
    ) -> Result<Vec<String>, StoreError> {
        let mut keys = services.to_vec();
        for prefix in services.iter().map(|service| format!("{service}-")) {
            let mut after: Arc<str> = prefix.as_str().into();
            loop {
                let page = rows.after(Some(&after)).await?;
                let named = page.iter().filter(|row| row.key.starts_with(&prefix));
                keys.extend(named.map(|row| row.key.to_string()));
                match page.last().filter(|row| row.key.starts_with(&prefix)) {
                    Some(last) => after = last.key.clone(),
                    None => break,
                }
            }
        }
        let mut state = self.state.lock().await;
        let (lister, index) = state.get_or_insert_with(|| {
            let lister = lister::now(&self.cache, Resource::slices(), Selection::default());
            tokio::spawn(self.clone().follow());
            (lister, Index::default())
        });
        (lister.deltas(&mut |delta| index.apply(&self.node, delta))).await?;
        let owners = services.iter().chain(pod_uids);
        let indexed = owners.filter_map(|owner| index.slices.get(owner));
        keys.extend(indexed.flatten().cloned());
        Ok(keys)
    }

    /// Takes each event while the watch cache has it. After a failure, `find` reads the view again.
    async fn follow(self: Arc<Self>) {
        loop {
            let mut state = self.state.lock().await;
            let Some((lister, index)) = &mut *state else {
                return;
            };
            let apply = &mut |delta: Delta| index.apply(&self.node, delta);
            if lister.deltas(apply).await.is_err() {
                return *state = None;
            }
            let lister = lister.clone();
            drop(state);
            lister.has_news().await;
        }
    }
}

impl Index {
    fn apply(&mut self, node: &str, delta: Delta) {
        let Delta::Object(key, json) = delta else {
            return *self = Self::default();
        };
        for owner in self.owners.remove(key).into_iter().flatten() {
            let mut slices = self.slices.remove(&owner).unwrap_or_default();
            slices.retain(|slice| slice != key);
            (self.slices).extend((!slices.is_empty()).then_some((owner, slices)));
        }
        let Some(json) = json else { return };
        let is_named_after = |service: &String| {
            (key.strip_prefix(service)).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        let mut owners = local_pod_uids(node, json);
        owners.extend(service_of_slice(key, json).filter(|service| !is_named_after(service)));
        for owner in owners.clone() {
            self.slices.entry(owner).or_default().push(key.into());
        }
        (self.owners).extend((!owners.is_empty()).then(|| (key.into(), owners)));
    }
}

/// The pods behind those of a slice's endpoints that may be on this node.
pub fn local_pod_uids(node: &str, slice: &[u8]) -> Vec<String> {
    let slice = mentions(slice, node).then(|| serde_json::from_slice(slice).ok());
    let slice: Value = slice.flatten().unwrap_or_default();
    items(&slice, "/endpoints")
        .filter(|endpoint| endpoint["nodeName"].as_str().is_none_or(|on| on == node))
        .filter_map(|endpoint| endpoint["targetRef"]["uid"].as_str().map(String::from))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_oddly_named_slices_and_local_pods_are_indexed_and_only_while_they_are_so() {
        let mut index = Index::default();
        for (key, node, owners) in [
            ("a/web", "far", &[][..]),
            ("a/web-x1", "far", &[]),
            ("a/web-x1", "here", &["uid"]),
            ("a/web-x1", "here-2", &[]),
            ("a/website", "here", &["a/web", "uid"]),
            ("a/website", "far", &["a/web"]),
        ] {
            let slice = json!({
                "metadata": {"labels": {"kubernetes.io/service-name": "web"}},
                "endpoints": [{"nodeName": node, "targetRef": {"uid": "uid"}}],
            });
            let json = slice.to_string();
            index.apply("here", Delta::Object(key, Some(json.as_bytes())));
            assert_eq!(index.slices.len(), owners.len(), "{key} {node}");
            assert!(owners.iter().all(|owner| index.slices[*owner] == [key]));
        }
        index.apply("here", Delta::Object("a/website", None));
        assert!(index.slices.is_empty() && index.owners.is_empty());
    }
}
