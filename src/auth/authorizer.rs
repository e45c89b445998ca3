//! Who may read what of a shared view, according to the API server.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::provisional::is_provisional;
use super::review::Verdict;
use super::{Attributes, Caller, Identity, digest};
use crate::api::JSON;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::api::watch::EMPTY_WATCH;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::{ANSWER_TIMEOUT, Credential, Outgoing, StartupTimeout, Upstream};

/// How long a yes stands for one token while the link is up.
const FRESH: Duration = Duration::from_secs(10);
/// How many verdicts are remembered for one identity, and in all. The oldest go first.
const PER_IDENTITY: usize = 64;
const IN_ALL: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    List,
    Watch,
}

pub struct Access<'a> {
    pub resource: &'a Resource,
    pub selection: &'a Selection,
    pub verb: Verb,
}

/// One verb of a stored grant.
pub struct Right {
    pub suspended: bool,
    key: String,
    verb: Verb,
    resource: Resource,
    selection: Selection,
}

impl Right {
    pub fn attributes(&self) -> Attributes {
        self.verb.attributes(&self.resource, &self.selection)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Grant {
    identity: Identity,
    resource: Resource,
    selection: Selection,
    /// The last answer for each verb. As with a view of one's own, either stands in for the other.
    allowed: [Option<bool>; 2],
    /// For each verb, whether its "no" only stands in for an answer that the server has not given.
    #[serde(default)]
    suspended: [bool; 2],
    order: u64,
}

impl Grant {
    fn allows(&self, verb: Verb) -> bool {
        self.allowed[verb as usize].unwrap_or(self.allowed.contains(&Some(true)))
    }
}

pub struct Authorizer {
    register: Arc<PersistentMap<Grant>>,
    fresh: Mutex<HashMap<String, Instant>>,
    store: Store,
    upstream: Arc<Upstream>,
}

impl Authorizer {
    pub(super) fn start(store: &Store, upstream: Arc<Upstream>) -> Self {
        Self {
            register: PersistentMap::start(store, Tier::Bulk, "grants"),
            fresh: Mutex::default(),
            store: store.clone(),
            upstream,
        }
    }

    /// Asks the server, and where that gives no answer, repeats its last.
    pub async fn allow(&self, caller: &Caller, access: &Access<'_>) -> bool {
        let Credential::Caller(token) = &caller.credential else {
            return true;
        };
        if is_provisional(&caller.identity) {
            return is_open_to_provisional(access.resource);
        }
        let named = json!([caller.identity, access.resource, access.selection]);
        let key = digest(named.to_string().as_bytes());
        let asked = digest(&[token.as_bytes(), key.as_bytes(), &[access.verb as u8]].concat());
        self.register.loaded().await;
        let stored = || self.look(&key, |grant| grant.allows(access.verb)) == Some(true);
        let is_fresh = (self.fresh.lock().get(&asked)).is_some_and(|at| at.elapsed() < FRESH);
        let startup_timeout = match stored() {
            true => StartupTimeout::Boot,
            false => StartupTimeout::Full,
        };
        let credential = &caller.credential;
        if is_fresh || !self.upstream.is_online(credential, startup_timeout).await {
            return stored();
        }
        let answer = match access.verb == Verb::Watch && stored() {
            true => self.try_watching(caller, access).await,
            false => self.ask(caller, access, access.verb).await,
        };
        let allowed = match answer {
            Ok(allowed) => allowed,
            Err(Some(StatusCode::UNAUTHORIZED)) if !caller.supplied_by_agent => return false,
            Err(_) => return stored(),
        };
        let known = self.look(&key, |grant| grant.allowed);
        let mut answers = known.unwrap_or_default();
        answers[access.verb as usize] = Some(allowed);
        // Rights mostly go together, so the other must not outlive this one unasked.
        for verb in Verb::ALL {
            if !allowed && answers[verb as usize] == Some(true) {
                answers[verb as usize] = self.ask(caller, access, verb).await.ok();
            }
        }
        if known != Some(answers) {
            self.note(&key, &caller.identity, access, answers);
            let withdrawn = !allowed && known.is_some_and(|known| known.contains(&Some(true)));
            self.commit(&caller.identity, withdrawn).await;
        }
        let mut fresh = self.fresh.lock();
        fresh.retain(|_, at| at.elapsed() < FRESH);
        if allowed && fresh.len() < IN_ALL {
            fresh.insert(asked, Instant::now());
        }
        allowed
    }

    fn look<T>(&self, key: &str, at: impl FnOnce(&Grant) -> T) -> Option<T> {
        self.register.read(|grants| grants.get(key).map(at))
    }

    /// What an identity was allowed to read of a resource.
    pub async fn selections(&self, identity: &Identity, resource: &Resource) -> Vec<Selection> {
        if is_provisional(identity) {
            return Vec::from_iter(is_open_to_provisional(resource).then(Selection::default));
        }
        self.register.loaded().await;
        let holds = |grant: &&Grant| {
            grant.identity == *identity && grant.resource == *resource && grant.allows(Verb::List)
        };
        self.register.read(|grants| {
            let held = grants.values().filter(holds);
            held.map(|grant| grant.selection.clone()).collect()
        })
    }

    pub(super) fn clear(&self) {
        self.register.retain(|_, _| false);
    }

    /// Those that the identity has, and those that are suspended.
    pub async fn rights(&self, identity: &Identity) -> Vec<Right> {
        self.register.loaded().await;
        let mut rights = Vec::new();
        self.register.read(|grants| {
            for (key, grant) in grants.iter().filter(|(_, it)| it.identity == *identity) {
                for verb in Verb::ALL {
                    let suspended = grant.suspended[verb as usize];
                    if suspended || grant.allowed[verb as usize] == Some(true) {
                        rights.push(Right {
                            suspended,
                            key: key.clone(),
                            verb,
                            resource: grant.resource.clone(),
                            selection: grant.selection.clone(),
                        });
                    }
                }
            }
        });
        rights
    }

    /// Takes in what the server now says of some rights. One that it says nothing of is suspended.
    pub async fn take_verdicts(&self, identity: &Identity, verdicts: &[(&Right, Option<bool>)]) {
        let (mut changed, mut withdrawn) = (false, false);
        for &(Right { key, verb, .. }, allowed) in verdicts {
            let Some(mut grant) = self.look(key, Grant::clone) else {
                continue;
            };
            let before = (grant.allowed, grant.suspended);
            grant.allowed[*verb as usize] = Some(allowed == Some(true));
            grant.suspended[*verb as usize] = allowed.is_none();
            if before != (grant.allowed, grant.suspended) {
                self.register.insert(key, grant);
                self.fresh.lock().clear();
                changed = true;
                withdrawn |= allowed == Some(false);
            }
        }
        if changed {
            self.commit(identity, withdrawn).await;
        }
    }

    pub fn identities(&self) -> HashSet<Identity> {
        let mut identities = HashSet::new();
        self.register
            .read(|grants| identities.extend(grants.values().map(|it| it.identity.clone())));
        identities
    }

    pub fn forget(&self, identity: &Identity) {
        self.register.retain(|_, grant| grant.identity != *identity);
    }

    /// A pod can make ever-new queries, but cannot by itself lose a right.
    async fn commit(&self, identity: &Identity, withdrawn: bool) {
        match identity.user() {
            Some(user) if !withdrawn => self.register.commit_for(&self.store.share(user)).await,
            _ => self.register.commit_exempt().await,
        }
    }

    async fn ask(&self, caller: &Caller, access: &Access<'_>, verb: Verb) -> Verdict {
        let attributes = verb.attributes(access.resource, access.selection);
        attributes.are_allowed(&self.upstream, caller).await
    }

    /// Watches are renewed every few minutes, so the usual yes is had in the cheapest way.
    async fn try_watching(&self, caller: &Caller, access: &Access<'_>) -> Verdict {
        let uri = access.selection.uri(access.resource, "", &EMPTY_WATCH);
        let (credential, request) = (&caller.credential, Outgoing::get(&uri, JSON));
        let sending = self
            .upstream
            .send_within(ANSWER_TIMEOUT, credential, request);
        let status = sending.await.or(Err(None))?.status();
        match status {
            StatusCode::OK => Ok(true),
            StatusCode::UNAUTHORIZED => Err(Some(status)),
            _ => self.ask(caller, access, Verb::Watch).await,
        }
    }

    fn note(&self, key: &str, identity: &Identity, access: &Access, allowed: [Option<bool>; 2]) {
        let order = |grant: &Grant| grant.order;
        let newest = self.register.read(|all| all.values().map(order).max());
        let mut suspended = self.look(key, |it| it.suspended).unwrap_or_default();
        suspended[access.verb as usize] = false;
        let grant = Grant {
            identity: identity.clone(),
            resource: access.resource.clone(),
            selection: access.selection.clone(),
            allowed,
            suspended,
            order: newest.map_or(0, |order| order + 1),
        };
        self.register.insert(key, grant);
        self.register
            .keep_newest(PER_IDENTITY, order, |other| other.identity == *identity);
        self.register.keep_newest(IN_ALL, order, |_| true);
    }
}

/// What every pod could read through the proxy that it had before.
fn is_open_to_provisional(resource: &Resource) -> bool {
    [Resource::services(), Resource::slices()].contains(resource)
}

impl Verb {
    const ALL: [Self; 2] = [Self::List, Self::Watch];

    fn attributes(self, resource: &Resource, selection: &Selection) -> Attributes {
        let verb = if self == Self::List { "list" } else { "watch" };
        Attributes::of_collection(verb, resource, selection)
    }
}
