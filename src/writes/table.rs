//! The writes that may succeed offline. All others get 503. Pure.
//!
//! To add one, add a row to [`NODE_TABLE`] or [`POD_TABLE`], and a case to its test. A new [`Rule`] also
//! takes an arm in `Writes::answer` or `PodWrites::answer`.

use hyper::Method;

use crate::api::object::Object;
use crate::api::path::Target;
use crate::api::protobuf::wire::{MAGIC, raw_object, values};
use crate::api::request::{Get, RequestInfo, Subject};

const NODE_LEASES: &str = "kube-node-lease";

/// How a write is answered when the API server does not answer it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A create of what is known to exist gets 409. That of the Node is journaled, in case the cloud has deleted it.
    AlreadyExists,
    /// A write that changes nothing gets the stored object.
    Unchanged,
    /// A pod that is the only candidate keeps its Lease. It is never replayed.
    LocalLease,
    /// The body, which must name this node, is sent back. It is never stored or replayed.
    Echo,
    /// kubelet gets a Lease to renew.
    InventedLease,
    /// kubelet gets the cloud's copy. It then keeps sending its whole difference from that, so the
    /// cloud catches up without any replay. What it sends only once, or must be shown, is
    /// [`Rule::Journaled`].
    StoredNode,
    /// The same for a pod, whose status is also kept on flash and shown to other readers.
    LocalStatus,
    /// It is applied locally, kept on flash, and replayed.
    Journaled,
    /// The last real token for that account, pod and audience.
    LastToken,
    /// It is kept, with its repeats folded in, and replayed.
    Event,
    /// A review gets the verdict that the server last gave that identity on that question.
    /// With its kind.
    LastVerdict(&'static str),
}

impl Rule {
    /// The kind of review that it is for.
    pub fn review(self) -> Option<&'static str> {
        match self {
            Self::LastVerdict(kind) => Some(kind),
            _ => None,
        }
    }
}

/// Whose the object must be. What the path does not tell is checked before a local answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The path names this node.
    Node,
    /// The path names nothing, and the body names this node.
    NewNode,
    /// The object is a pod of this node, or is bound to one.
    Pod,
    /// It may be any.
    Anyone,
    /// There is no object. Pods may make these requests too, and `proxy` answers them.
    Nobody,
}

pub struct Row {
    methods: &'static [&'static str],
    /// The group, the resource and the subresource. The first two may be [`ANY`].
    resource: [&'static str; 3],
    pub owner: Owner,
    pub rule: Rule,
}

const AUTHENTICATION: &str = "authentication.k8s.io";
const AUTHORIZATION: &str = "authorization.k8s.io";
const ANY: &str = "*";
const LEASES: [&str; 3] = ["coordination.k8s.io", "leases", ""];

/// For requests in the node's name, and for anyone's reviews.
#[rustfmt::skip]
static NODE_TABLE: [Row; 15] = [
    Row { methods: &["POST"], resource: ["", "nodes", ""], owner: Owner::NewNode, rule: Rule::AlreadyExists },
    Row { methods: &["GET"], resource: LEASES, owner: Owner::Node, rule: Rule::InventedLease },
    Row { methods: &["POST"], resource: LEASES, owner: Owner::NewNode, rule: Rule::Echo },
    Row { methods: &["PUT"], resource: LEASES, owner: Owner::Node, rule: Rule::Echo },
    Row { methods: &["PATCH", "PUT"], resource: ["", "nodes", "status"], owner: Owner::Node, rule: Rule::StoredNode },
    Row { methods: &["PUT"], resource: ["storage.k8s.io", "csinodes", ""], owner: Owner::Node, rule: Rule::Journaled },
    Row { methods: &["PATCH", "PUT"], resource: ["", "pods", "status"], owner: Owner::Pod, rule: Rule::LocalStatus },
    Row { methods: &["POST"], resource: ["", "serviceaccounts", "token"], owner: Owner::Pod, rule: Rule::LastToken },
    Row { methods: &["POST", "PATCH"], resource: ["", "events", ""], owner: Owner::Anyone, rule: Rule::Event },
    Row { methods: &["POST"], resource: [AUTHENTICATION, "tokenreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("TokenReview") },
    Row { methods: &["POST"], resource: [AUTHENTICATION, "selfsubjectreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("SelfSubjectReview") },
    Row { methods: &["POST"], resource: [AUTHORIZATION, "subjectaccessreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("SubjectAccessReview") },
    Row { methods: &["POST"], resource: [AUTHORIZATION, "localsubjectaccessreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("LocalSubjectAccessReview") },
    Row { methods: &["POST"], resource: [AUTHORIZATION, "selfsubjectaccessreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("SelfSubjectAccessReview") },
    Row { methods: &["POST"], resource: [AUTHORIZATION, "selfsubjectrulesreviews", ""], owner: Owner::Nobody, rule: Rule::LastVerdict("SelfSubjectRulesReview") },
];

/// For callers with a token, where the server has taken that write from them before. The first that fits applies.
#[rustfmt::skip]
static POD_TABLE: [Row; 10] = [
    Row { methods: &["POST"], resource: ["", "serviceaccounts", "token"], owner: Owner::Anyone, rule: Rule::LastToken },
    Row { methods: &["PATCH", "PUT"], resource: ["", "nodes", ""], owner: Owner::Node, rule: Rule::Journaled },
    Row { methods: &["PATCH", "PUT"], resource: ["", "nodes", "status"], owner: Owner::Node, rule: Rule::Journaled },
    Row { methods: &["PATCH", "PUT"], resource: ["", "pods", ""], owner: Owner::Pod, rule: Rule::Journaled },
    Row { methods: &["PATCH", "PUT"], resource: ["", "pods", "status"], owner: Owner::Pod, rule: Rule::Journaled },
    Row { methods: &["POST"], resource: ["", "events", ""], owner: Owner::Anyone, rule: Rule::Event },
    Row { methods: &["GET", "PUT"], resource: LEASES, owner: Owner::Anyone, rule: Rule::LocalLease },
    Row { methods: &["POST"], resource: [ANY, ANY, ""], owner: Owner::Anyone, rule: Rule::AlreadyExists },
    Row { methods: &["PATCH", "PUT"], resource: [ANY, ANY, ""], owner: Owner::Anyone, rule: Rule::Unchanged },
    Row { methods: &["PATCH", "PUT"], resource: [ANY, ANY, "status"], owner: Owner::Anyone, rule: Rule::Unchanged },
];

impl Row {
    /// The row for a request in this node's name, or for a review.
    pub fn of(method: &Method, info: &RequestInfo, node: &str) -> Option<&'static Self> {
        let target = target_of(info)?;
        NODE_TABLE.iter().find(|row| {
            // Any other Lease is someone's leader election, which must not be faked.
            (row.resource != LEASES || target.namespace == NODE_LEASES)
                && row.fits(method, target, node, &|| true)
        })
    }

    /// The row for any other request with a token. `is_local` says whether the pod that it names is this node's.
    pub fn of_pod(
        method: &Method,
        target: &Target,
        node: &str,
        is_local: &dyn Fn() -> bool,
    ) -> Option<&'static Self> {
        // A node's heartbeat is no pod's to keep.
        let is_heartbeat = target.resource.plural == LEASES[1] && target.namespace == NODE_LEASES;
        POD_TABLE
            .iter()
            .find(|row| !is_heartbeat && row.fits(method, target, node, is_local))
    }

    fn fits(
        &self,
        method: &Method,
        target: &Target,
        node: &str,
        is_local: &dyn Fn() -> bool,
    ) -> bool {
        let [group, plural, subresource] = self.resource;
        self.methods.contains(&method.as_str())
            && (plural == ANY || target.resource.is(group, plural))
            && target.subresource == subresource
            && match self.owner {
                Owner::Node => target.name == node,
                Owner::NewNode | Owner::Nobody => target.name.is_empty(),
                Owner::Pod => is_local(),
                Owner::Anyone => self.rule != Rule::AlreadyExists || target.name.is_empty(),
            }
    }

    pub fn is_heartbeat(&self) -> bool {
        self.resource == LEASES || self.rule == Rule::StoredNode
    }

    pub fn renews_lease(&self) -> bool {
        self.resource == LEASES && self.methods == ["PUT"]
    }
}

pub fn target_of(info: &RequestInfo) -> Option<&Target> {
    match info {
        RequestInfo::Write(write) => Some(&write.target),
        RequestInfo::Get(Get {
            subject: Subject::Object(target),
            ..
        }) => Some(target),
        _ => None,
    }
}

/// The name of the object in a request's body, which is JSON or protobuf.
pub fn name_in(body: &[u8]) -> Option<String> {
    // From the generated.proto of any object, and of its ObjectMeta.
    const METADATA: u64 = 1;
    const NAME: u64 = 1;
    let Some(envelope) = body.strip_prefix(MAGIC) else {
        return Some(Object::parse(body).ok()?.metadata.name.into());
    };
    let metadata = values(raw_object(envelope)?, METADATA)?.concat();
    String::from_utf8(values(&metadata, NAME)?.pop()?.into()).ok()
}

/// A Lease for kubelet to renew. Its version makes the first renewal online a conflict, after which
/// kubelet reads the real one.
pub fn lease(node: &str) -> String {
    serde_json::json!({
        "kind": "Lease", "apiVersion": "coordination.k8s.io/v1",
        "metadata": {"name": node, "namespace": NODE_LEASES, "resourceVersion": "1"},
        "spec": {"holderIdentity": node, "leaseDurationSeconds": 40},
    })
    .to_string()
}

#[cfg(test)]
mod tests {
    use super::Rule::*;
    use super::*;

    #[test]
    fn only_these_requests_of_the_node_have_an_offline_rule() {
        for (request, rule) in [
            ("POST /nodes", Some(AlreadyExists)),
            ("PATCH /nodes/edge-1/status", Some(StoredNode)),
            ("PUT /nodes/edge-1/status", Some(StoredNode)),
            ("PATCH /nodes/edge-2/status", None),
            ("PATCH /nodes/edge-1", None),
            ("PUT /csinodes/edge-1", Some(Journaled)),
            ("PUT /csinodes/edge-2", None),
            ("DELETE /csinodes/edge-1", None),
            ("GET /kube-node-lease/leases/edge-1", Some(InventedLease)),
            ("POST /kube-node-lease/leases", Some(Echo)),
            ("PUT /kube-node-lease/leases/edge-1?timeout=10s", Some(Echo)),
            ("PUT /kube-node-lease/leases/edge-2", None),
            ("DELETE /kube-node-lease/leases/edge-1", None),
            ("PUT /kube-system/leases/edge-1", None),
            ("PATCH /a/pods/b/status", Some(LocalStatus)),
            ("PATCH /a/pods/b", None),
            ("POST /a/serviceaccounts/b/token", Some(LastToken)),
            ("POST /a/events", Some(Event)),
            ("PATCH /a/events/b", Some(Event)),
            ("DELETE /a/events/b", None),
        ] {
            let (method, path) = request.split_once(' ').unwrap();
            let base = match path {
                _ if path.starts_with("/nodes") => "/api/v1",
                _ if path.starts_with("/csinodes") => "/apis/storage.k8s.io/v1",
                _ if path.contains("/leases") => "/apis/coordination.k8s.io/v1/namespaces",
                _ => "/api/v1/namespaces",
            };
            let builder = hyper::Request::builder().method(method);
            let built = builder.uri([base, path].concat()).body(());
            let (head, ()) = built.unwrap().into_parts();
            let row = Row::of(&head.method, &RequestInfo::parse(&head), "edge-1");
            assert_eq!(row.map(|row| row.rule), rule, "{request}");
        }
    }

    #[test]
    fn only_these_requests_of_a_pod_have_an_offline_rule() {
        const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";
        for (method, base, path, rule) in [
            ("POST", "/apis/a.test/v1", "/tiers", Some(AlreadyExists)),
            ("POST", "/apis/a.test/v1", "/tiers/a", None),
            ("PUT", "/apis/a.test/v1", "/tiers/a", Some(Unchanged)),
            (
                "PATCH",
                "/apis/a.test/v1",
                "/tiers/a/status",
                Some(Unchanged),
            ),
            ("PUT", "/apis/a.test/v1", "/tiers/a/scale", None),
            ("DELETE", "/apis/a.test/v1", "/tiers/a", None),
            ("PUT", "/api/v1", "/nodes/edge-1/status", Some(Journaled)),
            ("PATCH", "/api/v1", "/nodes/edge-2/status", Some(Unchanged)),
            (
                "PATCH",
                "/api/v1/namespaces",
                "/a/pods/here/status",
                Some(Journaled),
            ),
            (
                "PATCH",
                "/api/v1/namespaces",
                "/a/pods/elsewhere/status",
                Some(Unchanged),
            ),
            ("POST", "/api/v1/namespaces", "/a/pods/here/eviction", None),
            (
                "POST",
                "/api/v1/namespaces",
                "/a/serviceaccounts/b/token",
                Some(LastToken),
            ),
            ("POST", "/api/v1/namespaces", "/a/events", Some(Event)),
            ("GET", LEASES, "/a/leases/b", Some(LocalLease)),
            ("PUT", LEASES, "/a/leases/b", Some(LocalLease)),
            ("PUT", LEASES, "/kube-node-lease/leases/edge-1", None),
        ] {
            let built = hyper::Request::builder()
                .method(method)
                .uri([base, path].concat());
            let (head, ()) = built.body(()).unwrap().into_parts();
            let info = RequestInfo::parse(&head);
            let target = target_of(&info).unwrap();
            let row = Row::of_pod(&head.method, target, "edge-1", &|| target.name == "here");
            assert_eq!(row.map(|row| row.rule), rule, "{method} {path}");
        }
    }

    #[test]
    fn a_longer_name_is_another_name() {
        for (body, expected) in [
            (&b"k8s\0\x12\x0a\x0a\x08\x0a\x06edge-1"[..], true),
            (b"k8s\0\x12\x0b\x0a\x09\x0a\x07edge-10", false),
            (br#"{"metadata":{"name":"edge-1"}}"#, true),
            (br#"{"metadata":{"name":"edge-10"}}"#, false),
        ] {
            assert_eq!(name_in(body).unwrap() == "edge-1", expected);
        }
    }
}
