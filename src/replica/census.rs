//! What the replica holds, as metrics report it.

use super::Replica;
use super::key::ViewKey;
use super::view::Phase;
use crate::api::path::Resource;

#[derive(Default)]
pub struct Census {
    pub followed: u64,
    pub snapshots: u64,
    pub records: u64,
    /// The plurals of the shared views.
    pub shared: Vec<String>,
}

impl Replica {
    pub fn census(&self) -> Census {
        let mut census = Census {
            records: self.records.lock().len() as u64,
            ..Census::default()
        };
        for view in self.all_views() {
            match view.read(|state| (state.shown.is_some(), state.phase)) {
                (false, _) => {}
                (true, Phase::Idle) => census.snapshots += 1,
                (true, _) => census.followed += 1,
            }
            if self.sharing.is_shared(&view.key) {
                census.shared.push(view.key.resource.plural.clone());
            }
        }
        census
    }

    /// Whether all clients are meant to read it from one view.
    pub fn is_shared_resource(&self, resource: &Resource) -> bool {
        self.sharing.is_shared(&ViewKey::whole(resource))
    }
}
