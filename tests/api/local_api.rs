//! `holdfast pods`, `logs` and `report`, and kubectl on the node. `tests/node/technician.rs` has a real kubelet.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::events::{event, write_event};
use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::objects::{items, name, noise, now, secret, version};
use crate::harness::process::{Daemon, command, output, tool};
use crate::harness::scratch;
use crate::harness::settings::seed;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::{self, text, watch_pods};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";

/// With the directory of its containers' logs.
fn site() -> (Site, PathBuf) {
    let (mut site, logs) = (Site::prepare(Cluster::shared()), scratch::directory());
    site.agent.flag("--pod-logs-dir", logs.to_str().unwrap());
    (site.started(), logs)
}

fn status_of(container: &str, state: Value) -> Value {
    let runs = state["running"].is_object();
    json!({"name": container, "image": "i", "imageID": "i", "containerID": "c://1", "ready": runs, "started": runs, "restartCount": 0, "state": state})
}

fn running() -> Value {
    json!({"running": {}})
}

fn crashing(container: &str) -> Value {
    let mut status = status_of(
        container,
        json!({"waiting": {"reason": "CrashLoopBackOff"}}),
    );
    let ended = SystemTime::now() - Duration::from_secs(20 * 3600 + 1800);
    let ended = humantime::format_rfc3339_seconds(ended).to_string();
    status["restartCount"] = 1.into();
    status["lastState"] =
        json!({"terminated": {"exitCode": 3, "reason": "Error", "finishedAt": ended}});
    status
}

/// As kubelet does.
fn report(site: &Site, pod: &str, container: Value) {
    let ready = if container["ready"] == true {
        "True"
    } else {
        "False"
    };
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready}], "containerStatuses": [container]});
    let (path, patch) = (
        site.path(&format!("pods/{pod}/status")),
        json!({"status": status}).to_string(),
    );
    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    kubelet
        .send(
            "PATCH",
            &path,
            "application/strategic-merge-patch+json",
            patch.as_bytes(),
        )
        .ok();
}

fn write_log(directory: &Path, pod: &Value, run: u32, lines: &[(&str, &str)]) {
    let parts = ["namespace", "name", "uid"].map(|it| pod["metadata"][it].as_str().unwrap());
    let directory = directory.join(parts.join("_")).join("main");
    fs::create_dir_all(&directory).unwrap();
    let mut file = File::options()
        .append(true)
        .create(true)
        .open(directory.join(format!("{run}.log")))
        .unwrap();
    for (time, line) in lines {
        writeln!(file, "{time} stdout F {line}").unwrap();
    }
}

/// With an empty cache, so that it remembers nothing for the agent.
fn kubectl(site: &Site, arguments: &str) -> Command {
    let directory = scratch::directory();
    fs::write(
        directory.join("config"),
        operator::run(site, "kubeconfig").stdout,
    )
    .unwrap();
    let mut kubectl = tool("kubectl");
    kubectl
        .env("KUBECONFIG", directory.join("config"))
        .arg("--cache-dir")
        .arg(directory);
    kubectl.args(["-n", &site.name]).args(arguments.split(' '));
    kubectl
}

/// The words of the first line that has `start` among its first two.
fn row<'a>(table: &'a str, start: &str) -> Vec<&'a str> {
    let mut rows = table
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    rows.find(|words| words.iter().take(2).any(|it| *it == start))
        .unwrap_or_default()
}

#[test]
fn the_columns_of_generated_pods_are_the_servers() {
    let (site, mut rng) = (Site::stock(), fastrand::Rng::with_seed(seed()));
    let _kubelet = watch_pods(&site);
    let states = [
        running(),
        running(),
        json!({"waiting": {"reason": "PodInitializing"}}),
        json!({"waiting": {"reason": "ImagePullBackOff"}}),
        json!({"terminated": {"exitCode": 0, "reason": "Completed"}}),
        json!({"terminated": {"exitCode": 0, "reason": "Completed"}}),
        json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}),
        json!({"terminated": {"exitCode": 2}}),
        json!({"terminated": {"exitCode": 137, "signal": 9}}),
    ];
    for index in 0..100 {
        let (mut spec, mut status) = (json!({}), json!({}));
        for (list, statuses, names) in [
            (
                "initContainers",
                "initContainerStatuses",
                &["sidecar", "init"][rng.usize(..=2)..],
            ),
            (
                "containers",
                "containerStatuses",
                &["one", "two"][rng.usize(..2)..],
            ),
        ] {
            let policy = |name: &str| (name == "sidecar").then_some("Always");
            spec[list] = names
                .iter()
                .map(|it| json!({"name": it, "image": "i", "restartPolicy": policy(it)}))
                .collect();
            let state = |name: &&str| match states.get(rng.usize(..=states.len())) {
                Some(state) => status_of(name, state.clone()),
                None => crashing(name),
            };
            status[statuses] = names.iter().map(state).collect();
        }
        spec["readinessGates"] = json!(
            rng.bool()
                .then(|| json!([{"conditionType": "a.test/gate"}]))
        );
        let mut condition = |kind| json!({"type": kind, "status": rng.choice(["True", "False"])});
        status["conditions"] = json!(["Ready", "Initialized", "a.test/gate"].map(&mut condition));
        status["phase"] = json!(rng.choice(["Pending", "Running", "Running", "Failed"]));
        status["reason"] = json!((rng.u8(..8) == 0).then_some("Evicted"));
        let path = site.path(&format!(
            "pods/{}",
            name(&site.add_pod(&format!("p{index}"), spec))
        ));
        site.admin
            .patch(&format!("{path}/status"), &json!({"status": status}))
            .ok();
        if rng.u8(..8) == 0 {
            site.admin.delete(&path).ok();
        }
    }
    let cells = |table: Value| {
        let without_age = |row: &Value| {
            let mut cells = row["cells"].clone();
            cells[4].take();
            cells
        };
        let names = table["columnDefinitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["name"], it["priority"]]));
        Vec::from_iter(names.chain(table["rows"].as_array().unwrap().iter().map(without_age)))
    };
    let (local, pods) = (site.agent.health(), site.path("pods"));
    let newest = |list: Value| items(&list).iter().map(version).max();
    eventually("the agent has the last change", || {
        newest(local.get(&format!("/node{pods}")).ok()) == newest(site.admin.get(&pods).ok())
    });
    let ours = cells(
        local
            .with("accept", TABLE)
            .get(&format!("/node{pods}"))
            .ok(),
    );
    let theirs = cells(site.admin.with("accept", TABLE).get(&pods).ok());
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert_eq!(*ours, theirs);
    }
}

#[test]
fn a_pod_that_crashes_offline_is_shown_so_by_the_commands_and_by_kubectl() {
    let (mut site, logs) = site();
    let pod = site.add_pod("web", json!({}));
    site.add_pod("well", json!({}));
    site.local.get(&site.pods()).ok();
    for name in ["web", "well"] {
        report(&site, name, status_of("main", running()));
    }
    site.local.get(&site.node()).ok();
    site.restart_offline();
    assert!(
        text(&site, "pods")
            .1
            .contains("kubelet is not calling the agent")
    );

    let mut watcher = Daemon::start(
        kubectl(&site, "get pods --watch"),
        scratch::directory().join("log"),
    );
    eventually("kubectl lists", || {
        row(&watcher.log(), "web").contains(&"Running")
    });
    let _kubelet = watch_pods(&site);
    report(&site, "web", crashing("main"));
    write_event(&site, &event(&pod, "BackOff", "Warning")).expect(201);
    write_log(&logs, &pod, 1, &[(&now(), "no such file: /config")]);
    eventually("kubectl follows", || {
        watcher.log().contains("CrashLoopBackOff")
    });
    watcher.assert_running();

    let (code, table) = text(&site, "pods");
    assert_eq!(
        (code, row(&table, "NAME")),
        (
            0,
            vec!["NAMESPACE", "NAME", "READY", "STATUS", "RESTARTS", "AGE"]
        )
    );
    assert_eq!(
        row(&table, "web")[2..7],
        ["0/1", "CrashLoopBackOff", "1", "(20h", "ago)"]
    );
    assert_eq!(row(&table, "well")[2..5], ["1/1", "Running", "0"]);
    assert!(
        table.contains("exited with 3 (Error)")
            && table.contains("Nothing points to the cloud's absence"),
        "{table}"
    );
    let advice = table
        .split('`')
        .nth(1)
        .unwrap()
        .strip_prefix("holdfast ")
        .unwrap();
    assert_eq!(text(&site, advice), (0, "no such file: /config\n".into()));
    assert!(row(&text(&site, "pods -o wide").1, "web").contains(&&*site.name));
    assert_eq!(items(&operator::json(&site, "pods")).len(), 2);
    assert!(items(&operator::json(&site, "pods -n other")).is_empty());

    for (arguments, expected) in [
        ("get pods", "CrashLoopBackOff"),
        ("get po web -o wide", &site.name),
        ("get pods -A -o name", "pod/well"),
        ("get nodes", &site.name),
        ("describe pod web", "it is BackOff"),
        ("describe pod web", "exited with 3"),
        ("get events", "it is BackOff"),
        ("events --for pod/web", "it is BackOff"),
        ("logs web --tail 1", "no such file"),
        ("auth can-i list pods", "yes"),
    ] {
        let said = output(&mut kubectl(&site, arguments));
        assert!(said.contains(expected), "{arguments}: {said}");
    }
    assert!(!output(&mut kubectl(&site, "describe pod well")).contains("BackOff"));
    for (arguments, expected) in [
        ("delete pod web", "holdfast restart"),
        ("get pod other", "not found"),
        ("get secrets", "resource type"),
    ] {
        let said = String::from_utf8(kubectl(&site, arguments).output().unwrap().stderr).unwrap();
        assert!(said.contains(expected), "{arguments}: {said}");
    }
}

#[test]
fn a_pod_that_fails_after_a_request_that_needs_the_cloud_is_told_apart() {
    let (site, _) = site();
    let _kubelet = watch_pods(&site);
    let pod = add_pod_with_tokens(&site, "operator");
    let client = site
        .agent
        .pod_client()
        .bearer(token_in(&request_token(&site, &pod, "")));
    client.get("/version").ok();
    site.cut();
    client
        .put(&site.path("configmaps/lock"), &json!({}))
        .refused(503);
    report(&site, "operator", crashing("main"));
    let table = text(&site, "pods").1;
    assert!(
        table.contains("PUT configmaps") && table.contains("is the likely cause"),
        "{table}"
    );
}

#[test]
fn logs_takes_kubectls_options_and_shows_only_text() {
    let (site, logs) = site();
    let _kubelet = watch_pods(&site);
    let pod = site.add_pod("web", json!({}));
    eventually("it is known", || {
        text(&site, "logs web").1.contains("has not started")
    });
    let mut status = status_of("main", running());
    status["restartCount"] = 1.into();
    report(&site, "web", status);
    write_log(&logs, &pod, 0, &[(&now(), "before")]);
    write_log(
        &logs,
        &pod,
        1,
        &[("2020-01-01T00:00:00Z", "old"), (&now(), "\x1b[2Jnew")],
    );
    eventually("it runs", || text(&site, "logs web -p").1 == "before\n");
    let new = "\\u{1b}[2Jnew\n";
    for (arguments, code, expected) in [
        ("web", 0, format!("old\n{new}")),
        (
            &format!("{}/web -c main --tail -1", site.name),
            0,
            format!("old\n{new}"),
        ),
        ("pod/web --tail 1", 0, new.into()),
        ("web --since 1h", 0, new.into()),
        ("web --since soon", 2, "write it like".into()),
        ("web -c other", 1, "choose one of: main".into()),
        ("web -n other", 1, "`holdfast pods` lists".into()),
    ] {
        let said = text(&site, &format!("logs {arguments}"));
        let is_right = if code == 0 {
            said.1 == expected
        } else {
            said.1.contains(&expected)
        };
        assert!(said.0 == code && is_right, "{arguments}: {said:?}");
    }

    let mut follow = command(BINARY);
    follow
        .args(["logs", "-f", "--tail=1", "web", "--root-dir"])
        .arg(&site.agent.root);
    let mut follow = Daemon::start(follow, scratch::directory().join("log"));
    eventually("it shows the tail", || follow.log() == new);
    write_log(&logs, &pod, 1, &[(&now(), "last")]);
    eventually("it follows", || follow.log().ends_with("last\n"));
    report(&site, "web", crashing("main"));
    assert!(follow.wait().success());
}

#[test]
fn bash_completes_pods_names() {
    let (site, _) = site();
    let _kubelet = watch_pods(&site);
    site.add_pod("web", json!({}));
    site.add_pod("other", json!({}));
    let script = r#"source packaging/completions/holdfast.bash
        holdfast() { "$PROGRAM" --root-dir "$ROOT" "$@"; }
        COMP_WORDS=(holdfast logs -f w) COMP_CWORD=3
        "$(complete -p holdfast | sed 's/.*-F //; s/ .*//')" holdfast w -f
        echo "${COMPREPLY[*]}""#;
    let mut bash = command("bash");
    bash.args(["-c", script])
        .env("PROGRAM", BINARY)
        .env("ROOT", &site.agent.root);
    eventually("it offers the pod", || output(&mut bash).trim() == "web");
}

#[test]
fn a_report_has_every_part_and_no_credential_even_with_no_agent() {
    let (mut site, _) = site();
    let (password, join) = (noise(24), "abcdef.0123456789abcdef");
    site.create("secrets", &secret("password", &password));
    let variables = json!([{"name": "A", "value": password}, {"name": "B", "valueFrom": {"secretKeyRef": {"name": "password", "key": "key"}}}]);
    site.add_pod(
        "plain",
        json!({"containers": [{"name": "main", "image": "i", "env": variables}]}),
    );
    let pod = add_pod_with_tokens(&site, "web");
    let _kubelet = watch_pods(&site);
    let token = token_in(&request_token(&site, &pod, "")).to_owned();
    let mut probe = event(&pod, "Unhealthy", "Warning");
    probe["message"] = format!("probe failed: sent {token}").into();
    write_event(&site, &probe).expect(201);

    let directory = scratch::directory();
    let (config, journalctl) = (
        directory.join("holdfast.conf"),
        directory.join("journalctl"),
    );
    fs::write(
        &config,
        format!("join-token = {join}\nlog-level = debug\n{join}\n"),
    )
    .unwrap();
    fs::write(&journalctl, "#!/bin/sh\necho \"the log of $1\"\n").unwrap();
    output(command("chmod").arg("+x").arg(journalctl));
    let root = site.agent.root.clone();
    let report = |file: &str| {
        let (mut holdfast, file) = (command(BINARY), directory.join(file));
        holdfast
            .arg("report")
            .arg(&file)
            .arg("--config")
            .arg(&config)
            .arg("--root-dir")
            .arg(&root);
        output(holdfast.env("PATH", format!("{}:/usr/bin:/bin", directory.display())));
        assert!(
            !holdfast.output().unwrap().status.success(),
            "it replaces no file"
        );
        output(command("tar").arg("-xzOf").arg(file))
    };
    let whole = report("running.tar.gz");
    for part in [
        "Offline reboot",
        "\"notCovered\"",
        "RESTARTS",
        "probe failed: sent <hidden>",
        "log-level = debug",
        "--node-name",
        "the log of --unit=holdfast",
    ] {
        assert!(whole.contains(part), "{part}: {whole}");
    }
    site.agent.kill();
    let stopped = report("stopped.tar.gz");
    assert!(
        stopped.contains("no agent is running") && stopped.contains("the log of"),
        "{stopped}"
    );
    for credential in [&password, &token, join, "PRIVATE KEY"] {
        assert!(
            !whole.contains(credential) && !stopped.contains(credential),
            "{credential}"
        );
    }
}
