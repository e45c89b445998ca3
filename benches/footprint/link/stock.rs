//! The ConfigMaps that clients get, list, watch and write.

use bytes::Bytes;

use super::rows::Group;
use crate::cloud::{Cloud, Write};
use crate::harness::objects::{config_map, named, noise};

pub const LARGE: usize = 1_000_000;
pub const MEDIUM: usize = 100_000;
pub const SMALL: usize = 1000;

#[derive(Clone)]
pub struct ConfigMap {
    pub namespace: String,
    pub name: String,
    pub value: String,
}

/// Those that never change. Each set has a namespace of its own.
#[derive(Default)]
pub struct Stock {
    /// 24 of 1 MB.
    pub large: Vec<ConfigMap>,
    /// Two sets of 5 MB, in 50 objects each.
    pub lists: [Vec<ConfigMap>; 2],
}

impl Stock {
    pub fn new(cloud: &Cloud, group: Group) -> Self {
        for group in ["system:nodes", "system:serviceaccounts:default"] {
            cloud.allow(group, &["get", "list", "watch", "update"], &["configmaps"]);
        }
        match group {
            Group::Transfers | Group::Heartbeats => Self {
                large: create(cloud, 24, LARGE),
                lists: [(); 2].map(|()| create(cloud, 50, MEDIUM)),
            },
            _ => Self::default(),
        }
    }
}

/// In a new namespace, in the order of a list.
pub fn create(cloud: &Cloud, count: usize, bytes: usize) -> Vec<ConfigMap> {
    let namespace = format!("set-{:x}", fastrand::u64(..));
    cloud.write(("POST", "/api/v1/namespaces".into(), named(&namespace)));
    let set = Vec::from_iter((0..count).map(|index| ConfigMap {
        namespace: namespace.clone(),
        name: format!("object-{index:03}"),
        value: noise(bytes),
    }));
    cloud.write_all(set.iter().map(|it| {
        let mut object = config_map(&it.name, &it.value);
        object["metadata"]["labels"] = serde_json::json!({"bench": "true"});
        ("POST", it.collection(), object)
    }));
    set
}

impl ConfigMap {
    fn collection(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.namespace)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }

    /// Its whole set, without the `kube-root-ca.crt` that each namespace has.
    pub fn set_path(&self) -> String {
        format!("{}?labelSelector=bench", self.collection())
    }

    /// The collection of it alone, as kubelet lists and watches it.
    pub fn only_path(&self) -> String {
        let collection = self.collection();
        format!("{collection}?fieldSelector=metadata.name%3D{}", self.name)
    }

    /// Gives it a new value of the same size, and returns the cloud's write for that.
    pub fn change(&mut self) -> Write {
        self.value = noise(self.value.len());
        let change = serde_json::json!({"data": {"value": self.value}});
        ("PATCH", self.path(), change)
    }

    /// The same, but it returns the body of a client's PUT, in protobuf.
    pub fn replacement(&mut self) -> Bytes {
        self.value = noise(self.value.len());
        let pair = |key: &str, value: &str| [field(1, key), field(2, value)].concat();
        let metadata = [field(1, &self.name), field(11, pair("bench", "true"))].concat();
        let object = [field(1, metadata), field(2, pair("value", &self.value))].concat();
        let kind = field(1, pair("v1", "ConfigMap"));
        [b"k8s\0".to_vec(), kind, field(2, object)].concat().into()
    }
}

/// A length-delimited one, with a number under 16.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![number << 3 | 2], content.as_ref().len());
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
    [&bytes, content.as_ref()].concat()
}
