//! Nodes that each run kubelet, kube-proxy and CoreDNS, behind an agent or without one.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::cluster::Cluster;
use crate::harness::http::trusting;

use crate::harness::multiplexed::{Multiplexed, RUNTIME};
use crate::harness::objects::{noise, secret};
use crate::harness::reflector::{self, Program, Reflector, SLICES};
use crate::harness::settings::setting;
use crate::harness::site::Site;

/// On each node, each with a Secret and a ConfigMap of its own.
pub fn pods() -> usize {
    setting("HOLDFAST_PODS", 5)
}

pub struct Fleet {
    /// Part of the name of each of its users.
    pub name: &'static str,
    pub reflectors: Vec<Arc<Reflector>>,
    pub silent_link: Arc<AtomicBool>,
    readers: JoinSet<()>,
    pub sites: Vec<Site>,
}

impl Fleet {
    /// Its objects exist, and nothing runs yet.
    pub fn prepare(cluster: &Arc<Cluster>, name: &'static str, size: usize) -> Self {
        let site = |index| {
            let site = Site::prepare_as(cluster.clone(), &format!("{name}-{index}"));
            for pod in (0..pods()).map(|pod| format!("pod-{pod}")) {
                site.create("secrets", &secret(&pod, &noise(1000)));
                site.set(&pod, &"key: value\n".repeat(100));
                let volumes = json!([
                    {"name": "a", "configMap": {"name": pod}},
                    {"name": "b", "secret": {"secretName": pod}},
                ]);
                site.add_pod(&pod, json!({"volumes": volumes}));
            }
            site
        };
        Self {
            name,
            sites: (0..size).map(site).collect(),
            reflectors: Vec::new(),
            silent_link: Arc::default(),
            readers: JoinSet::new(),
        }
    }

    pub fn start(&mut self, with_agents: bool, random: &mut fastrand::Rng) {
        let first = &self.sites[0];
        let authority = fs::read_to_string(&first.credential.authority).unwrap();
        let [proxy, dns] = ["kube-proxy", "coredns"].map(|account| {
            first.grant(&first.add_account(account));
            Some(first.token(account))
        });
        for site in &mut self.sites {
            if with_agents {
                site.agent.start();
            }
            for (name, token) in [
                ("kubelet", &None),
                ("kube-proxy", &proxy),
                ("coredns", &dns),
            ] {
                let tls = match token {
                    Some(_) => trusting(&authority),
                    None => site.credential.client_tls(),
                };
                let client = match with_agents {
                    true => Multiplexed::new(site.agent.proxy, None),
                    false => Multiplexed::new(site.link.address, Some(tls)),
                };
                let token = token.clone();
                let program = Arc::new(Program {
                    name,
                    token,
                    client,
                });
                for path in collections(site, name) {
                    let reflector = Arc::new(Reflector {
                        // So that no renewal is counted.
                        watch_seconds: 1800,
                        silent_link: self.silent_link.clone(),
                        ..Reflector::new(&program, &path)
                    });
                    let reading = reflector.clone().run(random.fork());
                    self.readers.spawn_on(reading, RUNTIME.handle());
                    self.reflectors.push(reflector);
                }
            }
        }
    }

    /// Whether all its readers watch, and those of EndpointSlices have seen this version.
    pub fn has_reached(&self, version: u64) -> bool {
        self.reflectors.iter().all(|reflector| {
            reflector.watching.load(Relaxed)
                && (!reflector.path.starts_with(SLICES)
                    || reflector.version.load(Relaxed) >= version)
        })
    }

    pub fn not_watching(&self) -> Vec<(&str, &str)> {
        let idle = (self.reflectors.iter()).filter(|reflector| !reflector.watching.load(Relaxed));
        idle.map(|it| (it.program.name, &*it.path)).collect()
    }

    pub fn bytes(&self) -> u64 {
        let links = self.sites.iter().map(|site| &site.link);
        links.map(|link| link.bytes_up() + link.bytes_down()).sum()
    }
}

fn collections(site: &Site, program: &str) -> Vec<String> {
    let mounted = (0..pods())
        .filter(|_| program == "kubelet")
        .flat_map(|pod| {
            ["secrets", "configmaps"].map(|kind| site.only(kind, &format!("pod-{pod}")))
        });
    let own = reflector::collections(program, &site.name).into_iter();
    own.chain(mounted).collect()
}
