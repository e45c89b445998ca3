//! The manager's loop: audit, repair, report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Manager;
use super::audit::{Audit, Cause};
use super::condition::{Condition, STRIKES};
use super::heartbeat::Claim;
use super::publish::{Annotations, Node, places_of};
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
struct Strikes {
    count: u32,
    last: Option<Instant>,
}

impl Strikes {
    fn note(&mut self, failed: bool, now: Instant) {
        if !failed {
            *self = Self::default();
        } else if self.last.is_none_or(|last| now >= last + AUDIT_INTERVAL) {
            *self = Self {
                count: (self.count + 1).min(STRIKES),
                last: Some(now),
            };
        }
    }

    fn pause(&self, now: Instant) -> Duration {
        match self.last {
            Some(_) if self.count < STRIKES => QUICK_INTERVAL,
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
async fn patrol(manager: Arc<Manager>) {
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
    tokio::spawn(patrol(manager.clone()));
    let (mut strikes, mut repairs) = (Strikes::default(), Repairs::default());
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
        let last_chance = strikes.count + 1 >= STRIKES;
        Box::pin(repairs.mend(&manager, &mut audit.gaps, last_chance)).await;
        let lacking = audit.gaps.clone();
        audit.gaps.retain(|gap| !gap.is_the_pods_own());
        let was_bad = strikes.count >= STRIKES;
        strikes.note(!audit.gaps.is_empty(), Instant::now());
        let blames_disk = (audit.gaps.iter()).any(|gap| matches!(gap.cause, Cause::Disk(_)));
        manager.auditor.lock().await.distrusts_disk = blames_disk && strikes.count >= STRIKES;
        match (was_bad, audit.gaps.first()) {
            (false, Some(gap)) if strikes.count >= STRIKES => tracing::warn!(
                event = "autonomy-lost",
                "this node could not reboot offline: {}; see `holdfast check`",
                gap.describe().escape_debug()
            ),
            (true, None) => tracing::info!(
                event = "autonomy-restored",
                "everything that a reboot needs is stored again"
            ),
            _ => {}
        }
        // What a first strike finds is mostly gone a moment later, and not worth a write.
        if strikes.count != 1 {
            manager.remember(&lacking, audit.knows_pods).await;
        }

        let seen @ (changed, confirmed) = manager.cache.node_state();
        if node.is_none() || node_from != changed {
            (node, node_from) = (manager.read_node().await, changed);
        }
        reporter.settle_verdict(&manager, node.as_ref(), &audit, strikes.count);
        if let Some(node) = node.as_ref().filter(|_| confirmed) {
            Box::pin(reporter.report(&manager, node, &audit, strikes.count)).await;
        }
        let now = Instant::now();
        let due = match strikes.count {
            0 => next_beat(AUDIT_INTERVAL),
            _ => now + (MIN_INTERVAL + strikes.pause(now)).min(AUDIT_INTERVAL),
        };
        let _ = timeout_at(due, manager.cache.node_state_leaves(seen)).await;
        sleep_until(now + MIN_INTERVAL).await;
    }
}

impl Reporter {
    /// Like the condition, the verdict waits out what passes by itself.
    fn settle_verdict(&self, manager: &Manager, node: Option<&Node>, audit: &Audit, strikes: u32) {
        let verdict = manager.verdict(audit, node);
        let passing_gaps = if strikes < STRIKES {
            audit.gaps.len()
        } else {
            0
        };
        let kubelet_is_due = !manager.serves_kubelet() && self.started.elapsed() < KUBELET_GRACE;
        if verdict.ready || verdict.obstacles.len() > passing_gaps + usize::from(kubelet_is_due) {
            let settle = |settled: &mut Option<bool>| settled.replace(verdict.ready) != *settled;
            manager.verdict.send_if_modified(settle);
        }
    }

    async fn report(&mut self, manager: &Manager, node: &Node, audit: &Audit, strikes: u32) {
        let now = timestamp(SystemTime::now());
        let current = node.condition.as_ref();
        let condition = Condition::next(current, node.requests_autonomy(), strikes, &audit.gaps);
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
        node: &Node,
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
        let (mut strikes, start) = (Strikes::default(), Instant::now());
        let third = (0..60).find(|&second| {
            strikes.note(true, start + Duration::from_secs(second));
            strikes.count == STRIKES
        });
        assert_eq!(third, Some(20));
        strikes.note(false, start + Duration::from_secs(21));
        assert_eq!(strikes.count, 0);
    }
}
