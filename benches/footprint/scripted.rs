//! The reference node and the large node.

use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::cloud::{CORE, Cloud, NODE, PODS, Write, pod_updates};
use crate::harness::lab::turn;
use crate::harness::reflector::{Reflector, SERVICES, SLICES, collections};
use crate::harness::wait::PATIENCE;
use crate::readers::{Accounts, Readers, ask, through_agent};
use crate::rig::{DAY, Rig, Subject, Usage, finish};
use crate::table::{Figures, Measure::*, median};

const POD_LIST: &str = "/api/v1/pods";
const SLICE_UPDATES: usize = 1000;
const POD_UPDATES: usize = 100;
const GETS: usize = 500;
const OUTAGE: Duration = Duration::from_secs(45);

pub fn run(subject: &Subject, services: usize, quiet: &Barrier) -> Figures {
    let mine = turn();
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, services);
    cloud.register();
    let pods = cloud.add_pods(PODS, |_| {});
    let accounts = Accounts::new(&cloud);
    let before = rig.usage();
    rig.start();
    let readers = Readers::start(&accounts, PODS, &rig.edge);
    readers.request_tokens(&pods, &rig.edge);
    for reader in readers.of(SERVICES).chain(readers.of(SLICES)) {
        assert_eq!(reader.listed.load(Relaxed), services + 1, "{}", reader.path);
    }
    drop(mine);
    let sync = rig.settled_usage_since(before);

    quiet.wait();
    let (idle, usual) = rig.idle();
    let sync = sync.above(usual);
    let mut figures = Figures::from([
        (Binary, subject.path().metadata().unwrap().len() as f64),
        (IdleMemory, rig.memory("VmRSS")),
        (IdleAnonymous, rig.memory("RssAnon")),
        (IdleCpu, idle.cpu / idle.time * DAY),
        (IdleFlash, idle.flash / idle.time * DAY),
        (IdleUplink, idle.uplink / idle.time * DAY),
        (SyncCpu, sync.cpu),
        (SyncFlash, sync.flash),
        (SyncUplink, sync.uplink),
    ]);
    quiet.wait();

    let (used, delay) = undisturbed(|| {
        let writes = cloud.slice_updates().take(SLICE_UPDATES);
        update(&rig, &cloud, &readers, SLICES, 20.0, writes)
    });
    let (used, count) = (used.above(usual), SLICE_UPDATES as f64);
    figures.extend([
        (SliceCpu, used.cpu / count),
        (SliceFlash, used.flash / count),
        (SliceUplink, used.uplink / count),
        (SliceDelay, delay),
    ]);
    let (used, delay) = undisturbed(|| {
        let writes = pod_updates().take(POD_UPDATES);
        update(&rig, &cloud, &readers, POD_LIST, 5.0, writes)
    });
    let (used, count) = (used.above(usual), POD_UPDATES as f64);
    figures.extend([
        (PodCpu, used.cpu / count),
        (PodFlash, used.flash / count),
        (PodDelay, delay),
        (GetDelay, added_to_a_get(&rig, &cloud)),
        (CatchUp, catch_up(&rig, &cloud, &readers)),
    ]);

    rig.settled_usage_since(before);
    let mine = turn();
    rig.await_calm();
    let before = rig.usage();
    drop(readers);
    rig.stop(true);
    rig.start();
    let readers = Readers::start(&accounts, PODS, &rig.edge);
    drop(mine);
    let restart = rig.settled_usage_since(before).above(usual);

    drop(readers);
    figures.extend([
        (RestartFlash, restart.flash),
        (RestartUplink, restart.uplink),
        (BlackHole, start_in_a_black_hole(&mut rig, services)),
        (PeakMemory, rig.peak()),
    ]);
    figures
}

fn undisturbed<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let found = (0..12).find_map(|_| attempt());
    found.expect("the agent does not list again during every attempt")
}

/// Also returns how much later the first of the readers has an update than a direct watch.
/// `None` if the agent listed meanwhile, which is no cost of the updates.
fn update(
    rig: &Rig,
    cloud: &Cloud,
    readers: &Readers,
    collection: &str,
    per_second: f64,
    writes: impl Iterator<Item = Write> + Send + 'static,
) -> Option<(Usage, f64)> {
    let mine = turn();
    let (reader, mut direct) = (readers.of(collection).next().unwrap(), Readers::default());
    direct.add(&cloud.direct(), &reader.path, &cloud.runtime);
    direct.await_watching();
    rig.await_calm();
    let relists = rig.relists();
    let before = rig.usage();
    let versions = finish(&cloud.runtime, cloud.pace(per_second, writes));
    for each in [readers, &direct] {
        each.await_version(collection, versions.last().unwrap().0);
    }
    let [through, straight] = [reader, direct.of(collection).next().unwrap()]
        .map(|each| each.arrivals.lock().unwrap().clone());
    let delays = versions.iter().map(|(version, _)| {
        let (through, straight) = (through[version], straight[version]);
        (through - straight).as_secs_f64() - (straight - through).as_secs_f64()
    });
    let delay = median(delays.collect());
    drop((direct, mine));
    (rig.relists() == relists).then_some(())?;
    let used = rig.settled_usage_since(before);
    (rig.relists() == relists).then_some((used, delay))
}

/// Of a pod, as kubelet gets one before it reports on it.
fn added_to_a_get(rig: &Rig, cloud: &Cloud) -> f64 {
    let _mine = turn();
    let ways = [through_agent("kubelet", None), cloud.direct()];
    let [through, straight] = finish(&rig.edge, async move {
        let mut times = [Vec::new(), Vec::new()];
        for count in 0..GETS {
            let path = format!("{CORE}/pods/pod-{}", count % PODS);
            for (way, times) in ways.iter().zip(&mut times) {
                tokio::time::sleep(Duration::from_millis(5)).await;
                let began = Instant::now();
                ask(way, "GET", &path, Bytes::new()).await.unwrap();
                times.push(began.elapsed().as_secs_f64());
            }
        }
        times.map(median)
    });
    through - straight
}

fn catch_up(rig: &Rig, cloud: &Cloud, readers: &Readers) -> f64 {
    rig.lab.run(&["cut", "reject"]);
    sleep(OUTAGE);
    // It takes no turn, which would make the outage longer.
    rig.lab.run(&["heal"]);
    let healed = Instant::now();
    let update = cloud.write(cloud.slice_updates().next().unwrap());
    readers.await_version(SLICES, crate::harness::objects::version(&update));
    healed.elapsed().as_secs_f64()
}

/// Infinite if a list stays incomplete.
fn start_in_a_black_hole(rig: &mut Rig, services: usize) -> f64 {
    let _mine = turn();
    // Killed while it stores a list, yurthub would have only part of it.
    rig.await_calm();
    rig.stop(false);
    rig.lab.run(&["cut", "drop"]);
    let kubelet = through_agent("kubelet", None);
    let began = Instant::now();
    rig.launch();
    let listing = [(POD_LIST, PODS), (SERVICES, services + 1)].map(|(collection, items)| {
        let mut paths = collections("kubelet", NODE).into_iter();
        let path = paths.find(|path| path.starts_with(collection)).unwrap();
        let reader = Reflector::new(&kubelet, &path);
        async move {
            while reader.list().await.is_err() || reader.listed.load(Relaxed) != items {
                if began.elapsed() > PATIENCE {
                    eprintln!("{} of {items} items in {path}", reader.listed.load(Relaxed));
                    return false;
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            true
        }
    });
    let whole = finish(&rig.edge, futures_util::future::join_all(listing));
    match whole.contains(&false) {
        true => f64::INFINITY,
        false => began.elapsed().as_secs_f64(),
    }
}
