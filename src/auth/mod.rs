//! Who is calling.

mod authenticator;
mod authorizer;
mod floor;
mod jwt;
mod peers;
mod provisional;
mod review;
mod tokens;
mod verdicts;
mod write_rights;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

pub use authenticator::token_of;
pub use authorizer::{Access, Right, Verb};
pub use floor::ClockFloor;
pub use jwt::{expiry as expiry_of, parts as jwt_parts, pod_uid as pod_uid_in};
pub use peers::{AllowedPeer, PeerAuthenticator};
pub use provisional::{ProvisionalPod, is_stand_in};
pub use review::Attributes;
pub use tokens::Tokens;
pub use verdicts::{Question, Verdicts};
pub use write_rights::{Need, WriteRight, WriteRights};

use crate::certs;
use crate::store::{Share, Store};
use crate::upstream::{Credential, Upstream};
use authenticator::Authenticator;
use authorizer::Authorizer;
use provisional::ProvisionalIdentities;

/// Grants nothing anywhere, and lets a pod start.
pub const PLACEHOLDER: &str = "holdfast-offline-placeholder";
const SERVICE_ACCOUNT: &str = "system:serviceaccount:";

/// Whose answers are whose. Two requests share stored data only if this is equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Identity {
    /// The kubeconfig's.
    #[default]
    Node,
    /// A token's, as the API server reported it. The digest covers all that authorizers look at.
    User { name: Arc<str>, digest: Arc<str> },
}

impl Identity {
    /// The user name, unless it is the node's.
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::Node => None,
            Self::User { name, .. } => Some(name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub identity: Identity,
    pub credential: Credential,
    /// The agent itself supplied the credential, so a 401 for it means offline, not intruder.
    pub supplied_by_agent: bool,
}

pub static NODE: Caller = Caller {
    identity: Identity::Node,
    credential: Credential::Node,
    supplied_by_agent: true,
};

impl Caller {
    pub fn node() -> Self {
        NODE.clone()
    }

    /// The pod that its token is bound to.
    pub fn pod_uid(&self) -> Option<String> {
        match &self.credential {
            Credential::Caller(header) => jwt::pod_uid(token_of(header)?),
            Credential::Node => None,
        }
    }
}

/// The pods of this node, by UID.
pub struct NodePods {
    pub present: HashSet<String>,
    /// Those that were present at the last count and are no longer.
    pub departed: HashSet<String>,
}

impl NodePods {
    /// A pod's token can arrive just before the pod does.
    const ARRIVAL: Duration = Duration::from_secs(60);

    fn may_hold(&self, pod_uid: &str, learnt: Option<Instant>) -> bool {
        let arriving = learnt.is_some_and(|learnt| learnt.elapsed() < Self::ARRIVAL);
        self.present.contains(pod_uid) || (arriving && !self.departed.contains(pod_uid))
    }
}

pub struct Auth {
    pub tokens: Tokens,
    pub grants: Authorizer,
    pub verdicts: Verdicts,
    pub write_rights: WriteRights,
    pub floor: ClockFloor,
    authenticator: Authenticator,
    provisional: ProvisionalIdentities,
}

impl Auth {
    pub fn start(store: &Store, upstream: Arc<Upstream>, node: &str) -> Self {
        Self {
            tokens: Tokens::start(store),
            grants: Authorizer::start(store, upstream.clone()),
            verdicts: Verdicts::start(store),
            write_rights: WriteRights::start(store),
            floor: ClockFloor::new(upstream.clone()),
            authenticator: Authenticator::start(store, upstream, node),
            provisional: ProvisionalIdentities::start(store),
        }
    }

    /// The caller behind a header that has been seen before.
    pub async fn recognise(&self, authorization: &HeaderValue) -> Option<Caller> {
        let identity = self.authenticator.known(authorization).await?;
        if self.has_expired(authorization).await {
            // After a reboot the floor may be lower.
            self.revoke(authorization).await;
            return None;
        }
        Some(self.caller(identity, authorization).await)
    }

    /// Whether a token has expired by the clock's floor. One that a pod of this node has, or last asked for,
    /// never has, since offline it can get no other.
    pub async fn has_expired(&self, authorization: &HeaderValue) -> bool {
        let Some(token) = token_of(authorization) else {
            return false;
        };
        let Some(expiry) = jwt::expiry(token) else {
            return false;
        };
        if !authenticator::has_passed(expiry, self.floor.now().await)
            || self.authenticator.is_local(token).await
            || self.tokens.holds(token).await
        {
            return false;
        }
        match jwt::pod_uid(token) {
            Some(pod_uid) => !self.tokens.has_pod(&pod_uid).await,
            None => true,
        }
    }

    /// A caller in whose name the agent can ask about an identity's data: the node, or one of its pods.
    pub async fn caller_of(&self, identity: &Identity) -> Option<Caller> {
        if *identity == Identity::Node {
            return Some(Caller::node());
        }
        for token in self.recorded(identity).await {
            if let Some(caller) = self.recognise(&certs::bearer(&token)?).await
                && caller.identity == *identity
            {
                return Some(caller);
            }
        }
        None
    }

    /// Those that some known token has, and provisional ones.
    pub async fn identities(&self) -> HashSet<Identity> {
        let mut identities = self.authenticator.identities().await;
        identities.extend(self.provisional.identities().await);
        identities
    }

    /// The caller behind a header, asking the API server if it is new.
    pub async fn identify(&self, authorization: &HeaderValue) -> Option<Caller> {
        if let Some(caller) = self.recognise(authorization).await {
            return Some(caller);
        }
        let identity = self.authenticator.review(authorization).await?;
        // Those that were recorded before their service account called.
        let recorded = self.recorded(&identity).await;
        let learnt = Box::pin(join_all(recorded.iter().map(|token| self.introduce(token)))).await;
        match identity.user() {
            Some(user) if !learnt.contains(&true) => self.authenticator.commit_for(user).await,
            _ => self.authenticator.commit().await,
        }
        Some(self.caller(identity, authorization).await)
    }

    /// Keeps a newly issued token for a boot without the cloud, and learns whose it is, since the
    /// link may go before its pod first presents it.
    pub async fn record_token(
        &self,
        namespace: &str,
        service_account: &str,
        pod_uid: &str,
        audiences: &[String],
        token: String,
    ) {
        let user = account_user(namespace, service_account);
        // A token for another audience is no good to the API server. And most service accounts
        // never call, so they are not worth the request until they do.
        let key = Tokens::key(namespace, service_account, pod_uid, audiences);
        let calls = audiences.is_empty() && self.authenticator.has_user(&user).await;
        if calls {
            self.introduce(&token).await;
            if let Some(earlier) = self.tokens.last(&key).await {
                self.authenticator.succeed(&earlier, &token).await;
            }
        }
        self.tokens.record(&key, pod_uid, token).await;
        if calls {
            self.authenticator.commit().await;
        }
    }

    /// The same for a token that a pod has asked for itself, as a network plugin does for its program
    /// on the host. A pod can ask without end, so this is at the expense of its share.
    pub async fn record_requested(
        &self,
        key: &str,
        pod_uid: &str,
        token: String,
        is_for_server: bool,
        share: &Arc<Share>,
    ) {
        if !share.is_ample() || !self.tokens.has_room(key, pod_uid).await {
            return;
        }
        if is_for_server && self.introduce(&token).await {
            self.authenticator.commit_to(share).await;
        }
        self.tokens.note(key, pod_uid, token);
        self.tokens.commit_for(share).await;
    }

    /// The tokens on record for an identity's service account.
    async fn recorded(&self, identity: &Identity) -> Vec<String> {
        let user = identity.user().unwrap_or_default();
        match (user.strip_prefix(SERVICE_ACCOUNT)).and_then(|account| account.split_once(':')) {
            Some((namespace, name)) => self.tokens.of_account(namespace, name).await,
            None => Vec::new(),
        }
    }

    /// Returns whether the token was new, and the server has said whose it is.
    async fn introduce(&self, token: &str) -> bool {
        let Some(authorization) = certs::bearer(token) else {
            return false;
        };
        self.authenticator.known(&authorization).await.is_none()
            && self.authenticator.review(&authorization).await.is_some()
    }

    /// Gives pods provisional identities, and records those of their tokens that an API server
    /// issued. Returns how many of those were new.
    pub async fn add_provisional(
        &self,
        pods: impl Iterator<Item = &ProvisionalPod>,
        is_issued: fn(&str) -> bool,
    ) -> usize {
        let mut recovered = 0;
        for pod in pods {
            self.provisional.add(pod).await;
            let (namespace, account) = (&pod.namespace, &pod.service_account);
            for (audience, token) in &pod.tokens {
                let audiences = Tokens::audiences(audience);
                let key = Tokens::key(namespace, account, &pod.pod_uid, &audiences);
                if is_issued(token) && !self.tokens.has(&key).await {
                    self.tokens.note(&key, &pod.pod_uid, token.clone());
                    recovered += 1;
                }
            }
        }
        self.tokens.commit().await;
        self.provisional.commit().await;
        recovered
    }

    /// The provisional identity behind a header, for use while the API server cannot be asked.
    pub async fn provisional_caller(&self, authorization: &HeaderValue) -> Option<Caller> {
        Some(Caller {
            identity: self.provisional.identity(token_of(authorization)?).await?,
            // A reflector may outlast the outage, and must not take an invented token upstream.
            credential: Credential::Caller(certs::bearer(PLACEHOLDER)?),
            supplied_by_agent: false,
        })
    }

    /// What stands in for the token of a provisional pod that has no real one.
    pub async fn stand_in_token(&self, pod_uid: &str) -> Option<String> {
        self.provisional.stand_in(pod_uid).await
    }

    /// From now on only the API server says who a pod is. Returns whether that is a change.
    pub async fn end_provisional(&self) -> bool {
        let pods = self.provisional.end().await;
        // The link may go again before a pod has presented its token.
        for pod_uid in &pods {
            for token in self.tokens.of_pod(pod_uid).await {
                self.introduce(&token).await;
            }
        }
        self.authenticator.commit().await;
        !pods.is_empty()
    }

    /// The API server has refused this header, so it must not work offline either.
    pub async fn revoke(&self, authorization: &HeaderValue) {
        self.authenticator.forget(authorization).await;
    }

    /// Drops the tokens of pods that have left, and returns their users. Others go when they expire.
    pub async fn retain(&self, pods: &NodePods) -> HashSet<String> {
        self.tokens.retain(pods).await;
        self.verdicts.retain(pods).await;
        self.write_rights.retain(pods).await;
        let now = self.floor.now().await;
        self.authenticator
            .retain(pods, &self.tokens.digests(), now)
            .await
    }

    pub fn clear(&self) {
        self.tokens.clear();
        self.grants.clear();
        self.verdicts.clear();
        self.write_rights.clear();
        self.authenticator.clear();
        self.provisional.clear();
    }

    async fn caller(&self, identity: Identity, authorization: &HeaderValue) -> Caller {
        let supplied_by_agent = match token_of(authorization) {
            Some(token) => self.tokens.was_replayed(token).await,
            None => false,
        };
        Caller {
            identity,
            credential: Credential::Caller(authorization.clone()),
            supplied_by_agent,
        }
    }
}

/// The name by which the API server knows a service account.
pub fn account_user(namespace: &str, name: &str) -> String {
    format!("{SERVICE_ACCOUNT}{namespace}:{name}")
}

/// SHA-256, in base64.
fn digest(bytes: &[u8]) -> String {
    use base64::Engine;
    base64::engine::general_purpose::STANDARD_NO_PAD
        .encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
