//! Gets, lists and watches. A list's version is a digest of its objects, and a watch compares them anew
//! at each change: a node has few enough, and only a person asks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::objects::{Kind, Objects};
use super::{LocalApi, discovery};
use crate::api::body::{self, Body, BodyError, Reply};
use crate::api::media_type::MediaType;
use crate::api::object;
use crate::api::path::Target;
use crate::api::request::{Collection, Start, Watch};
use crate::api::selector::Selector;
use crate::api::status::{self, json_reply};
use crate::api::watch::write_event;
use crate::host::clock;

/// A burst of changes is looked at once.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// For what changes without a signal, and to end a watch that names no timeout.
const INTERVAL: Duration = Duration::from_secs(10);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

pub async fn get(
    api: &LocalApi,
    target: &Target,
    media_types: &[MediaType],
) -> Result<Reply, Reply> {
    let kind = Kind::of(&target.resource).ok_or_else(discovery::not_served)?;
    let json = find(api.objects(kind).await, target)?;
    Ok(json_reply(StatusCode::OK, alone(kind, &json, media_types)))
}

pub fn find(objects: Result<Objects, String>, target: &Target) -> Result<Bytes, Reply> {
    let (key, objects) = (
        object::key(&target.namespace, &target.name),
        objects.map_err(|cause| status::unavailable(&cause))?,
    );
    let found = objects.into_iter().find(|(other, _)| *other == key);
    Ok(found
        .ok_or_else(|| status::not_found(&target.resource.plural, &target.name))?
        .1)
}

pub async fn list(api: &LocalApi, asked: &Collection) -> Result<Reply, Reply> {
    let (kind, objects) = selected(api, asked).await?;
    let (mut list, field, row) = match table_of(kind, &asked.media_types) {
        Some(table) => (table, "rows", true),
        None => (
            json!({"kind": format!("{kind:?}List"), "apiVersion": "v1"}),
            "items",
            false,
        ),
    };
    list["metadata"] = json!({"resourceVersion": version(&objects).to_string()});
    list[field] = Value::Null;
    // One object at a time is taken apart, since all together would take megabytes.
    let items = Vec::from_iter(objects.iter().map(|(_, json)| match row {
        true => row_of(kind, json).to_string(),
        false => String::from_utf8_lossy(json).into_owned(),
    }));
    let text = list.to_string().replace(
        &format!("\"{field}\":null"),
        &format!("\"{field}\":[{}]", items.join(",")),
    );
    Ok(json_reply(StatusCode::OK, text))
}

pub async fn watch(api: Arc<LocalApi>, watch: Watch) -> Result<Response<Body>, Reply> {
    let (kind, objects) = selected(&api, &watch.collection).await?;
    let (mut shown, mut first) = (BTreeMap::new(), Vec::new());
    match watch.start {
        Start::After(listed)
            if listed != version(&objects) && watch.collection.selection.name().is_none() =>
        {
            return Err(outdated());
        }
        Start::After(_) | Start::Now(_) => shown.extend(objects),
        Start::State { end_marked, .. } => {
            let metadata = json!({"resourceVersion": version(&objects).to_string(), "annotations": {"k8s.io/initial-events-end": "true"}});
            first = changes(kind, &watch, &mut shown, objects);
            if end_marked {
                let bookmark = json!({"kind": kind, "apiVersion": "v1", "metadata": metadata});
                write_event(&mut first, "BOOKMARK", bookmark.to_string().as_bytes());
            }
        }
    }
    let deadline = Instant::now() + watch.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let stream = Box::new(Watcher {
        api,
        watch,
        shown,
        first,
        deadline,
    });
    Ok(json_reply(StatusCode::OK, "").map(|_| body::unfold(stream, Watcher::next)))
}

pub fn outdated() -> Reply {
    status::expired("the objects have changed since that version; list them again")
}

struct Watcher {
    api: Arc<LocalApi>,
    watch: Watch,
    shown: BTreeMap<String, Bytes>,
    first: Vec<u8>,
    deadline: Instant,
}

impl Watcher {
    async fn next(mut self: Box<Self>) -> Result<Option<(Bytes, Box<Self>)>, BodyError> {
        let (node, mut out) = (self.api.node.clone(), std::mem::take(&mut self.first));
        let (mut pods, mut statuses, mut events) = (
            node.pods.subscribe(),
            node.statuses.subscribe(),
            node.events.subscribe(),
        );
        while out.is_empty() {
            let Ok((kind, objects)) = selected(&self.api, &self.watch.collection).await else {
                return Ok(None);
            };
            out = changes(kind, &self.watch, &mut self.shown, objects);
            if out.is_empty() {
                tokio::select! {
                    _ = pods.changed() => {}
                    _ = statuses.changed() => {}
                    _ = events.changed() => {}
                    () = sleep(INTERVAL) => {}
                    () = sleep_until(self.deadline) => return Ok(None),
                }
                sleep(MIN_INTERVAL).await;
            }
        }
        Ok(Some((out.into(), self)))
    }
}

/// The events that take a client from what it was `shown` to these objects.
fn changes(
    kind: Kind,
    watch: &Watch,
    shown: &mut BTreeMap<String, Bytes>,
    objects: Objects,
) -> Vec<u8> {
    let (mut earlier, mut out) = (std::mem::take(shown), Vec::new());
    let mut tell = |what, json: &Bytes| {
        write_event(
            &mut out,
            what,
            &alone(kind, json, &watch.collection.media_types),
        )
    };
    for (key, json) in objects {
        match earlier.remove(&key) {
            None => tell("ADDED", &json),
            Some(before) if before != json => tell("MODIFIED", &json),
            Some(_) => {}
        }
        shown.insert(key, json);
    }
    earlier.values().for_each(|json| tell("DELETED", json));
    out
}

async fn selected(api: &LocalApi, asked: &Collection) -> Result<(Kind, Objects), Reply> {
    let kind = Kind::of(&asked.resource).ok_or_else(discovery::not_served)?;
    let selector = Selector::parse_for_snapshot(&asked.resource, &asked.selection);
    let selector = selector.ok_or_else(|| {
        status::bad_request("this node cannot evaluate that selector; leave it out")
    })?;
    let mut objects = api
        .objects(kind)
        .await
        .map_err(|cause| status::unavailable(&cause))?;
    objects.retain(|(key, json)| selector.matches(key, json));
    Ok((kind, objects))
}

fn version(objects: &Objects) -> u64 {
    let mut digest = crc32fast::Hasher::new();
    objects.iter().for_each(|(_, json)| digest.update(json));
    1 + u64::from(digest.finalize())
}

/// One object, or the Table of it.
fn alone(kind: Kind, json: &Bytes, media_types: &[MediaType]) -> Bytes {
    let Some(mut table) = table_of(kind, media_types) else {
        return json.clone();
    };
    let row = row_of(kind, json);
    table["metadata"] = json!({"resourceVersion": row["object"]["metadata"]["resourceVersion"]});
    table["rows"] = json!([row]);
    table.to_string().into()
}

fn table_of(kind: Kind, media_types: &[MediaType]) -> Option<Value> {
    match &media_types[0] {
        MediaType::Table(version) => Some(kind.columns()?.table(version)),
        _ => None,
    }
}

fn row_of(kind: Kind, json: &[u8]) -> Value {
    let (object, now) = (
        serde_json::from_slice(json).unwrap_or_default(),
        clock::now().unwrap_or_default(),
    );
    kind.columns()
        .map(|columns| columns.row(object, now))
        .unwrap_or_default()
}
