//! A node's life in a few seconds: changes, deletes, token refreshes, offline writes and their
//! replay, a relist and a compaction.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use super::history::History;
use super::seed;
use super::trace::{Step, Tracer};
use crate::harness::agent::authority_in;
use crate::harness::cluster::Cluster;
use crate::harness::objects::{after, noise, secret};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::{request_token, token_in};

const ROUNDS: usize = 60;
/// The Node's annotation that kubelet counts up offline.
pub const JOURNALED: &str = "journaled";

pub struct Recording {
    pub site: Site,
    pub steps: Vec<Step>,
    /// The pod that stays, and mounts the Secret.
    pub anchor: Value,
    /// Its tokens, in order.
    pub tokens: Vec<String>,
    /// The node's CA.
    pub authority: String,
    /// The pods and the Secret, which a boot needs, and then the Services and the ConfigMaps.
    pub lists: [History; 4],
}

pub static RECORDING: LazyLock<Recording> = LazyLock::new(record);

struct Cloud<'a> {
    site: &'a Site,
    lists: [History; 4],
    rng: Rng,
}

impl Cloud<'_> {
    fn change(&mut self, round: usize) {
        let (site, name) = (self.site, format!("n{}", self.rng.u8(..5)));
        let (resource, kind) = (self.rng.usize(..4), self.rng.u8(..3));
        let path = site.path(&format!(
            "{}/{name}",
            ["pods", "secrets", "services", "configmaps"][resource]
        ));
        let note = json!({"metadata": {"annotations": {"round": round.to_string()}}});
        match (resource, site.admin.answers(&path)) {
            (1, _) => drop(
                site.admin
                    .put(
                        &site.path("secrets/db"),
                        &secret("db", &noise(self.rng.usize(1..30_000))),
                    )
                    .ok(),
            ),
            (_, true) if kind == 0 => drop(
                site.admin
                    .delete(&format!("{path}?gracePeriodSeconds=0"))
                    .ok(),
            ),
            (3, _) => drop(site.set(&name, &noise(self.rng.usize(1..20_000)))),
            (_, true) => drop(site.admin.patch(&path, &note).ok()),
            (0, false) => drop(site.add_pod(&name, json!({}))),
            (_, false) => self.add_service(&name, ""),
        }
        self.catch_up();
    }

    fn add_service(&self, name: &str, note: &str) {
        let metadata = json!({"name": name, "annotations": {"note": note}});
        let service = json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}});
        self.site.create("services", &service);
    }

    fn catch_up(&mut self) {
        for list in &mut self.lists {
            list.catch_up(&self.site.admin);
        }
    }

    /// A list of the latest state has the agent catch up, or list again.
    fn read_all(&self) {
        for list in self.lists.iter().rev() {
            eventually("it is listed", || self.site.local.answers(&list.path));
        }
    }
}

fn record() -> Recording {
    let mut site = Site::prepare(Cluster::start(&[]));
    site.grant(&site.user());
    site.create("secrets", &secret("db", ""));
    let volumes = json!([
        {"name": "s", "secret": {"secretName": "db"}},
        {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}},
    ]);
    let anchor = site.add_pod("anchor", json!({"volumes": volumes}));
    site.agent.flag("--cache-size", "1MiB");
    site.agent.flag("--flush-interval", "50ms");
    site.agent.flag("--log-level", "debug");
    let tracer = Tracer::attach(&mut site.agent);
    let mut site = site.started();

    let paths = [
        site.pods(),
        site.only("secrets", "db"),
        "/api/v1/services".into(),
        site.path("configmaps"),
    ];
    let mut cloud = Cloud {
        site: &site,
        lists: paths.map(|path| History::begin(&site.admin, path)),
        rng: Rng::with_seed(seed()),
    };
    cloud.read_all();
    let (mut tokens, mut watches) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        if round == ROUNDS / 2 {
            site.local.get(&site.node()).ok();
            site.cut();
            for extra in 0..12 {
                cloud.change(ROUNDS + extra);
                let patch = json!({"metadata": {"annotations": {JOURNALED: extra.to_string()}}});
                let kubelet = site.local.with("user-agent", "kubelet");
                kubelet
                    .patch(&format!("{}/status", site.node()), &patch)
                    .ok();
            }
            // This ends the server's history, so the agent has to list again.
            site.cluster.stop();
            site.cluster.resume();
            cloud.catch_up();
            site.heal();
        }
        if round % (ROUNDS / 2) == 0 {
            let watch = |list: &History| {
                site.local
                    .watch(&list.path, &after(&site.local.get(&list.path).ok()))
            };
            cloud.read_all();
            watches.extend(cloud.lists[..2].iter().map(watch));
        }
        cloud.change(round);
        if round % 3 == 0 {
            cloud.read_all();
        }
        if round % 7 == 0 {
            tokens.push(token_in(&request_token(&site, &anchor, "")).into());
        }
        // Services are kept even beyond the quota, and a file that outgrows it is compacted.
        match round {
            40..45 => cloud.add_service(&format!("large-{round}"), &noise(150_000)),
            45..50 => drop(
                site.admin
                    .delete(&site.path(&format!("services/large-{}", round - 5)))
                    .ok(),
            ),
            _ => {}
        }
        cloud.catch_up();
    }
    cloud.read_all();
    let lists = cloud.lists;
    let steps = tracer.finish(&mut site.agent);
    assert!(
        site.agent.log().contains("compacted"),
        "nothing was compacted"
    );
    site.link.reset();
    Recording {
        steps,
        authority: authority_in(&site.agent.root),
        site,
        anchor,
        tokens,
        lists,
    }
}
