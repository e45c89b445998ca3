//! How one client is shown the objects of one resource.

use std::borrow::Cow;
use std::sync::Arc;

use hyper::header::USER_AGENT;
use hyper::http::request::Parts;
use serde_json::Value;

use super::{Inputs, Loaded, overlay};
use crate::api::invented;
use crate::api::path::{Resource, Target};
use crate::api::request::Collection;
use crate::api::selector::Selector;
use crate::api::watch::{Event, EventType, write_event};
use crate::auth::{Caller, Identity};
use crate::render::filter::Filter;

const MAX_NAME_CHARS: usize = 80;

/// Who asks.
pub struct Reader {
    pub caller: Caller,
    /// From the User-Agent. It chooses filters, which grant nothing.
    pub name: String,
}

impl Reader {
    /// The User-Agent up to its version.
    pub fn name_in(head: &Parts) -> String {
        let agent = head.headers.get(USER_AGENT).and_then(|it| it.to_str().ok());
        let name = agent.unwrap_or("unnamed").chars().take_while(|&c| c != '/');
        name.take(MAX_NAME_CHARS).collect()
    }

    pub fn is_kubelet(&self) -> bool {
        self.caller.identity == Identity::Node && self.name == "kubelet"
    }
}

pub struct Transform {
    pub resource: Resource,
    client: String,
    kubelet: bool,
    get: bool,
    /// For a shared view.
    selector: Option<Selector>,
}

impl Transform {
    /// `None` where nothing could ever be shown otherwise than it is stored.
    fn new(
        reader: &Reader,
        resource: &Resource,
        name: Option<&str>,
        selector: Option<Selector>,
    ) -> Option<Self> {
        let may_differ = match (resource.group(), &*resource.plural) {
            ("", "pods" | "services") | ("discovery.k8s.io", "endpointslices") => true,
            ("", "nodes") | ("storage.k8s.io", "csinodes") => true,
            ("", "configmaps") => name.is_none_or(Filter::takes_config_map),
            _ => false,
        };
        (may_differ || selector.is_some()).then(|| Self {
            resource: resource.clone(),
            client: reader.name.clone(),
            kubelet: reader.is_kubelet(),
            get: false,
            selector,
        })
    }

    pub fn of(reader: &Reader, asked: &Collection, selector: Option<Selector>) -> Option<Self> {
        Self::new(reader, &asked.resource, asked.selection.name(), selector)
    }

    pub fn of_get(reader: &Reader, target: &Target) -> Option<Self> {
        let of_list = Self::new(reader, &target.resource, Some(&target.name), None);
        of_list.map(|it| Self { get: true, ..it })
    }

    pub fn needs(&self) -> Loaded {
        match &*self.resource.plural {
            "pods" | "configmaps" | "nodes" | "csinodes" => Loaded::BootFile,
            _ if self.kubelet => Loaded::BootFile,
            _ => Loaded::Everything,
        }
    }

    /// Empty for all.
    pub fn namespace(&self) -> &str {
        self.selector.as_ref().map_or("", Selector::namespace)
    }

    fn filters<'a>(&'a self, inputs: &'a Inputs) -> impl Iterator<Item = Filter> + 'a {
        inputs.facts.filters(&self.client, &self.resource, self.get)
    }

    pub fn is_of_shared_view(&self) -> bool {
        self.selector.is_some()
    }

    pub fn is_filtered(&self, inputs: &Inputs) -> bool {
        self.filters(inputs).next().is_some()
    }

    /// Whether it could change or hide anything that it selects.
    pub fn is_active(&self, inputs: &Inputs) -> bool {
        self.is_filtered(inputs) || overlay::applies_to(inputs, &self.resource)
    }

    /// Whether it could show anything differently.
    pub fn differs(&self, old: &Inputs, new: &Inputs) -> bool {
        let corrected = |each: &Inputs| overlay::applies_to(each, &self.resource);
        let is_local_state_same =
            Arc::ptr_eq(&old.statuses, &new.statuses) && Arc::ptr_eq(&old.journal, &new.journal);
        (!Arc::ptr_eq(&old.facts, &new.facts) && (self.is_active(old) || self.is_active(new)))
            || (!is_local_state_same && (corrected(old) || corrected(new)))
    }

    pub fn selects(&self, key: &str, json: &[u8]) -> bool {
        let selector = self.selector.as_ref();
        selector.is_none_or(|selector| selector.matches(key, json))
    }

    /// Whether it could change or hide this object.
    pub fn concerns(&self, inputs: &Inputs, key: &str, json: &[u8]) -> bool {
        let mut filters = self.filters(inputs);
        filters.any(|filter| filter.concerns(&inputs.facts, key, json))
            || overlay::concerns(inputs, &self.resource, key, json)
    }

    /// `None` if the client does not see it at all.
    pub fn show<'a>(&self, inputs: &Inputs, key: &str, json: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if !self.selects(key, json) {
            return None;
        }
        if !self.concerns(inputs, key, json) {
            return Some(json.into());
        }
        let Ok(stored @ Value::Object(_)) = serde_json::from_slice(json) else {
            return Some(json.into());
        };
        let mut shown = stored.clone();
        match &*self.resource.plural {
            "pods" if self.kubelet && overlay::is_hidden_from_kubelet(inputs, key, &shown) => {
                return None;
            }
            "pods" => overlay::correct_pod(inputs, key, &mut shown, self.kubelet),
            "endpointslices" => overlay::correct_slice(inputs, key, json, &mut shown),
            _ => {}
        }
        overlay::correct_owned(inputs, &self.resource, key, &mut shown);
        let facts = &inputs.facts;
        for filter in self.filters(inputs) {
            if filter.concerns(facts, key, json) && !filter.apply(facts, key, json, &mut shown) {
                return None;
            }
        }
        if shown == stored {
            return Some(json.into());
        }
        // kubelet compares contents, and names the versions of its pods to the server.
        if !self.kubelet {
            let content = shown.to_string().into_bytes();
            set_version(&mut shown, |real| invented::version(real, &content));
        }
        Some(shown.to_string().into_bytes().into())
    }

    /// Writes what the client is told of an event. `previous` is the object before it, unless that
    /// was selected and hidden alike, or is unknown. Returns whether the object was changed.
    pub fn write_event_for(
        &self,
        inputs: &Inputs,
        event: &Event,
        previous: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> bool {
        let (key, json) = (&*event.key, &event.object[..]);
        let now = event
            .row()
            .map_or(Some(json.into()), |_| self.show(inputs, key, json));
        let before = previous.map(|previous| self.show(inputs, key, previous));
        let (kind, object) = match (event.kind, before, now) {
            (EventType::Modified, Some(None), Some(now)) => (EventType::Added, now),
            // As the server does: what the client last saw, at the event's version.
            (EventType::Modified, Some(Some(before)), None) => {
                let mut last = serde_json::from_slice(&before).unwrap_or_default();
                set_version(&mut last, |_| event.version.to_string());
                (EventType::Deleted, last.to_string().into_bytes().into())
            }
            (EventType::Modified, None, None) if self.selects(key, json) => {
                (EventType::Deleted, json.into())
            }
            (kind, _, Some(now)) => (kind, now),
            (_, _, None) => return false,
        };
        write_event(out, kind.name(), &object);
        matches!(object, Cow::Owned(_)) && kind != EventType::Deleted
    }
}

fn set_version(object: &mut Value, version: impl FnOnce(&str) -> String) {
    if let Some(Value::String(real)) = object.pointer_mut("/metadata/resourceVersion") {
        *real = version(real);
    }
}
