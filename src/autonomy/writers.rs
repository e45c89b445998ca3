//! Which service accounts write to the API while their pods start. Offline, those that have no rule fail.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Note, Notes};
use crate::api::path::Target;
use crate::auth::Identity;
use crate::host::clock;
use crate::node::Pod;

/// A write this soon after a container's start counts as part of it.
const START_SECONDS: u64 = 30;
/// How long a write is kept, for kubelet to report the start that it belongs to.
const KEPT_SECONDS: u64 = 120;
const MAX_KEPT: usize = 256;
const PREFIX: &str = "writes of ";

struct Write {
    user: String,
    what: String,
    at: u64,
}

pub struct Writers {
    recent: Mutex<VecDeque<Write>>,
    notes: Notes,
}

impl Writers {
    pub(super) fn new(notes: Notes) -> Self {
        let recent = Mutex::default();
        Self { recent, notes }
    }

    pub fn wrote(&self, identity: &Identity, target: &Target) {
        let Identity::User { name, .. } = identity else {
            return;
        };
        let resource = &target.resource;
        // Clients go on without their events, and a review changes nothing.
        if resource.plural == "events" || resource.plural.ends_with("reviews") {
            return;
        }
        // The path is the pod's choice, and is kept.
        let what = format!("{:.63}/{:.63}", resource.plural, target.subresource);
        let (what, at) = (what.trim_end_matches('/'), clock::now().unwrap_or_default());
        let mut writes = self.recent.lock();
        let repeats = |other: &Write| {
            *other.user == **name && other.what == what && other.at.abs_diff(at) < START_SECONDS / 2
        };
        if !writes.iter().any(repeats) {
            writes.truncate(MAX_KEPT - 1);
            writes.push_front(Write {
                user: name.to_string(),
                what: what.into(),
                at,
            });
        }
    }

    /// Keeps what recent writes show, for as long as a pod has that account.
    pub(super) fn note(&self, pods: &[Arc<Pod>]) {
        let now = clock::now().unwrap_or_default();
        let mut writes = self.recent.lock();
        writes.retain(|write| write.at.abs_diff(now) < KEPT_SECONDS);
        for write in writes.iter().rev() {
            let key = format!("{PREFIX}{}", write.user);
            let during = |start: &u64| (*start..=start + START_SECONDS).contains(&write.at);
            let starting = |pod: &Arc<Pod>| pod.user == write.user && pod.starts.iter().any(during);
            if pods.iter().any(starting) && self.notes.read(|notes| !notes.contains_key(&key)) {
                self.notes.insert(&key, Note::Writes(write.what.clone()));
            }
        }
        let is_here = |user: &str| pods.is_empty() || pods.iter().any(|pod| pod.user == user);
        self.notes
            .retain(|key, _| key.strip_prefix(PREFIX).is_none_or(is_here));
    }

    /// What the pod's account wrote to as a pod started.
    pub(super) fn of(&self, pod: &Pod) -> Option<String> {
        let key = format!("{PREFIX}{}", pod.user);
        match self.notes.read(|notes| notes.get(&key).cloned())? {
            Note::Writes(what) => Some(what),
            _ => None,
        }
    }
}
