//! An edge node's requests: finds out who is calling, and hands each to `writes` or `proxy`.

use std::sync::Arc;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::{StatusCode, Uri};

use crate::api::path::Path;
use crate::api::request::RequestInfo;
use crate::api::status;
use crate::auth::{self, Auth, Caller};
use crate::autonomy::Manager;
use crate::cache::{Cache, rights};
use crate::compat::yurthub;
use crate::local_api::LocalApi;
use crate::node::Node;
use crate::proxy::{Answer, Covered, Proxy, Uncovered, answer, collection, forward, payload};
use crate::render::{Reader, Renderer};
use crate::store::{Store, Tier};
use crate::upstream::{Credential, Outgoing, StartupTimeout, Upstream};
use crate::writes::{Row, Rule, Writes};

/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;

/// All that `--working-mode=cloud` leaves out, except in yurthub's place.
pub struct Edge {
    pub store: Store,
    pub cache: Arc<Cache>,
    pub node: Arc<Node>,
    pub renderer: Arc<Renderer>,
    pub manager: Arc<Manager>,
    pub upstream: Arc<Upstream>,
    pub auth: Arc<Auth>,
    pub writes: Writes,
    pub proxy: Proxy,
    pub local: Arc<LocalApi>,
}

impl Edge {
    pub(super) async fn for_node(
        &self,
        info: RequestInfo,
        mut head: Parts,
        body: Incoming,
    ) -> Answer {
        let row = self.writes.classify(&head.method, &info);
        let reader = Reader {
            caller: Caller::node(),
            name: Reader::name_in(&head),
        };
        if row.is_some_and(Row::renews_lease) || reader.is_kubelet() {
            self.manager.clients.kubelet_called();
            self.node.bypass.kubelet_called();
        }
        let lists_pods = collection(&info).is_some_and(|asked| asked.resource.is("", "pods"));
        if lists_pods && reader.is_kubelet() {
            Box::pin(self.node.address_is_current()).await;
        }
        let Some(row) = row else {
            let request = Outgoing::new(head, payload(body));
            return self.dispatch(&reader, &info, request).await;
        };
        let mut body = match Limited::new(body, MAX_BODY_BYTES).collect().await {
            Ok(body) => body.to_bytes(),
            Err(cause) if cause.is::<LengthLimitError>() => {
                return answer(status::too_large("the request's body is over 3 MiB"));
            }
            Err(cause) => return answer(status::unreadable_body(&cause)),
        };
        if row.rule == Rule::StoredNode {
            body = Box::pin(self.manager.add_heartbeat(&mut head, body)).await;
        }
        let mut reply = Box::pin(self.writes.handle(row, &info, head, body)).await;
        if let RequestInfo::Write(write) = &info {
            reply = self.renderer.object(&reader, &write.target, reply).await;
        }
        answer(reply)
    }

    pub(super) async fn for_bearer(
        &self,
        authorization: HeaderValue,
        info: RequestInfo,
        head: Parts,
        body: Incoming,
    ) -> Answer {
        let reads = matches!(
            info,
            RequestInfo::Get(_) | RequestInfo::List(_) | RequestInfo::Watch(_)
        );
        self.cache.startup.released(Tier::Boot).await;
        let made_up = auth::token_of(&authorization).is_some_and(yurthub::is_made_up);
        let mut caller = if made_up {
            None
        } else if reads || matches!(info, RequestInfo::Write(_)) {
            self.auth.identify(&authorization).await
        } else {
            self.auth.recognise(&authorization).await
        };
        if caller.is_none() && (made_up || !self.upstream.link().is_up()) {
            caller = self.provisional_caller(&authorization).await;
        }
        if made_up && caller.is_none() {
            return answer(status::unauthorized(
                "this token was made up during an outage; kubelet replaces it once the link is up",
            ));
        }
        let request = Outgoing::new(head, payload(body));
        let Some(caller) = caller else {
            if reads && !self.upstream.link().is_up() {
                // Clients exit at a 401, so one is given only where the server surely would.
                return answer(match self.auth.has_expired(&authorization).await {
                    true => status::unauthorized("this token has expired"),
                    false => status::unavailable(
                        "the API server cannot be reached, and has not vouched for this token on this node",
                    ),
                });
            }
            let reason = match reads {
                true => Some("the API server does not say whose its token is"),
                false => info.uncovered(),
            };
            let (client, uri) = (Reader::name_in(&request.head), request.head.uri.clone());
            let credential = Credential::Caller(authorization);
            let answer = Box::pin(forward(&self.upstream, &credential, request)).await;
            if let Some(reason) = reason {
                Box::pin(self.note_uncovered(
                    &client,
                    &credential,
                    &uri,
                    reason,
                    succeeded(&answer),
                ))
                .await;
            }
            return answer;
        };
        let mut from_server = reads;
        if let RequestInfo::Write(write) = &info {
            // What is only passed through may come from a pod or an extension, whose 401 means nothing.
            from_server = write.target.subresource != "proxy";
        }
        let name = Reader::name_in(&request.head);
        let caller = rights::interned(&self.cache, caller);
        let reader = Reader { caller, name };
        let answer = self.dispatch(&reader, &info, request).await;
        let is_covered =
            (answer.response()).is_some_and(|it| it.extensions().get::<Covered>().is_some());
        if let (RequestInfo::Write(write), false) = (&info, is_covered) {
            self.manager
                .writers
                .wrote(&reader.caller.identity, &write.target);
        }
        let refused = (answer.response()).is_some_and(|it| it.status() == StatusCode::UNAUTHORIZED);
        if refused && from_server && !reader.caller.supplied_by_agent {
            self.auth.revoke(&authorization).await;
        }
        answer
    }

    /// A pod that was taken over from yurthub, as long as the API server cannot be asked about it.
    async fn provisional_caller(&self, authorization: &HeaderValue) -> Option<Caller> {
        let caller = self.auth.provisional_caller(authorization).await?;
        let online = self
            .upstream
            .is_online(&caller.credential, StartupTimeout::Boot);
        (!online.await).then_some(caller)
    }

    /// If a request works, and for some reason will not offline, the operator is told.
    async fn dispatch(&self, reader: &Reader, info: &RequestInfo, request: Outgoing) -> Answer {
        let (method, uri) = (request.head.method.clone(), request.head.uri.clone());
        let answer = self.proxy.handle(reader, info, request).await;
        let credential = &reader.caller.credential;
        let code = answer.response().map(|it| it.status());
        let uncovered = answer
            .response()
            .and_then(|it| it.extensions().get().copied());
        if let Some(Uncovered(reason)) = uncovered {
            Box::pin(self.note_uncovered(
                &reader.name,
                credential,
                &uri,
                reason,
                succeeded(&answer),
            ))
            .await;
        }
        if code == Some(StatusCode::SERVICE_UNAVAILABLE) && !self.upstream.link().is_up() {
            let subject = Path::subject(uri.path());
            // Clients go on without their events.
            if let Some(pod_uid) = pod_uid_of(credential).filter(|_| !subject.starts_with("events"))
            {
                self.manager
                    .clients
                    .got_no_answer(pod_uid, &format!("{method} {subject}"));
            }
        }
        answer
    }

    async fn note_uncovered(
        &self,
        client: &str,
        credential: &Credential,
        uri: &Uri,
        reason: &str,
        worked: bool,
    ) {
        if worked {
            let (subject, pod_uid) = (Path::subject(uri.path()), pod_uid_of(credential));
            (self
                .manager
                .clients
                .not_covered(client, pod_uid.as_deref(), &subject, reason))
            .await;
        }
    }
}

fn succeeded(answer: &Answer) -> bool {
    answer.response().is_some_and(|it| it.status().is_success())
}

/// The pod that a token is bound to. The server must have accepted the token.
fn pod_uid_of(credential: &Credential) -> Option<String> {
    match credential {
        Credential::Caller(header) => auth::pod_uid_in(auth::token_of(header)?),
        Credential::Node => None,
    }
}
