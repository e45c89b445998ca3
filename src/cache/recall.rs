//! Answers a get from what is stored: its record, or any view that holds the object.

use hyper::StatusCode;

use super::failure::typed_reply;
use super::key::RecordKey;
use super::record::{self, BODY, Record};
use super::view::{Phase, SEEDED, Stale, View};
use super::{Cache, sharing};
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::object::{self, Object};
use crate::api::path::{Resource, Target};
use crate::api::request::{Get, Selection};
use crate::api::selector::Selector;
use crate::api::{Version, status};
use crate::auth::Identity;
use crate::store::{StoreError, Tier};

/// The store has no word on it just now, which is not to say that it holds nothing.
pub struct Unreadable;

type Found = Option<(Version, Reply)>;

pub async fn get(cache: &Cache, identity: &Identity, get: &Get) -> Option<Reply> {
    for media_type in &get.media_types {
        let key = RecordKey::new(identity, get, media_type);
        if let Some(reply) = by_key(cache, &key).await.ok()? {
            return Some(reply);
        }
    }
    None
}

/// The node's stored copy of an object, if it has one that can be read.
pub async fn stored_object(
    cache: &Cache,
    resource: Resource,
    namespace: &str,
    name: &str,
) -> Option<Reply> {
    let key = RecordKey::of_node(resource, namespace, name);
    let mut reply = by_key(cache, &key).await.ok()??;
    reply.extensions_mut().clear();
    (reply.status() == StatusCode::OK).then_some(reply)
}

/// An identity's own stored answer about an object, which may be a refusal.
pub async fn object(cache: &Cache, identity: &Identity, target: &Target) -> Option<Reply> {
    let mut reply = by_key(cache, &RecordKey::of_object(identity, target))
        .await
        .ok()??;
    reply.extensions_mut().clear();
    Some(reply)
}

/// Whether the node has got an object whose name begins as the target's does.
pub fn has_any_like(cache: &Cache, target: &Target) -> bool {
    let mut found = false;
    cache.records.visit(&Identity::Node, |key, record| {
        found |= (&key.resource, &key.namespace) == (&target.resource, &target.namespace)
            && key.name.starts_with(&target.name)
            && record.answer.has_body();
    });
    found
}

pub(super) async fn by_key(cache: &Cache, key: &RecordKey) -> Result<Option<Reply>, Unreadable> {
    cache.startup.ready(key.tier()).await;
    if !cache.cluster.is_this_cluster().await {
        return Err(Unreadable);
    }
    let recorded = from_record(cache, key).await?;
    let forbidden = recorded
        .as_ref()
        .is_some_and(|(_, reply)| reply.status() == StatusCode::FORBIDDEN);
    if forbidden || !matches!(&*key.subresource, "" | "status") {
        return Ok(recorded.map(|(_, reply)| reply));
    }
    // A boot waits for the bulk file only if the small one has no answer.
    let mut found = from_views(cache, key, Tier::Boot, recorded).await?;
    if found.is_none() || key.tier() == Tier::Bulk || cache.startup.is_ready(Tier::Bulk) {
        cache.startup.ready(Tier::Bulk).await;
        found = from_views(cache, key, Tier::Bulk, found).await?;
    }
    Ok(found.map(|(_, reply)| reply))
}

pub(super) async fn staleness(cache: &Cache, view: &View) -> Stale {
    let floor = &cache.auth.floor;
    let (followed, confirmed) = view.read(|it| (it.metadata.followed, it.metadata.confirmed));
    let confirmed = match view.phase() {
        Phase::Live => floor.last_heard(),
        _ if followed => confirmed.max(floor.earlier_run().await),
        _ => confirmed,
    };
    Stale { confirmed }
}

async fn from_record(cache: &Cache, key: &RecordKey) -> Result<Found, Unreadable> {
    let needed = record::is_needed(cache, key);
    let record = cache.records.with(key, |record| {
        record.answer.metadata.used = cache.next_use();
        record.clone()
    });
    let Some(Record { bucket, answer }) = record else {
        return Ok(None);
    };
    let (version, metadata) = (answer.version, &answer.metadata);
    // What a view holds of the object may be older still.
    if metadata.withheld(&key.identity, version, needed).is_some() && !metadata.is_denied() {
        return if metadata.invalidated {
            Ok(None)
        } else {
            Err(Unreadable)
        };
    }
    let read = async || bucket.snapshot()?.get(BODY).await?.ok_or(StoreError::Gone);
    let reply = match &metadata.refusal {
        Some(refusal) => refusal.reply(),
        None => match read().await {
            Ok(body) => typed_reply(200, &answer.content_type, body.into()),
            Err(StoreError::Damaged) => {
                tracing::error!(
                    "dropping the stored {} {:?}, which is damaged",
                    key.resource,
                    key.name
                );
                cache.records.remove(key);
                return Ok(None);
            }
            Err(StoreError::Gone) => return Ok(None),
            Err(StoreError::Unreadable | StoreError::NoRoom) => return Err(Unreadable),
        },
    };
    let stale = Stale {
        confirmed: metadata.confirmed,
    };
    // The versions of a lost history cannot be compared.
    let version = if metadata.invalidated { 0 } else { version };
    Ok(Some((version, stale.mark(reply))))
}

/// Returns the newest of `found` and what the views say.
async fn from_views(
    cache: &Cache,
    key: &RecordKey,
    tier: Tier,
    mut found: Found,
) -> Result<Found, Unreadable> {
    let mut absent = None;
    // Whether the identity itself has had a list that would show the object, and lacks it.
    let mut is_settled = false;
    let row_key = object::key(&key.namespace, &key.name);
    let own = cache.views.of(&key.identity, &key.resource).into_iter();
    let shared = match tier {
        Tier::Boot => None,
        Tier::Bulk => sharing::granted(cache, &key.identity, &key.resource).await,
    };
    // Whoever has got the object may read it, whether or not it is still in the parts that it listed.
    let has_got = found
        .as_ref()
        .is_some_and(|(_, reply)| reply.status().is_success());
    let shared = shared.map(|(view, parts)| (view, Some(parts)));
    for (view, parts) in own.map(|view| (view, None)).chain(shared) {
        let has_read = |row: &[u8]| {
            let selects = |part: &Selection| {
                Selector::parse(&key.resource, part).is_some_and(|it| it.matches(&row_key, row))
            };
            has_got || parts.as_ref().is_none_or(|parts| parts.iter().any(selects))
        };
        let usable = view.role.tier() == tier
            && view.key.media_type == key.media_type
            && view.key.extra == key.extra;
        if !usable
            || !view.key.may_hold(&key.namespace, &key.name)
            || view.is_refused()
            || view.withheld(&key.identity).is_some()
        {
            continue;
        }
        let Some(content) = view.content() else {
            continue;
        };
        let stale = staleness(cache, &view).await;
        match content.rows.get(&row_key).await {
            Ok(Some(row)) if !has_read(&row) => {}
            Ok(Some(row)) => {
                let object = if matches!(key.media_type, MediaType::Table(_)) {
                    Object::of_row(&row)
                } else {
                    Object::parse(&row)
                };
                let version = object.unwrap_or_default().metadata.version();
                if found.as_ref().is_none_or(|(newest, _)| version > *newest) {
                    let body = content.head.header.alone(&row, version).into_owned();
                    let reply = status::json_reply(StatusCode::OK, body);
                    found = Some((version, stale.mark(reply)));
                }
            }
            Ok(None) if view.key.is_exhaustive() => {
                let newer = absent.filter(|(at, _)| *at > content.head.version);
                absent = newer.or(Some((content.head.version, stale)));
                let by_name = Selection::by_name(&key.namespace, &key.name);
                let holds = |part: &Selection| part.narrowed_to(&by_name).is_some();
                is_settled |= content.head.version > SEEDED
                    && tier == key.tier()
                    && parts.is_none_or(|parts| parts.iter().any(holds));
            }
            Ok(None) => {}
            Err(cause) => {
                view.store_failed(cause);
                // It may hold something newer. But a boot must not depend on the bulk file.
                if cause == StoreError::Unreadable && (found.is_none() || tier == key.tier()) {
                    return Err(Unreadable);
                }
            }
        }
    }
    let is_gone = |at: Version| match &found {
        // It existed, and a later list that would hold it does not.
        Some((version, reply)) => (1..at).contains(version) && reply.status().is_success(),
        // kubelet exits at a 404 for its CSINode.
        None => is_settled && !key.is_csi_node(),
    };
    let not_found = |stale: Stale| stale.mark(status::not_found(&key.resource.plural, &key.name));
    let absent = absent.filter(|(at, _)| is_gone(*at));
    Ok(absent.map(|(at, stale)| (at, not_found(stale))).or(found))
}
