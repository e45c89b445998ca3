//! The `node_collector_*` metrics, under the names that dashboards know from kube-controller-manager.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::zone::ZoneStats;

type ByZone<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    health: ByZone<Gauge<f64, AtomicU64>>,
    size: ByZone<Gauge>,
    unhealthy: ByZone<Gauge>,
    evictions: ByZone<Counter>,
    pub one_node: Histogram,
    pub all_nodes: Histogram,
}

fn label(zone: &str) -> [(&'static str, String); 1] {
    [("zone", zone.to_owned())]
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            health: Family::default(),
            size: Family::default(),
            unhealthy: Family::default(),
            evictions: Family::default(),
            one_node: Histogram::new(exponential_buckets(0.001, 4.0, 8)),
            all_nodes: Histogram::new(exponential_buckets(0.01, 4.0, 8)),
        };
        let registry = registry.sub_registry_with_prefix("node_collector");
        registry.register(
            "zone_health",
            "Percent of a zone's nodes that are Ready",
            metrics.health.clone(),
        );
        registry.register("zone_size", "Nodes in a zone", metrics.size.clone());
        registry.register(
            "unhealthy_nodes_in_zone",
            "Nodes in a zone that are not Ready",
            metrics.unhealthy.clone(),
        );
        registry.register(
            "evictions",
            "Nodes that this process has tainted NoExecute",
            metrics.evictions.clone(),
        );
        registry.register(
            "update_node_health_duration_seconds",
            "Time taken to mark one node Unknown",
            metrics.one_node.clone(),
        );
        registry.register(
            "update_all_nodes_health_duration_seconds",
            "Time taken by one check of all nodes",
            metrics.all_nodes.clone(),
        );
        metrics
    }

    pub fn show(&self, zone: &str, stats: ZoneStats) {
        let zone = label(zone);
        self.health
            .get_or_create(&zone)
            .set(stats.percent_healthy());
        self.size.get_or_create(&zone).set(stats.size as i64);
        self.unhealthy
            .get_or_create(&zone)
            .set(stats.unhealthy as i64);
        // A counter that first appears at 1 shows no increase.
        self.evictions.get_or_create(&zone).inc_by(0);
    }

    pub fn forget(&self, zone: &str) {
        let zone = label(zone);
        self.health.remove(&zone);
        self.size.remove(&zone);
        self.unhealthy.remove(&zone);
        self.evictions.remove(&zone);
    }

    pub fn count_eviction(&self, zone: &str) {
        self.evictions.get_or_create(&label(zone)).inc();
    }
}
