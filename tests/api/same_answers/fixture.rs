//! A cluster whose objects have a short history and then stay as they are, and those who read it.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query, trusting};
use crate::harness::objects::{named, version};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::watch::Watch;
use crate::services::{SERVICES, SLICES, allow};

pub const NODE: &str = "edge";
/// The second begins as the first does, and sorts before it in a key.
pub const NAMESPACES: [&str; 2] = [NODE, "edge-b"];
pub const NAMES: [&str; 5] = ["a", "a-b", "ab", "b", "c"];
const DELETED: &str = "deleted";

pub struct Caller {
    pub name: &'static str,
    pub user: String,
    pub local: Client,
    pub direct: Client,
}

pub struct Kind {
    /// The path up to the namespace.
    pub root: &'static str,
    pub plural: &'static str,
    /// Of each write, in order.
    pub versions: Vec<u64>,
}

pub struct Fixture {
    pub site: Site,
    pub callers: Vec<Caller>,
    pub kinds: Vec<Kind>,
    /// The version of the last write.
    pub settled: u64,
    _watches: [Watch; 2],
}

impl Fixture {
    pub fn build(rng: &mut Rng) -> Self {
        // A compaction between two answers would make them differ.
        let cluster = Cluster::start(&["--etcd-compaction-interval=0"]);
        let site = Site::prepare_as(cluster, NODE);
        allow(&site, &site.user(), "", &["endpointslices"]);
        site.add_widgets();
        let (admin, other) = (&site.admin, NAMESPACES[1]);
        admin.post("/api/v1/namespaces", &named(other)).ok();
        let accounts = format!("/api/v1/namespaces/{other}/serviceaccounts");
        admin.post(&accounts, &named("default")).ok();
        let callers = callers(&site);
        let site = site.started();

        // From before the writes, so that the shared views have events to replay.
        let watches = [SERVICES, SLICES].map(|path| site.local.watch(path, "timeoutSeconds=86400"));
        let kinds = [
            ("/api/v1", "services"),
            ("/apis/discovery.k8s.io/v1", "endpointslices"),
            ("/api/v1", "configmaps"),
            ("/api/v1", "secrets"),
            ("/api/v1", "pods"),
            ("/apis/edge.test/v1", "widgets"),
        ]
        .map(|(root, plural)| Kind {
            root,
            plural,
            versions: populate(&site.admin, rng, root, plural),
        });
        let mut followed = vec![SERVICES.to_owned(), SLICES.to_owned(), site.pods()];
        for namespace in NAMESPACES {
            followed.extend(["configmaps", "secrets"].map(|plural| {
                format!("/api/v1/namespaces/{namespace}/{plural}?fieldSelector=metadata.name%3Da")
            }));
        }
        for path in &followed {
            site.await_right(path);
            let latest = site.direct.get(path).ok();
            eventually("the replica has caught up", || {
                let ours = site.local.get(&query(path, "resourceVersion=0"));
                ours.status == 200 && ours.ok()["items"] == latest["items"]
            });
        }
        Self {
            settled: *kinds[5].versions.last().unwrap(),
            site,
            callers,
            kinds: kinds.into(),
            _watches: watches,
        }
    }
}

fn callers(site: &Site) -> Vec<Caller> {
    let node = Caller {
        name: "the node",
        user: site.user(),
        local: site.local.clone(),
        direct: site.direct.clone(),
    };
    let authority = std::fs::read_to_string(&site.credential.authority).unwrap();
    let anonymous = Client::new(site.cluster.address, Some(trusting(&authority)));
    let accounts = ["operator", "tenant", "stranger"].map(|name| {
        let (user, token) = (site.add_account(name), site.token(name));
        Caller {
            name,
            user,
            local: site.local.bearer(&token),
            direct: anonymous.bearer(&token),
        }
    });
    site.grant(&accounts[0].user);
    let readable = ["services", "endpointslices", "configmaps", "widgets"];
    allow(site, &accounts[1].user, NODE, &readable);
    [node].into_iter().chain(accounts).collect()
}

/// Creates objects, relabels some and deletes one. Returns the versions of the writes.
fn populate(admin: &Client, rng: &mut Rng, root: &str, plural: &str) -> Vec<u64> {
    let mut versions = Vec::new();
    let merge = "application/merge-patch+json";
    for namespace in NAMESPACES {
        let path = format!("{root}/namespaces/{namespace}/{plural}");
        for (index, name) in [DELETED].into_iter().chain(NAMES).enumerate() {
            let mut object = content(plural, index);
            let mut labels = labels(rng);
            (labels.as_object_mut().unwrap()).retain(|_, value| !value.is_null());
            object["metadata"] = json!({"name": name, "labels": labels});
            versions.push(version(&admin.post(&path, &object).ok()));
        }
        let deleted = format!("{path}/{DELETED}?gracePeriodSeconds=0");
        admin.delete(&deleted).ok();
        for name in &NAMES[1..] {
            let metadata = json!({"labels": labels(rng), "annotations": {"changed": "<\u{e9}>"}});
            let change = json!({"metadata": metadata}).to_string();
            let changed = admin.send("PATCH", &format!("{path}/{name}"), merge, change.as_bytes());
            versions.push(version(&changed.ok()));
        }
    }
    versions
}

fn labels(rng: &mut Rng) -> Value {
    let values = [None, None, Some("1"), Some("2"), Some("z"), Some("")];
    let mut value = || rng.choice(values).unwrap();
    json!({"a": value(), "x.io/b": value(), "in": value()})
}

fn content(plural: &str, index: usize) -> Value {
    let ports = json!([{"port": 80}]);
    match (plural, index % 3) {
        ("services", 0) => json!({"spec": {"ports": ports}}),
        ("services", 1) => json!({"spec": {"clusterIP": "None"}}),
        ("services", _) => json!({"spec": {"type": "ExternalName", "externalName": "a.test"}}),
        ("endpointslices", _) => {
            json!({"addressType": "IPv4", "endpoints": [{"addresses": ["10.0.0.1"]}]})
        }
        ("configmaps" | "secrets", _) => json!({"data": {"value": "dGV4dA=="}}),
        ("pods", place) => json!({"spec": {
            "nodeName": if place == 0 { "elsewhere" } else { NODE },
            "automountServiceAccountToken": false,
            "containers": [{"name": "main", "image": "pause"}],
            "volumes": [
                {"name": "map", "configMap": {"name": "a"}},
                {"name": "secret", "secret": {"secretName": "a"}},
            ],
        }}),
        _ => json!({"apiVersion": "edge.test/v1", "kind": "Widget", "spec": {"items": [index]}}),
    }
}
