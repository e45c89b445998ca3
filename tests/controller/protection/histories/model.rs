//! When the manual says that a pod is evicted, from what its Node shows. Times are in seconds.

use serde_json::Value;

use crate::harness::objects::{condition, taints};
use crate::protection::cloud::{DURATION, MAINTENANCE};

pub const NEVER: f64 = f64::INFINITY;

/// What a pod's author tolerates.
#[derive(Clone, Copy, Debug)]
pub struct Own {
    pub outage: f64,
    pub maintenance: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ready {
    #[default]
    True,
    False,
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Facts {
    pub ready: Ready,
    pub tainted: bool,
    pub maintained: bool,
    pub duration: Option<f64>,
}

impl Facts {
    pub fn of(node: &Value) -> Self {
        let taints = taints(node);
        let evicting =
            |key: &str| (taints.iter()).any(|t| t.starts_with(key) && t.ends_with(":NoExecute"));
        Self {
            ready: match condition(node, "Ready")["status"].as_str() {
                Some("True") => Ready::True,
                Some("False") => Ready::False,
                _ => Ready::Unknown,
            },
            tainted: evicting("node.kubernetes.io/"),
            maintained: evicting(MAINTENANCE),
            duration: (node["metadata"]["annotations"][DURATION].as_str()).map(|text| match text {
                "0" => NEVER,
                _ => text.trim_end_matches('s').parse().unwrap(),
            }),
        }
    }
}

/// Since when each has held. The Node is only sampled, so a test keeps an early set and a late one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clocks {
    /// Tainted, and not Ready since.
    outage: Option<f64>,
    /// The same, as it reported that it is not Ready.
    fault: Option<f64>,
    maintenance: Option<f64>,
}

impl Clocks {
    pub fn see(&mut self, facts: Facts, recovered: bool, time: f64) {
        let since = |clock: Option<f64>, holds: bool| clock.or(holds.then_some(time));
        self.outage = since(self.outage, facts.tainted).filter(|_| !recovered);
        self.fault = self
            .outage
            .and(since(self.fault, facts.ready == Ready::False));
        self.maintenance = since(self.maintenance, true).filter(|_| facts.maintained);
    }

    pub fn due(&self, facts: Facts, own: Own) -> f64 {
        let end = |clock: Option<f64>, seconds: f64| clock.unwrap_or(NEVER) + seconds;
        let outage = match facts.duration {
            None => end(self.outage, own.outage),
            Some(_) if facts.ready == Ready::False => end(self.fault, own.outage),
            Some(duration) if own.outage > 300.0 => end(self.outage, duration.max(own.outage)),
            Some(duration) => end(self.outage, duration),
        };
        outage.min(end(self.maintenance, own.maintenance))
    }
}
