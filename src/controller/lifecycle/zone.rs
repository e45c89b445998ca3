//! How healthy a zone is, and how fast its nodes may be tainted NoExecute. Pure.

use std::time::Instant;

use super::Flags;

/// A zone's nodes, but for those that are excluded from disruption checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ZoneStats {
    pub size: usize,
    pub unhealthy: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disruption {
    #[default]
    None,
    /// So many nodes are down that the network is the likelier cause.
    Partial,
    /// No node is Ready: its pods are better off in another zone.
    Full,
}

impl ZoneStats {
    pub fn disruption(self, flags: &Flags) -> Disruption {
        let share = self.unhealthy as f64 / self.size as f64;
        if self.unhealthy > 0 && self.unhealthy == self.size {
            Disruption::Full
        } else if self.unhealthy >= 3 && share >= flags.unhealthy_zone_threshold {
            Disruption::Partial
        } else {
            Disruption::None
        }
    }

    /// Nodes per second.
    pub fn rate(self, flags: &Flags) -> f64 {
        match self.disruption(flags) {
            Disruption::None | Disruption::Full => flags.node_eviction_rate,
            Disruption::Partial if self.size > flags.large_cluster_size_threshold => {
                flags.secondary_node_eviction_rate
            }
            Disruption::Partial => 0.0,
        }
    }

    pub fn percent_healthy(self) -> f64 {
        match self.size {
            0 => 100.0,
            size => 100.0 * (size - self.unhealthy) as f64 / size as f64,
        }
    }
}

/// A token bucket that holds one token, and starts full.
#[derive(Debug)]
pub struct Throttle {
    rate: f64,
    emptied: Option<Instant>,
}

impl Throttle {
    pub fn new(rate: f64) -> Self {
        Self {
            rate,
            emptied: None,
        }
    }

    /// An empty bucket fills afresh at the new rate. So when a stopped zone recovers, the nodes
    /// that are a little behind the first have time to report.
    pub fn set_rate(&mut self, rate: f64, now: Instant) {
        if rate != self.rate {
            self.emptied = (!self.allows(now)).then_some(now);
            self.rate = rate;
        }
    }

    pub fn allows(&self, now: Instant) -> bool {
        let refilled = |emptied| now.duration_since(emptied).as_secs_f64() * self.rate >= 1.0;
        self.rate > 0.0 && self.emptied.is_none_or(refilled)
    }

    pub fn spend(&mut self, now: Instant) {
        self.emptied = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_rate_follows_the_zones_size_and_health() {
        let flags = Flags::parse(&[]).unwrap();
        for (size, unhealthy, disruption, rate) in [
            (0, 0, Disruption::None, 0.1),
            (3, 2, Disruption::None, 0.1),
            (6, 3, Disruption::None, 0.1),
            (5, 3, Disruption::Partial, 0.0),
            (20, 11, Disruption::Partial, 0.0),
            (50, 49, Disruption::Partial, 0.0),
            (51, 28, Disruption::None, 0.1),
            (51, 29, Disruption::Partial, 0.01),
            (1, 1, Disruption::Full, 0.1),
            (60, 60, Disruption::Full, 0.1),
        ] {
            let stats = ZoneStats { size, unhealthy };
            assert_eq!(stats.disruption(&flags), disruption, "{stats:?}");
            assert_eq!(stats.rate(&flags), rate, "{stats:?}");
        }
    }

    #[test]
    fn idle_time_saves_up_one_token_only() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut throttle = Throttle::new(0.1);
        assert!(throttle.allows(at(0)));
        throttle.spend(at(500));
        assert!(!throttle.allows(at(509)));
        assert!(throttle.allows(at(510)));
    }

    #[test]
    fn a_change_of_rate_makes_no_token() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut throttle = Throttle::new(0.1);
        throttle.set_rate(0.0, at(0));
        assert!(!throttle.allows(at(1000)));
        throttle.set_rate(0.1, at(1000));
        throttle.set_rate(0.1, at(1005));
        assert!(!throttle.allows(at(1009)));
        assert!(throttle.allows(at(1010)));
    }
}
