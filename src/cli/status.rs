//! `holdfast status`.

use std::path::Path;

use super::ask::{self, AskError};
use super::check::describe;
use super::commands::Output;
use super::text::{duration, size, table};
use crate::autonomy::Status;

/// How many entries of each list are shown, so that the whole fits on one screen.
const SHOWN: usize = 5;

pub fn run(root: &Path, output: Output) -> Result<(), AskError> {
    output.print(&ask::status(root)?, render)
}

fn render(status: &Status) -> String {
    let Status { link, check, .. } = status;
    let mut rows = Vec::new();
    let mut add = |label: &str, first: String, details: Vec<String>| {
        rows.push([label.to_owned(), first]);
        let more = details.len().saturating_sub(SHOWN);
        let details = details
            .into_iter()
            .take(SHOWN)
            .chain((more > 0).then(|| format!("and {more} more")));
        rows.extend(details.map(|detail| [String::new(), format!("- {detail}")]));
    };
    add(
        "Node",
        format!(
            "{} (holdfast {}, {} mode)",
            if status.node.is_empty() {
                "not joined"
            } else {
                &status.node
            },
            status.version,
            status.working_mode
        ),
        Vec::from_iter(status.lends_by_uid_alone.then(|| {
            "this kernel cannot tell pods' sockets apart, so root in a hostNetwork pod can act as the node; attach kubelet, or restart it if it is attached".into()
        })),
    );
    let (mistakes, warnings): (Vec<_>, Vec<_>) =
        (check.warnings.iter()).partition(|warning| warning.kind == "config");
    if !mistakes.is_empty() {
        add(
            "Config",
            "has mistakes, so the last good values apply".into(),
            mistakes.into_iter().map(describe).collect(),
        );
    }
    let state = if link.up { "up" } else { "down" };
    add(
        "Link",
        format!("{state} since {} ({})", link.since, duration(link.seconds)),
        Vec::from_iter(link.cause.clone()),
    );

    if let Some(autonomy) = &status.autonomy {
        let request = match (autonomy.duration_seconds, autonomy.seconds_left) {
            _ if !autonomy.requested => "not requested".into(),
            (None, _) => "for ever".into(),
            (Some(all), _) if link.up => format!("{}, all of it left", duration(all)),
            (Some(all), Some(0)) => format!(
                "{}, none left: the cloud may be evicting this node's pods",
                duration(all)
            ),
            (Some(all), Some(left)) => {
                format!("{}, at least {} left", duration(all), duration(left))
            }
            (Some(all), None) => format!(
                "{}; the time left is unknown, since the clock is behind",
                duration(all)
            ),
        };
        let condition = autonomy.condition.iter().map(|condition| {
            format!(
                "the Node's condition is {} ({})",
                condition.status, condition.reason
            )
        });
        add("Autonomy", request, condition.collect());
    } else if status.store.is_some() {
        let cause = "unknown, since the stored Node cannot be read";
        add("Autonomy", cause.into(), Vec::new());
    }
    if let Some(store) = &status.store {
        let age = match store.age_seconds {
            _ if link.up && (store.over_budget || !store.over_share.is_empty()) => {
                "current only in memory".into()
            }
            _ if link.up => "current".into(),
            Some(age) => format!("{} old", duration(age)),
            None => "of unknown age".into(),
        };
        let waiting = match store.over_budget {
            true => vec!["the write budget is spent: a power cut would lose the changes that no boot needs".into()],
            false => Vec::from_iter(store.over_share.iter().map(|user| {
                format!("{user} has spent its share of the write budget: a power cut would lose its changes")
            })),
        };
        let used = store.bytes.map_or_else(|| "?".into(), size);
        add(
            "Store",
            format!(
                "{used} of {}, {} entries, {age}",
                size(store.quota_bytes),
                store.entries
            ),
            waiting,
        );
    }
    let (credentials, warnings): (Vec<_>, Vec<_>) = (warnings.into_iter())
        .partition(|warning| ["credentials", "clock"].contains(&warning.kind.as_str()));
    let serving = status.serving_certificate_expiry.iter();
    let serving = serving.map(|expiry| format!("the one for pods expires {expiry}"));
    let credentials = credentials.into_iter();
    let credentials = credentials.map(|finding| format!("{}; {}", describe(finding), finding.fix));
    add(
        "Certificate",
        status
            .certificate_expiry
            .as_ref()
            .map_or_else(|| "none".into(), |expiry| format!("expires {expiry}")),
        credentials.chain(serving).collect(),
    );

    let outcome = if check.ready {
        "would work"
    } else {
        "would FAIL; see `holdfast check`"
    };
    let warnings = warnings
        .into_iter()
        .map(|warning| format!("warning: {}", describe(warning)));
    add(
        "Offline reboot",
        outcome.into(),
        check
            .obstacles
            .iter()
            .map(describe)
            .chain(warnings)
            .collect(),
    );
    let uncovered: Vec<_> = status
        .not_covered
        .iter()
        .map(|entry| {
            format!(
                "{} reading {}: {}",
                entry.client, entry.resource, entry.reason
            )
        })
        .collect();
    add(
        "Not covered",
        if uncovered.is_empty() {
            "no client"
        } else {
            "these get no answer offline"
        }
        .into(),
        uncovered,
    );
    table(&rows)
}
