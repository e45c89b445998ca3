//! The other things that clients do, which have no target.

use std::sync::Arc;
use std::time::Instant;

use super::client::{get, request};
use super::report::{Figure, Line, Target, median_of};
use super::stock::{self, LARGE, SMALL};
use super::testbed::{CALLERS, Caller, Testbed, await_watching, until};
use crate::harness::http::query;
use crate::harness::objects::version;
use crate::harness::reflector::Program;
use crate::harness::wait::PATIENCE;
use crate::readers::Readers;

const PAGE: usize = 50;
const PAGES: usize = 4;

/// Each makes its own objects, so an agent has nothing stored.
type Request = fn(&Testbed, &Arc<Program>) -> Figure;

#[rustfmt::skip]
const REQUESTS: [(&str, Request); 7] = [
    ("A get of 1 kB", small_get),
    ("A list of 10 kB", small_list),
    ("A list of 200 kB in 4 pages", paged_list),
    ("A watch's delay for 1 kB", |bed, program| watch_delay(bed, program, SMALL)),
    ("A watch's delay for 1 MB", |bed, program| watch_delay(bed, program, LARGE)),
    ("A write of 1 kB", |bed, program| write(bed, program, SMALL)),
    ("A write of 1 MB", |bed, program| write(bed, program, LARGE)),
];

pub fn of_each_kind(bed: &mut Testbed) -> Vec<Line> {
    let (started, mut lines) = (bed.start(), Vec::new());
    let programs = CALLERS.map(|caller| (caller, bed.caller(caller)));
    let connected = started.and_then(|()| {
        (programs.iter()).try_for_each(|(_, program)| small_get(bed, program).map(drop))
    });
    let mut add = |label: String, measure: &dyn Fn() -> Figure| {
        let figure = (connected.clone()).and_then(|()| median_of((0..bed.runs).map(|_| measure())));
        lines.push(Line::time(label, Target::None, figure));
    };
    for (label, request) in REQUESTS {
        for (caller, program) in &programs {
            add(format!("{label}, by {caller}"), &|| request(bed, program));
        }
    }
    let label = "A pod's first request, with a new token and connection";
    add(label.into(), &|| small_get(bed, &bed.caller(Caller::Pod)));
    lines
}

fn small_get(bed: &Testbed, program: &Arc<Program>) -> Figure {
    let object = stock::create(&bed.cloud, 1, SMALL).remove(0);
    (bed.bounded(PATIENCE, get(program.clone(), object.path()))?).checked(&object)
}

fn small_list(bed: &Testbed, program: &Arc<Program>) -> Figure {
    let set = stock::create(&bed.cloud, 10, SMALL);
    (bed.bounded(PATIENCE, get(program.clone(), set[0].set_path()))?).checked_list(&set)
}

/// The sum of the pages' times, which leaves out the reading of each.
fn paged_list(bed: &Testbed, program: &Arc<Program>) -> Figure {
    let set = stock::create(&bed.cloud, PAGE * PAGES, SMALL);
    let (mut rest, mut next, mut seconds) = (&set[..], String::new(), 0.0);
    loop {
        let parameters = form_urlencoded::Serializer::new(format!("limit={PAGE}"))
            .extend_pairs((!next.is_empty()).then_some(("continue", &next)))
            .finish();
        let path = query(&set[0].set_path(), &parameters);
        let page = bed.bounded(PATIENCE, get(program.clone(), path))?;
        next = (page.encoding().next_page(&page.content()?)).ok_or("not a list")?;
        // A server may ignore the limit, and send all that is left.
        if next.is_empty() {
            return Ok(seconds + page.checked_list(rest)?);
        }
        seconds += page.checked_list(rest.split_off(..PAGE).ok_or("too many pages")?)?;
    }
}

/// From the server's answer to the write.
fn watch_delay(bed: &Testbed, program: &Arc<Program>, bytes: usize) -> Figure {
    let (mut object, mut readers) = (
        stock::create(&bed.cloud, 1, SMALL).remove(0),
        Readers::default(),
    );
    let watcher = readers.add(program, &object.only_path(), &bed.rig.edge);
    await_watching(&readers, PATIENCE)?;
    // An agent may answer a watch before its own has reached the server.
    let first = version(&bed.cloud.write(object.change()));
    until(PATIENCE, || watcher.had(first).is_some())?;
    object.value = "x".repeat(bytes);
    let (update, written) = (version(&bed.cloud.write(object.change())), Instant::now());
    until(PATIENCE, || watcher.had(update).is_some())?;
    Ok((watcher.had(update).unwrap() - written).as_secs_f64())
}

fn write(bed: &Testbed, program: &Arc<Program>, bytes: usize) -> Figure {
    let mut object = stock::create(&bed.cloud, 1, bytes).remove(0);
    let write = request(program.clone(), "PUT", object.path(), object.replacement());
    bed.bounded(PATIENCE, write)?.checked(&object)
}
