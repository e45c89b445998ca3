//! The little that the agent reads of an object.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Version;
use super::selector::Labels;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub uid: Cow<'a, str>,
    #[serde(borrow)]
    pub resource_version: Cow<'a, str>,
    #[serde(borrow)]
    labels: Option<&'a RawValue>,
}

impl Metadata<'_> {
    pub fn key(&self) -> String {
        key(&self.namespace, &self.name)
    }

    /// Equal, within one run, for labels that are written alike.
    pub fn labels_digest(&self) -> u64 {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        HASHER.hash_one(self.labels.map(RawValue::get))
    }

    pub fn version(&self) -> Version {
        self.resource_version.parse().unwrap_or(0)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object<'a> {
    #[serde(borrow)]
    pub kind: Cow<'a, str>,
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
}

impl<'a> Object<'a> {
    pub fn parse(json: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
    }

    /// The object that a row of a Table describes; empty if the row does not say.
    pub fn of_row(json: &'a [u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Row<'a> {
            #[serde(borrow)]
            object: Option<Object<'a>>,
        }
        let Row { object } = serde_json::from_slice(json)?;
        Ok(object.unwrap_or_default())
    }
}

/// An object's `namespace/name` key, which sorts as the server sorts its lists.
pub fn key(namespace: &str, name: &str) -> String {
    if namespace.is_empty() {
        name.into()
    } else {
        [namespace, "/", name].concat()
    }
}

/// The namespace and name in a [`key`].
pub fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or(("", key))
}

/// A substring search, which cheaply rules out objects that need not be parsed.
pub fn mentions(json: &[u8], text: &str) -> bool {
    memchr::memmem::find(json, text.as_bytes()).is_some()
}

/// The elements of the array at a JSON pointer; none if there is no array.
pub fn items<'a>(object: &'a Value, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    let array = object.pointer(pointer).and_then(Value::as_array);
    array.into_iter().flatten()
}

pub fn items_mut<'a>(
    object: &'a mut Value,
    pointer: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    let array = object.pointer_mut(pointer).and_then(Value::as_array_mut);
    array.into_iter().flatten()
}

/// The key of the Service that an EndpointSlice belongs to.
pub fn service_of_slice(slice_key: &str, slice: &[u8]) -> Option<String> {
    let facets = Labels::of(slice);
    let name = facets.label("kubernetes.io/service-name")?;
    Some(key(split_key(slice_key).0, name))
}

/// Where a pod runs; empty if nowhere.
pub fn node_name(pod: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Pod {
        spec: Spec,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        node_name: String,
    }
    serde_json::from_slice::<Pod>(pod)
        .map(|pod| pod.spec.node_name)
        .unwrap_or_default()
}

/// A Node's digest without what every status report changes.
pub fn node_digest(json: &[u8]) -> Option<u32> {
    let mut node: serde_json::Value = serde_json::from_slice(json).ok()?;
    let metadata = node.get_mut("metadata")?.as_object_mut()?;
    metadata.remove("resourceVersion");
    metadata.remove("managedFields");
    for condition in items_mut(&mut node, "/status/conditions") {
        condition.as_object_mut()?.remove("lastHeartbeatTime");
    }
    Some(crc32fast::hash(node.to_string().as_bytes()))
}

/// A Service's cluster IPs.
pub fn cluster_ips(service: &[u8]) -> Vec<std::net::IpAddr> {
    let service: Value = serde_json::from_slice(service).unwrap_or_default();
    let addresses = items(&service, "/spec/clusterIPs");
    addresses
        .filter_map(|address| address.as_str()?.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heartbeat_leaves_a_nodes_digest_alone() {
        let node = |version: u32, ready: &str| {
            let json = serde_json::json!({
                "metadata": {"resourceVersion": version.to_string(), "managedFields": [{"time": version}]},
                "status": {"conditions": [{"status": ready, "lastHeartbeatTime": version}]},
            });
            node_digest(json.to_string().as_bytes()).unwrap()
        };
        assert_eq!(node(1, "True"), node(2, "True"));
        assert_ne!(node(1, "True"), node(1, "False"));
    }
}
