//! How long the cloud has not heard from this node, across reboots, and what time it was then.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

use super::{Manager, Note};
use crate::host::next_beat;
use crate::store::{Durability, PersistentMap, Store};
use crate::upstream::Credential;

/// By this box's clock, which it is later compared with.
const KEY: &str = "last online";
/// By the server's, so that a clock gone wrong here cannot become the floor of every later boot.
const SERVER_KEY: &str = "server time";
/// While the link is up the time rides with other writes, and causes one of its own only hourly.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);
const WRITE_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub enum Outage {
    /// The node has not been online since the agent started, which was then.
    SinceBefore(Instant),
    Since(Instant),
    None,
}

impl Outage {
    pub fn new() -> Self {
        Self::SinceBefore(Instant::now())
    }
}

pub async fn run(manager: Arc<Manager>) {
    manager.notes.loaded().await;
    manager.auth.floor.resume(noted_server_time(&manager.notes));
    let mut link = manager.upstream.changes();
    let mut written: Option<Instant> = None;
    loop {
        let online = link.borrow_and_update().serves(&Credential::Node);
        let was_online = matches!(*manager.outage.lock(), Outage::None);
        if online || was_online {
            // A black hole is noticed late.
            let heard = manager.upstream.last_heard().unwrap_or_else(Instant::now);
            *manager.outage.lock() = if online {
                Outage::None
            } else {
                Outage::Since(heard)
            };
            let seconds = SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .saturating_sub(heard.elapsed())
                .as_secs();
            manager
                .notes
                .insert_with(KEY, Note::LastOnline(seconds), Durability::Whenever);
            if let Some(time) = manager.upstream.server_time() {
                let since = time.duration_since(SystemTime::UNIX_EPOCH);
                let note = Note::LastOnline(since.unwrap_or_default().as_secs());
                manager
                    .notes
                    .insert_with(SERVER_KEY, note, Durability::Whenever);
            }
            // A link that flaps is not worth a write each time.
            let interval = if online {
                WRITE_INTERVAL
            } else {
                NOTE_INTERVAL
            };
            if written.is_none_or(|written| written.elapsed() >= interval) {
                written = Some(Instant::now());
                manager.notes.commit().await;
            }
        }
        tokio::select! {
            _ = link.changed() => {}
            () = sleep_until(next_beat(NOTE_INTERVAL)) => {}
        }
    }
}

/// The last time that a server told, in seconds since 1970.
pub async fn last_server_time(store: &Store) -> Option<u64> {
    let notes = super::notes(store);
    notes.loaded().await;
    noted_server_time(&notes)
}

pub(super) fn noted_server_time(notes: &PersistentMap<Note>) -> Option<u64> {
    match notes.read(|notes| notes.get(SERVER_KEY).cloned())? {
        Note::LastOnline(seconds) => Some(seconds),
        _ => None,
    }
}

impl Manager {
    /// `None` if it was never online, or the clock has since gone back.
    pub(super) fn offline_for(&self) -> Option<Duration> {
        let started = match *self.outage.lock() {
            _ if self.upstream.link().serves(&Credential::Node) => {
                return Some(Duration::ZERO);
            }
            Outage::None => return Some(Duration::ZERO),
            Outage::Since(heard) => return Some(heard.elapsed()),
            Outage::SinceBefore(started) => started,
        };
        let Some(Note::LastOnline(seconds)) = self.notes.read(|notes| notes.get(KEY).cloned())
        else {
            return None;
        };
        let since = SystemTime::UNIX_EPOCH
            .elapsed()
            .ok()?
            .checked_sub(Duration::from_secs(seconds))?;
        Some(since.max(started.elapsed()))
    }
}
