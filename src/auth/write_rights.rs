//! The writes that the API server has taken from each identity. Only such a write can succeed offline.
//!
//! A right is as narrow as the request that showed it, since a Role may name single objects.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hyper::Method;
use serde::{Deserialize, Serialize};

use super::{Attributes, Identity, NodePods};
use crate::api::path::Target;
use crate::store::{PersistentMap, Store, Tier};

const IN_ALL: usize = 1536;
/// How many of one identity's may be [`Need::Incidental`].
const INCIDENTAL: usize = 64;
/// Enough for the longest names that Kubernetes allows.
const MAX_KEY_BYTES: usize = 1200;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriteRight {
    pub identity: Identity,
    pub verb: String,
    /// A create has a name here only if the server has shown that the object exists.
    pub target: Target,
}

/// What depends on a right, which decides how long it is kept.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Need {
    /// Probably nothing. A controller writes ever-new objects, which are not worth a commit each.
    Incidental,
    /// A program's start.
    Start,
    /// The pod with this UID, with which it leaves the node.
    Pod(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    right: WriteRight,
    need: Need,
    /// It is in doubt, and the server has not answered.
    suspended: bool,
    order: u64,
}

pub struct WriteRights {
    all: Arc<PersistentMap<Entry>>,
    store: Store,
}

impl WriteRight {
    pub fn new(identity: &Identity, method: &Method, target: &Target) -> Self {
        let verb = match *method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "get",
        };
        Self {
            identity: identity.clone(),
            verb: verb.into(),
            target: target.clone(),
        }
    }

    pub fn named(&self, name: &str) -> Self {
        let mut right = self.clone();
        right.target.name = name.into();
        right
    }

    pub fn attributes(&self) -> Attributes {
        let Target {
            resource,
            namespace,
            name,
            subresource,
        } = &self.target;
        // Authorizers are not told the name of what is created.
        let name = if self.verb == "create" && subresource.is_empty() {
            ""
        } else {
            name
        };
        Attributes::of_object(&self.verb, resource, namespace, name, subresource)
    }

    fn key(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl WriteRights {
    pub(super) fn start(store: &Store) -> Self {
        Self {
            all: PersistentMap::start(store, Tier::Bulk, "writeRights"),
            store: store.clone(),
        }
    }

    pub async fn has(&self, right: &WriteRight) -> bool {
        self.all.loaded().await;
        self.all
            .read(|all| all.get(&right.key()).is_some_and(|it| !it.suspended))
    }

    /// The server has taken this write. Unless it is incidental, it is on flash when this returns.
    pub async fn learn(&self, right: &WriteRight, need: Need) {
        self.all.loaded().await;
        let (key, is_incidental) = (right.key(), need == Need::Incidental);
        let is_known = |it: &Entry| !it.suspended && (it.need == need || is_incidental);
        if key.len() > MAX_KEY_BYTES || self.all.read(|all| all.get(&key).is_some_and(is_known)) {
            return;
        }
        let newest = self.all.read(|all| all.values().map(|it| it.order).max());
        let entry = Entry {
            right: right.clone(),
            need,
            suspended: false,
            order: newest.map_or(0, |order| order + 1),
        };
        self.all.insert(&key, entry);
        let is_rival =
            |it: &Entry| it.need == Need::Incidental && it.right.identity == right.identity;
        self.all.keep_newest(INCIDENTAL, |it| it.order, is_rival);
        if let Some(excess) = self.all.read(excess) {
            self.all.retain(|key, _| key != excess);
        }
        let share = self.store.share(right.identity.user().unwrap_or_default());
        if !is_incidental && share.is_ample() {
            self.all.commit_for(&share).await;
        }
    }

    /// Takes in what the server now says of some. One that it says nothing of is suspended.
    /// Returns once a power cut would not bring a right back.
    pub async fn take_verdicts(&self, verdicts: &[(&WriteRight, Option<bool>)]) {
        self.all.loaded().await;
        let mut changed = false;
        for (right, allowed) in verdicts {
            let key = right.key();
            match (self.all.read(|all| all.get(&key).cloned()), allowed) {
                (Some(_), Some(false)) => self.all.retain(|other, _| other != key),
                (Some(entry), _) if entry.suspended != allowed.is_none() => {
                    let suspended = allowed.is_none();
                    self.all.insert(&key, Entry { suspended, ..entry });
                }
                _ => continue,
            }
            changed = true;
        }
        if changed {
            self.all.commit_exempt().await;
        }
    }

    /// The identity has deleted an object, or without a name a collection, and so no longer knows it to exist.
    pub async fn deleted(&self, identity: &Identity, target: &Target) {
        let rights = self.of(identity).await;
        let is_of_deleted = |it: &&WriteRight| {
            let Target {
                resource,
                namespace,
                name,
                subresource,
            } = &it.target;
            it.verb == "create"
                && subresource.is_empty()
                && !name.is_empty()
                && resource.is(target.resource.group(), &target.resource.plural)
                && *namespace == target.namespace
                && (target.name.is_empty() || *name == target.name)
        };
        let keys = Vec::from_iter(
            rights
                .iter()
                .map(|it| &it.0)
                .filter(is_of_deleted)
                .map(WriteRight::key),
        );
        self.all.retain(|key, _| keys.iter().all(|it| it != key));
    }

    /// Each with whether it is suspended.
    pub async fn of(&self, identity: &Identity) -> Vec<(WriteRight, bool)> {
        self.all.loaded().await;
        self.all.read(|all| {
            let own = all.values().filter(|it| it.right.identity == *identity);
            own.map(|it| (it.right.clone(), it.suspended)).collect()
        })
    }

    /// Those in force that a pod depends on, by its UID.
    pub async fn by_pod(&self) -> HashMap<String, Vec<WriteRight>> {
        self.all.loaded().await;
        let mut found = HashMap::<_, Vec<_>>::new();
        self.all.read(|all| {
            for entry in all.values().filter(|it| !it.suspended) {
                if let Need::Pod(uid) = &entry.need {
                    found
                        .entry(uid.clone())
                        .or_default()
                        .push(entry.right.clone());
                }
            }
        });
        found
    }

    pub fn identities(&self) -> HashSet<Identity> {
        self.all
            .read(|all| all.values().map(|it| it.right.identity.clone()).collect())
    }

    pub fn forget(&self, identity: &Identity) {
        self.all
            .retain(|_, entry| entry.right.identity != *identity);
    }

    pub(super) async fn retain(&self, pods: &NodePods) {
        self.all.loaded().await;
        self.all.retain(
            |_, entry| !matches!(&entry.need, Need::Pod(uid) if pods.departed.contains(uid)),
        );
    }

    pub(super) fn clear(&self) {
        self.all.retain(|_, _| false);
    }
}

/// If there are too many: the key of the least needed of the identity that has most.
fn excess(all: &HashMap<String, Entry>) -> Option<String> {
    (all.len() > IN_ALL).then_some(())?;
    let mut counts = HashMap::<&Identity, usize>::new();
    for entry in all.values() {
        *counts.entry(&entry.right.identity).or_default() += 1;
    }
    let (largest, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
    let own = all.iter().filter(|(_, it)| it.right.identity == *largest);
    let (key, _) = own.min_by_key(|(_, it)| (it.need != Need::Incidental, it.order))?;
    Some(key.clone())
}
