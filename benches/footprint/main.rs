//! What the agent costs a node, beside yurthub on the same work. `benches/run` starts this, and
//! docs/performance.md has the method.
//!
//! Each agent gets a lab of its own for each part and run. They wait and idle together, and take
//! turns at everything else.

#![allow(clippy::unwrap_used)]

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod busy;
mod chart;
mod cloud;
mod jobs;
mod kubelet;
mod link;
mod outage;
mod readers;
mod rig;
mod scale;
mod scripted;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Barrier;
use std::{fs, thread};

use clap::{Parser, ValueEnum};

use rig::Subject;
use table::{Figures, Results};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Part {
    Reference,
    Large,
    Kubelet,
    Jobs,
    Busy,
    Link,
    Scale,
    Outage,
}

#[derive(Parser)]
#[command(bin_name = "benches/run")]
struct Flags {
    /// A yurthub binary to run on the same work
    yurthub: Option<PathBuf>,
    /// The build to measure
    #[arg(long)]
    agent: PathBuf,
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "reference,large,kubelet,jobs,busy,scale,outage"
    )]
    parts: Vec<Part>,
    /// Of the reference node, and of the link's short rows. All else runs once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Where to draw the reference node's ratios, as SVG
    #[arg(long, requires = "yurthub")]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    link: link::Choice,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let peer = flags.yurthub.map(Subject::Yurthub);
    let subjects = Vec::from_iter([Subject::Holdfast(flags.agent)].into_iter().chain(peer));
    if let Some(absent) = subjects.iter().find(|subject| !subject.path().is_file()) {
        eprintln!("{} is not a file", absent.path().display());
        return ExitCode::FAILURE;
    }
    // A lab that fails must not leave the others waiting for it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));

    let mut jobs = Vec::new();
    for &part in flags
        .parts
        .iter()
        .filter(|part| matches!(part, Part::Reference | Part::Large | Part::Kubelet))
    {
        for _ in 0..if part == Part::Reference {
            flags.runs
        } else {
            1
        } {
            jobs.extend(subjects.iter().map(|subject| (part, subject)));
        }
    }
    let mut results = Results(BTreeMap::new());
    let quiet = Barrier::new(jobs.len());
    thread::scope(|scope| {
        let quiet = &quiet;
        let running: Vec<_> = (jobs.iter())
            .map(|&(part, subject)| scope.spawn(move || run(part, subject, quiet)))
            .collect();
        for ((part, subject), running) in jobs.iter().zip(running) {
            results.add(*part, subject, running.join().unwrap());
        }
    });
    // These are never quiet, and so run alone.
    for part in [Part::Jobs, Part::Busy] {
        if flags.parts.contains(&part) {
            results.add(part, &subjects[0], run(part, &subjects[0], &quiet));
        }
    }

    let mut all_met = results.print();
    if let Some(path) = flags.chart {
        fs::write(path, chart::draw(&results)).unwrap();
    }
    if flags.parts.contains(&Part::Scale) {
        all_met &= scale::run(&subjects[0]);
    }
    if flags.parts.contains(&Part::Outage) {
        outage::run(&subjects[0]);
    }
    if flags.parts.contains(&Part::Link) {
        all_met &= link::run(&flags.link, &subjects, flags.runs.into());
    }
    ExitCode::from(u8::from(!all_met))
}

fn run(part: Part, subject: &Subject, quiet: &Barrier) -> Figures {
    let figures = match part {
        Part::Reference => scripted::run(subject, cloud::REFERENCE_SERVICES, quiet),
        Part::Large => scripted::run(subject, cloud::LARGE_SERVICES, quiet),
        Part::Kubelet => kubelet::run(subject, quiet),
        Part::Jobs => jobs::run(subject),
        Part::Busy => busy::run(subject),
        Part::Link | Part::Scale | Part::Outage => unreachable!("it has a table of its own"),
    };
    eprintln!("{part:?}, {}: {figures:?}", subject.name());
    figures
}
