//! Forwards a review and keeps the verdict, which answers the same question offline.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::header::CONTENT_LENGTH;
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
use crate::upstream::{Credential, Outgoing, Payload};

/// A larger review is only forwarded.
const MAX_BODY_BYTES: u64 = 16 << 10;
/// A verdict on somebody else lets that somebody in. If it was not asked for in this long before the
/// link went, the right may have been withdrawn unnoticed.
const DELEGATED_AGE: Duration = Duration::from_secs(24 * 3600);

pub async fn handle(
    proxy: &Proxy,
    caller: &Caller,
    write: &Write,
    mut request: Outgoing,
) -> Answer {
    let length = request.head.headers.get(CONTENT_LENGTH);
    let length: Option<u64> = length.and_then(|it| it.to_str().ok()?.parse().ok());
    let is_small = length.is_some_and(|bytes| bytes <= MAX_BODY_BYTES);
    let mut review = None;
    if write.accepts_json
        && is_small
        && let Payload::Stream(body) = &mut request.payload
    {
        let body = match body.collect().await {
            Ok(body) => body.to_bytes(),
            Err(cause) => return answer(status::unreadable_body(&cause)),
        };
        review = Review::parse(&write.target.resource.plural, &body);
        request.payload = Payload::Whole(body);
    }
    match review {
        Some(review) => answer(ask(proxy, caller, &write.target, &review, request).await),
        None => forward(&proxy.upstream, &caller.credential, request).await,
    }
}

async fn ask(
    proxy: &Proxy,
    caller: &Caller,
    target: &Target,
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
    let is_offline = match reply.status() {
        StatusCode::UNAUTHORIZED => caller.supplied_by_agent,
        StatusCode::SERVICE_UNAVAILABLE => !proxy.upstream.link().serves(&caller.credential),
        _ => false,
    };
    if is_offline {
        return recall(proxy, target, review, &question)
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
    // A server that has just started forbids falsely.
    if reply.status() == StatusCode::FORBIDDEN && !proxy.upstream.recheck_readiness().is_zero() {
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
    review: &Review,
    question: &Question<'_>,
) -> Option<Reply> {
    let (auth, resource) = (&proxy.auth, &target.resource);
    proxy.cache.cluster.is_this_cluster().await.then_some(())?;
    let (verdict, given) = auth.verdicts.last(question).await?;
    let last_contact = auth.floor.last_heard().or(auth.floor.earlier_run().await);
    if !resource.plural.starts_with("self") && last_contact > Some(given + DELEGATED_AGE.as_secs())
    {
        return None;
    }
    let mut verdict: Value = serde_json::from_str(&verdict).ok()?;
    if let Some(token) = &review.token
        && auth.has_expired(&certs::bearer(token)?).await
    {
        verdict = json!({"user": {}, "error": "this token has expired"});
    }
    let mut reviewed = json!({
        "kind": kind_of(&resource.plural)?, "apiVersion": resource.api_version, "metadata": {}, "status": verdict,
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

fn kind_of(plural: &str) -> Option<&'static str> {
    const KINDS: [&str; 6] = [
        "TokenReview",
        "SelfSubjectReview",
        "SubjectAccessReview",
        "LocalSubjectAccessReview",
        "SelfSubjectAccessReview",
        "SelfSubjectRulesReview",
    ];
    let singular = plural.strip_suffix('s')?;
    KINDS
        .into_iter()
        .find(|kind| kind.eq_ignore_ascii_case(singular))
}
