//! The containers that were running before pods were sent to the agent. They dial the API server's
//! cluster IP, and trust only the cluster's CA.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Notify;

use super::Presenter;
use crate::api::object::items;
use crate::api::pod::{container_statuses, started};
use crate::host::clock;
use crate::store::{Register, Store, Tier};

const KEY: &str = "since";
const TOKEN_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Serialize, Deserialize)]
struct Moment {
    boot: String,
    seconds: u64,
}

/// When kubelet began to start containers that use the agent.
pub struct Redirection {
    register: Arc<Register<Moment>>,
    boot: String,
    pub changed: Notify,
}

impl Redirection {
    pub fn start(store: &Store) -> Self {
        Self {
            register: Register::start(store, Tier::Boot, "redirection"),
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

    async fn set(&self, moment: Option<Moment>) {
        match moment {
            Some(moment) => self.register.insert(KEY, moment),
            None => self.register.retain(|_, _| false),
        }
        self.changed.notify_one();
        self.register.commit().await;
    }
}

/// Those of a pod's containers that hold a token for the API server, and started before `since`.
pub fn of_pod(pod: &Value, since: u64) -> Vec<String> {
    let holds_token = |name: &Value| {
        let containers = items(pod, "/spec/initContainers").chain(items(pod, "/spec/containers"));
        containers
            .filter(|container| container["name"] == *name)
            .flat_map(|container| items(container, "/volumeMounts"))
            .any(|mount| mount["mountPath"] == TOKEN_MOUNT)
    };
    container_statuses(&pod["status"])
        .filter(|status| started(status, "running").is_some_and(|at| at < since))
        .filter(|status| holds_token(&status["name"]))
        .filter_map(|status| status["name"].as_str().map(String::from))
        .collect()
}

impl Presenter {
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
            let presenter = self.clone();
            tokio::spawn(async move { presenter.redirection.set(Some(moment)).await });
        }
    }

    /// kubelet has gone round the agent for a while, or no pod could be sent to it.
    pub async fn forget_redirection(&self) {
        self.redirection.loaded().await;
        self.redirection.set(None).await;
    }
}
