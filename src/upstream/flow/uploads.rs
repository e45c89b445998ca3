//! Keeps requests' bodies from filling the queue towards the server, where heartbeats would wait
//! behind them.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

/// How long the link may need for what has been sent. kubelet's requests wait behind all of it, so
/// pods get less, and pay with more round trips.
const NODE_BACKLOG: Duration = Duration::from_millis(1500);
const PODS_BACKLOG: Duration = Duration::from_millis(350);
const MIN_ALLOWANCE: usize = 4 << 10;
const MAX_GROWTH: usize = 4;
/// After so long the link may be another.
const FORGOTTEN: Duration = Duration::from_secs(60);

struct Pacer {
    /// What the link is thought to carry in the longest backlog.
    allowance: usize,
    /// What is thought to be on its way.
    backlog: usize,
    at: Instant,
    /// Since when there has been a backlog, and what has been sent since.
    busy_since: Instant,
    sent: usize,
}

impl Pacer {
    fn new(allowance: usize) -> Self {
        Self {
            allowance,
            backlog: 0,
            at: Instant::now(),
            busy_since: Instant::now(),
            sent: 0,
        }
    }
}

pub struct Uploads {
    longest_backlog: Duration,
    pacer: Mutex<Option<Pacer>>,
}

impl Uploads {
    pub fn new(of_node: bool) -> Self {
        Self {
            longest_backlog: if of_node { NODE_BACKLOG } else { PODS_BACKLOG },
            pacer: Mutex::default(),
        }
    }

    /// Returns how many of `wanted` bytes may be sent now. `guess` is the allowance for a link that
    /// has not been measured. Each byte takes `weight` of that. `drain` waits for all that was sent,
    /// and says how long that queued.
    pub async fn admit(
        &self,
        wanted: usize,
        guess: usize,
        weight: usize,
        drain: impl Future<Output = Duration>,
    ) -> usize {
        let (mut pacer, longest) = (self.pacer.lock().await, self.longest_backlog);
        pacer.take_if(|pacer| pacer.at.elapsed() > FORGOTTEN);
        let pacer = pacer.get_or_insert_with(|| Pacer::new(guess));
        let carried = pacer.allowance as f64 * pacer.at.elapsed().div_duration_f64(longest);
        pacer.backlog = pacer.backlog.saturating_sub(carried as usize);
        pacer.at = Instant::now();
        if pacer.backlog == 0 {
            *pacer = Pacer::new(pacer.allowance);
        } else if pacer.backlog + MIN_ALLOWANCE / 2 > pacer.allowance {
            let took = pacer.busy_since.elapsed() + drain.await;
            let fitting = (pacer.sent as f64 * longest.div_duration_f64(took)) as usize;
            *pacer = Pacer::new(fitting.clamp(MIN_ALLOWANCE, MAX_GROWTH * pacer.allowance));
        }
        let admitted = wanted.min((pacer.allowance - pacer.backlog) / weight);
        pacer.backlog += admitted * weight;
        pacer.sent += admitted;
        admitted
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep_until;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_megabyte_takes_the_links_own_time_and_queues_little() {
        for rate in [8e3, 1e5, 1.25e6] {
            let (uploads, began) = (Uploads::new(true), Instant::now());
            let (mut left, mut idle_at) = (1 << 20, began);
            while left > 0 {
                let drain = async {
                    let queued = idle_at.saturating_duration_since(Instant::now());
                    sleep_until(idle_at).await;
                    queued
                };
                let admitted = uploads.admit(left.min(16 << 10), 16 << 10, 1, drain).await;
                left -= admitted;
                idle_at = idle_at.max(Instant::now());
                idle_at += Duration::from_secs_f64(admitted as f64 / rate);
                assert!(
                    idle_at - Instant::now() < Duration::from_millis(2100),
                    "{rate}"
                );
            }
            assert!((idle_at - began).as_secs_f64() < 1.1e6 / rate, "{rate}");
        }
    }
}
