//! yurthub's metrics, for the dashboards of an OpenYurt cluster.

use std::env::consts::{ARCH, OS};

use crate::store::Store;
use crate::telemetry::metrics::Page;
use crate::upstream::{Count, RequestMetrics, Upstream};

/// `shared` has the plurals of the shared views.
pub fn write(page: &mut Page, upstream: &Upstream, requests: &RequestMetrics, shared: &[String]) {
    version(page);
    servers(page, upstream, shared);

    page.gauge(
        "node_yurthub_in_flight_requests_collector",
        "Open requests, but lists and watches of shared resources.",
    );
    let open = in_flight(page, requests, Count::Open);
    page.gauge("node_yurthub_in_flight_requests_total", "Their sum.")
        .value(open);
    page.gauge(
        "node_yurthub_aggregated_in_flight_requests_collector",
        "Open lists and watches of shared resources.",
    );
    let open = in_flight(page, requests, Count::OpenShared);
    page.gauge(
        "node_yurthub_aggregated_in_flight_requests_total",
        "Their sum.",
    )
    .value(open);

    page.counter(
        "node_yurthub_proxy_traffic_collector",
        "Bytes of reply bodies from the API servers.",
    );
    upstream.traffic().write(page, Count::ReplyBytes, &[]);
}

/// What only an edge node has.
pub fn write_store(page: &mut Page, store: &Store, missing_objects: Option<u64>) {
    page.gauge(
        "node_yurthub_error_keys_persistency_status",
        "1 unless the store is behind.",
    )
    .value((!store.is_behind()).into());
    if let Some(missing) = missing_objects {
        page.gauge(
            "node_yurthub_error_keys_count",
            "The same as holdfast_missing_objects.",
        )
        .value(missing);
    }
}

fn version(page: &mut Page) {
    let go_arch = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let version = concat!("holdfast-", env!("CARGO_PKG_VERSION"));
    let labels = [
        ("component_name", "yurthub"),
        ("git_version", version),
        ("git_commit", ""),
        ("build_date", ""),
        ("go_version", ""),
        ("compiler", "rustc"),
        ("platform", &format!("{OS}/{go_arch}")),
        ("nodepoollabelkey", "apps.openyurt.io/nodepool"),
    ];
    page.gauge("openyurt_version_info", "What runs in yurthub's place.")
        .sample(&labels, 1);
}

fn servers(page: &mut Page, upstream: &Upstream, shared: &[String]) {
    let servers = upstream.usage();
    page.gauge(
        "node_yurthub_server_healthy_status",
        "1 if the API server answers.",
    );
    for server in &servers {
        page.sample(&[("server", &server.url)], server.up.into());
    }
    page.gauge(
        "node_yurthub_closable_conns_collector",
        "Open connections to the API server.",
    );
    for server in &servers {
        page.sample(&[("server", &server.address)], server.connections);
    }
    page.gauge(
        "node_yurthub_target_for_multiplexer_requests_collector",
        "The agent's own open lists and watches of shared resources.",
    );
    for server in &servers {
        server.own_reads.each(&mut |topic, counts| {
            if shared.contains(&topic.resource) {
                let labels = [&topic.labels()[..], &[("server", &server.url)]].concat();
                page.sample(&labels, counts.get(Count::Open));
            }
        });
    }
}

/// Returns their sum. Only requests for resources count.
fn in_flight(page: &mut Page, requests: &RequestMetrics, count: Count) -> u64 {
    let mut sum = 0;
    requests.each(&mut |topic, counts| {
        let open = counts.get(count);
        if open > 0 && !topic.resource.is_empty() {
            page.sample(&topic.labels(), open);
            sum += open;
        }
    });
    sum
}
