//! What a request must pass before a route acts on it.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;

use crate::compat::yurthub::reply::Refusal;
use crate::host::{Peer, secret};
use crate::server::client::Client;
use crate::server::route::take_secret;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// The caller, if that is root or the agent's own user. It may yet be in a pod.
pub async fn root_only(client: &Client, head: &mut Parts) -> Result<Peer, Refusal> {
    let peer = match &client.ends {
        Some(ends) => ends.peer(take_secret(head)).await,
        None => Ok(None),
    };
    match peer {
        Ok(Some(peer)) if peer.is_privileged() => Ok(peer),
        Ok(Some(peer)) => Err(refuse(&format!("uid {}", peer.uid))),
        Ok(None) => Err(refuse("outside its network namespace")),
        Err(cause) => Err(Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("cannot tell who is calling: {cause}\n"),
        )),
    }
}

pub fn refuse(who: &str) -> Refusal {
    Refusal::forbidden(format!(
        "this route is for root on this node, and the request came from {who}{}\n",
        secret::hint()
    ))
}

pub async fn small_body(body: Incoming) -> Result<Bytes, Refusal> {
    let reading = Limited::new(body, MAX_BODY_BYTES).collect();
    let read = tokio::time::timeout(BODY_TIMEOUT, reading).await;
    read.unwrap_or_else(|late| Err(late.into()))
        .map(|whole| whole.to_bytes())
        .map_err(|cause| Refusal::bad_request(format!("cannot read the request's body: {cause}")))
}
