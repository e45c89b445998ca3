//! Whether a list with no version has the server's latest state, while a watch of it is behind.

use std::time::Duration;

use super::client::{get, request};
use super::report::{COUNT, Figure, Line, Target};
use super::stock::{self, MEDIUM};
use super::testbed::{Caller, Testbed, await_watching};
use crate::readers::Readers;

const LIMIT: Duration = Duration::from_secs(150);

pub fn behind_many_changes(bed: &mut Testbed) -> Vec<Line> {
    lines("5 MB", write_and_list(bed, 50, 1))
}

/// At 64 kbit/s the watch needs 100 s for them.
pub fn behind_minutes_of_changes(bed: &mut Testbed) -> Vec<Line> {
    lines("100 kB", write_and_list(bed, 1, 8))
}

fn lines(size: &str, outcome: Result<(bool, f64), String>) -> Vec<Line> {
    let stale: Figure = outcome.clone().map(|(latest, _)| f64::from(!latest));
    let label =
        format!("A pod lists {size} with no version, while its watch is behind: stale answers");
    vec![
        Line::new(label, COUNT, Target::AtMost(0.0), stale),
        Line::time(
            "That list takes",
            Target::None,
            outcome.map(|(_, time)| time),
        ),
    ]
}

/// A pod watches objects of 100 kB, which the cloud changes so many times each. It then writes a
/// small one among them, and lists them. Returns whether that list was the latest, and its time.
fn write_and_list(
    bed: &mut Testbed,
    objects: usize,
    changes: usize,
) -> Result<(bool, f64), String> {
    bed.start()?;
    let mut set = stock::create(&bed.cloud, objects + 1, MEDIUM);
    set[0].value.truncate(stock::SMALL);
    bed.cloud.write(set[0].change());
    let (pod, mut readers) = (bed.caller(Caller::Pod), Readers::default());
    readers.add(&pod, &set[0].set_path(), &bed.rig.edge);
    await_watching(&readers, LIMIT)?;

    for _ in 0..changes {
        bed.cloud
            .write_all(set[1..].iter_mut().map(|it| it.change()));
    }
    let write = request(pod.clone(), "PUT", set[0].path(), set[0].replacement());
    bed.bounded(LIMIT, write)?;
    let list = bed.bounded(LIMIT, get(pod, set[0].set_path()))?;
    Ok((list.holds(&set)?, list.seconds()))
}
