//! How watchers keep up with EndpointSlices that change.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::report::{Figure, Line, Target, too_late};
use super::testbed::{PROGRAMS, Testbed, await_watching, until};
use crate::cloud::{self, CORE, Cloud, SERVER, Write};
use crate::harness::objects::version;
use crate::harness::reflector::{Reflector, SLICES};
use crate::harness::wait::PATIENCE;
use crate::readers::Readers;
use crate::rig::finish;
use crate::table::MB;

/// The index of the Service with 300 endpoints, which is past all others.
const LARGE_SERVICE: usize = 20_000;
const ITS_SLICES: usize = 3;
const ENDPOINTS_A_SLICE: usize = 100;

/// TCP starts slowly again after a pause. Without one, the watch that listed last would have a head start.
const QUIET: Duration = Duration::from_secs(4);
const STEADY: Duration = Duration::from_secs(20);
const BEFORE_OUTAGE: Duration = Duration::from_secs(3);
const OUTAGE: Duration = Duration::from_secs(30);
const AFTER_OUTAGE: Duration = Duration::from_secs(20);
/// How long after the last update a watcher is waited for.
const GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
enum Flow {
    Small,
    Large,
}

impl Flow {
    const BOTH: [Self; 2] = [Self::Small, Self::Large];

    fn label(self) -> &'static str {
        match self {
            Self::Small => "50 slice updates a second",
            Self::Large => "10 updates of 30 kB a second",
        }
    }

    /// Gives each update's version, and when the server had taken it.
    fn run(self, cloud: &Cloud, span: Duration) -> Vec<(u64, Instant)> {
        let (rate, updates): (_, Box<dyn Iterator<Item = Write> + Send>) = match self {
            Self::Small => (50.0, Box::new(cloud.slice_updates())),
            Self::Large => (10.0, Box::new(large_updates())),
        };
        let updates = updates.take((rate * span.as_secs_f64()) as usize);
        finish(&cloud.runtime, cloud.pace(rate, updates))
    }
}

pub fn steady(bed: &mut Testbed) -> Vec<Line> {
    Vec::from(Flow::BOTH.map(|flow| {
        let label = format!("{}: the most behind a direct watch", flow.label());
        let figure = bed.subject.map_or(Ok(0.0), |_| behind_direct(bed, flow));
        Line::time(label, Target::AtMost(1.0), figure)
    }))
}

/// The link has room for the direct watch beside the agent's.
fn behind_direct(bed: &mut Testbed, flow: Flow) -> Figure {
    let (mut readers, watcher) = watching(bed, &PROGRAMS)?;
    let direct = readers.add(&bed.cloud.direct(), SLICES, &bed.rig.edge);
    await_watching(&readers, PATIENCE)?;
    sleep(QUIET);
    let updates = flow.run(&bed.cloud, STEADY);
    let last = updates.last().unwrap().0;
    until(GRACE, || watcher.had(last).and(direct.had(last)).is_some())
        .map_err(|_| format!("over {} s", GRACE.as_secs()))?;
    let behind =
        |(version, _): &(u64, _)| watcher.had(*version).unwrap() - direct.had(*version).unwrap();
    Ok(updates.iter().map(behind).max().unwrap().as_secs_f64())
}

pub fn outage(bed: &mut Testbed) -> Vec<Line> {
    Vec::from(Flow::BOTH.map(|flow| {
        let label = format!("{}: caught up for good after 30 s of outage", flow.label());
        Line::time(label, Target::AtMost(10.0), caught_up(bed, flow))
    }))
}

/// From the link's return until the arrival of the last update that came over a second late.
fn caught_up(bed: &mut Testbed, flow: Flow) -> Figure {
    let (_readers, watcher) = watching(bed, &PROGRAMS)?;
    let (updates, healed) = std::thread::scope(|scope| {
        let updates = scope.spawn(|| flow.run(&bed.cloud, BEFORE_OUTAGE + OUTAGE + AFTER_OUTAGE));
        sleep(BEFORE_OUTAGE);
        bed.rig.lab.run(&["cut", "drop"]);
        sleep(OUTAGE);
        bed.rig.lab.run(&["heal"]);
        let healed = Instant::now();
        (updates.join().unwrap(), healed)
    });
    // No watch can have an update sooner than half a round trip after the server.
    let in_time = bed.shape.round_trip() / 2 + Duration::from_secs(1);
    let last = updates.last().unwrap().0;
    until(in_time, || watcher.had(last).is_some()).map_err(|_| too_late(AFTER_OUTAGE))?;
    let late = updates.iter().filter_map(|&(version, written)| {
        watcher.had(version).filter(|&had| had - written > in_time)
    });
    Ok((late.max().unwrap_or(healed) - healed).as_secs_f64())
}

pub fn rollout(bed: &mut Testbed) -> Vec<Line> {
    let label = "A rollout through a Service with 300 endpoints";
    vec![Line::new(label, MB, Target::Times(1.0), rollout_bytes(bed))]
}

fn rollout_bytes(bed: &mut Testbed) -> Figure {
    let (readers, _) = watching(bed, &["kube-proxy", "coredns"])?;
    let bytes = || bed.rig.link_bytes().iter().sum::<f64>();
    let before = bytes();
    let updates = large_updates().take(ITS_SLICES * ENDPOINTS_A_SLICE);
    let updates = finish(&bed.cloud.runtime, bed.cloud.pace(15.0, updates));
    let last = updates.last().unwrap().0;
    until(PATIENCE, || {
        readers.of(SLICES).all(|it| it.had(last).is_some())
    })?;
    Ok(bytes() - before)
}

pub fn reconnect(bed: &mut Testbed) -> Vec<Line> {
    let label = "All connections are reset, until watchers have the next update";
    vec![Line::time(label, Target::None, after_a_reset(bed))]
}

fn after_a_reset(bed: &mut Testbed) -> Figure {
    let (readers, _) = watching(bed, &PROGRAMS)?;
    // client-go takes a watch that ends within a second for a failure.
    sleep(Duration::from_secs(2));
    bed.rig
        .lab
        .run(&["edge", "ss", "--kill", "dst", &SERVER.to_string()]);
    let reset = Instant::now();
    let update = version(&bed.cloud.write(bed.cloud.slice_updates().next().unwrap()));
    let arrivals = || readers.of(SLICES).map(|reader| reader.had(update));
    until(PATIENCE, || arrivals().all(|at| at.is_some()))?;
    Ok((arrivals().flatten().max().unwrap() - reset).as_secs_f64())
}

/// Starts the subject and the programs. Also returns CoreDNS's reader of slices.
fn watching(
    bed: &mut Testbed,
    programs: &[&'static str],
) -> Result<(Readers, Arc<Reflector>), String> {
    bed.launch();
    let readers = bed.readers(programs);
    await_watching(&readers, PATIENCE)?;
    let watcher = readers.of(SLICES).last().unwrap().clone();
    Ok((readers, watcher))
}

pub fn add_large_service(cloud: &Cloud) {
    cloud.write((
        "POST",
        format!("{CORE}/services"),
        cloud::service(LARGE_SERVICE),
    ));
    for index in 0..ITS_SLICES {
        let mut slice = cloud::slice(LARGE_SERVICE);
        slice["metadata"]["name"] = format!("large-{index}").into();
        slice["endpoints"] = (0..ENDPOINTS_A_SLICE).map(|_| large_endpoint()).collect();
        let bytes = cloud
            .write(("POST", cloud::SLICES.into(), slice))
            .to_string()
            .len();
        assert!(
            (30_000..31_000).contains(&bytes),
            "a slice of {bytes} bytes"
        );
    }
}

/// Each replaces one pod of the large Service.
fn large_updates() -> impl Iterator<Item = Write> + Send {
    (0..).map(|count: usize| {
        let path = format!("/endpoints/{}", count / ITS_SLICES % ENDPOINTS_A_SLICE);
        let change = json!([{"op": "replace", "path": path, "value": large_endpoint()}]);
        (
            "PATCH",
            format!("{}/large-{}", cloud::SLICES, count % ITS_SLICES),
            change,
        )
    })
}

/// With a zone, and a node's name as a cloud provider gives it, a full slice is 30 kB of JSON.
fn large_endpoint() -> Value {
    let mut endpoint = cloud::endpoint(LARGE_SERVICE);
    let [high, low] = [(); 2].map(|()| fastrand::u8(..));
    endpoint["nodeName"] = format!("ip-10-20-{high}-{low}.eu-central-1.compute.internal").into();
    endpoint["zone"] = "eu-central-1a".into();
    endpoint
}
