//! Finds out as whom a request may go, and hands it on.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};

use super::Role;
use super::allowance::Party;
use super::connection::{Answer, Client, Handler};
use super::forward::{self, answer, forward, payload};
use super::limits::Requests;
use crate::access::Lending;
use crate::api::call::{Call, List, Watch};
use crate::api::{path, status};
use crate::uplink::{Count, Credential, Outgoing, Tally, Topic, Uplink};

pub struct Proxy {
    pub uplink: Arc<Uplink>,
    pub lending: Arc<Lending>,
    pub role: Role,
    pub requests: Tally,
    pub limits: Requests,
}

impl Handler for Proxy {
    async fn handle(&self, request: Request<Incoming>, client: &Client) -> Answer {
        let (head, body) = request.into_parts();
        let authorization = own_credentials(&head);
        let party = match (&authorization, self.role.edge()) {
            (None, _) if client.is_node(&self.lending) => {
                return self.route(None, head, body, client).await;
            }
            // Anyone can make up tokens, so only one that is known has a share of its own.
            (Some(token), Some(edge)) if edge.knows(token).await => self.limits.party_of(token),
            (Some(token), None) => self.limits.party_of(token),
            _ => Party::Address(client.address()),
        };
        let admitted = match self.limits.admit(party, &head) {
            Ok(admitted) => admitted,
            Err(excess) => return Answer::Response(self.limits.refuse(party, excess)),
        };
        let answer = self.route(authorization, head, body, client).await;
        answer.map(|response| self.limits.deliver(admitted, response))
    }
}

impl Proxy {
    async fn route(
        &self,
        authorization: Option<HeaderValue>,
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
        if authorization.is_none() {
            let Client::Plain(ends) = client else {
                return answer(status::unauthorized(
                    "the listener for pods needs a bearer token",
                ));
            };
            if let Err(reason) = self.lending.check(ends.peer()) {
                return answer(status::unauthorized(&reason));
            }
        }
        forward::strip_hop_headers(&mut head.headers);
        let call = Call::parse(&head);
        let open = match self.is_for_shared_view(&call) {
            true => Count::OpenShared,
            false => Count::Open,
        };
        let counted = (self.requests).begin(Topic::of(&head), authorization.is_none(), open);
        let answer = self.hand_on(authorization, call, head, body).await;
        answer.map(|response| response.map(|body| counted.reply(body)))
    }

    fn is_for_shared_view(&self, call: &Call) -> bool {
        let (Call::List(List { collection, .. }) | Call::Watch(Watch { collection, .. })) = call
        else {
            return false;
        };
        let edge = self.role.edge();
        edge.is_some_and(|edge| edge.replica.is_shared_resource(&collection.resource))
    }

    async fn hand_on(
        &self,
        authorization: Option<HeaderValue>,
        call: Call,
        head: Parts,
        body: Incoming,
    ) -> Answer {
        match (self.role.edge(), authorization) {
            (Some(edge), Some(authorization)) => {
                Box::pin(edge.for_bearer(authorization, call, head, body)).await
            }
            (Some(edge), None) => Box::pin(edge.for_node(call, head, body)).await,
            (None, authorization) => {
                let credential = authorization.map_or(Credential::Node, Credential::Caller);
                match Box::pin(forward(
                    &self.uplink,
                    &credential,
                    Outgoing::new(head, payload(body)),
                ))
                .await
                {
                    Answer::Response(response) if matches!(call, Call::Watch(_)) => {
                        Answer::Watch(response)
                    }
                    other => other,
                }
            }
        }
    }
}

/// What a request presents in its own name, whether or not it is any good. Such a request never
/// travels with the node's certificate, which the server would prefer.
fn own_credentials(head: &Parts) -> Option<HeaderValue> {
    let carries_token = |protocols: &HeaderValue| {
        memchr::memmem::find(protocols.as_bytes(), b"bearer.authorization.k8s.io").is_some()
    };
    let in_websocket = head
        .headers
        .get_all(SEC_WEBSOCKET_PROTOCOL)
        .iter()
        .any(carries_token);
    let mut authorization = head
        .headers
        .get(AUTHORIZATION)
        .cloned()
        .or(in_websocket.then(|| HeaderValue::from_static("")))?;
    // Copied, since it may be kept, and a slice would keep the connection's whole buffer.
    authorization = HeaderValue::from_bytes(authorization.as_bytes()).unwrap_or(authorization);
    authorization.set_sensitive(true);
    Some(authorization)
}
