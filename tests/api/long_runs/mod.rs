//! Whatever is repeated, the agent comes back to where it began, or stays under a bound.
//!
//! With `HOLDFAST_MINUTES=20` it first goes on until the store is full and identities leave as fast as they come.
//! It then shows that nothing grows in so many further minutes.

mod round;

use std::fs;
use std::time::{Duration, Instant};

use crate::harness::cluster::Cluster;
use crate::harness::metrics::Scrape;
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, within};
use crate::operator;
use crate::services::SERVICES;
use round::{PASSING, Round, STRANGER_TOKEN};

const QUICK_ROUNDS: usize = 4;
/// What an identity has stored stays this long after its token has expired, with a minute to spare.
const ORPHAN_TIME: Duration = Duration::from_secs(660);
/// How long the first part goes on once the replica is full, however slow the machine.
const FULL_ROUNDS: usize = 50;
/// Answers are kept until they must make room, so these are bounds and not starting points.
const MAX_ENTRIES: u64 = 4096;
const QUOTA_MIB: u64 = 32;
const MAX_MEMORY_KIB: u64 = 32 << 10;
/// What the second part of a long run may add to the first's memory.
const MEMORY_SLACK_KIB: u64 = 768;
/// A thread that has read the store waits 12 s for more work, which audits give it.
const IDLE_READERS: u64 = 3;

#[derive(Clone, Copy, Debug)]
struct Vitals {
    descriptors: u64,
    threads: u64,
    tasks: u64,
    followed: u64,
    memory_kib: u64,
    entries: u64,
    store_kib: u64,
    /// While it is, up to 8 MiB of changes wait in memory.
    budget_spent: bool,
}

fn count(site: &Site, directory: &str) -> u64 {
    let entries = fs::read_dir(format!("/proc/{}/{directory}", site.agent.pid()));
    entries.unwrap().count() as u64
}

impl Vitals {
    fn of(site: &Site) -> Self {
        let scrape = Scrape::of(&site.agent);
        assert_eq!(scrape.series("holdfast_tasks", "").len(), 1);
        Self {
            descriptors: count(site, "fd"),
            threads: count(site, "task"),
            tasks: scrape.sum("holdfast_tasks", ""),
            followed: scrape.sum("holdfast_views", "state=followed"),
            memory_kib: site.agent.memory("RssAnon"),
            entries: scrape.sum("holdfast_views", "") + scrape.sum("holdfast_records", ""),
            store_kib: scrape.sum("holdfast_store_size_bytes", "") >> 10,
            budget_spent: scrape.sum("holdfast_store_write_budget_spent", "") > 0,
        }
    }

    fn is_back_at(&self, start: &Self) -> bool {
        self.descriptors <= start.descriptors
            && self.tasks <= start.tasks
            && self.followed <= start.followed
    }
}

/// Waits until all that the rounds have left running has ended, and their pods' Secrets have gone.
fn at_rest(site: &Site, start: &Vitals) -> Vitals {
    let (began, mut now) = (Instant::now(), *start);
    within(Duration::MAX, "the agent is back where it began", || {
        now = Vitals::of(site);
        let back = now.is_back_at(start);
        assert!(back || began.elapsed() < PATIENCE * 3, "{now:?}");
        back
    });
    // With no scrapes, whose work goes to each idle thread in turn and so keeps them all.
    within(PATIENCE * 3, "the idle threads have ended", || {
        count(site, "task") <= start.threads + IDLE_READERS
    });
    eventually("nothing of the pods is left", || {
        let left = ["secrets", "pods"].map(|kind| operator::text(site, &format!("cache {kind}")).1);
        !left.concat().contains(PASSING) && !operator::text(site, "cache").1.contains("secrets")
    });
    assert!(now.entries <= MAX_ENTRIES, "{now:?}");
    assert!(now.store_kib <= QUOTA_MIB << 10, "{now:?}");
    assert!(now.memory_kib <= MAX_MEMORY_KIB, "{now:?}");
    now
}

#[test]
fn whatever_is_repeated_the_agent_returns_to_where_it_began() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--cache-size", &format!("{QUOTA_MIB}MiB"));
    site.grant(&site.user());
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    let site = site.started();
    site.set("kube-root-ca.crt", "");
    let authority = site.agent.authority();
    // What stays for good: kubelet's watch, the Services, and a connection for callers.
    let _pods = operator::watch_pods(&site);
    let caller = site.local.bearer(&site.token("default"));
    let _lasting = [SERVICES, &site.path("limitranges")].map(|path| caller.watch(path, ""));
    // After a 401 the server takes no more requests on that connection, so an idle one joins it.
    caller.bearer("forged").get("/version").refused(401);
    caller.get("/version").ok();
    operator::await_check_passes(&site);
    let start = Vitals::of(&site);
    println!("seed {}, at the start: {start:?}", seed());

    let mut random = fastrand::Rng::with_seed(seed());
    let mut round = Round {
        site: &site,
        authority: &authority,
        random: &mut random,
    };
    let length = Duration::from_secs(60 * setting("HOLDFAST_MINUTES", 0) as u64);
    let (mut rounds, mut least) = (0, QUICK_ROUNDS);
    let mut go_on = |span: Duration| {
        let began = Instant::now();
        while rounds < least || began.elapsed() < span {
            round.run(rounds % 4 == 1);
            rounds += 1;
            if !span.is_zero() && Vitals::of(&site).entries < MAX_ENTRIES * 9 / 10 {
                least = rounds + FULL_ROUNDS;
            }
            if rounds % 50 == 0 {
                println!("in round {rounds}: {:?}", Vitals::of(&site));
            }
        }
        let (ended, vitals) = (Instant::now(), at_rest(&site, &start));
        println!("{:.0?} after {rounds} rounds: {vitals:?}", ended.elapsed());
        vitals
    };
    if length.is_zero() {
        go_on(length);
    } else {
        let (warm, end) = (go_on(STRANGER_TOKEN + ORPHAN_TIME), go_on(length));
        assert!(
            end.memory_kib <= warm.memory_kib + MEMORY_SLACK_KIB,
            "memory grew; the write budget is spent: {}",
            end.budget_spent
        );
        assert!(end.store_kib <= warm.store_kib * 5 / 4);
    }
}
