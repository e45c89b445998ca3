//! TokenRequests: recorded online, and answered from the record offline.

use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Writes, is_unheard};
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::object::Object;
use crate::api::status;
use crate::api::token::{BoundPod, TokenRequest, issued};
use crate::auth::{PLACEHOLDER, Tokens};
use crate::telemetry::text::timestamp;
use crate::upstream::{Outgoing, Patience};

const LOGGED_PLACEHOLDERS: usize = 256;

/// kubelet asks again once 80% of a token's lifetime has passed, which these make 30 s from now.
const CLAIMED_LIFETIME_SECONDS: u64 = 600;
const CLAIMED_REMAINDER: Duration = Duration::from_secs(150);

impl Writes {
    pub(super) async fn token(
        &self,
        namespace: &str,
        service_account: &str,
        mut request: Outgoing,
        body: &[u8],
    ) -> Reply {
        let Some(TokenRequest {
            audiences,
            pod: Some(pod),
        }) = TokenRequest::parse(body)
        else {
            let refusal = |cause: crate::upstream::UpstreamError| {
                status::unavailable(&format!(
                    "{cause}, and only tokens that are bound to a pod are kept"
                ))
            };
            return self
                .send(request, Patience::Full)
                .await
                .unwrap_or_else(refusal);
        };
        let tokens = &self.auth.tokens;
        let key = Tokens::key(namespace, service_account, &pod.uid, &audiences);
        let on_record = tokens.has(&key).await;
        request.ask_for_json(&[MediaType::Full]);

        let refusal = match self
            .send(
                request,
                if on_record {
                    Patience::Brief
                } else {
                    Patience::Full
                },
            )
            .await
        {
            Ok(reply) if reply.status().is_success() => {
                if let Some(token) = issued(&reply) {
                    self.auth
                        .record_token(namespace, service_account, &pod.uid, &audiences, token)
                        .await;
                }
                return reply;
            }
            // A server that is recovering must not stop a boot.
            Ok(reply) if on_record && is_unheard(reply.status()) => reply,
            // A ready one will soon give a real token, which is worth the wait.
            Ok(reply)
                if status::is_no_answer(reply.status())
                    && self.upstream.recheck_readiness().is_zero() =>
            {
                reply
            }
            Ok(reply) => return reply,
            Err(cause) => {
                status::unavailable(&format!("{cause}, and the pod is not one of this node's"))
            }
        };
        let resident = self.local_pod(namespace, &pod.name).await;
        if !resident.is_some_and(|stored| {
            Object::parse(stored.body()).is_ok_and(|stored| stored.metadata.uid == pod.uid)
        }) {
            return refusal;
        }
        let token = match tokens.replay(&key).await {
            None if audiences.is_empty() => self.auth.stand_in_token(&pod.uid).await,
            recorded => recorded,
        };
        let token = token.unwrap_or_else(|| self.placeholder(namespace, &pod));
        status::json_reply(
            StatusCode::CREATED,
            token_reply(namespace, service_account, &pod, &audiences, &token).to_string(),
        )
    }

    fn placeholder(&self, namespace: &str, pod: &BoundPod) -> String {
        let mut logged = self.placeholders.lock();
        if !logged.contains(&pod.uid) {
            tracing::warn!(
                "no token is on record for pod {namespace:?}/{:?}; it gets a placeholder that grants nothing until the link is back",
                pod.name
            );
            logged.truncate(LOGGED_PLACEHOLDERS);
            logged.push_front(pod.uid.clone());
        }
        PLACEHOLDER.into()
    }
}

fn token_reply(
    namespace: &str,
    service_account: &str,
    pod: &BoundPod,
    audiences: &[String],
    token: &str,
) -> Value {
    let expiry = SystemTime::now().max(SystemTime::UNIX_EPOCH) + CLAIMED_REMAINDER;
    json!({
        "kind": "TokenRequest", "apiVersion": "authentication.k8s.io/v1",
        "metadata": {"name": service_account, "namespace": namespace},
        "spec": {
            "audiences": audiences,
            "expirationSeconds": CLAIMED_LIFETIME_SECONDS,
            "boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": pod.name, "uid": pod.uid},
        },
        "status": {"token": token, "expirationTimestamp": timestamp(expiry)},
    })
}
