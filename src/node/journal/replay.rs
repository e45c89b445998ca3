//! Brings the journal to the cloud: the registration, then the Node, then the CSINode, which is
//! kubelet's own order, and then what each service account wrote. Each step starts from a fresh get,
//! so it can be cut short anywhere.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::join_all;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::change::Replay;
use super::{Change, Entry, Journal, Owned, Writer, changes_in};
use crate::api::event::NodeEvent;
use crate::api::object::Object;
use crate::api::path::{Resource, Target};
use crate::api::protobuf::{PROTOBUF, wire};

use crate::api::{JSON, patch, status};
use crate::auth::{Auth, Caller, Identity, NODE, WriteRight};
use crate::cache::{self, Cache, pins, write};
use crate::node::{Events, MERGE_PATCH, PodList, Pods};
use crate::telemetry::text::timestamp;
use crate::upstream::{Backoff, Credential, Outgoing, Upstream};

const FIRST_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// After a reboot a network plugin has written to every pod.
const AT_ONCE: usize = 8;

enum Failure {
    /// The link, the server or a concurrent write is in the way.
    Passing,
    NotFound,
    /// With what the server said.
    Refused(String),
}

pub struct Replayer {
    pub node: String,
    pub upstream: Arc<Upstream>,
    pub auth: Arc<Auth>,
    pub cache: Arc<Cache>,
    pub pods: Arc<Pods>,
    pub events: Arc<Events>,
}

impl Replayer {
    pub async fn run(self, journal: Arc<Journal>) {
        let (mut link, mut backoff) = (self.upstream.changes(), Backoff::new(FIRST_PAUSE));
        journal.loaded().await;
        loop {
            let is_online = link.borrow_and_update().serves(&Credential::Node);
            let must_repeat = is_online && !Box::pin(self.replay_all(&journal)).await;
            if !must_repeat {
                backoff.reset();
            }
            tokio::select! {
                _ = link.changed() => {}
                () = journal.added.notified() => {}
                () = async { sleep(backoff.pause(LONGEST_PAUSE)).await }, if must_repeat => {}
            }
        }
    }

    /// Returns whether all is done. An account that must wait for a new token holds up no other.
    async fn replay_all(&self, journal: &Journal) -> bool {
        let (own, others): (Vec<_>, Vec<_>) =
            (journal.entries().into_iter()).partition(|it| *it.writer() == Identity::Node);
        if !own.is_empty() {
            // The others may need the Node to be registered.
            if self.replay_kubelets(&own).await.is_none() {
                return false;
            }
            journal.remove(&own).await;
        }
        let (mut others, mut is_done) = (changes_in(&others), true);
        others
            .sort_by(|one, other| (&one.writer, &one.object).cmp(&(&other.writer, &other.object)));
        let writes =
            others.chunk_by(|one, other| one.writer == other.writer && one.object == other.object);
        for some in Vec::from_iter(writes).chunks(AT_ONCE) {
            let results = join_all(some.iter().map(|it| self.replay_accounts(journal, it))).await;
            is_done &= !results.contains(&None);
            let done = some
                .iter()
                .zip(results)
                .filter(|(_, result)| result.is_some());
            let done = Vec::from_iter(
                done.flat_map(|(changes, _)| changes.iter().cloned().map(Entry::of)),
            );
            if !done.is_empty() {
                journal.remove(&done).await;
            }
        }
        is_done
    }

    /// `None` if it must be tried again.
    async fn replay_kubelets(&self, entries: &[Entry]) -> Option<()> {
        let node = match self.registered_node(entries).await {
            Ok(node) => node,
            Err(Failure::Passing) => return None,
            // A Node that is deleted under a running kubelet stays deleted.
            Err(Failure::NotFound) => return Some(()),
            Err(Failure::Refused(reason)) => {
                let message = format!("the Node could not be registered again: {reason}");
                self.warn(&message, &Value::Null).await;
                return Some(());
            }
        };
        for object in [Owned::Node, Owned::CSINode] {
            let mut changes = changes_in(entries);
            changes.retain(|change| change.object == object);
            if changes.is_empty() {
                continue;
            }
            let written = async {
                let cloud = match object {
                    Owned::CSINode => self.csi_node(&node).await?,
                    _ => node.clone(),
                };
                self.write(&NODE, &changes, cloud, &node).await
            };
            self.conclude(written.await, &changes[0], &node).await?;
        }
        Some(())
    }

    /// The same for what one writer with a token has changed of one object.
    async fn replay_accounts(&self, journal: &Journal, changes: &[Change]) -> Option<()> {
        let Change { writer, object, .. } = changes.first()?;
        let cloud = match self.get(object).await {
            Ok(cloud) if changes[0].concerns(&cloud) => cloud,
            Err(Failure::Passing) => return None,
            // A node is refused a pod that has gone.
            _ => return Some(()),
        };
        let node = journal.shown(&Owned::Node).await.unwrap_or_default();
        let Some(caller) = self.auth.caller_of(&writer.identity).await else {
            let who = writer.identity.user()?;
            let has_left =
                self.pods.sync().await.0 == PodList::Read && !self.pods.has_account(who).await;
            has_left.then_some(())?;
            let message =
                format!("what {who} wrote to {object} offline is dropped, since its pod has gone");
            self.warn(&message, &node).await;
            return Some(());
        };
        let written = self.write(&caller, changes, cloud, &node).await;
        self.conclude(written, &changes[0], &node).await
    }

    /// `None` if the write must be tried again.
    async fn conclude(
        &self,
        written: Result<(), Failure>,
        change: &Change,
        node: &Value,
    ) -> Option<()> {
        let reason = match written {
            Ok(()) => return Some(()),
            Err(Failure::Passing | Failure::NotFound) => return None,
            Err(Failure::Refused(reason)) => reason,
        };
        let Change { writer, object, .. } = change;
        let method = if writer.is_update {
            Method::PUT
        } else {
            Method::PATCH
        };
        let target = Target {
            subresource: writer.subresource.clone(),
            ..object.target(&self.node)
        };
        let right = WriteRight::new(&writer.identity, &method, &target);
        self.auth
            .write_rights
            .take_verdicts(&[(&right, Some(false))])
            .await;
        let who = writer.identity.user().unwrap_or("kubelet");
        self.warn(
            &format!("what {who} wrote to {object} offline was refused: {reason}"),
            node,
        )
        .await;
        Some(())
    }

    async fn registered_node(&self, entries: &[Entry]) -> Result<Value, Failure> {
        let request = entries.iter().find_map(|entry| match entry {
            Entry::Registration(request) => STANDARD.decode(request).ok(),
            Entry::Change(_) => None,
        });
        match (self.get(&Owned::Node).await, request) {
            (Err(Failure::NotFound), Some(request)) => {
                let kind = if request.starts_with(wire::MAGIC) {
                    PROTOBUF
                } else {
                    JSON
                };
                let mut create = Outgoing::post(&Resource::nodes().path("", ""), request.into());
                (create.head.headers).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
                let node = self.send(create).await?;
                tracing::info!("registered the Node again, which was deleted during the outage");
                Ok(node)
            }
            (found, _) => found,
        }
    }

    /// `changes` are one writer's, to one object.
    async fn write(
        &self,
        caller: &Caller,
        changes: &[Change],
        cloud: Value,
        node: &Value,
    ) -> Result<(), Failure> {
        let Some(Change { writer, object, .. }) = changes.first() else {
            return Ok(());
        };
        let mut due = Vec::new();
        for change in changes {
            match change.replay(&cloud) {
                Replay::Needless => {}
                Replay::Due => due.push(change),
                Replay::Conflict => {
                    let message = format!(
                        "{change} was changed both offline and in the cloud, and the cloud's value stands"
                    );
                    self.warn(&message, node).await;
                }
            }
        }
        let written = match object {
            _ if due.is_empty() => cloud,
            Owned::CSINode => self.update_csi_node(&due, cloud).await?,
            _ => {
                self.send_as(
                    &caller.credential,
                    request(&self.path(object), writer, &due, cloud),
                )
                .await?
            }
        };
        let target = object.target(&self.node);
        self.catch_up_readers(&target, &written).await;
        self.store(&target, &written).await.ok_or(Failure::Passing)
    }

    /// Pods have been shown the changes, and must not fall back to older copies of their own.
    async fn catch_up_readers(&self, target: &Target, written: &Value) {
        let change = cache::Change::of_write(target, &Method::PATCH, &written.to_string().into());
        for reader in self
            .auth
            .identities()
            .await
            .iter()
            .filter(|it| it.user().is_some())
        {
            if let Some(caller) = self.auth.caller_of(reader).await {
                write::catch_up(&self.cache, &caller, &change).await;
            }
        }
    }

    /// The store must have the cloud's copy before the journal lets a change go.
    async fn store(&self, target: &Target, written: &Value) -> Option<()> {
        pins::prefetch(&self.cache, target, &[StatusCode::OK]).await;
        let stored = pins::recall_object(&self.cache, target).await.ok()??;
        let written = written["metadata"]["resourceVersion"]
            .as_str()?
            .parse()
            .ok()?;
        (Object::parse(&stored).ok()?.metadata.version() >= written).then_some(())
    }

    /// The server does not let a driver's entry change, so such an entry is removed first.
    async fn update_csi_node(
        &self,
        changes: &[&Change],
        mut csi_node: Value,
    ) -> Result<Value, Failure> {
        let is_replaced =
            |it: &&&Change| it.value.is_object() && it.field.get(&csi_node).is_object();
        let replaced = Vec::from_iter(changes.iter().filter(is_replaced));
        for change in &replaced {
            change.field.set(&mut csi_node, &Value::Null);
        }
        if !replaced.is_empty() {
            csi_node = self.put_csi_node(&csi_node).await?;
        }
        for change in changes {
            change.field.set(&mut csi_node, &change.value);
        }
        self.put_csi_node(&csi_node).await
    }

    async fn put_csi_node(&self, csi_node: &Value) -> Result<Value, Failure> {
        self.send(Outgoing::put(
            &self.path(&Owned::CSINode),
            csi_node.to_string().into(),
        ))
        .await
    }

    /// It is made if it went with the Node.
    async fn csi_node(&self, node: &Value) -> Result<Value, Failure> {
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": node["metadata"]["uid"]});
        let new = json!({"metadata": {"name": self.node, "ownerReferences": [owner]}, "spec": {}});
        let create = Outgoing::post(&Resource::csi_nodes().path("", ""), new.to_string().into());
        match self.get(&Owned::CSINode).await {
            Err(Failure::NotFound) => self.send(create).await,
            found => found,
        }
    }

    /// Says that a write is lost. The Event's name follows from its text, so that it is made only once.
    async fn warn(&self, message: &str, node: &Value) {
        tracing::warn!("{message}");
        let now = timestamp(self.upstream.best_time());
        let event = NodeEvent {
            id: crc32fast::hash(message.as_bytes()).into(),
            kind: "Warning",
            reason: "OfflineWriteDropped",
            message,
        };
        let uid = node["metadata"]["uid"].as_str().unwrap_or_default();
        self.events.add(event.json(&self.node, uid, &now)).await;
        self.events.commit().await;
    }

    fn path(&self, object: &Owned) -> String {
        let target = object.target(&self.node);
        target.resource.path(&target.namespace, &target.name)
    }

    async fn get(&self, object: &Owned) -> Result<Value, Failure> {
        self.send(Outgoing::get(&self.path(object), JSON)).await
    }

    async fn send(&self, request: Outgoing) -> Result<Value, Failure> {
        self.send_as(&Credential::Node, request).await
    }

    async fn send_as(&self, credential: &Credential, request: Outgoing) -> Result<Value, Failure> {
        let reply = self.upstream.fetch(credential, request).await;
        let reply = reply.or(Err(Failure::Passing))?;
        Err(match reply.status() {
            code if code.is_success() => {
                return serde_json::from_slice(reply.body()).or(Err(Failure::Passing));
            }
            StatusCode::NOT_FOUND => Failure::NotFound,
            StatusCode::CONFLICT | StatusCode::UNAUTHORIZED => Failure::Passing,
            // A server that has just started forbids falsely.
            StatusCode::FORBIDDEN if self.upstream.recheck_readiness().is_zero() => {
                Failure::Passing
            }
            code if status::is_no_answer(code) => Failure::Passing,
            _ => Failure::Refused(status::message(&reply)),
        })
    }
}

/// The write that makes these changes, if the object is still as the cloud has it now.
fn request(path: &str, writer: &Writer, changes: &[&Change], mut object: Value) -> Outgoing {
    for change in changes {
        change.field.set(&mut object, &change.value);
    }
    let path = format!("{path}/{}", writer.subresource);
    let path = path.trim_end_matches('/');
    if writer.is_update {
        return Outgoing::put(path, object.to_string().into());
    }
    let mut all = json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"]}});
    for change in changes {
        patch::combine(&mut all, change.field.patch_from(&object));
    }
    Outgoing::patch(path, MERGE_PATCH, all.to_string().into())
}
