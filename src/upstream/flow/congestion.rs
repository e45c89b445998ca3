//! How much may be in flight from a server: enough to fill the link, and little enough that the
//! queue in a modem stays short. The delay of pings shows that queue.

use std::time::Duration;

use tokio::time::Instant;

const MIN_WINDOW: usize = 8 << 10;
const FIRST_WINDOW: usize = 32 << 10;
const MAX_WINDOW: usize = 3 << 19;
/// With no queue, the window is this many times what a round trip brings. That keeps it ahead of
/// TCP's slow start, which doubles.
const GAIN: usize = 3;

/// The queue that is aimed at is half a round trip, and at least this.
const MIN_QUEUE: Duration = Duration::from_millis(150);
/// A longer round trip is mostly a queue, whoever made it.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(2);
/// Bytes are counted over a round trip, but within these.
const SHORTEST_SPAN: Duration = Duration::from_millis(10);
const LONGEST_SPAN: Duration = Duration::from_secs(1);

/// Less than this in a round trip is not worth a ping.
const NOTABLE_BYTES: usize = 4 << 10;
/// How often a link is pinged that is in use and far from full, and how often at most.
const SLOW_SAMPLING: Duration = Duration::from_secs(5);
const FAST_SAMPLING: Duration = Duration::from_millis(100);

/// Counts bytes, and starts anew when a span has passed.
#[derive(Default)]
pub struct Meter {
    since: Option<Instant>,
    pub bytes: usize,
}

impl Meter {
    pub fn add(&mut self, bytes: usize, span: Duration, now: Instant) {
        if self.since.is_none_or(|since| since + span < now) {
            (self.since, self.bytes) = (Some(now), 0);
        }
        self.bytes += bytes;
    }
}

/// One ping, and what crossed the link before its answer.
#[derive(Clone, Copy)]
pub struct Sample {
    pub delay: Duration,
    pub received: usize,
    pub sent: usize,
}

pub struct Congestion {
    pub window: usize,
    /// The round trip without any queue that we cause.
    pub round_trip: Duration,
    arrivals: Meter,
    /// Arrivals over a shorter span, within which a burst comes at the link's full rate.
    flight: Meter,
    last: Option<(Sample, Instant)>,
}

impl Congestion {
    pub fn new(round_trip: Duration) -> Self {
        Self {
            window: FIRST_WINDOW,
            round_trip: round_trip.min(MAX_ROUND_TRIP),
            arrivals: Meter::default(),
            flight: Meter::default(),
            last: None,
        }
    }

    pub fn span(&self) -> Duration {
        self.round_trip.clamp(SHORTEST_SPAN, LONGEST_SPAN)
    }

    /// How long a round trip should take on a full link.
    pub fn target_delay(&self) -> Duration {
        self.round_trip + (self.round_trip / 2).max(MIN_QUEUE)
    }

    /// Whether the last ping met a queue.
    pub fn has_queue(&self) -> bool {
        let halfway = (self.round_trip + self.target_delay()) / 2;
        self.last.is_some_and(|(last, _)| last.delay > halfway)
    }

    pub fn arrived(&mut self, bytes: usize, now: Instant) {
        self.arrivals.add(bytes, self.span(), now);
        let quarter = self.span() / 4;
        self.flight.add(bytes, quarter, now);
        if !self.has_queue() {
            // The window grows only as far as the measured rate allows, since granted credit cannot be taken
            // back.
            let fitting = self.flight.bytes as f64 * self.target_delay().div_duration_f64(quarter);
            let grown = (GAIN * self.arrivals.bytes).min(fitting as usize);
            self.resize(self.window.max(grown));
        }
    }

    /// Whether what has just arrived calls for a ping.
    pub fn wants_sample(&self, now: Instant) -> bool {
        let (interval, least) = match self.has_queue() {
            true => (FAST_SAMPLING, 0),
            false if self.arrivals.bytes >= self.window / 4 => (FAST_SAMPLING, NOTABLE_BYTES),
            false => (SLOW_SAMPLING, FIRST_WINDOW / 2),
        };
        self.arrivals.bytes >= least && self.last.is_none_or(|(_, sent)| sent + interval <= now)
    }

    pub fn sampled(&mut self, sample: Sample, sent: Instant) {
        self.round_trip = self.round_trip.min(sample.delay);
        if let Some((last, _)) = self.last.replace((sample, sent))
            && self.is_not_our_queue(last, sample)
        {
            self.round_trip = last.delay.min(sample.delay).min(MAX_ROUND_TRIP);
        }
        let ratio = self.target_delay().div_duration_f64(sample.delay);
        let fitting = |in_flight: usize| (in_flight as f64 * ratio) as usize;
        if ratio < 1.0 {
            // One late answer on a link that is hardly used should not cost the whole window.
            self.resize(fitting(sample.received.max(self.window / 2)));
        } else if self.has_queue() {
            self.resize(fitting(sample.received).max(self.window));
        }
    }

    /// Our own queue shortens as we send less. If this does not, the route has become longer or
    /// something else fills the link, and to yield further would only starve us.
    fn is_not_our_queue(&self, before: Sample, now: Sample) -> bool {
        let carried = |sample: Sample| sample.received + sample.sent;
        let yielded = carried(now) < carried(before) / 4 * 3 || self.window == MIN_WINDOW;
        yielded
            && before.delay.min(now.delay) > self.target_delay()
            && now.delay > before.delay.mul_f64(0.9)
    }

    fn resize(&mut self, window: usize) {
        self.window = window.clamp(MIN_WINDOW, MAX_WINDOW);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills a link that has an endless queue for some round trips. Returns the share of its rate
    /// that the last one used, and that one's delay in seconds.
    fn fill(congestion: &mut Congestion, kbits: f64, round_trip: f64, rounds: usize) -> (f64, f64) {
        let (rate, mut now, mut last) = (kbits * 125.0, Instant::now(), (0.0, 0.0));
        for _ in 0..rounds {
            let (sent, received) = (now, congestion.window);
            let delay = round_trip.max(received as f64 / rate);
            for packet in 0..received / 1000 {
                let at = sent + Duration::from_secs_f64(packet as f64 * 1000.0 / rate);
                congestion.arrived(1000, at);
            }
            now += Duration::from_secs_f64(delay * 1.001);
            last = (received as f64 / delay / rate, delay);
            let delay = Duration::from_secs_f64(delay);
            let sample = Sample {
                delay,
                received,
                sent: 0,
            };
            congestion.sampled(sample, sent);
        }
        (congestion.arrivals, congestion.flight) = Default::default();
        last
    }

    #[test]
    fn a_link_is_soon_filled_and_its_queue_stays_short() {
        for (kbits, round_trip) in [(1e4, 0.1), (1e4, 0.3), (1e4, 0.6), (1e3, 0.3), (64.0, 1.0)] {
            for rounds in [8, 200] {
                let mut congestion = Congestion::new(Duration::from_secs_f64(round_trip));
                let (used, delay) = fill(&mut congestion, kbits, round_trip, rounds);
                assert!(used > 0.99, "{kbits} {round_trip}: {used}");
                let longest = (round_trip * 1.55).max(round_trip + 0.16);
                assert!(delay < longest, "{kbits} {round_trip}: {delay}");
            }
        }
    }

    #[test]
    fn before_any_ping_the_window_stops_at_what_the_links_rate_calls_for() {
        let (mut congestion, now) = (Congestion::new(Duration::from_millis(600)), Instant::now());
        for packet in 0..3000 {
            congestion.arrived(1250, now + Duration::from_millis(packet));
        }
        assert_eq!(congestion.window / 100_000, 11);
    }

    #[test]
    fn it_follows_a_link_that_changes() {
        let mut congestion = Congestion::new(Duration::from_millis(100));
        for (kbits, round_trip) in [
            (1e4, 0.1),
            (1e4, 0.6),
            (64.0, 1.0),
            (1e4, 0.1),
            (256.0, 0.1),
        ] {
            let (used, delay) = fill(&mut congestion, kbits, round_trip, 15);
            assert!(used > 0.99, "{kbits} {round_trip}: {used}");
            assert!(delay < round_trip * 1.5 + 0.5, "{kbits}: {delay}");
        }
    }
}
