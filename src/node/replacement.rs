//! Offline no controller replaces a pod that kubelet has evicted or refused, and kubelet never starts
//! a pod that it has ended. So the pod is hidden from kubelet until that has forgotten it, and is then
//! shown again. It keeps its UID, and with that its tokens and its place in the cloud.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::statuses::LocalStatuses;
use super::{Kubelet, Pod, Pods};
use crate::api::pod::has_ended;
use crate::host::blocking;
use crate::upstream::Backoff;

/// As for a container that crashes. The pod's logs can be read meanwhile.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A pod that has run this long begins with the first pause again.
const SETTLED: Duration = Duration::from_secs(600);
/// A pod whose directory stays, as for a volume that cannot be unmounted, is not hidden for longer.
const CLEANUP_TIME: Duration = Duration::from_secs(120);
const CLEANUP_POLL: Duration = Duration::from_secs(1);
/// kubelet forgets which statuses it has sent in a sweep every 10 s. A pod that is shown before that
/// stays ended.
const SWEEP_TIME: Duration = Duration::from_secs(12);
/// It forgets how full a pod's volumes were only once a minute, and until then would evict it again.
const VOLUME_STATS_TIME: Duration = Duration::from_secs(62);
/// How the status of a pod that never ran begins its message.
const REFUSED: &str = "Pod was rejected";

pub struct Replacements {
    pods: Arc<Pods>,
    statuses: Arc<LocalStatuses>,
    kubelet: Arc<Kubelet>,
    kubelet_root: PathBuf,
    /// By the pod's UID, with when it was last shown again. That is `None` while a replacement is under way.
    attempts: Mutex<HashMap<String, (Backoff, Option<Instant>)>>,
}

impl Replacements {
    pub(super) fn new(
        pods: Arc<Pods>,
        statuses: Arc<LocalStatuses>,
        kubelet: Arc<Kubelet>,
        kubelet_root: PathBuf,
    ) -> Arc<Self> {
        Arc::new(Self {
            pods,
            statuses,
            kubelet,
            kubelet_root,
            attempts: Mutex::default(),
        })
    }

    /// Takes in that kubelet has just reported a pod as ended. A stored status must not lead here: a
    /// kubelet that has started since runs that pod, and hiding it would cost it its `emptyDir`.
    pub async fn ended(self: &Arc<Self>, key: &str) {
        self.pods.sync().await;
        let Some((pod, _)) = self.to_replace(key).await else {
            return;
        };
        let mut attempts = self.attempts.lock();
        attempts.retain(|_, (_, shown)| shown.is_none_or(|at| at.elapsed() < SETTLED));
        let first = || (Backoff::new(FIRST_PAUSE), Some(Instant::now()));
        let (backoff, shown) = attempts.entry(pod.uid.clone()).or_insert_with(first);
        if shown.take().is_some() {
            tokio::spawn(self.clone().replace(pod, backoff.pause(LONGEST_PAUSE)));
        }
    }

    /// The pod and how long kubelet remembers it, if it has ended and the cloud would replace it but
    /// cannot hear of that.
    async fn to_replace(&self, key: &str) -> Option<(Arc<Pod>, Duration)> {
        let (pod, local) = (self.pods.get(key)?, self.statuses.get(key).await?);
        let (status, is_offline) = (local.status(), !self.statuses.subscribe().borrow().online);
        let remembered = match status["message"].as_str() {
            Some(message) if message.starts_with(REFUSED) => SWEEP_TIME,
            _ => VOLUME_STATS_TIME,
        };
        let has_ended = local.uid == pod.uid && has_ended(&status);
        // After a shutdown the boot starts it, and its logs are still there.
        let is_due = is_offline && has_ended && !self.kubelet.is_shutting_down();
        (is_due && pod.is_replaceable && pod.starts_at_boot()).then_some((pod, remembered))
    }

    async fn replace(self: Arc<Self>, pod: Arc<Pod>, pause: Duration) {
        sleep(pause).await;
        if let Some((now, remembered)) = self.to_replace(&pod.key).await
            && now.uid == pod.uid
        {
            tracing::warn!(
                "kubelet has ended pod {}, and the cloud cannot replace it; starting it afresh",
                pod.key
            );
            self.statuses.hide(&pod.key, Some(pod.uid.clone()));
            let _ = timeout(CLEANUP_TIME, self.cleaned_up(&pod.uid)).await;
            sleep(remembered).await;
            self.statuses.hide(&pod.key, None);
        }
        if let Some((_, shown)) = self.attempts.lock().get_mut(&pod.uid) {
            *shown = Some(Instant::now());
        }
    }

    async fn cleaned_up(&self, uid: &str) {
        loop {
            sleep(CLEANUP_POLL).await;
            let directory = self.kubelet_root.join("pods").join(uid);
            if !blocking(move || directory.exists()).await {
                return;
            }
        }
    }
}
