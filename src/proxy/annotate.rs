//! A pod's patch of this Node's annotations, as a network plugin makes when the box has a new address.
//! Offline it is journaled, if the server last let that service account patch the Node's status.

use hyper::header::CONTENT_TYPE;
use hyper::{Method, StatusCode};

use super::{Answer, Proxy, answer};
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::request::Write;
use crate::api::status;
use crate::auth::{Attributes, Caller, NODE, Question};
use crate::cache::write;
use crate::node::Owned;
use crate::upstream::Outgoing;
use crate::writes::{StatusPatch, is_allowed_to_a_pod};

const ALLOWED: &str = "true";

pub async fn handle(
    proxy: &Proxy,
    caller: &Caller,
    write: &Write,
    mut request: Outgoing,
) -> Answer {
    let body = match request.small_body().await {
        Ok(body) => body,
        Err(cause) => return answer(status::unreadable_body(&cause)),
    };
    let content_type = request.head.headers.get(CONTENT_TYPE);
    let patch = (content_type.zip(body)).and_then(|(kind, body)| StatusPatch::parse(kind, &body));
    let (journal, verdicts) = (&proxy.node.journal, &proxy.auth.verdicts);
    if proxy.upstream.link().serves(&caller.credential) {
        journal.await_replay(&caller.identity).await;
    }
    if write.accepts_json {
        request.ask_for_json(&[MediaType::Full]);
    }
    let sent = proxy.write(caller, write, request).await;
    match sent.response().map(|response| response.status()) {
        Some(code) if code.is_success() && proxy.cache.cluster.is_this_cluster().await => {
            journal
                .overtaken(&patch.map(|it| it.fields()).unwrap_or_default())
                .await;
            let now = proxy.auth.floor.last_heard().unwrap_or(0);
            verdicts
                .record(
                    &Question::may_patch_node(&caller.identity),
                    ALLOWED.into(),
                    now,
                )
                .await;
            return once_stored(proxy, caller, write, sent).await;
        }
        Some(StatusCode::FORBIDDEN) if proxy.is_refusal_true() => {
            verdicts
                .withdraw(&Question::may_patch_node(&caller.identity))
                .await;
        }
        Some(code) if write.accepts_json && proxy.means_offline(caller, code) => {
            return take(proxy, caller, patch).await.unwrap_or(sent);
        }
        _ => {}
    }
    sent
}

/// The journal starts from the node's copy, so that must not be older than this write either.
async fn once_stored(proxy: &Proxy, caller: &Caller, write: &Write, sent: Answer) -> Answer {
    match sent {
        Answer::Response(response) if write.accepts_json => {
            match proxy.cache.client.buffer(caller, response).await {
                Ok(reply) => {
                    write::written(&proxy.cache, &NODE, write, &Method::PATCH, &reply).await;
                    answer(reply)
                }
                Err(cause) => answer(status::unavailable(&format!("{cause}; the write was made"))),
            }
        }
        other => other,
    }
}

/// After the caller was refused anything: rights mostly go together.
pub async fn recheck(proxy: &Proxy, caller: &Caller) {
    let (verdicts, right) = (
        &proxy.auth.verdicts,
        Question::may_patch_node(&caller.identity),
    );
    if verdicts.last(&right).await.is_some() && proxy.is_refusal_true() {
        let patch =
            Attributes::of_object("patch", &Resource::nodes(), "", &proxy.node.name, "status");
        if patch.are_allowed(&proxy.upstream, caller).await != Ok(true) {
            verdicts.withdraw(&right).await;
        }
    }
}

async fn take(proxy: &Proxy, caller: &Caller, patch: Option<StatusPatch>) -> Option<Answer> {
    let (node, identity) = (&proxy.node, &caller.identity);
    proxy
        .auth
        .verdicts
        .last(&Question::may_patch_node(&caller.identity))
        .await?;
    // The replay needs a token, and the node can get one only for its own pods.
    node.pods
        .has_account(identity.user()?)
        .await
        .then_some(())?;
    let shown = node.journal.shown(Owned::Node).await?;
    let wanted = patch?.applied_if_not_to_status(&shown)?;
    is_allowed_to_a_pod(&shown, &wanted).then_some(())?;
    (node.journal.record(identity, Owned::Node, &shown, &wanted)).await?;
    Some(answer(status::json_reply(
        StatusCode::OK,
        wanted.to_string(),
    )))
}
