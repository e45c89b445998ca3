//! The same script against the stock controller and against ours.

use std::thread;
use std::time::Duration;

use serde_json::json;

use super::RIVAL_WARNING;
use super::side::{Side, State};
use crate::harness::objects::named;
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane};

const HEALTHY: State = ("True", &[], "True");
const FAULTY: State = (
    "False",
    &["not-ready:NoExecute", "not-ready:NoSchedule"],
    "True",
);
const SILENT: State = (
    "Unknown",
    &["unreachable:NoExecute", "unreachable:NoSchedule"],
    "False",
);
const SPARED: State = ("Unknown", &["unreachable:NoSchedule"], "False");
const PRESSURES: [(&str, &[&str]); 4] = [
    ("MemoryPressure", &["memory-pressure:NoSchedule"]),
    ("DiskPressure", &["disk-pressure:NoSchedule"]),
    ("PIDPressure", &["pid-pressure:NoSchedule"]),
    ("NetworkUnavailable", &["network-unavailable:NoSchedule"]),
];

/// All but node `last`.
const NODES: [&str; 11] = [
    "one-silent",
    "one-faulty",
    "one-pressed",
    "part-1",
    "part-2",
    "part-3",
    "part-4",
    "part-5",
    "full-1",
    "full-2",
    "last-but-one",
];
const EXCLUDED: &str = "node.kubernetes.io/exclude-disruption";
const AT_ONCE: Duration = Duration::ZERO;
/// Long enough for a taint that must not come to have come.
const THREE_PASSES: Duration = Duration::from_secs(3);

fn until_the_change_of_leader(side: &mut Side) {
    for name in NODES.into_iter().chain(["last"]) {
        side.add(name);
        side.expect(&[name], HEALTHY);
    }
    side.plane.admin.post("/api/v1/nodes", &named("mute")).ok();
    eventually("the beta labels are copied", || {
        let labels = &side.node("last").get()["metadata"]["labels"];
        labels["beta.kubernetes.io/os"] == "linux" && labels["beta.kubernetes.io/arch"] == "arm64"
    });
    side.step("registered", THREE_PASSES);

    for (condition, taints) in PRESSURES {
        side.node("one-pressed")
            .report(condition, "True", "Pressed");
        side.expect(&["one-pressed"], ("True", taints, "True"));
        side.step(condition, AT_ONCE);
        side.node("one-pressed")
            .report(condition, "False", "Relieved");
    }
    side.node("one-pressed")
        .patch(&json!({"spec": {"unschedulable": true}}));
    side.expect(
        &["one-pressed"],
        ("True", &["unschedulable:NoSchedule"], "True"),
    );
    side.step("cordoned", AT_ONCE);
    side.node("one-pressed")
        .patch(&json!({"spec": {"unschedulable": false}}));
    side.expect(&["one-pressed"], HEALTHY);

    let silent = ["one-silent", "part-1", "part-2", "full-1", "full-2"];
    side.silence(&silent);
    side.expect(&silent, SILENT);
    side.node("one-faulty").report_not_ready();
    side.expect(&["one-faulty"], FAULTY);
    side.step("a silent node, a not-Ready one and a silent zone", AT_ONCE);

    // The stock controller races with itself over the node that tips a zone.
    side.node("part-3").report_not_ready();
    side.ignore("part-3");
    side.silence(&["part-4", "one-faulty"]);
    side.expect(&["part-4"], SPARED);
    side.expect(&["one-faulty"], ("Unknown", SILENT.1, "True"));
    side.expect(&["mute"], ("Unknown", SILENT.1, ""));
    side.step("a partly silent zone", THREE_PASSES);

    let returning = ["part-4", "part-3", "part-2", "part-1", "one-faulty"];
    side.revive(&returning);
    side.expect(&returning, HEALTHY);
    side.step("a return", AT_ONCE);

    for (kind, message) in [
        ("Node", "Registered Node one-silent in Controller"),
        ("Node", "Node one-silent status is now: NodeNotReady"),
        ("Pod", "Node is not ready"),
    ] {
        eventually(message, || {
            let events = side.plane.events("one-silent");
            (events.iter()).any(|e| {
                e["involvedObject"]["kind"] == kind
                    && e["message"]
                        .as_str()
                        .is_some_and(|text| text.ends_with(message))
            })
        });
    }
}

fn after_the_change_of_leader(side: &mut Side) {
    side.step("a change of leader", THREE_PASSES);
    side.silence(&NODES);
    side.expect(&NODES, SILENT);
    side.step("all zones but one silent", THREE_PASSES);
}

fn all_zones_silent(side: &mut Side) {
    // That race again: so the last node stops counting before it is found silent.
    side.node("last").label(EXCLUDED, Some(""));
    side.silence(&["last"]);
    side.expect(&NODES, SPARED);
    side.expect(&["last"], SPARED);
    side.expect(&["mute"], ("Unknown", SPARED.1, ""));
    side.step("all zones silent", THREE_PASSES);

    side.revive(&["last"]);
    side.node("last").label(EXCLUDED, None);
    side.expect(&NODES, SILENT);
    side.expect(&["last"], HEALTHY);
    side.expect(&["mute"], ("Unknown", SILENT.1, ""));
    side.step("one zone back", AT_ONCE);
}

fn stock() -> Side {
    // The chart's rights are for the end, when ours joins in.
    let mut side = Side::new(Plane::start(Options {
        node_lifecycle: true,
        ..Options::default()
    }));
    until_the_change_of_leader(&mut side);
    side.plane.restart_manager();
    eventually("the new leader has seen the nodes", || {
        let events = side.plane.events("last");
        events
            .iter()
            .filter(|e| e["reason"] == "RegisteredNode")
            .count()
            == 2
    });
    after_the_change_of_leader(&mut side);
    all_zones_silent(&mut side);

    let second = side.plane.controller(&[]);
    let mut cordoned = false;
    eventually("ours warns of the stock one", || {
        cordoned = !cordoned;
        side.node("last")
            .patch(&json!({"spec": {"unschedulable": cordoned}}));
        eventually("the taint follows", || {
            side.node("last").taints().len() == usize::from(cordoned)
        });
        second.log().contains(RIVAL_WARNING)
    });
    assert_eq!(second.log().matches(RIVAL_WARNING).count(), 1);
    side
}

fn ours() -> Side {
    let mut side = Side::new(Plane::start(Options::node_lifecycle()));
    let mut first = side.plane.controller(&[]);
    until_the_change_of_leader(&mut side);
    for (series, value) in [
        (r#"zone_size{zone="/part"}"#, 5.0),
        (r#"zone_health{zone="/part"}"#, 100.0),
        (r#"zone_health{zone="/full"}"#, 0.0),
        (r#"unhealthy_nodes_in_zone{zone="/one"}"#, 1.0),
        (r#"evictions_total{zone="/full"}"#, 2.0),
    ] {
        eventually(series, || {
            first.metric(&format!("node_collector_{series}")) == Some(value)
        });
    }

    let tainted = side.node("one-silent").get();
    let second = side.plane.controller(&[]);
    first.terminate();
    eventually("the new leader has seen the nodes", || {
        second.metric("node_collector_update_all_nodes_health_duration_seconds_count") >= Some(1.0)
    });
    after_the_change_of_leader(&mut side);
    // Not one write, so its pods' eviction timers have run on.
    assert_eq!(side.node("one-silent").get(), tainted);
    all_zones_silent(&mut side);

    for log in [first.log(), second.log()] {
        assert!(
            !log.contains(RIVAL_WARNING) && !log.contains("forbidden"),
            "{log}"
        );
    }
    side
}

#[test]
fn ordinary_nodes_fare_as_under_the_stock_controller_and_both_at_once_draw_a_warning() {
    let stock = thread::Builder::new().name("stock".into());
    let stock = stock.spawn(|| self::stock().history).unwrap();
    let ours = ours().history;
    let stock = stock.join().unwrap();
    assert_eq!(ours.len(), stock.len());
    for ((step, ours), (_, stock)) in ours.iter().zip(&stock) {
        for (node, stock) in stock.as_object().unwrap() {
            assert_eq!(&ours[node], stock, "{step}: {node}");
        }
    }
}
