//! The dashboard's queries and the alerts, in a real Prometheus that scrapes the controller.

use std::fs;
use std::time::{Duration, SystemTime};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::harness::fake_node::FakeNode;
use crate::harness::http::Client;
use crate::harness::ports::free_address;
use crate::harness::process::{Daemon, tool};
use crate::harness::scratch;
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus");

#[test]
fn the_dashboard_and_the_alerts_name_the_right_nodes() {
    let plane = Plane::start(Options::default());
    let replicas = [(); 2].map(|()| plane.controller(&["--policy=tier:1h"]));
    let with_agent = |name: &str, labels: Value, check: &str, days: u64| {
        let node = FakeNode::register(&plane.admin, name, &labels);
        let expiry = humantime::format_rfc3339_seconds(
            SystemTime::now() + Duration::from_secs(days * 86_400),
        );
        let annotations = json!({"holdfast/version": "0.1.0", "holdfast/check": check, "holdfast/certificate-expiry": expiry.to_string()});
        node.patch(&json!({"metadata": {"annotations": annotations}}));
        node
    };
    let _online = [
        with_agent("well", json!({"tier": "a"}), "pass", 300),
        with_agent("forgotten", json!({}), "fail", 3),
        plane.node("plain"),
    ];
    with_agent("cut", json!({"tier": "a"}), "pass", 200).fall_silent();

    let (directory, address) = (scratch::directory(), free_address());
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{DIRECTORY}/controller-alerts.yaml")],
        "scrape_configs": [{"job_name": "holdfast", "static_configs": [{"targets": replicas.each_ref().map(|it| it.health)}]}],
    });
    fs::write(directory.join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = tool("prometheus");
    prometheus
        .current_dir(&directory)
        .arg(format!("--web.listen-address={address}"));
    let (_daemon, client) = (
        Daemon::start(prometheus, directory.join("prometheus.log")),
        Client::new(address, None),
    );
    eventually("Prometheus is ready", || client.answers("/-/ready"));
    // Each sample with its node.
    let ask = |query: &str| {
        let reply = client
            .get(&format!(
                "/api/v1/query?query={}",
                utf8_percent_encode(query, NON_ALPHANUMERIC)
            ))
            .ok();
        let sample = |it: &Value| {
            (
                it["metric"]["node"].as_str().unwrap_or_default().to_owned(),
                it["value"][1].as_str().unwrap().parse::<f64>().unwrap(),
            )
        };
        let mut samples = Vec::from_iter(
            reply["data"]["result"]
                .as_array()
                .unwrap()
                .iter()
                .map(sample),
        );
        samples.sort_by(|one, other| one.0.cmp(&other.0));
        samples
    };
    eventually("both replicas tell of the outage", || {
        ask("holdfast_node_offline_since_timestamp_seconds").len() == 2
    });

    let day = 86_400.0;
    let dashboard: Value =
        serde_json::from_slice(&fs::read(format!("{DIRECTORY}/dashboard.json")).unwrap()).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        // Each with its value, and how far from that it may be.
        let expected: &[(&str, f64, f64)] = match panel["title"].as_str().unwrap() {
            "Agents" => &[("", 3.0, 0.0)],
            "Held" | "Not requested" => &[("", 1.0, 0.0)],
            "Autonomy ended" => &[("", 0.0, 0.0)],
            "Offline" => &[("cut", 60.0, 60.0)],
            "Autonomy ends next" => &[("cut", 3540.0, 60.0)],
            "Could not reboot offline" => &[("forgotten", 0.0, 0.0)],
            "Certificate expires next" => &[
                ("cut", 200.0 * day, 200.0),
                ("forgotten", 3.0 * day, 200.0),
                ("well", 300.0 * day, 200.0),
            ],
            other => panic!("the panel {other} has no test"),
        };
        let found = ask(panel["targets"][0]["expr"].as_str().unwrap());
        let is_near =
            |((node, value), (name, wanted, slack)): (&(String, f64), &(&str, f64, f64))| {
                node == name && (value - wanted).abs() <= *slack
            };
        assert!(
            found.len() == expected.len() && found.iter().zip(expected).all(is_near),
            "{}: {found:?}",
            panel["title"]
        );
    }
    eventually(
        "three alerts are pending or firing, all for one node",
        || ask("count by (node) (ALERTS)") == [("forgotten".into(), 3.0)],
    );
}
