//! What clients wait for on a link with a round trip and a rate: with no agent, with holdfast and
//! with yurthub.

mod client;
mod consistency;
mod heartbeats;
mod load;
mod node;
mod priority;
mod report;
mod requests;
mod rows;
mod shape;
mod stock;
mod sync;
mod testbed;
mod transfers;
mod updates;

use std::collections::BTreeMap;
use std::thread;

use clap::builder::PossibleValuesParser;

use crate::rig::Subject;
use report::{Comparison, Outcome};
use rows::{Group, ROWS, Row};
use shape::Shape;
use testbed::Testbed;

const DIRECT: &str = "direct";
const SUBJECTS: [&str; 3] = [DIRECT, "holdfast", "yurthub"];

#[derive(clap::Args)]
#[command(next_help_heading = "With --parts link")]
pub struct Choice {
    /// Only these rows
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    rows: Vec<String>,
    /// In milliseconds, for the rows that have no link of their own [default: 100,300,600; a long
    /// row: 300]
    #[arg(long, value_delimiter = ',')]
    round_trips: Vec<u32>,
    /// Only these. A target that is a share of the direct figure is missed without it
    #[arg(long, value_delimiter = ',', value_parser = SUBJECTS)]
    subjects: Vec<String>,
}

/// A row on one link, and its place in the table.
type Job = (usize, &'static Row, Shape);

/// Prints the table, and returns whether every target was met.
pub fn run(choice: &Choice, agents: &[Subject], runs: usize) -> bool {
    let chosen = |among: &[String], name| among.is_empty() || among.iter().any(|it| it == name);
    let subjects = [None].into_iter().chain(agents.iter().map(Some));
    let subjects = Vec::from_iter(subjects.filter(|it| chosen(&choice.subjects, name_of(*it))));

    let mut labs = BTreeMap::<(Group, Option<u32>), Vec<Job>>::new();
    let rows = ROWS.iter().filter(|row| chosen(&choice.rows, row.name));
    for (place, row) in rows.enumerate() {
        for shape in row.links.shapes(&choice.round_trips) {
            let apart = row.group.has_a_lab_for_each_link().then_some(shape.millis);
            let jobs = labs.entry((row.group, apart)).or_default();
            jobs.push((place, row, shape));
        }
    }

    // No lab is made while another's stopwatch runs.
    let labs = side_by_side(labs, |((group, _), jobs)| {
        (group, Testbed::new(group, agents, &subjects), jobs)
    });
    let (alone, together): (Vec<_>, Vec<_>) = labs.into_iter().partition(|it| it.0 == Group::Sync);
    let mut table = Vec::new();
    for labs in [together, alone] {
        let measured =
            side_by_side(labs, |(_, mut bed, jobs)| {
                Vec::from_iter(jobs.into_iter().map(|(place, row, shape)| {
                    (place, compare(&mut bed, row, shape, &subjects, runs))
                }))
            });
        table.extend(measured.into_iter().flatten());
    }
    table.sort_by_key(|(place, _)| *place);
    report::print(&Vec::from_iter(table.into_iter().map(|(_, row)| row)))
}

fn compare<'a>(
    bed: &mut Testbed<'a>,
    row: &Row,
    shape: Shape,
    subjects: &[Option<&'a Subject>],
    runs: usize,
) -> Comparison {
    let mut outcomes = BTreeMap::new();
    for &subject in subjects {
        bed.prepare(subject, shape, runs);
        let lines = (row.measure)(bed);
        let peak = bed.rig.take_peak();
        outcomes.insert(name_of(subject), Outcome { lines, peak });
    }
    let comparison = Comparison { shape, outcomes };
    comparison.lines().for_each(|(line, _)| eprintln!("{line}"));
    comparison
}

fn name_of(subject: Option<&Subject>) -> &'static str {
    subject.map_or(DIRECT, Subject::name)
}

fn side_by_side<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(inputs.into_iter().map(|it| scope.spawn(|| work(it))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}
