//! The agent's heartbeat, by which the controller knows that its verdict still stands. It rides on
//! kubelet's reports, so it ends when kubelet stops going through the agent.

use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use hyper::http::request::Parts;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Context;
use super::node_object::NodeObject;
use crate::api::STRATEGIC_PATCH;
use crate::api::object::items;
use crate::policy::CONDITION;

/// A disk that hangs must not hold up kubelet's report.
const READ_TIME: Duration = Duration::from_millis(200);

/// What the agent says of the node.
#[derive(Clone, Default)]
pub enum Claim {
    /// The manager is not in charge, or has no verdict.
    #[default]
    Nothing,
    /// It has not audited yet, so what its last run said stands.
    AsStored,
    /// All of it but its heartbeat.
    Condition(Value),
}

impl Claim {
    /// Returns the body of a patch of the Node's status, with the heartbeat if it has kubelet's.
    pub async fn add_to(self, context: &Context, head: &mut Parts, body: Bytes) -> Bytes {
        let renewed = async {
            (head.headers.get(CONTENT_TYPE)? == STRATEGIC_PATCH).then_some(())?;
            let condition = match self {
                Claim::Nothing => return None,
                Claim::Condition(condition) => condition,
                Claim::AsStored => {
                    let node = timeout(READ_TIME, NodeObject::read(context)).await.ok()??;
                    let stored = node.condition.as_ref().filter(|_| !node.has_lapsed())?;
                    node.entry(stored, "")
                }
            };
            renew(serde_json::from_slice(&body).ok()?, condition)
        };
        let Some(patch) = renewed.await else {
            return body;
        };
        let body = Bytes::from(patch.to_string());
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        body
    }
}

/// The `condition` goes whole, since someone may have removed it from the Node.
fn renew(mut patch: Value, mut condition: Value) -> Option<Value> {
    let of_type = |kind| items(&patch, "/status/conditions").find(|each| each["type"] == kind);
    let beat = of_type("Ready")?["lastHeartbeatTime"].as_str()?;
    if of_type(CONDITION).is_some() {
        return None;
    }
    condition["lastHeartbeatTime"] = beat.into();
    let status = patch.get_mut("status")?;
    // The server refuses a list that is not in the order that the patch gives for it.
    let mut earlier = None;
    if let Some(Value::Array(order)) = status.get_mut("$setElementOrder/conditions") {
        match order.iter().position(|each| each["type"] == CONDITION) {
            Some(place) => earlier = Some(order[..place].to_vec()),
            None => order.push(json!({"type": CONDITION})),
        }
    }
    let conditions = status.get_mut("conditions")?.as_array_mut()?;
    let place = earlier.map_or(conditions.len(), |earlier| {
        let is_earlier = |each: &Value| earlier.iter().any(|it| it["type"] == each["type"]);
        let last = conditions.iter().rposition(is_earlier);
        last.map_or(0, |at| at + 1)
    });
    conditions.insert(place, condition);
    Some(patch)
}
