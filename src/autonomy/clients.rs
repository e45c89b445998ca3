//! Who comes through the agent: whether kubelet does, and who would get no answer offline.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// kubelet renews its Lease every 10 s.
const KUBELET_SILENCE: Duration = Duration::from_secs(30);
/// The most recent are kept, and for this long.
const MAX_UNCOVERED: usize = 32;
const UNCOVERED_AGE: Duration = Duration::from_secs(24 * 3600);
const MAX_NAME_CHARS: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    /// Its User-Agent, up to the version.
    pub client: String,
    pub resource: String,
    pub reason: String,
}

#[derive(Default)]
pub struct Clients {
    kubelet_called: Mutex<Option<Instant>>,
    uncovered: Mutex<VecDeque<(Uncovered, Instant)>>,
}

impl Clients {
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

    pub fn not_covered(&self, client: &str, resource: &str, reason: &str) {
        let entry = Uncovered {
            client: client.into(),
            resource: resource.chars().take(MAX_NAME_CHARS).collect(),
            reason: reason.into(),
        };
        let mut uncovered = self.uncovered.lock();
        uncovered.retain(|(other, _)| *other != entry);
        uncovered.truncate(MAX_UNCOVERED - 1);
        uncovered.push_front((entry, Instant::now()));
    }

    pub(super) fn uncovered(&self) -> Vec<Uncovered> {
        self.uncovered
            .lock()
            .iter()
            .filter(|(_, seen)| seen.elapsed() < UNCOVERED_AGE)
            .map(|(entry, _)| entry.clone())
            .collect()
    }
}
