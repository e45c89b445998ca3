//! Obtains the tokens that kubelet got without the agent, or that were lost. The cache refetches
//! everything else by itself.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use super::Manager;
use super::audit::{Cause, Missing};
use crate::api::path::Resource;
use crate::api::status;
use crate::auth::Tokens;
use crate::needs::Need;
use crate::upstream::{Backoff, Credential, Outgoing};

/// A new pod's token is left to kubelet for at least half of this.
const FIRST_PAUSE: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// What kubelet asks for, and the server takes as leave to issue a token that outlives an outage.
const LIFETIME_SECONDS: u64 = 3607;
/// Requests that share a round trip. Their replies take some seconds on the slowest link.
const AT_ONCE: usize = 12;

struct Attempts {
    due: Instant,
    backoff: Backoff,
    tried: bool,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Repairs(BTreeMap<String, Attempts>);

impl Repairs {
    /// Removes the gaps that it closes, and says in the others why not. With `last_chance`, no token
    /// is left to kubelet any longer.
    pub async fn mend(&mut self, manager: &Manager, missing: &mut Vec<Missing>, last_chance: bool) {
        let mut earlier = std::mem::take(&mut self.0);
        // Tokens that are missed together are fetched together, and then share a commit.
        let first_due = Instant::now() + Backoff::new(FIRST_PAUSE).pause(LONGEST_PAUSE);
        let mut due = Vec::new();
        for item in missing.iter() {
            let Some(key) = key_of(item) else { continue };
            let mut attempts = earlier.remove(&key).unwrap_or_else(|| Attempts {
                due: first_due,
                backoff: Backoff::new(2 * FIRST_PAUSE),
                tried: false,
                refusal: None,
            });
            let is_due = attempts.due <= Instant::now() || (last_chance && !attempts.tried);
            if is_due && manager.upstream.link().serves(&Credential::Node) {
                attempts.due = Instant::now() + attempts.backoff.pause(LONGEST_PAUSE);
                attempts.tried = true;
                due.push((key.clone(), item));
            }
            self.0.insert(key, attempts);
        }
        let mut obtained = Vec::new();
        for batch in due.chunks(AT_ONCE) {
            let replies =
                join_all(batch.iter().map(|(_, item)| request_token(manager, item))).await;
            for ((key, item), reply) in batch.iter().zip(replies) {
                match (reply, self.0.get_mut(key)) {
                    (Ok(token), _) => {
                        self.0.remove(key);
                        obtained.push((item.need.clone(), token));
                    }
                    (Err(Some(refusal)), Some(attempts)) => attempts.refusal = Some(refusal),
                    (Err(_), _) => {}
                }
            }
        }
        missing.retain_mut(|item| {
            let Some(key) = key_of(item) else { return true };
            let attempts = self.0.get(&key);
            if let Some(refusal) = attempts.and_then(|attempts| attempts.refusal.clone()) {
                item.cause = Cause::Failed(refusal);
            }
            attempts.is_some()
        });
        let recording = obtained.into_iter().map(async |(need, token)| {
            if let Some(Need::Token {
                namespace,
                service_account,
                pod_uid,
                audience,
            }) = &need
            {
                let (auth, audiences) = (&manager.auth, Tokens::audiences(audience));
                auth.record_token(namespace, service_account, pod_uid, &audiences, token)
                    .await;
            }
        });
        join_all(recording).await;
    }
}

fn key_of(item: &Missing) -> Option<String> {
    item.need.as_ref().and_then(Tokens::key_of)
}

/// An error holds the server's refusal, if it gave one.
async fn request_token(manager: &Manager, item: &Missing) -> Result<String, Option<String>> {
    let (
        Some(Need::Token {
            namespace,
            service_account,
            pod_uid,
            audience,
        }),
        Some(pod),
    ) = (&item.need, item.pods.first())
    else {
        return Err(None);
    };
    let audiences = Tokens::audiences(audience);
    let request = json!({
        "kind": "TokenRequest", "apiVersion": "authentication.k8s.io/v1",
        "spec": {
            "audiences": audiences,
            "expirationSeconds": LIFETIME_SECONDS,
            "boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": crate::api::object::split_key(pod).1, "uid": pod_uid},
        },
    });
    let path = Resource::core("serviceaccounts").path(namespace, service_account) + "/token";
    let reply = manager
        .upstream
        .fetch(
            &Credential::Node,
            Outgoing::post(&path, request.to_string().into()),
        )
        .await
        .map_err(|_| None)?;
    crate::api::token::issued(&reply).ok_or_else(|| {
        Some(format!(
            "the API server answered {}",
            status::message(&reply)
        ))
    })
}
