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
use crate::rig::{DAY, Rig, Subject, Usage, finish, idle_time};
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
    cloud.add_pods(|_| {});
    let accounts = Accounts::new(&cloud);
    let before = rig.usage();
    rig.start();
    let readers = Readers::start(&accounts, &rig.edge);
    for reader in readers.of(SERVICES).chain(readers.of(SLICES)) {
        assert_eq!(reader.listed.load(Relaxed), services + 1, "{}", reader.path);
    }
    drop(mine);
    let sync = rig.settled_usage_since(before);

    quiet.wait();
    let before = rig.usage();
    sleep(idle_time());
    let idle = rig.usage_since(before);
    let sync = sync.above(idle);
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

    let writes = cloud.slice_updates().take(SLICE_UPDATES);
    let (used, delay) = update(&rig, &cloud, &readers, SLICES, 20.0, writes);
    let (used, count) = (used.above(idle), SLICE_UPDATES as f64);
    figures.extend([
        (SliceCpu, used.cpu / count),
        (SliceFlash, used.flash / count),
        (SliceUplink, used.uplink / count),
        (SliceDelay, delay),
    ]);
    let writes = pod_updates().take(POD_UPDATES);
    let (used, delay) = update(&rig, &cloud, &readers, POD_LIST, 5.0, writes);
    let (used, count) = (used.above(idle), POD_UPDATES as f64);
    figures.extend([
        (PodCpu, used.cpu / count),
        (PodFlash, used.flash / count),
        (PodDelay, delay),
        (GetDelay, added_to_a_get(&rig, &cloud)),
        (CatchUp, catch_up(&rig, &cloud, &readers)),
    ]);

    rig.settled_usage_since(before);
    let mine = turn();
    let before = rig.usage();
    drop(readers);
    rig.stop(true);
    rig.start();
    let readers = Readers::start(&accounts, &rig.edge);
    drop(mine);
    let restart = rig.settled_usage_since(before).above(idle);

    drop(readers);
    figures.extend([
        (RestartFlash, restart.flash),
        (RestartUplink, restart.uplink),
        (BlackHole, start_in_a_black_hole(&mut rig, services)),
        (PeakMemory, rig.peak()),
    ]);
    figures
}

/// Also returns how much later the first of the readers has an update than a direct watch.
fn update(
    rig: &Rig,
    cloud: &Cloud,
    readers: &Readers,
    collection: &str,
    per_second: f64,
    writes: impl Iterator<Item = Write> + Send + 'static,
) -> (Usage, f64) {
    let mine = turn();
    let (reader, mut direct) = (readers.of(collection).next().unwrap(), Readers::default());
    direct.add(&cloud.direct(), &reader.path, &cloud.runtime);
    direct.await_watching();
    let before = rig.usage();
    let versions = finish(&cloud.runtime, cloud.pace(per_second, writes));
    for each in [readers, &direct] {
        each.await_version(collection, *versions.last().unwrap());
    }
    let [through, straight] = [reader, direct.of(collection).next().unwrap()]
        .map(|each| each.arrivals.lock().unwrap().clone());
    let delays = versions.iter().map(|version| {
        let (through, straight) = (through[version], straight[version]);
        (through - straight).as_secs_f64() - (straight - through).as_secs_f64()
    });
    let delay = median(delays.collect());
    drop((direct, mine));
    (rig.settled_usage_since(before), delay)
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

fn start_in_a_black_hole(rig: &mut Rig, services: usize) -> f64 {
    let _mine = turn();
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
                assert!(began.elapsed() < PATIENCE, "no whole list of {path}");
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        }
    });
    finish(&rig.edge, futures_util::future::join_all(listing));
    began.elapsed().as_secs_f64()
}
