//! Which of the node's requests are housekeeping. Pure.

use hyper::Method;

use crate::api::object::Object;
use crate::api::path::Target;
use crate::api::protobuf::wire::{MAGIC, values};
use crate::api::request::{Get, RequestInfo, Subject};

const LEASES: &str = "kube-node-lease";

#[derive(Debug, PartialEq, Eq)]
pub enum Chore {
    Register,
    ReadLease,
    CreateLease,
    RenewLease,
    NodeStatus,
    PodStatus {
        namespace: String,
        name: String,
    },
    Token {
        namespace: String,
        service_account: String,
    },
}

impl Chore {
    pub fn of(method: &Method, call: &RequestInfo, node: &str) -> Option<Self> {
        let Target {
            resource,
            namespace,
            name,
            subresource,
        } = match call {
            RequestInfo::Write(write) => &write.target,
            RequestInfo::Get(Get {
                subject: Subject::Object(target),
                ..
            }) => target,
            _ => return None,
        };
        // Any other Lease is someone's leader election, which must not be faked.
        let lease = resource.is("coordination.k8s.io", "leases") && namespace == LEASES;
        let core = |plural: &str| resource.is("", plural);
        Some(match (method.as_str(), subresource.as_str()) {
            ("GET", "") if lease && name == node => Self::ReadLease,
            ("PUT", "") if lease && name == node => Self::RenewLease,
            ("POST", "") if lease && name.is_empty() => Self::CreateLease,
            ("POST", "") if core("nodes") && name.is_empty() => Self::Register,
            ("PATCH" | "PUT", "status") if core("nodes") && name == node => Self::NodeStatus,
            ("PATCH" | "PUT", "status") if core("pods") => Self::PodStatus {
                namespace: namespace.clone(),
                name: name.clone(),
            },
            ("POST", "token") if core("serviceaccounts") => Self::Token {
                namespace: namespace.clone(),
                service_account: name.clone(),
            },
            _ => return None,
        })
    }

    pub fn is_heartbeat(&self) -> bool {
        matches!(
            self,
            Self::ReadLease | Self::CreateLease | Self::RenewLease | Self::NodeStatus
        )
    }
}

/// The name of the object in a request's body, which is JSON or protobuf.
pub fn name_in(body: &[u8]) -> Option<String> {
    // From the generated.proto of runtime.Unknown, of any object, and of its ObjectMeta.
    const RAW: u64 = 2;
    const METADATA: u64 = 1;
    const NAME: u64 = 1;
    let Some(envelope) = body.strip_prefix(MAGIC) else {
        return Some(Object::parse(body).ok()?.metadata.name.into());
    };
    let metadata = values(values(envelope, RAW)?.pop()?, METADATA)?.concat();
    String::from_utf8(values(&metadata, NAME)?.pop()?.into()).ok()
}

/// A Lease for kubelet to renew. Its version makes the first renewal online a conflict, after which
/// kubelet reads the real one.
pub fn lease(node: &str) -> String {
    serde_json::json!({
        "kind": "Lease", "apiVersion": "coordination.k8s.io/v1",
        "metadata": {"name": node, "namespace": LEASES, "resourceVersion": "1"},
        "spec": {"holderIdentity": node, "leaseDurationSeconds": 40},
    })
    .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chore(method: &str, uri: &str) -> Option<Chore> {
        let head = hyper::Request::builder()
            .method(method)
            .uri(uri)
            .body(())
            .unwrap()
            .into_parts()
            .0;
        Chore::of(&head.method, &RequestInfo::parse(&head), "edge-1")
    }

    #[test]
    fn only_the_nodes_own_heartbeats_are_chores() {
        let leases = "/apis/coordination.k8s.io/v1/namespaces";
        assert_eq!(
            chore(
                "PUT",
                &format!("{leases}/kube-node-lease/leases/edge-1?timeout=10s")
            ),
            Some(Chore::RenewLease)
        );
        assert_eq!(
            chore("PATCH", "/api/v1/nodes/edge-1/status"),
            Some(Chore::NodeStatus)
        );
        for (method, uri) in [
            ("PUT", format!("{leases}/kube-node-lease/leases/edge-2")),
            ("PUT", format!("{leases}/kube-system/leases/edge-1")),
            ("DELETE", format!("{leases}/kube-node-lease/leases/edge-1")),
            ("PATCH", "/api/v1/nodes/edge-2/status".into()),
            ("PATCH", "/api/v1/nodes/edge-1".into()),
            ("PATCH", "/api/v1/namespaces/a/pods/b".into()),
        ] {
            assert_eq!(chore(method, &uri), None, "{method} {uri}");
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
