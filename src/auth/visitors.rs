//! The pods that yurthub served, until the API server can say who they are.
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
const PASS: &str = "holdfast-offline-pass-";
/// How many tokens are remembered for one pod. The oldest go first.
const PER_POD: usize = 8;

/// A pod as an import finds it.
pub struct Arrival {
    pub namespace: String,
    pub service_account: String,
    pub pod_uid: String,
    /// What its volumes hold, each after its audience, which is empty for the API server.
    pub tokens: Vec<(String, String)>,
}

impl Arrival {
    /// Never equal to one that the server has reported.
    pub fn identity(&self) -> Identity {
        let Self {
            namespace,
            service_account,
            ..
        } = self;
        Identity::User {
            name: account_user(namespace, service_account).into(),
            digest: UNVERIFIED.into(),
        }
    }
}

pub fn is_visitor(identity: &Identity) -> bool {
    matches!(identity, Identity::User { digest, .. } if **digest == *UNVERIFIED)
}

/// Whether yurthub or this agent invented it offline, so that no server could accept it.
pub fn is_made_up(token: &[u8]) -> bool {
    token.starts_with(PASS.as_bytes())
        || parts(token)
            .is_some_and(|[header, claims]| header["alg"] == "HS256" && claims["iss"] == "openyurt")
}

pub fn is_issued(token: &str) -> bool {
    parts(token.as_bytes()).is_some() && !is_made_up(token.as_bytes())
}

#[derive(Clone, Serialize, Deserialize)]
struct Visitor {
    identity: Identity,
    /// For when no real token of the pod is on record.
    pass: String,
    digests: Vec<String>,
}

/// By the pod's UID.
pub struct Visitors(Arc<PersistentMap<Visitor>>);

impl Visitors {
    pub fn start(store: &Store) -> Self {
        Self(PersistentMap::start(store, Tier::Boot, "visitors"))
    }

    pub async fn admit(&self, arrival: &Arrival) {
        self.0.loaded().await;
        let known = self.0.read(|all| all.get(&arrival.pod_uid).cloned());
        let before = known.as_ref().map(|known| known.digests.clone());
        let newcomer = || {
            let secret: [u8; 24] = generate(&SystemRandom::new()).ok()?.expose();
            Some(Visitor {
                identity: arrival.identity(),
                pass: format!("{PASS}{}", URL_SAFE_NO_PAD.encode(secret)),
                digests: Vec::new(),
            })
        };
        let Some(mut visitor) = known.or_else(newcomer) else {
            return;
        };
        // Another audience's token has been shown to that audience. And a placeholder is the same for all.
        for (audience, token) in &arrival.tokens {
            let held = digest(token.as_bytes());
            if audience.is_empty()
                && parts(token.as_bytes()).is_some()
                && !visitor.digests.contains(&held)
            {
                visitor.digests.truncate(PER_POD - 1);
                visitor.digests.insert(0, held);
            }
        }
        if before.as_ref() != Some(&visitor.digests) {
            self.0.insert(&arrival.pod_uid, visitor);
        }
    }

    pub async fn commit(&self) {
        self.0.commit().await;
    }

    pub async fn pass(&self, pod_uid: &str) -> Option<String> {
        self.0.loaded().await;
        self.0.read(|all| Some(all.get(pod_uid)?.pass.clone()))
    }

    pub async fn identity(&self, token: &[u8]) -> Option<Identity> {
        self.0.loaded().await;
        let shown = digest(token);
        let holds = |visitor: &&Visitor| {
            visitor.digests.contains(&shown) || digest(visitor.pass.as_bytes()) == shown
        };
        self.0
            .read(|all| Some(all.values().find(holds)?.identity.clone()))
    }

    pub async fn identities(&self) -> Vec<Identity> {
        self.0.loaded().await;
        self.0
            .read(|all| all.values().map(|it| it.identity.clone()).collect())
    }

    /// The UIDs of their pods.
    pub async fn pods(&self) -> Vec<String> {
        self.0.loaded().await;
        self.0.read(|all| all.keys().cloned().collect())
    }

    pub fn clear(&self) {
        self.0.retain(|_, _| false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_that_a_server_signed_counts_as_issued() {
        let jwt = |alg: &str, iss: &str| {
            let parts = [
                format!(r#"{{"alg":"{alg}"}}"#),
                format!(r#"{{"iss":"{iss}"}}"#),
            ];
            parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join(".") + ".c2ln"
        };
        for (token, issued, made_up) in [
            (jwt("RS256", "https://kubernetes.default.svc"), true, false),
            (jwt("RS256", "openyurt"), true, false),
            (jwt("HS256", "openyurt"), false, true),
            (format!("{PASS}abc"), false, true),
            ("holdfast-offline-placeholder".into(), false, false),
        ] {
            let found = (is_issued(&token), is_made_up(token.as_bytes()));
            assert_eq!(found, (issued, made_up), "{token}");
        }
    }
}
