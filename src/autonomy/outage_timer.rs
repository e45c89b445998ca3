//! How long the cloud has not heard from this node, across reboots, and what time it was then.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Context, Note, Notes, outages};
use crate::host::{blocking, clock, next_tick};
use crate::store::{Durability, Store};
use crate::upstream::Credential;

/// By this box's clock, which it is later compared with.
const KEY: &str = "last online";
/// By the server's, so that a clock gone wrong here cannot become the floor of every later boot.
const SERVER_KEY: &str = "server time";
const BOOT_KEY: &str = "online in boot";
/// While the link is up the time rides with other writes, and causes one of its own only hourly.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);
const WRITE_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    /// The node has not been online since the agent started, which was then.
    SinceBefore(Instant),
    Since(Instant),
    None,
}

pub struct OutageTimer {
    context: Arc<Context>,
    outage: Mutex<Outage>,
    /// Whether this box's clock has run on since an earlier run was last online.
    has_kept_time: OnceLock<bool>,
}

impl OutageTimer {
    pub fn start(context: Arc<Context>) -> Arc<Self> {
        let outage = Mutex::new(Outage::SinceBefore(Instant::now()));
        let timer = Arc::new(Self {
            context,
            outage,
            has_kept_time: OnceLock::new(),
        });
        tokio::spawn(timer.clone().run());
        timer
    }

    async fn run(self: Arc<Self>) {
        let (upstream, notes) = (&self.context.upstream, &self.context.notes);
        notes.loaded().await;
        self.context.auth.floor.resume(self.last_server_time());
        tokio::spawn(outages::keep_record(
            self.context.clone(),
            self.last_server_time(),
        ));
        let boot = Note::Boot(clock::boot_id());
        let is_noted = || notes.read(|notes| notes.get(BOOT_KEY) == Some(&boot));
        let kept = is_noted()
            || has_kept_time(
                blocking(clock::hardware_time).await,
                noted_time(notes, KEY),
                clock::now().ok(),
            );
        let _ = self.has_kept_time.set(kept);
        let (mut link, mut written) = (upstream.changes(), None::<Instant>);
        let note = |key, time: Duration| {
            notes.insert_with(key, Note::LastOnline(time.as_secs()), Durability::Whenever)
        };
        loop {
            let online = link.borrow_and_update().serves(&Credential::Node);
            if online || *self.outage.lock() == Outage::None {
                // A black hole is noticed late.
                let heard = upstream.last_heard().unwrap_or_else(Instant::now);
                // A link that flaps is not worth a write each time.
                let (outage, interval) = match online {
                    true => (Outage::None, WRITE_INTERVAL),
                    false => (Outage::Since(heard), NOTE_INTERVAL),
                };
                *self.outage.lock() = outage;
                if !is_noted() {
                    notes.insert_with(BOOT_KEY, boot.clone(), Durability::Whenever);
                }
                let now = UNIX_EPOCH.elapsed().unwrap_or_default();
                note(KEY, now.saturating_sub(heard.elapsed()));
                if let Some(time) = upstream.server_time() {
                    let time = time.duration_since(UNIX_EPOCH).unwrap_or_default();
                    note(SERVER_KEY, time);
                }
                if written.is_none_or(|written| written.elapsed() >= interval) {
                    written = Some(Instant::now());
                    notes.commit().await;
                }
            }
            tokio::select! {
                _ = link.changed() => {}
                () = sleep_until(next_tick(NOTE_INTERVAL)) => {}
            }
        }
    }

    /// `None` if it was never online, or the clock has since gone back.
    pub fn offline_for(&self) -> Option<Duration> {
        let started = match *self.outage.lock() {
            _ if self.context.is_online() => return Some(Duration::ZERO),
            Outage::None => return Some(Duration::ZERO),
            Outage::Since(heard) => return Some(heard.elapsed()),
            Outage::SinceBefore(started) => started,
        };
        let last_online = Duration::from_secs(noted_time(&self.context.notes, KEY)?);
        let since = UNIX_EPOCH.elapsed().ok()?.checked_sub(last_online)?;
        Some(since.max(started.elapsed()))
    }

    /// The same, but `None` also if the box may have been off for longer than its clock shows.
    pub fn longest_silence(&self) -> Option<Duration> {
        let is_measured = !matches!(*self.outage.lock(), Outage::SinceBefore(_))
            || self.context.is_online()
            || self.has_kept_time.get() == Some(&true);
        self.offline_for().filter(|_| is_measured)
    }

    pub fn last_server_time(&self) -> Option<u64> {
        noted_time(&self.context.notes, SERVER_KEY)
    }
}

/// The last time that a server told, in seconds since 1970.
pub async fn last_server_time(store: &Store) -> Option<u64> {
    let notes = super::notes(store);
    notes.loaded().await;
    noted_time(&notes, SERVER_KEY)
}

/// A hardware clock that lost its power starts long before the node was last online. The system's clock
/// says nothing, since it is stepped forward to that time.
fn has_kept_time(hardware: Option<u64>, last_online: Option<u64>, now: Option<u64>) -> bool {
    const DRIFT_SECONDS: u64 = 10;
    last_online.is_some()
        && hardware >= last_online
        && hardware <= now.map(|now| now + DRIFT_SECONDS)
}

fn noted_time(notes: &Notes, key: &str) -> Option<u64> {
    match notes.read(|notes| notes.get(key).cloned())? {
        Note::LastOnline(seconds) => Some(seconds),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hardware_clock_that_ran_on_shows_how_long_the_box_was_off() {
        for (hardware, now, expected) in [
            (Some(5000), 5000, true),
            (None, 5000, false),
            (Some(30), 1030, false),
            (Some(5000), 1030, false),
        ] {
            assert_eq!(
                has_kept_time(hardware, Some(1000), Some(now)),
                expected,
                "{hardware:?} {now}"
            );
        }
    }
}
