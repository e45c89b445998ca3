//! Judges what one client was told, from a list up to the next.

use super::ledger::{Change, Era, Ledger, Object, State};
use super::questions::Question;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Told {
    Added(usize, Object),
    Modified(usize, Object),
    /// The object as it last was in the selection, with the event's version.
    Deleted(usize, Object),
    Bookmark(u64),
    /// The client began another watch, after this version.
    Resumed(u64),
}

#[derive(Clone, Debug)]
pub struct Stretch {
    /// What the client asked the list to be no older than.
    pub oldest: u64,
    pub version: u64,
    pub listed: State,
    pub told: Vec<Told>,
}

impl Stretch {
    /// All of it must belong to one era. That may be a past one, which a cut-off agent still serves.
    pub fn check(&self, question: &Question, ledger: &Ledger) -> Result<(), String> {
        let mut faults = Vec::new();
        for era in ledger.past.iter().chain([&ledger.present]).rev() {
            match self.check_in(question, era) {
                Ok(()) => return Ok(()),
                Err(fault) => faults.push(fault),
            }
        }
        let (eras, furthest) = (
            faults.into_iter().enumerate().rev(),
            |it: &(_, (usize, _))| it.1.0,
        );
        let (age, (at, fault)) = eras.max_by_key(furthest).unwrap();
        let lead = &self.told[at.saturating_sub(6)..at];
        Err(format!(
            "{fault}\nafter a list at {}, as judged {age} restores back; it was last told {lead:#?}",
            self.version
        ))
    }

    /// A fault comes with how much had been told by then.
    fn check_in(&self, question: &Question, era: &Era) -> Result<(), (usize, String)> {
        let state = question.answer(era.state(question.kind, self.version));
        if !(self.oldest..=era.end).contains(&self.version) {
            return Err((0, format!("a list is not in {}..={}", self.oldest, era.end)));
        }
        if self.listed != state {
            return Err((
                0,
                format!("a list has {:?}, and not {state:?}", self.listed),
            ));
        }
        let changes = era.split(question.kind, self.version).1.iter();
        let mut due = changes
            .filter_map(|change| event(question, change))
            .peekable();
        let mut cursor = self.version;
        for (count, &told) in (1..).zip(&self.told) {
            let next = due.peek().copied();
            let fault = |what| Err((count, format!("{what}: {told:?}, when {next:?} was due")));
            match (told, next) {
                (Told::Resumed(_), _) => {}
                (Told::Bookmark(at), _) if at < cursor => return fault("a bookmark goes back"),
                (Told::Bookmark(at), _) if at > era.end => return fault("a bookmark is invented"),
                (Told::Bookmark(at), Some((version, _))) if version <= at => {
                    return fault("a bookmark passes an event");
                }
                (Told::Bookmark(at), _) => cursor = at,
                (_, Some((version, event))) if event == told => {
                    cursor = version;
                    due.next();
                }
                _ => return fault("an event is out of turn"),
            }
        }
        Ok(())
    }
}

/// What a watcher is to be told of a change, if anything.
fn event(question: &Question, change: &Change) -> Option<(u64, Told)> {
    let Change { version, slot, .. } = *change;
    let told = match [change.before, change.after[slot]].map(|it| question.select(slot, it)) {
        [None, None] => return None,
        [None, Some(new)] => Told::Added(slot, new),
        [Some(_), Some(new)] => Told::Modified(slot, new),
        [Some(old), None] => Told::Deleted(slot, Object { version, ..old }),
    };
    Some((version, told))
}
