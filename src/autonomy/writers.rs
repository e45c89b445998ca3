//! Which service accounts write to the API while their pods start. Offline, those writes fail.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::pod::Pod;
use super::{Finding, Manager, Note};
use crate::api::path::Target;
use crate::auth::Identity;
use crate::host::clock;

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

#[derive(Default)]
pub struct Writers(Mutex<VecDeque<Write>>);

impl Writers {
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
        let mut writes = self.0.lock();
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
}

impl Manager {
    /// Keeps what recent writes show, for as long as a pod has that account.
    pub(super) fn note_writers(&self, pods: &[Pod]) {
        let now = clock::now().unwrap_or_default();
        let mut writes = self.writers.0.lock();
        writes.retain(|write| write.at.abs_diff(now) < KEPT_SECONDS);
        for write in writes.iter().rev() {
            let key = format!("{PREFIX}{}", write.user);
            let during = |start: &u64| (*start..=start + START_SECONDS).contains(&write.at);
            let starting = |pod: &Pod| pod.user == write.user && pod.starts.iter().any(during);
            if pods.iter().any(starting) && self.notes.read(|notes| !notes.contains_key(&key)) {
                self.notes.insert(&key, Note::Writes(write.what.clone()));
            }
        }
        let is_here = |user: &str| pods.is_empty() || pods.iter().any(|pod| pod.user == user);
        self.notes
            .retain(|key, _| key.strip_prefix(PREFIX).is_none_or(is_here));
    }

    pub(super) fn writer_warning(&self, pod: &Pod) -> Option<Finding> {
        let key = format!("{PREFIX}{}", pod.user);
        let Note::Writes(what) = self.notes.read(|notes| notes.get(&key).cloned())? else {
            return None;
        };
        let finding = Finding::new(
            "writes",
            format!("it wrote to the API ({what}) as it started, which offline fails with 503"),
            "try an offline reboot; if it does not start, make it go on without that write, or without leader election",
        );
        Some(finding.of_pod(pod))
    }
}
