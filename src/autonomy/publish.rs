//! Writes the condition, the annotations and their events to the Node.

use std::time::Duration;

use tokio::time::Instant;

use super::Context;
use super::condition::Condition;
use super::node_object::{NodeObject, places_of};
use crate::config::Mistake;
use crate::policy::{self, CHECK_FAIL, CHECK_PASS};
use crate::telemetry::text::timestamp;
use crate::upstream::Backoff;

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
            if let Err(cause) = context.node.patch_status(&patch).await {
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
