//! The store's contents for an operator. It needs only a store, so it works while the agent is stopped.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc::Sender;

use super::key::is_secret;
use super::metadata::EntryMetadata;
use super::{record, view};
use crate::api::Version;
use crate::api::media_type::MediaType;
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::auth::Identity;
use crate::store::{Bucket, Store, StoreError};

const HIDDEN: &str = "<hidden>";

/// Without a resource it asks for the [`Entry`]s, and with one for that resource's objects.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Query {
    pub resource: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub show_secrets: bool,
}

/// One view or record.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// `list`, `get` or `discovery`.
    pub kind: String,
    /// `node`, or a user name.
    pub identity: String,
    pub api_version: String,
    pub resource: String,
    pub namespace: String,
    /// Of a get; for discovery, the path.
    pub name: String,
    pub label_selector: String,
    pub field_selector: String,
    /// `full`, `metadata` or `table`, or a media type's parameters.
    #[serde(rename = "form")]
    pub media_type: String,
    pub resource_version: String,
    /// `None` if they cannot be read.
    pub objects: Option<u64>,
    pub bytes: u64,
    /// The status code that is given in its place.
    pub refused: Option<u16>,
}

impl Entry {
    fn new(
        kind: &str,
        identity: &Identity,
        resource: &Resource,
        selection: Selection,
        media_type: &MediaType,
        version: Version,
    ) -> Self {
        Self {
            kind: kind.into(),
            identity: match identity {
                Identity::Node => "node".into(),
                Identity::User { name, .. } => name.to_string(),
            },
            api_version: resource.api_version.clone(),
            resource: resource.plural.clone(),
            namespace: selection.namespace,
            name: String::new(),
            label_selector: selection.labels,
            field_selector: selection.fields,
            media_type: match media_type {
                MediaType::Full => "full".into(),
                MediaType::Metadata => "metadata".into(),
                MediaType::Table(_) => "table".into(),
                MediaType::Other(parameters) => parameters.clone(),
            },
            resource_version: if version == 0 {
                String::new()
            } else {
                version.to_string()
            },
            objects: None,
            bytes: 0,
            refused: None,
        }
    }

    fn as_resource(&self) -> Resource {
        Resource::new(&self.api_version, &self.resource)
    }

    /// Takes `pods`, `pod`, `Pod` and `deployments.apps`.
    fn is_called(&self, typed: &str) -> bool {
        let typed = typed.to_lowercase();
        let (noun, group) = typed
            .split_once('.')
            .map_or((&*typed, None), |(noun, group)| (noun, Some(group)));
        let plurals = [
            noun.into(),
            format!("{noun}s"),
            format!("{noun}es"),
            format!("{}ies", noun.trim_end_matches('y')),
        ];
        self.kind != "discovery"
            && plurals.contains(&self.resource)
            && group.is_none_or(|group| group == self.as_resource().group())
    }
}

fn entries(store: &Store) -> Vec<(Entry, Bucket)> {
    let views = store.buckets::<view::Stored>(view::KIND).into_iter().map(
        |(
            bucket,
            view::Stored {
                key,
                head,
                metadata,
            },
        )| {
            let entry = Entry::new(
                "list",
                &key.identity,
                &key.resource,
                key.selection.clone(),
                &key.media_type,
                head.version,
            );
            (entry, metadata, bucket)
        },
    );
    let records = store
        .buckets::<record::Stored>(record::KIND)
        .into_iter()
        .map(|(bucket, record::Stored { key, answer })| {
            let kind = if key.resource.plural.is_empty() {
                "discovery"
            } else {
                "get"
            };
            let selection = Selection {
                namespace: key.namespace,
                ..Selection::default()
            };
            let entry = Entry::new(
                kind,
                &key.identity,
                &key.resource,
                selection,
                &key.media_type,
                answer.version,
            );
            (
                Entry {
                    name: key.name,
                    ..entry
                },
                answer.metadata,
                bucket,
            )
        });
    let describe = |(entry, metadata, bucket): (Entry, EntryMetadata, Bucket)| {
        (
            Entry {
                bytes: bucket.size(),
                refused: metadata.refusal.map(|refusal| refusal.code),
                ..entry
            },
            bucket,
        )
    };
    let mut entries: Vec<_> = views.chain(records).map(describe).collect();
    entries.sort_by_cached_key(|(entry, _)| {
        [
            &entry.identity,
            &entry.resource,
            &entry.namespace,
            &entry.name,
            &entry.field_selector,
        ]
        .map(String::clone)
    });
    entries
}

/// Sends each result as JSON, for as long as somebody listens.
pub async fn inspect(
    store: &Store,
    query: &Query,
    results: &Sender<Value>,
) -> Result<(), StoreError> {
    let (hasher, mut sent) = (RandomState::new(), BTreeSet::new());
    let wanted =
        |asked: &Option<String>, found: &str| asked.as_ref().is_none_or(|asked| asked == found);
    for (mut entry, bucket) in entries(store) {
        let Ok(rows) = bucket.snapshot() else {
            continue;
        };
        let Some(resource) = &query.resource else {
            entry.objects = rows.count("").await.ok();
            if wanted(&query.namespace, &entry.namespace)
                && results
                    .send(serde_json::to_value(entry).unwrap_or_default())
                    .await
                    .is_err()
            {
                break;
            }
            continue;
        };
        let mut last = None;
        while entry.is_called(resource) {
            let page = rows.after(last.as_deref()).await?;
            let Some(end) = page.last() else { break };
            last = Some(end.key.clone());
            for row in page {
                let (namespace, name) = if entry.kind == "get" {
                    (&*entry.namespace, &*entry.name)
                } else {
                    split_key(&row.key)
                };
                if !wanted(&query.namespace, namespace) || !wanted(&query.name, name) {
                    continue;
                }
                // The row has passed its checksum, so only its depth can be in the way.
                let mut object = serde_json::from_slice(&row.value).unwrap_or_else(|_| {
                    let metadata = serde_json::json!({"namespace": namespace, "name": name});
                    serde_json::json!({"metadata": metadata, "omitted": "it is nested too deeply to print"})
                });
                if is_secret(&entry.as_resource()) && !query.show_secrets {
                    hide(&mut object);
                }
                // Several views often hold the same state of one object.
                if sent.insert(hasher.hash_one(object.to_string()))
                    && results.send(object).await.is_err()
                {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// Annotations too, since `kubectl apply` and its like copy the whole Secret into one.
fn hide(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(hide),
        Value::Object(fields) => {
            for (name, field) in fields {
                match (name.as_str(), field) {
                    ("data" | "stringData" | "annotations", Value::Object(entries)) => entries
                        .values_mut()
                        .for_each(|entry| *entry = HIDDEN.into()),
                    (_, field) => hide(field),
                }
            }
        }
        _ => {}
    }
}
