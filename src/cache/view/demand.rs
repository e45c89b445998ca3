//! Who wants a view, and which of its watchers must end. Pure.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::Version;

/// How long a view stays followed after its last watcher, who usually comes straight back.
pub const LINGER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Demand {
    watchers: usize,
    /// Requests that wait for the server to confirm the view.
    waiters: usize,
    /// The node's pods need it now.
    pinned: bool,
    linger_until: Option<Instant>,
    /// The furthest version that a watcher has started from.
    furthest: Version,
    /// The version that the server had when it was last found not to have reached that.
    reached: Version,
    generations: Generations,
}

/// Each count goes up to end the watchers that began before.
#[derive(Clone, Copy, Default)]
pub struct Generations {
    closed: u64,
    history: u64,
    unreached: u64,
}

impl Demand {
    pub fn is_watched(&self) -> bool {
        self.watchers > 0
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    pub fn is_awaited(&self) -> bool {
        self.waiters + self.watchers > 0
    }

    /// Whether it is followed with no end in sight.
    pub fn is_wanted(&self) -> bool {
        self.is_watched() || self.pinned
    }

    /// Whether its reflector should keep a watch on the server.
    pub fn is_followed(&self, now: Instant) -> bool {
        self.is_wanted() || self.lingers_until(now).is_some()
    }

    /// Until when it is followed, if only for the sake of clients that have gone.
    pub fn lingers_until(&self, now: Instant) -> Option<Instant> {
        (self.linger_until).filter(|end| now < *end && !self.is_wanted())
    }

    /// Goes up each time that the history which watchers have followed is lost.
    pub fn history(&self) -> u64 {
        self.generations.history
    }

    pub fn furthest(&self) -> Version {
        self.furthest
    }

    pub fn set_pinned(&mut self, pinned: bool) {
        self.pinned = pinned;
    }

    pub fn linger(&mut self, until: Instant) {
        self.linger_until = self.linger_until.max(Some(until));
    }

    pub fn stop_lingering(&mut self) {
        self.linger_until = None;
    }

    pub(super) fn add_waiter(&mut self) {
        self.waiters += 1;
    }

    pub(super) fn remove_waiter(&mut self) {
        self.waiters -= 1;
    }

    pub fn add_watcher(&mut self) -> Generations {
        self.watchers += 1;
        self.generations
    }

    /// Notes the version from which a watcher starts.
    pub fn start_watcher(&mut self, start: Version) -> Generations {
        self.furthest = self.furthest.max(start);
        self.generations
    }

    pub fn remove_watcher(&mut self, since: Generations) {
        self.watchers -= 1;
        if !self.has_closed(since) {
            self.linger_until = Some(Instant::now() + LINGER);
        }
    }

    /// Ends the watchers, who will ask again, and stops following for their sake.
    pub fn close_watchers(&mut self) {
        self.generations.closed += 1;
        self.stop_lingering();
    }

    /// Ends all watchers with 410, since the history that they have followed is lost.
    pub fn expire_watchers(&mut self) {
        self.generations.history += 1;
    }

    /// Ends with 410 the watchers that started beyond what the server has, since they would
    /// silently skip events.
    pub fn expire_watchers_beyond(&mut self, reached: Version) {
        if std::mem::take(&mut self.furthest) > reached {
            self.generations.unreached += 1;
            self.reached = reached;
        }
    }

    pub fn has_closed(&self, since: Generations) -> bool {
        self.generations.closed != since.closed
    }

    pub fn has_expired(&self, since: Generations, start: Version) -> bool {
        self.generations.history != since.history
            || (self.generations.unreached != since.unreached && start > self.reached)
    }
}
