//! Whatever a release stored opens, whole, in every later one.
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
use crate::harness::wait::eventually;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{SERVICES, SLICES, add_service, add_slice, allow};

const STORES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores");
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

/// Gives both files each kind of set, and leaves them as a kill does. Returns the archive.
fn make() -> PathBuf {
    let cluster = Cluster::start(&[]);
    let site = Site::prepare_as(cluster, NODE);
    allow(&site, &site.user(), "", &["endpointslices"]);
    let reader = site.add_account("reader");
    allow(&site, &reader, "", &["endpointslices", "configmaps"]);
    let mut site = site.started();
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
    eventually("both pods are delivered", || {
        items(&site.local.get(&site.pods()).ok()).len() == 2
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
    // The stop writes what was put off.
    site.restart_offline();
    site.agent.kill();

    let directory = site.agent.root.parent().unwrap();
    let expected = json!(Vec::from_iter(questions.iter().zip(answers)));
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
    let expected: Vec<(Question, (u16, Value))> = serde_json::from_slice(&expected).unwrap();
    // The second time, it is as this build has left it.
    for _ in 0..2 {
        agent.start();
        for (question, answer) in &expected {
            let (path, given) = (&question.path, question.ask(&agent));
            assert_eq!(given, *answer, "{archive:?}: {path}");
        }
        assert!(!agent.log().contains("damaged"), "{}", agent.log());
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
