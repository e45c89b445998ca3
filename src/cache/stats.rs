//! What the cache holds, as metrics report it.

use super::Cache;
use super::view::Phase;

#[derive(Default)]
pub struct Stats {
    pub followed: u64,
    pub snapshots: u64,
    pub records: u64,
    /// The plurals of the shared views.
    pub shared: Vec<String>,
}

impl Stats {
    pub fn of(cache: &Cache) -> Self {
        let mut stats = Stats {
            records: cache.records.count() as u64,
            ..Stats::default()
        };
        for view in cache.views.all() {
            match view.read(|state| (!state.contents.is_absent(), state.status.phase())) {
                (false, _) => {}
                (true, Phase::Idle) => stats.snapshots += 1,
                (true, _) => stats.followed += 1,
            }
            if view.is_shared() {
                stats.shared.push(view.key.resource.plural.clone());
            }
        }
        stats
    }
}
