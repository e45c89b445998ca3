//! All that decides how an object is shown, besides the object and the client.

use std::sync::{Arc, OnceLock};

use tokio::sync::watch::{Receiver, Sender};

use super::filter::Facts;
use crate::node::journal::Changes;
use crate::node::{Node, Statuses};

/// How much has been read since the start. What a boot needs first does not wait for the bulk file.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Loaded {
    Nothing,
    BootFile,
    Everything,
}

/// The inputs at one moment. A part that has not changed is the same `Arc`.
#[derive(Clone)]
pub struct Inputs {
    pub facts: Arc<Facts>,
    pub statuses: Arc<Statuses>,
    pub journal: Arc<Changes>,
}

pub struct CurrentInputs {
    facts: Sender<(Loaded, Arc<Facts>)>,
    statuses: Receiver<Arc<Statuses>>,
    journal: Receiver<Arc<Changes>>,
    first: OnceLock<Inputs>,
}

impl CurrentInputs {
    pub fn new(facts: Facts, node: &Node) -> Self {
        Self {
            facts: Sender::new((Loaded::Nothing, Arc::new(facts))),
            statuses: node.statuses.subscribe(),
            journal: node.journal.subscribe(),
            first: OnceLock::new(),
        }
    }

    pub fn get(&self) -> Inputs {
        Inputs {
            facts: self.facts.borrow().1.clone(),
            statuses: self.statuses.borrow().clone(),
            journal: self.journal.borrow().clone(),
        }
    }

    /// As the last run left them, and so as a client from before the restart may have seen them.
    pub fn first(&self) -> Option<&Inputs> {
        self.first.get()
    }

    pub async fn loaded(&self, enough: Loaded) -> Inputs {
        let _ = self.facts.subscribe().wait_for(|now| now.0 >= enough).await;
        self.get()
    }

    /// Safe to cancel.
    pub async fn until(&self, test: impl Fn(&Inputs) -> bool) -> Inputs {
        let (mut facts, mut statuses) = (self.facts.subscribe(), self.statuses.clone());
        let mut journal = self.journal.clone();
        loop {
            if let Some(now) = Some(self.get()).filter(&test) {
                return now;
            }
            tokio::select! {
                _ = facts.changed() => {}
                Ok(()) = statuses.changed() => {}
                Ok(()) = journal.changed() => {}
            }
        }
    }

    pub fn publish(&self, loaded: Loaded, facts: &Facts) {
        self.facts.send_if_modified(|current| {
            let differs = *current.1 != *facts;
            if differs {
                current.1 = Arc::new(facts.clone());
            }
            std::mem::replace(&mut current.0, loaded) != loaded || differs
        });
        if loaded == Loaded::Everything {
            self.first.get_or_init(|| self.get());
        }
    }
}
