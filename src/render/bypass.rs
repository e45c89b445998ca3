//! The containers that were running before pods were sent to the agent. They dial the API server's
//! cluster IP, and trust only the cluster's CA.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::Renderer;
use crate::host::clock;
use crate::store::{PersistentMap, Store, Tier};

const KEY: &str = "since";

#[derive(Clone, Serialize, Deserialize)]
struct Moment {
    boot: String,
    seconds: u64,
}

/// When kubelet began to start containers that use the agent.
pub struct Redirection {
    register: Arc<PersistentMap<Moment>>,
    boot: String,
    /// When this boot began, in seconds since 1970.
    booted: u64,
    pub changed: Notify,
}

impl Redirection {
    pub fn start(store: &Store) -> Self {
        let uptime = ClockId::CLOCK_BOOTTIME.now();
        let uptime = uptime.map_or(u64::MAX, |it| it.tv_sec().try_into().unwrap_or(0));
        Self {
            booted: clock::now().unwrap_or_default().saturating_sub(uptime),
            register: PersistentMap::start(store, Tier::Boot, "redirection"),
            boot: clock::boot_id(),
            changed: Notify::new(),
        }
    }

    pub async fn loaded(&self) {
        self.register.loaded().await;
    }

    /// Containers that started before this second are elders. `None` if a reboot has ended them all.
    pub fn since(&self) -> Option<u64> {
        self.register.read(|entries| match entries.get(KEY) {
            Some(moment) => (moment.boot == self.boot).then_some(moment.seconds),
            None => Some(u64::MAX),
        })
    }

    /// When the elders started. Just after a boot, the cloud still has earlier containers running.
    pub fn before(&self) -> Range<u64> {
        self.since().map_or(0..0, |since| self.booted..since)
    }

    async fn set(&self, moment: Option<Moment>) {
        match moment {
            Some(moment) => self.register.insert(KEY, moment),
            None => self.register.retain(|_, _| false),
        }
        self.changed.notify_one();
        self.register.commit().await;
    }
}

impl Renderer {
    /// By pod. None are named while no pod is sent to the agent at all.
    pub fn elders(&self) -> BTreeMap<String, Vec<String>> {
        match self.facts().redirect() {
            Some(_) => self.elders.lock().clone(),
            None => BTreeMap::new(),
        }
    }

    pub fn kubelet_called(self: &Arc<Self>) {
        if self.redirection.since() == Some(u64::MAX) && self.facts().redirect().is_some() {
            let moment = Moment {
                boot: self.redirection.boot.clone(),
                seconds: clock::now().unwrap_or_default(),
            };
            let renderer = self.clone();
            tokio::spawn(async move { renderer.redirection.set(Some(moment)).await });
        }
    }

    /// kubelet has gone round the agent for a while, or no pod could be sent to it.
    pub async fn forget_redirection(&self) {
        self.redirection.loaded().await;
        self.redirection.set(None).await;
    }
}
