//! Whether the node stays alive to the cloud on a bad link that is also full.

use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::client::request;
use super::load::Load;
use super::report::{COUNT, Figure, Line, Target};
use super::testbed::{Caller, PROGRAMS, Testbed};
use crate::cloud::NODE;
use crate::harness::site::LEASES;
use crate::readers::{ask, renew_time, renewed};
use crate::rig::{ADMIN, Subject, finish};

/// kubelet renews this often, and gives each renewal as long.
const PERIOD: Duration = Duration::from_secs(10);
const RENEWALS: usize = 9;

pub fn under_load(bed: &mut Testbed) -> Vec<Line> {
    let started = bed.start();
    let (missed, slowest) = renew(bed);
    let figure = |figure: Figure| started.clone().and(figure);
    let label =
        format!("Ten pods fill the link and the node syncs: Lease renewals missed, of {RENEWALS}");
    vec![
        Line::new(label, COUNT, Target::AtMost(0.0), figure(Ok(missed as f64))),
        Line::time(
            "The slowest that was not missed",
            Target::None,
            figure(slowest),
        ),
        Line::new(
            "False outages",
            COUNT,
            Target::AtMost(0.0),
            figure(outages(bed)),
        ),
    ]
}

/// Returns how many were missed, and the longest time of the others. The load begins after the first.
fn renew(bed: &Testbed) -> (usize, Figure) {
    let path = format!("{LEASES}/{NODE}?timeout=10s");
    let (kubelet, in_the_cloud) = (bed.caller(Caller::Node), bed.cloud.direct());
    let on_the_server = || {
        let (program, path) = (in_the_cloud.clone(), path.clone());
        let lease = async move { ask(&program, "GET", &path, Bytes::new()).await };
        finish(&bed.cloud.runtime, lease).unwrap()
    };
    let (mut times, mut load) = (Vec::new(), None);
    for _ in 0..RENEWALS {
        let (began, before) = (Instant::now(), on_the_server());
        let lease = renewed(&before).unwrap();
        let reply = bed.bounded(
            PERIOD,
            request(kubelet.clone(), "PUT", path.clone(), lease.clone()),
        );
        let taken = renew_time(&on_the_server()) == renew_time(&lease);
        load.get_or_insert_with(|| (bed.readers(&PROGRAMS), Load::start(bed)));
        sleep(PERIOD.saturating_sub(began.elapsed()));
        // yurthub echoes every renewal, and makes its own instead.
        if taken || bed.is_yurthub() && on_the_server() != before {
            times.extend(reply.map(|reply| reply.seconds()));
        }
    }
    let missed = RENEWALS - times.len();
    (
        missed,
        times.into_iter().reduce(f64::max).ok_or("none".into()),
    )
}

/// How often the agent took the link for down, which it never was.
fn outages(bed: &Testbed) -> Figure {
    match bed.subject {
        None => Err("no agent".into()),
        Some(Subject::Yurthub(_)) => Ok(bed.rig.log().matches("becomes unhealthy").count() as f64),
        Some(Subject::Holdfast(_)) => {
            let metrics = bed.rig.lab.fetch(ADMIN, "/metrics").ok_or("no metrics")?;
            let count =
                (metrics.lines()).find_map(|it| it.strip_prefix("holdfast_link_outages_total "));
            Ok(count.unwrap().parse().unwrap())
        }
    }
}
