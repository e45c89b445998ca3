//! Metrics for each node, from what its agent wrote on the Node: a box behind NAT cannot be scraped.
//!
//! They are read from the cache at each scrape, so a deleted node leaves no series behind.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use serde::Deserialize;

use super::cache::Cache;
use super::node::Node;
use super::site::Silence;
use super::standing::{Standing, silent_since, standing};
use super::verdict::has_lapsed;
use crate::policy::{self, Autonomy};

const MAX_VERSION: usize = 48;
const MAX_MISTAKES: usize = 5;
const MAX_FILE: usize = 200;
const MAX_KEY: usize = 64;
/// A longer list of mistakes is not read.
const MAX_MISTAKES_BYTES: usize = 32 << 10;

pub struct Fleet {
    pub cache: Arc<Cache>,
    pub require_grant: bool,
}

/// A node's value of one metric, and its labels besides `node`.
type Sample = Option<(i64, Vec<(&'static str, String)>)>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mistake {
    file: String,
    line: u32,
    key: String,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fleet")
    }
}

impl Collector for Fleet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let nodes = self.cache.nodes();
        let mut gauge = |name: &str, help: &str, sample: &dyn Fn(&Node) -> Sample| {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for node in &nodes {
                if let Some((value, mut labels)) = sample(node) {
                    labels.insert(0, ("node", node.name.clone()));
                    metric.encode_family(&labels)?.encode_gauge(&value)?;
                }
            }
            Ok(())
        };
        gauge("holdfast_node_agent_info", "The agent's version.", &version)?;
        gauge(
            "holdfast_node_certificate_expiry_timestamp_seconds",
            "When the node's client certificate ends.",
            &certificate_expiry,
        )?;
        gauge(
            "holdfast_node_check_passing",
            "Whether the node could reboot offline.",
            &check,
        )?;
        gauge(
            "holdfast_node_autonomy_condition",
            "The Node's Autonomy condition.",
            &condition,
        )?;
        gauge(
            "holdfast_node_autonomy_duration_seconds",
            "How long the node may be silent; 0 is for ever.",
            &duration,
        )?;
        gauge(
            "holdfast_node_autonomy_state",
            "Where a node stands that has an agent or asks for autonomy.",
            &|node| state(node, self.require_grant),
        )?;
        gauge(
            "holdfast_node_offline_since_timestamp_seconds",
            "Since when such a node, if it is silent, has not been Ready.",
            &|node| {
                Some((
                    state(node, self.require_grant)
                        .and(silent_since(node))?
                        .as_second(),
                    vec![],
                ))
            },
        )?;
        gauge(
            "holdfast_node_autonomy_end_timestamp_seconds",
            "When a held node's pods leave their Services.",
            &|node| match standing(node, self.require_grant, Timestamp::now()) {
                Standing::Held { until } => Some((until?.as_second(), vec![])),
                _ => None,
            },
        )?;
        gauge(
            "holdfast_node_silence",
            "What its site's witnesses say of a silent node.",
            &silence,
        )?;
        let name = "holdfast_node_config_mistake";
        let help = "A mistake in the agent's config files.";
        let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for labels in nodes.iter().flat_map(|node| mistakes(node)) {
            metric.encode_family(&labels)?.encode_gauge(&1)?;
        }
        Ok(())
    }
}

/// A node writes its annotations as it likes, and the encoder escapes nothing.
fn label_value(text: &str, length: usize) -> String {
    let harmless = |c: char| c.is_ascii_alphanumeric() || ".+-/@".contains(c);
    (text.chars().take(length))
        .map(|c| if harmless(c) { c } else { '_' })
        .collect()
}

fn version(node: &Node) -> Sample {
    let version = label_value(node.annotation(policy::AGENT_VERSION)?, MAX_VERSION);
    Some((1, vec![("version", version)]))
}

/// A set, since a series must not be served twice.
fn mistakes(node: &Node) -> BTreeSet<[(&'static str, String); 4]> {
    let Some(text) = node.annotation(policy::CONFIG_MISTAKES) else {
        return BTreeSet::new();
    };
    let read = (text.len() <= MAX_MISTAKES_BYTES).then(|| serde_json::from_str(text).ok());
    // A list that cannot be read still says that something is wrong.
    let mistakes: Vec<Mistake> = read.flatten().unwrap_or_else(|| vec![Mistake::default()]);
    let labels = |mistake: &Mistake| {
        [
            ("node", node.name.clone()),
            ("file", label_value(&mistake.file, MAX_FILE)),
            ("line", mistake.line.to_string()),
            ("key", label_value(&mistake.key, MAX_KEY)),
        ]
    };
    mistakes.iter().take(MAX_MISTAKES).map(labels).collect()
}

fn certificate_expiry(node: &Node) -> Sample {
    let expiry: Timestamp = node.annotation(policy::CERTIFICATE_EXPIRY)?.parse().ok()?;
    Some((expiry.as_second(), vec![]))
}

fn check(node: &Node) -> Sample {
    match node.annotation(policy::CHECK)? {
        policy::CHECK_PASS => Some((1, vec![])),
        policy::CHECK_FAIL => Some((0, vec![])),
        _ => None,
    }
}

fn condition(node: &Node) -> Sample {
    let condition = node.condition(policy::CONDITION)?;
    let known = [
        policy::REASON_ENABLED,
        policy::REASON_DISABLED,
        policy::REASON_CACHE_FAILED,
        policy::REASON_AGENT_GONE,
    ];
    let reason = known.into_iter().find(|known| *known == condition.reason);
    let labels = vec![
        ("status", format!("{:?}", condition.status)),
        ("reason", reason.unwrap_or("other").into()),
    ];
    Some((1, labels))
}

fn duration(node: &Node) -> Sample {
    match node.request().ok()? {
        Autonomy::No => None,
        Autonomy::Forever => Some((0, vec![])),
        Autonomy::For(duration) => Some((duration.as_secs().try_into().ok()?, vec![])),
    }
}

fn silence(node: &Node) -> Sample {
    let site = label_value(node.site()?, MAX_KEY);
    Some((
        1,
        vec![
            ("site", site),
            ("state", Silence::shown_on(node)?.name().into()),
        ],
    ))
}

/// Of a node that has no autonomy: whether somebody has said so.
fn is_switched_off(node: &Node) -> bool {
    node.policy.is_some()
        || node.annotation(policy::DURATION) == Some(policy::OFF)
        || node.label(policy::EDGE_WORKER) == Some("false")
}

fn state(node: &Node, require_grant: bool) -> Sample {
    let state = match (
        node.request(),
        standing(node, require_grant, Timestamp::now()),
    ) {
        (Ok(Autonomy::No), _) if node.annotation(policy::AGENT_VERSION).is_none() => return None,
        (Ok(Autonomy::No), _) if is_switched_off(node) => "off",
        (Ok(Autonomy::No), _) => "unrequested",
        (Err(_), _) => "invalid",
        (_, Standing::Ordinary) => "refused",
        (_, Standing::Healthy) if has_lapsed(node) => "agent_gone",
        (_, Standing::Healthy) => "healthy",
        (_, Standing::Held { .. }) => "held",
        (_, Standing::Lapsed) => "ended",
        (_, Standing::Faulty) => "faulty",
    };
    Some((1, vec![("state", state.into())]))
}
