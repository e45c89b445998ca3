//! Finds out as whom a request may go, and hands it on.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};

use super::Role;
use super::client::{Answering, Client, Handler};
use super::limits::Limits;
use crate::api::body::Reply;
use crate::api::object::mentions;
use crate::api::request::RequestInfo;
use crate::api::{path, status};
use crate::auth::PeerAuthenticator;
use crate::host::secret::{self, Secret};
use crate::proxy::{Answer, answer, collection, forward, payload, strip_hop_headers};
use crate::upstream::{Count, Credential, Outgoing, RequestLabels, RequestMetrics, Upstream};

pub struct Router {
    pub upstream: Arc<Upstream>,
    pub peers: Arc<PeerAuthenticator>,
    pub role: Role,
    pub requests: RequestMetrics,
    pub limits: Arc<Limits>,
}

impl Handler for Router {
    fn handle(self: Arc<Self>, request: Request<Incoming>, client: Arc<Client>) -> Answering {
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let secret = take_secret(&mut head);
            let authorization = own_credentials(&head);
            self.identify(&client, authorization.as_ref()).await;
            let routing = self.route(authorization.clone(), secret, head, body, &client);
            let answer = routing.await;
            // A new token has been reviewed meanwhile.
            self.identify(&client, authorization.as_ref()).await;
            answer
        })
    }
}

impl Router {
    /// Anyone can make up tokens, so only one that is known gets its identity's share.
    async fn identify(&self, client: &Client, token: Option<&HeaderValue>) {
        let account = client.account.as_ref().filter(|it| !it.is_identified());
        let (Some(account), Some(token)) = (account, token) else {
            return;
        };
        match self.role.edge() {
            Some(edge) => {
                if let Some(caller) = edge.auth.recognise(token).await {
                    account.identify(caller.identity);
                }
            }
            None => account.identify(token),
        }
    }

    /// Whether a request with no credentials may go as the node.
    async fn lend(&self, client: &Client, secret: Option<HeaderValue>) -> Result<(), Reply> {
        let Some(ends) = &client.ends else {
            return Err(status::unauthorized(
                "the listener for pods needs a bearer token",
            ));
        };
        let peer = ends.peer(secret).await.map_err(|cause| {
            status::unavailable(&format!("cannot tell who is calling: {cause}"))
        })?;
        let peer = peer.filter(|_| ends.is_loopback());
        let lent = self.peers.check(peer.as_ref());
        lent.map_err(|reason| status::unauthorized(&(reason + &secret::hint())))
    }

    async fn route(
        &self,
        authorization: Option<HeaderValue>,
        secret: Option<HeaderValue>,
        mut head: Parts,
        body: Incoming,
        client: &Client,
    ) -> Answer {
        // The API server answers this to anyone, and it is what the watchdog asks.
        if head.method == Method::OPTIONS && head.uri == "*" {
            return answer(Response::default());
        }
        // In HTTP/2 the server would reset the stream, which looks like a broken link.
        if !path::is_well_escaped(head.uri.path()) {
            return answer(status::bad_request("the path has a broken % escape"));
        }
        if let Role::Waiting(_) = self.role {
            return answer(status::unavailable(
                "this node has not joined a cluster yet",
            ));
        }
        if authorization.is_none()
            && let Err(refusal) = Box::pin(self.lend(client, secret)).await
        {
            return answer(refusal);
        }
        strip_hop_headers(&mut head.headers);
        let info = RequestInfo::parse(&head);
        let open = match self.is_for_shared_view(&info) {
            true => Count::OpenShared,
            false => Count::Open,
        };
        let counted =
            (self.requests).begin(RequestLabels::of(&head), authorization.is_none(), open);
        let answer = self.hand_on(authorization, info, head, body).await;
        answer.map(|response| response.map(|body| counted.reply(body)))
    }

    fn is_for_shared_view(&self, info: &RequestInfo) -> bool {
        let asked = self.role.edge().zip(collection(info));
        asked.is_some_and(|(edge, asked)| edge.cache.is_shared_resource(&asked.resource))
    }

    async fn hand_on(
        &self,
        authorization: Option<HeaderValue>,
        info: RequestInfo,
        head: Parts,
        body: Incoming,
    ) -> Answer {
        match (self.role.edge(), authorization) {
            (Some(edge), Some(authorization)) => {
                Box::pin(edge.for_bearer(authorization, info, head, body)).await
            }
            (Some(edge), None) => Box::pin(edge.for_node(info, head, body)).await,
            (None, authorization) => {
                let credential = authorization.map_or(Credential::Node, Credential::Caller);
                let request = Outgoing::new(head, payload(body));
                match Box::pin(forward(&self.upstream, &credential, request)).await {
                    Answer::Response(response) if matches!(info, RequestInfo::Watch(_)) => {
                        Answer::Watch(response)
                    }
                    other => other,
                }
            }
        }
    }
}

/// kubelet's secret is for the agent, and never leaves the node.
pub fn take_secret(head: &mut Parts) -> Option<HeaderValue> {
    let offered = Secret::is_offered_in(head.headers.get(AUTHORIZATION)?.as_bytes());
    offered.then(|| head.headers.remove(AUTHORIZATION))?
}

/// What a request presents in its own name, whether or not it is any good. Such a request never
/// travels with the node's certificate, which the server would prefer.
fn own_credentials(head: &Parts) -> Option<HeaderValue> {
    let carries_token = |it: &HeaderValue| mentions(it.as_bytes(), "bearer.authorization.k8s.io");
    let mut protocols = head.headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let mut authorization = match head.headers.get(AUTHORIZATION) {
        // Copied, since it may be kept, and a slice would keep the connection's whole buffer.
        Some(own) => HeaderValue::from_bytes(own.as_bytes()).unwrap_or_else(|_| own.clone()),
        None if protocols.any(carries_token) => HeaderValue::from_static(""),
        None => return None,
    };
    authorization.set_sensitive(true);
    Some(authorization)
}
