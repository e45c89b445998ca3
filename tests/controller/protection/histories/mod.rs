//! Generated histories of heartbeats, taints, requests, refused and slow writes, and a restart.
//!
//! Each runs on a node that asks for autonomy and on one that never does, which is the control.
//! `HOLDFAST_SEED` chooses others, and `HOLDFAST_OUTAGE_SECONDS` makes them longer.

mod model;
mod subject;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::cloud::{Cloud, DURATION, MAINTENANCE, Mode, for_each_mode};
use super::obstacles::{HANG_SECONDS, Obstacle};
use crate::harness::chart::ACCOUNT;
use crate::harness::settings::{seed, setting};
use crate::harness::wait::{eventually, within};
use model::NEVER;
use subject::{LATE, PODS, Subject};

const HISTORIES: usize = 8;
const GRACE: Duration = Duration::from_secs(5);
const DURATIONS: [&str; 5] = ["8s", "8s", "15s", "3600s", "0"];
/// A write that hangs, and the pause after it.
const RETRY: f64 = HANG_SECONDS as f64 + 4.0;

#[derive(Clone, Copy, Debug)]
enum Event {
    Recover,
    Fail,
    /// One report that it is not Ready, and then silence.
    Boot,
    FallSilent,
    Maintain(bool),
    Request(Option<&'static str>),
    Obstruct(usize, Option<Obstacle>),
}

struct History {
    edge: Subject,
    control: Subject,
    /// With their times, the first last.
    events: Vec<(f64, Event)>,
}

fn generate(rng: &mut Rng, length: f64) -> Vec<(f64, Event)> {
    let mut events = vec![(0.0, Event::FallSilent)];
    let mut time = 0.0;
    while time < length {
        let later = time + f64::from(rng.u8(2..9));
        match rng.u8(..16) {
            0 | 1 => events.push((time, Event::Recover)),
            2 => events.push((time, Event::Fail)),
            3 | 4 => events.push((time, Event::Boot)),
            5..=7 => events.push((time, Event::FallSilent)),
            8 | 9 => events.push((time, Event::Maintain(rng.u8(..3) > 0))),
            10 => events.push((time, Event::Request(None))),
            11..=13 => events.push((time, Event::Request(rng.choice(DURATIONS)))),
            _ => {
                let pod = rng.usize(..PODS.len());
                let obstacle = rng.choice([Obstacle::Refusal, Obstacle::Hang]);
                events.push((time, Event::Obstruct(pod, obstacle)));
                events.push((later.min(length), Event::Obstruct(pod, None)));
            }
        }
        time += f64::from(rng.u8(2..6));
    }
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    events.reverse();
    events
}

impl History {
    fn new(cloud: &Cloud, index: usize, rng: &mut Rng, length: f64) -> Self {
        let subject = |kind| Subject::new(cloud.plane.node(&format!("{kind}-{index}")));
        let (edge, control) = (subject("edge"), subject("control"));
        edge.node.annotate(DURATION, rng.choice(DURATIONS));
        let events = generate(rng, length);
        Self {
            edge,
            control,
            events,
        }
    }

    /// At most one event, so that a sample shows each.
    fn advance(&mut self, cloud: &Cloud, now: f64) {
        let Some((_, event)) = self.events.pop_if(|(time, _)| *time <= now) else {
            return;
        };
        for (subject, asks) in [(&mut self.edge, true), (&mut self.control, false)] {
            subject.note(now, event);
            let node = &subject.node;
            match event {
                Event::Recover => node.resume(),
                Event::Fail => {
                    node.renew_lease_again();
                    node.report_not_ready();
                }
                Event::Boot => {
                    node.fall_silent();
                    node.report_not_ready();
                }
                Event::FallSilent => node.fall_silent(),
                Event::Maintain(on) => node.taint(MAINTENANCE, on),
                Event::Request(duration) if asks => node.annotate(DURATION, duration),
                Event::Obstruct(index, obstacle) if asks => {
                    let watched = &mut subject.pods[index];
                    cloud.obstacles().set(&watched.pod, obstacle);
                    watched.obstructed = obstacle.map_or(now + RETRY, |_| NEVER);
                }
                Event::Request(_) | Event::Obstruct(..) => {}
            }
        }
    }
}

fn run(mode: Mode) {
    let length = setting("HOLDFAST_OUTAGE_SECONDS", 30) as f64;
    let rng = &mut Rng::with_seed(2 * seed() + mode as u64);
    let cloud = Cloud::in_mode(mode, GRACE);
    let mut controller = cloud.plane.controller(&["--leader-elect=false"]);
    cloud.obstacles();
    let mut histories =
        Vec::from_iter((0..HISTORIES).map(|n| History::new(&cloud, n, rng, length)));
    eventually("each node is protected and has no taint", || {
        histories.iter().all(|history| {
            history.edge.pods[1].pod.toleration_seconds() != [Some(300); 2]
                && history.edge.node.taints().is_empty()
        })
    });

    let start = Instant::now();
    let clock = || start.elapsed().as_secs_f64();
    let stop = length * (0.3 + rng.f64() / 2.0);
    let (mut stopped, mut restarted, mut before) = (None, false, 0.0);
    within(Duration::MAX, "the histories end", || {
        if clock() >= stop && stopped.is_none() {
            controller.kill();
            stopped = Some(clock());
        }
        let away = stopped.filter(|_| !restarted);
        if away.is_some_and(|since| clock() >= since + 2.0) {
            controller.start();
            restarted = true;
        }
        for history in &mut histories {
            history.advance(&cloud, clock());
        }
        let asked = clock();
        let [pods, nodes] =
            ["pods", "nodes"].map(|kind| cloud.plane.admin.get(&format!("/api/v1/{kind}")).ok());
        for History { edge, control, .. } in &mut histories {
            edge.check(&nodes, &pods, before, clock());
            control.check(&nodes, &pods, before, clock());
            if let Some(since) = away {
                edge.unattended(since, clock());
            }
        }
        before = asked;
        clock() > length + LATE + 5.0
    });

    histories
        .iter()
        .for_each(|history| history.edge.check_readiness());
    let requests = cloud.plane.cluster.requests_by(ACCOUNT);
    let to_control = requests
        .iter()
        .map(|request| &request["objectRef"])
        .find(|object| {
            object["resource"] == "pods"
                && object["subresource"].is_null()
                && object["name"]
                    .as_str()
                    .is_some_and(|name| name.starts_with("control-"))
        });
    assert_eq!(to_control, None);
    let evicted = |subject: &Subject| subject.pods.iter().filter(|pod| pod.evicted).count();
    let edge: usize = histories.iter().map(|history| evicted(&history.edge)).sum();
    let control: usize = histories
        .iter()
        .map(|history| evicted(&history.control))
        .sum();
    println!("{mode:?}: {edge} pods were evicted with autonomy, and {control} without");
    assert!(edge > 0 && control > 0);
}

#[test]
fn pods_are_evicted_when_the_model_says_and_only_then() {
    for_each_mode(run);
}
