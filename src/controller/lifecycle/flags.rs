//! The flags of `--node-lifecycle`. Names and defaults are kube-controller-manager's.

use std::time::Duration;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "lifecycle")]
pub struct Flags {
    /// How often heartbeats are checked
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = period)]
    pub node_monitor_period: Duration,
    /// How long a node may be silent before it is marked Unknown
    #[arg(long, value_name = "TIME", default_value = "50s", value_parser = period)]
    pub node_monitor_grace_period: Duration,
    /// The same, for a node that has never posted its status
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = period)]
    pub node_startup_grace_period: Duration,
    /// Nodes tainted NoExecute per second in each zone
    #[arg(long, value_name = "RATE", default_value = "0.1", value_parser = amount)]
    pub node_eviction_rate: f64,
    /// The same, in a large zone that is unhealthy; in a small one it is 0
    #[arg(long, value_name = "RATE", default_value = "0.01", value_parser = amount)]
    pub secondary_node_eviction_rate: f64,
    /// A zone with more nodes than this is large
    #[arg(long, value_name = "NODES", default_value = "50")]
    pub large_cluster_size_threshold: usize,
    /// A zone is unhealthy when this share of its nodes, and at least 3, are not Ready
    #[arg(long, value_name = "SHARE", default_value = "0.55", value_parser = amount)]
    pub unhealthy_zone_threshold: f64,
}

fn period(text: &str) -> Result<Duration, String> {
    const ALLOWED: std::ops::RangeInclusive<Duration> =
        Duration::from_millis(1)..=Duration::from_hours(24 * 365);
    match humantime::parse_duration(text) {
        Ok(period) if ALLOWED.contains(&period) => Ok(period),
        Ok(_) => Err("expected between a millisecond and a year".to_owned()),
        Err(error) => Err(error.to_string()),
    }
}

fn amount(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
        .ok_or("expected a number, 0 or more")
}

#[cfg(test)]
impl Flags {
    pub(super) fn parse(arguments: &[&str]) -> Result<Self, clap::Error> {
        use clap::{Args, FromArgMatches};
        let command = Self::augment_args(clap::Command::new("test").no_binary_name(true));
        Self::from_arg_matches(&command.try_get_matches_from(arguments)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_would_stall_or_spin_the_controller_are_refused() {
        for flag in [
            "--node-monitor-period=0s",
            "--node-monitor-period=500000000000y",
            "--node-monitor-grace-period=50",
            "--node-eviction-rate=-1",
            "--node-eviction-rate=inf",
            "--unhealthy-zone-threshold=NaN",
        ] {
            assert!(Flags::parse(&[flag]).is_err(), "{flag}");
        }
        let flags = Flags::parse(&["--node-startup-grace-period=1m0s"]).unwrap();
        assert_eq!(flags.node_startup_grace_period, Duration::from_secs(60));
    }
}
