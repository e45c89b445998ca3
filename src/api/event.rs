//! The Events that the agent makes.

use serde_json::{Value, json};

/// An Event about a Node.
pub struct NodeEvent<'a> {
    /// Two Events with the same are one.
    pub id: u64,
    pub kind: &'a str,
    pub reason: &'a str,
    pub message: &'a str,
}

impl<'a> NodeEvent<'a> {
    pub fn new(kind: &'a str, reason: &'a str, message: &'a str) -> Self {
        Self {
            id: fastrand::u64(..),
            kind,
            reason,
            message,
        }
    }

    pub fn json(&self, node: &str, uid: &str, now: &str) -> Value {
        // A name that is cut short may end in a character that cannot stand before a dot.
        let separator = if node.len() > 200 { "0." } else { "." };
        json!({
            "kind": "Event", "apiVersion": "v1",
            "metadata": {"name": format!("{node:.200}{separator}{:016x}", self.id), "namespace": "default"},
            "involvedObject": {"kind": "Node", "apiVersion": "v1", "name": node, "uid": uid},
            "type": self.kind, "reason": self.reason, "message": self.message,
            "source": {"component": "holdfast", "host": node},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        })
    }
}
