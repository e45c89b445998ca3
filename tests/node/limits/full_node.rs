//! A node with all the pods that kubelet allows, and the clients that must not notice a greedy one.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::http::{Client, query};
use crate::harness::objects::{after, items, name, noise, secret};
use crate::harness::site::Site;
use crate::harness::watch::Watch;

pub const PODS: usize = 110;
pub const WATCHES: usize = 500;
const SERVICES: &str = "/api/v1/services";
/// kubelet gives up on a heartbeat after this.
const DEADLINE: Duration = Duration::from_secs(10);

pub struct FullNode<'a> {
    site: &'a Site,
    lease: String,
    pods: Watch,
    /// kubelet's, one for each Secret.
    secrets: Vec<Watch>,
    _services: Watch,
    /// A pod that asks for little.
    modest: Client,
    modest_watch: Watch,
    turn: usize,
    pub slowest: Duration,
    /// Of the answers that the agent gives kubelet without the server.
    pub kubelets_slowest: Duration,
}

fn secret_name(index: usize) -> String {
    format!("secret-{index}")
}

impl<'a> FullNode<'a> {
    pub fn new(site: &'a Site) -> Self {
        for index in 0..WATCHES {
            site.create("secrets", &secret(&secret_name(index), &noise(1000)));
        }
        for pod in 0..PODS {
            let volumes = (pod..WATCHES).step_by(PODS).map(secret_name);
            let volumes = volumes.map(|name| json!({"name": name, "secret": {"secretName": name}}));
            let spec = json!({"volumes": Vec::from_iter(volumes)});
            site.add_pod(&format!("pod-{pod}"), spec);
        }
        site.await_right(&site.only("secrets", &secret_name(PODS - 1)));
        site.set("modest", "");
        site.grant(&site.add_account("modest"));
        let modest = site.agent.pod_client().bearer(&site.token("modest"));
        modest.get(&site.path("serviceaccounts")).ok();
        modest.get(&site.path("serviceaccounts/modest")).ok();

        let follow =
            |client: &Client, path: &str| client.watch(path, &after(&client.get(path).ok()));
        let secrets = (0..WATCHES).map(|index| site.only("secrets", &secret_name(index)));
        Self {
            site,
            lease: site.add_lease(),
            pods: follow(&site.local, &site.pods()),
            secrets: secrets.map(|path| follow(&site.local, &path)).collect(),
            _services: follow(&site.local, SERVICES),
            modest_watch: follow(&modest, &site.only("configmaps", "modest")),
            modest,
            turn: 0,
            slowest: Duration::ZERO,
            kubelets_slowest: Duration::ZERO,
        }
    }

    /// Does once each thing that kubelet and the modest pod must be able to do at any time.
    pub fn work(&mut self) {
        let site = self.site;
        self.turn += 1;
        let (turn, mut began) = (self.turn, Instant::now());
        let mut lap = |what: &str| {
            let took = std::mem::replace(&mut began, Instant::now()).elapsed();
            assert!(took < DEADLINE, "{what} took {took:?}");
            self.slowest = self.slowest.max(took);
            took
        };
        let mark = json!({"metadata": {"labels": {"turn": turn.to_string()}}});

        for list in [site.only("secrets", &secret_name(0)), SERVICES.into()] {
            site.local.get(&query(&list, "resourceVersion=0")).ok();
            self.kubelets_slowest = self.kubelets_slowest.max(lap("a stored list"));
        }

        let renewed = site.local.patch(&self.lease, &mark).ok();
        assert_eq!(renewed, site.admin.get(&self.lease).ok());
        lap("the heartbeat");

        let pod = format!("pods/pod-{}", turn % PODS);
        let changed = site.admin.patch(&site.path(&pod), &mark).ok();
        assert_eq!(self.pods.expect("MODIFIED", name(&changed)), changed);
        lap("a pod's change");

        let secret = secret_name(turn % WATCHES);
        let changed = site
            .admin
            .patch(&site.path(&format!("secrets/{secret}")), &mark);
        let shown = self.secrets[turn % WATCHES].expect("MODIFIED", &secret);
        assert_eq!(shown, changed.ok());
        lap("a Secret's change");

        let changed = site.set("modest", &turn.to_string());
        assert_eq!(self.modest_watch.expect("MODIFIED", "modest"), changed);
        assert_eq!(
            self.modest.get(&site.path("configmaps/modest")).ok(),
            changed
        );
        lap("the modest pod's watch and get");
    }

    /// Returns a check that all which these clients have read is served as the cloud has it.
    pub fn finish(self) -> impl Fn(&Site) + use<> {
        let modest = self.modest;
        move |site| {
            let secrets = (0..WATCHES).map(|index| site.only("secrets", &secret_name(index)));
            for path in secrets.chain([site.pods(), SERVICES.into()]) {
                let [stored, cloud] = [&site.local, &site.admin].map(|from| from.get(&path).ok());
                assert_eq!(items(&stored), items(&cloud), "{path}");
            }
            modest.get(&site.path("serviceaccounts")).ok();
            modest.get(&site.path("serviceaccounts/modest")).ok();
        }
    }
}
