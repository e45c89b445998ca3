//! A client that behaves as client-go's reflector does, and keeps a diary of what it is told.

use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, sleep};
use std::time::Duration;

use serde::Deserialize;

use super::check::{Stretch, Told};
use super::ledger::{Object, State};
use super::questions::Question;
use crate::harness::http::{Client, JSON, query};

#[derive(Default)]
pub struct Diary {
    pub stretches: Vec<Stretch>,
    /// The client's cache.
    pub state: State,
    pub events: usize,
    /// Why its last request ended.
    pub last_end: String,
    /// What no server would send.
    pub nonsense: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// It gets its state with `sendInitialEvents`.
    streams: bool,
    pages: bool,
    bookmarks: bool,
    slow: bool,
    /// It hangs up, and comes back with or without its cache.
    flighty: bool,
}

impl Habits {
    pub fn draw(rng: &mut fastrand::Rng) -> Self {
        let [streams, pages, plain, slow, flighty] =
            [3, 3, 5, 5, 3].map(|odds| rng.u8(..odds) == 0);
        Self {
            streams,
            pages,
            bookmarks: streams || !plain,
            slow,
            flighty,
        }
    }
}

/// A list, an object or a `Status`, as far as it matters here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    metadata: Metadata,
    items: Vec<Body>,
    code: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    r#continue: String,
    labels: Marks,
    annotations: Marks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Marks {
    colour: String,
    stamp: String,
    #[serde(rename = "k8s.io/initial-events-end")]
    initial_events_end: String,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Body,
}

#[derive(Debug)]
enum End {
    Closed,
    Broken,
    Refused(u16),
    Nonsense(String),
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::Broken
    }
}

fn nonsense(what: impl ToString) -> End {
    End::Nonsense(what.to_string())
}

impl Body {
    fn version(&self) -> Result<u64, End> {
        self.metadata.resource_version.parse().map_err(nonsense)
    }

    /// With its slot. `None` for the cluster's own Service.
    fn object(&self) -> Result<Option<(usize, Object)>, End> {
        let Some(slot) = self.metadata.name.strip_prefix('o') else {
            return Ok(None);
        };
        let object = Object {
            version: self.version()?,
            stamp: self.metadata.annotations.stamp.parse().map_err(nonsense)?,
            red: self.metadata.labels.colour == "red",
        };
        Ok(Some((slot.parse().map_err(nonsense)?, object)))
    }

    fn add_to(&self, state: &mut State) -> Result<(), End> {
        match self.object()? {
            Some((slot, object)) if state[slot].replace(object).is_some() => {
                Err(nonsense(format!("o{slot} is listed twice")))
            }
            _ => Ok(()),
        }
    }
}

struct Reflector {
    question: Question,
    habits: Habits,
    rng: fastrand::Rng,
    diary: Weak<Mutex<Diary>>,
    /// The last version that it heard of. 0 asks for any state, and `None` for the latest.
    version: Option<u64>,
    synced: bool,
}

/// It runs for as long as its diary is kept.
pub fn start(question: Question, habits: Habits, rng: fastrand::Rng) -> Arc<Mutex<Diary>> {
    let diary = Arc::default();
    let reflector = Reflector {
        question,
        habits,
        rng,
        diary: Arc::downgrade(&diary),
        version: Some(0),
        synced: false,
    };
    thread::spawn(|| reflector.run());
    diary
}

impl Reflector {
    fn run(mut self) {
        while self.diary.strong_count() > 0 {
            let result = if self.synced || self.habits.streams {
                self.watch()
            } else {
                self.list()
            };
            let Err(end) = result else { continue };
            self.note(|diary| diary.last_end = format!("{end:?}, at {:?}", self.version));
            match end {
                End::Closed => continue,
                End::Nonsense(what) => return self.note(|diary| diary.nonsense = Some(what)),
                End::Refused(410 | 504) if self.synced => self.synced = false,
                End::Refused(410 | 504) => self.version = None,
                End::Broken | End::Refused(_) => {}
            }
            self.pause(400);
        }
    }

    fn pause(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..longest_ms)));
    }

    fn note(&self, write: impl FnOnce(&mut Diary)) {
        if let Some(diary) = self.diary.upgrade() {
            write(&mut diary.lock().unwrap());
        }
    }

    fn client(&self, form: &str) -> Client {
        let client = self.question.client.timeout(Duration::from_secs(20));
        if self.question.metadata_only {
            client.with("accept", &format!("{JSON};as={form};g=meta.k8s.io;v=v1"))
        } else {
            client
        }
    }

    fn version_parameter(&self) -> String {
        let version = self.version.map(|version| version.to_string());
        format!("resourceVersion={}", version.unwrap_or_default())
    }

    fn list(&mut self) -> Result<(), End> {
        // With a limit, a version would ask for that very state.
        let limit = if self.habits.pages && self.version <= Some(0) {
            3
        } else {
            0
        };
        let (mut from, mut state, mut version) = (self.version_parameter(), State::default(), None);
        loop {
            let path = query(&self.question.path, &format!("limit={limit}&{from}"));
            let reply = self
                .client("PartialObjectMetadataList")
                .try_send("GET", &path, &[])?;
            if reply.status != 200 {
                return Err(End::Refused(reply.status));
            }
            let page: Body = serde_json::from_slice(&reply.body).map_err(nonsense)?;
            if *version.get_or_insert(page.version()?) != page.version()? {
                return Err(nonsense("a list's pages are of different versions"));
            }
            page.items
                .iter()
                .try_for_each(|item| item.add_to(&mut state))?;
            if page.metadata.r#continue.is_empty() {
                self.listed(page.version()?, state);
                return Ok(());
            }
            from = format!("continue={}", page.metadata.r#continue);
        }
    }

    fn listed(&mut self, version: u64, listed: State) {
        let oldest = self.version.replace(version).unwrap_or(0);
        self.synced = true;
        self.note(|diary| {
            diary.state = listed;
            diary.stretches.push(Stretch {
                oldest,
                version,
                listed,
                told: Vec::new(),
            });
        });
    }

    fn watch(&mut self) -> Result<(), End> {
        let mut parameters = format!(
            "watch=true&timeoutSeconds={}&allowWatchBookmarks={}&{}",
            self.rng.u8(1..10),
            self.habits.bookmarks,
            self.version_parameter()
        );
        if !self.synced {
            parameters += "&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
        }
        let path = query(&self.question.path, &parameters);
        let response = self
            .client("PartialObjectMetadata")
            .open("GET", &path, &[])?;
        if response.status != 200 {
            return Err(End::Refused(response.status));
        }
        if self.synced {
            self.told(Told::Resumed(self.version.unwrap()));
        }
        let mut initial = State::default();
        for line in BufReader::new(response).lines() {
            let event: Event = serde_json::from_str(&line?).map_err(nonsense)?;
            let (kind, body) = (&*event.r#type, &event.object);
            match (kind, self.synced) {
                ("ERROR", _) => return Err(End::Refused(body.code)),
                ("ADDED", false) => body.add_to(&mut initial)?,
                ("BOOKMARK", false) if body.metadata.annotations.initial_events_end == "true" => {
                    self.listed(body.version()?, initial);
                }
                ("BOOKMARK", true) if self.habits.bookmarks => {
                    self.told(Told::Bookmark(body.version()?));
                }
                (_, true) => match (kind, body.object()?) {
                    ("ADDED", Some((slot, it))) => self.told(Told::Added(slot, it)),
                    ("MODIFIED", Some((slot, it))) => self.told(Told::Modified(slot, it)),
                    ("DELETED", Some((slot, it))) => self.told(Told::Deleted(slot, it)),
                    _ => return Err(nonsense(format!("{kind} {}", body.metadata.name))),
                },
                (_, false) => return Err(nonsense(format!("{kind} among the initial events"))),
            }
            if self.habits.slow && self.rng.u8(..100) == 0 {
                self.pause(3000);
            }
            if self.habits.flighty && self.rng.u8(..60) == 0 {
                self.leave();
                break;
            }
        }
        Err(End::Closed)
    }

    fn leave(&mut self) {
        self.pause(1000);
        if self.rng.bool() {
            (self.synced, self.version) = (false, self.rng.bool().then_some(0));
        }
    }

    fn told(&mut self, told: Told) {
        let (version, change) = match told {
            Told::Added(slot, it) | Told::Modified(slot, it) => {
                (it.version, Some((slot, Some(it))))
            }
            Told::Deleted(slot, it) => (it.version, Some((slot, None))),
            Told::Bookmark(version) | Told::Resumed(version) => (version, None),
        };
        self.version = Some(version);
        self.note(|diary| {
            diary.stretches.last_mut().unwrap().told.push(told);
            if let Some((slot, object)) = change {
                diary.state[slot] = object;
                diary.events += 1;
            }
        });
    }
}
