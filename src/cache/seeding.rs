//! Views and records that did not come from the server: how they get in, and how they leave.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{sleep, timeout};

use super::Cache;
use super::confirm::{Unconfirmed, Want};
use super::key::{RecordKey, Role, ViewKey, is_secret};
use super::marks::Marks;
use super::record::{self, Answer};
use super::view::{self, Head, Phase, SEEDED, View};
use crate::api::list::ListHeader;
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::api::{JSON, Version, status};
use crate::auth::{Caller, Identity};
use crate::store::{Bucket, ClusterMarks, Durability, Stage, StoreError, Tier};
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
    set: Unclaimed,
    stage: Stage,
}

struct Unclaimed(Option<Bucket>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.take().inspect(|set| set.remove());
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
        let view = cache.view_now(ViewKey {
            identity: identity.clone(),
            ..ViewKey::of_node(resource, selection)
        });
        if view.bucket().is_some() {
            return Ok(None);
        }
        let set = cache.new_bucket(&view);
        Ok(Some(Draft {
            cache,
            view,
            stage: set.stage()?,
            set: Unclaimed(Some(set)),
        }))
    }

    /// Says that the draft holds every object of its view, which are of this kind.
    pub fn publish(&mut self, mut draft: Draft<'_>, kind: &str) -> Result<(), StoreError> {
        let view = &draft.view;
        if view.bucket().is_some() {
            return Ok(());
        }
        let frame = ListHeader {
            kind: format!("{kind}List"),
            api_version: view.key.resource.api_version.clone(),
            column_definitions: None,
        };
        let mut marks = Marks::default();
        // So that it leaves with its last pod, even if the pods could not be imported.
        marks.for_pods = view.role == Role::Mounted && is_secret(&view.key.resource);
        let stored = view::Stored {
            key: view.key.clone(),
            head: Arc::new(Head {
                frame: Arc::new(frame),
                version: SEEDED,
                changed: SEEDED,
                warnings: Vec::new(),
            }),
            marks,
        };
        draft.stage.publish(&stored, Durability::Batch)?;
        let set = draft.set.0.take().ok_or(StoreError::Gone)?;
        self.uncommitted.push(set.clone());
        view.adopt(set, stored);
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
        self.keep(
            identity,
            RecordKey::of_node(resource, namespace, name),
            body,
        )
    }

    pub fn record_discovery(
        &mut self,
        identity: &Identity,
        path: &str,
        body: &[u8],
    ) -> Result<(), StoreError> {
        self.keep(
            identity,
            RecordKey::of_node(Resource::default(), "", path),
            body,
        )
    }

    fn keep(
        &mut self,
        identity: &Identity,
        mut key: RecordKey,
        body: &[u8],
    ) -> Result<(), StoreError> {
        key.identity = identity.clone();
        if self.cache.records.lock().contains_key(&key) {
            return Ok(());
        }
        let set = self
            .cache
            .store
            .create(key.tier(), record::KIND, is_secret(&key.resource));
        let mut answer = Answer::default();
        (answer.content_type, answer.version) = (JSON.into(), SEEDED);
        let stored = record::Stored { key, answer };
        set.write(&stored, [(record::BODY, Some(body))], Durability::Batch)
            .inspect_err(|_| set.remove())?;
        self.uncommitted.push(set.clone());
        self.cache.adopt_record(set, stored);
        Ok(())
    }

    /// Returns once all that was taken in is on flash.
    pub async fn commit(&mut self) {
        for set in std::mem::take(&mut self.uncommitted) {
            set.commit().await;
        }
    }
}

impl Cache {
    /// Makes requests wait for [`Cache::release`].
    pub fn hold_for_import(&self) {
        self.held.send_replace([true; 2]);
    }

    /// Ends the wait for this file, and for the boot file in any case.
    pub fn release(&self, tier: Tier) {
        self.held
            .send_modify(|held| held[..=tier as usize].fill(false));
    }

    pub async fn released(&self, tier: Tier) {
        let _ = self
            .held
            .subscribe()
            .wait_for(|held| !held[tier as usize])
            .await;
    }

    pub async fn seeding(&self, tier: Tier) -> Seeding<'_> {
        self.loading[tier as usize].done().await;
        Seeding {
            cache: self,
            uncommitted: Vec::new(),
        }
    }

    /// The highest version that the server has given a view, if it has listed the node's pods.
    pub async fn own_version(&self) -> Option<Version> {
        self.loading[Tier::Boot as usize].done().await;
        own_version(&self.view_now(ViewKey::pods(&self.node)))?;
        self.all_views()
            .iter()
            .filter_map(|view| own_version(view))
            .max()
    }

    /// Whether the server is confirming the node's pods now.
    pub fn is_in_contact(&self) -> bool {
        self.view_now(ViewKey::pods(&self.node))
            .read(|state| state.status.phase() >= Phase::CatchingUp)
    }

    /// Returns once the node's pods are the server's, in this run or since an earlier one.
    pub async fn until_contact(&self) {
        let pods = self.view(ViewKey::pods(&self.node)).await;
        pods.until(|state| (state.contents.version() > Some(SEEDED)).then_some(()))
            .await;
    }

    /// Forgets everything. Returns whether flash has too.
    pub async fn start_afresh(&self) -> bool {
        for loading in &self.loading {
            loading.done().await;
        }
        let cleared = self.forget_all();
        let on_flash = timeout(CLEAR_TIMEOUT, cleared).await.is_ok();
        if on_flash && !self.upstream.link().serves(&Credential::Node) {
            self.store.set_cluster(ClusterMarks::default());
        }
        on_flash
    }

    /// Ends the watches of the shared views, so that each caller's right is checked anew.
    pub fn dismiss_shared(&self) {
        for view in self.all_views() {
            if self.sharing.is_shared(&view.key) {
                view.close_watchers();
            }
        }
    }

    /// Asks the server again for everything that was imported for the node, and drops the rest.
    pub async fn replace_imported(self: &Arc<Self>) {
        self.loaded().await;
        let (mut backoff, mut link) = (Backoff::new(FIRST_PAUSE), self.upstream.changes());
        loop {
            let mut all_gone = true;
            for view in self.all_views() {
                if view.is_seeded() {
                    all_gone &= Box::pin(self.replace_view(&view)).await;
                }
            }
            let records: Vec<_> = (self.records.lock().iter())
                .filter(|(_, record)| record.answer.version == SEEDED)
                .filter(|(_, record)| record.answer.marks.refusal.is_none())
                .map(|(key, _)| key.clone())
                .collect();
            for key in records {
                all_gone &= Box::pin(self.replace_record(key)).await;
            }
            if all_gone {
                return;
            }
            sleep(backoff.pause(LONGEST_PAUSE)).await;
            let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
        }
    }

    /// Returns whether that is done.
    async fn replace_view(self: &Arc<Self>, view: &Arc<View>) -> bool {
        let unwanted = view.key.identity != Identity::Node
            || matches!(self.confirm(view, &Caller::node(), Want::ANY_STATE, None).await, Err(Unconfirmed::Refused(_)) if !view.is_needed());
        if unwanted && view.is_seeded() {
            view.discard();
        }
        view.version() != Some(SEEDED)
    }

    async fn replace_record(&self, key: RecordKey) -> bool {
        if key.identity != Identity::Node {
            self.forget(&key);
            return true;
        }
        let Ok(reply) = self
            .upstream
            .fetch(&Credential::Node, Outgoing::get(&key.uri(), JSON))
            .await
        else {
            return false;
        };
        match reply.status() {
            StatusCode::OK | StatusCode::NOT_FOUND => drop(self.note(key, &reply).await),
            code if status::is_no_answer(code) || self.is_record_needed(&key) => return false,
            _ => self.forget(&key),
        }
        true
    }
}

fn own_version(view: &View) -> Option<Version> {
    view.version().filter(|&version| version > SEEDED)
}
