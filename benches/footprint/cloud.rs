//! The objects in a lab's cluster, and the changes to them.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::Request;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::harness::http::JSON;
use crate::harness::lab::Lab;
use crate::harness::multiplexed::Multiplexed;
use crate::harness::objects::{config_map, lease, named, noise, secret, version};
use crate::harness::pki::Authority;
use crate::harness::reflector::Program;
use crate::harness::site::LEASES;
use crate::rig::{finish, runtime_in};

pub const NODE: &str = "edge-1";
pub const PODS: usize = 50;
pub const REFERENCE_SERVICES: usize = 1000;
pub const LARGE_SERVICES: usize = 10_000;
pub const CORE: &str = "/api/v1/namespaces/default";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
pub const SERVER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(10, 77, 0, 1), 6443));
const READ: &[&str] = &["get", "list", "watch"];

/// A method, a path and a body.
pub type Write = (&'static str, String, Value);

pub struct Cloud {
    /// Its tasks are on the server's side of the link.
    pub runtime: Runtime,
    authority: Authority,
    admin: Arc<Multiplexed>,
    pub services: usize,
}

impl Cloud {
    /// With the Services and their EndpointSlices, and the rights to read them.
    pub fn new(lab: &Lab, services: usize) -> Self {
        let pki = lab.dir.join("pki");
        let authority = Authority::at(pki.join("ca.crt"), pki.join("ca.key"));
        let admin = authority.issue("/O=system:masters/CN=admin").client_tls();
        let mut cloud = Self {
            runtime: runtime_in(lab, "cloud"),
            authority,
            admin: Arc::new(Multiplexed::new(SERVER, Some(admin))),
            services: 0,
        };
        let read = ["configmaps", "endpoints", "endpointslices"];
        cloud.allow("system:nodes", READ, &read);
        let read = [
            "services",
            "endpointslices",
            "servicecidrs",
            "nodes",
            "namespaces",
        ];
        cloud.allow("system:serviceaccounts:default", READ, &read);
        cloud.grow_to(services);
        cloud
    }

    pub fn grow_to(&mut self, services: usize) {
        self.write_all((self.services..services).flat_map(|index| {
            [
                ("POST", format!("{CORE}/services"), service(index)),
                ("POST", SLICES.into(), slice(index)),
            ]
        }));
        self.services = self.services.max(services);
    }

    pub fn allow(&self, group: &str, verbs: &[&str], resources: &[&str]) {
        let name = format!("bench:{group}:{}", verbs.join("-"));
        let (mut role, mut binding) = (named(&name), named(&name));
        role["rules"] = json!([{"apiGroups": ["*"], "resources": resources, "verbs": verbs}]);
        binding["roleRef"] = json!({"kind": "ClusterRole", "name": name});
        binding["subjects"] = json!([{"kind": "Group", "name": group}]);
        self.write(("POST", format!("{RBAC}/clusterroles"), role));
        self.write(("POST", format!("{RBAC}/clusterrolebindings"), binding));
    }

    /// As kubelet would.
    pub fn register(&self) {
        let node = self.write(("POST", "/api/v1/nodes".into(), named(NODE)));
        let mut lease = lease(NODE, NODE);
        lease["metadata"]["ownerReferences"] = json!([
            {"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": node["metadata"]["uid"]},
        ]);
        lease["spec"]["renewTime"] = json!("2020-01-01T00:00:00.000000Z");
        self.write(("POST", LEASES.into(), lease));
    }

    /// Each mounts a ConfigMap and a Secret of its own name. `adapt` may change its spec.
    pub fn add_pods(&self, count: usize, adapt: impl Fn(&mut Value)) -> Vec<Value> {
        let writes = pod_names(count).flat_map(|name| pod_writes(&name, &adapt));
        let mut made = self.write_all(writes);
        made.retain(|object| object["kind"] == "Pod");
        made
    }

    /// Of a new service account.
    pub fn token(&self, account: &str) -> String {
        let accounts = format!("{CORE}/serviceaccounts");
        self.write(("POST", accounts.clone(), named(account)));
        let request = json!({"spec": {"expirationSeconds": 86_400}});
        let reply = self.write(("POST", format!("{accounts}/{account}/token"), request));
        reply["status"]["token"].as_str().unwrap().into()
    }

    /// The node itself, with no agent in between.
    pub fn direct(&self) -> Arc<Program> {
        let subject = format!("/O=system:nodes/CN=system:node:{NODE}");
        let tls = self.authority.issue(&subject).client_tls();
        Arc::new(Program {
            name: "kubelet",
            token: None,
            client: Multiplexed::new(SERVER, Some(tls)),
        })
    }

    /// Each moves one endpoint. They go through all slices in a scattered order.
    pub fn slice_updates(&self) -> impl Iterator<Item = Write> + Send + use<> {
        let services = self.services;
        (0..).map(move |count| {
            let path = format!("{SLICES}/service-{}", count * 7919 % services);
            let change =
                json!([{"op": "replace", "path": "/endpoints/0", "value": endpoint(count)}]);
            ("PATCH", path, change)
        })
    }

    pub fn write(&self, write: Write) -> Value {
        finish(&self.runtime, send(self.admin.clone(), write))
    }

    pub fn write_all(&self, writes: impl Iterator<Item = Write>) -> Vec<Value> {
        let sends: Vec<_> = writes
            .map(|write| send(self.admin.clone(), write))
            .collect();
        finish(&self.runtime, stream::iter(sends).buffered(16).collect())
    }

    /// Makes the writes at an even pace, and gives the versions that they made, and when.
    pub fn pace<I: Iterator<Item = Write> + Send + 'static>(
        &self,
        per_second: f64,
        writes: I,
    ) -> impl Future<Output = Vec<(u64, Instant)>> + Send + use<I> {
        let admin = self.admin.clone();
        async move {
            let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / per_second));
            let mut versions = Vec::new();
            for write in writes {
                ticks.tick().await;
                let written = send(admin.clone(), write).await;
                versions.push((version(&written), Instant::now()));
            }
            versions
        }
    }
}

pub fn pod_names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|index| format!("pod-{index}"))
}

/// A ConfigMap, a Secret, and the pod that mounts them.
pub fn pod_writes(name: &str, adapt: impl Fn(&mut Value)) -> [Write; 3] {
    let mut pod = named(name);
    pod["spec"] = json!({
        "nodeName": NODE,
        "containers": [{"name": "main", "image": "localhost/busybox:lab", "volumeMounts": [
            {"name": "config", "mountPath": "/config"},
            {"name": "secret", "mountPath": "/secret"},
        ]}],
        "volumes": [
            {"name": "config", "configMap": {"name": name}},
            {"name": "secret", "secret": {"secretName": name}},
        ],
    });
    adapt(&mut pod["spec"]);
    [
        (
            "POST",
            format!("{CORE}/configmaps"),
            config_map(name, &noise(1024)),
        ),
        (
            "POST",
            format!("{CORE}/secrets"),
            secret(name, &noise(1024)),
        ),
        ("POST", format!("{CORE}/pods"), pod),
    ]
}

pub fn pod_updates() -> impl Iterator<Item = Write> + Send {
    (0..).map(|count: usize| {
        let change = json!({"metadata": {"annotations": {"update": count.to_string()}}});
        ("PATCH", format!("{CORE}/pods/pod-{}", count % PODS), change)
    })
}

async fn send(admin: Arc<Multiplexed>, (method, path, body): Write) -> Value {
    let kind = match (method, body.is_array()) {
        ("PATCH", true) => "application/json-patch+json",
        ("PATCH", false) => "application/strategic-merge-patch+json",
        _ => JSON,
    };
    let request = Request::builder().method(method).uri(&path);
    let request = request
        .header("content-type", kind)
        .header("user-agent", "bench");
    let request = request.body(Bytes::from(body.to_string())).unwrap();
    let response = admin.send(request).await.unwrap();
    let status = response.status();
    let reply = response.collect().await.unwrap().to_bytes();
    assert!(status.is_success(), "{method} {path}: {reply:?}");
    serde_json::from_slice(&reply).unwrap()
}

pub fn service(index: usize) -> Value {
    let mut service = named(&format!("service-{index}"));
    service["spec"] = json!({
        "clusterIP": format!("10.96.{}.{}", 1 + index / 250, 1 + index % 250),
        "ports": [{"name": "http", "port": 80, "targetPort": 8080}],
    });
    service
}

pub fn slice(index: usize) -> Value {
    let name = format!("service-{index}");
    json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "endpoints": [endpoint(index), endpoint(index), endpoint(index)],
        "ports": [{"name": "http", "port": 8080}],
    })
}

pub fn endpoint(index: usize) -> Value {
    let hex = |digits: usize| String::from_iter((0..digits).map(|_| fastrand::digit(16)));
    json!({
        "addresses": [format!("10.245.{}.{}", fastrand::u8(..), fastrand::u8(1..255))],
        "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": format!("node-{}", fastrand::u16(..2000)),
        "targetRef": {
            "kind": "Pod",
            "namespace": "default",
            "name": format!("service-{index}-{}", hex(5)),
            "uid": ([8, 4, 4, 4, 12].map(hex).join("-")),
        },
    })
}
