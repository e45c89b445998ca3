//! The Leases of pods that have declared themselves the only candidate.
//!
//! The agent keeps a copy of each that such a pod holds in the cloud. While the server does not answer, gets and
//! updates go to that copy, which is never replayed. Then the pod's next update goes to the cloud's Lease,
//! unless somebody else has taken that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::path::Target;
use crate::api::status::{self, conflict, json_reply};
use crate::api::{JSON, invented, object};
use crate::auth::{Caller, Identity};
use crate::node::{Pod, Pods};
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::{Outgoing, StartupTimeout, Upstream};

const PER_POD: usize = 4;
const MAX_BYTES: usize = 4 << 10;
const LONGEST_PATIENCE: Duration = Duration::from_secs(5);

/// How long the cloud has not heard from this node at most. `None` if that cannot be known.
pub type Silence = Box<dyn Fn() -> Option<Duration> + Send + Sync>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Held {
    identity: Identity,
    pod_uid: String,
    /// The holder that was last written to the cloud from this node.
    cloud_holder: String,
    lease: Value,
    /// It was last written here, and not in the cloud.
    is_local: bool,
    /// Whoever has it is asking the server.
    #[serde(skip)]
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A get or an update of one Lease.
#[derive(Clone)]
pub struct LeaseRequest {
    pub caller: Caller,
    pub pod: Arc<Pod>,
    pub target: Target,
    pub update: Option<Value>,
}

pub struct Leases {
    upstream: Arc<Upstream>,
    pods: Arc<Pods>,
    store: Store,
    silence: Silence,
    /// As they were when their holders last changed. A renewal is not worth a write.
    stored: Arc<PersistentMap<Held>>,
    renewed: Mutex<HashMap<String, Held>>,
}

impl Held {
    fn seconds(&self) -> u64 {
        self.lease["spec"]["leaseDurationSeconds"]
            .as_u64()
            .unwrap_or(0)
    }

    /// Whether nobody else has taken the cloud's Lease. After a reboot the pod has another name for
    /// itself, and would otherwise wait for the old one to run out, and lose.
    fn still_has(&self, cloud: &Value) -> bool {
        ["", &self.cloud_holder, holder(&self.lease)].contains(&holder(cloud))
    }
}

impl LeaseRequest {
    fn key(&self) -> String {
        object::key(&self.target.namespace, &self.target.name)
    }
}

impl Leases {
    pub fn start(
        store: &Store,
        upstream: Arc<Upstream>,
        pods: Arc<Pods>,
        silence: Silence,
    ) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            pods,
            store: store.clone(),
            silence,
            stored: PersistentMap::start(store, Tier::Bulk, "leases"),
            renewed: Mutex::default(),
        })
    }

    /// The server's answer. If the pod `may_keep` the Lease, then a leader that must renew within seconds
    /// cannot wait until a dead link is noticed, and this is `None` once the answer is overdue.
    pub async fn ask(
        self: &Arc<Self>,
        request: &LeaseRequest,
        outgoing: Outgoing,
        may_keep: bool,
    ) -> Option<Reply> {
        let held = self.held(request).await;
        let Some(held) = held.filter(|held| may_keep && self.is_in_time(&request.pod, held)) else {
            return Some(Box::pin(self.exchange(request, outgoing)).await);
        };
        // client-go gives one request a third of the duration, and all that it takes to renew two thirds.
        let patience = (Duration::from_secs(held.seconds().max(1)) / 6).min(LONGEST_PATIENCE);
        let (leases, request) = (self.clone(), request.clone());
        let asking = async move {
            let turn = held.turn.lock_owned().await;
            // In a task, so that on a slow link the cloud still hears.
            tokio::spawn(async move { (leases.exchange(&request, outgoing).await, turn).0 }).await
        };
        timeout(patience, asking).await.ok()?.ok()
    }

    /// `None` if the pod holds no such Lease, or the update is not one that the server would take.
    pub async fn answer(&self, request: &LeaseRequest) -> Option<Reply> {
        let mut held = self.held(request).await?;
        if !self.is_in_time(&request.pod, &held) {
            return Some(status::unavailable(
                "the cloud may have replaced this pod by now, so it cannot keep its Lease until the link is back",
            ));
        }
        if let Some(update) = &request.update {
            if version(update) != version(&held.lease) {
                return Some(conflict("leases", &request.target.name));
            }
            let spec = update
                .get("spec")
                .filter(|it| it["leaseDurationSeconds"].as_i64() > Some(0))?;
            (update["metadata"]["name"] == *request.target.name).then_some(())?;
            held.lease["spec"] = spec.clone();
            for field in ["annotations", "labels"]
                .into_iter()
                .filter(|it| update["metadata"][it].is_object())
            {
                held.lease["metadata"][field] = update["metadata"][field].clone();
            }
            let version = invented::version("", held.lease.to_string().as_bytes());
            (held.lease["metadata"]["resourceVersion"], held.is_local) = (version.into(), true);
            self.keep(request, held.clone()).await?;
        }
        Some(json_reply(StatusCode::OK, held.lease.to_string()))
    }

    /// Whether the pod will have stepped down before the cloud can evict and replace it.
    fn is_in_time(&self, pod: &Pod, held: &Held) -> bool {
        let has_time = |tolerated: u64| {
            (self.silence)()
                .is_some_and(|it| it.as_secs().saturating_add(held.seconds()) < tolerated)
        };
        !pod.is_terminating && pod.demand.tolerated_silence().is_none_or(has_time)
    }

    async fn exchange(&self, request: &LeaseRequest, mut outgoing: Outgoing) -> Reply {
        let path = request
            .target
            .resource
            .path(&request.target.namespace, &request.target.name);
        let before = self.held(request).await;
        if let Some(held) = before.as_ref().filter(|held| held.is_local) {
            let reply = self.send(request, Outgoing::get(&path, JSON)).await;
            match (
                lease_in(&reply).filter(|cloud| held.still_has(cloud)),
                request.update.clone(),
            ) {
                (Some(_), None) => return json_reply(StatusCode::OK, held.lease.to_string()),
                (Some(cloud), Some(mut update)) if version(&update) == version(&held.lease) => {
                    for field in ["resourceVersion", "uid"] {
                        update["metadata"][field] = cloud["metadata"][field].clone();
                    }
                    outgoing = Outgoing::put(&path, update.to_string().into());
                }
                (Some(_), Some(_)) => return conflict("leases", &request.target.name),
                (None, _) if is_of_lease(&reply) => self.forget(request).await,
                (None, _) => return reply,
            }
        }
        outgoing.ask_for_json(&[MediaType::Full]);
        let reply = self.send(request, outgoing).await;
        if is_of_lease(&reply) {
            self.heard(request, before.as_ref(), lease_in(&reply)).await;
        }
        reply
    }

    /// Takes in the cloud's Lease, or that there is none. `before` was held when the server was asked.
    async fn heard(&self, request: &LeaseRequest, before: Option<&Held>, cloud: Option<Value>) {
        let (now, is_written) = (self.held(request).await, request.update.is_some());
        let is_ours =
            |cloud: &Value| is_written || now.as_ref().is_some_and(|held| held.still_has(cloud));
        let Some(mut cloud) = cloud.filter(is_ours) else {
            return self.forget(request).await;
        };
        cloud["metadata"]
            .as_object_mut()
            .map(|it| it.remove("managedFields"));
        let mut held = Held {
            identity: request.caller.identity.clone(),
            pod_uid: request.pod.uid.clone(),
            cloud_holder: holder(&cloud).into(),
            lease: cloud,
            is_local: false,
            turn: now.as_ref().map(|it| it.turn.clone()).unwrap_or_default(),
        };
        // This answer was overdue, and the pod has gone on without it.
        if let Some(now) =
            now.filter(|now| now.is_local && before.is_none_or(|it| it.lease != now.lease))
        {
            (held.lease, held.is_local) = (now.lease, true);
        }
        if self.keep(request, held).await.is_none() {
            self.forget(request).await;
        }
    }

    async fn send(&self, request: &LeaseRequest, outgoing: Outgoing) -> Reply {
        let (upstream, credential) = (&self.upstream, &request.caller.credential);
        let sent = match upstream.is_online(credential, StartupTimeout::Full).await {
            true => upstream.fetch(credential, outgoing).await,
            false => Err(upstream.unavailable_reason()),
        };
        sent.unwrap_or_else(|cause| {
            status::unavailable(&format!(
                "{cause}, and this pod did not hold that Lease when it last had the link"
            ))
        })
    }

    async fn held(&self, request: &LeaseRequest) -> Option<Held> {
        self.stored.loaded().await;
        let key = request.key();
        let renewed = self.renewed.lock().get(&key).cloned();
        let held = renewed.or_else(|| self.stored.read(|all| all.get(&key).cloned()));
        held.filter(|held| held.identity == request.caller.identity)
    }

    /// `None` if there is no room. A new holder is on flash when this returns.
    async fn keep(&self, request: &LeaseRequest, held: Held) -> Option<()> {
        let (key, user) = (request.key(), request.caller.identity.user()?);
        let is_like = |it: &Held| {
            (&it.pod_uid, &it.cloud_holder, holder(&it.lease))
                == (&held.pod_uid, &held.cloud_holder, holder(&held.lease))
        };
        let (is_stored, others) = self.stored.read(|all| {
            let others = all
                .iter()
                .filter(|(other, it)| **other != key && it.pod_uid == held.pod_uid);
            (all.get(&key).is_some_and(is_like), others.count())
        });
        (others < PER_POD && held.lease.to_string().len() <= MAX_BYTES).then_some(())?;
        self.renewed.lock().insert(key.clone(), held.clone());
        if !is_stored {
            self.stored.insert(&key, held);
            let is_here = |it: &Held| self.pods.by_uid(&it.pod_uid).is_some();
            self.stored.retain(|_, it| is_here(it));
            self.renewed.lock().retain(|_, it| is_here(it));
            self.stored.commit_for(&self.store.share(user)).await;
        }
        Some(())
    }

    async fn forget(&self, request: &LeaseRequest) {
        let key = request.key();
        self.renewed.lock().remove(&key);
        if self.stored.read(|all| all.contains_key(&key)) {
            self.stored.retain(|other, _| other != key);
            self.stored
                .commit_for(
                    &self
                        .store
                        .share(request.caller.identity.user().unwrap_or_default()),
                )
                .await;
        }
    }
}

/// Whether it says how the Lease stands.
fn is_of_lease(reply: &Reply) -> bool {
    reply.status().is_success() || reply.status() == StatusCode::NOT_FOUND
}

fn lease_in(reply: &Reply) -> Option<Value> {
    let lease: Value = serde_json::from_slice(reply.body()).ok()?;
    (reply.status().is_success() && lease["metadata"].is_object()).then_some(lease)
}

fn holder(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}

fn version(lease: &Value) -> &Value {
    &lease["metadata"]["resourceVersion"]
}
