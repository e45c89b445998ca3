//! `/metrics`, and the alerts that are shipped for it.

use std::fs::{self, File};

use serde_json::json;

use crate::harness::metrics::Scrape;
use crate::harness::objects::noise;
use crate::harness::process::{output, tool};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::services::SERVICES;

#[track_caller]
fn await_value(site: &Site, metric: &str, labels: &str, value: f64) {
    eventually(&format!("{metric} {labels} is {value}"), || {
        Scrape::of(&site.agent).series(metric, labels) == [value]
    });
}

/// promtool's complaints. yurthub's names break its rules for suffixes, and must stay.
fn complaints(scrape: &Scrape) -> Vec<String> {
    let page = scratch::directory().join("metrics");
    fs::write(&page, &scrape.0).unwrap();
    let mut check = tool("promtool");
    let check = check
        .args(["check", "metrics"])
        .stdin(File::open(page).unwrap());
    let said = String::from_utf8(check.output().unwrap().stderr).unwrap();
    let inherited = |line: &str| line.starts_with("node_yurthub_") && line.ends_with("suffix");
    assert!(said.lines().any(inherited), "{said}");
    said.lines()
        .filter(|line| !inherited(line))
        .map(String::from)
        .collect()
}

#[test]
fn they_follow_the_link_the_clients_and_the_store() {
    let site = Site::stock();
    let kubelet = site
        .local
        .with("user-agent", "kubelet/v1.34.3 (linux/arm64)");
    let watches = (kubelet.watch(&site.pods(), ""), kubelet.watch(SERVICES, ""));
    let (plain, shared) = (
        "node_yurthub_in_flight_requests_collector",
        "node_yurthub_aggregated_in_flight_requests_collector",
    );
    await_value(&site, plain, "client=kubelet verb=watch resource=pods", 1.0);
    await_value(
        &site,
        shared,
        "client=kubelet verb=watch resource=services",
        1.0,
    );
    await_value(&site, "holdfast_offline_reboot_ready", "", 1.0);
    let before = Scrape::of(&site.agent);
    assert_eq!(before.series("holdfast_link_up", ""), [1.0]);
    assert!(before.sum("holdfast_views", "state=followed") >= 3);
    assert!(before.sum("holdfast_store_size_bytes", "") > 0);
    let resident = before.sum("process_resident_memory_bytes", "") >> 10;
    assert!(resident.abs_diff(site.agent.memory("VmRSS")) < 2048);

    let alerts = fs::read_to_string("packaging/prometheus/alerts.yaml").unwrap();
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<_> = words.filter(|word| word.starts_with("holdfast_")).collect();
    assert!(used.len() >= alerts.matches("- alert:").count());
    for metric in used {
        assert!(!before.series(metric, "").is_empty(), "{metric}");
    }

    site.set("large", &noise(100_000));
    let volume = |name| json!({"name": name, "configMap": {"name": name}});
    site.add_pod(
        "web",
        json!({"volumes": [volume("large"), volume("absent")]}),
    );
    let growth =
        |metric| Scrape::of(&site.agent).sum(metric, "file=boot") - before.sum(metric, "file=boot");
    eventually("the write is counted", || {
        growth("holdfast_store_written_bytes_total") > 100_000
            && growth("holdfast_store_commit_duration_seconds_count") > 0
    });
    await_value(&site, "holdfast_missing_objects", "", 1.0);

    drop(watches);
    site.cut();
    let server = format!("server={}", site.link.url());
    for (metric, labels, value) in [
        ("holdfast_link_up", "", 0.0),
        ("holdfast_link_outages_total", "", 1.0),
        ("node_yurthub_server_healthy_status", &server, 0.0),
        ("node_yurthub_closable_conns_collector", "", 0.0),
        ("node_yurthub_in_flight_requests_total", "", 0.0),
        ("node_yurthub_aggregated_in_flight_requests_total", "", 0.0),
    ] {
        await_value(&site, metric, labels, value);
    }
    assert_eq!(complaints(&Scrape::of(&site.agent)), [""; 0]);
}

#[test]
fn no_client_can_swell_or_break_the_page() {
    let site = Site::stock();
    site.cut();
    let stranger = site.local.bearer("unknown");
    for index in 0..400 {
        let client = stranger.with("user-agent", &format!("a\"\\{index}"));
        client
            .get(&format!("/api/v1/%22%0A%5C{}", "x".repeat(5000)))
            .expect(503);
    }
    site.local.with("user-agent", "kubelet").get(&site.node());
    let scrape = Scrape::of(&site.agent);
    let requests = "holdfast_requests_total";
    assert_eq!(scrape.sum(requests, ""), 401);
    assert_eq!(scrape.sum(requests, "client=other resource=other"), 240);
    assert_eq!(scrape.sum(requests, "client=kubelet resource=nodes"), 1);
    assert!(scrape.0.len() < 100_000, "{}", scrape.0.len());
    assert_eq!(complaints(&scrape), [""; 0]);
}

#[test]
fn each_alert_fires_for_a_lasting_fault_only() {
    output(tool("promtool").args(["test", "rules", "packaging/prometheus/alerts.test.yaml"]));
}
