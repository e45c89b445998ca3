//! What the local API says of itself.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Kind, LocalApi};
use crate::api::body::Reply;
use crate::api::protobuf::wire::{MAGIC, raw_object, values};
use crate::api::status::{self, json_reply};
use crate::node::Owned;

const VERBS: [&str; 3] = ["get", "list", "watch"];

pub async fn document(api: &LocalApi, path: &str) -> Reply {
    let resource = |kind: Kind| {
        let plural = kind.plural();
        let short = if kind == Kind::Namespace {
            "ns"
        } else {
            &plural[..2]
        };
        json!({
            "name": plural, "singularName": plural.trim_end_matches('s'), "shortNames": [short], "kind": kind,
            "namespaced": matches!(kind, Kind::Pod | Kind::Event), "verbs": VERBS,
        })
    };
    let document = match path {
        "/api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
        "/apis" => json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": []}),
        "/api/v1" => {
            json!({"kind": "APIResourceList", "groupVersion": "v1", "resources": Kind::ALL.map(resource)})
        }
        "/version" => {
            let node = api
                .node
                .journal
                .shown(&Owned::Node)
                .await
                .unwrap_or_default();
            let kubelet = node["status"]["nodeInfo"]["kubeletVersion"].as_str();
            let version = kubelet.filter(|it| !it.is_empty()).unwrap_or("v1.0.0");
            json!({"major": "1", "minor": version.split('.').nth(1), "gitVersion": version})
        }
        _ => return not_served(),
    };
    json_reply(StatusCode::OK, document.to_string())
}

pub fn not_served() -> Reply {
    status::no_such_resource(
        "this kubeconfig shows only this node's pods, their logs and its events; ask the cloud for the rest",
    )
}

/// Answers a SelfSubjectAccessReview, which k9s makes before each read.
pub fn review(body: &[u8]) -> Reply {
    let [verb, resource, subresource] = asked(body).unwrap_or_default();
    let allowed = VERBS.contains(&&*verb)
        && Kind::ALL.iter().any(|kind| kind.plural() == resource)
        && matches!(&*subresource, "" | "log");
    let review = json!({"kind": "SelfSubjectAccessReview", "apiVersion": "authorization.k8s.io/v1", "status": {"allowed": allowed}});
    json_reply(StatusCode::CREATED, review.to_string())
}

fn asked(body: &[u8]) -> Option<[String; 3]> {
    // From generated.proto: the spec, its resourceAttributes, and these in those.
    const FIELDS: [(&str, u64); 3] = [("verb", 2), ("resource", 5), ("subresource", 6)];
    let Some(envelope) = body.strip_prefix(MAGIC) else {
        let review: Value = serde_json::from_slice(body).ok()?;
        let attributes = &review["spec"]["resourceAttributes"];
        return Some(FIELDS.map(|(name, _)| attributes[name].as_str().unwrap_or_default().into()));
    };
    let attributes = values(values(raw_object(envelope)?, 2)?.pop()?, 1)?.pop()?;
    let field = |number| values(attributes, number).unwrap_or_default().concat();
    Some(FIELDS.map(|(_, number)| String::from_utf8_lossy(&field(number)).into()))
}
