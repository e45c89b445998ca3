//! Which identity each bearer token has, according to the API server. Only digests are kept.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

use super::{Identity, Residents, digest};
use crate::store::{Register, Store, Tier};
use crate::uplink::{Credential, Outgoing, Patience, Uplink};

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
const REVIEW: &[u8] = br#"{"kind":"SelfSubjectReview","apiVersion":"authentication.k8s.io/v1"}"#;
/// Extras under this prefix describe the token, and differ from one rotation to the next.
const TOKEN_FACTS: &str = "authentication.kubernetes.io/";

/// How many tokens are remembered for one holder, and in all. The oldest go first.
const PER_HOLDER: usize = 8;
const IN_ALL: usize = 2048;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bearer {
    identity: Identity,
    /// The pod that the token is bound to, and whether that runs on this node.
    pod_uid: Option<String>,
    local: bool,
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
        self.extra
            .get(&format!("{TOKEN_FACTS}{name}"))?
            .first()
            .map(String::as_str)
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
    scheme
        .eq_ignore_ascii_case(b"Bearer ")
        .then_some(token)
        .filter(|token| !token.is_empty())
}

pub struct Bearers {
    register: Arc<Register<Bearer>>,
    uplink: Arc<Uplink>,
    node: String,
}

impl Bearers {
    pub fn start(store: &Store, uplink: Arc<Uplink>, node: &str) -> Self {
        Self {
            register: Register::start(store, Tier::Bulk, "bearers"),
            uplink,
            node: node.into(),
        }
    }

    pub async fn known(&self, authorization: &HeaderValue) -> Option<Identity> {
        let key = digest(token_of(authorization)?);
        self.register.loaded().await;
        self.register
            .read(|entries| entries.get(&key).map(|bearer| bearer.identity.clone()))
    }

    /// Whether any token of this user has been presented.
    pub async fn has_user(&self, user: &str) -> bool {
        let is_users = |bearer: &Bearer| matches!(&bearer.identity, Identity::User { name, .. } if **name == *user);
        self.register.loaded().await;
        self.register.read(|entries| entries.values().any(is_users))
    }

    pub async fn review(&self, authorization: &HeaderValue) -> Option<Identity> {
        let key = digest(token_of(authorization)?);
        let credential = Credential::Caller(authorization.clone());
        self.uplink
            .is_online(&credential, Patience::Full)
            .await
            .then_some(())?;
        let reply = self
            .uplink
            .fetch(
                &credential,
                Outgoing::post(REVIEWS, Bytes::from_static(REVIEW)),
            )
            .await
            .ok()?;
        let user = UserInfo::of_review(reply.body()).filter(|_| reply.status().is_success())?;

        let bearer = Bearer {
            pod_uid: user.fact("pod-uid").map(String::from),
            local: user.fact("node-name") == Some(&self.node),
            identity: user.into_identity(),
            order: 0,
            learnt: None,
        };
        let identity = bearer.identity.clone();
        self.remember(&key, bearer).await;
        Some(identity)
    }

    /// For a token that the server has issued to the same pod as an earlier one, and then failed to
    /// review. Otherwise that pod would have nothing offline.
    pub async fn succeed(&self, earlier: &str, token: &str) {
        let [earlier, key] = [earlier, token].map(|token| digest(token.as_bytes()));
        let bearer = self.register.read(|entries| {
            let unknown = !entries.contains_key(&key);
            entries.get(&earlier).filter(|_| unknown).cloned()
        });
        if let Some(bearer) = bearer {
            self.remember(&key, bearer).await;
        }
    }

    async fn remember(&self, key: &str, mut bearer: Bearer) {
        let newest = |entries: &BTreeMap<_, Bearer>| entries.values().map(|it| it.order).max();
        bearer.order = self.register.read(newest).map_or(0, |order| order + 1);
        bearer.learnt = Some(Instant::now());
        self.register.insert(key, bearer.clone());
        let order = |bearer: &Bearer| bearer.order;
        self.register.keep_newest(PER_HOLDER, order, |other| {
            other.identity == bearer.identity && other.pod_uid == bearer.pod_uid
        });
        self.register
            .keep_newest(IN_ALL, order, |other| !other.local);
        self.register.commit().await;
    }

    pub fn forget(&self, authorization: &HeaderValue) {
        let refused = token_of(authorization).map(digest);
        self.register
            .retain(|key, _| refused.as_deref() != Some(key));
    }

    pub async fn retain(&self, residents: &Residents) {
        self.register.loaded().await;
        self.register.retain(|_, bearer| match &bearer.pod_uid {
            Some(uid) if bearer.local => residents.may_hold(uid, bearer.learnt),
            _ => true,
        });
        self.register.commit().await;
    }

    pub fn clear(&self) {
        self.register.retain(|_, _| false);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn identity(user: serde_json::Value) -> Identity {
        UserInfo::of_review(json!({"status": {"userInfo": user}}).to_string().as_bytes())
            .unwrap()
            .into_identity()
    }

    #[test]
    fn an_identity_survives_rotation_and_nothing_that_changes_its_rights() {
        let token = |id: &str| json!({"authentication.kubernetes.io/credential-id": [id]});
        let first = identity(
            json!({"username": "a", "uid": "1", "groups": ["x", "y"], "extra": token("1")}),
        );
        assert_eq!(
            first,
            identity(
                json!({"username": "a", "uid": "1", "groups": ["y", "x"], "extra": token("2")})
            )
        );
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
