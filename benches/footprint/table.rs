//! What is measured, the targets, and the table of both.

use std::collections::BTreeMap;

use crate::Part;
use crate::rig::Subject;
use Measure::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    Binary,
    IdleMemory,
    IdleAnonymous,
    PeakMemory,
    IdleCpu,
    SyncCpu,
    SliceCpu,
    PodCpu,
    IdleFlash,
    SyncFlash,
    RestartFlash,
    SliceFlash,
    PodFlash,
    IdleUplink,
    SyncUplink,
    RestartUplink,
    SliceUplink,
    SliceDelay,
    PodDelay,
    GetDelay,
    CatchUp,
    BlackHole,
    PowerOn,
    TokenFlash,
    KubeletCpu,
    KubeletMemory,
    ProxyCpu,
    ProxyMemory,
    JobWrites,
    JobFlash,
    BusyFlash,
    BusyCpu,
    SlicesForwarded,
    NodesForwarded,
}

/// In seconds and bytes.
pub type Figures = BTreeMap<Measure, f64>;

/// By part and agent, the figures of each run.
pub struct Results(pub BTreeMap<(Part, &'static str), Vec<Figures>>);

pub type Unit = (&'static str, f64);
pub const MIB: Unit = ("MiB", 1_048_576.0);
pub const MB: Unit = ("MB", 1e6);
const KB: Unit = ("kB", 1e3);
const YES: Unit = ("", 1.0);
pub const S: Unit = ("s", 1.0);
const MS: Unit = ("ms", 1e-3);

enum Target {
    /// Of yurthub's figure.
    Share(f64),
    AtMost(f64),
}

impl Measure {
    pub fn label(self) -> (&'static str, Unit) {
        match self {
            Binary => ("Binary", MB),
            IdleMemory => ("Memory, idle", MIB),
            IdleAnonymous => ("Memory, idle, anonymous", MIB),
            PeakMemory => ("Memory, peak", MIB),
            IdleCpu => ("CPU, an idle day", S),
            SyncCpu => ("CPU, first sync", MS),
            SliceCpu => ("CPU, a slice update", MS),
            PodCpu => ("CPU, a pod update", MS),
            IdleFlash => ("Flash, an idle day", MB),
            SyncFlash => ("Flash, first sync", MB),
            RestartFlash => ("Flash, a restart", MB),
            SliceFlash => ("Flash, a slice update", KB),
            PodFlash => ("Flash, a pod update", KB),
            IdleUplink => ("Uplink, an idle day", MB),
            SyncUplink => ("Uplink, first sync", MB),
            RestartUplink => ("Uplink, a restart", MB),
            SliceUplink => ("Uplink, a slice update", KB),
            SliceDelay => ("Delay of a slice update", MS),
            PodDelay => ("Delay of a pod update", MS),
            GetDelay => ("Added to a get", MS),
            CatchUp => ("Caught up after an outage", S),
            BlackHole => ("Started in a black hole", MS),
            PowerOn => ("Offline power-on to a pod serving", S),
            TokenFlash => ("Flash, a day with token renewals", MB),
            KubeletCpu => ("kubelet's CPU, a day", S),
            KubeletMemory => ("kubelet's memory", MIB),
            ProxyCpu => ("kube-proxy's CPU, a slice update", MS),
            ProxyMemory => ("kube-proxy's memory", MIB),
            JobWrites => ("Store writes, a short-lived pod", KB),
            JobFlash => ("Flash, a short-lived pod", KB),
            BusyFlash => ("Flash, the first day", MB),
            BusyCpu => ("CPU, a day", S),
            SlicesForwarded => ("EndpointSlices at times left to the server", YES),
            NodesForwarded => ("Nodes at times left to the server", YES),
        }
    }

    pub fn show(self, figure: f64) -> String {
        let (unit, size) = self.label().1;
        match unit {
            "" => if figure > 0.0 { "yes" } else { "no" }.into(),
            _ if figure.is_infinite() => "never".into(),
            _ => format!("{} {unit}", digits(figure / size)),
        }
    }

    fn target(self, part: Part) -> Option<Target> {
        let times_less = match (part, self) {
            (Part::Busy, PeakMemory) => return Some(Target::AtMost(16.0 * MIB.1)),
            (Part::Busy, BusyFlash) => return Some(Target::AtMost(1e9)),
            (Part::Busy, SlicesForwarded | NodesForwarded) => return Some(Target::AtMost(0.0)),
            (Part::Jobs, JobWrites) => return Some(Target::AtMost(100.0 * KB.1)),
            (Part::Large, IdleMemory | PeakMemory | BlackHole) => 25.0,
            (Part::Large, SliceCpu) => 8.0,
            (Part::Large, SyncFlash) => 20.0,
            (
                Part::Large | Part::Kubelet | Part::Jobs | Part::Busy | Part::Link | Part::Scale,
                _,
            ) => {
                return None;
            }
            (_, BlackHole) => 100.0,
            (_, IdleFlash | RestartFlash) => 50.0,
            (_, SyncFlash | SliceFlash) => 20.0,
            (_, IdleMemory) => 15.0,
            (_, PeakMemory) => 13.0,
            (_, IdleCpu | SliceCpu) => 8.0,
            (_, SyncCpu) => 4.0,
            (_, IdleUplink | RestartUplink | SliceDelay | CatchUp | PodCpu | PodFlash) => 2.0,
            (_, PodDelay | GetDelay | SyncUplink) => 1.0,
            (_, SliceUplink) => 1.0 / 1.05,

            _ => return None,
        };
        Some(Target::Share(1.0 / times_less))
    }
}

impl Results {
    pub fn add(&mut self, part: Part, subject: &Subject, figures: Figures) {
        let runs = self.0.entry((part, subject.name())).or_default();
        runs.push(figures);
    }

    /// holdfast's median, and yurthub's.
    pub fn medians(&self, part: Part, measure: Measure) -> [Option<f64>; 2] {
        ["holdfast", "yurthub"].map(|name| {
            let runs = self.0.get(&(part, name))?.iter();
            Some(median(runs.map(|run| run[&measure]).collect()))
        })
    }

    /// As Markdown. Returns whether every target that could be judged was met.
    pub fn print(&self) -> bool {
        let mut all_met = true;
        for (&(part, _), runs) in self.0.iter().filter(|((_, name), _)| *name == "holdfast") {
            println!(
                "\n| {part:?}, median of {} | holdfast | yurthub | Share | Target |",
                runs.len()
            );
            println!("|---|---|---|---|---|");
            for &measure in runs[0].keys() {
                let [ours, theirs] = self.medians(part, measure);
                let ratio = ours.zip(theirs).map(|(ours, theirs)| ours / theirs);
                let (target, missed) = match measure.target(part) {
                    Some(Target::Share(most)) => (share(most), ratio > Some(most)),
                    Some(Target::AtMost(most)) => (measure.show(most), ours > Some(most)),
                    None => (String::new(), false),
                };
                all_met &= !missed;
                let [ours, theirs] = [ours, theirs]
                    .map(|figure| figure.map(|it| measure.show(it)).unwrap_or_default());
                println!(
                    "| {} | {ours} | {theirs} | {} | {target}{} |",
                    measure.label().0,
                    ratio.map(share).unwrap_or_default(),
                    if missed { ", **missed**" } else { "" },
                );
            }
        }
        all_met
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

pub fn share(ratio: f64) -> String {
    match ratio {
        ..=0.0 => "0".into(),
        ..=0.5 => format!("1/{}", digits(1.0 / ratio)),
        _ => digits(ratio),
    }
}

/// Three significant ones, or all before the point.
pub fn digits(value: f64) -> String {
    let places = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0);
    let text = format!("{value:.*}", places as usize);
    match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').into(),
        false => text,
    }
}
