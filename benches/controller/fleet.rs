//! The nodes and pods of a large cluster.

use std::thread;

use serde_json::{Value, json};

use crate::harness::objects::{DURATION, noise, now};

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const POD_BYTES: usize = 6 << 10;
pub const DURATION_SECONDS: i64 = 3600;
const WRITERS: usize = 4;

pub fn node_name(index: usize) -> String {
    format!("edge-{index}")
}

pub fn pod_name(index: usize) -> String {
    format!("inference-5d8f7c9b64-{index:05}")
}

/// The status of a Node or a pod that has just turned Ready.
pub fn ready() -> Value {
    json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now()}]})
}

pub fn heartbeat() -> Value {
    let mut status = ready();
    status["conditions"][0]["lastHeartbeatTime"] = now().into();
    status
}

pub fn node(index: usize, is_autonomous: bool) -> Value {
    let mut node = json!({"metadata": {"name": node_name(index)}, "status": heartbeat()});
    if is_autonomous {
        node["metadata"]["annotations"] = json!({DURATION: format!("{DURATION_SECONDS}s")});
    }
    node
}

/// With what the server adds it is [`POD_BYTES`] of JSON.
pub fn pod(index: usize, nodes: usize) -> Value {
    let settings: Vec<_> = (0..8)
        .map(|index| json!({"name": format!("SETTING_{index}"), "value": noise(300)}))
        .collect();
    json!({
        "metadata": {
            "name": pod_name(index),
            "labels": {"app": "inference", "pod-template-hash": "5d8f7c9b64"},
            "annotations": {"example.com/settings": noise(1000)},
        },
        "spec": {
            "nodeName": node_name(index % nodes),
            "containers": [{"name": "main", "image": "inference:1.0", "env": settings}],
        },
    })
}

/// Calls `write` with each index, several at a time.
pub fn for_each(count: usize, write: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        for first in 0..WRITERS {
            let write = &write;
            scope.spawn(move || (first..count).step_by(WRITERS).for_each(write));
        }
    });
}
