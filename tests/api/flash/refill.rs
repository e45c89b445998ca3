//! Damage under a running agent, or between two runs, and what becomes of it once the link is back.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::damage::{Named, damage};
use super::history::History;
use super::{listed, seed, setting};
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::objects::{items, named, noise, secret, version};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::pod_tokens::{request_token, request_token_from, token_in};

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";
const RESOURCES: [&str; 4] = ["pods", "secrets", "services", "configmaps"];
/// How many of those a boot needs. The agent fetches them unasked.
const NEEDED: usize = 3;
/// Of each but the Secret. Together they outgrow what redb keeps in memory.
const OBJECTS: usize = 10;
/// Each file, with the lists that its damage must leave alone.
const FILES: [(&str, &[usize]); 9] = [
    ("boot.redb", &[2, 3]),
    ("bulk.redb", &[0, 1]),
    ("boot.redb", &[2, 3]),
    ("key", &[0, 2, 3]),
    ("bulk.redb", &[0, 1]),
    ("boot.redb", &[2, 3]),
    ("bulk.redb", &[0, 1]),
    ("manifest.json", &[0, 1, 2, 3]),
    ("boot.wal", &[0, 1, 2, 3]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Online,
    Offline,
    AtRest,
}

struct Node {
    site: Site,
    anchor: Value,
    lists: [History; 4],
}

/// Stops the readers, also when an assertion fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Node {
    fn new(cluster: Arc<Cluster>) -> Self {
        let mut site = Site::prepare(cluster);
        site.grant(&site.user());
        site.agent.flag("--flush-interval", "50ms");
        site.create("secrets", &secret("db", ""));
        let volumes = json!([
            {"name": "s", "secret": {"secretName": "db"}},
            {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}},
        ]);
        let anchor = site.add_pod("anchor", json!({"volumes": volumes}));
        for name in (0..OBJECTS).map(|index| format!("n{index}")) {
            let containers = json!([{"name": "main", "image": "pause", "args": [noise(12_000)]}]);
            site.add_pod(&name, json!({"containers": containers}));
            site.set(&name, &noise(12_000));
            let mut service = named(&name);
            service["spec"] = json!({"clusterIP": "None"});
            site.create("services", &service);
        }
        let mut csi_node = named(&site.name);
        csi_node["spec"] = json!({"drivers": []});
        site.admin.post(CSI_NODES, &csi_node).ok();
        let paths = [
            site.pods(),
            site.only("secrets", "db"),
            site.path("services"),
            site.path("configmaps"),
        ];
        Self {
            lists: paths.map(|path| History::begin(&site.admin, path)),
            site,
            anchor,
        }
    }

    fn csi_node(&self) -> String {
        format!("{CSI_NODES}/{}", self.site.name)
    }

    /// Returns the version of the change.
    fn change(&self, rng: &mut Rng) -> u64 {
        let path = match RESOURCES[rng.usize(..4)] {
            "secrets" => "secrets/db".into(),
            resource => format!("{resource}/n{}", rng.usize(..OBJECTS)),
        };
        let note = json!({"metadata": {"annotations": {"note": noise(rng.usize(8..3000))}}});
        version(&self.site.admin.patch(&self.site.path(&path), &note).ok())
    }

    /// An online client gets the latest state. Only an answer that is under way may be broken off.
    fn read_online(&self) {
        for list in &self.lists {
            let mut attempts = (0..3).map(|_| self.site.local.try_send("GET", &list.path, b""));
            let found = attempts.find_map(Result::ok).expect("it is listed").ok();
            assert_eq!(versions(&found), self.latest(list), "{}", list.path);
        }
    }

    fn latest(&self, list: &History) -> Vec<u64> {
        versions(&self.site.admin.get(&list.path).ok())
    }

    fn is_current(&self, offline: &Client, list: &History) -> bool {
        let reply = offline.get(&list.path);
        reply.status == 200 && versions(&reply.ok()) == self.latest(list)
    }

    fn can_boot(&self, offline: &Client) -> bool {
        let has_token = || {
            let issued = request_token_from(offline, &self.site, &self.anchor, "");
            let review = json!({"spec": {"token": token_in(&issued)}});
            let path = "/apis/authentication.k8s.io/v1/tokenreviews";
            self.site.admin.post(path, &review).ok()["status"]["authenticated"] == true
        };
        (self.lists[..NEEDED].iter()).all(|list| self.is_current(offline, list))
            && offline.answers(&self.csi_node())
            && has_token()
    }

    fn has_reported(&self) -> bool {
        let log = self.site.agent.log();
        let mut errors = log.lines().filter(|line| line.contains("ERROR"));
        errors.any(|line| line.contains("damage") || line.contains("is lost and"))
    }

    /// Returns whether the agent had anything to report.
    fn run(&mut self, case: usize) -> bool {
        let mut rng = Rng::with_seed(seed() << 32 | case as u64);
        let (name, spared) = FILES[case % FILES.len()];
        let moment = [Moment::Online, Moment::Offline, Moment::AtRest][rng.usize(..5) / 2];
        let file = self.site.agent.root.join("store").join(name);
        let label = format!("seed {}, case {case}: {name}, {moment:?}", seed());
        let _named = Named(&label);

        self.site.agent.start();
        self.site.agent.await_link("up", PATIENCE);
        self.read_online();
        self.site.local.get(&self.csi_node()).ok();
        request_token(&self.site, &self.anchor, "");
        let earlier = fs::read(&file).unwrap();
        let changes = (0..rng.u8(1..5)).map(|_| self.change(&mut rng));
        let shown = changes.max().unwrap();
        self.read_online();
        match moment {
            Moment::Online => {}
            Moment::Offline => self.site.cut(),
            Moment::AtRest => {
                assert!(self.site.agent.terminate().success());
                self.site.link.reset();
            }
        }

        // An old copy cannot be told from the real one at rest.
        let swap = rng.u8(..6) == 0 && moment != Moment::AtRest && name.ends_with(".redb");
        let mut strike = |rng: &mut Rng| match swap.then(|| rng.bool()) {
            None => damage(&file, rng),
            Some(true) => fs::write(&file, &earlier)
                .map(|()| "rewound".into())
                .unwrap(),
            Some(false) => {
                fs::write(file.with_extension("old"), &earlier).unwrap();
                fs::rename(file.with_extension("old"), &file).unwrap();
                "replaced".into()
            }
        };
        let (done, mut answers) = if moment == Moment::AtRest {
            let done = strike(&mut rng);
            self.site.agent.start();
            (done, Vec::new())
        } else {
            self.amid_traffic(moment, &mut rng, &mut strike)
        };
        let _done = Named(&done);

        // Some damage meets no reader, and must be found all the same.
        self.site.cut();
        let mut refused = false;
        if rng.bool() {
            for (index, list) in self.lists.iter().enumerate() {
                match listed(&self.site.agent, &list.path) {
                    Some(found) => answers.push((index, found)),
                    None if spared.contains(&index) => panic!("{} is lost", list.path),
                    None => refused = true,
                }
            }
        }
        for list in &mut self.lists {
            list.catch_up(&self.site.admin);
        }
        for (index, found) in answers {
            assert!(self.lists[index].had(&found, shown), "{found:.2000}");
        }

        self.site.heal();
        if refused || done == "remove" || done == "replaced" || name == "key" {
            eventually("it is reported", || self.has_reported());
        }
        self.site.await_stored(PATIENCE, |disk| self.can_boot(disk));
        // The rest comes back when it is next read.
        self.site.await_stored(PATIENCE, |disk| {
            self.read_online();
            self.can_boot(disk) && self.is_current(disk, &self.lists[3])
        });
        // It has been the same process throughout.
        assert!(self.site.agent.terminate().success());
        let log = self.site.agent.log();
        assert!(!log.contains("panicked"), "{log}");
        let was_set_aside = fs::remove_file(file.with_extension("damaged")).is_ok();
        assert!(!was_set_aside || log.contains("moved it to"), "{log}");
        self.has_reported()
    }

    /// Returns what `strike` did, and every answer that was given meanwhile.
    fn amid_traffic(
        &self,
        moment: Moment,
        rng: &mut Rng,
        strike: &mut impl FnMut(&mut Rng) -> String,
    ) -> (String, Vec<(usize, Value)>) {
        let rounds = rng.u8(..4);
        let stop = AtomicBool::new(rounds == 0);
        thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let turns = (0..4).cycle().take_while(|_| !stop.load(Relaxed));
                let read = |index: usize| {
                    thread::sleep(Duration::from_millis(10));
                    let path = query(&self.lists[index].path, "resourceVersion=0");
                    Some((index, listed(&self.site.agent, &path)?))
                };
                turns.filter_map(read).collect()
            });
            let stop = Stop(&stop);
            self.change(rng);
            let done = strike(rng);
            let _done = Named(&done);
            for _ in 0..rounds {
                self.change(rng);
                if moment == Moment::Online {
                    self.read_online();
                }
            }
            drop(stop);
            (done.clone(), reader.join().unwrap())
        })
    }
}

fn versions(list: &Value) -> Vec<u64> {
    items(list).iter().map(version).collect()
}

#[test]
fn damage_gives_no_wrong_answer_and_no_exit_and_is_reported_and_refilled() {
    let count = setting("HOLDFAST_REFILLS", FILES.len());
    let first = setting("HOLDFAST_FIRST_CASE", 0);
    let cluster = Cluster::start(&[]);
    let (next, reported) = (AtomicUsize::new(first), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..setting("HOLDFAST_WORKERS", 4) {
            scope.spawn(|| {
                let mut node = Node::new(cluster.clone());
                let cases = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for case in cases.take_while(|&case| case < first + count) {
                    reported.fetch_add(node.run(case).into(), Relaxed);
                    if case % 50 == 49 {
                        println!("case {case} has passed");
                    }
                }
            });
        }
    });
    println!("{count} cases, in {reported:?} of which damage was reported");
    assert!(reported.into_inner() > count / 10, "the damage missed");
}
