//! Identities for pods that ran before the agent did, until the API server can say who they are.
//!
//! A token here stands for the pod in whose volume it lay, or for which kubelet was given it.
//! Nothing that it claims is believed.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use super::jwt::parts;
use super::{Identity, account_user, digest};
use crate::store::{PersistentMap, Store, Tier};

/// In place of the digest of a real identity, which is longer.
const UNVERIFIED: &str = "imported";
const STAND_IN: &str = "holdfast-offline-pass-";
/// How many tokens are remembered for one pod. The oldest go first.
const PER_POD: usize = 8;

/// A pod whose tokens were read from its volumes.
pub struct ProvisionalPod {
    pub namespace: String,
    pub service_account: String,
    pub pod_uid: String,
    /// What its volumes hold, each after its audience, which is empty for the API server.
    pub tokens: Vec<(String, String)>,
}

impl ProvisionalPod {
    /// Never equal to one that the server has reported.
    pub fn identity(&self) -> Identity {
        Identity::User {
            name: account_user(&self.namespace, &self.service_account).into(),
            digest: UNVERIFIED.into(),
        }
    }
}

pub fn is_provisional(identity: &Identity) -> bool {
    matches!(identity, Identity::User { digest, .. } if **digest == *UNVERIFIED)
}

/// Whether it stands in for a provisional pod's token, so that no server could accept it.
pub fn is_stand_in(token: &[u8]) -> bool {
    token.starts_with(STAND_IN.as_bytes())
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    identity: Identity,
    /// For when no real token of the pod is on record.
    #[serde(rename = "pass")]
    stand_in: String,
    digests: Vec<String>,
}

/// By the pod's UID.
pub struct ProvisionalIdentities(Arc<PersistentMap<Entry>>);

impl ProvisionalIdentities {
    pub fn start(store: &Store) -> Self {
        Self(PersistentMap::start(store, Tier::Boot, "visitors"))
    }

    pub async fn add(&self, pod: &ProvisionalPod) {
        self.0.loaded().await;
        let known = self.0.read(|all| all.get(&pod.pod_uid).cloned());
        let before = known.as_ref().map(|known| known.digests.clone());
        let new = || {
            let secret: [u8; 24] = generate(&SystemRandom::new()).ok()?.expose();
            Some(Entry {
                identity: pod.identity(),
                stand_in: format!("{STAND_IN}{}", URL_SAFE_NO_PAD.encode(secret)),
                digests: Vec::new(),
            })
        };
        let Some(mut entry) = known.or_else(new) else {
            return;
        };
        // Another audience's token has been shown to that audience. And a placeholder is the same for all.
        for (audience, token) in &pod.tokens {
            let held = digest(token.as_bytes());
            if audience.is_empty()
                && parts(token.as_bytes()).is_some()
                && !entry.digests.contains(&held)
            {
                entry.digests.truncate(PER_POD - 1);
                entry.digests.insert(0, held);
            }
        }
        if before.as_ref() != Some(&entry.digests) {
            self.0.insert(&pod.pod_uid, entry);
        }
    }

    pub async fn commit(&self) {
        self.0.commit().await;
    }

    pub async fn stand_in(&self, pod_uid: &str) -> Option<String> {
        self.0.loaded().await;
        self.0.read(|all| Some(all.get(pod_uid)?.stand_in.clone()))
    }

    pub async fn identity(&self, token: &[u8]) -> Option<Identity> {
        self.0.loaded().await;
        let shown = digest(token);
        let holds = |entry: &&Entry| {
            entry.digests.contains(&shown) || digest(entry.stand_in.as_bytes()) == shown
        };
        self.0
            .read(|all| Some(all.values().find(holds)?.identity.clone()))
    }

    pub async fn identities(&self) -> Vec<Identity> {
        self.0.loaded().await;
        self.0
            .read(|all| all.values().map(|it| it.identity.clone()).collect())
    }

    /// Forgets them all, on flash too, and returns the UIDs of their pods.
    pub async fn end(&self) -> Vec<String> {
        self.0.loaded().await;
        let pods = self.0.read(|all| all.keys().cloned().collect());
        self.clear();
        self.commit().await;
        pods
    }

    pub fn clear(&self) {
        self.0.retain(|_, _| false);
    }
}
