//! What the cache holds, as metrics report it.

use super::Cache;
use super::key::ViewKey;
use super::view::Phase;
use crate::api::path::Resource;

#[derive(Default)]
pub struct Stats {
    pub followed: u64,
    pub snapshots: u64,
    pub records: u64,
    /// The plurals of the shared views.
    pub shared: Vec<String>,
}

impl Cache {
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            records: self.records.lock().len() as u64,
            ..Stats::default()
        };
        for view in self.all_views() {
            match view.read(|state| (!state.contents.is_absent(), state.status.phase())) {
                (false, _) => {}
                (true, Phase::Idle) => stats.snapshots += 1,
                (true, _) => stats.followed += 1,
            }
            if self.sharing.is_shared(&view.key) {
                stats.shared.push(view.key.resource.plural.clone());
            }
        }
        stats
    }

    /// Whether all clients are meant to read it from one view.
    pub fn is_shared_resource(&self, resource: &Resource) -> bool {
        self.sharing.is_shared(&ViewKey::whole(resource))
    }
}
