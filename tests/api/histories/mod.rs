//! Watch histories. Many clients follow objects that keep changing, through faults of the link, the
//! agent and the servers. What each was told is checked against what the server did.

mod callers;
mod check;
mod churn;
mod faults;
mod journal;
mod ledger;
mod questions;
mod reflector;
mod restore;
mod standby;
mod world;

use std::collections::BTreeMap;
use std::time::Instant;

use crate::harness::settings::{seed, setting};
use faults::Fault;
use world::World;

/// After this many faults everything heals, and every client must reach the server's state.
const ROUND: usize = 50;

#[test]
fn every_client_is_told_the_servers_history() {
    let events = setting("HOLDFAST_EVENTS", 4000);
    let mut rng = fastrand::Rng::with_seed(seed());
    let plan = Fault::plan(&mut rng, setting("HOLDFAST_FAULTS", 12));
    let mut world = World::start(rng, setting("HOLDFAST_CLIENTS", 2));
    let (began, mut counts) = (Instant::now(), BTreeMap::<_, usize>::new());
    for (done, &fault) in (1..).zip(&plan) {
        let (at, heard) = (began.elapsed(), world.heard());
        eprintln!(
            "seed {}, fault {done}: {fault:?}, at {at:.1?} and {heard} events",
            seed()
        );
        fault.strike(&mut world);
        *counts.entry(fault).or_default() += 1;
        world.run_until_heard(events * done / plan.len());
        if done % ROUND == 0 || done == plan.len() {
            world.settle();
        }
    }
    let writes = world.churn.writes;
    let totals = world.finish();
    println!(
        "{totals:?} from {writes} writes in {:.0?}; {} faults: {counts:?}",
        began.elapsed(),
        plan.len()
    );
    assert!(
        totals.events >= events && totals.bookmarks > 0,
        "{totals:?}"
    );
}
