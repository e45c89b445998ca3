//! What one caller may be told, given what has happened to its objects and what it has been told.

use std::collections::{BTreeMap, BTreeSet};

pub const SLOTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    /// No two writes have the same.
    pub stamp: usize,
    pub red: bool,
}

pub type State = [Option<Object>; SLOTS];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    Get(usize),
    All,
    Red,
    Named(usize),
}

impl Question {
    pub fn all() -> impl Iterator<Item = Self> {
        let of_one = (0..SLOTS).flat_map(|slot| [Self::Get(slot), Self::Named(slot)]);
        of_one.chain([Self::All, Self::Red])
    }

    fn answer(self, state: &State) -> State {
        std::array::from_fn(|slot| {
            state[slot].filter(|object| match self {
                Self::Get(only) | Self::Named(only) => slot == only,
                Self::All => true,
                Self::Red => object.red,
            })
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// A get's 404 is a state without objects.
    State(State),
    Refused(u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Freshness {
    Latest,
    /// `resourceVersion=0`, or a reply that was on its way for a while.
    Any,
    Offline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Broken {
    NotTheServersAnswer,
    NeverExisted,
    OlderThanItsOwnWrite,
    OlderThanAnEarlierAnswer,
    NotAnsweredOffline,
    ServedAfterARefusal,
}

/// Times are indices into `states`.
#[derive(Default)]
pub struct Model {
    states: Vec<State>,
    /// When the caller itself last wrote each object.
    wrote: [usize; SLOTS],
    /// The earliest time that each question's last answer can be from.
    had: BTreeMap<Question, usize>,
    /// What has worked online, and so must offline.
    owed: BTreeSet<Question>,
    /// It has had a 403, and has not been given its rights back.
    pub refused: bool,
    story: Vec<String>,
    pub judged: usize,
    /// The first, with all that led to it.
    pub fault: Option<(Broken, String)>,
}

impl Model {
    pub fn new() -> Self {
        Self {
            states: vec![State::default()],
            ..Self::default()
        }
    }

    pub fn tell(&mut self, line: String) {
        self.story.push(line);
    }

    pub fn now(&self) -> State {
        *self.states.last().unwrap()
    }

    pub fn next_stamp(&self) -> usize {
        self.states.len()
    }

    pub fn change(&mut self, slot: usize, object: Option<Object>, own: bool) {
        let mut state = self.now();
        state[slot] = object;
        if own {
            self.wrote[slot] = self.states.len();
        } else if object.is_none() {
            self.owed.remove(&Question::Get(slot));
        }
        self.states.push(state);
    }

    /// From now on, 503 will do for whatever it has read.
    pub fn owe_nothing(&mut self) {
        self.owed.clear();
    }

    /// A kill may lose the changes that waited for their batch, but none of the caller's own.
    pub fn kill(&mut self) {
        self.had.clear();
    }

    pub fn judge(&mut self, question: Question, freshness: Freshness, answer: Answer) {
        self.tell(format!("{question:?}, {freshness:?}: {answer:?}"));
        self.judged += 1;
        if let Err(broken) = self.check(question, freshness, answer) {
            self.fault.get_or_insert((broken, self.story.join("\n")));
        }
    }

    fn check(
        &mut self,
        question: Question,
        freshness: Freshness,
        answer: Answer,
    ) -> Result<(), Broken> {
        let offline = freshness == Freshness::Offline;
        let given = match answer {
            Answer::Refused(403) if self.refused => return Ok(()),
            Answer::Refused(403 | 503) if offline && !self.owed.contains(&question) => {
                return Ok(());
            }
            Answer::Refused(_) if offline => return Err(Broken::NotAnsweredOffline),
            Answer::Refused(_) => return Err(Broken::NotTheServersAnswer),
            Answer::State(_) if self.refused => return Err(Broken::ServedAfterARefusal),
            Answer::State(given) => given,
        };
        let answers = Vec::from_iter(self.states.iter().map(|state| question.answer(state)));
        let had = self.had.entry(question).or_default();
        let has_own_write = |slot: usize| {
            let since = &answers[self.wrote[slot]..];
            since.iter().any(|answer| answer[slot] == given[slot])
        };
        if freshness == Freshness::Latest && answers.last() != Some(&given) {
            return Err(Broken::NotTheServersAnswer);
        } else if !answers.contains(&given) {
            return Err(Broken::NeverExisted);
        } else if !(0..SLOTS).all(has_own_write) {
            return Err(Broken::OlderThanItsOwnWrite);
        }
        let later = answers[*had..].iter().position(|answer| *answer == given);
        *had += later.ok_or(Broken::OlderThanAnEarlierAnswer)?;
        if !offline {
            self.owed.insert(question);
        }
        Ok(())
    }
}
