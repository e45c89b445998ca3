//! What the Node says of autonomy, and the patch that corrects it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Context;
use super::condition::Condition;
use crate::api::event::NodeEvent;
use crate::api::object::items;
use crate::api::path::Resource;
use crate::cache::recall;
use crate::config::Mistake;
use crate::node::Offer;
use crate::policy::{self, Autonomy, BadDuration};
use crate::telemetry::text::{MAX_EVENT_BYTES, cut, plain};

const MAX_MISTAKES: usize = 5;

/// What the agent reports besides the condition. `None` removes an annotation.
pub type Annotations = Vec<(&'static str, Option<String>)>;

pub struct NodeObject {
    uid: String,
    pub autonomy: Result<Autonomy, BadDuration>,
    /// See [`policy::source_in`].
    pub source: Option<&'static str>,
    /// Somebody has put the annotation's key in a label, where it does nothing.
    pub has_request_in_label: bool,
    /// A controller has answered the request.
    pub has_controller: bool,
    /// kubelet has named its container runtime.
    pub has_runtime: bool,
    pub keeps_pods_at_shutdown: bool,
    pub offer: Offer,
    pub condition: Option<Condition>,
    last_transition: Value,
    reported: Annotations,
}

impl NodeObject {
    /// `None` also if it cannot be read just now.
    pub async fn read(context: &Context) -> Option<Self> {
        let (cache, name) = (&context.cache, &context.node.name);
        let stored = recall::stored_object(cache, Resource::nodes(), "", name).await?;
        let node: Value = serde_json::from_slice(stored.body()).ok()?;
        let metadata = &node["metadata"];
        let annotation = |key| (key, metadata["annotations"][key].as_str().map(String::from));
        let condition = items(&node, "/status/conditions")
            .find(|condition| condition["type"] == policy::CONDITION);
        let reported = [
            policy::AGENT_VERSION,
            policy::CERTIFICATE_EXPIRY,
            policy::CHECK,
            policy::CONFIG_MISTAKES,
        ];
        Some(Self {
            uid: metadata["uid"].as_str()?.into(),
            autonomy: policy::autonomy_in(metadata),
            source: policy::source_in(metadata),
            has_request_in_label: metadata["labels"][policy::DURATION].is_string(),
            has_controller: metadata["labels"][policy::GRANT].is_string(),
            has_runtime: node["status"]["nodeInfo"]["containerRuntimeVersion"].as_str() > Some(""),
            keeps_pods_at_shutdown: policy::keeps_pods_at_shutdown(&node),
            offer: Offer::of(&node),
            condition: condition.and_then(|condition| Condition::deserialize(condition).ok()),
            last_transition: condition.map_or(Value::Null, |it| it["lastTransitionTime"].clone()),
            reported: reported.map(annotation).into(),
        })
    }

    pub fn requests_autonomy(&self) -> bool {
        matches!(self.autonomy, Ok(Autonomy::For(_) | Autonomy::Forever))
    }

    /// The controller has missed the agent's heartbeat.
    pub fn has_lapsed(&self) -> bool {
        (self.condition.as_ref()).is_some_and(|it| it.reason == policy::REASON_AGENT_GONE)
    }

    /// The item of the Node's conditions that says `next`.
    pub fn entry(&self, next: &Condition, now: &str) -> Value {
        let next = shown(next);
        let same_status = (self.condition.as_ref()).is_some_and(|it| it.status == next.status);
        json!({
            "type": policy::CONDITION, "status": next.status, "reason": next.reason, "message": next.message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": if same_status { self.last_transition.clone() } else { now.into() },
        })
    }

    /// A strategic merge patch, which leaves kubelet's conditions alone; `None` if nothing differs.
    pub fn patch(
        &self,
        condition: Option<&Condition>,
        annotations: &Annotations,
        now: &str,
    ) -> Option<Value> {
        let mut patch = json!({});
        for (key, value) in annotations.iter().filter(|it| !self.reported.contains(it)) {
            patch["metadata"]["annotations"][*key] = value.clone().into();
        }
        if let Some(next) = condition.filter(|next| Some(shown(next)) != self.condition) {
            patch["status"] = json!({"conditions": [self.entry(next, now)]});
        }
        (patch != json!({})).then_some(patch)
    }

    /// The event for a turn to bad or back.
    pub fn event(&self, name: &str, next: Option<&Condition>, now: &str) -> Option<Value> {
        let was_bad = self.condition.as_ref().is_some_and(Condition::is_bad);
        let next = next.map(shown).filter(|next| next.is_bad() != was_bad)?;
        let restored = "Everything that a reboot needs is stored again";
        let (kind, reason, message) = match next.is_bad() {
            true => ("Warning", "AutonomyLost", next.message.as_str()),
            false => ("Normal", "AutonomyRestored", restored),
        };
        Some(NodeEvent::new(kind, reason, message).json(name, &self.uid, now))
    }
}

/// The value of [`policy::CONFIG_MISTAKES`].
pub fn places_of(mistakes: &[Mistake]) -> Option<String> {
    let place = |it: &Mistake| json!({"file": plain(&it.file), "line": it.line, "key": it.key});
    let places: Value = mistakes.iter().take(MAX_MISTAKES).map(place).collect();
    (!mistakes.is_empty()).then(|| places.to_string())
}

/// As kubectl may print it. The message quotes names from pods' specs, which can hold anything.
fn shown(condition: &Condition) -> Condition {
    let lines: Vec<_> = condition.message.split('\n').map(plain).collect();
    Condition {
        message: cut(lines.join("\n"), MAX_EVENT_BYTES),
        ..condition.clone()
    }
}
