//! The store's contents for an operator. It needs only a store, so it works while the agent is stopped.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc::Sender;

use super::key::{RecordKey, ViewKey, is_secret};
use super::metadata::EntryMetadata;
use super::{record, view};
use crate::api::Version;
use crate::api::media_type::MediaType;
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::store::{Bucket, Store, StoreError};

const HIDDEN: &str = "<hidden>";
/// kubectl's.
const SHORT_NAMES: &str = "cj=cronjobs cm=configmaps crd=customresourcedefinitions crds=customresourcedefinitions \
    csr=certificatesigningrequests deploy=deployments ds=daemonsets ep=endpoints ev=events hpa=horizontalpodautoscalers \
    ing=ingresses limits=limitranges netpol=networkpolicies no=nodes ns=namespaces pc=priorityclasses \
    pdb=poddisruptionbudgets po=pods pv=persistentvolumes pvc=persistentvolumeclaims quota=resourcequotas \
    rc=replicationcontrollers rs=replicasets sa=serviceaccounts sc=storageclasses sts=statefulsets svc=services";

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
#[derive(Default, Serialize, Deserialize)]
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
    fn of_view(key: &ViewKey, version: Version) -> Self {
        Self {
            kind: "list".into(),
            identity: key.identity.user().unwrap_or("node").into(),
            api_version: key.resource.api_version.clone(),
            resource: key.resource.plural.clone(),
            namespace: key.selection.namespace.clone(),
            label_selector: key.selection.labels.clone(),
            field_selector: key.selection.fields.clone(),
            media_type: match &key.media_type {
                MediaType::Full => "full".into(),
                MediaType::Metadata => "metadata".into(),
                MediaType::Table(_) => "table".into(),
                MediaType::Other(parameters) => parameters.clone(),
            },
            resource_version: match version {
                0 => String::new(),
                _ => version.to_string(),
            },
            ..Self::default()
        }
    }

    fn of_record(key: RecordKey, version: Version) -> Self {
        let is_discovery = key.resource.plural.is_empty();
        let view = ViewKey {
            identity: key.identity,
            resource: key.resource,
            media_type: key.media_type,
            ..ViewKey::default()
        };
        Self {
            kind: if is_discovery { "discovery" } else { "get" }.into(),
            namespace: key.namespace,
            name: key.name,
            ..Self::of_view(&view, version)
        }
    }

    fn as_resource(&self) -> Resource {
        Resource::new(&self.api_version, &self.resource)
    }

    /// Takes `pods`, `pod`, `Pod`, `po` and `deployments.apps`.
    fn is_called(&self, typed: &str) -> bool {
        let typed = typed.to_lowercase();
        let (noun, group) = typed
            .split_once('.')
            .map_or((&*typed, None), |(noun, group)| (noun, Some(group)));
        let mut short = SHORT_NAMES
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='));
        let noun = short
            .find(|(short, _)| *short == noun)
            .map_or(noun, |(_, plural)| plural);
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
    let mut entries = Vec::new();
    let mut add = |mut entry: Entry, metadata: EntryMetadata, bucket: Bucket| {
        entry.bytes = bucket.size();
        entry.refused = metadata.refusal.map(|refusal| refusal.code);
        entries.push((entry, bucket));
    };
    for (bucket, view) in store.buckets::<view::Stored>(view::KIND) {
        let entry = Entry::of_view(&view.key, view.head.version);
        add(entry, view.metadata, bucket);
    }
    for (bucket, record) in store.buckets::<record::Stored>(record::KIND) {
        let entry = Entry::of_record(record.key, record.answer.version);
        add(entry, record.answer.metadata, bucket);
    }
    entries.sort_by_cached_key(|(it, _)| {
        [
            &it.identity,
            &it.resource,
            &it.namespace,
            &it.name,
            &it.field_selector,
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
    let (hasher, mut sent) = (RandomState::new(), HashSet::new());
    let wanted =
        |asked: &Option<String>, found: &str| asked.as_ref().is_none_or(|asked| asked == found);
    for (mut entry, bucket) in entries(store) {
        let Ok(rows) = bucket.snapshot() else {
            continue;
        };
        let Some(resource) = &query.resource else {
            entry.objects = rows.count("").await.ok();
            let json = serde_json::to_value(&entry).unwrap_or_default();
            if wanted(&query.namespace, &entry.namespace) && results.send(json).await.is_err() {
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
