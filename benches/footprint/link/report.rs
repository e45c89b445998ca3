//! Figures, their targets, and the table of both.

use std::collections::BTreeMap;
use std::time::Duration;

use super::shape::Shape;
use super::{DIRECT, SUBJECTS};
use crate::table::{MIB, S, Unit, digits, median};

pub const COUNT: Unit = ("", 1.0);
const MEMORY_LIMIT: f64 = 16.0 * MIB.1;

/// In seconds or bytes, or else why there is none.
pub type Figure = Result<f64, String>;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    /// At most so many times the direct figure.
    Times(f64),
    TimesAndARoundTrip(f64),
    UnderHalf,
    Arrives,
}

pub struct Line {
    pub label: String,
    pub unit: Unit,
    pub target: Target,
    pub figure: Figure,
}

/// Of one subject in one row.
pub struct Outcome {
    pub lines: Vec<Line>,
    pub peak: f64,
}

/// A row on one link, by subject.
pub struct Comparison {
    pub shape: Shape,
    pub outcomes: BTreeMap<&'static str, Outcome>,
}

impl Line {
    pub fn new(label: impl Into<String>, unit: Unit, target: Target, figure: Figure) -> Self {
        Self {
            label: label.into(),
            unit,
            target,
            figure,
        }
    }

    pub fn time(label: impl Into<String>, target: Target, figure: Figure) -> Self {
        Self::new(label, S, target, figure)
    }
}

/// The first failure ends the runs.
pub fn median_of(runs: impl IntoIterator<Item = Figure>) -> Figure {
    runs.into_iter().collect::<Result<_, _>>().map(median)
}

pub fn too_late(limit: Duration) -> String {
    format!("not in {} s", limit.as_secs())
}

impl Comparison {
    /// As Markdown, each with whether holdfast met its targets.
    pub fn lines(&self) -> impl Iterator<Item = (String, bool)> {
        let lines = self.outcomes.values().take(1).flat_map(|it| &it.lines);
        lines.enumerate().map(|(index, line)| {
            let figure = |name| Some(&self.outcomes.get(name)?.lines[index].figure);
            let cells = SUBJECTS.map(|name| match figure(name) {
                Some(Ok(figure)) => show(*figure, line.unit),
                Some(Err(cause)) => cause.clone(),
                None => String::new(),
            });
            let direct = figure(DIRECT).and_then(|it| it.clone().ok());
            let ours = figure("holdfast").map(|it| it.clone().ok());
            let (target, met) = self.judge(line, ours.flatten(), direct);
            let met = met || ours.is_none();
            let peak = self.outcomes.get("holdfast").map(|it| it.peak);
            let fits = peak < Some(MEMORY_LIMIT);
            let text = format!(
                "| {} | {} | {} | {target}{} | {}{} |",
                line.label,
                self.shape,
                cells.join(" | "),
                mark(met),
                peak.map(|peak| show(peak, MIB)).unwrap_or_default(),
                mark(fits),
            );
            (text, met && fits)
        })
    }

    /// The target in words, and whether it is met.
    fn judge(&self, line: &Line, ours: Option<f64>, direct: Option<f64>) -> (String, bool) {
        let round_trip = self.shape.round_trip().as_secs_f64();
        let limit = match line.target {
            Target::None => return (String::new(), true),
            Target::Arrives => return ("It arrives".into(), ours.is_some()),
            Target::AtMost(most) => Some(most),
            Target::Times(times) => direct.map(|it| it * times),
            Target::TimesAndARoundTrip(times) => direct.map(|it| it * times + round_trip),
            Target::UnderHalf => direct.map(|it| (it / 2.0).next_down()),
        };
        match limit {
            Some(limit) => (show(limit, line.unit), ours.is_some_and(|it| it <= limit)),
            None => ("No direct figure".into(), false),
        }
    }
}

/// Returns whether every target was met.
pub fn print(table: &[Comparison]) -> bool {
    println!(
        "\n| At 10 Mbit/s unless it says otherwise | Link | {} | Target, at most | holdfast's peak, under {} |",
        SUBJECTS.join(" | "),
        show(MEMORY_LIMIT, MIB)
    );
    println!("|---|---|---|---|---|---|---|");
    let mut all_met = true;
    for (line, met) in table.iter().flat_map(Comparison::lines) {
        println!("{line}");
        all_met &= met;
    }
    all_met
}

fn show(figure: f64, (unit, size): Unit) -> String {
    format!("{} {unit}", digits(figure / size)).trim().into()
}

fn mark(met: bool) -> &'static str {
    if met { "" } else { ", **missed**" }
}
