//! Answers a get from what is stored: its record, or any view that holds the object.

use hyper::StatusCode;

use super::Replica;
use super::failure::typed_reply;
use super::key::RecordKey;
use super::record::BODY;
use super::view::State;
use crate::access::Identity;
use crate::api::body::Reply;
use crate::api::call::Get;
use crate::api::form::Form;
use crate::api::object::{self, Object};
use crate::api::path::Resource;
use crate::api::{Version, status};
use crate::store::{StoreError, Tier};

impl Replica {
    pub(super) async fn recall(&self, identity: &Identity, get: &Get) -> Option<Reply> {
        for form in &get.forms {
            if let Some(reply) = self.recall_key(&RecordKey::new(identity, get, form)).await {
                return Some(reply);
            }
        }
        None
    }

    /// The node's stored copy of an object, if it has one.
    pub async fn stored_object(
        &self,
        resource: Resource,
        namespace: &str,
        name: &str,
    ) -> Option<Reply> {
        self.recall_key(&RecordKey::of_node(resource, namespace, name))
            .await
            .filter(|reply| reply.status() == StatusCode::OK)
    }

    pub(super) async fn recall_key(&self, key: &RecordKey) -> Option<Reply> {
        self.ready(key.tier()).await;
        if !self.is_this_cluster().await {
            return None;
        }
        let recorded = self.recall_record(key).await;
        let forbidden = recorded
            .as_ref()
            .is_some_and(|(_, reply)| reply.status() == StatusCode::FORBIDDEN);
        if forbidden || !matches!(&*key.subresource, "" | "status") {
            return recorded.map(|(_, reply)| reply);
        }
        // A boot waits for the bulk file only if the small one has no answer.
        let mut found = self.recall_from_views(key, Tier::Boot, recorded).await;
        let bulk = Tier::Bulk as usize;
        if found.is_none()
            || key.tier() == Tier::Bulk
            || (self.loading[bulk].is_done() && !self.held.borrow()[bulk])
        {
            self.ready(Tier::Bulk).await;
            found = self.recall_from_views(key, Tier::Bulk, found).await;
        }
        found.map(|(_, reply)| reply)
    }

    async fn recall_record(&self, key: &RecordKey) -> Option<(Version, Reply)> {
        let record = {
            let mut records = self.records.lock();
            let record = records.get_mut(key)?;
            record.answer.marks.used = self.next_use();
            record.clone()
        };
        let answer = record.answer;
        if let Some(refusal) = answer.marks.refusal {
            return Some((answer.version, refusal.reply()));
        }
        match async { record.set.snapshot()?.get(BODY).await }.await {
            Ok(body) => Some((
                answer.version,
                typed_reply(200, &answer.content_type, body?.into()),
            )),
            Err(StoreError::Damaged) => {
                tracing::error!(
                    "dropping the stored {} {:?}, which is damaged",
                    key.resource,
                    key.name
                );
                self.forget(key);
                None
            }
            Err(_) => None,
        }
    }

    /// Returns the newest of `found` and what the views say.
    async fn recall_from_views(
        &self,
        key: &RecordKey,
        tier: Tier,
        mut found: Option<(Version, Reply)>,
    ) -> Option<(Version, Reply)> {
        let mut absent_at = 0;
        let row_key = object::key(&key.namespace, &key.name);
        let own = self.views_of(&key.identity, &key.resource).into_iter();
        let shared = match tier {
            Tier::Boot => None,
            Tier::Bulk => self.granted(&key.identity, &key.resource).await,
        };
        let shared = shared.map(|(view, parts)| (view, Some(parts)));
        for (view, parts) in own.map(|view| (view, None)).chain(shared) {
            let has_read = |row: &[u8]| {
                let parts = parts.as_ref();
                parts.is_none_or(|parts| parts.iter().any(|part| part.matches(&row_key, row)))
            };
            let usable = view.role.tier() == tier
                && view.key.form == key.form
                && view.key.extra == key.extra;
            if !usable
                || !view.key.may_hold(&key.namespace, &key.name)
                || view.read(|state| state.marks.refusal.is_some())
            {
                continue;
            }
            let Some(content) = view.read(State::content) else {
                continue;
            };
            match content.rows.get(&row_key).await {
                Ok(Some(row)) if !has_read(&row) => {}
                Ok(Some(row)) => {
                    let object = if matches!(key.form, Form::Table(_)) {
                        Object::of_row(&row)
                    } else {
                        Object::parse(&row)
                    };
                    let version = object.unwrap_or_default().metadata.version();
                    if found.as_ref().is_none_or(|(newest, _)| version > *newest) {
                        let body = content.head.frame.alone(&row, version).into_owned();
                        found = Some((version, status::json_reply(StatusCode::OK, body)));
                    }
                }
                Ok(None) if view.key.is_exhaustive() => {
                    absent_at = absent_at.max(content.head.version)
                }
                Ok(None) => {}
                Err(cause) => view.store_failed(cause),
            }
        }
        match found {
            // It existed, and a later list that would hold it does not.
            Some((version @ 1.., reply)) if version < absent_at && reply.status().is_success() => {
                Some((
                    absent_at,
                    status::not_found(&key.resource.plural, &key.name),
                ))
            }
            found => found,
        }
    }
}
