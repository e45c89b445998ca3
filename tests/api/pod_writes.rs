//! The rules for pods' writes offline, and that none lets an identity do what the server would refuse it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::accounts::{self, AccountPod, rule, set_rights};
use crate::harness::http::{Client, JSON, PROTOBUF, Reply, query, trusting};
use crate::harness::objects::{config_map, named};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::token_in;

#[test]
fn a_create_gets_409_only_for_what_its_writer_knows_to_exist() {
    let mut site = Site::stock();
    let client = AccountPod::add(
        &site,
        "app",
        &[rule(&["configmaps"], &["get", "create", "delete"])],
    )
    .client(&site);
    let path = site.path("configmaps");
    let create = |name: &str| client.post(&path, &config_map(name, ""));
    for name in ["refused", "read", "unseen"] {
        site.set(name, "");
    }
    create("deleted").ok();
    client.delete(&format!("{path}/deleted")).ok();
    client.get(&format!("{path}/read")).ok();
    let real = create("refused").refused(409);

    accounts::reboot_offline(&mut site);
    assert_eq!(create("refused").refused(409), real);
    create("read").refused(409);
    for name in ["unseen", "deleted", "new"] {
        create(name).refused(503);
    }
}

#[test]
fn a_write_that_changes_nothing_gets_the_stored_object_and_its_preconditions_hold() {
    let mut site = Site::stock();
    let client = AccountPod::add(
        &site,
        "app",
        &[rule(&["configmaps"], &["get", "update", "patch"])],
    )
    .client(&site);
    let (path, other) = (site.path("configmaps/a"), site.path("configmaps/b"));
    let mut object = config_map("a", "1");
    object["binaryData"] = json!({"bytes": "AP8="});
    site.create("configmaps", &object);
    site.set("b", "1");
    let (same, stored) = (json!({"data": {"value": "1"}}), client.get(&path).ok());
    client.get(&other).ok();
    client.put(&path, &stored).ok();
    client.patch(&path, &same).ok();
    let protobuf = site.admin.with("accept", PROTOBUF).get(&path).body;

    accounts::restart_offline(&mut site);
    assert_eq!(client.put(&path, &stored).ok(), stored);
    assert_eq!(client.patch(&path, &same).ok(), stored);
    assert_eq!(client.send("PUT", &path, PROTOBUF, &protobuf).ok(), stored);
    client
        .patch(&path, &json!({"metadata": {"resourceVersion": "1"}}))
        .refused(409);
    client
        .patch(&path, &json!({"metadata": {"uid": "other"}}))
        .refused(503);
    client
        .patch(&path, &json!({"data": {"value": "2"}}))
        .refused(503);
    client.put(&path, &config_map("a", "1")).refused(503);
    client.patch(&other, &same).refused(503);
}

#[test]
fn a_token_goes_only_to_the_pod_that_got_it_for_the_same_request_and_leaves_with_it() {
    let mut site = Site::stock();
    let rules = [rule(&["serviceaccounts/token"], &["create"])];
    let [one, other] =
        ["one", "other"].map(|name| AccountPod::add(&site, name, &rules).client(&site));
    let path = site.path("serviceaccounts/default/token");
    let ask = |client: &Client, audience: &str| {
        client.post(&path, &json!({"spec": {"audiences": [audience]}}))
    };
    ask(&one, "vault").ok();
    let last = ask(&one, "vault").ok();
    ask(&other, "registry").ok();

    accounts::reboot_offline(&mut site);
    assert_eq!(ask(&one, "vault").ok()["status"], last["status"]);
    ask(&one, "registry").refused(503);
    ask(&other, "vault").refused(503);

    site.heal();
    let token = token_in(&ask(&one, "vault").ok()).to_owned();
    site.remove_pod("one");
    eventually("the token has gone", || {
        site.cut();
        let has_gone = !ask(&one, "vault").text().contains(&token);
        site.heal();
        has_gone
    });
}

#[derive(Clone, Debug)]
struct Request {
    method: &'static str,
    path: String,
    body: Value,
}

impl Request {
    fn send(&self, client: &Client, parameters: &str) -> Reply {
        let content_type = if self.method == "PATCH" {
            "application/strategic-merge-patch+json"
        } else {
            JSON
        };
        client.send(
            self.method,
            &query(&self.path, parameters),
            content_type,
            self.body.to_string().as_bytes(),
        )
    }
}

/// Writes of every rule, sound and unsound. `mark` makes them differ from those of another round.
fn requests(site: &Site, mark: &str) -> Vec<Request> {
    let mut all = Vec::new();
    let mut add = |method, path: String, body: Value| all.push(Request { method, path, body });
    let annotating = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    let owned = ["pods/a", "pods/b", "pods/elsewhere"].map(|pod| site.path(pod));
    for object in owned.into_iter().chain([site.node()]) {
        for path in [format!("{object}/status"), object] {
            for patch in [
                annotating("test/mark", mark.into()),
                annotating("not a key", "".into()),
                annotating("test/number", 1.into()),
                annotating("kubernetes.io/config.mirror", mark.into()),
                json!({"metadata": {"uid": "other", "annotations": {"test/uid": mark}}}),
                json!({"status": {"conditions": [{"type": "test/gate", "status": "True", "reason": mark}]}}),
                json!({"status": {"conditions": [{"type": "test/gate", "status": "True", "lastTransitionTime": "soon"}]}}),
            ] {
                add("PATCH", path.clone(), patch);
            }
        }
    }
    for name in ["a", "b"] {
        let path = site.path(&format!("configmaps/{name}"));
        add("POST", site.path("configmaps"), config_map(name, ""));
        add("PUT", path.clone(), config_map(name, "1"));
        add("PATCH", path.clone(), json!({"data": {"value": "1"}}));
        add("PATCH", path, json!({"metadata": {"$patch": "nonsense"}}));
        add(
            "POST",
            site.path(&format!("serviceaccounts/{name}/token")),
            json!({"spec": {}}),
        );
        for namespace in [&site.name[..], "other"] {
            let event = json!({"metadata": {"name": format!("{name}.{mark}")}, "involvedObject": {"kind": "Pod", "namespace": namespace}});
            add("POST", site.path("events"), event);
        }
    }
    all
}

fn random_rules(random: &mut fastrand::Rng) -> Vec<Value> {
    let resources = [
        "configmaps",
        "pods",
        "pods/status",
        "nodes",
        "nodes/status",
        "serviceaccounts/token",
        "events",
    ];
    let mut rules = vec![rule(&["configmaps"], &["get"])];
    for resource in resources {
        for verb in ["create", "update", "patch"] {
            let mut granted = rule(&[resource], &[verb]);
            match random.u8(..4) {
                0 => continue,
                1 => granted["resourceNames"] = json!([if random.bool() { "a" } else { "b" }]),
                _ => {}
            }
            rules.push(granted);
        }
    }
    rules
}

/// Each account gets random rights and makes random writes. Then some rights go, which the agent can
/// notice only by one refusal. Offline, every write that succeeds must be one that the server would take.
#[test]
fn no_identity_can_do_offline_what_the_server_would_refuse_it() {
    let (mut random, mut site) = (fastrand::Rng::with_seed(21), Site::stock());
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let pods = names.map(|name| AccountPod::add(&site, name, &random_rules(&mut random)));
    let mut elsewhere = named("elsewhere");
    elsewhere["spec"] =
        json!({"nodeName": "another", "containers": [{"name": "main", "image": "pause"}]});
    site.create("pods", &elsewhere);
    for name in ["a", "b"] {
        site.set(name, "1");
    }
    let authority = std::fs::read_to_string(&site.credential.authority).unwrap();
    let direct = Client::new(site.cluster.address, Some(trusting(&authority)));
    for (index, pod) in pods.iter().enumerate() {
        let client = pod.client(&site);
        for name in ["a", "b"] {
            client.get(&site.path(&format!("configmaps/{name}"))).ok();
        }

        for request in requests(&site, &format!("online-{index}")) {
            // After very many refusals the agent would trust none of an account's rights, and so show nothing.
            let is_forbidden = request
                .send(&direct.bearer(&pod.token), "dryRun=All")
                .status
                == 403;
            if random.u8(..20) < if is_forbidden { 1 } else { 15 } {
                request.send(&client, "");
            }
        }
        if index % 2 == 1 {
            set_rights(&site, &pod.name, &random_rules(&mut random));
            client.get(&site.path("secrets")).refused(403);
        }
    }

    accounts::restart_offline(&mut site);

    let (mut taken, mut refused) = (BTreeSet::new(), 0);
    for pod in &pods {
        let server = direct.bearer(&pod.token);
        for request in requests(&site, &format!("offline-{}", pod.name)) {
            let (offline, real) = (
                request.send(&pod.client(&site), ""),
                request.send(&server, "dryRun=All"),
            );
            assert!(
                offline.status == 503 || offline.status == real.status,
                "{} got {} for {request:?}, and from the server {}",
                pod.name,
                offline.text(),
                real.text()
            );
            let kinds = ["token", "events", "configmaps", "pods", "nodes"];
            match offline.status {
                503 => refused += usize::from(real.status == 403),
                code => taken.extend(
                    kinds
                        .into_iter()
                        .find(|it| request.path.contains(it))
                        .map(|it| (it, code)),
                ),
            }
        }
    }
    let expected = [
        ("configmaps", 200),
        ("configmaps", 409),
        ("events", 201),
        ("nodes", 200),
        ("pods", 200),
        ("token", 201),
    ];
    assert_eq!(taken, expected.into());
    assert!(refused > 50, "{refused}");
}
