//! `holdfast status`.

use std::path::Path;

use super::ask::{self, AskError};
use super::check::describe;
use super::commands::Output;
use super::text::{size, table};
use crate::autonomy::{AutonomyStatus, Finding, Status};
use crate::site::PeerStatus;
use crate::telemetry::text::duration;

/// How many entries of each list are shown, so that the whole fits on one screen.
const SHOWN: usize = 5;
const SHOWN_OUTAGES: usize = 3;
const LENDS_BY_UID: &str = "this kernel cannot tell pods' sockets apart, so root in a hostNetwork pod can act as the node; attach kubelet, or restart it if it is attached";

pub fn run(root: &Path, output: Output) -> Result<(), AskError> {
    output.print(&ask::status(root)?, render)
}

pub fn source(autonomy: &AutonomyStatus) -> Option<String> {
    Some(match autonomy.source.as_deref()? {
        "policy" => "set by a policy of the controller's".into(),
        source => format!("set by the Node's {source}"),
    })
}

fn peer(peer: &PeerStatus) -> String {
    let state = match (peer.heard, peer.has_cloud, &peer.cause) {
        (None, ..) => "is being dialled".into(),
        (_, Some(true), _) => "is heard, and has the cloud".into(),
        (_, Some(false), _) => "is heard, and is offline".into(),
        (_, None, Some(cause)) => format!("is silent: {cause}"),
        (_, None, None) => "is silent".into(),
    };
    let place = peer
        .address
        .map(|it| format!(" at {it}"))
        .unwrap_or_default();
    format!("{}{place} {state}", peer.node)
}

pub fn render(status: &Status) -> String {
    let Status { link, check, .. } = status;
    let mut rows = Vec::new();
    let mut add = |label: &str, summary: &str, details: &[String]| {
        rows.push(vec![label.into(), summary.into()]);
        let shown = details.iter().take(SHOWN);
        rows.extend(shown.map(|detail| vec![String::new(), format!("- {detail}")]));
        if let more @ 1.. = details.len().saturating_sub(SHOWN) {
            rows.push(vec![String::new(), format!("- and {more} more")]);
        }
    };
    let node = match status.node.as_str() {
        "" => "not joined",
        name => name,
    };
    let (version, mode) = (&status.version, &status.working_mode);
    let node = format!("{node} (holdfast {version}, {mode} mode)");
    let risk = status.lends_by_uid_alone.then(|| LENDS_BY_UID.into());
    add("Node", &node, risk.as_slice());

    let (mistakes, warnings): (Vec<_>, Vec<_>) =
        (check.warnings.iter()).partition(|warning| warning.kind == "config");
    if !mistakes.is_empty() {
        let mistakes: Vec<_> = mistakes.into_iter().map(describe).collect();
        let summary = "has mistakes, so the last good values apply";
        add("Config", summary, &mistakes);
    }
    let state = if link.up { "up" } else { "down" };
    let state = format!("{state} since {} ({})", link.since, duration(link.seconds));
    add("Link", &state, link.cause.as_slice());

    if let Some(autonomy) = &status.autonomy {
        let mut requested = autonomy.duration_seconds.map(duration);
        if let Some(tolerated) = autonomy.tolerated_seconds.map(duration) {
            let all = requested.as_deref().unwrap_or("for ever");
            requested = Some(format!(
                "{all} requested, but pods tolerate only {tolerated}"
            ));
        }
        let request = match (requested, autonomy.seconds_left) {
            _ if !autonomy.requested => "not requested".into(),
            (None, _) => "for ever".into(),
            (Some(all), _) if link.up => format!("{all}, all of it left"),
            (Some(all), Some(0)) => {
                format!("{all}, none left: the cloud may be evicting this node's pods")
            }
            (Some(all), Some(left)) => format!("{all}, at least {} left", duration(left)),
            (Some(all), None) => {
                format!("{all}; the time left is unknown, since the clock is behind")
            }
        };
        let condition = (autonomy.condition.as_ref())
            .map(|it| format!("the Node's condition is {} ({})", it.status, it.reason));
        add(
            "Autonomy",
            &request,
            &Vec::from_iter(source(autonomy).into_iter().chain(condition)),
        );
    } else if status.store.is_some() {
        let cause = "unknown, since the stored Node cannot be read";
        add("Autonomy", cause, &[]);
    }
    if let Some(site) = &status.site {
        let mut peers = Vec::from_iter(&site.peers);
        peers.sort_by_key(|peer| peer.heard == Some(true));
        let heard = peers.iter().filter(|peer| peer.heard == Some(true)).count();
        let summary = match site.in_roster {
            true => format!("{}, {heard} of {} peers heard", site.name, peers.len()),
            false => format!("{}, but not in its roster", site.name),
        };
        add(
            "Site",
            &summary,
            &Vec::from_iter(peers.into_iter().map(peer)),
        );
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
        let (quota, entries) = (size(store.quota_bytes), store.entries);
        let summary = format!("{used} of {quota}, {entries} entries, {age}");
        add("Store", &summary, &waiting);
    }

    let (clock, warnings): (Vec<_>, Vec<_>) =
        warnings.into_iter().partition(|it| it.kind == "clock");
    let (credentials, warnings): (Vec<_>, Vec<_>) = warnings
        .into_iter()
        .partition(|it| it.kind == "credentials");
    let expiry = match &status.certificate_expiry {
        Some(expiry) => format!("expires {expiry}"),
        None => "none".into(),
    };
    let with_fix = |finding: &Finding| format!("{}; {}", describe(finding), finding.fix);
    let mut details: Vec<_> = credentials.into_iter().map(with_fix).collect();
    let serving = status.serving_certificate_expiry.iter();
    details.extend(serving.map(|expiry| format!("the one for pods expires {expiry}")));
    add("Certificate", &expiry, &details);
    if !clock.is_empty() {
        add(
            "Clock",
            "may be wrong",
            &Vec::from_iter(clock.into_iter().map(with_fix)),
        );
    }

    let outcome = match check.ready {
        true => "would work",
        false => "would FAIL; see `holdfast check`",
    };
    let mut findings: Vec<_> = check.obstacles.iter().map(describe).collect();
    findings.extend((warnings.into_iter()).map(|it| format!("warning: {}", describe(it))));
    add("Offline reboot", outcome, &findings);

    let uncovered: Vec<_> = (status.not_covered.iter())
        .map(|it| {
            let who = it.pod.as_ref().map_or(it.client.clone(), |pod| {
                format!("pod {pod} ({})", it.client)
            });
            format!("{who} reading {}: {}", it.resource, it.reason)
        })
        .collect();
    let summary = match uncovered.is_empty() {
        true => "no client",
        false => "these get no answer offline",
    };
    add("Not covered", summary, &uncovered);

    let outages = Vec::from_iter(status.outages.iter().take(SHOWN_OUTAGES).map(|outage| {
        let length = outage.seconds.map_or("until now".into(), |seconds| {
            format!("for {}", duration(seconds))
        });
        format!("{} {length}: {}", outage.began, outage.happenings())
    }));
    if !outages.is_empty() {
        add("Last outages", "see `holdfast events`", &outages);
    }
    table(&rows)
}
