//! When a certificate is to be renewed.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, Lister, lister, recall};
use crate::certs::Certified;
use crate::policy::{self, Autonomy};
use crate::upstream::Upstream;

/// The monotonic clock stands still in a suspend, so no wait for a date is longer.
pub const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Between 70 and 90 % of the way as `spread` goes from 0 to 1, which is kubelet's rule. Sooner if
/// an outage that began then could outlast the certificate, but not within the first tenth.
fn due(validity: &Range<SystemTime>, autonomy: Autonomy, spread: f64) -> SystemTime {
    let life = validity.end.duration_since(validity.start);
    let life = life.unwrap_or_default();
    let tenth = life / 10;
    let usual = life.mul_f64(0.7 + 0.2 * spread);
    let in_time = match autonomy {
        Autonomy::No => usual,
        Autonomy::For(outage) => (life - tenth).saturating_sub(outage),
        Autonomy::Forever => Duration::ZERO,
    };
    validity.start + in_time.max(tenth).min(usual)
}

/// Decides when to renew, so that a certificate outlasts the Node's autonomy duration.
pub struct Schedule {
    node: String,
    cache: Option<Arc<Cache>>,
    lister: Option<Lister>,
    /// A fleet that joined together should not renew together.
    spread: f64,
}

impl Schedule {
    pub fn new(node: &str, cache: Option<Arc<Cache>>) -> Self {
        Self {
            node: node.into(),
            cache,
            lister: None,
            spread: fastrand::f64(),
        }
    }

    /// The time until renewal, by the server's clock, since the node's may be wrong.
    pub async fn due_in(&mut self, certificate: &Certified, upstream: &Upstream) -> Duration {
        let autonomy = self.autonomy().await.unwrap_or_default();
        let now = upstream.best_time();
        certificate.validity().map_or(Duration::ZERO, |validity| {
            let due = due(&validity, autonomy, self.spread);
            due.duration_since(now).unwrap_or_default()
        })
    }

    /// Returns when the Node has changed since [`Self::due_in`].
    pub async fn changed(&self) {
        match &self.lister {
            Some(lister) => lister.has_news().await,
            None => std::future::pending().await,
        }
    }

    /// Stops watching the Node until the next [`Self::due_in`].
    pub fn unwatch(&mut self) {
        self.lister = None;
    }

    async fn autonomy(&mut self) -> Option<Autonomy> {
        let (cache, nodes) = (self.cache.as_ref()?, || Resource::nodes());
        let lister = lister::observe(cache, nodes(), Selection::by_name("", &self.node));
        self.lister.insert(lister.await).news();
        let node = Box::pin(recall::stored_object(cache, nodes(), "", &self.node)).await?;
        let metadata = &serde_json::from_slice::<Value>(node.body()).ok()?["metadata"];
        policy::autonomy_in(metadata).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_leaves_room_for_the_outage_without_becoming_constant() {
        let days = |count: u64| Duration::from_secs(count * 86_400);
        let start = SystemTime::UNIX_EPOCH + days(20_000);
        for (autonomy, spread, day) in [
            (Autonomy::No, 0.0, 70),
            (Autonomy::No, 1.0, 90),
            (Autonomy::For(days(1)), 0.5, 80),
            (Autonomy::For(days(30)), 0.5, 60),
            (Autonomy::For(days(95)), 0.5, 10),
            (Autonomy::For(Duration::MAX), 0.5, 10),
            (Autonomy::Forever, 1.0, 10),
        ] {
            let due = due(&(start..start + days(100)), autonomy, spread);
            let seconds = due.duration_since(start).unwrap().as_secs_f64();
            assert_eq!((seconds / 86_400.0).round() as u64, day, "{autonomy:?}");
        }
        assert_eq!(due(&(start..start - days(1)), Autonomy::No, 0.5), start);
    }
}
