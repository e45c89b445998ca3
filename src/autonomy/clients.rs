//! Who comes through the agent: whether kubelet does, who would get no answer offline, and who got none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Context, Note};
use crate::store::Durability;

/// kubelet renews its Lease every 10 s.
const KUBELET_SILENCE: Duration = Duration::from_secs(30);
const KEY: &str = "not covered";
/// The most recent are kept, and for this many seconds of contact with the server.
const MAX_UNCOVERED: usize = 32;
const UNCOVERED_SECONDS: u64 = 24 * 3600;
/// One that is seen again is written again after this many.
const REWRITE_SECONDS: u64 = 3600;
/// One for each pod of a full node.
const MAX_UNANSWERED: usize = 256;
const MAX_NAME_CHARS: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    /// Its User-Agent, up to the version.
    pub client: String,
    /// As `namespace/name`, if its token is bound to one of this node's pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    pub resource: String,
    pub reason: String,
}

pub struct Clients {
    context: Arc<Context>,
    kubelet_called: Mutex<Option<Instant>>,
    /// How often `uncovered` has had a write of its own. Pods can make up new entries without end.
    writes: AtomicUsize,
    /// Each pod's UID, with its last request that got no answer offline, and when.
    unanswered: Mutex<VecDeque<(String, String, Instant)>>,
}

impl Clients {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            kubelet_called: Mutex::default(),
            writes: AtomicUsize::new(0),
            unanswered: Mutex::default(),
        }
    }

    pub fn kubelet_called(&self) {
        *self.kubelet_called.lock() = Some(Instant::now());
    }

    pub(super) fn kubelet_called_lately(&self) -> bool {
        self.kubelet_called
            .lock()
            .is_some_and(|called| called.elapsed() < KUBELET_SILENCE)
    }

    pub(super) fn kubelet_called_since(&self, then: Instant) -> bool {
        (self.kubelet_called.lock()).is_some_and(|called| called > then)
    }

    pub async fn not_covered(
        &self,
        client: &str,
        pod_uid: Option<&str>,
        resource: &str,
        reason: &str,
    ) {
        let Context {
            node, notes, auth, ..
        } = &*self.context;
        let entry = Uncovered {
            client: client.into(),
            pod: pod_uid.and_then(|uid| node.pods.key_of(uid)),
            resource: resource.chars().take(MAX_NAME_CHARS).collect(),
            reason: reason.into(),
        };
        notes.loaded().await;
        let (now, mut all) = (auth.floor.last_heard().unwrap_or(0), self.stored());
        let earlier = all.extract_if(.., |(other, _)| *other == entry).last();
        if earlier
            .as_ref()
            .is_some_and(|(_, seen)| now < seen + REWRITE_SECONDS)
        {
            return;
        }
        all.truncate(MAX_UNCOVERED - 1);
        all.insert(0, (entry, now));
        let is_news = earlier.is_none() && self.writes.fetch_add(1, Relaxed) < MAX_UNCOVERED;
        notes.insert_with(
            KEY,
            Note::Uncovered(all),
            if is_news {
                Durability::Now
            } else {
                Durability::Whenever
            },
        );
    }

    pub(super) fn uncovered(&self) -> Vec<Uncovered> {
        let now = self.context.auth.floor.last_heard().unwrap_or(0);
        let recent = self
            .stored()
            .into_iter()
            .filter(|(_, seen)| now < seen + UNCOVERED_SECONDS);
        recent.map(|(entry, _)| entry).collect()
    }

    /// A pod's request has failed for want of the cloud.
    pub fn got_no_answer(&self, pod_uid: String, request: &str) {
        let mut all = self.unanswered.lock();
        all.retain(|(other, ..)| *other != pod_uid);
        all.truncate(MAX_UNANSWERED - 1);
        all.push_front((
            pod_uid,
            request.chars().take(MAX_NAME_CHARS).collect(),
            Instant::now(),
        ));
    }

    /// The last such request since the link went.
    pub fn unanswered_of(&self, pod_uid: &str) -> Option<String> {
        let (since, all) = (
            self.context.upstream.last_change().0,
            self.unanswered.lock(),
        );
        let found = all
            .iter()
            .find(|(uid, _, at)| uid == pod_uid && *at >= since);
        found.map(|(_, request, _)| request.clone())
    }

    fn stored(&self) -> Vec<(Uncovered, u64)> {
        match self.context.notes.read(|notes| notes.get(KEY).cloned()) {
            Some(Note::Uncovered(all)) => all,
            _ => Vec::new(),
        }
    }
}
