//! Who may read what of a shared view, according to the API server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::visitors::is_visitor;
use super::{Caller, Identity, digest};
use crate::api::call::Selection;
use crate::api::path::Resource;
use crate::store::{Register, Store, Tier};
use crate::uplink::{Credential, Outgoing, Patience, Uplink};

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
/// How long a yes stands for one token while the link is up.
const FRESH: Duration = Duration::from_secs(10);
/// How many questions are remembered for one identity, and in all. The oldest go first.
const PER_IDENTITY: usize = 64;
const IN_ALL: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    List,
    Watch,
}

pub struct Question<'a> {
    pub resource: &'a Resource,
    pub selection: &'a Selection,
    /// The one object that the selection allows, if so.
    pub name: Option<&'a str>,
    pub verb: Verb,
}

#[derive(Clone, Serialize, Deserialize)]
struct Grant {
    identity: Identity,
    resource: Resource,
    selection: Selection,
    /// The last answer for each verb. As with a view of one's own, either stands in for the other.
    allowed: [Option<bool>; 2],
    order: u64,
}

impl Grant {
    fn allows(&self, verb: Verb) -> bool {
        self.allowed[verb as usize].unwrap_or(self.allowed.contains(&Some(true)))
    }
}

pub struct Grants {
    register: Arc<Register<Grant>>,
    fresh: Mutex<BTreeMap<String, Instant>>,
    uplink: Arc<Uplink>,
}

impl Grants {
    pub(super) fn start(store: &Store, uplink: Arc<Uplink>) -> Self {
        Self {
            register: Register::start(store, Tier::Bulk, "grants"),
            fresh: Mutex::default(),
            uplink,
        }
    }

    /// Asks the server, and where that gives no answer, repeats its last.
    pub async fn allow(&self, caller: &Caller, question: &Question<'_>) -> bool {
        let Credential::Caller(token) = &caller.credential else {
            return true;
        };
        if is_visitor(&caller.identity) {
            return is_open_to_visitors(question.resource);
        }
        let named = json!([caller.identity, question.resource, question.selection]);
        let key = digest(named.to_string().as_bytes());
        let asked = digest(&[token.as_bytes(), key.as_bytes(), &[question.verb as u8]].concat());
        self.register.loaded().await;
        let stored = || {
            self.register.read(|grants| {
                grants
                    .get(&key)
                    .is_some_and(|grant| grant.allows(question.verb))
            })
        };
        let fresh = self.fresh.lock().get(&asked).copied();
        let patience = if stored() {
            Patience::Boot
        } else {
            Patience::Full
        };
        if fresh.is_some_and(|at| at.elapsed() < FRESH)
            || !self.uplink.is_online(&caller.credential, patience).await
        {
            return stored();
        }
        let allowed = match self.ask(caller, question, question.verb).await {
            Ok(allowed) => allowed,
            Err(Some(StatusCode::UNAUTHORIZED)) if !caller.vouched => return false,
            Err(_) => return stored(),
        };
        let known = self
            .register
            .read(|grants| grants.get(&key).map(|grant| grant.allowed));
        let mut answers = known.unwrap_or_default();
        answers[question.verb as usize] = Some(allowed);
        // Rights mostly go together, so the other must not outlive this one unasked.
        for verb in [Verb::List, Verb::Watch] {
            if !allowed && answers[verb as usize] == Some(true) {
                answers[verb as usize] = self.ask(caller, question, verb).await.ok();
            }
        }
        if known != Some(answers) {
            self.note(&key, &caller.identity, question, answers).await;
        }
        let mut fresh = self.fresh.lock();
        fresh.retain(|_, at| at.elapsed() < FRESH);
        if allowed && fresh.len() < IN_ALL {
            fresh.insert(asked, Instant::now());
        }
        allowed
    }

    /// What an identity was allowed to read of a resource.
    pub async fn selections(&self, identity: &Identity, resource: &Resource) -> Vec<Selection> {
        if is_visitor(identity) {
            return Vec::from_iter(is_open_to_visitors(resource).then(Selection::default));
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

    /// An error has the server's code, if it gave one.
    async fn ask(
        &self,
        caller: &Caller,
        question: &Question<'_>,
        verb: Verb,
    ) -> Result<bool, Option<StatusCode>> {
        let review = Outgoing::post(REVIEWS, question.review(verb).to_string().into());
        let reply = self
            .uplink
            .fetch(&caller.credential, review)
            .await
            .or(Err(None))?;
        let review: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        review["status"]["allowed"]
            .as_bool()
            .ok_or(Some(reply.status()))
    }

    async fn note(
        &self,
        key: &str,
        identity: &Identity,
        question: &Question<'_>,
        answers: [Option<bool>; 2],
    ) {
        let newest = self
            .register
            .read(|grants| grants.values().map(|grant| grant.order).max());
        let grant = Grant {
            identity: identity.clone(),
            resource: question.resource.clone(),
            selection: question.selection.clone(),
            allowed: answers,
            order: newest.map_or(0, |order| order + 1),
        };
        self.register.insert(key, grant);
        let order = |grant: &Grant| grant.order;
        self.register
            .keep_newest(PER_IDENTITY, order, |other| other.identity == *identity);
        self.register.keep_newest(IN_ALL, order, |_| true);
        self.register.commit().await;
    }
}

/// yurthub showed these to every pod, online too.
fn is_open_to_visitors(resource: &Resource) -> bool {
    [Resource::services(), Resource::slices()].contains(resource)
}

impl Question<'_> {
    fn review(&self, verb: Verb) -> Value {
        let Self {
            resource,
            selection,
            ..
        } = self;
        let mut attributes = json!({
            "verb": if verb == Verb::List { "list" } else { "watch" },
            "group": resource.group(),
            "version": resource.api_version.rsplit('/').next(),
            "resource": resource.plural,
            "namespace": selection.namespace,
            "name": self.name,
        });
        for (field, raw) in [
            ("labelSelector", &selection.labels),
            ("fieldSelector", &selection.fields),
        ] {
            if !raw.is_empty() {
                attributes[field] = json!({"rawSelector": raw});
            }
        }
        json!({
            "kind": "SelfSubjectAccessReview", "apiVersion": "authorization.k8s.io/v1",
            "spec": {"resourceAttributes": attributes},
        })
    }
}
