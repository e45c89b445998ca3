//! The site, its servers, the writer and the clients of one run.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::check::Told;
use super::churn::Churn;
use super::questions::{self, Question};
use super::reflector::{self, Diary, Habits};
use super::standby::Standby;
use crate::harness::cluster::Cluster;
use crate::harness::link::{Link, Shape};
use crate::harness::settings::seed;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, within};

/// A reflector may pause for 30 s, and a dead connection takes 27 s to be noticed.
const RECOVERY: Duration = PATIENCE.saturating_mul(2);
/// Leaves the machine to others when nothing holds the writer back.
const WRITE_TIME: Duration = Duration::from_millis(6);

/// What has been checked.
#[derive(Debug, Default)]
pub struct Totals {
    pub events: usize,
    pub bookmarks: usize,
    pub lists: usize,
    pub watches: usize,
}

struct Member {
    question: Question,
    habits: Habits,
    diary: Arc<Mutex<Diary>>,
    /// How much of the first stretch in the diary has been counted, if any.
    counted: Option<usize>,
}

impl Member {
    #[track_caller]
    fn fail(&self, fault: &str) -> ! {
        let Self {
            question, habits, ..
        } = self;
        panic!("seed {}: {} {habits:?}: {fault}", seed(), question.path);
    }
}

pub struct World {
    members: Vec<Member>,
    pub standby: Standby,
    pub site: Site,
    pub churn: Churn,
    pub rng: fastrand::Rng,
    /// The version at which etcd was last copied.
    pub backup: Option<u64>,
    totals: Totals,
}

impl World {
    pub fn start(mut rng: fastrand::Rng, clients_per_question: usize) -> Self {
        let site = Site::prepare(Cluster::start(&[]));
        site.grant(&site.user());
        let mut world = Self {
            members: Vec::new(),
            standby: Standby::of(&site.cluster),
            churn: Churn::new(site.admin.clone(), &site.name, rng.fork()),
            site,
            rng,
            backup: None,
            totals: Totals::default(),
        };
        world.shape_links(Shape::MOBILE);
        world.start_agent();
        for question in questions::all(&world.site) {
            for _ in 0..clients_per_question {
                let habits = Habits::draw(&mut world.rng);
                world.members.push(Member {
                    diary: reflector::start(question.clone(), habits, world.rng.fork()),
                    question: question.clone(),
                    habits,
                    counted: None,
                });
            }
        }
        world.settle();
        world
    }

    /// Each start draws how servers are chosen, and how far back a kill will put the bulk file.
    pub fn start_agent(&mut self) {
        let servers = self.links().map(Link::url).join(",");
        let agent = &mut self.site.agent;
        agent.flags.clear();
        agent.flag("--server-addr", &servers);
        agent.flag("--lb-mode", self.rng.choice(["rr", "priority"]).unwrap());
        agent.flag("--flush-interval", self.rng.choice(["1s", "60s"]).unwrap());
        agent.start();
    }

    pub fn links(&self) -> [&Link; 2] {
        [&self.site.link, &self.standby.link]
    }

    pub fn shape_links(&self, shape: Shape) {
        self.links().iter().for_each(|link| link.shape(Some(shape)));
    }

    pub fn heard(&self) -> usize {
        self.members
            .iter()
            .map(|each| each.diary.lock().unwrap().events)
            .sum()
    }

    /// Keeps writing until something holds.
    #[track_caller]
    pub fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        while !holds(self) {
            if began.elapsed() > RECOVERY {
                self.check();
                panic!("seed {}: not within {RECOVERY:?}: {what}", seed());
            }
            let next = Instant::now() + WRITE_TIME;
            self.churn.step();
            sleep(next.saturating_duration_since(Instant::now()));
        }
    }

    /// Keeps writing for a random time up to this.
    pub fn run_for(&mut self, longest_ms: u64) {
        let span = Duration::from_millis(self.rng.u64(..longest_ms));
        self.run_during(span);
    }

    pub fn run_during(&mut self, span: Duration) {
        let end = Instant::now() + span;
        self.run_until("the time is up", |_| Instant::now() >= end);
    }

    /// The next fault is to meet an agent that is delivering.
    pub fn run_until_heard(&mut self, events: usize) {
        let enough = events.max(self.heard() + self.members.len());
        self.run_until("the clients hear events", |world| world.heard() >= enough);
    }

    /// With no fault in force, every client must reach the server's state.
    pub fn settle(&mut self) {
        self.churn.touch_every_answer();
        self.churn.assert_agrees_with_server();
        let began = Instant::now();
        within(Duration::MAX, "every client has the server's state", || {
            let lag = self.members.iter().find_map(|each| {
                let (question, diary) = (&each.question, each.diary.lock().unwrap());
                let due = question.answer(self.churn.ledger.present.latest(question.kind));
                let Diary {
                    state, last_end, ..
                } = &*diary;
                (*state != due).then(|| {
                    (
                        each,
                        format!("stuck with {state:?}, not {due:?}, after {last_end}"),
                    )
                })
            });
            if let Some((member, lag)) = lag.as_ref().filter(|_| began.elapsed() > RECOVERY) {
                member.fail(lag);
            }
            let settled = lag.is_none();
            self.check();
            settled
        });
    }

    /// Judges the diaries, and drops the stretches that have ended.
    fn check(&mut self) {
        for member in &mut self.members {
            let mut diary = member.diary.lock().unwrap();
            if let Some(nonsense) = &diary.nonsense {
                member.fail(nonsense);
            }
            // With the diary held, so that nothing in it is newer.
            self.churn.ledger.present.end = self.site.cluster.revision();
            for (at, stretch) in diary.stretches.iter().enumerate() {
                let counted = member.counted.filter(|_| at == 0);
                if counted == Some(stretch.told.len()) {
                    continue;
                }
                if let Err(fault) = stretch.check(&member.question, &self.churn.ledger) {
                    member.fail(&fault);
                }
                self.totals.lists += usize::from(counted.is_none());
                for told in &stretch.told[counted.unwrap_or(0)..] {
                    match told {
                        Told::Bookmark(_) => self.totals.bookmarks += 1,
                        Told::Resumed(_) => self.totals.watches += 1,
                        _ => self.totals.events += 1,
                    }
                }
            }
            diary.stretches = Vec::from_iter(diary.stretches.pop());
            member.counted = diary.stretches.first().map(|stretch| stretch.told.len());
        }
    }

    pub fn finish(self) -> Totals {
        for member in &self.members {
            if member.diary.lock().unwrap().events == 0 {
                member.fail("it never heard an event");
            }
        }
        self.totals
    }
}
