//! The record of the last outages, and the Events that tell the cloud of them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Context, Note};
use crate::api::event::NodeEvent;
use crate::api::time;
use crate::host::clock;
use crate::node::Tally;
use crate::store::Durability;
use crate::telemetry::text::{cut, duration, timestamp};
use crate::upstream::Credential;

const KEY: &str = "outages";
const KEPT: usize = 10;
const MAX_CAUSE_BYTES: usize = 200;
/// A shorter one in which nothing happened gets no Event, so that a link which flaps does not flood the cloud.
const NOTEWORTHY: u64 = 10;
/// Nor does it cause more than one write in this time.
const WRITE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Outage {
    /// When the server was last heard, by its own clock.
    pub began: String,
    /// `None` while it lasts.
    pub seconds: Option<u64>,
    pub cause: String,
    pub reboots: u64,
    /// While it lasts, the store has the counts at its start here.
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    boot: String,
    total: u64,
    /// From the newest.
    last: Vec<Outage>,
}

impl Outage {
    /// As in "1 reboot, 303 events (12 warnings)".
    pub fn happenings(&self) -> String {
        let count =
            |count: u64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let Tally {
            events,
            warnings,
            dropped,
        } = self.tally;
        let dropped = if dropped > 0 {
            format!(", {dropped} dropped")
        } else {
            String::new()
        };
        format!(
            "{}, {} ({}{dropped})",
            count(self.reboots, "reboot"),
            count(events, "event"),
            count(warnings, "warning")
        )
    }

    fn count_until(&mut self, now: Tally) {
        let Tally {
            events,
            warnings,
            dropped,
        } = self.tally;
        self.tally = Tally {
            events: now.events.saturating_sub(events),
            warnings: now.warnings.saturating_sub(warnings),
            dropped: now.dropped.saturating_sub(dropped),
        };
    }
}

impl Record {
    pub(super) fn read(context: &Context) -> Self {
        match context.notes.read(|notes| notes.get(KEY).cloned()) {
            Some(Note::Outages(record)) => *record,
            _ => Self::default(),
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn into_last(mut self, context: &Context) -> Vec<Outage> {
        if let Some(outage) = self.ongoing() {
            outage.count_until(context.node.events.tally());
        }
        self.last
    }

    fn ongoing(&mut self) -> Option<&mut Outage> {
        self.last.first_mut().filter(|it| it.seconds.is_none())
    }
}

/// `last_heard` is the server's time as an earlier run last heard it, in seconds since 1970.
pub async fn keep_record(context: Arc<Context>, last_heard: Option<u64>) {
    let (upstream, events) = (&context.upstream, &context.node.events);
    let (mut link, mut written) = (upstream.changes(), None::<Instant>);
    let _ = link.wait_for(|link| link.is_up() || link.is_cut()).await;
    // The first moments of a run are before it knows of an outage, and belong to that too.
    let mut tally = Some(events.loaded().await);
    let (mut record, boot) = (Record::read(&context), clock::boot_id());
    let mut has_rebooted =
        std::mem::replace(&mut record.boot, boot) != record.boot && last_heard.is_some();

    loop {
        let is_online = link.borrow_and_update().serves(&Credential::Node);
        let heard = upstream
            .server_time()
            .or(last_heard.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)));
        match (is_online, record.ongoing(), heard) {
            (true, Some(outage), _) => {
                outage.count_until(events.tally());
                end(&context, outage).await;
            }
            (false, None, Some(heard)) => {
                let cause = cut(upstream.last_change().1, MAX_CAUSE_BYTES);
                let tally = tally.unwrap_or_else(|| events.tally());
                record.last.truncate(KEPT - 1);
                record.last.insert(
                    0,
                    Outage {
                        began: timestamp(heard),
                        cause,
                        tally,
                        ..Outage::default()
                    },
                );
                record.total += 1;
            }
            _ => {}
        }
        if let Some(outage) = record.ongoing().filter(|_| has_rebooted) {
            outage.reboots += 1;
            let message = format!(
                "The node has booted without the cloud, which it last heard at {}",
                outage.began
            );
            context
                .node
                .report(
                    NodeEvent::new("Warning", "Rebooted", &message),
                    SystemTime::now(),
                )
                .await;
            events.commit().await;
        }
        (has_rebooted, tally) = (false, None);
        if record != Record::read(&context) {
            let is_due = written.is_none_or(|at| at.elapsed() >= WRITE_INTERVAL);
            if is_due && record.total > 0 {
                written = Some(Instant::now());
            }
            let durability = if is_due {
                Durability::Now
            } else {
                Durability::Batch
            };
            context
                .notes
                .insert_with(KEY, Note::Outages(Box::new(record.clone())), durability);
        }
        let _ = link.changed().await;
    }
}

async fn end(context: &Context, outage: &mut Outage) {
    let now = context.upstream.best_time();
    let seconds = time::parse(&outage.began)
        .and_then(|began| now.duration_since(began).ok())
        .unwrap_or_default()
        .as_secs();
    outage.seconds = Some(seconds);
    if seconds >= NOTEWORTHY || outage.reboots + outage.tally.events > 0 {
        let message = format!(
            "Back online after {}, with {}. The outage began at {}: {}",
            duration(seconds),
            outage.happenings(),
            outage.began,
            outage.cause
        );
        context
            .node
            .report(NodeEvent::new("Normal", "BackOnline", &message), now)
            .await;
    }
}
