//! TokenRequests, which offline are answered from the record.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use parking_lot::Mutex;
use serde_json::json;

use crate::api::body::Reply;
use crate::api::path::Target;
use crate::api::status;
use crate::api::token::TokenRequest;
use crate::auth::{self, Auth, PLACEHOLDER};
use crate::node::Token;
use crate::telemetry::text::timestamp;

const LOGGED_PLACEHOLDERS: usize = 256;

/// kubelet asks again once 80% of a token's lifetime has passed, which these make 30 s from now.
const CLAIMED_LIFETIME_SECONDS: u64 = 600;
const CLAIMED_REMAINDER: Duration = Duration::from_secs(150);

/// The token that a request asks for; `None` unless it is bound to a pod.
pub fn requested(account: &Target, body: &[u8]) -> Option<Token> {
    let TokenRequest { audiences, pod, .. } = TokenRequest::parse(body)?;
    pod.map(|pod| Token {
        namespace: account.namespace.clone(),
        service_account: account.name.clone(),
        pod_uid: pod.uid,
        audiences,
        pod_name: pod.name,
    })
}

/// Gives a pod the token that it last got by asking itself. Once that has expired, the pod is made to ask
/// again every few minutes, and so has a new one soon after the link returns.
pub fn repeat(account: &Target, request: &TokenRequest, token: &str) -> Reply {
    let real = auth::expiry_of(token.as_bytes())
        .and_then(|at| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(at)));
    let expiry = claimed_expiry().max(real.unwrap_or(SystemTime::UNIX_EPOCH));
    let spec =
        json!({"audiences": request.audiences, "expirationSeconds": CLAIMED_LIFETIME_SECONDS});
    let reply = json!({
        "kind": "TokenRequest", "apiVersion": "authentication.k8s.io/v1",
        "metadata": {"name": account.name, "namespace": account.namespace},
        "spec": spec, "status": {"token": token, "expirationTimestamp": timestamp(expiry)},
    });
    status::json_reply(StatusCode::CREATED, reply.to_string())
}

fn claimed_expiry() -> SystemTime {
    SystemTime::now().max(SystemTime::UNIX_EPOCH) + CLAIMED_REMAINDER
}

#[derive(Default)]
pub struct Replays {
    /// The pods that were last given a placeholder, so that each is logged once.
    placeholders: Mutex<VecDeque<String>>,
}

impl Replays {
    pub async fn reply(&self, auth: &Auth, token: &Token) -> Reply {
        let last = match auth.tokens.replay(&token.key()).await {
            None if token.audiences.is_empty() => auth.stand_in_token(&token.pod_uid).await,
            recorded => recorded,
        };
        let mut reply = token.request(CLAIMED_LIFETIME_SECONDS);
        reply["metadata"] = json!({"name": token.service_account, "namespace": token.namespace});
        reply["status"] = json!({
            "token": last.unwrap_or_else(|| self.placeholder(token)),
            "expirationTimestamp": timestamp(claimed_expiry()),
        });
        status::json_reply(StatusCode::CREATED, reply.to_string())
    }

    fn placeholder(&self, token: &Token) -> String {
        let mut logged = self.placeholders.lock();
        if !logged.contains(&token.pod_uid) {
            tracing::warn!(
                "no token is on record for pod {:?}/{:?}; it gets a placeholder that grants nothing until the link is back",
                token.namespace,
                token.pod_name
            );
            logged.truncate(LOGGED_PLACEHOLDERS);
            logged.push_front(token.pod_uid.clone());
        }
        PLACEHOLDER.into()
    }
}
