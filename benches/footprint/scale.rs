//! What one change or one lookup costs, at two sizes a factor of ten apart.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::cloud::{CORE, Cloud, NODE, SLICES, Write, endpoint, pod_writes};
use crate::harness::http::{JSON, query};
use crate::harness::reflector::{self, Program, collections};
use crate::harness::wait::eventually;
use crate::readers::{Accounts, ask, through_agent, write_as};
use crate::rig::{Rig, Subject, finish};
use crate::table::{digits, median};

/// Services, each with a slice, and pods.
const SIZES: [(usize, usize); 2] = [(200, 20), (2000, 200)];
const MAX_RATIO: f64 = 2.0;
const CHANGES: usize = 19;
/// Longer than the agent's shortest batch, so that a scan for each batch is paid for each change.
const PACE: Duration = Duration::from_millis(250);
/// For the work that the agent puts off.
const AFTERMATH: Duration = Duration::from_millis(700);
const LOOKUPS: usize = 100;
const ROUNDS: usize = 5;
const PODS: &str = "/api/v1/pods";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

/// Prints the table, and returns whether every target was met.
pub fn run(subject: &Subject) -> bool {
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, 0);
    cloud.register();
    let accounts = Accounts::new(&cloud);
    rig.start();
    let mut node = Node {
        rig,
        cloud,
        pods: 0,
        kubelet: through_agent("kubelet", None),
        coredns: through_agent("coredns", accounts.token("coredns")),
        watches: Vec::new(),
    };
    for name in ["kubelet", "kube-proxy", "coredns"] {
        node.watch_as(&through_agent(name, accounts.token(name)));
    }
    let [small, large] = SIZES.map(|(services, pods)| {
        node.grow_to(services, pods);
        node.measure()
    });

    let [first, second] = SIZES.map(|(services, pods)| format!("{services} Services, {pods} pods"));
    println!("\n| Scale | {first} | {second} | Ratio | Target |\n|---|---|---|---|---|");
    let mut all_met = true;
    for ((row, small), (_, large)) in small.into_iter().zip(large) {
        let is_met = large / small <= MAX_RATIO;
        all_met &= is_met;
        let [ratio, small, large] = [large / small, small * 1e3, large * 1e3].map(digits);
        let missed = if is_met { "" } else { ", **missed**" };
        println!("| {row} | {small} ms | {large} ms | {ratio} | {MAX_RATIO}{missed} |");
    }
    all_met
}

struct Node<'a> {
    cloud: Cloud,
    rig: Rig<'a>,
    pods: usize,
    kubelet: Arc<Program>,
    coredns: Arc<Program>,
    /// Each watch's path, and how many objects it has been sent.
    watches: Vec<(String, Arc<AtomicUsize>)>,
}

impl Node<'_> {
    fn watch_as(&mut self, program: &Arc<Program>) {
        for path in collections(program.name, NODE) {
            let (program, events) = (program.clone(), Arc::<AtomicUsize>::default());
            self.watches.push((path.clone(), events.clone()));
            self.rig.edge.spawn(async move {
                let path = query(&path, "watch=true&resourceVersion=0");
                // A watch that falls behind while the cluster grows is ended.
                loop {
                    let response = program.send("GET", &path, Bytes::new()).await;
                    let mut response = response.unwrap();
                    while let Some(Ok(frame)) = response.frame().await {
                        let data = frame.into_data().unwrap_or_default();
                        events.fetch_add(data.iter().filter(|&&it| it == b'\n').count(), Relaxed);
                    }
                    tokio::time::sleep(PACE).await;
                }
            });
        }
    }

    /// Each pod becomes an endpoint of the Service that has its number.
    fn grow_to(&mut self, services: usize, pods: usize) {
        self.cloud.grow_to(services);
        for index in self.pods..pods {
            let [config_map, secret, pod] = pod_writes(&format!("pod-{index}"), |_| {});
            self.cloud.write_all([config_map, secret].into_iter());
            let mut local = endpoint(index);
            local["nodeName"] = NODE.into();
            local["targetRef"]["uid"] = self.start_pod(pod);
            let change = json!([{"op": "replace", "path": "/endpoints/1", "value": local}]);
            (self.cloud).write(("PATCH", format!("{SLICES}/service-{index}"), change));
        }
        self.pods = pods;
        // Or the writes and the audit of all these objects would count as one change's.
        self.rig.settled_usage_since(self.rig.usage());
    }

    /// Returns its UID. kubelet asks for its token, which the agent would otherwise repair later.
    fn start_pod(&self, pod: Write) -> Value {
        let metadata = &self.cloud.write(pod)["metadata"];
        let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": metadata["name"], "uid": metadata["uid"]});
        let request = json!({"spec": {"boundObjectRef": bound}});
        let path = format!("{CORE}/serviceaccounts/default/token");
        eventually("kubelet gets a token", || {
            let write = ("POST", path.clone(), request.clone());
            write_as(&self.kubelet, write, JSON, &self.rig.edge)
        });
        metadata["uid"].clone()
    }

    fn measure(&self) -> Vec<(&'static str, f64)> {
        let (cloud, size) = (&self.cloud, self.pods);
        let annotate = |kind: &str, index: usize, key: &str, value: Value| {
            let change = json!({"metadata": {"annotations": {key: value}}});
            cloud.write(("PATCH", format!("{CORE}/{kind}s/{kind}-{index}"), change));
        };
        let touch = |kind, index| annotate(kind, index, "size", size.to_string().into());
        // These Services have names that no other's begins with, at either size.
        let confine = |index: usize| {
            let (key, index) = ("openyurt.io/topologyKeys", cloud.services - 1 - index);
            annotate("service", index, key, "kubernetes.io/hostname".into());
        };
        let mut updates = cloud.slice_updates();
        let mut rows = vec![
            (
                "CPU for a Service change",
                self.cpu(reflector::SERVICES, |index| touch("service", index)),
            ),
            (
                "CPU for a slice change",
                self.cpu(reflector::SLICES, |_| {
                    _ = cloud.write(updates.next().unwrap())
                }),
            ),
            (
                "CPU for a pod change",
                self.cpu(PODS, |index| touch("pod", index)),
            ),
            ("CPU for a new pod", self.new_pods()),
            (
                "CPU for a topology annotation",
                self.cpu(reflector::SLICES, confine),
            ),
        ];
        let by_name = format!("{CORE}/services?fieldSelector=metadata.name");
        let by_label = |slices| format!("{slices}?labelSelector=kubernetes.io%2Fservice-name");
        let everywhere = by_label(reflector::SLICES);
        rows.extend([
            ("CPU for a list of one Service", self.lookups(&by_name)),
            (
                "CPU for a list of its slices",
                self.lookups(&by_label(SLICES)),
            ),
            ("The same in all namespaces", self.lookups(&everywhere)),
            ("kubelet's wait behind 100 of those", self.wait(&everywhere)),
            ("CPU for a local status", self.local_statuses()),
        ]);
        rows
    }

    /// Of each change but the first, which may build an index. Every watch of `collection` must be
    /// sent each.
    fn cpu(&self, collection: &str, mut change: impl FnMut(usize)) -> f64 {
        let sent = || {
            let watches = self
                .watches
                .iter()
                .filter(|it| it.0.starts_with(collection));
            Vec::from_iter(watches.map(|(_, events)| events.load(Relaxed)))
        };
        change(0);
        sleep(AFTERMATH);
        let (before, sent_before) = (self.rig.cpu(), sent());
        for index in 1..=CHANGES {
            change(index);
            sleep(PACE);
        }
        sleep(AFTERMATH);
        let used = self.rig.cpu() - before;
        eventually(&format!("each change of {collection} is sent"), || {
            (sent().iter().zip(&sent_before)).all(|(now, before)| now - before >= CHANGES)
        });
        used / CHANGES as f64
    }

    fn new_pods(&self) -> f64 {
        let name = |index| format!("new-{}-{index}", self.pods);
        let writes = |index| pod_writes(&name(index), |_| {});
        let mounted = (0..=CHANGES).flat_map(|index| writes(index).into_iter().take(2));
        self.cloud.write_all(mounted);
        let cpu = self.cpu(PODS, |index| {
            let [_, _, pod] = writes(index);
            self.start_pod(pod);
        });
        let delete = |index| -> Write {
            let path = format!("{CORE}/pods/{}", name(index));
            ("DELETE", path, json!({"gracePeriodSeconds": 0}))
        };
        self.cloud.write_all((0..=CHANGES).map(delete));
        sleep(AFTERMATH);
        cpu
    }

    fn local_statuses(&self) -> f64 {
        let report = |index: usize| {
            let status =
                json!({"status": {"podIP": format!("10.244.{}.{}", self.pods, index + 1)}});
            let path = format!("{CORE}/pods/pod-{index}/status");
            let write = ("PATCH", path, status);
            write_as(&self.kubelet, write, STRATEGIC_PATCH, &self.rig.edge)
        };
        self.rig.lab.run(&["cut", "reject"]);
        eventually("the agent answers for the server", || report(0));
        let cpu = self.cpu(reflector::SLICES, |index| assert!(report(index)));
        self.rig.lab.run(&["heal"]);
        cpu
    }

    /// The lists of some Services, or of their slices. `selector` lacks the Service's name.
    fn lists(
        &self,
        selector: &str,
        services: Range<usize>,
    ) -> Vec<impl Future<Output = ()> + use<>> {
        let list = |index| {
            let (coredns, name) = (self.coredns.clone(), format!("service-{index}"));
            let path = format!("{selector}%3D{name}&resourceVersion=0");
            async move {
                let list = ask(&coredns, "GET", &path, Bytes::new()).await.unwrap();
                let list: Value = serde_json::from_slice(&list).unwrap();
                assert_eq!(list["items"].as_array().unwrap().len(), 1, "{path}");
            }
        };
        services.map(list).collect()
    }

    /// The first round is not counted, since the API server is asked whether each is allowed. The
    /// next often costs twice the later ones, at either size, so this is the median.
    fn lookups(&self, selector: &str) -> f64 {
        let round = |_| {
            let before = self.rig.cpu();
            for list in self.lists(selector, 0..LOOKUPS) {
                finish(&self.rig.edge, list);
            }
            (self.rig.cpu() - before) / LOOKUPS as f64
        };
        let mut rounds = Vec::from_iter((0..=ROUNDS).map(round));
        median(rounds.split_off(1))
    }

    /// For the list of its Node, which is as long at either size.
    fn wait(&self, selector: &str) -> f64 {
        let wait = |_| {
            let (kubelet, lists) = (self.kubelet.clone(), self.lists(selector, 0..LOOKUPS));
            let path = query(&collections("kubelet", NODE)[0], "resourceVersion=0");
            finish(&self.rig.edge, async move {
                let flood = tokio::spawn(join_all(lists));
                tokio::time::sleep(Duration::from_millis(2)).await;
                let began = Instant::now();
                ask(&kubelet, "GET", &path, Bytes::new()).await.unwrap();
                let waited = began.elapsed().as_secs_f64();
                flood.await.unwrap();
                waited
            })
        };
        median((0..ROUNDS).map(wait).collect())
    }
}
