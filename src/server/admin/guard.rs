//! What a request must pass before a route acts on it.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::text::Refusal;
use crate::server::connection::Client;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Admits root and the agent's own user, in pods too: OpenYurt's jobs call from the host's network.
pub fn root_only(client: &Client) -> Result<(), Refusal> {
    let uid = match client {
        Client::Plain(ends) => ends.uid(),
        Client::Pod(_) => None,
    };
    let who = match uid {
        Some(uid) if uid == 0 || uid == nix::unistd::geteuid().as_raw() => return Ok(()),
        Some(uid) => format!("uid {uid}"),
        None => "outside its network namespace".into(),
    };
    Err(Refusal::forbidden(format!(
        "this route is for root on this node, and the request came from {who}\n"
    )))
}

pub async fn small_body(body: Incoming) -> Result<Bytes, Refusal> {
    let reading = Limited::new(body, MAX_BODY_BYTES).collect();
    let read = tokio::time::timeout(BODY_TIMEOUT, reading).await;
    read.unwrap_or_else(|late| Err(late.into()))
        .map(|whole| whole.to_bytes())
        .map_err(|cause| Refusal::bad_request(format!("cannot read the request's body: {cause}")))
}
