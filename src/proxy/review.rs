//! Forwards a review and keeps the verdict, which answers the same question offline.

use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Answer, Proxy, answer, forward};
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::path::Target;
use crate::api::request::Write;
use crate::api::review::Review;
use crate::api::status;
use crate::auth::{self, Caller, Question};
use crate::cache::Stale;
use crate::certs;
use crate::upstream::{Credential, Outgoing};

/// A verdict on somebody else lets that somebody in. If it was not asked for in this long before the
/// link went, the right may have been withdrawn unnoticed.
const DELEGATED_AGE: Duration = Duration::from_secs(24 * 3600);

pub async fn handle(
    proxy: &Proxy,
    caller: &Caller,
    write: &Write,
    kind: &str,
    mut request: Outgoing,
) -> Answer {
    let body = match request.small_body().await {
        Ok(body) => body.filter(|_| write.accepts_json),
        Err(cause) => return answer(status::unreadable_body(&cause)),
    };
    match body.and_then(|body| Review::parse(&write.target.resource.plural, &body)) {
        Some(review) => answer(ask(proxy, caller, &write.target, kind, &review, request).await),
        None => forward(&proxy.upstream, &caller.credential, request).await,
    }
}

async fn ask(
    proxy: &Proxy,
    caller: &Caller,
    target: &Target,
    kind: &str,
    review: &Review,
    mut request: Outgoing,
) -> Reply {
    // A SelfSubjectReview describes the caller's own token.
    let token = match (&caller.credential, &*target.resource.plural) {
        (Credential::Caller(own), "selfsubjectreviews") => auth::token_of(own),
        _ => review.token.as_deref().map(str::as_bytes),
    };
    let question = Question {
        identity: &caller.identity,
        path: &target.resource.path(&target.namespace, ""),
        content: &review.question,
        pod_uid: token.and_then(auth::pod_uid_in),
    };
    request.ask_for_json(&[MediaType::Full]);
    let reply = match forward::send(&proxy.upstream, &caller.credential, request).await {
        Ok(response) => match proxy.cache.client.buffer(caller, response).await {
            Ok(reply) => reply,
            Err(cause) => status::unavailable(&cause.to_string()),
        },
        Err(refusal) => refusal,
    };
    if proxy.means_offline(caller, reply.status()) {
        return recall(proxy, target, kind, review, &question)
            .await
            .unwrap_or(reply);
    }
    record(proxy, review, &question, &reply).await;
    reply
}

async fn record(proxy: &Proxy, review: &Review, question: &Question<'_>, reply: &Reply) {
    let verdicts = &proxy.auth.verdicts;
    if !proxy.cache.cluster.is_this_cluster().await {
        return;
    }
    if reply.status() == StatusCode::FORBIDDEN && proxy.is_refusal_true() {
        return verdicts.withdraw(question).await;
    }
    let reviewed: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    let (verdict, now) = (&reviewed["status"], proxy.auth.floor.last_heard());
    // Anyone who can reach the caller can have it review made-up tokens, which must push nothing out.
    let is_made_up = review.token.is_some()
        && verdict["authenticated"] != true
        && verdicts.last(question).await.is_none();
    if reply.status().is_success() && verdict.is_object() && !is_made_up {
        (verdicts.record(question, verdict.to_string(), now.unwrap_or(0))).await;
    }
}

async fn recall(
    proxy: &Proxy,
    target: &Target,
    kind: &str,
    review: &Review,
    question: &Question<'_>,
) -> Option<Reply> {
    let (auth, resource) = (&proxy.auth, &target.resource);
    proxy.cache.cluster.is_this_cluster().await.then_some(())?;
    let (verdict, given) = auth.verdicts.last(question).await?;
    let last_contact = auth.floor.last_heard().or(auth.floor.earlier_run().await);
    still_holds(kind, given, last_contact).then_some(())?;
    let mut verdict: Value = serde_json::from_str(&verdict).ok()?;
    if let Some(token) = &review.token
        && auth.has_expired(&certs::bearer(token)?).await
    {
        verdict = json!({"user": {}, "error": "this token has expired"});
    }
    let mut reviewed = json!({
        "kind": kind, "apiVersion": resource.api_version, "metadata": {}, "status": verdict,
    });
    if let Some(spec) = &review.spec {
        reviewed["spec"] = spec.clone();
    }
    let reply = status::json_reply(StatusCode::CREATED, reviewed.to_string());
    Some(
        Stale {
            confirmed: Some(given),
        }
        .mark(reply),
    )
}

fn still_holds(kind: &str, given: u64, last_contact: Option<u64>) -> bool {
    kind.starts_with("Self") || last_contact <= Some(given + DELEGATED_AGE.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_verdict_on_somebody_else_must_be_from_the_last_day_of_contact() {
        const DAY: u64 = 24 * 3600;
        for (kind, last_contact, holds) in [
            ("TokenReview", Some(DAY), true),
            ("TokenReview", Some(DAY + 1), false),
            ("SubjectAccessReview", Some(DAY + 1), false),
            ("SelfSubjectAccessReview", Some(30 * DAY), true),
        ] {
            assert_eq!(still_holds(kind, 0, last_contact), holds, "{kind}");
        }
    }
}
