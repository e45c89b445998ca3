//! How many objects a page asks for.

use std::time::Duration;

/// A page costs a round trip, so a link that is long and may be fast begins with a larger one.
const FIRST_LIMIT: u64 = 500;
const LONG_ROUND_TRIP: Duration = Duration::from_millis(20);
const FAST_RATE: f64 = 500e3;
const MAX_LIMIT: u64 = 5000;
/// Far under the 60 s at which the server cuts a list off.
const PAGE_TIME: Duration = Duration::from_secs(10);
/// The server compresses only replies over 128 KiB, so a smaller page would cost more bytes.
const MIN_PAGE_BYTES: f64 = (192 << 10) as f64;
/// After this long a page's pace is known, and one that breaks off was too large.
pub const CUT_OFF: Duration = Duration::from_secs(15);
const LONGEST_PAGE: Duration = Duration::from_secs(50);

/// `small_objects` says that the list is known to have only those.
pub fn first_limit((round_trip, rate): (Duration, f64), small_objects: bool) -> u64 {
    match round_trip >= LONG_ROUND_TRIP && (small_objects || rate >= FAST_RATE) {
        true => MAX_LIMIT,
        false => FIRST_LIMIT,
    }
}

/// Whether the server is likely to cut off a page that is known to have `limit` items.
pub fn is_hopeless(limit: u64, items: u64, took: Duration) -> bool {
    took >= CUT_OFF
        && items > 0
        && took.as_secs_f64() * limit as f64 > LONGEST_PAGE.as_secs_f64() * items as f64
        && items < limit / 2
}

pub fn next_limit(limit: u64, items: u64, bytes: usize, took: Duration) -> u64 {
    if items == 0 {
        return limit;
    }
    let in_time = items as f64 * PAGE_TIME.as_secs_f64() / took.as_secs_f64().max(0.001);
    let compressible = items as f64 * MIN_PAGE_BYTES / bytes.max(1) as f64;
    (compressible.clamp(in_time, 3.0 * in_time) as u64).clamp(1, MAX_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_given_up_early_only_if_it_could_not_end_in_time() {
        let hopeless =
            |limit, items, seconds| is_hopeless(limit, items, Duration::from_secs(seconds));
        assert!(hopeless(500, 40, 15) && hopeless(5000, 600, 15));
        assert!(
            !hopeless(500, 40, 14)
                && !hopeless(500, 200, 15)
                && !hopeless(500, 0, 40)
                && !hopeless(2, 1, 40)
        );
    }

    #[test]
    fn pages_fit_the_link_and_stay_large_enough_to_be_compressed() {
        let seconds = Duration::from_secs;
        assert_eq!(
            next_limit(500, 500, 500 << 10, Duration::from_millis(20)),
            MAX_LIMIT
        );
        assert_eq!(next_limit(500, 500, 5000 << 10, seconds(50)), 100);
        assert_eq!(next_limit(500, 100, 100 << 10, seconds(13)), 192);
        assert_eq!(next_limit(500, 1, 1 << 20, seconds(50)), 1);
        assert_eq!(next_limit(500, 0, 100, seconds(1)), 500);
    }
}
