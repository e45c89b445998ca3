//! What pods that fill the link cost kubelet.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::client::get;
use super::load::Load;
use super::report::{Line, Target, median_of};
use super::stock::ConfigMap;
use super::testbed::{Caller, Testbed};
use crate::harness::http::query;
use crate::harness::wait::PATIENCE;

const SAMPLES: usize = 3;
/// Before each, so that none finds a connection that the last has warmed. TCP takes several round
/// trips to forget, and the pods as many to fill the link.
const PAUSE: Duration = Duration::from_secs(7);

pub fn kubelet_among_pods(bed: &mut Testbed) -> Vec<Line> {
    let figures = measure(bed);
    let figure = |index: usize| figures.clone().map(|all| all[index]);
    let longer = "While ten pods fill the link, it waits longer by";
    vec![
        Line::time(
            "kubelet lists a ConfigMap of 100 kB on a quiet link",
            Target::None,
            figure(0),
        ),
        Line::time(longer, Target::AtMost(1.0), figure(1)),
        Line::new(
            "Meanwhile the node receives",
            ("Mbit/s", 125_000.0),
            Target::None,
            figure(2),
        ),
    ]
}

/// The median on a quiet link, how much more the worst under load is, and the bytes a second then.
fn measure(bed: &mut Testbed) -> Result<[f64; 3], String> {
    bed.start()?;
    let kubelet = bed.caller(Caller::Node);
    let mut waits = bed.stock.lists[1].chunks(1).map(|set: &[ConfigMap]| {
        sleep(PAUSE);
        let path = query(&set[0].only_path(), "limit=500&resourceVersion=0");
        bed.bounded(PATIENCE, get(kubelet.clone(), path))?
            .checked_list(set)
    });
    waits.next().unwrap()?;
    let quiet = median_of(waits.by_ref().take(SAMPLES))?;

    let _load = Load::start(bed);
    let first = waits.next().unwrap()?;
    let (began, [before, _]) = (Instant::now(), bed.rig.link_bytes());
    let worst =
        (waits.take(SAMPLES - 1)).try_fold(first, |worst, wait| wait.map(|it| it.max(worst)))?;
    let rate = (bed.rig.link_bytes()[0] - before) / began.elapsed().as_secs_f64();
    Ok([quiet, worst - quiet, rate])
}
