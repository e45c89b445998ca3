//! Writes the condition, the annotations and their events to the Node.

use std::time::Duration;

use hyper::Method;
use serde_json::Value;
use tokio::time::Instant;

use super::Context;
use super::condition::Condition;
use super::node_object::{NodeObject, places_of};
use crate::api::path::{Resource, Target};
use crate::api::request::Write;
use crate::api::{STRATEGIC_PATCH, status};
use crate::auth::Caller;
use crate::cache::write;
use crate::config::Mistake;
use crate::policy::{self, CHECK_FAIL, CHECK_PASS};
use crate::telemetry::text::timestamp;
use crate::upstream::{Backoff, Credential, Outgoing};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Publisher {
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
            if let Some(event) = node.event(&context.node.name, condition, now) {
                context.node.events.add(event).await;
            }
        }
        self.failing = None;
    }
}

/// Returns once the cache has the result, so that the next look does not write it again.
async fn patch_node(context: &Context, patch: &Value) -> Result<(), String> {
    let (cache, name) = (&context.cache, &context.node.name);
    let path = Resource::nodes().path("", name) + "/status";
    let request = Outgoing::patch(&path, STRATEGIC_PATCH, patch.to_string().into());
    let reply = context.upstream.fetch(&Credential::Node, request).await;
    let reply = reply.map_err(|cause| cause.to_string())?;
    if !reply.status().is_success() {
        return Err(format!(
            "the API server answered {}",
            status::message(&reply)
        ));
    }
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
