//! How long kubelet, kube-proxy and CoreDNS take to have all their lists.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::report::{Figure, Line, Target, median_of};
use super::testbed::{PROGRAMS, Testbed, await_watching, until};
use crate::cloud::{CORE, LARGE_SERVICES, PODS};
use crate::harness::reflector::{SERVICES, SLICES};
use crate::harness::wait::PATIENCE;
use crate::readers::Readers;

const LIMIT: Duration = Duration::from_secs(90);
/// Between the end of the programs and their next start.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
const UP: Duration = Duration::from_secs(20);
const DOWN: Duration = Duration::from_secs(5);

pub fn first_and_again(bed: &mut Testbed, services: usize) -> Vec<Line> {
    bed.cloud.grow_to(services);
    let runs = if services < LARGE_SERVICES {
        bed.runs
    } else {
        1
    };
    let mut readers = Readers::default();
    let first = median_of((0..runs).map(|_| {
        readers = Readers::default();
        let launched = bed.launch();
        readers = bed.readers(&PROGRAMS);
        synced(bed, &readers, launched)
    }));
    let again = first.clone().and_then(|_| {
        median_of((0..runs).map(|_| {
            await_watching(&readers, PATIENCE)?;
            readers = Readers::default();
            sleep(RESTART_PAUSE);
            let began = Instant::now();
            readers = bed.readers(&PROGRAMS);
            synced(bed, &readers, began)
        }))
    });
    drop(readers);
    let running = match bed.subject {
        None => first.clone(),
        Some(_) => bed.start().and_then(|()| {
            let began = Instant::now();
            synced(bed, &bed.readers(&PROGRAMS), began)
        }),
    };
    let of = format!("{},000 Services and slices", services / 1000);
    let restart = format!("A restart of kubelet, kube-proxy and CoreDNS, with {of}");
    vec![
        Line::time(format!("First sync of {of}"), Target::Times(1.5), first),
        Line::time(
            "The same, with the agent already connected",
            Target::None,
            running,
        ),
        Line::time(restart, Target::UnderHalf, again),
    ]
}

pub fn flapping(bed: &mut Testbed) -> Vec<Line> {
    bed.cloud.grow_to(LARGE_SERVICES);
    let cuts = [
        ("drop", "dropping packets"),
        ("reject", "resetting connections"),
    ];
    Vec::from(cuts.map(|(cut, how)| {
        let label = format!("First sync of 10,000, up for 20 s and down for 5, {how}");
        Line::time(label, Target::AtMost(60.0), sync_while_flapping(bed, cut))
    }))
}

fn sync_while_flapping(bed: &mut Testbed, cut: &str) -> Figure {
    let launched = bed.launch();
    let (readers, lab) = (bed.readers(&PROGRAMS), &bed.rig.lab);
    // The first outage comes while the lists are on their way, or a quick sync would meet none.
    let mut up = Duration::from_secs(1) + bed.shape.round_trip() * 4;
    let (flapping, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(up) == Err(Timeout) {
                lab.run(&["cut", cut]);
                sleep(DOWN);
                lab.run(&["heal"]);
                up = UP;
            }
        });
        let figure = synced(bed, &readers, launched);
        drop(flapping);
        figure
    })
}

/// The time until the last byte of the last first list. Each must have all its items.
fn synced(bed: &Testbed, readers: &Readers, began: Instant) -> Figure {
    let arrivals = || readers.all.iter().map(|reader| reader.had(0));
    until(LIMIT, || arrivals().all(|at| at.is_some()))?;
    // The cluster has a Service and a slice of its own.
    let services = bed.cloud.services + 1;
    let counts = [
        (SERVICES, services),
        (SLICES, services),
        ("/api/v1/pods", PODS),
        ("/api/v1/nodes", 1),
        (CORE, 1),
    ];
    for (collection, count) in counts {
        let mut listed = readers.of(collection).map(|it| it.listed.load(Relaxed));
        if let Some(listed) = listed.find(|&listed| listed != count) {
            return Err(format!("{listed} of {count} items in {collection}"));
        }
    }
    Ok((arrivals().flatten().max().unwrap() - began).as_secs_f64())
}
