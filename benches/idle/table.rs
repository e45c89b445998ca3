//! The kinds of traffic, and the table of their bytes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::audit::Audit;
use crate::packets::attribute;
use crate::record::{AUDIT, PACKETS, SECONDS};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Lease,
    Pings,
    Keepalives,
    Bookmarks,
    RenewedWatches,
    TokenReviews,
    AccessReviews,
    Tokens,
    NodeStatus,
    Rest,
}

const ROWS: [(Kind, &str); 10] = [
    (Kind::Lease, "Lease"),
    (Kind::Pings, "HTTP/2 pings"),
    (Kind::Keepalives, "TCP keepalives"),
    (Kind::Bookmarks, "Bookmarks"),
    (Kind::RenewedWatches, "Renewed watches"),
    (Kind::TokenReviews, "Token reviews"),
    (Kind::AccessReviews, "Access reviews"),
    (Kind::Tokens, "Pods' new tokens"),
    (Kind::NodeStatus, "Node status"),
    (Kind::Rest, "The rest"),
];

/// One recording, scaled to an hour.
struct Column {
    name: String,
    kilobytes: BTreeMap<Kind, f64>,
    requests: BTreeMap<Kind, f64>,
}

impl Column {
    fn read(recording: &Path) -> Self {
        let seconds = fs::read_to_string(recording.join(SECONDS));
        let seconds = seconds.unwrap_or_else(|error| panic!("{}: {error}", recording.display()));
        let scale = 3600.0 / seconds.trim().parse::<f64>().unwrap();
        let audit = Audit::read(&recording.join(AUDIT));
        let mut kilobytes = BTreeMap::from(ROWS.map(|(kind, _)| (kind, 0.0)));
        for (kind, length) in attribute(&recording.join(PACKETS), &audit) {
            *kilobytes.entry(kind).or_default() += scale * length as f64 / 1000.0;
        }
        let mut requests = BTreeMap::new();
        for (_, kind) in audit.requests {
            *requests.entry(kind).or_default() += scale;
        }
        Self {
            name: recording.file_name().unwrap().display().to_string(),
            kilobytes,
            requests,
        }
    }

    fn cell(&self, kind: Kind) -> String {
        let requests = self.requests.get(&kind);
        let requests = requests.map_or(String::new(), |count| format!(" ({count:.0})"));
        format!("{:.1}{requests}", self.kilobytes[&kind])
    }

    fn total(&self) -> f64 {
        self.kilobytes.values().sum()
    }

    /// The sum of what each kind takes beyond `other`'s. A saving in one kind offsets no other.
    fn beyond(&self, other: &Self) -> f64 {
        let excess = |(kind, _)| (self.kilobytes[&kind] - other.kilobytes[&kind]).max(0.0);
        ROWS.map(excess).iter().sum()
    }
}

pub fn print(direct: &Path, agents: &[PathBuf]) {
    let mut columns = vec![Column::read(direct)];
    columns.extend(agents.iter().map(|recording| Column::read(recording)));
    let direct = &columns[0];
    let row = |title: &str, cell: &dyn Fn(&Column) -> String| {
        let cells = Vec::from_iter(columns.iter().map(cell));
        println!("| {title} | {} |", cells.join(" | "));
    };
    row("kB in an idle hour (requests)", &|it| it.name.clone());
    row("---", &|_| "---:".into());
    for (kind, title) in ROWS {
        row(title, &|it| it.cell(kind));
    }
    row("Total", &|it| format!("{:.1}", it.total()));
    row("Added by the agent", &|it| {
        format!("{:.1}", it.beyond(direct))
    });
    row("Saved by the agent", &|it| {
        format!("{:.1}", direct.beyond(it))
    });
}
