//! Which identity each bearer token has, according to the API server. Only digests are kept.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::join;
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

use super::{Identity, NodePods, digest, jwt};
use crate::store::{PersistentMap, Share, Store, Tier};
use crate::upstream::{Credential, Outgoing, StartupTimeout, Upstream};

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
const REVIEW: &[u8] = br#"{"kind":"SelfSubjectReview","apiVersion":"authentication.k8s.io/v1"}"#;
/// Extras under this prefix describe the token, and differ from one rotation to the next.
const TOKEN_FACTS: &str = "authentication.kubernetes.io/";

/// How many tokens are remembered for one holder, and in all. The oldest go first.
const PER_HOLDER: usize = 8;
const IN_ALL: usize = 2048;
/// The API server takes a token for this long after its expiry.
const LEEWAY_SECONDS: u64 = 60;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bearer {
    identity: Identity,
    /// The pod that the token is bound to, and whether that runs on this node.
    pod_uid: Option<String>,
    local: bool,
    /// In seconds since 1970, if the token says.
    expiry: Option<u64>,
    order: u64,
    #[serde(skip)]
    learnt: Option<Instant>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl UserInfo {
    fn of_review(review: &[u8]) -> Option<Self> {
        let review: serde_json::Value = serde_json::from_slice(review).ok()?;
        Self::deserialize(&review["status"]["userInfo"])
            .ok()
            .filter(|user| !user.username.is_empty())
    }

    fn fact(&self, name: &str) -> Option<&str> {
        let values = self.extra.get(&format!("{TOKEN_FACTS}{name}"))?;
        values.first().map(String::as_str)
    }

    fn into_identity(mut self) -> Identity {
        self.groups.sort();
        self.extra.retain(|name, _| !name.starts_with(TOKEN_FACTS));
        let digest = digest(&serde_json::to_vec(&self).unwrap_or_default());
        Identity::User {
            name: self.username.into(),
            digest: digest.into(),
        }
    }
}

pub fn token_of(authorization: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = authorization.as_bytes().split_at_checked("Bearer ".len())?;
    (scheme.eq_ignore_ascii_case(b"Bearer ") && !token.is_empty()).then_some(token)
}

pub struct Authenticator {
    /// All of them, in the bulk file, since pods can present new tokens without end.
    all: Arc<PersistentMap<Bearer>>,
    /// Those of this node's pods once more, in the boot file with the tokens themselves.
    local: Arc<PersistentMap<Bearer>>,
    store: Store,
    upstream: Arc<Upstream>,
    node: String,
}

impl Authenticator {
    pub fn start(store: &Store, upstream: Arc<Upstream>, node: &str) -> Self {
        Self {
            all: PersistentMap::start(store, Tier::Bulk, "bearers"),
            local: PersistentMap::start(store, Tier::Boot, "localBearers"),
            store: store.clone(),
            upstream,
            node: node.into(),
        }
    }

    /// The first that `look` finds. It waits for the bulk file only if the boot file has none.
    async fn find<T>(&self, look: impl Fn(&HashMap<String, Bearer>) -> Option<T>) -> Option<T> {
        for register in [&self.local, &self.all] {
            register.loaded().await;
            if let Some(found) = register.read(&look) {
                return Some(found);
            }
        }
        None
    }

    async fn bearer(&self, token: &[u8]) -> Option<Bearer> {
        let key = digest(token);
        self.find(|entries| entries.get(&key).cloned()).await
    }

    pub async fn known(&self, authorization: &HeaderValue) -> Option<Identity> {
        Some(self.bearer(token_of(authorization)?).await?.identity)
    }

    /// Whether the token is bound to a pod of this node.
    pub async fn is_local(&self, token: &[u8]) -> bool {
        self.bearer(token).await.is_some_and(|bearer| bearer.local)
    }

    /// Whether any token of this user has been presented.
    pub async fn has_user(&self, user: &str) -> bool {
        let is_users = |bearer: &Bearer| bearer.identity.user() == Some(user);
        let found = self.find(|entries| entries.values().any(is_users).then_some(()));
        found.await.is_some()
    }

    pub async fn identities(&self) -> HashSet<Identity> {
        let mut identities = HashSet::new();
        for register in [&self.local, &self.all] {
            register.loaded().await;
            register
                .read(|entries| identities.extend(entries.values().map(|it| it.identity.clone())));
        }
        identities
    }

    /// Asks the server, and notes its answer for the next [commit](Self::commit).
    pub async fn review(&self, authorization: &HeaderValue) -> Option<Identity> {
        let token = token_of(authorization)?;
        let credential = Credential::Caller(authorization.clone());
        let online = self.upstream.is_online(&credential, StartupTimeout::Full);
        online.await.then_some(())?;
        let request = Outgoing::post(REVIEWS, Bytes::from_static(REVIEW));
        let reply = self.upstream.fetch(&credential, request).await.ok()?;
        let user = UserInfo::of_review(reply.body()).filter(|_| reply.status().is_success())?;

        let bearer = Bearer {
            pod_uid: user.fact("pod-uid").map(String::from),
            local: user.fact("node-name") == Some(&self.node),
            identity: user.into_identity(),
            expiry: None,
            order: 0,
            learnt: None,
        };
        let identity = bearer.identity.clone();
        self.remember(token, bearer);
        Some(identity)
    }

    /// For a token that the server has issued to the same pod as an earlier one, and then failed to
    /// review. Otherwise that pod would have nothing offline.
    pub async fn succeed(&self, earlier: &str, token: &str) {
        if self.bearer(token.as_bytes()).await.is_none()
            && let Some(bearer) = self.bearer(earlier.as_bytes()).await
        {
            self.remember(token.as_bytes(), bearer);
        }
    }

    fn remember(&self, token: &[u8], mut bearer: Bearer) {
        let order = |bearer: &Bearer| bearer.order;
        let newest =
            [&self.local, &self.all].map(|it| it.read(|all| all.values().map(order).max()));
        bearer.order = newest[0].max(newest[1]).map_or(0, |order| order + 1);
        (bearer.learnt, bearer.expiry) = (Some(Instant::now()), jwt::expiry(token));
        let local = bearer.local.then_some(&self.local);
        for register in [&self.all].into_iter().chain(local) {
            register.insert(&digest(token), bearer.clone());
            register.keep_newest(PER_HOLDER, order, |other| {
                other.identity == bearer.identity && other.pod_uid == bearer.pod_uid
            });
        }
        self.all.keep_newest(IN_ALL, order, |other| !other.local);
    }

    pub async fn commit(&self) {
        join(self.local.commit(), self.all.commit()).await;
    }

    /// The same for a token that a pod has brought, at the expense of its user.
    pub async fn commit_for(&self, user: &str) {
        self.commit_to(&self.store.share(user)).await;
    }

    pub async fn commit_to(&self, share: &Arc<Share>) {
        join(self.local.commit_for(share), self.all.commit_for(share)).await;
    }

    /// Returns once a power cut would not bring it back.
    pub async fn forget(&self, authorization: &HeaderValue) {
        let Some(refused) = token_of(authorization).map(digest) else {
            return;
        };
        for register in [&self.local, &self.all] {
            if register.read(|entries| entries.contains_key(&refused)) {
                register.retain(|key, _| key != refused);
                register.commit_exempt().await;
            }
        }
    }

    /// Drops the tokens of pods that have left, and any other that had expired by `now` and whose
    /// digest is not `held`. Returns the users of the former.
    pub async fn retain(
        &self,
        pods: &NodePods,
        held: &HashSet<String>,
        now: Option<u64>,
    ) -> HashSet<String> {
        self.local.loaded().await;
        self.all.loaded().await;
        self.recognise_local(pods);
        let mut departed = HashSet::new();
        for register in [&self.local, &self.all] {
            let mut dropped = false;
            register.retain(|key, bearer| {
                let stays = match &bearer.pod_uid {
                    Some(uid) if bearer.local => pods.may_hold(uid, bearer.learnt),
                    _ => {
                        held.contains(key)
                            || bearer.expiry.is_none_or(|expiry| !has_passed(expiry, now))
                    }
                };
                if bearer.local && !stays {
                    departed.extend(bearer.identity.user().map(String::from));
                }
                dropped |= !stays;
                stays
            });
            if dropped {
                register.commit().await;
            }
        }
        self.local.commit().await;
        departed
    }

    /// Older servers do not say which node a token's pod is on.
    fn recognise_local(&self, pods: &NodePods) {
        let mut missing = Vec::new();
        self.all.read(|entries| {
            for (key, bearer) in entries {
                if (bearer.pod_uid.as_ref()).is_some_and(|uid| pods.present.contains(uid))
                    && !self.local.read(|local| local.contains_key(key))
                {
                    missing.push((key.clone(), bearer.clone()));
                }
            }
        });
        for (key, mut bearer) in missing {
            bearer.local = true;
            self.all.insert(&key, bearer.clone());
            self.local.insert(&key, bearer);
        }
    }

    pub fn clear(&self) {
        self.local.retain(|_, _| false);
        self.all.retain(|_, _| false);
    }
}

/// Whether the API server would refuse a token with this expiry at that time.
pub fn has_passed(expiry: u64, now: Option<u64>) -> bool {
    now.is_some_and(|now| expiry.saturating_add(LEEWAY_SECONDS) < now)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn identity(user: serde_json::Value) -> Identity {
        let review = json!({"status": {"userInfo": user}}).to_string();
        UserInfo::of_review(review.as_bytes())
            .unwrap()
            .into_identity()
    }

    #[test]
    fn an_identity_survives_rotation_and_nothing_that_changes_its_rights() {
        let rotated = |groups: [&str; 2], id: &str| {
            let extra = json!({"authentication.kubernetes.io/credential-id": [id]});
            identity(json!({"username": "a", "uid": "1", "groups": groups, "extra": extra}))
        };
        let first = rotated(["x", "y"], "1");
        assert_eq!(first, rotated(["y", "x"], "2"));
        for other in [
            json!({"username": "b", "uid": "1", "groups": ["x", "y"]}),
            json!({"username": "a", "uid": "2", "groups": ["x", "y"]}),
            json!({"username": "a", "uid": "1", "groups": ["x"]}),
            json!({"username": "a", "uid": "1", "groups": ["x", "y"], "extra": {"scopes": ["read"]}}),
        ] {
            assert_ne!(first, identity(other));
        }
    }
}
