//! Starting from yurthub's disk cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::objects::{after, items, name, named, names, noise, secret, version};
use crate::harness::process::{command, output};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::yurthub::Cache;
use crate::operator;
use crate::pod_tokens::{request_token, token_in};
use crate::services::allow;

const SERVICES: &str = "/api/v1/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const DRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";
const STREAMED: &str =
    "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

/// A node that has run yurthub, and is cut off. Its agent has not been started.
struct Swap {
    site: Site,
    cache: Cache,
    kubelet_root: PathBuf,
}

impl Swap {
    fn new(legacy: bool) -> Self {
        let (mut site, directory) = (Site::prepare(Cluster::shared()), scratch::directory());
        let (root, kubelet_root) = (directory.join("cache"), directory.join("kubelet"));
        site.agent.flag("--disk-cache-path", root.to_str().unwrap());
        site.agent
            .flag("--kubelet-root-dir", kubelet_root.to_str().unwrap());
        site.link.reset();
        let cache = Cache { root, legacy };
        Self {
            site,
            cache,
            kubelet_root,
        }
    }

    fn multiplexer(&self) -> String {
        format!("multiplexer-proxy-{}", self.site.name)
    }

    /// Caches what kubelet and the multiplexer read. Returns the directory of the pods.
    fn run_yurthub(&self) -> PathBuf {
        let Self { site, cache, .. } = self;
        let read = |path: &str| site.admin.get(path).ok();
        cache.put("kubelet", &read(&site.node()));
        for path in [
            &site.path("secrets"),
            &site.path("persistentvolumeclaims"),
            DRIVERS,
        ] {
            cache.put_list("kubelet", &read(path));
        }
        cache.put_list(&self.multiplexer(), &read(SERVICES));
        cache.put(&self.multiplexer(), &slice("default", "kubernetes"));
        fs::write(cache.root.join("version"), read("/version").to_string()).unwrap();
        cache.put_list("kubelet", &read(&site.pods()))
    }

    /// Adds a pod that mounts a token, and gives kubelet a directory for it.
    fn add_pod(&self, name: &str, mut volumes: Vec<Value>) -> Value {
        volumes.push(token_volume());
        let pod = self.site.add_pod(name, json!({"volumes": volumes}));
        fs::create_dir_all(self.volume(&pod)).unwrap();
        pod
    }

    fn volume(&self, pod: &Value) -> PathBuf {
        let uid = pod["metadata"]["uid"].as_str().unwrap();
        let volume = format!("pods/{uid}/volumes/kubernetes.io~projected/access");
        self.kubelet_root.join(volume)
    }

    fn mount(&self, pod: &Value, token: &str) -> Client {
        fs::create_dir_all(self.volume(pod)).unwrap();
        fs::write(self.volume(pod).join("token"), token).unwrap();
        self.site.local.bearer(token)
    }

    fn real_token(&self, pod: &Value) -> String {
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name(pod)});
        let request = json!({"spec": {"boundObjectRef": bound}});
        token_in(&self.site.create("serviceaccounts/default/token", &request)).into()
    }

    fn pods(&self) -> Vec<String> {
        let pods = self.site.local.get(&self.site.pods()).ok();
        names(&pods).into_iter().map(String::from).collect()
    }

    fn await_superseded(&self) {
        eventually("the cache is marked as superseded", || {
            let marker = fs::read_to_string(self.site.agent.root.join("import.json"));
            marker.is_ok_and(|marker| marker.contains(r#""superseded": true"#))
        });
    }

    #[track_caller]
    fn await_finding(&self, list: &str, words: &str) {
        eventually(&format!("check says {words:?}"), || {
            let check = operator::json(&self.site, "check");
            let mut findings = check[list].as_array().unwrap().iter();
            findings.any(|each| {
                each["kind"] == "import" && each["problem"].as_str().unwrap().contains(words)
            })
        });
    }
}

fn token_volume() -> Value {
    json!({"name": "access", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}})
}

fn slice(namespace: &str, name: &str) -> Value {
    json!({
        "kind": "EndpointSlice", "apiVersion": "discovery.k8s.io/v1", "addressType": "IPv4", "endpoints": [],
        "metadata": {"namespace": namespace, "name": name, "resourceVersion": "7"},
    })
}

/// As yurthub answers a TokenRequest offline.
fn made_up_token(subject: &str) -> String {
    let parts = [
        json!({"alg": "HS256"}),
        json!({"iss": "openyurt", "sub": subject}),
    ];
    parts
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".")
        + ".c2ln"
}

fn tear(file: &Path) {
    let whole = fs::read(file).unwrap();
    fs::write(file, &whole[..whole.len() / 2]).unwrap();
}

#[test]
fn either_layout_boots_a_node_offline_and_gives_way_to_the_server() {
    for legacy in [false, true] {
        let mut swap = Swap::new(legacy);
        let site = &swap.site;
        let mounted = site.create("secrets", &secret("db", "old"));
        site.create("secrets", &secret("left-behind", "old"));
        let mut claim = named("data");
        claim["spec"] = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1"}}});
        site.create("persistentvolumeclaims", &claim);
        let volumes = vec![
            json!({"name": "s", "secret": {"secretName": "db"}}),
            json!({"name": "c", "persistentVolumeClaim": {"claimName": "data"}}),
        ];
        let web = swap.add_pod("web", volumes);
        swap.add_pod("old", vec![]);
        let token = swap.real_token(&web);
        swap.mount(&web, &token);
        let directory = swap.run_yurthub().join(&site.name);
        fs::copy(directory.join("web"), directory.join("tmp_web")).unwrap();
        tear(&directory.join("web"));
        // One whose deletion yurthub missed: kubelet started it, and has removed its directory.
        let mut deleted = web.clone();
        (deleted["metadata"]["name"], deleted["metadata"]["uid"]) = (json!("gone"), json!("0-0"));
        deleted["status"]["startTime"] = json!("2020-01-01T00:00:00Z");
        swap.cache.put("kubelet", &deleted);
        let untouched = swap.cache.contents();

        swap.site.agent.start();
        assert_eq!(swap.pods(), ["old", "web"]);
        fs::remove_dir_all(swap.volume(&web)).unwrap();
        swap.site.reboot_offline();
        let (site, kubelet) = (&swap.site, &swap.site.local);
        assert_eq!(swap.pods(), ["old", "web"]);
        assert_eq!(token_in(&request_token(site, &web, "")), token);
        let db = kubelet.get(&site.only("secrets", "db")).ok();
        assert_eq!(items(&db)[0]["data"], mounted["data"]);
        kubelet
            .get(&site.only("secrets", "left-behind"))
            .refused(503);
        let claim = site.path("persistentvolumeclaims/data");
        for path in [&site.node(), &claim, DRIVERS, "/version"] {
            kubelet.get(path).ok();
        }
        let services = kubelet.get(&format!("{SERVICES}?fieldSelector=spec.clusterIP!%3DNone"));
        assert!(names(&services.ok()).contains(&"kubernetes"));
        swap.await_finding("warnings", "has not been reached");

        let mut streamed = kubelet.watch(&site.pods(), STREAMED);
        streamed.expect("ADDED", "old");
        streamed.expect("ADDED", "web");
        // As kubelet's, if it has run on since yurthub listed for it.
        let listed = site.admin.get(&site.pods()).ok();
        let mut older = kubelet.watch(&site.pods(), &after(&listed));
        site.remove_pod("old");
        site.add_pod("new", json!({}));
        site.admin
            .put(&site.path("secrets/db"), &secret("db", "new"))
            .ok();
        site.admin
            .patch(&claim, &json!({"metadata": {"labels": {"seen": "yes"}}}))
            .ok();

        site.heal();
        streamed.expect_gone();
        older.expect_gone();
        assert_eq!(swap.pods(), ["new", "web"]);
        eventually("nothing imported is left", || {
            let entries = operator::json(site, "cache");
            let mut entries = entries.as_array().unwrap().iter();
            entries.all(|entry| entry["resourceVersion"] != "1")
        });
        swap.site.restart_offline();
        let (site, kubelet) = (&swap.site, &swap.site.local);
        let db = kubelet.get(&site.only("secrets", "db")).ok();
        assert!(version(&items(&db)[0]) > version(&mounted));
        assert_eq!(
            kubelet.get(&claim).ok()["metadata"]["labels"]["seen"],
            "yes"
        );
        // A stock node may not list these.
        kubelet.get(SLICES).refused(503);
        assert!(!operator::text(site, "check").1.contains("yurthub"));
        assert!(swap.cache.contents() == untouched);
    }
}

#[test]
fn a_list_that_may_be_partial_is_not_imported_and_check_says_why() {
    type Damage = fn(&Path, &str);
    let damages: [(&str, Damage); 5] = [
        ("is damaged", |pods, site| tear(&pods.join(site).join("b"))),
        ("has not cached it", |pods, _| {
            fs::remove_dir_all(pods).unwrap()
        }),
        ("lacks", |pods, site| {
            fs::remove_dir_all(pods.join(site)).unwrap()
        }),
        ("that kubelet keeps in", |pods, site| {
            fs::remove_file(pods.join(site).join("b")).unwrap()
        }),
        ("was stopped while", |pods, _| {
            fs::create_dir(pods.with_file_name("tmp_pods.v1.core")).unwrap()
        }),
    ];
    let mut swap = Swap::new(false);
    swap.add_pod("a", vec![]);
    swap.add_pod("b", vec![]);
    for (cause, damage) in damages {
        for directory in [&swap.cache.root, &swap.site.agent.root] {
            let _ = fs::remove_dir_all(directory);
        }
        damage(&swap.run_yurthub(), &swap.site.name);
        // The last page of a list, which is all that yurthub keeps of one.
        let mut page = swap.site.admin.get(SERVICES).ok();
        page["items"] = json!([{"metadata": {"namespace": "z", "name": "z"}}]);
        swap.cache.put_list(&swap.multiplexer(), &page);
        swap.site.agent.start();
        swap.site.local.get(&swap.site.pods()).refused(503);
        swap.site.local.get(SERVICES).refused(503);
        swap.await_finding("obstacles", cause);
        eventually("the reasons are on flash", || {
            let marker = fs::read_to_string(swap.site.agent.root.join("import.json"));
            marker.is_ok_and(|marker| marker.contains(cause))
        });
        swap.site.agent.kill();
        swap.await_finding("obstacles", "lacks default/kubernetes");
    }

    let mut other = Swap::new(false);
    fs::rename(&swap.cache.root, &other.cache.root).unwrap();
    other.site.agent.start();
    other.site.local.get(DRIVERS).refused(503);
    other.await_finding("obstacles", "nothing of this node");
}

#[test]
fn the_nodes_pods_read_services_until_first_contact_and_never_after() {
    let mut swap = Swap::new(false);
    let site = &swap.site;
    let [real, faked, bare] = ["real", "faked", "bare"].map(|name| swap.add_pod(name, vec![]));
    let mut dns = named(&site.name);
    dns["metadata"]["labels"] = json!({"k8s-app": "kube-dns"});
    dns["spec"] = real["spec"].clone();
    dns["spec"]["serviceAccountName"] = json!(site.name);
    let system = "/api/v1/namespaces/kube-system";
    site.admin
        .post(&format!("{system}/serviceaccounts"), &named(&site.name))
        .ok();
    let dns = site.admin.post(&format!("{system}/pods"), &dns).ok();
    let label = json!({"metadata": {"labels": {"k8s-app": "kube-dns"}}});
    site.admin.patch(&site.path("pods/faked"), &label).ok();
    let coredns = swap.mount(&dns, &made_up_token("dns"));
    // The claims of a token count for nothing.
    let invented = made_up_token(&format!("system:serviceaccount:kube-system:{}", site.name));
    let mut pods = vec![
        swap.mount(&real, &swap.real_token(&real)),
        swap.mount(&faked, &invented),
    ];
    swap.run_yurthub();
    let namespaces = "/api/v1/namespaces";
    swap.cache
        .put_list("coredns", &site.admin.get(namespaces).ok());
    swap.cache
        .put_list("operator", &site.admin.get(namespaces).ok());
    allow(site, &site.user(), "", &["endpointslices"]);

    swap.site.agent.start();
    swap.await_finding("warnings", "cached for operator was not");
    fs::remove_dir_all(&swap.kubelet_root).unwrap();
    swap.site.reboot_offline();
    let site = &swap.site;
    assert_ne!(token_in(&request_token(site, &faked, "")), invented);
    pods.push(site.local.bearer(token_in(&request_token(site, &bare, ""))));
    for pod in &pods {
        assert_eq!(names(&pod.get(SLICES).ok()), ["kubernetes"]);
        pod.get(SERVICES).ok();
        for path in [namespaces, &site.pods(), &site.node()] {
            pod.with("user-agent", "coredns/1").get(path).refused(503);
        }
    }
    assert!(names(&coredns.get(namespaces).ok()).contains(&&*site.name));
    let elsewhere = request_token(site, &bare, "vault");
    for (stranger, code) in [
        (token_in(&elsewhere), 503),
        (&made_up_token("other"), 401),
        (&site.token("default"), 503),
    ] {
        site.local.bearer(stranger).get(SERVICES).refused(code);
    }
    let watches = [(&pods[1], SLICES), (&coredns, namespaces)];
    let watches = watches.map(|(pod, path)| pod.watch(path, "resourceVersion=1"));

    site.heal();
    for mut watch in watches {
        assert!(watch.rest().iter().all(|event| event["type"] == "ERROR"));
    }
    site.local.watch(SLICES, "resourceVersion=1").expect_gone();
    pods[0].get(SERVICES).refused(403);
    assert!(
        pods[1].get(SERVICES).refused(401)["message"]
            .as_str()
            .unwrap()
            .contains("made up")
    );
    swap.await_superseded();
    swap.site.restart_offline();
    for (pod, code) in pods.iter().zip([403, 401, 401]) {
        pod.get(SERVICES).refused(code);
    }
    coredns.get(namespaces).refused(401);
}

#[test]
fn a_cache_is_imported_again_only_if_yurthub_has_reached_the_server_since() {
    let mut swap = Swap::new(false);
    let first = swap.add_pod("first", vec![]);
    swap.run_yurthub();
    swap.site.agent.start();
    assert_eq!(swap.pods(), ["first"]);
    let second = swap.add_pod("second", vec![]);
    swap.site.heal();
    swap.await_superseded();
    swap.site.local.get("/apis/apps/v1").ok();
    let stale = request_token(&swap.site, &second, "");
    swap.site.restart_offline();
    assert_eq!(swap.pods(), ["first", "second"]);

    swap.site.agent.terminate();
    swap.site.remove_pod("first");
    fs::remove_dir_all(swap.volume(&first).ancestors().nth(3).unwrap()).unwrap();
    swap.add_pod("third", vec![]);
    swap.run_yurthub();
    swap.site.agent.start();
    assert_eq!(swap.pods(), ["second", "third"]);
    swap.site.local.get("/apis/apps/v1").refused(503);
    let pass = request_token(&swap.site, &second, "");
    assert_ne!(token_in(&pass), token_in(&stale));
    swap.site.local.bearer(token_in(&pass)).get(SERVICES).ok();

    swap.site.heal();
    swap.await_superseded();
    swap.site.agent.kill();
    fs::remove_dir_all(swap.site.agent.root.join("store")).unwrap();
    swap.site.reboot_offline();
    swap.site.local.get(&swap.site.pods()).refused(503);
}

#[test]
fn a_cache_that_hangs_does_not_hold_up_an_online_node() {
    let mut swap = Swap::new(false);
    swap.add_pod("web", vec![]);
    let pods = swap.run_yurthub().join(&swap.site.name);
    output(command("mkfifo").arg(pods.join("hung")));
    swap.site.link.heal();
    swap.site.agent.start();
    let asked = Instant::now();
    assert_eq!(swap.pods(), ["web"]);
    assert!(
        asked.elapsed() < Duration::from_secs(4),
        "{:?}",
        asked.elapsed()
    );
    swap.site.restart_offline();
    assert_eq!(swap.pods(), ["web"]);
}

#[test]
fn a_large_cache_is_streamed_and_a_power_cut_in_it_leaves_no_partial_list() {
    const COUNT: usize = 10_000;
    let mut swap = Swap::new(false);
    swap.add_pod("web", vec![]);
    swap.run_yurthub();
    let mut service = swap
        .site
        .admin
        .get("/api/v1/namespaces/default/services/kubernetes")
        .ok();
    for number in 0..COUNT {
        let mut slice = slice("many", &format!("s{number}"));
        slice["metadata"]["annotations"] = json!({"pad": noise(100).repeat(15)});
        service["metadata"] = slice["metadata"].clone();
        for object in [&service, &slice] {
            swap.cache.put(&swap.multiplexer(), object);
        }
    }
    let start = Instant::now();
    swap.site.agent.start();
    assert_eq!(swap.pods(), ["web"]);
    let (pods, base) = (start.elapsed(), swap.site.agent.memory("VmHWM"));
    assert!(
        !swap.site.agent.log().contains("read yurthub's cache"),
        "the pods waited for the rest"
    );

    swap.site.reboot_offline();
    let start = Instant::now();
    for path in [
        "/api/v1/namespaces/many/services",
        "/apis/discovery.k8s.io/v1/namespaces/many/endpointslices",
    ] {
        let page = swap.site.local.get(&format!("{path}?limit=1")).ok();
        assert_eq!(page["metadata"]["remainingItemCount"], COUNT - 1);
    }
    let grown = swap.site.agent.memory("VmHWM").saturating_sub(base);
    println!(
        "pods after {pods:.1?}, the rest after {:.1?}, for {grown} KiB",
        start.elapsed()
    );
    assert!(grown < 16 << 10, "it grew by {grown} KiB");
}
