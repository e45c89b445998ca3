//! Creates and patches of Events.

use hyper::{Method, StatusCode};
use serde_json::Value;

use super::Request;
use crate::api::body::Reply;
use crate::api::status::{json_reply, not_found};
use crate::api::{object, patch, protobuf};
use crate::auth::Identity;
use crate::node::Events;

/// Takes in the server's reply to one.
pub fn heard(events: &Events, reply: &Reply) -> Option<()> {
    let mut reply = json_reply(StatusCode::OK, reply.body().clone());
    protobuf::make_json(&mut reply).ok()?;
    events.heard(serde_json::from_slice(reply.body()).ok()?);
    Some(())
}

/// `None` for what the server would not take.
pub async fn answer(events: &Events, request: &Request<'_>) -> Option<Reply> {
    let (code, mut event) = if request.method == Method::POST {
        (StatusCode::CREATED, request.object()?)
    } else {
        request.patch()?;
        // Its recorder then creates it, with its count so far, and the replay finds any that exists.
        let Some(mut event) = events.get(&request.key()).await else {
            return Some(not_found("events", &request.target.name));
        };
        let change: Value = serde_json::from_slice(&request.body).ok()?;
        let is_repeat =
            |field: &String| ["count", "lastTimestamp", "message"].contains(&field.as_str());
        change.as_object()?.keys().all(is_repeat).then_some(())?;
        patch::merge(&mut event, &change, false);
        (StatusCode::OK, event)
    };
    complete(&mut event, &request.target.namespace)?;
    let reply = json_reply(code, event.to_string());
    events.add(event).await.map(|()| reply)
}

/// A pod's create of one.
pub async fn create_for(
    events: &Events,
    account: &Identity,
    namespace: &str,
    body: &[u8],
) -> Option<Reply> {
    let mut event = protobuf::written_object(body)?;
    complete(&mut event, namespace)?;
    let subject = event["involvedObject"]["namespace"]
        .as_str()
        .filter(|it| !it.is_empty());
    (subject.unwrap_or("default") == namespace).then_some(())?;
    let name = event["metadata"]["name"]
        .as_str()
        .filter(|it| !it.is_empty() && !it.contains(['/', '%']))?;
    let (key, reply) = (
        object::key(namespace, name),
        json_reply(StatusCode::CREATED, event.to_string()),
    );
    events.add_for(account, &key, event).await.map(|()| reply)
}

fn complete(event: &mut Value, namespace: &str) -> Option<()> {
    event["involvedObject"]["kind"].as_str()?;
    let metadata = event.get_mut("metadata")?.as_object_mut()?;
    (*metadata.entry("namespace").or_insert(namespace.into()) == namespace).then_some(())?;
    (event["kind"], event["apiVersion"]) = ("Event".into(), "v1".into());
    Some(())
}
