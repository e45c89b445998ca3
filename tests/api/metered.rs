//! What a node costs on a link that is paid for by the byte. docs/performance.md has the budget.

use std::io::{copy, sink};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, JSON, PROTOBUF, query};
use crate::harness::metrics::Scrape;
use crate::harness::objects::{after, name, noise};
use crate::harness::site::Site;
use crate::harness::wait::{eventually, throughout};
use crate::harness::watch::Watch;
use crate::services::{SERVICES, SLICES, add_service, add_slice, prepare, reader};
use crate::sharing::upstream;

const RESOURCES: [&str; 2] = ["services", "endpointslices"];
const CLIENTS: [&str; 3] = ["kubelet", "kube-proxy", "coredns"];
const FLAPS: usize = 10;
/// Both directions together.
const IDLE_BYTES_PER_MINUTE: u64 = 8_000;
const BYTES_PER_FLAP: u64 = 25_000;
/// Large, so that fetching it again cannot go unnoticed.
const BALLAST: usize = 200_000;

fn start(client: &Client) -> [Watch; 2] {
    [SERVICES, SLICES].map(|path| {
        let list = client.get(&query(path, "resourceVersion=0")).ok();
        client.watch(path, &after(&list))
    })
}

fn all_see_a_change(site: &Site, watches: &mut [[Watch; 2]], service: &str) {
    add_service(site, json!({"name": service}), json!({}));
    add_slice(site, service, json!([]));
    for watch in watches.as_flattened_mut() {
        while name(&watch.change()["object"]) != service {}
    }
}

/// The bytes of the events since a list, on the server, as JSON and as protobuf.
fn events_after(site: &Site, path: &str, list: &Value) -> [u64; 2] {
    let path = query(&query(path, "watch=true&timeoutSeconds=1"), &after(list));
    let open = |encoding| site.admin.with("accept", encoding).open("GET", &path, &[]);
    let watches = [JSON, PROTOBUF].map(open);
    watches.map(|watch| copy(&mut watch.unwrap(), &mut sink()).unwrap())
}

fn on_link(site: &Site) -> [u64; 2] {
    [site.link.bytes_up(), site.link.bytes_down()]
}

fn total(site: &Site) -> u64 {
    on_link(site).iter().sum()
}

#[test]
fn three_clients_through_restarts_and_flaps_stay_within_the_budget() {
    let site = prepare(Cluster::start(&[]));
    let ballast = json!({"name": "ballast", "annotations": {"noise": noise(BALLAST)}});
    add_service(&site, ballast, json!({}));
    let site = site.started();
    let clients = CLIENTS.map(|client| match client {
        "kubelet" => site.local.with("user-agent", "kubelet/v1.34.3"),
        _ => reader(&site, client),
    });
    let beginning = site.admin.get(SLICES).ok();
    let mut watches = clients.each_ref().map(start);
    all_see_a_change(&site, &mut watches, "first");
    let sent = || RESOURCES.map(|resource| upstream(&site, &site.user(), resource));
    let lists = sent().map(|[_, lists]| lists);

    for (at, client) in clients.iter().enumerate() {
        watches[at] = start(client);
    }
    all_see_a_change(&site, &mut watches, "restarted");
    assert_eq!(sent(), lists.map(|lists| [1, lists]));
    eventually("the agent counts what the link does", || {
        let scrape = Scrape::of(&site.agent);
        let counted = ["direction=sent", "direction=received"];
        counted.map(|way| scrape.sum("holdfast_uplink_bytes_total", way)) == on_link(&site)
    });

    let before = total(&site);
    for flap in 0..FLAPS {
        site.cut();
        site.heal();
        all_see_a_change(&site, &mut watches, &format!("flap-{flap}"));
    }
    let per_flap = (total(&site) - before) / FLAPS as u64;
    println!("a flap and two changes: {per_flap} bytes");
    assert!(per_flap < BYTES_PER_FLAP, "{per_flap}");
    assert_eq!(sent(), lists.map(|lists| [1 + FLAPS, lists]));
    for account in &CLIENTS[1..] {
        let user = format!("system:serviceaccount:{}:{account}", site.name);
        assert_eq!(
            RESOURCES.map(|each| upstream(&site, &user, each)),
            [[0, 0]; 2]
        );
    }

    let scrape = Scrape::of(&site.agent);
    let bodies = |labels: &str| scrape.sum("holdfast_uplink_body_bytes_total", labels);
    for (resource, path) in RESOURCES.into_iter().zip([SERVICES, SLICES]) {
        // The same events, but for bookmarks.
        let is_near = |counted: u64, events: u64| counted.abs_diff(events) < events / 4;
        let [json, protobuf] = events_after(&site, path, &beginning);
        let watch = format!("resource={resource} verb=watch");
        let open = "node_yurthub_target_for_multiplexer_requests_collector";
        assert_eq!(scrape.sum(open, &watch), 1);
        let fetched = bodies(&format!("client=holdfast direction=received {watch}"));
        assert!(is_near(fetched, protobuf), "{fetched} {protobuf}");
        for client in CLIENTS {
            let served = scrape.sum(
                "holdfast_served_bytes_total",
                &format!("client={client} {watch}"),
            );
            assert!(is_near(served, json), "{served} {json}");
            assert_eq!(bodies(&format!("client={client} resource={resource}")), 0);
        }
    }
    let services = bodies("resource=services direction=received") as usize;
    assert!(
        (BALLAST * 3 / 4..BALLAST * 3 / 2).contains(&services),
        "{services}"
    );
    // The rest is TLS, headers and pings.
    let received = bodies("direction=received");
    assert!(
        (site.link.bytes_down() / 2..site.link.bytes_down()).contains(&received),
        "{received}"
    );

    let window = std::env::var("HOLDFAST_IDLE_WINDOW");
    let window = window.map_or(Duration::from_secs(15), |text| {
        humantime::parse_duration(&text).unwrap()
    });
    let mut last = (total(&site), Instant::now());
    eventually("the last reconnect is over", || {
        if total(&site) != last.0 {
            last = (total(&site), Instant::now());
        }
        last.1.elapsed() > Duration::from_secs(1)
    });
    let used = || total(&site) - last.0;
    // A minute's bookmarks may all fall into a shorter window.
    let allowed = IDLE_BYTES_PER_MINUTE * window.as_secs().div_ceil(60);
    throughout(window, "idle use is within the budget", || {
        used() <= allowed
    });
    println!("idle: {} bytes in {window:?}", used());
}
