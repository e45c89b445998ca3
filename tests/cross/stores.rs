//! A card that is moved to another kind of board.

use std::env;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::agent::{Agent, words};
use crate::harness::cluster::Cluster;
use crate::harness::objects::{items, noise, secret};
use crate::harness::process::output;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const CONFIG_MAPS: usize = 150;

/// Gives both store files views and records: sealed, compressed, and longer than a page.
/// Returns each question with the answer that it got online.
fn fill(site: &Site) -> Vec<(String, Value)> {
    site.create("secrets", &secret("password", &noise(5000)));
    site.set("large", &noise(300_000));
    for index in 1..CONFIG_MAPS {
        site.set(&format!("small-{index}"), &"é€".repeat(index));
    }
    let volumes = json!([
        {"name": "a", "secret": {"secretName": "password"}},
        {"name": "b", "configMap": {"name": "large"}},
    ]);
    site.add_pod("mounts", json!({"volumes": volumes}));
    eventually("both pods are delivered", || {
        items(&site.local.get(&site.pods()).ok()).len() == 2
    });
    let paths = [
        site.path("configmaps"),
        site.only("configmaps", "large"),
        site.only("secrets", "password"),
        site.path("serviceaccounts/default"),
        site.pods(),
        "/api/v1".to_owned(),
        "/version".to_owned(),
    ];
    let answers = paths.map(|path| (path.clone(), site.local.get(&path).ok()));
    assert_eq!(items(&answers[0].1).len(), CONFIG_MAPS);
    answers.into()
}

/// A list's own version moves on with the cluster's.
fn content(answer: &Value) -> &Value {
    answer.get("items").unwrap_or(answer)
}

fn is_read_by_the_others(stop: fn(&mut Agent)) {
    let programs = env::var("HOLDFAST_TEST_AGENTS").expect("one agent's command a line");
    let programs: Vec<_> = programs.lines().map(words).collect();
    assert!(programs.len() > 1, "{programs:?}");
    for writer in &programs {
        let mut site = Site::prepare(Cluster::shared());
        site.grant(&site.user());
        site.agent.program = writer.clone();
        let mut site = site.started();
        let pod = add_pod_with_tokens(&site, "web");
        let answers = fill(&site);
        let token = request_token(&site, &pod, "vault");
        stop(&mut site.agent);

        let written = site.agent.root.clone();
        for (index, reader) in programs.iter().enumerate().filter(|(_, p)| *p != writer) {
            println!("written by {writer:?}, read by {reader:?}");
            site.agent.kill();
            site.agent.program = reader.clone();
            site.agent.root = written.with_extension(index.to_string());
            output(
                Command::new("cp")
                    .arg("-a")
                    .args([&written, &site.agent.root]),
            );
            site.reboot_offline();
            for (path, answer) in &answers {
                let offline = site.local.get(path).ok();
                assert!(content(&offline) == content(answer), "{path} differs");
            }
            let again = request_token(&site, &pod, "vault");
            assert_eq!(token_in(&again), token_in(&token));
            let files = site.agent.files();
            let damaged = files
                .iter()
                .find(|f| f.extension() == Some("damaged".as_ref()));
            assert_eq!(damaged, None);
        }
    }
}

#[test]
#[ignore = "cross/test runs it with every target's agent"]
fn a_closed_store_opens_whole_on_the_other_architectures() {
    is_read_by_the_others(|agent| assert!(agent.terminate().success()));
}

#[test]
#[ignore = "cross/test runs it with every target's agent"]
fn a_store_left_by_a_kill_opens_whole_on_the_other_architectures() {
    is_read_by_the_others(Agent::kill);
}
