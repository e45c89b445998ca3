//! Pod statuses that the cloud has not heard: remembered offline, and let go once it has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::Writes;
use super::status_patch::{MERGE_PATCH, StatusPatch};
use crate::api::body::Reply;
use crate::api::object::{self, split_key};
use crate::api::path::Resource;
use crate::api::pod::has_ended;
use crate::api::status;
use crate::render::LocalStatus;
use crate::upstream::{Credential, Outgoing};

/// After a reconnect the cloud has the old addresses until kubelet, which tries every 10 s, has told it.
const UNHEARD_TIME: Duration = Duration::from_secs(15);
/// And its EndpointSlices follow a moment later.
const HEARD_TIME: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Statuses {
    /// While the link is up: when each pod's report is next dealt with.
    due: Mutex<BTreeMap<String, Instant>>,
    reported: Notify,
}

impl Writes {
    /// Takes a status that could not be sent, and answers with the cloud's copy.
    pub(super) async fn keep_status(
        &self,
        namespace: &str,
        name: &str,
        patch: Option<StatusPatch>,
    ) -> Option<Reply> {
        let (patch, stored) = (patch?, self.local_pod(namespace, name).await?);
        let mut pod: Value = serde_json::from_slice(stored.body()).ok()?;
        if !patch.will_be_repeated(&pod) {
            return None;
        }
        let key = object::key(namespace, name);
        let earlier = self.renderer.reports().await.remove(&key);
        let finished =
            earlier.filter(|report| report.finished && pod["metadata"]["uid"] == report.uid);
        // The difference is from what kubelet was shown.
        let mut merged = finished
            .as_ref()
            .map_or_else(|| pod["status"].take(), LocalStatus::status);
        patch.apply_to(&mut merged);
        *pod.get_mut("status")? = merged;
        let report = LocalStatus::of(&pod);
        if report.finished || finished.is_none() {
            self.statuses.due.lock().remove(&key);
            self.renderer
                .set_online(self.upstream.link().serves(&Credential::Node));
            self.renderer.report(&key, Some(report)).await;
            self.statuses.reported.notify_one();
        }
        Some(stored)
    }

    pub(super) fn status_was_heard(&self, namespace: &str, name: &str) {
        if let Some(due) = self
            .statuses
            .due
            .lock()
            .get_mut(&object::key(namespace, name))
        {
            *due = (*due).min(Instant::now() + HEARD_TIME);
        }
    }

    pub(super) async fn settle_statuses(self: Arc<Self>) {
        let mut link = self.upstream.changes();
        loop {
            let online = link.borrow_and_update().serves(&Credential::Node);
            self.renderer.set_online(online);
            let reports = self.renderer.reports().await;
            self.statuses
                .due
                .lock()
                .retain(|key, _| online && reports.contains_key(key));
            let busy = online && !reports.is_empty();
            for (key, report) in reports.into_iter().filter(|_| online) {
                Box::pin(self.settle(&key, report)).await;
            }
            tokio::select! {
                _ = link.changed() => {}
                () = self.statuses.reported.notified() => {}
                () = sleep(INTERVAL), if busy => {}
            }
        }
    }

    async fn settle(&self, key: &str, report: LocalStatus) {
        let now = Instant::now();
        let wait = if report.finished {
            Duration::ZERO
        } else {
            UNHEARD_TIME
        };
        if now
            < *self
                .statuses
                .due
                .lock()
                .entry(key.into())
                .or_insert(now + wait)
        {
            return;
        }
        if report.finished {
            let (namespace, name) = split_key(key);
            if self.may_be_unheard(key, &report).await {
                self.statuses
                    .due
                    .lock()
                    .insert(key.into(), now + RETRY_INTERVAL);
                return self.send_end(namespace, name, &report).await;
            }
        }
        self.renderer.report(key, None).await;
    }

    /// Only the stored pods can say that the cloud has heard of an end. Not being able to read
    /// them says nothing.
    async fn may_be_unheard(&self, key: &str, report: &LocalStatus) -> bool {
        let Some(pods) = self.cache.current_pods() else {
            return true;
        };
        let is_running =
            |pod: Value| pod["metadata"]["uid"] == report.uid && !has_ended(&pod["status"]);
        match pods.rows.get(key).await {
            Ok(Some(pod)) => serde_json::from_slice(&pod).map_or(true, is_running),
            Ok(None) => false,
            Err(_) => true,
        }
    }

    /// kubelet is shown this pod as finished, so it sees no difference to send.
    async fn send_end(&self, namespace: &str, name: &str, report: &LocalStatus) {
        let path = Resource::core("pods").path(namespace, name) + "/status";
        let change = json!({"metadata": {"uid": report.uid}, "status": report.status()});
        let request = Outgoing::patch(&path, MERGE_PATCH, change.to_string().into());
        match self.upstream.fetch(&Credential::Node, request).await {
            Ok(reply) if reply.status().is_client_error() && reply.status() != 404 => {
                tracing::warn!(
                    "cannot tell the cloud that pod {namespace:?}/{name:?} has finished: {}",
                    status::message(&reply)
                )
            }
            _ => {}
        }
    }
}
