//! Rights mostly go together. So when the server refuses an identity one thing, it is asked about
//! all that the identity has stored.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::Cache;
use super::entry::{self, CacheEntry};
use super::key::is_secret;
use crate::api::status;
use crate::auth::{Attributes, Caller, Identity, Right, WriteRight};
use crate::store::{Bucket, Durability};

/// How often the rights of an identity that holds Secrets are checked without a cause.
const SECRETS_INTERVAL: Duration = Duration::from_secs(3600);
/// A request that is always refused is no news, for this long and if it is among the last few.
const REFUSAL_AGE: Duration = Duration::from_secs(3600);
const REFUSALS: usize = 64;
/// An identity earns one access review in this time, and may save up that many.
const REVIEW_COST: Duration = Duration::from_secs(1);
const SAVED_REVIEWS: u32 = 1024;
const AT_ONCE: usize = 16;
/// How long a refusal waits for the reviews.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

/// One identity's recent refusals and reviews.
#[derive(Default)]
struct Reviews {
    /// The last that the server has taken, for when none of its pods has a token on record.
    caller: Option<Caller>,
    refusals: VecDeque<(u32, Instant)>,
    /// Digests of the rights that it was found to have kept in spite of those. If it is refused the
    /// same again, only the others are in question.
    unaffected: HashSet<u32>,
    paid_until: Option<Instant>,
    reviewed: Option<Instant>,
}

impl Reviews {
    /// Notes the refusal, and returns whether it is news.
    fn refused(&mut self, request: u32, now: Instant) -> bool {
        self.refusals.retain(|(_, at)| now < *at + REFUSAL_AGE);
        let is_news = self.refusals.iter().all(|(known, _)| *known != request);
        if is_news {
            self.refusals.truncate(REFUSALS - 1);
            self.refusals.push_front((request, now));
        }
        is_news
    }

    /// Returns whether it can afford so many reviews.
    fn pay(&mut self, reviews: usize, now: Instant) -> bool {
        let paid_until = self.paid_until.unwrap_or(now).max(now);
        let affords = paid_until < now + REVIEW_COST * SAVED_REVIEWS;
        if affords {
            self.paid_until = Some(paid_until + REVIEW_COST * reviews as u32);
        }
        affords
    }

    /// No clock says how long the agent was stopped, so the first is due at once.
    fn is_review_due(&self, now: Instant) -> bool {
        self.reviewed.is_none_or(|at| at + SECRETS_INTERVAL <= now)
    }
}

#[derive(Default)]
pub struct Rights(Mutex<HashMap<Identity, Reviews>>);

impl Rights {
    fn with<T>(&self, identity: &Identity, change: impl FnOnce(&mut Reviews) -> T) -> T {
        change(self.0.lock().entry(identity.clone()).or_default())
    }

    pub fn last_caller(&self, identity: &Identity) -> Option<Caller> {
        self.0.lock().get(identity)?.caller.clone()
    }

    pub fn retain(&self, keep: impl Fn(&Identity) -> bool) {
        self.0.lock().retain(|identity, _| keep(identity));
    }
}

/// Something that is served offline on the strength of a right.
enum Permission {
    Entry(CacheEntry),
    /// To a part of a shared view.
    Grant(Right),
    /// With whether it is suspended.
    Write(WriteRight, bool),
}

impl Permission {
    fn attributes(&self) -> Attributes {
        match self {
            Self::Entry(CacheEntry::View(view)) => {
                Attributes::of_collection("list", &view.key.resource, &view.key.selection)
            }
            Self::Entry(CacheEntry::Record(key)) => Attributes::of_object(
                "get",
                &key.resource,
                &key.namespace,
                &key.name,
                &key.subresource,
            ),
            Self::Grant(right) => right.attributes(),
            Self::Write(right, _) => right.attributes(),
        }
    }
}

/// What becomes of a permission if the server does not say whether it is allowed.
#[derive(Clone, Copy, PartialEq)]
enum Unanswered {
    Withhold,
    Leave,
}

/// The same caller, but if its token is the one last seen, without another copy of that. Each of
/// its views keeps one.
pub fn interned(cache: &Cache, caller: Caller) -> Caller {
    let last = cache.rights.last_caller(&caller.identity);
    last.filter(|last| *last == caller).unwrap_or(caller)
}

/// Notes that a request was not refused. `request` is a digest of its method and URI.
pub fn was_allowed(cache: &Cache, caller: &Caller, request: u32) {
    cache.rights.with(&caller.identity, |reviews| {
        reviews.caller = Some(caller.clone());
        reviews.refusals.retain(|(known, _)| *known != request);
    });
}

/// Takes in a 403 from the server. Returns once a power cut would not undo what follows from it.
pub async fn was_forbidden(cache: Arc<Cache>, caller: Caller, request: u32) {
    // A server that has just started forbids falsely.
    if cache.upstream.recheck_readiness().is_zero() {
        return;
    }
    cache.loaded().await;
    let (served, _) = permissions(&cache, &caller.identity).await;
    let digest = |permission: &Permission| permission.attributes().digest();
    let (mut unaffected, suspect): (Vec<_>, Vec<_>) =
        cache.rights.with(&caller.identity, |reviews| {
            reviews.caller = Some(caller.clone());
            let is_news = reviews.refused(request, Instant::now());
            let earlier = std::mem::take(&mut reviews.unaffected);
            served
                .into_iter()
                .partition(|it| !is_news && earlier.contains(&digest(it)))
        });
    let verdicts = review(&cache, &caller, &suspect, Unanswered::Withhold).await;
    if verdicts.contains(&Some(false)) {
        review(&cache, &caller, &unaffected, Unanswered::Withhold).await;
    } else if !verdicts.contains(&None) {
        unaffected.extend(suspect);
        let digests = unaffected.iter().map(digest).collect();
        cache
            .rights
            .with(&caller.identity, |reviews| reviews.unaffected = digests);
    }
}

/// Asks about what is suspended or withheld, and hourly about all if there are Secrets or tokens among it.
pub(super) async fn review_when_due(cache: &Cache, caller: &Caller) {
    if cache.upstream.ready_for().is_zero() {
        return;
    }
    let (served, suspended) = permissions(cache, &caller.identity).await;
    review(cache, caller, &suspended, Unanswered::Leave).await;
    let is_a_secret = |it: &Permission| match it {
        Permission::Entry(entry) => is_secret(entry.resource()),
        Permission::Write(right, _) => right.target.subresource == "token",
        Permission::Grant(_) => false,
    };
    let now = Instant::now();
    if served.iter().any(is_a_secret)
        && cache
            .rights
            .with(&caller.identity, |reviews| reviews.is_review_due(now))
        && !review(cache, caller, &served, Unanswered::Leave)
            .await
            .contains(&None)
    {
        cache
            .rights
            .with(&caller.identity, |reviews| reviews.reviewed = Some(now));
    }
}

/// Those that are served, 404s too, and those that are not for want of the right. Discovery is open to
/// all, and the node's right to a shared view is not its readers' concern.
async fn permissions(cache: &Cache, identity: &Identity) -> (Vec<Permission>, Vec<Permission>) {
    let rights = cache.auth.grants.rights(identity).await;
    let writes = cache.auth.write_rights.of(identity).await.into_iter();
    let entries = entry::all_of(cache, identity).into_iter().filter(|entry| {
        let is_shared = matches!(entry, CacheEntry::View(view) if view.is_shared());
        !entry.resource().plural.is_empty()
            && !is_shared
            && !entry::is_needed(cache, entry)
            && (entry::has_objects(cache, entry)
                || entry::has_metadata(cache, entry, |metadata, _| !metadata.is_denied()))
    });
    let all = entries
        .map(Permission::Entry)
        .chain(rights.into_iter().map(Permission::Grant))
        .chain(writes.map(|(right, suspended)| Permission::Write(right, suspended)));
    all.partition(|permission| match permission {
        Permission::Entry(entry) => !entry::has_metadata(cache, entry, |metadata, _| {
            metadata.unreviewed || metadata.is_denied()
        }),
        Permission::Grant(right) => !right.suspended,
        Permission::Write(_, suspended) => !suspended,
    })
}

/// Returns for each whether it is allowed, once what follows from that is on flash.
async fn review(
    cache: &Cache,
    caller: &Caller,
    permissions: &[Permission],
    unanswered: Unanswered,
) -> Vec<Option<bool>> {
    let (identity, now) = (&caller.identity, Instant::now());
    let affords = cache
        .rights
        .with(identity, |reviews| reviews.pay(permissions.len(), now));
    let deadline = now + REVIEW_TIMEOUT;
    let verdict = async |permission: &Permission| {
        (affords && Instant::now() < deadline).then_some(())?;
        let asked = permission.attributes().are_allowed(&cache.upstream, caller);
        let verdict = timeout_at(deadline, asked).await.ok()?;
        if verdict == Err(Some(StatusCode::UNAUTHORIZED)) {
            cache.rights.with(identity, |reviews| reviews.caller = None);
        }
        verdict.ok()
    };
    let mut verdicts = Vec::new();
    for some in permissions.chunks(AT_ONCE) {
        verdicts.extend(join_all(some.iter().map(&verdict)).await);
    }
    let (mut changed, mut rights, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    for (permission, &allowed) in permissions.iter().zip(&verdicts) {
        match permission {
            _ if allowed.is_none() && unanswered == Unanswered::Leave => {}
            Permission::Entry(entry) => changed.extend(take_verdict(cache, entry, allowed)),
            Permission::Grant(right) => rights.push((right, allowed)),
            Permission::Write(right, _) => writes.push((right, allowed)),
        }
    }
    cache.auth.grants.take_verdicts(identity, &rights).await;
    cache.auth.write_rights.take_verdicts(&writes).await;
    join_all(changed.iter().map(Bucket::commit)).await;
    verdicts
}

/// Returns the entry's bucket, if that must be committed.
fn take_verdict(cache: &Cache, entry: &CacheEntry, allowed: Option<bool>) -> Option<Bucket> {
    match allowed {
        Some(true) => entry::mark(cache, entry, Durability::Now, |metadata| {
            match metadata.is_denied() {
                true => metadata.answered(None),
                false => std::mem::take(&mut metadata.unreviewed),
            }
        }),
        Some(false) => {
            if let CacheEntry::View(view) = entry {
                view.close_watchers();
            }
            let message = format!(
                "the API server no longer lets this caller read {}",
                entry.resource()
            );
            entry::deny(cache, entry, &status::forbidden(&message))
        }
        None => entry::mark(cache, entry, Durability::Now, |metadata| {
            !std::mem::replace(&mut metadata.unreviewed, true)
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_refusal_is_no_news_for_an_hour() {
        let (mut reviews, start) = (Reviews::default(), Instant::now());
        assert!(reviews.refused(1, start) && reviews.refused(2, start));
        assert!(!reviews.refused(1, start + REFUSAL_AGE / 2));
        assert!(reviews.refused(1, start + REFUSAL_AGE));
    }

    #[test]
    fn endless_refusals_buy_one_review_a_second() {
        let (mut reviews, start) = (Reviews::default(), Instant::now());
        let at = |tenths: u64| start + Duration::from_millis(100 * tenths);
        let afforded = (0..36_000).filter(|&tenths| reviews.pay(10, at(tenths)));
        assert_eq!(afforded.count() * 10, 4630);
    }

    #[test]
    fn secrets_are_reviewed_at_the_start_and_then_hourly() {
        let (mut reviews, start) = (Reviews::default(), Instant::now());
        assert!(reviews.is_review_due(start));
        reviews.reviewed = Some(start);
        assert!(!reviews.is_review_due(start + Duration::from_secs(3599)));
        assert!(reviews.is_review_due(start + Duration::from_secs(3600)));
    }
}
