//! Histories of what pods themselves do. Each gets, lists, watches and writes in a namespace of its
//! own, while the cloud changes its objects and withdraws its rights. In the outages between, it asks
//! all of its questions again.

mod caller;
mod model;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use crate::front::Front;
use crate::harness::cluster::Cluster;
use crate::harness::link::Shape;
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use caller::Caller;

/// Each has few kinds of step, since an answer that one kind stores would hide what another loses.
const CALLERS: usize = 16;
const STEPS_BETWEEN_OUTAGES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    Cut,
    Kill,
    Restart,
}

#[test]
fn no_caller_goes_back_in_time_loses_an_answer_or_keeps_a_withdrawn_right() {
    let mut rng = fastrand::Rng::with_seed(seed());
    let mut site = Site::prepare(Cluster::shared());
    let front = Mutex::new(Front::before(&mut site, seed()));
    site.link.shape(Some(Shape::MOBILE));
    let mut site = site.started();

    let (mut faults, mut judged) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for generation in 0..setting("HOLDFAST_GENERATIONS", 2) {
        let start = |index| Caller::new(&site, generation * CALLERS + index, rng.fork());
        let mut callers = Vec::from_iter((0..CALLERS).map(start));
        let mut outages = [Outage::Cut, Outage::Kill, Outage::Restart];
        rng.shuffle(&mut outages);
        for outage in outages {
            for _ in 0..STEPS_BETWEEN_OUTAGES {
                // All at once, so that they wait out their round trips together.
                thread::scope(|scope| {
                    for caller in &mut callers {
                        scope.spawn(|| caller.step(&site, &front));
                    }
                });
            }
            match outage {
                Outage::Cut => site.cut(),
                Outage::Kill => site.reboot_offline(),
                Outage::Restart => site.restart_offline(),
            }
            callers.iter_mut().for_each(|it| it.sit_out(outage));
            site.heal();
        }
        for model in callers.into_iter().map(Caller::finish) {
            judged += model.judged;
            if let Some((rule, story)) = model.fault {
                faults.entry(rule).or_default().push(story);
            }
        }
    }
    println!("{judged} answers were judged");
    let report = faults.iter().map(|(rule, stories)| {
        let shortest = stories.iter().min_by_key(|story| story.len()).unwrap();
        format!("\n{rule:?}, by {} callers:\n{shortest}\n", stories.len())
    });
    let report = String::from_iter(report);
    assert!(report.is_empty(), "seed {}:{report}", seed());
}
