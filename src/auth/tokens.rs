//! The last token that the API server issued for each pod and audience, to kubelet or to the pod itself.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{NodePods, digest};
use crate::api::token::TokenRequest;
use crate::store::{PersistentMap, Share, Store, Tier};

/// A pod that has this many gets no more by asking itself.
const PER_POD: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    pod_uid: String,
    token: String,
    /// Handed out again offline, perhaps past its expiry.
    replayed: bool,
    #[serde(skip)]
    learnt: Option<Instant>,
}

pub struct Tokens(Arc<PersistentMap<Issued>>);

impl Tokens {
    pub(super) fn start(store: &Store) -> Self {
        Self(PersistentMap::start(store, Tier::Boot, "tokens"))
    }

    /// Names one token of one pod.
    pub fn key(
        namespace: &str,
        service_account: &str,
        pod_uid: &str,
        audiences: &[String],
    ) -> String {
        serde_json::json!([pod_uid, namespace, service_account, audiences]).to_string()
    }

    /// Names one that the pod has asked for itself.
    pub fn requested_key(
        namespace: &str,
        service_account: &str,
        pod_uid: &str,
        request: &TokenRequest,
    ) -> String {
        serde_json::json!([
            pod_uid,
            namespace,
            service_account,
            request.audiences,
            request.bound_to
        ])
        .to_string()
    }

    /// What kubelet asks for, given the audience in a pod's spec.
    pub fn audiences(audience: &str) -> Vec<String> {
        Vec::from_iter((!audience.is_empty()).then(|| audience.into()))
    }

    /// Returns once the token is on flash, since a pod is about to mount it.
    pub(super) async fn record(&self, key: &str, pod_uid: &str, token: String) {
        self.0.loaded().await;
        self.note(key, pod_uid, token);
        self.commit().await;
    }

    pub(super) fn note(&self, key: &str, pod_uid: &str, token: String) {
        let issued = Issued {
            pod_uid: pod_uid.into(),
            token,
            replayed: false,
            learnt: Some(Instant::now()),
        };
        self.0.insert(key, issued);
    }

    pub(super) async fn commit(&self) {
        self.0.commit().await;
    }

    pub(super) async fn commit_for(&self, share: &Arc<Share>) {
        self.0.commit_for(share).await;
    }

    pub(super) async fn has_room(&self, key: &str, pod_uid: &str) -> bool {
        self.has(key).await || self.select(|_, it| it.pod_uid == pod_uid).await.len() < PER_POD
    }

    pub(super) fn digests(&self) -> HashSet<String> {
        self.0
            .read(|all| all.values().map(|it| digest(it.token.as_bytes())).collect())
    }

    /// The tokens whose key and entry are `wanted`.
    async fn select(&self, wanted: impl Fn(&str, &Issued) -> bool) -> Vec<String> {
        self.0.loaded().await;
        self.0.read(|entries| {
            let held = entries.iter().filter(|(key, issued)| wanted(key, issued));
            held.map(|(_, issued)| issued.token.clone()).collect()
        })
    }

    /// Those that a pod holds for the API server.
    pub(super) async fn of_pod(&self, pod_uid: &str) -> Vec<String> {
        self.select(|key, issued| issued.pod_uid == pod_uid && key.ends_with(",[]]"))
            .await
    }

    /// Those of a service account that pods hold for the API server.
    pub(super) async fn of_account(&self, namespace: &str, name: &str) -> Vec<String> {
        self.select(|key, Issued { pod_uid, .. }| {
            key == Self::key(namespace, name, pod_uid, &[])
                || key == Self::requested_key(namespace, name, pod_uid, &TokenRequest::default())
        })
        .await
    }

    pub(super) async fn has_pod(&self, pod_uid: &str) -> bool {
        self.0.loaded().await;
        self.0
            .read(|entries| entries.values().any(|issued| issued.pod_uid == pod_uid))
    }

    pub async fn has(&self, key: &str) -> bool {
        self.0.loaded().await;
        self.0.read(|entries| entries.contains_key(key))
    }

    /// Like [`Tokens::has`], but for one that is still on its way to flash it waits.
    pub async fn has_stored(&self, key: &str) -> bool {
        let has = self.has(key).await;
        if has {
            self.commit().await;
        }
        has
    }

    pub(super) async fn last(&self, key: &str) -> Option<String> {
        self.0.loaded().await;
        self.0.read(|entries| Some(entries.get(key)?.token.clone()))
    }

    pub async fn replay(&self, key: &str) -> Option<String> {
        self.0.loaded().await;
        let mut issued = self.0.read(|entries| entries.get(key).cloned())?;
        if !issued.replayed {
            issued.replayed = true;
            self.0.insert(key, issued.clone());
        }
        Some(issued.token)
    }

    pub(super) async fn was_replayed(&self, token: &[u8]) -> bool {
        self.any_is(token, |issued| issued.replayed).await
    }

    pub(super) async fn holds(&self, token: &[u8]) -> bool {
        self.any_is(token, |_| true).await
    }

    async fn any_is(&self, token: &[u8], among: fn(&Issued) -> bool) -> bool {
        self.0.loaded().await;
        // Digests are compared, so that timing tells a caller nothing about another's token.
        let wanted = digest(token);
        let matches = |issued: &Issued| {
            among(issued)
                && issued.token.len() == token.len()
                && digest(issued.token.as_bytes()) == wanted
        };
        self.0.read(|entries| entries.values().any(matches))
    }

    pub(super) async fn retain(&self, pods: &NodePods) {
        self.0.loaded().await;
        self.0
            .retain(|_, issued| pods.may_hold(&issued.pod_uid, issued.learnt));
        self.0.commit().await;
    }

    pub(super) fn clear(&self) {
        self.0.retain(|_, _| false);
    }
}
