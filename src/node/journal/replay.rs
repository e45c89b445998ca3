//! Brings the journal to the cloud: the registration, then the Node, then the CSINode, which is
//! kubelet's own order, and then what each service account wrote. Each step starts from a fresh get,
//! so it can be cut short anywhere.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::change::Replay;
use super::{Change, Entry, Journal, Owned, changes_in};
use crate::api::event::NodeEvent;
use crate::api::object::Object;
use crate::api::path::Target;
use crate::api::protobuf::{PROTOBUF, wire};
use crate::api::request::Write;
use crate::api::{JSON, patch, status};
use crate::auth::{Auth, Caller, Identity, Question};
use crate::cache::{self, Cache, pins, write};
use crate::node::{Events, MERGE_PATCH, PodList, Pods};
use crate::telemetry::text::timestamp;
use crate::upstream::{Backoff, Credential, Outgoing, Upstream};

const FIRST_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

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
        let (mut entries, mut is_done) = (journal.entries(), true);
        entries.sort_by(|one, other| one.writer().cmp(other.writer()));
        for own in entries.chunk_by(|one, other| one.writer() == other.writer()) {
            match self.replay(own[0].writer(), own).await {
                Some(()) => journal.remove(own).await,
                // The others may need the Node to be registered.
                None if *own[0].writer() == Identity::Node => return false,
                None => is_done = false,
            }
        }
        is_done
    }

    /// `None` if it must be tried again.
    async fn replay(&self, writer: &Identity, entries: &[Entry]) -> Option<()> {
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
        let who = writer.user().unwrap_or("kubelet");
        let Some(caller) = self.auth.caller_of(writer).await else {
            let has_left =
                self.pods.sync().await.0 == PodList::Read && !self.pods.has_account(who).await;
            has_left.then_some(())?;
            let message =
                format!("what {who} wrote to the Node offline is dropped, since its pod has gone");
            self.warn(&message, &node).await;
            return Some(());
        };
        for object in [Owned::Node, Owned::CSINode] {
            let mut changes = changes_in(entries);
            changes.retain(|change| change.object == object);
            match self.write(&caller, object, &changes, &node).await {
                Ok(()) => {}
                Err(Failure::Passing | Failure::NotFound) => return None,
                Err(Failure::Refused(reason)) => {
                    self.auth
                        .verdicts
                        .withdraw(&Question::may_patch_node(writer))
                        .await;
                    let message =
                        format!("what {who} wrote to the {object:?} offline was refused: {reason}");
                    self.warn(&message, &node).await;
                }
            }
        }
        Some(())
    }

    async fn registered_node(&self, entries: &[Entry]) -> Result<Value, Failure> {
        let request = entries.iter().find_map(|entry| match entry {
            Entry::Registration(request) => STANDARD.decode(request).ok(),
            Entry::Change(_) => None,
        });
        match (self.get(Owned::Node).await, request) {
            (Err(Failure::NotFound), Some(request)) => {
                let kind = if request.starts_with(wire::MAGIC) {
                    PROTOBUF
                } else {
                    JSON
                };
                let mut create =
                    Outgoing::post(&Owned::Node.resource().path("", ""), request.into());
                (create.head.headers).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
                let node = self.send(create).await?;
                tracing::info!("registered the Node again, which was deleted during the outage");
                Ok(node)
            }
            (found, _) => found,
        }
    }

    async fn write(
        &self,
        caller: &Caller,
        object: Owned,
        changes: &[Change],
        node: &Value,
    ) -> Result<(), Failure> {
        if changes.is_empty() {
            return Ok(());
        }
        let cloud = match object {
            Owned::Node => node.clone(),
            Owned::CSINode => self.csi_node(node).await?,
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
        let write = Write {
            target: Target::new(object.resource(), "", &self.node),
            accepts_json: true,
        };
        let pending = match caller.identity {
            Identity::Node => None,
            _ => Some(write::begin(&self.cache, caller, &write, &Method::PATCH).await),
        };
        let written = match object {
            _ if due.is_empty() => cloud,
            Owned::Node => self.patch_node(caller, &due, &cloud).await?,
            Owned::CSINode => self.update_csi_node(&due, cloud).await?,
        };
        // A pod has copies of its own, which must not be older than its write either.
        if let Some(pending) = pending {
            let change =
                cache::Change::of_write(&write.target, &Method::PATCH, &written.to_string().into());
            write::end(&self.cache, caller, pending, &change).await;
        }
        self.catch_up_readers(&write, &caller.identity).await?;
        self.store(object, &written).await.ok_or(Failure::Passing)
    }

    /// Other pods have been shown the changes too, and must not fall back to older copies of their own.
    async fn catch_up_readers(&self, write: &Write, writer: &Identity) -> Result<(), Failure> {
        let is_reader = |it: &Identity| it != writer && it.user().is_some();
        for reader in self.auth.identities().await.into_iter().filter(is_reader) {
            let Some(caller) = self.auth.caller_of(&reader).await else {
                continue;
            };
            let pending = write::begin(&self.cache, &caller, write, &Method::PATCH).await;
            if !pending.wants_reply {
                continue;
            }
            // In its own name, since it may have lost the right.
            let get = Outgoing::get(&write.target.resource.path("", &self.node), JSON);
            let reply =
                (self.upstream.fetch(&caller.credential, get).await).or(Err(Failure::Passing))?;
            let change = match reply.status().is_success() {
                true => cache::Change::of_write(&write.target, &Method::PATCH, reply.body()),
                false => cache::Change::unknown(&write.target),
            };
            write::end(&self.cache, &caller, pending, &change).await;
        }
        Ok(())
    }

    /// The store must have the cloud's copy before the journal lets a change go.
    async fn store(&self, object: Owned, written: &Value) -> Option<()> {
        let target = Target::new(object.resource(), "", &self.node);
        pins::prefetch(&self.cache, &target, &[StatusCode::OK]).await;
        let stored = pins::recall_object(&self.cache, &target).await.ok()??;
        let written = written["metadata"]["resourceVersion"]
            .as_str()?
            .parse()
            .ok()?;
        (Object::parse(&stored).ok()?.metadata.version() >= written).then_some(())
    }

    async fn patch_node(
        &self,
        caller: &Caller,
        changes: &[&Change],
        node: &Value,
    ) -> Result<Value, Failure> {
        let mut all = json!({"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}});
        for change in changes {
            patch::combine(&mut all, change.field.patch(&change.value));
        }
        let path = self.path(Owned::Node) + "/status";
        let request = Outgoing::patch(&path, MERGE_PATCH, all.to_string().into());
        self.send_as(&caller.credential, request).await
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
        let mut request = Outgoing::post(&self.path(Owned::CSINode), csi_node.to_string().into());
        request.head.method = Method::PUT;
        self.send(request).await
    }

    /// It is made if it went with the Node.
    async fn csi_node(&self, node: &Value) -> Result<Value, Failure> {
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": node["metadata"]["uid"]});
        let new = json!({"metadata": {"name": self.node, "ownerReferences": [owner]}, "spec": {}});
        let create = Outgoing::post(
            &Owned::CSINode.resource().path("", ""),
            new.to_string().into(),
        );
        match self.get(Owned::CSINode).await {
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

    fn path(&self, object: Owned) -> String {
        object.resource().path("", &self.node)
    }

    async fn get(&self, object: Owned) -> Result<Value, Failure> {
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
