//! Gets and writes: sent to the server, with their answers kept for an outage.

use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, Response, StatusCode};

use super::Replica;
use super::failure::{content_type, is_kept_refusal, is_no_answer, unanswered};
use super::key::{RecordKey, ViewKey, is_replicated};
use super::view::{Phase, View};
use crate::access::{Caller, Identity};
use crate::api::body::{self, Body, Reply};
use crate::api::call::{Get, Subject, Write};
use crate::api::object::{Object, node_name};
use crate::api::{JSON, status};
use crate::store::Tier;
use crate::uplink::{ANSWER_TIMEOUT, Outgoing, Patience, UplinkError};

/// How long a reply waits for the follower to have stored the same object.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(5);

impl Replica {
    /// Whether [`Replica::get`] takes this get.
    pub fn records_get(get: &Get) -> bool {
        !matches!(&get.subject, Subject::Object(target) if !is_replicated(&target.resource))
    }

    pub async fn get(&self, caller: &Caller, get: &Get, mut request: Outgoing) -> Reply {
        let key = RecordKey::new(&caller.identity, get, &get.forms[0]);
        let recall = || self.recall(&caller.identity, get);
        if !self
            .uplink
            .is_online(&caller.credential, self.cluster_patience(Patience::Brief))
            .await
        {
            if let Some(stored) = recall().await {
                return stored;
            }
            if !self
                .uplink
                .is_online(&caller.credential, Patience::Full)
                .await
            {
                return unanswered(None, &self.uplink.obstacle().to_string());
            }
        }

        request.ask_for_json(&get.forms);
        let mut sending = Box::pin(self.uplink.ask(&caller.credential, request));
        let response = match tokio::time::timeout(ANSWER_TIMEOUT, &mut sending).await {
            Ok(response) => response,
            Err(_) => match recall().await {
                Some(stored) => return stored,
                None => sending.await,
            },
        };
        let reply = match async { self.buffer(caller, response?).await }.await {
            Ok(reply) => reply,
            Err(cause) => {
                return recall()
                    .await
                    .unwrap_or_else(|| unanswered(None, &cause.to_string()));
            }
        };
        if is_no_answer(
            reply.status(),
            caller,
            self.is_record_needed(&key) || self.holder(&key).is_some_and(|view| view.is_needed()),
        ) {
            return recall()
                .await
                .unwrap_or_else(|| unanswered(Some(reply), ""));
        }
        self.note(key, &reply).await;
        reply
    }

    /// Reads a reply that holds one object. Pods' large ones take turns; kubelet's are few, and must not wait.
    pub async fn buffer(
        &self,
        caller: &Caller,
        response: Response<Body>,
    ) -> Result<Reply, UplinkError> {
        let turn = async {
            let pod = Some(&caller.identity).filter(|identity| **identity != Identity::Node)?;
            Some(self.pacing.large.take(pod).await)
        };
        let reply = body::buffer_in_turn(response, turn).await;
        reply.map_err(UplinkError::Broken)
    }

    /// Whether the reply to a write may replace something stored, and so must go to
    /// [`Replica::written`].
    pub fn records_write(&self, caller: &Caller, write: &Write) -> bool {
        let key = RecordKey::of_object(&caller.identity, &write.target);
        let whole_object =
            write.accepts_json && matches!(&*write.target.subresource, "" | "status");
        let same_collection = |other: &RecordKey| {
            other.is_same_object(&RecordKey {
                name: other.name.clone(),
                ..key.clone()
            })
        };
        let recorded = || {
            self.records
                .lock()
                .range(&key..)
                .next()
                .is_some_and(|(other, _)| {
                    same_collection(other) && (key.name.is_empty() || other.name == key.name)
                })
        };
        let shown_to_kubelet = key.is_csi_node()
            || (key.is_plain() && (key.resource.is("", "pods") || key.resource.is("", "nodes")));
        whole_object && (shown_to_kubelet || recorded())
    }

    /// Takes in the JSON reply to a write. kubelet, for one, gets its CSINode, finds none, creates
    /// it and never reads it again.
    pub async fn written(&self, caller: &Caller, write: &Write, method: &Method, reply: &Reply) {
        let Ok(object) = Object::parse(reply.body()) else {
            return;
        };
        let mut key = RecordKey::of_object(&caller.identity, &write.target);
        if !reply.status().is_success() {
            return;
        }
        if key.name.is_empty() {
            key.name = object.metadata.name.to_string();
        }
        let recorded = self.records_of(&key);
        if method == Method::DELETE {
            // An object in the reply may be gone, or waiting for its finalizers.
            let gone = (object.kind == "Status")
                .then(|| status::not_found(&key.resource.plural, &key.name));
            for key in recorded {
                match &gone {
                    Some(gone) => self.note(key, gone).await,
                    None => self.forget(&key),
                }
            }
        } else if object.kind != "Status" && (recorded.contains(&key) || key.is_csi_node()) {
            self.note(
                key,
                &status::json_reply(StatusCode::OK, reply.body().clone()),
            )
            .await;
        } else {
            self.is_held(&key, reply).await;
        }
    }

    /// Keeps what the server has said about a get.
    pub(super) async fn note(&self, key: RecordKey, reply: &Reply) {
        // kubelet exits if it gets a 404 for its CSINode and cannot create one; and it asks for
        // every pod that has left.
        let unwanted_404 = key.is_csi_node() || (key.is_plain() && key.resource.is("", "pods"));
        match reply.status() {
            StatusCode::OK if !content_type(reply).starts_with(JSON) => {}
            StatusCode::OK if self.is_held(&key, reply).await => self.forget(&key),
            StatusCode::NOT_FOUND if unwanted_404 => self.forget(&key),
            StatusCode::FORBIDDEN if self.records.lock().contains_key(&key) => {
                self.deny_record(&key, reply)
            }
            code if code == StatusCode::OK || is_kept_refusal(code, &key.identity) => {
                self.record(key, reply).await
            }
            _ => {}
        }
    }

    /// The view of the small file that would hold this object.
    fn holder(&self, key: &RecordKey) -> Option<Arc<View>> {
        let view = match key.resource.is("", "pods") {
            true => ViewKey::pods(&self.node),
            false => ViewKey::one_object(key.resource.clone(), &key.namespace, &key.name),
        };
        self.views
            .lock()
            .get(&view)
            .filter(|view| key.is_plain() && view.role.tier() == Tier::Boot)
            .cloned()
    }

    /// Waits until a followed view has stored the object in `reply`, which then needs no record.
    async fn is_held(&self, key: &RecordKey, reply: &Reply) -> bool {
        let Some(view) = self.holder(key) else {
            return false;
        };
        if key.resource.is("", "pods") && node_name(reply.body()) != self.node {
            return false;
        }
        let version = Object::parse(reply.body())
            .unwrap_or_default()
            .metadata
            .version();
        let reached = view.until(|state| match state.version() {
            _ if state.phase < Phase::Asking => Some(false),
            stored => (stored >= Some(version)).then_some(true),
        });
        tokio::time::timeout(FOLLOWER_TIMEOUT, reached)
            .await
            .unwrap_or(false)
    }
}
