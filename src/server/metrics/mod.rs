//! `/metrics`. Dashboards and alerts depend on every name and label here: add, but never change.

mod process;
mod readings;

use std::time::{Duration, SystemTime};

use super::{Edge, Router};
use crate::cache::Stats;
use crate::compat::yurthub;
use crate::enroll::CertificateManager;
use crate::store::{Store, Tier};
use crate::telemetry::metrics::Page;
use crate::upstream::{Count, Credential, RequestMetrics, Upstream};
use readings::{Reading, Readings};

pub struct Metrics {
    started: SystemTime,
    readings: Readings,
}

impl Metrics {
    pub fn start() -> Self {
        Self {
            started: SystemTime::now(),
            readings: Readings::default(),
        }
    }

    pub async fn scrape(&self, router: &Router, certificates: &CertificateManager) -> String {
        let stored = match router.role.edge() {
            Some(edge) => Some((edge, self.readings.latest(edge).await)),
            None => None,
        };
        let mut page = Page::default();
        page.gauge("holdfast_build_info", "The agent's version.")
            .sample(&[("version", env!("CARGO_PKG_VERSION"))], 1);
        page.gauge("holdfast_config_mistakes", "Mistakes in the config files.")
            .value(certificates.configuration().mistakes().len() as u64);
        let recorded = router.role.edge().map(|edge| edge.manager.outage_count());
        link(&mut page, &router.upstream, recorded);
        requests(&mut page, &router.requests);
        let client = router.upstream.certificate_expiry();
        let serving = certificates.serving_expiry();
        expiries(&mut page, &[("client", client), ("serving", serving)]);
        let mut shared = Vec::new();
        if let Some((edge, reading)) = stored {
            let stats = Stats::of(&edge.cache);
            cache(&mut page, edge, &stats, reading);
            store(&mut page, &edge.store, reading);
            shared = stats.shared;
        }
        yurthub::metrics::write(&mut page, &router.upstream, &router.requests, &shared);
        if let Some((edge, reading)) = stored {
            yurthub::metrics::write_store(&mut page, &edge.store, reading.missing_objects);
        }
        process::write(&mut page, self.started);
        page.finish()
    }
}

fn since_1970(time: SystemTime) -> Duration {
    (time.duration_since(SystemTime::UNIX_EPOCH)).unwrap_or_default()
}

/// `outages` are those on record, if the agent has a store.
fn link(page: &mut Page, upstream: &Upstream, outages: Option<u64>) {
    let link = upstream.link();
    let usable = link.serves(&Credential::Node);
    page.gauge("holdfast_link_up", "1 if the node can use the API server.")
        .value(usable.into());
    page.gauge(
        "holdfast_link_credentials_rejected",
        "1 if the API server answers, but with 401 to the node's credentials.",
    )
    .value((link.is_up() && !usable).into());
    page.counter(
        "holdfast_link_outages_total",
        "Times that the node has lost the use of the API server.",
    )
    .value(outages.unwrap_or(upstream.outages()));

    page.counter(
        "holdfast_uplink_bytes_total",
        "Bytes on the sockets to the API servers, TLS included.",
    );
    let servers = upstream.usage();
    let (out, back) = ([("direction", "sent")], [("direction", "received")]);
    page.sample(&out, servers.iter().map(|it| it.sent_bytes).sum());
    page.sample(&back, servers.iter().map(|it| it.received_bytes).sum());
    page.counter(
        "holdfast_uplink_body_bytes_total",
        "Bytes of request and reply bodies on the uplink, as compressed.",
    );
    upstream.traffic().write(page, Count::RequestBytes, &out);
    upstream.traffic().write(page, Count::ReplyBytes, &back);
}

fn requests(page: &mut Page, requests: &RequestMetrics) {
    page.counter("holdfast_requests_total", "Requests of the node's clients.");
    requests.write(page, Count::Begun, &[]);
    page.counter(
        "holdfast_served_bytes_total",
        "Bytes of reply bodies to the node's clients.",
    );
    requests.write(page, Count::ReplyBytes, &[]);
}

fn expiries(page: &mut Page, expiries: &[(&str, Option<SystemTime>)]) {
    page.gauge(
        "holdfast_certificate_expiry_timestamp_seconds",
        "When a certificate in use expires.",
    );
    for (certificate, expiry) in expiries {
        if let Some(expiry) = expiry {
            let seconds = since_1970(*expiry).as_secs();
            page.sample(&[("certificate", certificate)], seconds);
        }
    }
}

fn cache(page: &mut Page, edge: &Edge, stats: &Stats, reading: Reading) {
    page.gauge("holdfast_views", "Stored lists.");
    page.sample(&[("state", "followed")], stats.followed);
    page.sample(&[("state", "snapshot")], stats.snapshots);
    page.gauge("holdfast_records", "Stored answers to gets and discovery.")
        .value(stats.records);
    let (events, tally) = (&edge.node.events, edge.node.events.tally());
    page.gauge("holdfast_events_waiting", "Events that wait for the link.")
        .value(events.waiting() as u64);
    page.counter(
        "holdfast_events_dropped_total",
        "Events that had no room, or that the API server refused at their replay.",
    )
    .value(tally.dropped);
    if let Some(missing) = reading.missing_objects {
        page.gauge(
            "holdfast_missing_objects",
            "Things that a reboot would need and not find in the store.",
        )
        .value(missing);
    }
    if let Some(ready) = *edge.manager.verdicts().borrow() {
        page.gauge(
            "holdfast_offline_reboot_ready",
            "1 if the node could reboot without the cloud, as holdfast check says.",
        )
        .value(ready.into());
    }
}

fn store(page: &mut Page, store: &Store, reading: Reading) {
    let files = [("boot", Tier::Boot), ("bulk", Tier::Bulk)];
    page.counter(
        "holdfast_store_written_bytes_total",
        "Bytes written to the store's files.",
    );
    for (file, tier) in files {
        page.sample(&[("file", file)], store.written_bytes(tier));
    }
    page.histogram(
        "holdfast_store_commit_duration_seconds",
        "How long commits took, with their syncs.",
    );
    for (file, tier) in files {
        page.distribution(("file", file), store.commit_times(tier));
    }
    if let Some(bytes) = reading.disk_bytes {
        page.gauge("holdfast_store_size_bytes", "What the store's files take.")
            .value(bytes);
    }
    page.gauge("holdfast_store_quota_bytes", "What they may take.")
        .value(store.quota());
    page.gauge(
        "holdfast_store_behind",
        "1 if something that was delivered could not be stored.",
    )
    .value(store.is_behind().into());
    page.gauge(
        "holdfast_store_write_budget_spent",
        "1 if the daily write budget holds writes back.",
    )
    .value(store.is_over_budget().into());
}
