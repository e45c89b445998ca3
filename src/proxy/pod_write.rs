//! Forwards a write of a caller with a token that has a rule. What the server allows is noted, and if it
//! cannot be reached, the rule answers.

use hyper::header::CONTENT_TYPE;
use hyper::{Method, StatusCode};

use super::plan::NEVER_STORED;
use super::{Answer, Covered, Proxy, Uncovered, answer, forward};
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::path::Target;
use crate::api::request::RequestInfo;
use crate::api::{protobuf, status};
use crate::auth::WriteRight;
use crate::cache::write::may_be_changed_by;
use crate::render::Reader;
use crate::upstream::Outgoing;
use crate::writes::Rule;
use crate::writes::pods::{LeaseRequest, PodWrite};

/// A larger write is only forwarded.
const MAX_BODY_BYTES: u64 = 256 << 10;

pub async fn handle(
    proxy: &Proxy,
    reader: &Reader,
    info: &RequestInfo,
    (rule, target): (Rule, &Target),
    mut outgoing: Outgoing,
) -> Answer {
    let (caller, writes, method) = (&reader.caller, &proxy.writes, outgoing.head.method.clone());
    let mut request = PodWrite {
        rule,
        reader,
        right: WriteRight::new(&caller.identity, &method, target),
        method,
        content_type: outgoing.head.headers.get(CONTENT_TYPE).cloned(),
        body: match outgoing.body_up_to(MAX_BODY_BYTES).await {
            Ok(body) => body,
            Err(cause) => return answer(status::unreadable_body(&cause)),
        },
    };
    let accepts_json = match info {
        RequestInfo::Write(write) => write.accepts_json,
        RequestInfo::Get(get) => get.media_types[0] == MediaType::Full,
        _ => false,
    };
    request.body.take_if(|_| !accepts_json);
    if proxy.upstream.link().serves(&caller.credential) {
        writes.await_replay(&request).await;
    }
    let needs_reply = accepts_json && matches!(rule, Rule::Journaled | Rule::LastToken);
    if needs_reply {
        outgoing.ask_for_json(&[MediaType::Full]);
    }
    let lease = lease_request(proxy, &request)
        .await
        .filter(|_| accepts_json);
    let sent = match (&lease, info) {
        (Some(lease), _) => {
            match Box::pin(keep_lease(proxy, &request.right, lease, outgoing)).await {
                Ok(servers) => servers,
                Err(local) => return local,
            }
        }
        (None, RequestInfo::Write(write)) if may_be_changed_by(write) => {
            Box::pin(proxy.write(caller, write, outgoing)).await
        }
        _ => Box::pin(forward(&proxy.upstream, &caller.credential, outgoing)).await,
    };
    let Answer::Response(mut response) = sent else {
        return sent;
    };
    let code = response.status();
    if proxy.means_offline(caller, code) {
        return Box::pin(writes.answer(&request))
            .await
            .map_or(Answer::Response(response), covered);
    }
    if code == StatusCode::FORBIDDEN && proxy.is_refusal_true() {
        (proxy
            .auth
            .write_rights
            .take_verdicts(&[(&request.right, Some(false))]))
        .await;
    }
    if request.method == Method::GET {
        if lease.is_none() {
            response.extensions_mut().insert(Uncovered(NEVER_STORED));
        }
        return Answer::Response(response);
    }

    if (needs_reply && code.is_success())
        || (rule == Rule::AlreadyExists && code == StatusCode::CONFLICT)
    {
        let reply = match proxy.cache.client.buffer(caller, response).await {
            Ok(reply) => reply,
            Err(cause) => {
                return answer(status::unavailable(&format!(
                    "{cause}; the write may or may not have been made"
                )));
            }
        };
        let is_covered = Box::pin(writes.record(&request, code, Some(&reply))).await;
        return if is_covered {
            covered(reply)
        } else {
            answer(reply)
        };
    }
    if Box::pin(writes.record(&request, code, None)).await {
        response.extensions_mut().insert(Covered);
    }
    Answer::Response(response)
}

fn covered(mut reply: Reply) -> Answer {
    reply.extensions_mut().insert(Covered);
    answer(reply)
}

/// `None` unless it is for a Lease, and from a pod that may keep that offline.
async fn lease_request(proxy: &Proxy, request: &PodWrite<'_>) -> Option<LeaseRequest> {
    (request.rule == Rule::LocalLease).then_some(())?;
    let pod = proxy
        .writes
        .calling_pod(request)
        .await
        .filter(|pod| pod.has_offline_leases)?;
    let update = match request.method {
        Method::GET => None,
        _ => Some(
            protobuf::written_object(request.body.as_ref()?)
                .filter(|it| it["metadata"].is_object())?,
        ),
    };
    Some(LeaseRequest {
        caller: request.reader.caller.clone(),
        pod,
        target: request.target().clone(),
        update,
    })
}

/// An error is the answer that is given in place of the server's.
async fn keep_lease(
    proxy: &Proxy,
    right: &WriteRight,
    lease: &LeaseRequest,
    outgoing: Outgoing,
) -> Result<Answer, Answer> {
    let (leases, rights) = (&proxy.writes.leases, &proxy.auth.write_rights);
    // The reply to an update shows all that a get would, and a leader may never have needed one.
    let update = WriteRight::new(&right.identity, &Method::PUT, &right.target);
    let may_keep = rights.has(&update).await && proxy.node.is_of_this_cluster().await;
    let refusal = match leases.ask(lease, outgoing, may_keep).await {
        Some(reply) if !may_keep || !proxy.means_offline(&lease.caller, reply.status()) => {
            return Ok(answer(reply));
        }
        Some(refusal) => refusal,
        None => status::unavailable("the API server's answer is overdue"),
    };
    Err(covered(leases.answer(lease).await.unwrap_or(refusal)))
}
