//! What a fleet has asked of the server, by its audit log.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use crate::harness::cluster::{Cluster, is_probe};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    #[serde(rename = "auditID")]
    id: String,
    stage: String,
    verb: String,
    #[serde(rename = "requestURI")]
    uri: String,
    user: User,
    object_ref: Option<Subject>,
    request_received_timestamp: String,
}

#[derive(Deserialize)]
struct User {
    #[serde(default)]
    username: String,
}

#[derive(Deserialize)]
struct Subject {
    resource: String,
}

pub struct Load {
    fleet: &'static str,
    log: BufReader<File>,
    line: String,
    arrivals: Vec<SystemTime>,
    /// By verb and resource. A list of at most one object counts as a probe.
    pub kinds: BTreeMap<String, usize>,
    open_watches: BTreeSet<String>,
}

impl Load {
    /// Counts from now on.
    pub fn begin(cluster: &Cluster, fleet: &'static str) -> Self {
        let mut log = BufReader::new(File::open(cluster.audit_log()).unwrap());
        let length = log.get_ref().metadata().unwrap().len();
        log.seek_relative(length as i64).unwrap();
        Self {
            fleet,
            log,
            line: String::new(),
            arrivals: Vec::new(),
            kinds: BTreeMap::new(),
            open_watches: BTreeSet::new(),
        }
    }

    /// Reads on, and returns how many of the watches that it has counted are still open.
    pub fn open_watches(&mut self) -> usize {
        while self.log.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            let event = line
                .contains(self.fleet)
                .then(|| serde_json::from_str(&line));
            if let Some(Ok(event)) = event {
                self.count(event);
            }
        }
        self.open_watches.len()
    }

    fn count(&mut self, event: Event) {
        match &*event.stage {
            _ if !event.user.username.contains(self.fleet) => {}
            "RequestReceived" => {
                let at = humantime::parse_rfc3339(&event.request_received_timestamp);
                self.arrivals.push(at.unwrap());
                let resource = event.object_ref.map(|subject| subject.resource);
                let verb = if is_probe(&event.uri) {
                    "probe"
                } else {
                    &event.verb
                };
                let kind = format!("{verb} {}", resource.unwrap_or_default());
                *self.kinds.entry(kind).or_default() += 1;
                self.open_watches
                    .extend((event.verb == "watch").then_some(event.id));
            }
            "ResponseComplete" => drop(self.open_watches.remove(&event.id)),
            _ => {}
        }
    }

    pub fn requests(&self) -> usize {
        self.arrivals.len()
    }

    /// A verb, or a verb and a resource.
    pub fn of(&self, verb: &str) -> usize {
        let kinds = self.kinds.iter().filter(|(kind, _)| kind.starts_with(verb));
        kinds.map(|(_, count)| count).sum()
    }

    /// The most requests in any second.
    pub fn peak(&self) -> usize {
        let mut times = self.arrivals.clone();
        times.sort();
        let in_a_second = |(index, first): (usize, &SystemTime)| {
            times.partition_point(|time| *time < *first + Duration::from_secs(1)) - index
        };
        times.iter().enumerate().map(in_a_second).max().unwrap_or(0)
    }

    /// From the first request to the last.
    pub fn span(&self) -> Duration {
        let (first, last) = (self.arrivals.iter().min(), self.arrivals.iter().max());
        last.unwrap().duration_since(*first.unwrap()).unwrap()
    }
}
