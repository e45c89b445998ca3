//! Who is calling.

mod bearers;
mod grants;
mod lending;
mod tokens;
mod visitors;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

pub use grants::{Question, Verb};
pub use lending::{Borrower, Lending};
pub use tokens::Tokens;
pub use visitors::Arrival;

use crate::certs;
use crate::store::Store;
use crate::uplink::{Credential, Uplink};
use bearers::Bearers;
use grants::Grants;
use visitors::Visitors;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub identity: Identity,
    pub credential: Credential,
    /// The agent itself supplied the credential, so a 401 for it means offline, not intruder.
    pub vouched: bool,
}

impl Caller {
    pub fn node() -> Self {
        Self {
            identity: Identity::Node,
            credential: Credential::Node,
            vouched: true,
        }
    }
}

/// The pods of this node, by UID.
pub struct Residents {
    pub present: BTreeSet<String>,
    /// Those that were present at the last count and are no longer.
    pub departed: BTreeSet<String>,
}

impl Residents {
    /// A pod's token can arrive just before the pod does.
    const ARRIVAL: Duration = Duration::from_secs(60);

    fn may_hold(&self, pod_uid: &str, learnt: Option<Instant>) -> bool {
        let arriving = learnt.is_some_and(|learnt| learnt.elapsed() < Self::ARRIVAL);
        self.present.contains(pod_uid) || (arriving && !self.departed.contains(pod_uid))
    }
}

pub struct Access {
    pub tokens: Tokens,
    pub grants: Grants,
    bearers: Bearers,
    visitors: Visitors,
}

impl Access {
    pub fn start(store: &Store, uplink: Arc<Uplink>, node: &str) -> Self {
        Self {
            tokens: Tokens::start(store),
            grants: Grants::start(store, uplink.clone()),
            bearers: Bearers::start(store, uplink, node),
            visitors: Visitors::start(store),
        }
    }

    pub async fn knows(&self, authorization: &HeaderValue) -> bool {
        self.bearers.known(authorization).await.is_some()
    }

    /// The caller behind a header that has been seen before.
    pub async fn recognise(&self, authorization: &HeaderValue) -> Option<Caller> {
        let identity = self.bearers.known(authorization).await?;
        Some(self.caller(identity, authorization).await)
    }

    /// The caller behind a header, asking the API server if it is new.
    pub async fn identify(&self, authorization: &HeaderValue) -> Option<Caller> {
        if let Some(caller) = self.recognise(authorization).await {
            return Some(caller);
        }
        let identity = self.bearers.review(authorization).await?;
        Box::pin(self.introduce_recorded(&identity)).await;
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
        if audiences.is_empty() && self.bearers.has_user(&user).await {
            self.introduce(&token).await;
            if let Some(earlier) = self.tokens.last(&key).await {
                self.bearers.succeed(&earlier, &token).await;
            }
        }
        self.tokens.record(&key, pod_uid, token).await;
    }

    /// Catches up on the tokens that were recorded before their service account called.
    async fn introduce_recorded(&self, identity: &Identity) {
        if let Identity::User { name, .. } = identity
            && let Some(account) = name.strip_prefix(SERVICE_ACCOUNT)
            && let Some((namespace, service_account)) = account.split_once(':')
        {
            let recorded = self.tokens.of_account(namespace, service_account).await;
            join_all(recorded.iter().map(|token| self.introduce(token))).await;
        }
    }

    async fn introduce(&self, token: &str) {
        if let Some(authorization) = certs::bearer(token)
            && self.bearers.known(&authorization).await.is_none()
        {
            self.bearers.review(&authorization).await;
        }
    }

    /// Takes over the pods of an import, and the real tokens that they hold. Returns how many
    /// of those were new.
    pub async fn admit(&self, arrivals: impl Iterator<Item = &Arrival>) -> usize {
        let mut recovered = 0;
        for pod in arrivals {
            self.visitors.admit(pod).await;
            for (audience, token) in &pod.tokens {
                let audiences = Tokens::audiences(audience);
                let key = Tokens::key(
                    &pod.namespace,
                    &pod.service_account,
                    &pod.pod_uid,
                    &audiences,
                );
                if visitors::is_issued(token) && !self.tokens.has(&key).await {
                    self.tokens.note(&key, &pod.pod_uid, token.clone());
                    recovered += 1;
                }
            }
        }
        self.tokens.commit().await;
        self.visitors.commit().await;
        recovered
    }

    /// The imported pod behind a header, for use while the API server cannot be asked.
    pub async fn visitor(&self, authorization: &HeaderValue) -> Option<Caller> {
        Some(Caller {
            identity: self
                .visitors
                .identity(bearers::token_of(authorization)?)
                .await?,
            // A follower may outlast the outage, and must not take an invented token upstream.
            credential: Credential::Caller(certs::bearer(PLACEHOLDER)?),
            vouched: false,
        })
    }

    /// What stands in for the token of an imported pod that has no real one.
    pub async fn pass(&self, pod_uid: &str) -> Option<String> {
        self.visitors.pass(pod_uid).await
    }

    /// From now on only the API server says who a pod is. Returns whether that is a change.
    pub async fn end_visits(&self) -> bool {
        let pods = self.visitors.pods().await;
        self.visitors.clear();
        self.visitors.commit().await;
        // The link may go again before a pod has presented its token.
        for pod_uid in &pods {
            for token in self.tokens.of_pod(pod_uid).await {
                self.introduce(&token).await;
            }
        }
        !pods.is_empty()
    }

    /// The API server has refused this header, so it must not work offline either.
    pub fn revoke(&self, authorization: &HeaderValue) {
        self.bearers.forget(authorization);
    }

    /// Drops the tokens of pods that have left.
    pub async fn retain(&self, residents: &Residents) {
        self.tokens.retain(residents).await;
        self.bearers.retain(residents).await;
    }

    pub fn clear(&self) {
        self.tokens.clear();
        self.grants.clear();
        self.bearers.clear();
        self.visitors.clear();
    }

    async fn caller(&self, identity: Identity, authorization: &HeaderValue) -> Caller {
        let vouched = match bearers::token_of(authorization) {
            Some(token) => self.tokens.was_replayed(token).await,
            None => false,
        };
        Caller {
            identity,
            credential: Credential::Caller(authorization.clone()),
            vouched,
        }
    }
}

/// The name by which the API server knows a service account.
pub fn account_user(namespace: &str, name: &str) -> String {
    format!("{SERVICE_ACCOUNT}{namespace}:{name}")
}

/// Whether the header holds a token that was invented offline, and is not to leave the node.
pub fn is_made_up(authorization: &HeaderValue) -> bool {
    bearers::token_of(authorization).is_some_and(visitors::is_made_up)
}

/// SHA-256, in base64.
fn digest(bytes: &[u8]) -> String {
    use base64::Engine;
    base64::engine::general_purpose::STANDARD_NO_PAD
        .encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
