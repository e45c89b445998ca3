//! Writes the condition, the annotations and their events to the Node.

use std::collections::VecDeque;
use std::time::Duration;

use hyper::Method;
use serde_json::Value;
use tokio::time::Instant;

use super::Context;
use super::condition::Condition;
use super::node_object::{NodeObject, places_of};
use crate::api::body::Reply;
use crate::api::object::mentions;
use crate::api::path::{Resource, Target};
use crate::api::request::Write;
use crate::api::{STRATEGIC_PATCH, status};
use crate::auth::Caller;
use crate::cache::write;
use crate::config::Mistake;
use crate::policy::{self, CHECK_FAIL, CHECK_PASS};
use crate::telemetry::text::timestamp;
use crate::upstream::{Backoff, Credential, Outgoing, Upstream};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_UNSENT_EVENTS: usize = 4;

#[derive(Default)]
pub struct Publisher {
    events: VecDeque<Value>,
    /// While writes fail: when the next may be tried.
    failing: Option<(Instant, Backoff)>,
}

impl Publisher {
    pub async fn publish(
        &mut self,
        context: &Context,
        node: &NodeObject,
        condition: Option<&Condition>,
        ready: Option<bool>,
        mistakes: &[Mistake],
        now: &str,
    ) {
        if (self.failing.as_ref()).is_some_and(|(due, _)| Instant::now() < *due) {
            return;
        }
        let version = env!("CARGO_PKG_VERSION");
        let expiry = context.upstream.certificate_expiry().map(timestamp);
        let mut annotations = vec![
            (policy::AGENT_VERSION, Some(version.into())),
            (policy::CERTIFICATE_EXPIRY, expiry),
            (policy::CONFIG_MISTAKES, places_of(mistakes)),
        ];
        let check = ready.map(|ready| if ready { CHECK_PASS } else { CHECK_FAIL });
        annotations.extend(check.map(|word| (policy::CHECK, Some(word.into()))));

        if let Some(patch) = node.patch(condition, &annotations, now) {
            if let Err(cause) = patch_node(context, &patch).await {
                let (due, backoff) = self.failing.get_or_insert_with(|| {
                    tracing::warn!("cannot report autonomy on the Node: {cause}");
                    (Instant::now(), Backoff::new(FIRST_PAUSE))
                });
                *due = Instant::now() + backoff.pause(LONGEST_PAUSE);
                return;
            }
            let event = node.event(&context.node.name, condition, now);
            self.events.extend(event);
            if self.events.len() > MAX_UNSENT_EVENTS {
                self.events.pop_front();
            }
        }
        self.failing = None;
        while let Some(event) = self.events.front() {
            let path = Resource::core("events").path("default", "");
            let request = Outgoing::post(&path, event.to_string().into());
            // An event that cannot be sent must not hold up the condition.
            if let Err(cause) = send(&context.upstream, request).await {
                return tracing::debug!("cannot send an event: {cause}");
            }
            self.events.pop_front();
        }
    }
}

/// Returns once the cache has the result, so that the next look does not write it again.
async fn patch_node(context: &Context, patch: &Value) -> Result<(), String> {
    let (cache, name) = (&context.cache, &context.node.name);
    let path = Resource::nodes().path("", name) + "/status";
    let request = Outgoing::patch(&path, STRATEGIC_PATCH, patch.to_string().into());
    let reply = send(&context.upstream, request).await?;
    let write = Write {
        target: Target {
            subresource: "status".into(),
            ..Target::new(Resource::nodes(), "", name)
        },
        accepts_json: true,
    };
    write::written(cache, &Caller::node(), &write, &Method::PATCH, &reply).await;
    Ok(())
}

async fn send(upstream: &Upstream, request: Outgoing) -> Result<Reply, String> {
    let reply = upstream.fetch(&Credential::Node, request).await;
    let reply = reply.map_err(|cause| cause.to_string())?;
    // An event that exists is one whose first reply was lost.
    if reply.status().is_success() || mentions(reply.body(), "\"AlreadyExists\"") {
        return Ok(reply);
    }
    let message = status::message(&reply);
    Err(format!("the API server answered {message}"))
}
