//! The objects that the local API serves, as they are now.

use std::collections::BTreeSet;

use bytes::Bytes;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{LocalApi, diagnosis};
use crate::api::object::split_key;
use crate::api::path::{Resource, Target};
use crate::api::status::json_reply;
use crate::api::table::{self, Columns};
use crate::auth::Caller;
use crate::cache::Delta;
use crate::node::Owned;
use crate::render::Reader;

/// With their keys.
pub type Objects = Vec<(String, Bytes)>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Pod,
    Event,
    Node,
    Namespace,
}

impl Kind {
    pub(super) const ALL: [Self; 4] = [Self::Pod, Self::Event, Self::Node, Self::Namespace];

    pub(super) fn of(resource: &Resource) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|kind| Resource::core(&kind.plural()) == *resource)
    }

    pub(super) fn plural(self) -> String {
        format!("{self:?}s").to_lowercase()
    }

    /// Clients print the others' names and ages by themselves.
    pub fn columns(self) -> Option<&'static Columns> {
        match self {
            Self::Pod => Some(&table::PODS),
            Self::Event => Some(&table::EVENTS),
            Self::Node | Self::Namespace => None,
        }
    }
}

impl LocalApi {
    /// An error says why they are not known.
    pub async fn objects(&self, kind: Kind) -> Result<Objects, String> {
        let node = &self.node;
        Ok(match kind {
            Kind::Pod => {
                let mut pods = self.pods().await?;
                diagnosis::annotate(self, &mut pods).await;
                pods
            }
            Kind::Event => {
                node.events.loaded().await;
                let events = node.events.all().into_iter();
                events
                    .map(|(key, json)| (key, with_version(&json)))
                    .collect()
            }
            Kind::Node => {
                let shown = node.journal.shown(&Owned::Node).await;
                vec![(
                    node.name.clone(),
                    shown.ok_or_else(|| unknown("its Node"))?.to_string().into(),
                )]
            }
            Kind::Namespace => {
                node.pods.sync().await;
                let pods = node.pods.all();
                let names = pods
                    .iter()
                    .map(|pod| split_key(&pod.key).0)
                    .chain(["default"]);
                let object = |name: &str| json!({"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": name}, "status": {"phase": "Active"}});
                Vec::from_iter(
                    BTreeSet::from_iter(names)
                        .into_iter()
                        .map(|name| (name.into(), with_version(&object(name).to_string()))),
                )
            }
        })
    }

    /// With what kubelet has reported offline.
    pub(super) async fn pods(&self) -> Result<Objects, String> {
        let (mut pods, mut is_stored) = (Objects::new(), true);
        let mut collect = |delta: Delta| match delta {
            Delta::Object(key, json) => {
                pods.extend(json.map(|json| (key.into(), Bytes::copy_from_slice(json))))
            }
            Delta::Replace => {}
            Delta::Absent => is_stored = false,
        };
        let (_, mut lister) = (self.node.pods.sync().await, self.node.pods.view());
        let read = lister.deltas(&mut collect).await;
        read.map_err(|cause| {
            format!("cannot read the stored pods: {cause}; see `holdfast check`")
        })?;
        if !is_stored || lister.is_refused() || !self.node.is_of_this_cluster().await {
            return Err(unknown("this node's pods"));
        }
        let reader = Reader {
            caller: Caller::node(),
            name: String::new(),
        };
        for (key, json) in &mut pods {
            let (namespace, name) = split_key(key);
            let (target, stored) = (
                Target::new(Resource::core("pods"), namespace, name),
                json_reply(StatusCode::OK, json.clone()),
            );
            *json = self
                .renderer
                .object(&reader, &target, stored)
                .await
                .into_body();
        }
        Ok(pods)
    }
}

fn unknown(what: &str) -> String {
    format!("the agent does not have {what}; `holdfast check` says why")
}

/// Informers hand an update on only if its version differs.
fn with_version(json: &str) -> Bytes {
    let mut object: Value = serde_json::from_str(json).unwrap_or_default();
    object["metadata"]["resourceVersion"] = (1 + u64::from(crc32fast::hash(json.as_bytes())))
        .to_string()
        .into();
    object.to_string().into()
}
