//! The API server's last verdict on each review that an identity has made.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::{Identity, NodePods, digest};
use crate::store::{PersistentMap, Store, Tier};

/// What all verdicts may take, and what one may. Each also counts for [`OVERHEAD_BYTES`].
const ALL_BYTES: usize = 512 << 10;
const MAX_BYTES: usize = 32 << 10;
const OVERHEAD_BYTES: usize = 400;
/// A verdict that stays the same is written again this often, for the sake of its age.
const REWRITE_SECONDS: u64 = 6 * 3600;

/// One identity's review.
pub struct Question<'a> {
    pub identity: &'a Identity,
    /// The path to which it is sent.
    pub path: &'a str,
    pub content: &'a [u8],
    /// The pod that the token in question is bound to.
    pub pod_uid: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Verdict {
    identity: Identity,
    path: String,
    pod_uid: Option<String>,
    /// The review's `status`, as JSON.
    status: String,
    /// When the server last gave it, in seconds since 1970.
    given: AtomicU64,
    #[serde(skip)]
    written: u64,
}

/// By a digest of the question, so that no token is kept.
pub struct Verdicts {
    all: Arc<PersistentMap<Verdict>>,
    store: Store,
}

impl Question<'_> {
    fn key(&self) -> String {
        let asker = serde_json::json!([self.identity, self.path, self.pod_uid]).to_string();
        digest(&[asker.as_bytes(), self.content].concat())
    }
}

impl Verdicts {
    pub(super) fn start(store: &Store) -> Self {
        Self {
            all: PersistentMap::start(store, Tier::Bulk, "verdicts"),
            store: store.clone(),
        }
    }

    /// With the time at which the server last gave it.
    pub async fn last(&self, question: &Question<'_>) -> Option<(String, u64)> {
        self.all.loaded().await;
        let found = |verdict: &Verdict| (verdict.status.clone(), verdict.given.load(Relaxed));
        self.all.read(|all| all.get(&question.key()).map(found))
    }

    /// Returns once a power cut would not bring an earlier verdict back.
    pub async fn record(&self, question: &Question<'_>, status: String, now: u64) {
        self.all.loaded().await;
        let key = question.key();
        let earlier = self.all.read(|all| {
            let earlier = all.get(&key)?;
            earlier.given.store(now, Relaxed);
            Some((earlier.status == status, earlier.written))
        });
        // Questions can be made up without end, and so are paid for from a share of the budget.
        let share = self.store.share(question.identity.user().unwrap_or("node"));
        match earlier {
            Some((true, written)) if now < written + REWRITE_SECONDS => return,
            None if !share.is_ample() => return,
            _ => {}
        }
        if status.len() > MAX_BYTES {
            self.all.retain(|other, _| other != key);
        } else {
            let verdict = Verdict {
                identity: question.identity.clone(),
                path: question.path.into(),
                pod_uid: question.pod_uid.clone(),
                status,
                given: now.into(),
                written: now,
            };
            self.all.insert(&key, verdict);
        }
        while let Some(excess) = self.all.read(excess) {
            self.all.retain(|key, _| key != excess);
        }
        match earlier {
            Some((true, _)) => {}
            Some((false, _)) => self.all.commit_exempt().await,
            None => self.all.commit_for(&share).await,
        }
    }

    /// The server no longer lets this identity make such reviews.
    pub async fn withdraw(&self, question: &Question<'_>) {
        self.all.loaded().await;
        let is_theirs =
            |it: &Verdict| it.identity == *question.identity && it.path == question.path;
        if self.all.read(|all| all.values().any(is_theirs)) {
            self.all.retain(|_, verdict| !is_theirs(verdict));
            self.all.commit_exempt().await;
        }
    }

    pub fn identities(&self) -> Vec<Identity> {
        (self.all).read(|all| all.values().map(|it| it.identity.clone()).collect())
    }

    pub fn forget(&self, identity: &Identity) {
        self.all.retain(|_, verdict| verdict.identity != *identity);
    }

    /// A token dies with its pod.
    pub(super) async fn retain(&self, pods: &NodePods) {
        self.all.loaded().await;
        let has_left = |it: &Verdict| {
            it.pod_uid
                .as_ref()
                .is_some_and(|uid| pods.departed.contains(uid))
        };
        if self.all.read(|all| all.values().any(has_left)) {
            self.all.retain(|_, verdict| !has_left(verdict));
            self.all.commit().await;
        }
    }

    pub(super) fn clear(&self) {
        self.all.retain(|_, _| false);
    }
}

/// While they take too much: the key of the oldest of the identity that has most.
fn excess(all: &HashMap<String, Verdict>) -> Option<String> {
    let mut usage = HashMap::<&Identity, usize>::new();
    for verdict in all.values() {
        *usage.entry(&verdict.identity).or_default() += verdict.status.len() + OVERHEAD_BYTES;
    }
    (usage.values().sum::<usize>() > ALL_BYTES).then_some(())?;
    let (largest, _) = usage.into_iter().max_by_key(|(_, bytes)| *bytes)?;
    let own = all.iter().filter(|(_, it)| it.identity == *largest);
    Some(own.min_by_key(|(_, it)| it.given.load(Relaxed))?.0.clone())
}
