//! All views, by their keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::key::ViewKey;
use super::view::View;
use super::watch_cache::WatchCacheBytes;
use crate::api::path::Resource;
use crate::auth::Identity;

pub struct Views {
    node: String,
    /// The resources that all clients read from one view.
    shared: Vec<Resource>,
    watch_cache_bytes: WatchCacheBytes,
    all: Mutex<BTreeMap<Arc<ViewKey>, Arc<View>>>,
}

impl Views {
    pub fn new(node: &str, also_shared: &[Resource]) -> Self {
        Self {
            node: node.into(),
            shared: [&[Resource::services(), Resource::slices()], also_shared].concat(),
            watch_cache_bytes: WatchCacheBytes::default(),
            all: Mutex::default(),
        }
    }

    pub fn shares(&self, resource: &Resource) -> bool {
        self.shared.contains(resource)
    }

    pub fn get(&self, key: &ViewKey) -> Option<Arc<View>> {
        self.all.lock().get(key).cloned()
    }

    pub fn get_or_create(&self, key: ViewKey) -> Arc<View> {
        self.get(&key).unwrap_or_else(|| {
            let (role, shared) = (key.role(&self.node), self.shares(&key.resource));
            let view = Arc::new(View::new(key, role, shared, self.watch_cache_bytes.clone()));
            self.all.lock().insert(view.key.clone(), view.clone());
            view
        })
    }

    /// The view of this node's pods.
    pub fn pods(&self) -> Arc<View> {
        self.get_or_create(ViewKey::pods(&self.node))
    }

    /// The view of its Node.
    pub fn node(&self) -> Arc<View> {
        self.get_or_create(ViewKey::one_object(Resource::nodes(), "", &self.node))
    }

    pub fn remove(&self, key: &ViewKey) {
        self.all.lock().remove(key);
    }

    pub fn count(&self) -> usize {
        self.all.lock().len()
    }

    pub fn all(&self) -> Vec<Arc<View>> {
        self.all.lock().values().cloned().collect()
    }

    /// Sorted, and each once.
    pub fn identities(&self) -> Vec<Identity> {
        let all = self.all.lock();
        let mut identities = Vec::from_iter(all.keys().map(|key| &key.identity));
        identities.dedup();
        identities.into_iter().cloned().collect()
    }

    pub fn visit(&self, identity: &Identity, mut visit: impl FnMut(&Arc<View>)) {
        self.visit_from(identity, &Resource::default(), &mut |view| {
            visit(view);
            true
        });
    }

    /// One identity's views of one resource.
    pub fn of(&self, identity: &Identity, resource: &Resource) -> Vec<Arc<View>> {
        let mut views = Vec::new();
        self.visit_from(identity, resource, &mut |view| {
            let is_of_it = view.key.resource == *resource;
            views.extend(is_of_it.then(|| view.clone()));
            is_of_it
        });
        views
    }

    fn visit_from(
        &self,
        identity: &Identity,
        resource: &Resource,
        go_on: &mut dyn FnMut(&Arc<View>) -> bool,
    ) {
        let first = ViewKey {
            identity: identity.clone(),
            resource: resource.clone(),
            ..ViewKey::default()
        };
        let all = self.all.lock();
        let mut following = all.range::<ViewKey, _>(&first..);
        following.all(|(key, view)| key.identity == *identity && go_on(view));
    }

    /// Drops those that hold nothing, and that nobody uses.
    pub fn tidy(&self, now: Instant) {
        (self.all.lock()).retain(|_, view| view.tidy(now) || Arc::strong_count(view) > 1);
    }
}
