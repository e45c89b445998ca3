//! The manager's loop: audit, repair, report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Manager;
use super::audit::{Audit, Cause};
use super::condition::{Condition, FAILURE_THRESHOLD};
use super::heartbeat::Claim;
use super::publish::{Annotations, NodeObject, places_of};
use super::repair::Repairs;
use crate::host::next_beat;
use crate::policy;
use crate::store::Depth;
use crate::telemetry::text::timestamp;
use crate::upstream::{Backoff, Credential};

/// Three strikes take 20 s, and the first comes at most 10 s after the fault.
const AUDIT_INTERVAL: Duration = Duration::from_secs(10);
/// Before the last strike, since a failure usually means that something is still arriving.
const QUICK_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the writes if something else keeps undoing ours.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_WRITE_PAUSE: Duration = Duration::from_secs(300);
/// How long after the agent's start kubelet is not missed.
const KUBELET_GRACE: Duration = Duration::from_secs(60);
/// How often the store's files are read through.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(600);
/// After that, the disk is left in peace for this many times as long as it took.
const REST_FACTOR: u32 = 20;
const MAX_UNSENT_EVENTS: usize = 4;

/// Failed audits in a row. Those that come sooner than the interval can only end the row.
#[derive(Default)]
struct Failures {
    count: u32,
    last: Option<Instant>,
}

impl Failures {
    fn note(&mut self, failed: bool, now: Instant) {
        if !failed {
            *self = Self::default();
        } else if self.last.is_none_or(|last| now >= last + AUDIT_INTERVAL) {
            *self = Self {
                count: (self.count + 1).min(FAILURE_THRESHOLD),
                last: Some(now),
            };
        }
    }

    fn pause(&self, now: Instant) -> Duration {
        match self.last {
            Some(_) if self.count < FAILURE_THRESHOLD => QUICK_INTERVAL,
            Some(last) => (last + AUDIT_INTERVAL).saturating_duration_since(now),
            None => AUDIT_INTERVAL,
        }
    }
}

struct Reporter {
    started: Instant,
    events: VecDeque<Value>,
    backoff: Backoff,
    /// Set while writes fail.
    not_before: Option<Instant>,
    /// When the Node was found to say that the agent is gone.
    lapsed: Option<Instant>,
}

/// Has the store look for damage, also whenever the link returns, and mend it while that is up.
async fn scrub(manager: Arc<Manager>) {
    let (store, mut link) = (&manager.store, manager.upstream.changes());
    let mut due = Instant::now() + THOROUGH_INTERVAL;
    loop {
        let changed = timeout_at(next_beat(AUDIT_INTERVAL), link.changed())
            .await
            .is_ok();
        let is_online = || manager.upstream.link().serves(&Credential::Node);
        let began = Instant::now();
        let thorough = due <= began || (changed && is_online());
        if thorough {
            due = began + THOROUGH_INTERVAL;
            store.inspect(Depth::Thorough).await;
        } else {
            store.inspect(Depth::Glance).await;
        }
        if is_online() {
            store.mend();
        }
        if thorough {
            sleep((began.elapsed() * REST_FACTOR).min(THOROUGH_INTERVAL)).await;
        }
    }
}

pub async fn run(manager: Arc<Manager>) {
    tokio::spawn(scrub(manager.clone()));
    let (mut failures, mut repairs) = (Failures::default(), Repairs::default());
    let mut reporter = Reporter {
        started: Instant::now(),
        events: VecDeque::new(),
        backoff: Backoff::new(Duration::from_secs(2)),
        not_before: None,
        lapsed: None,
    };
    let (mut node, mut node_from) = (None, None);
    loop {
        let mut audit = Box::pin(manager.audit(false)).await;
        let last_chance = failures.count + 1 >= FAILURE_THRESHOLD;
        Box::pin(repairs.mend(&manager, &mut audit.missing, last_chance)).await;
        let not_stored = audit.missing.clone();
        audit.missing.retain(|item| !item.is_the_pods_own());
        let was_bad = failures.count >= FAILURE_THRESHOLD;
        failures.note(!audit.missing.is_empty(), Instant::now());
        let blames_disk = (audit.missing.iter()).any(|item| matches!(item.cause, Cause::Disk(_)));
        manager.auditor.lock().await.distrusts_disk =
            blames_disk && failures.count >= FAILURE_THRESHOLD;
        match (was_bad, audit.missing.first()) {
            (false, Some(item)) if failures.count >= FAILURE_THRESHOLD => tracing::warn!(
                event = "autonomy-lost",
                "this node could not reboot offline: {}; see `holdfast check`",
                item.describe().escape_debug()
            ),
            (true, None) => tracing::info!(
                event = "autonomy-restored",
                "everything that a reboot needs is stored again"
            ),
            _ => {}
        }
        // What a first strike finds is mostly gone a moment later, and not worth a write.
        if failures.count != 1 {
            manager.remember(&not_stored, audit.knows_pods).await;
        }

        let seen @ (changed, confirmed) = manager.cache.node_state();
        if node.is_none() || node_from != changed {
            (node, node_from) = (manager.read_node().await, changed);
        }
        reporter.settle_verdict(&manager, node.as_ref(), &audit, failures.count);
        if let Some(node) = node.as_ref().filter(|_| confirmed) {
            Box::pin(reporter.report(&manager, node, &audit, failures.count)).await;
        }
        let now = Instant::now();
        let due = match failures.count {
            0 => next_beat(AUDIT_INTERVAL),
            _ => now + (MIN_INTERVAL + failures.pause(now)).min(AUDIT_INTERVAL),
        };
        let _ = timeout_at(due, manager.cache.node_state_leaves(seen)).await;
        sleep_until(now + MIN_INTERVAL).await;
    }
}

impl Reporter {
    /// Like the condition, the verdict waits out what passes by itself.
    fn settle_verdict(
        &self,
        manager: &Manager,
        node: Option<&NodeObject>,
        audit: &Audit,
        failures: u32,
    ) {
        let verdict = manager.verdict(audit, node);
        let passing = if failures < FAILURE_THRESHOLD {
            audit.missing.len()
        } else {
            0
        };
        let kubelet_is_due = !manager.serves_kubelet() && self.started.elapsed() < KUBELET_GRACE;
        if verdict.ready || verdict.obstacles.len() > passing + usize::from(kubelet_is_due) {
            let settle = |settled: &mut Option<bool>| settled.replace(verdict.ready) != *settled;
            manager.verdict.send_if_modified(settle);
        }
    }

    async fn report(&mut self, manager: &Manager, node: &NodeObject, audit: &Audit, failures: u32) {
        let now = timestamp(SystemTime::now());
        let current = node.condition.as_ref();
        let condition =
            Condition::next(current, node.requests_autonomy(), failures, &audit.missing);
        // Before it is written, so that no heartbeat brings the old one back.
        *manager.claim.lock() = match &condition {
            Some(condition) => Claim::Condition(node.entry(condition, &now)),
            None => Claim::Nothing,
        };
        self.lapsed = (node.has_lapsed()).then(|| self.lapsed.unwrap_or_else(Instant::now));
        // The controller is right for as long as kubelet goes round the agent.
        let is_unused = (self.lapsed).is_some_and(|at| !manager.clients.kubelet_called_since(at));
        if is_unused || self.not_before.is_some_and(|due| Instant::now() < due) {
            return;
        }
        match self.write(manager, node, condition, &now).await {
            Ok(()) => {
                self.not_before = None;
                self.backoff.reset();
            }
            Err(cause) => {
                if self
                    .not_before
                    .replace(Instant::now() + self.backoff.pause(LONGEST_WRITE_PAUSE))
                    .is_none()
                {
                    tracing::warn!("cannot report autonomy on the Node: {cause}");
                }
            }
        }
    }

    async fn write(
        &mut self,
        manager: &Manager,
        node: &NodeObject,
        condition: Option<Condition>,
        now: &str,
    ) -> Result<(), String> {
        let mut annotations = Annotations::from([
            (
                policy::AGENT_VERSION,
                Some(env!("CARGO_PKG_VERSION").into()),
            ),
            (
                policy::CERTIFICATE_EXPIRY,
                manager.upstream.certificate_expiry().map(timestamp),
            ),
            (
                policy::CONFIG_MISTAKES,
                places_of(&manager.configuration.mistakes()),
            ),
        ]);
        if let Some(ready) = *manager.verdict.borrow() {
            let word = if ready {
                policy::CHECK_PASS
            } else {
                policy::CHECK_FAIL
            };
            annotations.insert(policy::CHECK, Some(word.into()));
        }

        if let Some(patch) = node.patch(condition.as_ref(), annotations, now) {
            manager.patch_node(&patch).await?;
            self.events
                .extend(node.event(&manager.node, condition.as_ref(), now));
            if self.events.len() > MAX_UNSENT_EVENTS {
                self.events.pop_front();
            }
        }
        while let Some(event) = self.events.front() {
            // An event that cannot be sent must not hold up the condition.
            if let Err(cause) = manager.post_event(event).await {
                tracing::debug!("cannot send an event: {cause}");
                break;
            }
            self.events.pop_front();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_audits_do_not_hasten_the_third_strike() {
        let (mut failures, start) = (Failures::default(), Instant::now());
        let third = (0..60).find(|&second| {
            failures.note(true, start + Duration::from_secs(second));
            failures.count == FAILURE_THRESHOLD
        });
        assert_eq!(third, Some(20));
        failures.note(false, start + Duration::from_secs(21));
        assert_eq!(failures.count, 0);
    }
}
