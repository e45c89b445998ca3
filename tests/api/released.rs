//! Whatever a release stored opens, whole, in every later one. OS images roll back, so the last
//! release also opens what this build stores.
//!
//! Each archive in `tests/stores` holds a root directory, and the answers that it must give offline.
//! `HOLDFAST_KEEP=NAME` adds one from this build. None is ever changed or removed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::harness::agent::Agent;
use crate::harness::cluster::Cluster;
use crate::harness::http::JSON;
use crate::harness::objects::{items, noise, secret};
use crate::harness::pki::{Authority, Credential};
use crate::harness::ports::free_address;
use crate::harness::process::output;
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{SERVICES, SLICES, add_service, add_slice, allow};

const STORES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores");
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");
const NODE: &str = "released";

#[derive(Serialize, Deserialize)]
struct Question {
    path: String,
    accept: String,
    token: Option<String>,
    /// A token request.
    post: Option<Value>,
}

impl Question {
    /// The status, and what of the answer does not move on with the cluster or the clock.
    fn ask(&self, agent: &Agent) -> (u16, Value) {
        let mut client = agent.client().with("accept", &self.accept);
        if let Some(token) = &self.token {
            client = client.bearer(token);
        }
        let reply = match &self.post {
            Some(request) => client.post(&self.path, request),
            None => client.get(&self.path),
        };
        let answer: Value = serde_json::from_slice(&reply.body).unwrap();
        let parts = ["/items", "/rows", "/status/token"];
        let part = parts.iter().find_map(|part| answer.pointer(part));
        (reply.status, part.unwrap_or(&answer).clone())
    }
}

type Answers = Vec<(Question, (u16, Value))>;

/// Starts the site, and gives both files each kind of set.
fn fill(site: Site) -> (Site, Answers) {
    allow(&site, &site.user(), "", &["endpointslices"]);
    let reader = site.add_account("reader");
    allow(&site, &reader, "", &["endpointslices", "configmaps"]);
    let site = site.started();
    site.create("secrets", &secret("password", &noise(100)));
    site.set("mounted", &"longer than a page ".repeat(500));
    site.set("other", "é€");
    let volumes = json!([
        {"name": "a", "secret": {"secretName": "password"}},
        {"name": "b", "configMap": {"name": "mounted"}},
    ]);
    site.add_pod("mounts", json!({"volumes": volumes}));
    let pod = add_pod_with_tokens(&site, "web");
    add_service(&site, json!({"name": "web"}), json!({}));
    add_slice(&site, "web", json!([{"addresses": ["10.0.0.5"]}]));
    site.await_right(&site.only("secrets", "password"));
    let mut first = run_pod(&site, "first");
    eventually("the pods are delivered", || {
        items(&site.local.get(&site.pods()).ok()).len() == 3
    });

    let (token, maps) = (Some(site.token("reader")), site.path("configmaps"));
    let mut questions = Vec::new();
    let mut add = |path: &str, form: &str, token: &Option<String>| {
        questions.push(Question {
            path: path.into(),
            accept: format!("{JSON}{form}"),
            token: token.clone(),
            post: None,
        });
    };
    for path in [
        &site.pods(),
        &site.only("secrets", "password"),
        &site.only("configmaps", "mounted"),
        SERVICES,
        "/apis/node.k8s.io/v1",
        "/version",
    ] {
        add(path, "", &None);
    }
    // The last is refused.
    for path in [&maps, SLICES, &site.path("secrets/password")] {
        add(path, "", &token);
    }
    add(&maps, ";as=Table;g=meta.k8s.io;v=v1", &token);
    add(
        &maps,
        ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
        &token,
    );
    let mut answers: Vec<_> = questions.iter().map(|it| it.ask(&site.agent)).collect();

    let issued = request_token(&site, &pod, "vault");
    let bound = json!({"kind": "Pod", "name": "web", "uid": pod["metadata"]["uid"]});
    questions.push(Question {
        path: site.path("serviceaccounts/default/token"),
        accept: JSON.into(),
        token: None,
        post: Some(json!({"spec": {"audiences": ["vault"], "boundObjectRef": bound}})),
    });
    answers.push((201, token_in(&issued).into()));
    first.extend(questions.into_iter().zip(answers));
    (site, first)
}

/// A new pod, with an account of its own and a token from kubelet, reads and writes.
fn run_pod(site: &Site, name: &str) -> Answers {
    site.grant(&site.add_account(name));
    let volumes =
        json!([{"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}]);
    let pod = site.add_pod(
        name,
        json!({"serviceAccountName": name, "volumes": volumes}),
    );
    site.local.get(&site.pods()).ok();
    let bound =
        json!({"kind": "Pod", "apiVersion": "v1", "name": name, "uid": pod["metadata"]["uid"]});
    let request = json!({"spec": {"boundObjectRef": bound}});
    let tokens = site.path(&format!("serviceaccounts/{name}/token"));
    eventually("the node may ask for its token", || {
        site.direct.post(&tokens, &request).status == 201
    });
    let issue = || token_in(&site.local.post(&tokens, &request).ok()).to_owned();

    let (first, secrets) = (issue(), site.path("secrets"));
    let client = site.local.bearer(&first);
    let own = format!("{secrets}/{name}");
    client.post(&secrets, &secret(name, "created")).ok();
    let reads = [
        site.only("secrets", name),
        own.clone(),
        site.path("secrets/absent"),
        site.path("services"),
    ];
    reads.iter().for_each(|path| _ = client.get(path));
    client.put(&own, &secret(name, "updated")).ok();
    let ask = |path: &String, token: &str| Question {
        path: path.clone(),
        accept: JSON.into(),
        token: Some(token.into()),
        post: None,
    };
    let given = reads
        .each_ref()
        .map(|path| ask(path, &first).ask(&site.agent));

    // The pod has not presented its next token yet.
    let renewed = issue();
    let asked = reads.iter().map(|path| ask(path, &renewed));
    let mut answers = Vec::from_iter(asked.zip(given));
    let replay = Question {
        token: None,
        post: Some(request),
        ..ask(&tokens, "")
    };
    answers.push((replay, (201, renewed.into())));
    answers
}

#[track_caller]
fn assert_answers(agent: &Agent, expected: &Answers, case: &str) {
    for (question, answer) in expected {
        assert_eq!(question.ask(agent), *answer, "{case}: {}", question.path);
    }
    assert!(!agent.log().contains("damaged"), "{}", agent.log());
}

/// Leaves the files as a kill does. Returns the archive.
fn make() -> PathBuf {
    let (mut site, mut answers) = fill(Site::prepare_as(Cluster::start(&[]), NODE));
    // The stop writes what was put off.
    site.restart_offline();
    site.heal();
    // The last of these are only in the write-ahead log.
    let pods = answers.iter_mut().find(|it| it.0.path == site.pods());
    let (question, answer) = pods.unwrap();
    for step in 0..4 {
        let change = json!({"metadata": {"annotations": {"step": step.to_string()}}});
        site.admin.patch(&site.path("pods/mounts"), &change).ok();
        *answer = question.ask(&site.agent);
    }
    site.agent.kill();

    let directory = site.agent.root.parent().unwrap();
    let expected = json!(answers);
    fs::write(directory.join("answers.json"), expected.to_string()).unwrap();
    fs::copy(&site.credential.authority, directory.join("ca.crt")).unwrap();
    let mut tar = Command::new("tar");
    tar.current_dir(directory)
        .args(["--owner=0", "--group=0", "-czf", "store.tar.gz"]);
    output(tar.args(["root/store", "answers.json", "ca.crt"]));
    directory.join("store.tar.gz")
}

fn assert_opens_whole(archive: &Path) {
    let directory = scratch::directory();
    let mut tar = Command::new("tar");
    output(tar.current_dir(&directory).arg("-xzof").arg(archive));
    // The cluster is gone, and is known by its CA.
    let credential = Credential {
        authority: directory.join("ca.crt"),
        ..Authority::generate().issue(&format!("/O=system:nodes/CN=system:node:{NODE}"))
    };
    let nowhere = format!("https://{}", free_address());
    let mut agent = Agent::new(NODE, &credential.kubeconfig(&nowhere));
    agent.root = directory.join("root");
    let expected = fs::read(directory.join("answers.json")).unwrap();
    let expected: Answers = serde_json::from_slice(&expected).unwrap();
    // The second time, it is as this build has left it.
    for _ in 0..2 {
        agent.start();
        assert_answers(&agent, &expected, &archive.display().to_string());
        assert!(agent.terminate().success());
    }
}

#[test]
fn every_released_store_opens_whole() {
    let archives = fs::read_dir(STORES).unwrap();
    let opened = archives.map(|archive| assert_opens_whole(&archive.unwrap().path()));
    assert!(opened.count() > 0);
}

#[test]
fn this_builds_store_can_be_kept_for_later_ones() {
    let archive = make();
    assert_opens_whole(&archive);
    if let Ok(name) = env::var("HOLDFAST_KEEP") {
        let kept = Path::new(STORES).join(format!("{name}.tar.gz"));
        assert!(!kept.exists(), "{kept:?} exists");
        fs::copy(archive, kept).unwrap();
    }
}

/// The two take turns on one root directory. Each opens it offline, and then adds to it online.
fn go_back_and_forth(released_first: bool) {
    let mut site = Site::prepare(Cluster::start(&[]));
    let released = format!("{}/holdfast", output(&mut Command::new(RELEASED)).trim());
    let mut programs = [site.agent.program.clone(), vec![released]];
    programs.rotate_left(released_first.into());
    site.agent.program = programs[0].clone();
    let (mut site, mut answers) = fill(site);
    let authority = site.agent.authority();

    for turn in 1..=3 {
        assert!(site.agent.terminate().success());
        site.agent.program = programs[turn % 2].clone();
        let case = format!("turn {turn}, of {:?}", site.agent.program);
        // The second time, it is as a kill of this program leaves it.
        for _ in 0..2 {
            site.reboot_offline();
            assert_answers(&site.agent, &answers, &case);
        }
        assert_eq!(site.agent.authority(), authority, "{case}");

        site.link.heal();
        site.agent.start();
        site.agent.await_link("up", PATIENCE);
        answers.extend(run_pod(&site, &format!("turn-{turn}")));
        let pods = answers.iter_mut().find(|it| it.0.path == site.pods());
        let (question, answer) = pods.unwrap();
        *answer = question.ask(&site.agent);
    }
}

#[test]
fn the_last_release_opens_this_builds_store_whole() {
    go_back_and_forth(false);
}

#[test]
fn the_last_releases_store_stays_whole_through_an_upgrade_and_a_rollback() {
    go_back_and_forth(true);
}
