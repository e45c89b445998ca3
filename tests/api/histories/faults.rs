//! What goes wrong. Objects keep changing meanwhile, as long as there is a server to write to.

use super::world::World;
use crate::harness::link::{Link, Shape};
use crate::harness::wait::PATIENCE;

/// How many versions a restore loses at least: more than are written until all have noticed it.
const LOST: u64 = 200;
/// Until the agent watches at the other server: TCP, TLS, a probe, a check of the version, the watch.
const ROUND_TRIPS_TO_SWITCH: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Reset,
    Stall,
    BlackHole,
    Kill,
    Terminate,
    /// The link to one of two servers is reset.
    Switch,
    /// The same, and the other server hears late from etcd.
    Lag,
    /// One of two servers is killed.
    FailOver,
    /// etcd and the servers, which is when etcd is copied.
    Restart,
    /// While the agent is cut off, etcd and the server forget their history.
    Compaction,
    /// Versions go back, and stay behind until everybody has noticed.
    Restore,
    BumpedRestore,
}

/// In a thousand. In this order each is cheapest, given which servers are running.
const WEIGHTS: [(Fault, usize); 12] = [
    (Fault::Reset, 300),
    (Fault::Kill, 200),
    (Fault::Restart, 4),
    (Fault::Stall, 170),
    (Fault::Switch, 130),
    (Fault::Lag, 70),
    (Fault::FailOver, 5),
    (Fault::Terminate, 105),
    (Fault::Restore, 4),
    (Fault::BlackHole, 4),
    (Fault::Compaction, 4),
    (Fault::BumpedRestore, 4),
];

impl Fault {
    /// Each kind once, and then the rest in proportion to their weights.
    pub fn plan(rng: &mut fastrand::Rng, count: usize) -> Vec<Self> {
        let mut plan = Vec::from(WEIGHTS.map(|(fault, _)| fault));
        while plan.len() < count {
            let deck = WEIGHTS
                .iter()
                .flat_map(|&(fault, weight)| vec![fault; weight]);
            let mut deck = Vec::from_iter(deck);
            rng.shuffle(&mut deck);
            plan.extend(deck);
        }
        plan.truncate(count);
        plan
    }

    pub fn strike(self, world: &mut World) {
        let cluster = world.site.cluster.clone();
        match self {
            Self::Reset => {
                cut(world);
                world.run_for(300);
            }
            Self::Stall => {
                let stall = Shape::delay(world.rng.u64(300..2000));
                world.shape_links(stall);
                world.run_for(400);
                world.shape_links(Shape::MOBILE);
            }
            Self::BlackHole => {
                world.links().into_iter().for_each(Link::black_hole);
                world.run_for(2000);
                world.site.agent.await_link("down", PATIENCE);
            }
            Self::Kill | Self::Terminate => {
                if self == Self::Terminate {
                    assert!(world.site.agent.terminate().success());
                }
                world.site.agent.kill();
                world.run_for(200);
                // Some starts are offline, so that clients meet a replica that is behind them.
                let offline = world.rng.u8(..4) == 0;
                if offline {
                    cut(world);
                }
                world.start_agent();
                world.run_for(if offline { 600 } else { 1 });
            }
            Self::Switch => {
                world.standby.start(&cluster);
                let which = world.rng.usize(..2);
                world.links()[which].reset();
                world.run_until_heard(0);
            }
            Self::Lag => {
                world.standby.start(&cluster);
                let lag = Shape::delay(world.rng.u64(200..3000));
                world.standby.to_etcd.shape(Some(lag));
                world.run_for(300);
                world.site.link.reset();
                world.run_during(Shape::MOBILE.round_trip * ROUND_TRIPS_TO_SWITCH);
                world.run_for(800);
                world.standby.to_etcd.shape(None);
            }
            Self::FailOver => {
                world.churn.admin = world.standby.start(&cluster);
                cluster.stop_server();
                world.run_for(1000);
                world.settle();
                cluster.resume();
                world.churn.admin = cluster.admin.clone();
            }
            Self::Restart => {
                world.standby.stop();
                world.backup = Some(cluster.revision());
                cluster.back_up();
            }
            Self::Compaction => {
                cut(world);
                world.run_for(1000);
                world.standby.stop();
                cluster.stop_server();
                cluster.compact();
                cluster.resume();
                world.run_for(300);
            }
            Self::Restore | Self::BumpedRestore => restore(world, self == Self::BumpedRestore),
        }
        world.links().into_iter().for_each(Link::heal);
    }
}

fn cut(world: &World) {
    world.links().into_iter().for_each(Link::reset);
}

fn restore(world: &mut World, bumped: bool) {
    let (cluster, backup) = (world.site.cluster.clone(), world.backup.unwrap());
    if !bumped {
        // Nobody can tell a version that the server has reached again, so nobody is left at one.
        world.run_until("there is enough to lose", |_| {
            cluster.revision() > backup + LOST
        });
        world.settle();
    }
    let reboots = world.rng.bool();
    if reboots {
        assert!(world.site.agent.terminate().success());
    }
    cut(world);
    world.standby.stop();
    cluster.stop_server();
    world.churn.ledger.restore(cluster.revision(), backup);
    if bumped {
        cluster.restore_bumped();
    } else {
        cluster.restore();
    }
    (0..10).for_each(|_| world.churn.step());
    if reboots {
        world.start_agent();
    }
    world.links().into_iter().for_each(Link::heal);
    world.settle();
}
