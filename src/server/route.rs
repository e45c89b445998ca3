//! Finds out who is asking for what, and hands the request to the part that answers it.

use std::sync::Arc;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use hyper::http::request::Parts;
use hyper::{Request, StatusCode};

use super::connection::{Answer, Client, Handler};
use super::forward::{self, answer, forward, payload};
use crate::access::{Access, Caller, Lending};
use crate::api::call::{Call, Write};
use crate::api::form::Form;
use crate::api::{body, status};
use crate::housekeeping::Housekeeping;
use crate::present;
use crate::replica::{Outcome, Replica, ask_for_json};
use crate::uplink::{Credential, Outgoing, Uplink, UplinkError};

/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;

pub struct Proxy {
    pub uplink: Arc<Uplink>,
    pub replica: Arc<Replica>,
    pub access: Arc<Access>,
    pub housekeeping: Housekeeping,
    pub lending: Lending,
}

impl Handler for Proxy {
    async fn handle(&self, request: Request<Incoming>, client: &Client) -> Answer {
        let (mut head, body) = request.into_parts();
        let authorization = own_credentials(&head);
        forward::strip_hop_headers(&mut head.headers);
        let call = Call::parse(&head);
        match authorization {
            Some(authorization) => Box::pin(self.for_bearer(authorization, call, head, body)).await,
            None => match self.lending.check(client.peer()) {
                Ok(()) => Box::pin(self.for_node(call, head, body)).await,
                Err(reason) => answer(status::unauthorized(&reason)),
            },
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

impl Proxy {
    async fn for_node(&self, call: Call, head: Parts, body: Incoming) -> Answer {
        let Some(chore) = self.housekeeping.chore(&head.method, &call) else {
            return self
                .dispatch(&Caller::node(), call, Outgoing::new(head, payload(body)))
                .await;
        };
        answer(match Limited::new(body, MAX_BODY_BYTES).collect().await {
            Ok(body) => {
                self.housekeeping
                    .handle(chore, &call, head, body.to_bytes())
                    .await
            }
            Err(cause) if cause.is::<LengthLimitError>() => {
                status::too_large("the request's body is over 3 MiB")
            }
            Err(cause) => status::bad_request(&format!("cannot read the request's body: {cause}")),
        })
    }

    async fn for_bearer(
        &self,
        authorization: HeaderValue,
        call: Call,
        head: Parts,
        body: Incoming,
    ) -> Answer {
        let reads = matches!(call, Call::Get(_) | Call::List(_) | Call::Watch(_));
        let caller = if reads {
            self.access.identify(&authorization).await
        } else {
            self.access.recognise(&authorization).await
        };
        let request = Outgoing::new(head, payload(body));
        let Some(caller) = caller else {
            if reads && !self.uplink.link().is_up() {
                return answer(status::unauthorized(
                    "the API server cannot be reached, and has never vouched for this token on this node",
                ));
            }
            return forward(&self.uplink, &Credential::Caller(authorization), request).await;
        };
        // What is only passed through may come from a pod or an extension, whose 401 means nothing.
        let from_server = reads
            || matches!(call, Call::Write(Write { ref target, .. }) if target.subresource != "proxy");
        let answer = self.dispatch(&caller, call, request).await;
        if let Answer::Response(response) | Answer::Watch(response) = &answer
            && response.status() == StatusCode::UNAUTHORIZED
            && from_server
            && !caller.vouched
        {
            self.access.revoke(&authorization);
        }
        answer
    }

    async fn dispatch(&self, caller: &Caller, call: Call, request: Outgoing) -> Answer {
        let outcome = match &call {
            Call::Get(get) if Replica::records_get(get) => {
                return answer(self.replica.get(caller, get, request).await);
            }
            Call::Write(write) if self.replica.records_write(caller, write) => {
                return self.write(caller, write, request).await;
            }
            Call::List(list) => present::list(&self.replica, caller, list).await,
            Call::Watch(watch) => present::watch(&self.replica, caller, watch).await,
            _ => Outcome::Forward(None),
        };
        let (forwarded, subscription) = match outcome {
            Outcome::Serve(response) => (Answer::Response(response), None),
            Outcome::Reply(reply) => return answer(reply),
            Outcome::Forward(subscription) => (
                forward(&self.uplink, &caller.credential, request).await,
                subscription,
            ),
        };
        match forwarded {
            Answer::Response(response) if matches!(call, Call::Watch(_)) => {
                Answer::Watch(response.map(|body| body::holding(body, subscription)))
            }
            other => other,
        }
    }

    /// Forwards a write whose result replaces something stored.
    async fn write(&self, caller: &Caller, write: &Write, mut request: Outgoing) -> Answer {
        ask_for_json(&mut request, &[Form::Full]);
        let method = request.head.method.clone();
        let response = match forward::send(&self.uplink, &caller.credential, request).await {
            Ok(response) => response,
            Err(refusal) => return answer(refusal),
        };
        answer(match body::buffer(response).await {
            Ok(reply) => {
                self.replica.written(caller, write, &method, &reply).await;
                reply
            }
            Err(cause) => status::unavailable(&format!(
                "{}; the write may or may not have been made",
                UplinkError::Broken(cause)
            )),
        })
    }
}
