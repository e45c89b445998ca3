//! What the person beside the box can do with no cloud, and what the cloud hears of it afterwards.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use crate::harness::lab::{AGENT_URL, Lab};
use crate::harness::objects::now;
use crate::harness::process::{Daemon, command};
use crate::harness::scratch;
use crate::harness::wait::{PATIENCE, eventually, within};

/// Whether it succeeded, and all that it printed.
fn holdfast(lab: &Lab, arguments: &str) -> (bool, String) {
    run(lab.holdfast_command().args(arguments.split(' ')))
}

fn run(command: &mut std::process::Command) -> (bool, String) {
    let output = command.output().unwrap();
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn start() -> (Lab, BTreeSet<String>) {
    let (lab, pages) = (Lab::start(&[]), BTreeSet::from(["open".to_owned()]));
    lab.write_on_node("till/page", "open");
    lab.apply("node/manifests/crashing.yaml");
    for pod in ["pod/till", "pod/once"] {
        lab.await_condition(pod, "Ready", "True");
    }
    (lab, pages)
}

#[test]
fn a_pod_that_crashes_after_an_offline_reboot_is_seen_read_and_restarted_and_the_cloud_hears_the_story()
 {
    let (mut lab, pages) = start();
    // From here the agent has the node's boot ID.
    lab.start_agent("service", &[]);
    lab.await_link("up", PATIENCE);
    assert!(
        holdfast(&lab, "restart once")
            .1
            .contains("restartPolicy: Never")
    );
    assert_eq!(
        holdfast(&lab, "restart till"),
        (true, "pod default/till: restarted helper, till\n".into())
    );

    lab.run(&["cut", "reject"]);
    lab.power_off();
    fs::remove_file(lab.dir.join("node/lib/till/page")).unwrap();
    lab.start_agent("service", &[]);
    lab.run(&["node-up", AGENT_URL]);
    let restarts = || {
        let pods = lab.holdfast("pods");
        let mut statuses = pods["items"][1]["status"]["containerStatuses"]
            .as_array()
            .unwrap()
            .iter();
        let till = statuses.find(|it| it["name"] == "till").unwrap();
        till["restartCount"]
            .as_u64()
            .filter(|_| till["state"]["waiting"]["reason"] == "CrashLoopBackOff")
    };
    // By then kubelet waits 40 s before the next start.
    within(PATIENCE * 2, "it backs off", || restarts() >= Some(5));
    let table = holdfast(&lab, "pods").1;
    assert!(
        table.contains("1/2")
            && table.contains("CrashLoopBackOff")
            && table.contains("container till exited with 1"),
        "{table}"
    );
    for arguments in ["logs till", "logs till -c till --previous"] {
        assert!(holdfast(&lab, arguments).1.contains("/settings/page"));
    }
    assert!(
        holdfast(&lab, "events --for pod/till")
            .1
            .contains("Back-off restarting")
    );

    lab.write_on_node("till/page", "open");
    let helper = lab.exec("helper", "cut -d' ' -f22 /proc/1/stat").unwrap();
    let asked = Instant::now();
    assert_eq!(
        holdfast(&lab, "restart till -c till"),
        (true, "pod default/till: restarted till\n".into())
    );
    lab.await_pages(&pages);
    assert!(
        asked.elapsed() < Duration::from_secs(30),
        "it sat out the backoff: {:?}",
        asked.elapsed()
    );
    assert_eq!(
        lab.exec("helper", "cut -d' ' -f22 /proc/1/stat").unwrap(),
        helper
    );
    eventually("it is shown ready", || {
        holdfast(&lab, "pods").1.contains("2/2")
    });

    let healed = now();
    lab.run(&["heal"]);
    let events = |reason: &str, field: &str| {
        lab.kubectl(&format!(
            "get events --field-selector reason={reason} -o jsonpath={{.items[*].{field}}}"
        ))
    };
    eventually("the cloud hears of the outage", || {
        events("BackOnline", "message").contains("1 reboot, ")
    });
    for reason in ["BackOff", "Rebooted"] {
        eventually(reason, || !events(reason, "firstTimestamp").is_empty());
        assert!(
            events(reason, "firstTimestamp")
                .split(' ')
                .all(|time| *time < *healed)
        );
    }
    assert!(events("Rebooted", "source.component").contains("holdfast"));
    assert!(holdfast(&lab, "status").1.contains("1 reboot, "));
}

/// Stands in for kubelet's unit, whose restart points the lab's kubelet at the API server.
const SYSTEMCTL: &str = r#"#!/bin/sh
if [ "$1" = show ]; then echo "MainPID=$ATTACHED"; else "$LAB" kubelet; fi
"#;

#[test]
fn detaching_restarts_what_dials_the_agent_and_needs_force_where_a_pod_would_stay_down() {
    let (lab, pages) = start();
    let directory = scratch::directory();
    fs::write(directory.join("systemctl"), SYSTEMCTL).unwrap();
    fs::set_permissions(
        directory.join("systemctl"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    // Only its arguments count.
    let mut attached = command("sh");
    attached
        .args(["-c", "kill -STOP $$", "kubelet", "--kubeconfig"])
        .arg(directory.join("holdfast.kubeconfig"));
    let attached = Daemon::start(attached, directory.join("log"));
    let kubelet = |arguments: &str| {
        let mut holdfast = lab.holdfast_command();
        holdfast
            .arg("kubelet")
            .args(arguments.split(' '))
            .arg("--kubelet-dir")
            .arg(&directory);
        holdfast.env(
            "PATH",
            format!("{}:{}", directory.display(), std::env::var("PATH").unwrap()),
        );
        holdfast.env("LAB", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/lab"));
        run(holdfast
            .env("LAB_DIR", &lab.dir)
            .env("ATTACHED", attached.pid().to_string()))
    };
    let server_of = |container: &str| lab.exec(container, "echo $KUBERNETES_SERVICE_HOST");
    let (agent, cluster) = (Ok("169.254.2.1".to_owned()), Ok("10.96.0.1".to_owned()));

    lab.run(&["cut", "reject"]);
    lab.await_link("down", PATIENCE);
    let (done, said) = kubelet("detach");
    assert!(
        !done && said.contains("offline") && said.contains("--force"),
        "{said}"
    );
    lab.run(&["heal"]);
    lab.await_link("up", PATIENCE);
    let (done, said) = kubelet("detach");
    assert!(
        !done && said.contains("default/once") && said.contains("--force"),
        "{said}"
    );
    assert_eq!(server_of("till"), agent);

    let (done, said) = kubelet("detach --force");
    assert!(
        done && said.contains("default/once, container once: still dials the agent"),
        "{said}"
    );
    assert!(
        said.lines()
            .any(|it| it.starts_with("pod default/till") && it.ends_with(": restarted")),
        "{said}"
    );
    lab.await_pages(&pages);
    eventually("both dial the cluster", || {
        server_of("till") == cluster && server_of("helper") == cluster
    });
    assert_eq!(server_of("once"), agent);
}
