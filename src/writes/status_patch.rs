//! kubelet's patches of a status, and which of them can wait for the link. Pure.

use hyper::header::HeaderValue;
use serde_json::Value;

use crate::api::object::items;
use crate::api::{STRATEGIC_PATCH, patch};
use crate::node::MERGE_PATCH;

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
        let is_report = self.status.as_ref().is_some_and(|status| {
            items(status, "/conditions").any(|each| each["lastHeartbeatTime"].is_string())
        });
        let mut patched = object.clone();
        patch::merge(&mut patched, &self.rest, self.strategic);
        let keeps = |field: &str| patched["metadata"][field] == object["metadata"][field];
        patched == *object || (is_report && keeps("uid") && keeps("resourceVersion"))
    }

    pub fn apply_to(&self, status: &mut Value) {
        if let Some(change) = &self.status {
            patch::merge(status, change, self.strategic);
        }
    }
}
