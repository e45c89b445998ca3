//! The containers that bypass the agent, since they were running before pods were sent to it. They
//! dial the API server's cluster IP, and trust only the cluster's CA.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{Pod, PodList, Pods};
use crate::host::clock;
use crate::store::{PersistentMap, Store, Tier};

const KEY: &str = "since";
/// For this long after the agent's start, its pod list may be an old one that lacks such a container.
const CATCH_UP_TIME: Duration = Duration::from_secs(600);

#[derive(Clone, Serialize, Deserialize)]
struct Moment {
    boot: String,
    seconds: u64,
}

/// When kubelet began to start containers that use the agent.
#[derive(PartialEq)]
enum Redirect {
    NotYet,
    /// In seconds since 1970.
    At(u64),
    /// So no container from before it is left.
    BeforeThisBoot,
}

pub struct Bypass {
    pods: Arc<Pods>,
    stored: Arc<PersistentMap<Moment>>,
    boot: String,
    /// When this boot began, in seconds since 1970.
    booted: u64,
    /// Whether new containers are sent to the agent.
    redirecting: AtomicBool,
    /// Once all containers trust the agent, so does every later one.
    all_trust: AtomicBool,
    cluster_signed: AtomicBool,
    started: Instant,
    changed: Notify,
}

impl Bypass {
    pub(super) fn start(store: &Store, pods: Arc<Pods>) -> Self {
        let uptime = ClockId::CLOCK_BOOTTIME.now();
        let uptime = uptime.map_or(u64::MAX, |it| it.tv_sec().try_into().unwrap_or(0));
        Self {
            pods,
            stored: PersistentMap::start(store, Tier::Boot, "redirection"),
            boot: clock::boot_id(),
            booted: clock::now().unwrap_or_default().saturating_sub(uptime),
            redirecting: AtomicBool::new(false),
            all_trust: AtomicBool::new(false),
            cluster_signed: AtomicBool::new(false),
            started: Instant::now(),
            changed: Notify::new(),
        }
    }

    pub async fn loaded(&self) {
        self.stored.loaded().await;
    }

    /// Wakes one task when the redirect begins or is forgotten.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    fn redirect(&self) -> Redirect {
        self.stored.read(|entries| match entries.get(KEY) {
            Some(moment) if moment.boot == self.boot => Redirect::At(moment.seconds),
            Some(_) => Redirect::BeforeThisBoot,
            None => Redirect::NotYet,
        })
    }

    /// The seconds of this boot before the redirect. Just after a boot, the cloud still has earlier
    /// containers running.
    pub fn before_redirect(&self) -> Range<u64> {
        match self.redirect() {
            Redirect::NotYet => self.booted..u64::MAX,
            Redirect::At(seconds) => self.booted..seconds,
            Redirect::BeforeThisBoot => 0..0,
        }
    }

    /// Every container trusts a listener whose certificate is `cluster_signed`.
    pub fn set_listener(self: &Arc<Self>, redirecting: bool, cluster_signed: bool) {
        self.redirecting.store(redirecting, Relaxed);
        self.cluster_signed.store(cluster_signed, Relaxed);
        self.all_trust.fetch_or(cluster_signed, Relaxed);
        // Whatever starts meanwhile will not trust the agent.
        if !redirecting && self.redirect() != Redirect::NotYet {
            let bypass = self.clone();
            tokio::spawn(async move { bypass.forget_redirect().await });
        }
    }

    pub fn all_trust(&self) -> bool {
        self.all_trust.load(Relaxed)
    }

    /// Finds out whether the last such container has gone.
    pub async fn recheck(&self) {
        let is_final = self.cluster_signed.load(Relaxed) || self.started.elapsed() > CATCH_UP_TIME;
        if self.all_trust() && is_final {
            return;
        }
        let (list, _) = self.pods.sync().await;
        let none_left = match self.redirect() {
            Redirect::NotYet => false,
            Redirect::At(redirected) => {
                let bypasses = |pod: &Pod| pod.token_holders.iter().any(|it| it.1 < redirected);
                (list == PodList::Read || self.all_trust()) && !self.pods.any(bypasses)
            }
            Redirect::BeforeThisBoot => true,
        };
        self.all_trust.store(none_left, Relaxed);
    }

    /// Those of one pod. None are named while no pod is sent to the agent at all.
    pub fn containers<'a>(&self, pod: &'a Pod) -> Vec<&'a str> {
        let (applies, redirected) = (self.redirecting.load(Relaxed), self.before_redirect().end);
        (pod.token_holders.iter())
            .filter(|(_, started)| applies && !self.all_trust() && *started < redirected)
            .map(|(name, _)| name.as_str())
            .collect()
    }

    pub fn kubelet_called(&self) {
        if self.redirecting.load(Relaxed) && self.redirect() == Redirect::NotYet {
            let (boot, seconds) = (self.boot.clone(), clock::now().unwrap_or_default());
            self.stored.insert(KEY, Moment { boot, seconds });
            self.changed.notify_one();
            let stored = self.stored.clone();
            tokio::spawn(async move { stored.commit().await });
        }
    }

    /// kubelet has gone round the agent for a while, or no pod could be sent to it.
    pub async fn forget_redirect(&self) {
        self.stored.loaded().await;
        self.stored.retain(|_, _| false);
        self.all_trust.store(false, Relaxed);
        self.changed.notify_one();
        self.stored.commit().await;
    }
}
