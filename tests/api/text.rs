//! Text from users and objects stays text, wherever a person reads it.

use std::fs;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::harness::agent::{Agent, BINARY};
use crate::harness::cluster::Cluster;
use crate::harness::http::PROTOBUF;
use crate::harness::metrics::Scrape;
use crate::harness::objects::items;
use crate::harness::ports::free_address;
use crate::harness::process::command;
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::*;

/// Clears the screen in two ways, returns the cursor, reverses the text, and begins a line.
const ODD: &str = "a\x1b[2J\u{9b}2J\r\u{202e}\"\\\nforged";
const SHOWN: &str = r#"a\u{1b}[2J\u{9b}2J\r\u{202e}"\\nforged"#;

#[track_caller]
fn assert_inert(text: &str) {
    let acts = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!text.contains(acts), "{text:?}");
}

#[track_caller]
fn assert_shown(text: &str) {
    assert_inert(text);
    assert!(
        text.contains(SHOWN) && !text.contains("\nforged"),
        "{text:?}"
    );
}

#[test]
fn names_in_a_pods_spec_reach_the_terminal_and_the_cloud_as_text_and_json_keeps_them() {
    let site = site_without_secrets();
    let _kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    // The server takes any name here. Once escaped, these are longer than an event may be.
    let long = (0..3).map(|index| format!("b{index}{}", "\x1b".repeat(200)));
    let volumes: Vec<_> = ([ODD.to_owned()].into_iter().chain(long).zip(0..))
        .map(|(name, at)| json!({"name": format!("v{at}"), "secret": {"secretName": name}}))
        .collect();
    let containers = json!([{"name": "main", "image": "pause:1"}]);
    site.add_pod("web", json!({"volumes": volumes, "containers": containers}));

    let condition = await_condition(&site, "Unknown", "cache failed");
    let message = condition["message"].as_str().unwrap();
    assert_shown(message);
    assert!(message.len() <= 1024, "{message:?}");
    let events = format!(
        "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{}",
        site.name
    );
    let mut event = None;
    eventually("the event is there", || {
        event = items(&site.admin.get(&events).ok()).first().cloned();
        event.is_some()
    });
    let message = event.as_ref().unwrap()["message"].as_str().unwrap();
    assert_shown(message);
    assert!(message.len() <= 1024, "{message:?}");

    assert_shown(&text(&site, "check").1);
    assert_shown(&text(&site, "status").1);
    for command in ["check", "status", "cache", "cache pods"] {
        assert_inert(&text(&site, command).1);
        assert_inert(&text(&site, &format!("{command} --output json")).1);
    }
    let holds_it = |finding: &serde_json::Value| finding["problem"].as_str().unwrap().contains(ODD);
    let verdict = json(&site, "check");
    assert!(
        verdict["obstacles"]
            .as_array()
            .unwrap()
            .iter()
            .any(holds_it),
        "{verdict}"
    );
    let pods = json(&site, "cache pods");
    assert_eq!(
        items(&pods)[0]["spec"]["volumes"][0]["secret"]["secretName"],
        ODD
    );
    let log = site.agent.log();
    assert_inert(&log);
    assert!(!log.contains("\nforged"), "{log}");
}

#[test]
fn a_clients_paths_and_user_agent_reach_metrics_and_status_as_text() {
    let site = Site::stock();
    let client = site.local.with("user-agent", "a\tb\"\\");
    for resource in [ODD, "\x1b", r"\u{1b}"] {
        let resource = utf8_percent_encode(resource, NON_ALPHANUMERIC);
        client
            .with("accept", PROTOBUF)
            .get(&format!("/api/v1/{resource}"));
    }
    let page = Scrape::of(&site.agent).0;
    assert_inert(&page);
    // Prometheus refuses a page that has one series twice.
    for resource in [r"\\u{1b}", r"\\u{5c}u{1b}"] {
        let label = format!("resource=\"{resource}\"");
        let counts =
            |line: &&str| line.starts_with("holdfast_requests_total") && line.contains(&label);
        assert_eq!(page.lines().filter(counts).count(), 1, "{page}");
    }
    client.with("accept", PROTOBUF).get(&site.node());
    let status = text(&site, "status").1;
    assert_inert(&status);
    assert!(status.contains(r#"a\tb"\ reading nodes"#), "{status}");
}

#[test]
fn a_broken_escape_drops_its_parameter_or_refuses_its_path_as_the_server_does() {
    let site = Site::privileged();
    site.set("plain", "x");
    let path = site.path("configmaps?fieldSelector=metadata.namespace%3Da%zz");
    for client in [&site.direct, &site.local] {
        client.watch(&path, "").expect("ADDED", "plain");
        client.get("/api/v1/namespaces/a%zz/configmaps").expect(400);
    }
}

#[test]
fn a_file_name_reaches_the_log_as_text() {
    let cluster = Cluster::shared();
    let credential = cluster
        .authority
        .issue("/O=system:nodes/CN=system:node:odd");
    let kubeconfig = credential.kubeconfig(&format!("https://{}", free_address()));
    let mut agent = Agent::new("odd", &kubeconfig);
    agent.root = scratch::directory().join(ODD);
    agent.start();
    eventually("the log names the root directory", || {
        agent.log().contains("made a CA")
    });
    assert_shown(&agent.log());
}

#[test]
fn arguments_and_file_names_reach_error_messages_as_text() {
    let directory = scratch::directory();
    let (config, absent) = (directory.join(ODD), directory.join("absent").join(ODD));
    fs::write(&config, "nonsense\nmore").unwrap();
    let (config, absent) = (config.to_str().unwrap(), absent.to_str().unwrap());
    let refusal = |program: &str, arguments: &[&str]| {
        let output = command(program).args(arguments).output().unwrap();
        assert!(!output.status.success(), "{arguments:?}");
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_shown(&said);
        said
    };
    refusal(BINARY, &[ODD]);
    refusal(BINARY, &["status", &format!("--{ODD}")]);
    refusal(BINARY, &["status", "--output", ODD]);
    for command in ["status", "check", "cache"] {
        refusal(BINARY, &[command, "--root-dir", absent]);
    }
    refusal(
        BINARY,
        &["--config", config, "status", "--root-dir", absent],
    );
    // The program's own line breaks stay.
    let faults = refusal(BINARY, &["--config", config, "config", "check"]);
    assert_eq!(faults.lines().count(), 2, "{faults}");

    #[cfg(feature = "controller")]
    for flag in ["--webhook-port", "--kubeconfig"] {
        refusal(env!("CARGO_BIN_EXE_holdfast-controller"), &[flag, config]);
    }
}
