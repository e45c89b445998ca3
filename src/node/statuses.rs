//! The pod statuses that kubelet has reported and the cloud has not heard. They are kept on flash,
//! and let go once it has.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{CowMap, PodList, Pods};
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::api::pod::{container_statuses, has_ended, holds};
use crate::api::status;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::{Credential, Outgoing, Upstream};

pub const MERGE_PATCH: &str = "application/merge-patch+json";

/// After a reconnect the cloud has the old addresses until kubelet, which tries every 10 s, has told it.
const UNHEARD_TIME: Duration = Duration::from_secs(15);
/// And its EndpointSlices follow a moment later.
const HEARD_TIME: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalStatus {
    pub uid: String,
    /// The pod's whole status, as JSON.
    pub status: Arc<str>,
    /// It ran to its end, and must not run again.
    pub finished: bool,
}

impl LocalStatus {
    pub fn of(pod: &Value) -> Self {
        Self {
            uid: pod["metadata"]["uid"].as_str().unwrap_or_default().into(),
            status: pod["status"].to_string().into(),
            finished: ran_to_its_end(pod),
        }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.status).unwrap_or_default()
    }
}

/// Not one that shutdown, admission, eviction or a power cut ended: offline, nothing replaces it.
fn ran_to_its_end(pod: &Value) -> bool {
    let status = &pod["status"];
    let ends: Vec<_> = container_statuses(status)
        .filter_map(|container| container["state"].get("terminated"))
        .map(|end| end["reason"].as_str().unwrap_or_default())
        .collect();
    let policy = pod["spec"]["restartPolicy"].as_str();
    matches!(policy, Some("Never" | "OnFailure"))
        && has_ended(status)
        && status["reason"].as_str().is_none_or(str::is_empty)
        && !holds(status, "DisruptionTarget")
        && (status["phase"] == "Succeeded" || !ends.is_empty())
        && !ends.iter().any(|reason| reason.ends_with("Unknown"))
}

/// All of them, at one moment.
#[derive(Clone, Default)]
pub struct Statuses {
    pub by_key: CowMap<LocalStatus>,
    pub by_uid: CowMap<LocalStatus>,
    /// The UIDs of the pods that kubelet is not shown, by their keys.
    pub hidden: CowMap<String>,
    /// Then the cloud has the word on pods again. Their endpoints stay corrected until it has heard.
    pub online: bool,
    /// No API server can be reached, and so probably no other node.
    pub is_cut_off: bool,
}

/// What the cloud holds of the pod that a status is of.
enum InTheCloud {
    MayRun,
    Ended,
    Deleted,
}

pub struct LocalStatuses {
    upstream: Arc<Upstream>,
    pods: Arc<Pods>,
    stored: Arc<PersistentMap<LocalStatus>>,
    current: watch::Sender<Arc<Statuses>>,
    loaded: tokio::sync::OnceCell<()>,
    /// While the link is up: when each pod's status is next dealt with.
    due: Mutex<HashMap<String, Instant>>,
}

impl LocalStatuses {
    pub(super) fn start(store: &Store, upstream: Arc<Upstream>, pods: Arc<Pods>) -> Arc<Self> {
        let statuses = Arc::new(Self {
            upstream,
            pods,
            stored: PersistentMap::start(store, Tier::Boot, "reports"),
            current: Default::default(),
            loaded: Default::default(),
            due: Default::default(),
        });
        tokio::spawn(statuses.clone().run());
        statuses
    }

    pub async fn loaded(&self) {
        let load = async || {
            self.stored.loaded().await;
            for (key, status) in self.stored.read(Clone::clone) {
                self.publish(&key, Some(status));
            }
        };
        self.loaded.get_or_init(load).await;
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Statuses>> {
        self.current.subscribe()
    }

    pub async fn get(&self, key: &str) -> Option<LocalStatus> {
        self.loaded().await;
        self.current.borrow().by_key.get(key).cloned()
    }

    /// Returns once it is on flash.
    pub async fn set(&self, key: &str, status: LocalStatus) {
        self.due.lock().remove(key);
        self.note_link();
        if self.get(key).await.as_ref() != Some(&status) {
            self.stored.insert(key, status.clone());
            self.publish(key, Some(status));
            self.stored.commit().await;
        }
    }

    /// The cloud has taken a status of this pod from kubelet.
    pub fn heard(&self, key: &str) {
        if let Some(due) = self.due.lock().get_mut(key) {
            *due = (*due).min(Instant::now() + HEARD_TIME);
        }
    }

    pub(super) fn hide(&self, key: &str, uid: Option<String>) {
        (self.current).send_modify(|current| Arc::make_mut(current).hidden.set(key, uid));
    }

    /// For when the pods that they were laid over are gone from the store.
    pub fn clear(&self) {
        self.stored.retain(|_, _| false);
        self.current.send_replace(Arc::default());
        self.note_link();
    }

    fn publish(&self, key: &str, status: Option<LocalStatus>) {
        self.current.send_modify(|current| {
            let Statuses { by_key, by_uid, .. } = Arc::make_mut(current);
            by_key.get(key).inspect(|old| by_uid.set(&old.uid, None));
            (status.as_ref()).inspect(|&new| by_uid.set(&new.uid, Some(new.clone())));
            by_key.set(key, status);
        });
    }

    fn note_link(&self) -> bool {
        let link = self.upstream.link();
        let (online, is_cut_off) = (link.serves(&Credential::Node), link.is_cut());
        self.current.send_if_modified(|current| {
            let differs = (current.online, current.is_cut_off) != (online, is_cut_off);
            if differs {
                let current = Arc::make_mut(current);
                (current.online, current.is_cut_off) = (online, is_cut_off);
            }
            differs
        });
        online
    }

    async fn run(self: Arc<Self>) {
        let (mut link, mut changes) = (self.upstream.changes(), self.subscribe());
        self.loaded().await;
        loop {
            let busy = self.note_link() && !changes.borrow_and_update().by_key.is_empty();
            if busy {
                let statuses = self.stored.read(Clone::clone);
                let pods = Box::pin(self.pods.sync()).await.0;
                for (key, status) in statuses {
                    Box::pin(self.settle(&key, status, pods)).await;
                }
            } else {
                *self.due.lock() = HashMap::new();
            }
            tokio::select! {
                _ = link.changed() => {}
                _ = changes.changed() => {}
                () = sleep(INTERVAL), if busy => {}
            }
        }
    }

    async fn settle(&self, key: &str, status: LocalStatus, pods: PodList) {
        let now = Instant::now();
        let first_due = match status.finished {
            true => now,
            false => now + UNHEARD_TIME,
        };
        let is_due = now >= *self.due.lock().entry(key.into()).or_insert(first_due);
        match self.in_the_cloud(key, &status, pods) {
            // It does not wait to be due, which it never would be on a link that fails every few seconds.
            InTheCloud::Deleted => {}
            _ if !is_due => return,
            InTheCloud::MayRun if status.finished => {
                self.due.lock().insert(key.into(), now + RETRY_INTERVAL);
                return self.send_end(key, &status).await;
            }
            InTheCloud::MayRun | InTheCloud::Ended => {}
        }
        self.due.lock().remove(key);
        self.stored.retain(|other, _| other != key);
        self.publish(key, None);
        self.stored.commit().await;
    }

    /// Only the stored pods can say that a pod has ended or gone. Not being able to read them says nothing.
    fn in_the_cloud(&self, key: &str, status: &LocalStatus, pods: PodList) -> InTheCloud {
        if pods != PodList::Read {
            return InTheCloud::MayRun;
        }
        match self.pods.get(key) {
            Some(pod) if pod.uid != status.uid => InTheCloud::Deleted,
            Some(pod) if pod.has_ended => InTheCloud::Ended,
            None if self.pods.all_parsed() => InTheCloud::Deleted,
            _ => InTheCloud::MayRun,
        }
    }

    /// kubelet is shown this pod as finished, so it sees no difference to send.
    async fn send_end(&self, key: &str, status: &LocalStatus) {
        let (namespace, name) = split_key(key);
        let path = Resource::core("pods").path(namespace, name) + "/status";
        let change = json!({"metadata": {"uid": status.uid}, "status": status.status()});
        let request = Outgoing::patch(&path, MERGE_PATCH, change.to_string().into());
        if let Ok(reply) = self.upstream.fetch(&Credential::Node, request).await
            && reply.status().is_client_error()
            && reply.status() != 404
        {
            tracing::warn!(
                "cannot tell the cloud that pod {namespace:?}/{name:?} has finished: {}",
                status::message(&reply)
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_ended_by_itself_has_finished() {
        let ended = |phase: &str, reason: &str| json!({"phase": phase, "containerStatuses": [{"state": {"terminated": {"reason": reason}}}]});
        let with = |mut status: Value, field: &str, value: Value| {
            status[field] = value;
            status
        };
        let done = || ended("Succeeded", "Completed");
        let disrupted = json!([{"type": "DisruptionTarget", "status": "True"}]);
        let not_admitted = json!({"phase": "Failed", "reason": "OutOfcpu"});
        for (policy, status, finished) in [
            ("Never", done(), true),
            ("OnFailure", done(), true),
            ("Never", ended("Failed", "Error"), true),
            ("Always", done(), false),
            ("OnFailure", ended("Running", "Error"), false),
            ("Never", ended("Failed", "Unknown"), false),
            ("Never", ended("Failed", "ContainerStatusUnknown"), false),
            ("Never", with(done(), "reason", "Terminated".into()), false),
            ("Never", with(done(), "conditions", disrupted), false),
            ("Never", not_admitted, false),
        ] {
            let pod = json!({"spec": {"restartPolicy": policy}, "status": status});
            assert_eq!(LocalStatus::of(&pod).finished, finished, "{pod}");
        }
    }
}
