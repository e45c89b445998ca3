//! Views and records that did not come from the server: how they get in, and how they leave.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{sleep, timeout};

use super::confirm::{self, Unconfirmed, Want};
use super::key::{RecordKey, Role, ViewKey, is_secret};
use super::metadata::EntryMetadata;
use super::record::{self, Answer, Record};
use super::view::{self, Head, SEEDED, View};
use super::{Cache, ListWatch, entry, get};
use crate::api::list::ListHeader;
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::api::{JSON, Version, status};
use crate::auth::{Identity, NODE};
use crate::store::{Bucket, ClusterIdentity, Durability, Stage, StoreError, Tier};
use crate::upstream::{Backoff, Credential, Outgoing};

const CLEAR_TIMEOUT: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Takes in answers, but never in place of one that the cache has.
pub struct Seeding<'a> {
    cache: &'a Cache,
    uncommitted: Vec<Bucket>,
}

/// A view in the making. Dropping it leaves nothing behind.
pub struct Draft<'a> {
    cache: &'a Cache,
    view: Arc<View>,
    bucket: Unclaimed,
    stage: Stage,
}

struct Unclaimed(Option<Bucket>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.take().inspect(|bucket| bucket.remove());
    }
}

impl Draft<'_> {
    pub async fn put(&mut self, key: &str, json: &[u8]) -> Result<(), StoreError> {
        if self.cache.store.over_quota()
            && !self.view.is_needed()
            && self.view.role.tier() == Tier::Bulk
        {
            return Err(StoreError::NoRoom);
        }
        self.stage.put(key, Some(json)).await
    }
}

impl<'a> Seeding<'a> {
    /// `None` if there is such a view already.
    pub fn draft(
        &self,
        identity: &Identity,
        resource: Resource,
        selection: Selection,
    ) -> Result<Option<Draft<'a>>, StoreError> {
        let cache = self.cache;
        let view = cache.views.get_or_create(ViewKey {
            identity: identity.clone(),
            ..ViewKey::of_node(resource, selection)
        });
        if view.bucket().is_some() {
            return Ok(None);
        }
        let bucket = entry::new_bucket(cache, &view);
        Ok(Some(Draft {
            cache,
            view,
            stage: bucket.stage()?,
            bucket: Unclaimed(Some(bucket)),
        }))
    }

    /// Says that the draft holds every object of its view, which are of this kind.
    pub fn publish(&mut self, mut draft: Draft<'_>, kind: &str) -> Result<(), StoreError> {
        let view = &draft.view;
        if view.bucket().is_some() {
            return Ok(());
        }
        let header = ListHeader {
            kind: format!("{kind}List"),
            api_version: view.key.resource.api_version.clone(),
            column_definitions: None,
        };
        let mut metadata = EntryMetadata::default();
        // So that it leaves with its last pod, even if the pods could not be seeded.
        metadata.for_pods = view.role == Role::Mounted && is_secret(&view.key.resource);
        let stored = view::Stored {
            key: view.key.clone(),
            head: Arc::new(Head {
                header: Arc::new(header),
                version: SEEDED,
                changed: SEEDED,
                warnings: Vec::new(),
            }),
            metadata,
        };
        draft.stage.publish(&stored, Durability::Batch)?;
        let bucket = draft.bucket.0.take().ok_or(StoreError::Gone)?;
        self.uncommitted.push(bucket.clone());
        view.adopt(bucket, stored);
        Ok(())
    }

    /// The answer to a get of the object with this key.
    pub fn record(
        &mut self,
        identity: &Identity,
        resource: Resource,
        key: &str,
        body: &[u8],
    ) -> Result<(), StoreError> {
        let (namespace, name) = split_key(key);
        let key = RecordKey::of_node(resource, namespace, name);
        self.keep(identity, key, body)
    }

    pub fn record_discovery(
        &mut self,
        identity: &Identity,
        path: &str,
        body: &[u8],
    ) -> Result<(), StoreError> {
        let key = RecordKey::of_node(Resource::default(), "", path);
        self.keep(identity, key, body)
    }

    fn keep(
        &mut self,
        identity: &Identity,
        mut key: RecordKey,
        body: &[u8],
    ) -> Result<(), StoreError> {
        key.identity = identity.clone();
        if self.cache.records.contains(&key) {
            return Ok(());
        }
        let bucket = self
            .cache
            .store
            .create(key.tier(), record::KIND, is_secret(&key.resource));
        let mut answer = Answer::default();
        (answer.content_type, answer.version) = (JSON.into(), SEEDED);
        let stored = record::Stored { key, answer };
        bucket
            .write(&stored, [(record::BODY, Some(body))], Durability::Batch)
            .inspect_err(|_| bucket.remove())?;
        self.uncommitted.push(bucket.clone());
        self.cache.records.adopt(bucket, stored);
        Ok(())
    }

    /// Returns once all that was taken in is on flash.
    pub async fn commit(&mut self) {
        for bucket in std::mem::take(&mut self.uncommitted) {
            bucket.commit().await;
        }
    }
}

pub async fn begin(cache: &Cache, tier: Tier) -> Seeding<'_> {
    cache.startup.loaded(tier).await;
    Seeding {
        cache,
        uncommitted: Vec::new(),
    }
}

/// The highest version that the server has given a view, if it has listed the node's pods.
pub async fn own_version(cache: &Cache) -> Option<Version> {
    cache.startup.loaded(Tier::Boot).await;
    let listed = |view: &Arc<View>| view.read(|state| state.contents.listed_version());
    listed(&cache.views.pods())?;
    cache.views.all().iter().filter_map(listed).max()
}

/// Whether the server is confirming the node's pods now.
pub fn is_in_contact(cache: &Cache) -> bool {
    cache.views.pods().read(|state| state.status.is_watching())
}

/// Returns once the node's pods are the server's, in this run or since an earlier one.
pub async fn until_contact(cache: &Cache) {
    let pods = cache.view(ViewKey::pods(&cache.node)).await;
    pods.until(|state| (state.contents.version() > Some(SEEDED)).then_some(()))
        .await;
}

/// Forgets everything. Returns whether flash has too.
pub async fn start_afresh(cache: &Cache) -> bool {
    for tier in Tier::ALL {
        cache.startup.loaded(tier).await;
    }
    let cleared = cache.forget_all();
    let on_flash = timeout(CLEAR_TIMEOUT, cleared).await.is_ok();
    if on_flash && !cache.upstream.link().serves(&Credential::Node) {
        cache.store.set_cluster(ClusterIdentity::default());
    }
    on_flash
}

/// Ends the watches of the shared views, so that each caller's right is checked anew.
pub fn close_shared_watchers(cache: &Cache) {
    for view in cache.views.all() {
        if view.is_shared() {
            view.close_watchers();
        }
    }
}

/// Asks the server again for everything that was seeded for the node, and drops the rest.
pub async fn replace_seeded(cache: &Arc<Cache>) {
    cache.loaded().await;
    let (mut backoff, mut link) = (Backoff::new(FIRST_PAUSE), cache.upstream.changes());
    loop {
        let mut all_gone = true;
        for view in cache.views.all() {
            if view.is_seeded() {
                all_gone &= Box::pin(replace_view(cache, &view)).await;
            }
        }
        let mut records = Vec::new();
        for identity in cache.records.identities() {
            cache
                .records
                .visit(&identity, |key, Record { answer, .. }| {
                    let is_seeded = answer.version == SEEDED && answer.metadata.refusal.is_none();
                    records.extend(is_seeded.then(|| key.clone()));
                });
        }
        for key in records {
            all_gone &= Box::pin(replace_record(cache, key)).await;
        }
        if all_gone {
            return;
        }
        sleep(backoff.pause(LONGEST_PAUSE)).await;
        let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
    }
}

/// Returns whether that is done.
async fn replace_view(cache: &Arc<Cache>, view: &Arc<View>) -> bool {
    let confirmation = confirm::view(ListWatch::new(cache, view, &NODE), Want::ANY_STATE, None);
    let unwanted = view.key.identity != Identity::Node
        || (matches!(confirmation.await, Err(Unconfirmed::Refused(_))) && !view.is_needed());
    if unwanted && view.is_seeded() {
        view.discard();
    }
    view.version() != Some(SEEDED)
}

async fn replace_record(cache: &Cache, key: RecordKey) -> bool {
    if key.identity != Identity::Node {
        cache.records.remove(&key);
        return true;
    }
    let request = Outgoing::get(&key.uri(), JSON);
    let Ok(reply) = cache.upstream.fetch(&Credential::Node, request).await else {
        return false;
    };
    match reply.status() {
        StatusCode::OK | StatusCode::NOT_FOUND => drop(get::keep(cache, key, &reply).await),
        code if status::is_no_answer(code) || record::is_needed(cache, &key) => return false,
        _ => cache.records.remove(&key),
    }
    true
}
