//! A warm node behind a front: what its clients read, and what they must go on getting.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};

use crate::front::Front;
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, JSON, PROTOBUF, Reply, query};
use crate::harness::link::Shape;
use crate::harness::objects::{after, lease, name, named, secret};
use crate::harness::reflector::kubelets_services;
use crate::harness::site::{LEASES, Site};
use crate::harness::wait::{PATIENCE, eventually};
use crate::harness::watch::Watch;
use crate::operator;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{self, SERVICES, SLICES, add_service, add_slice};

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

struct Read {
    client: Client,
    path: String,
    answer: Value,
}

pub struct Node {
    pub site: Site,
    pub front: Front,
    /// The user of the pods' own reads.
    pub account: String,
    kubelet: Client,
    pods: Vec<Value>,
    /// What no pod starts without, and the rest.
    boot: Vec<Read>,
    others: Vec<Read>,
    holdings: BTreeSet<String>,
}

impl Node {
    pub fn warm(cluster: Arc<Cluster>, seed: u64) -> Self {
        let mut site = services::prepare(cluster);
        let front = Front::before(&mut site, seed);
        site.link.shape(Some(Shape::MOBILE));
        let site = site.started();
        site.set("settings", "1");
        site.set("kube-root-ca.crt", "");
        site.create("secrets", &secret("password", "1"));
        add_service(&site, json!({"name": "web"}), json!({}));
        add_slice(&site, "web", json!([{"addresses": ["10.0.0.5"]}]));
        let volumes = json!([
            {"name": "a", "configMap": {"name": "settings"}},
            {"name": "b", "secret": {"secretName": "password"}},
        ]);
        site.add_pod("db", json!({"volumes": volumes}));
        let pods = ["web", "worker"].map(|name| add_pod_with_tokens(&site, name));
        site.await_right(&site.only("secrets", "password"));
        let created = json!({"metadata": {"name": site.name}, "spec": {"drivers": []}});
        site.local.post(CSI_NODES, &created).ok();
        site.add_lease();
        let account = site.add_account("app");
        site.grant(&account);

        let kubelet = site.local.with("accept", &format!("{PROTOBUF},{JSON}"));
        let kubelet = kubelet.with("user-agent", "kubelet/v1.34.3");
        let (app, proxy) = (
            site.local.bearer(&site.token("app")),
            services::reader(&site, "kube-proxy"),
        );
        let lists = [
            format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name),
            kubelets_services(),
            "/apis/storage.k8s.io/v1/csidrivers".into(),
            "/apis/node.k8s.io/v1/runtimeclasses".into(),
            site.pods(),
            site.only("configmaps", "settings"),
            site.only("configmaps", "kube-root-ca.crt"),
            site.only("secrets", "password"),
        ];
        let csi_node = format!("{CSI_NODES}/{}", site.name);
        let gets = [
            query(&site.node(), "timeout=10s"),
            query(&csi_node, "resourceVersion=0"),
            csi_node,
            site.path("pods/web"),
        ];
        let lists = lists.map(|path| query(&path, "limit=500&resourceVersion=0"));
        let boot = lists.into_iter().chain(gets).map(|path| (&kubelet, path));
        let others = [
            (&proxy, query(SERVICES, "resourceVersion=0")),
            (&proxy, query(SLICES, "resourceVersion=0")),
            (&app, site.path("configmaps")),
            (&app, site.path("secrets?resourceVersion=0")),
            (&app, site.path("serviceaccounts/app")),
            (&app, "/api/v1".into()),
            (&site.local, "/version".into()),
        ];
        let read = |(client, path): (&Client, String)| Read {
            client: client.clone(),
            answer: Value::Null,
            path,
        };
        let mut node = Self {
            boot: boot.map(read).collect(),
            others: others.map(read).into(),
            pods: pods.into(),
            holdings: BTreeSet::new(),
            kubelet,
            account,
            front,
            site,
        };
        node.learn();
        node.flush();
        node.start_kubelet();
        node.holdings = node.holdings();
        node
    }

    /// Reads everything, until it is what the server holds.
    pub fn learn(&mut self) {
        at_once(self.boot.iter_mut().chain(&mut self.others), |read| {
            eventually(&format!("{} is current", read.path), || {
                let admin = self.site.admin.get(&read.path);
                read.answer = gist(&self.site, admin);
                let reply = read.client.get(&read.path);
                reply.status == 200 && gist(&self.site, reply) == read.answer
            });
        });
    }

    /// What pods do not need may take a minute to reach flash. A clean stop puts it there.
    pub fn flush(&mut self) {
        assert!(self.site.agent.terminate().success());
        self.reboot();
    }

    /// The agent is killed, and kubelet is still to start.
    pub fn reboot(&mut self) {
        self.site.agent.start();
        self.site.agent.await_link("up", PATIENCE);
    }

    /// All that kubelet asks before its pods run. Returns their tokens.
    pub fn start_kubelet(&self) -> Vec<String> {
        let Self { site, kubelet, .. } = self;
        // Pods start whatever becomes of these two, as long as kubelet is told nothing untrue.
        let registered = kubelet.post("/api/v1/nodes", &named(&site.name)).status;
        assert!(
            matches!(registered, 403 | 409 | 429 | 500..),
            "{registered}"
        );
        let own_lease = format!("{LEASES}/{}?timeout=10s", site.name);
        let renewed = kubelet.put(&own_lease, &lease(&site.name, &site.name));
        assert_ne!(renewed.status, 404);
        at_once(&self.boot, |read| {
            self.expect(read, read.client.get(&read.path))
        });
        let asked = self.pods.iter().flat_map(|pod| [(pod, ""), (pod, "vault")]);
        let token = |(pod, audience)| {
            let token = token_in(&request_token(site, pod, audience)).to_owned();
            assert!(token.starts_with("ey"), "{} got {token}", name(pod));
            token
        };
        asked.map(token).collect()
    }

    /// kubelet's watches of its pods and of their Secret.
    pub fn watches(&self) -> [Watch; 2] {
        [self.site.pods(), self.site.only("secrets", "password")].map(|path| {
            let list = self.kubelet.get(&query(&path, "resourceVersion=0")).ok();
            self.kubelet.watch(&path, &after(&list))
        })
    }

    /// The other clients read. With `denied`, a 403 may have suspended their answers, and then they
    /// get that or the server's present refusal.
    pub fn read_others(&self, denied: bool) {
        at_once(&self.others, |read| {
            let reply = read.client.get(&read.path);
            if !(denied && matches!(reply.status, 403 | 429 | 500..)) {
                self.expect(read, reply);
            }
        });
    }

    /// What was stored when the node was warm, and is no longer.
    pub fn losses(&self) -> BTreeSet<String> {
        &self.holdings - &self.holdings()
    }

    fn holdings(&self) -> BTreeSet<String> {
        let entries = operator::json(&self.site, "cache");
        // A get needs no record of its own once a list holds its object.
        let is_data = |entry: &&Value| {
            let in_a_list = entry["resource"] == "pods" || entry["resource"] == "nodes";
            entry["objects"] != 0 && !(entry["kind"] == "get" && in_a_list)
        };
        let fields = ["identity", "kind", "resource", "name", "fieldSelector"];
        let label = |entry: &Value| fields.map(|key| entry[key].as_str().unwrap()).join(" ");
        let entries = entries.as_array().unwrap().iter();
        entries.filter(is_data).map(label).collect()
    }

    #[track_caller]
    fn expect(&self, read: &Read, reply: Reply) {
        assert_eq!(gist(&self.site, reply), read.answer, "{}", read.path);
    }
}

/// As informers start: none waits out another's round trip.
fn at_once<T: Send>(reads: impl IntoIterator<Item = T>, ask: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for read in reads {
            scope.spawn(|| ask(read));
        }
    });
}

/// The site's own objects in a reply, less what changes by itself.
#[track_caller]
fn gist(site: &Site, reply: Reply) -> Value {
    let body = reply.ok();
    let brief = |object: &Value| json!([name(object), object["metadata"]["uid"], object["data"]]);
    let is_own =
        |object: &&Value| object["metadata"]["namespace"] == site.name || name(object) == site.name;
    match body["items"].as_array() {
        Some(items) => items.iter().filter(is_own).map(brief).collect(),
        None if body["metadata"].is_object() => brief(&body),
        None => body,
    }
}
