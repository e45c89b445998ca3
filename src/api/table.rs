//! Pods and Events in the columns that kubectl prints, as the API server works them out.

use serde_json::{Value, json};

use super::object::items;
use super::pod::{has_ended, holds, seconds_of};

/// The columns of one kind. Those after `narrow` are for `-o wide`.
pub struct Columns {
    pub names: &'static [&'static str],
    pub narrow: usize,
    /// Of an object, at a time in seconds since 1970.
    pub cells: fn(&Value, u64) -> Vec<String>,
}

pub const PODS: Columns = Columns {
    names: &[
        "Name",
        "Ready",
        "Status",
        "Restarts",
        "Age",
        "IP",
        "Node",
        "Nominated Node",
        "Readiness Gates",
    ],
    narrow: 5,
    cells: pod_cells,
};

pub const EVENTS: Columns = Columns {
    names: &[
        "Last Seen",
        "Type",
        "Reason",
        "Object",
        "Message",
        "Source",
        "First Seen",
        "Count",
        "Name",
    ],
    narrow: 5,
    cells: event_cells,
};

const NONE: &str = "<none>";

impl Columns {
    /// A `Table` with no rows yet.
    pub fn table(&self, version: &str) -> Value {
        let define = |(at, name): (usize, &&str)| {
            let format = if *name == "Name" { "name" } else { "" };
            json!({"name": name, "type": "string", "format": format, "description": "", "priority": u8::from(at >= self.narrow)})
        };
        let definitions: Value = self.names.iter().enumerate().map(define).collect();
        json!({"kind": "Table", "apiVersion": format!("meta.k8s.io/{version}"), "columnDefinitions": definitions, "rows": []})
    }

    pub fn row(&self, object: Value, now: u64) -> Value {
        json!({"cells": (self.cells)(&object, now), "object": object})
    }
}

/// How often containers have restarted, and when one last ended.
#[derive(Clone, Copy, Default)]
struct Restarts(u64, Option<u64>);

impl Restarts {
    fn add(&mut self, container: &Value) {
        let ended = container["lastState"]["terminated"]["finishedAt"].as_str();
        self.0 = self
            .0
            .saturating_add(container["restartCount"].as_u64().unwrap_or(0));
        self.1 = self.1.max(ended.and_then(seconds_of));
    }
}

fn pod_cells(pod: &Value, now: u64) -> Vec<String> {
    let (spec, status) = (&pod["spec"], &pod["status"]);
    let sidecars =
        Vec::from_iter(items(spec, "/initContainers").filter(|it| it["restartPolicy"] == "Always"));
    let mut word = text(&status["reason"])
        .or(text(&status["phase"]))
        .unwrap_or("Pending")
        .to_owned();
    let (mut ready, mut restarts, mut of_sidecars, mut is_initializing) =
        (0, Restarts::default(), Restarts::default(), false);
    for (done, container) in items(status, "/initContainerStatuses").enumerate() {
        let is_sidecar = sidecars.iter().any(|it| it["name"] == container["name"]);
        restarts.add(container);
        if is_sidecar {
            of_sidecars.add(container);
        }
        if is_sidecar && container["started"] == true {
            ready += usize::from(container["ready"] == true);
        } else if container["state"]["terminated"]["exitCode"] != 0 {
            let trouble = trouble(container).filter(|it| it != "PodInitializing");
            let progress = || format!("{done}/{}", items(spec, "/initContainers").count());
            (word, is_initializing) = (format!("Init:{}", trouble.unwrap_or_else(progress)), true);
            break;
        }
    }
    if !is_initializing || holds(status, "Initialized") {
        let containers = || items(status, "/containerStatuses");
        let serving = containers()
            .filter(|it| it["ready"] == true && it["state"]["running"].is_object())
            .count();
        (restarts, ready) = (of_sidecars, ready + serving);
        containers().for_each(|container| restarts.add(container));
        word = containers().find_map(trouble).unwrap_or(word);
        if word == "Completed" && serving > 0 {
            word = if holds(status, "Ready") {
                "Running"
            } else {
                "NotReady"
            }
            .into();
        }
    }
    if pod["metadata"]["deletionTimestamp"].is_string() && !has_ended(status) {
        word = "Terminating".into();
    }
    let gates = || items(spec, "/readinessGates").filter_map(|gate| gate["conditionType"].as_str());
    let or_none = |value: &Value| text(value).unwrap_or(NONE).to_owned();
    vec![
        or_none(&pod["metadata"]["name"]),
        format!(
            "{ready}/{}",
            items(spec, "/containers").count() + sidecars.len()
        ),
        word,
        match restarts {
            Restarts(count @ 1.., Some(last)) => format!("{count} ({} ago)", age(last, now)),
            Restarts(count, _) => count.to_string(),
        },
        age_of(&pod["metadata"]["creationTimestamp"], now),
        or_none(&status["podIP"]),
        or_none(&spec["nodeName"]),
        or_none(&status["nominatedNodeName"]),
        match gates().count() {
            0 => NONE.into(),
            all => format!(
                "{}/{all}",
                gates().filter(|gate| holds(status, gate)).count()
            ),
        },
    ]
}

/// Why a container is not running, in a word.
fn trouble(container: &Value) -> Option<String> {
    let (waiting, ended) = (
        &container["state"]["waiting"],
        &container["state"]["terminated"],
    );
    let signal = ended["signal"].as_i64().filter(|signal| *signal != 0);
    (text(&waiting["reason"])
        .or(text(&ended["reason"]))
        .map(String::from))
    .or_else(|| Some(format!("Signal:{}", signal?)))
    .or_else(|| Some(format!("ExitCode:{}", ended["exitCode"].as_i64()?)))
}

fn event_cells(event: &Value, now: u64) -> Vec<String> {
    let word = |value: &Value| text(value).unwrap_or_default().trim().to_owned();
    let (object, source) = (&event["involvedObject"], &event["source"]);
    let source = [&source["component"], &source["host"]]
        .into_iter()
        .filter_map(text);
    vec![
        age_of(&event["lastTimestamp"], now),
        word(&event["type"]),
        word(&event["reason"]),
        format!(
            "{}/{}",
            word(&object["kind"]).to_lowercase(),
            word(&object["name"])
        ),
        word(&event["message"]),
        Vec::from_iter(source).join(", "),
        age_of(&event["firstTimestamp"], now),
        event["count"].as_u64().unwrap_or(1).to_string(),
        word(&event["metadata"]["name"]),
    ]
}

fn age_of(time: &Value, now: u64) -> String {
    text(time)
        .and_then(seconds_of)
        .map_or("<unknown>".into(), |then| age(then, now))
}

/// With two or three significant digits.
fn age(then: u64, now: u64) -> String {
    const SECOND: (u64, char) = (1, 's');
    const MINUTE: (u64, char) = (60, 'm');
    const HOUR: (u64, char) = (3600, 'h');
    const DAY: (u64, char) = (24 * 3600, 'd');
    const YEAR: (u64, char) = (365 * 24 * 3600, 'y');
    if then > now + 1 {
        return "<invalid>".into();
    }
    let seconds = now.saturating_sub(then);
    // Below each bound: the unit, and a smaller one for the rest.
    let ranges = [
        (2 * MINUTE.0, SECOND, None),
        (10 * MINUTE.0, MINUTE, Some(SECOND)),
        (3 * HOUR.0, MINUTE, None),
        (8 * HOUR.0, HOUR, Some(MINUTE)),
        (2 * DAY.0, HOUR, None),
        (8 * DAY.0, DAY, Some(HOUR)),
        (2 * YEAR.0, DAY, None),
        (8 * YEAR.0, YEAR, Some(DAY)),
    ];
    let (_, (unit, letter), smaller) = ranges
        .into_iter()
        .find(|it| seconds < it.0)
        .unwrap_or((0, YEAR, None));
    match smaller.map(|(smaller, letter)| (seconds % unit / smaller, letter)) {
        Some((rest @ 1.., smaller)) => format!("{}{letter}{rest}{smaller}", seconds / unit),
        _ => format!("{}{letter}", seconds / unit),
    }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_are_as_kubectl_has_them() {
        for (seconds, expected) in [
            (119, "119s"),
            (120, "2m"),
            (599, "9m59s"),
            (10_799, "179m"),
            (10_860, "3h1m"),
            (170_000, "47h"),
            (180_000, "2d2h"),
            (700_000, "8d"),
            (64_000_000, "2y10d"),
        ] {
            assert_eq!(age(0, seconds), expected);
        }
        assert_eq!([age(1, 0), age(2, 0)], ["0s", "<invalid>"]);
    }
}
