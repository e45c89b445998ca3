//! The writes for one node that are under way, have just been made, or have failed.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::writes::{Target, Write, WriteError};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// How often the pause doubles, for an urgent write and for any other.
const DOUBLINGS: (u32, u32) = (3, 6);
/// How many failures in a row are worth telling of. A conflict usually means that our watch lags.
const REFUSALS: u32 = 2;
const CONFLICTS: u32 = 5;

pub enum Attempt {
    Now,
    At(Instant),
    /// It is under way, or done, and the cache has yet to show that.
    Made,
}

#[derive(Default)]
pub struct Attempts {
    under_way: HashSet<Target>,
    /// Versions of objects that we have written over, and whether the last pass saw each.
    superseded: HashMap<Box<str>, bool>,
    setbacks: HashMap<Target, Setback>,
}

struct Setback {
    cause: WriteError,
    version: Box<str>,
    count: u32,
    at: Instant,
    /// By the last pass.
    wanted: bool,
}

impl Attempts {
    pub fn is_empty(&self) -> bool {
        self.under_way.is_empty() && self.superseded.is_empty() && self.setbacks.is_empty()
    }

    pub fn under_way(&self) -> usize {
        self.under_way.len()
    }

    pub fn is_superseded(&self, write: &Write) -> bool {
        self.superseded.contains_key(write.version())
    }

    pub fn has_failed(&self, write: &Write) -> bool {
        self.setbacks.contains_key(&write.target())
    }

    /// When a write that a pass wants may be sent.
    pub fn consider(&mut self, write: &Write, urgent: bool) -> Attempt {
        let target = write.target();
        let outdated = |last: &Setback| last.cause.is_stale() && *last.version != *write.version();
        if self.setbacks.get(&target).is_some_and(outdated) {
            self.setbacks.remove(&target);
        }
        let retry = self.setbacks.get_mut(&target).map(|setback| {
            setback.wanted = true;
            let most = if urgent { DOUBLINGS.0 } else { DOUBLINGS.1 };
            setback.at + FIRST_PAUSE * (1 << (setback.count - 1).min(most))
        });
        if let Some(seen) = self.superseded.get_mut(write.version()) {
            *seen = true;
            return Attempt::Made;
        }
        match retry {
            _ if self.under_way.contains(&target) => Attempt::Made,
            Some(time) if time > Instant::now() => Attempt::At(time),
            _ => Attempt::Now,
        }
    }

    /// Why it keeps failing, if it does.
    pub fn refusal(&self, write: &Write) -> Option<&WriteError> {
        let Setback { cause, count, .. } = self.setbacks.get(&write.target())?;
        (*count
            >= if cause.is_stale() {
                CONFLICTS
            } else {
                REFUSALS
            })
        .then_some(cause)
    }

    /// Ends a pass.
    pub fn forget_unwanted(&mut self) {
        self.superseded.retain(|_, seen| std::mem::take(seen));
        (self.setbacks).retain(|_, setback| std::mem::take(&mut setback.wanted));
    }

    pub fn begin(&mut self, write: &Write) {
        self.under_way.insert(write.target());
    }

    pub fn end(&mut self, write: &Write, outcome: Result<(), WriteError>) {
        let (target, version) = (write.target(), write.version().into());
        self.under_way.remove(&target);
        let earlier = self.setbacks.remove(&target);
        let Err(cause) = outcome else {
            self.superseded.insert(version, false);
            return;
        };
        let setback = Setback {
            cause,
            version,
            count: earlier.map_or(1, |earlier| earlier.count.saturating_add(1)),
            at: Instant::now(),
            wanted: false,
        };
        self.setbacks.insert(target, setback);
    }
}
