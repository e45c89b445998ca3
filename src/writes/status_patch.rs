//! Patches of a status, and which of them can wait for the link. Pure.

use hyper::header::HeaderValue;
use serde_json::Value;

use crate::api::object::items;
use crate::api::{STRATEGIC_PATCH, patch};
use crate::node::{Field, MERGE_PATCH};

pub struct StatusPatch {
    status: Option<Value>,
    /// All else that it says.
    rest: Value,
    strategic: bool,
}

impl StatusPatch {
    /// `None` for any but a merge patch, which is all that kubelet sends.
    pub fn parse(content_type: &HeaderValue, body: &[u8]) -> Option<Self> {
        let kind = content_type.to_str().ok()?.split(';').next()?.trim();
        let mut rest: Value = serde_json::from_slice(body).ok()?;
        let status = rest.as_object_mut()?.remove("status");
        let is_known = [STRATEGIC_PATCH, MERGE_PATCH].contains(&kind);
        (is_known && status.as_ref().is_none_or(Value::is_object)).then_some(Self {
            status,
            rest,
            strategic: kind == STRATEGIC_PATCH,
        })
    }

    /// Whether kubelet, shown `object` unchanged, will send all of this again. It does so with a
    /// status and with its periodic reports, but sends a CSI driver's annotation only once.
    pub fn will_be_repeated(&self, object: &Value) -> bool {
        let patched = self.applied_but_for_status(object);
        let keeps = |field: &str| patched["metadata"][field] == object["metadata"][field];
        patched == *object || (self.is_report() && keeps("uid") && keeps("resourceVersion"))
    }

    /// The annotations and labels that it sets or removes.
    pub fn fields(&self) -> Vec<Field> {
        Field::all_of(&self.rest)
    }

    pub fn is_report(&self) -> bool {
        let mut conditions = self.status.iter().flat_map(|it| items(it, "/conditions"));
        conditions.any(|each| each["lastHeartbeatTime"].is_string())
    }

    /// The object after this patch, unless that also changes the status.
    pub fn applied_if_not_to_status(&self, object: &Value) -> Option<Value> {
        (self.status.is_none()).then(|| self.applied_but_for_status(object))
    }

    fn applied_but_for_status(&self, object: &Value) -> Value {
        let mut patched = object.clone();
        patch::merge(&mut patched, &self.rest, self.strategic);
        patched
    }

    pub fn apply_to(&self, status: &mut Value) {
        if let Some(change) = &self.status {
            patch::merge(status, change, self.strategic);
        }
    }
}
