//! `servicetopology`: keeps a Service's traffic on the node, or in its pool.

use serde_json::Value;

use super::Facts;
use crate::api::object::service_of_slice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Node,
    Pool,
}

impl Topology {
    pub const ANNOTATION: &str = "openyurt.io/topologyKeys";

    pub fn of_service(service: &Value) -> Option<Self> {
        match service["metadata"]["annotations"][Self::ANNOTATION].as_str()? {
            "kubernetes.io/hostname" => Some(Self::Node),
            "openyurt.io/nodepool" | "kubernetes.io/zone" => Some(Self::Pool),
            _ => None,
        }
    }
}

pub fn of_slice(facts: &Facts, key: &str, json: &[u8]) -> Option<Topology> {
    let topologies = Some(&facts.topologies).filter(|all| !all.is_empty())?;
    topologies.get(&service_of_slice(key, json)?).copied()
}

pub fn confine(facts: &Facts, key: &str, json: &[u8], slice: &mut Value) {
    let Some(Value::Array(endpoints)) = slice.get_mut("endpoints") else {
        return;
    };
    let mut keep = |near: &dyn Fn(&str) -> bool| {
        endpoints.retain(|endpoint| endpoint["nodeName"].as_str().is_some_and(near));
    };
    match (of_slice(facts, key, json), &facts.pool, &facts.pool_nodes) {
        // A node that is in no pool, or in one that does not exist, is a site of its own.
        (Some(Topology::Node), ..) | (Some(Topology::Pool), None, _) => {
            keep(&|node| node == facts.node)
        }
        (Some(Topology::Pool), _, Some(nodes)) => {
            keep(&|node| node == facts.node || nodes.contains(node))
        }
        _ => {}
    }
}
