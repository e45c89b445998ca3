//! Asks the API server whether a caller may do something, with a SelfSubjectAccessReview.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::Caller;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::upstream::{Outgoing, Upstream};

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Whether something is allowed. An error has the server's code, if it gave one.
pub type Verdict = Result<bool, Option<StatusCode>>;

/// What authorizers are told of a request.
pub struct Attributes(Value);

impl Attributes {
    /// Of a list or a watch.
    pub fn of_collection(verb: &str, resource: &Resource, selection: &Selection) -> Self {
        let name = selection.required_name().unwrap_or_default();
        let mut attributes = Self::new(verb, resource, &selection.namespace, name);
        for (field, raw) in [
            ("labelSelector", &selection.labels),
            ("fieldSelector", &selection.fields),
        ] {
            if !raw.is_empty() {
                attributes.0[field] = json!({"rawSelector": raw});
            }
        }
        attributes
    }

    pub fn of_object(
        verb: &str,
        resource: &Resource,
        namespace: &str,
        name: &str,
        subresource: &str,
    ) -> Self {
        // A Namespace counts as being in itself.
        let namespace = match resource.is("", "namespaces") {
            true => name,
            false => namespace,
        };
        let mut attributes = Self::new(verb, resource, namespace, name);
        attributes.0["subresource"] = subresource.into();
        attributes
    }

    fn new(verb: &str, resource: &Resource, namespace: &str, name: &str) -> Self {
        Self(json!({
            "verb": verb,
            "group": resource.group(),
            "version": resource.api_version.rsplit('/').next(),
            "resource": resource.plural,
            "namespace": namespace,
            "name": name,
        }))
    }

    pub fn digest(&self) -> u32 {
        crc32fast::hash(self.0.to_string().as_bytes())
    }

    pub async fn are_allowed(self, upstream: &Upstream, caller: &Caller) -> Verdict {
        let review = json!({
            "kind": "SelfSubjectAccessReview", "apiVersion": "authorization.k8s.io/v1",
            "spec": {"resourceAttributes": self.0},
        });
        let request = Outgoing::post(REVIEWS, review.to_string().into());
        let reply = (upstream.fetch(&caller.credential, request).await).or(Err(None))?;
        let review: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let allowed = review["status"]["allowed"].as_bool();
        allowed.ok_or(Some(reply.status()))
    }
}
