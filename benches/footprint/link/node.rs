//! What takes a real kubelet: a pod's start, and its logs and exec.

use std::time::Instant;

use serde_json::json;

use super::report::{Figure, Line, Target, median_of};
use super::stock::{LARGE, SMALL};
use super::testbed::{Testbed, until};
use crate::cloud::{CORE, NODE};
use crate::harness::lab::AGENT_URL;
use crate::harness::objects::{condition, config_map, named, noise};
use crate::harness::wait::PATIENCE;

pub fn start_logs_and_exec(bed: &mut Testbed) -> Vec<Line> {
    let started = bed.start();
    let url = bed.subject.map(|_| AGENT_URL);
    bed.rig
        .lab
        .run(&Vec::from_iter(["node-up"].into_iter().chain(url)));

    // The first pod also waits for kubelet to register and sync.
    let mut pods = Vec::new();
    let first = started.and_then(|()| start_pod(bed, &mut pods));
    let start = first.and_then(|_| median_of((0..bed.runs).map(|_| start_pod(bed, &mut pods))));
    let label = "A new pod with a ConfigMap and a token, until the cloud has it Ready";
    let mut lines = vec![Line::time(label, Target::None, start.clone())];

    let token = bed.new_token();
    for (size, bytes) in [("1 kB", SMALL), ("1 MB", LARGE)] {
        let pod = pods.first().map_or("", String::as_str);
        let logs = format!("logs {pod} --limit-bytes={bytes}");
        let exec = format!("exec {pod} -- head -c {bytes} /tmp/noise");
        for (verb, arguments) in [("logs", logs), ("exec", exec)] {
            let run = || kubectl(bed, &token, &arguments, bytes);
            // The first leaves kubectl with what discovery told it.
            let figure = (start.clone().and_then(|_| run()))
                .and_then(|_| median_of((0..bed.runs).map(|_| run())));
            let label = format!("`kubectl {verb}` of {size}, by a pod");
            lines.push(Line::time(label, Target::None, figure));
        }
    }

    bed.rig.lab.power_off();
    let at_once = json!({"gracePeriodSeconds": 0});
    bed.cloud.write(("DELETE", format!("{CORE}/pods"), at_once));
    lines
}

/// It logs over 1 MB of noise, and keeps that in a file too.
fn start_pod(bed: &Testbed, pods: &mut Vec<String>) -> Figure {
    let name = format!("pod-{:x}", fastrand::u32(..));
    let script =
        format!("head -c {LARGE} /dev/urandom | base64 | tee /tmp/noise; exec sleep 86400");
    let mut pod = named(&name);
    pod["spec"] = json!({
        "nodeName": NODE,
        "containers": [{
            "name": "main",
            "image": "localhost/busybox:lab",
            "command": ["sh", "-c", script],
            "volumeMounts": [{"name": "config", "mountPath": "/config"}],
        }],
        "volumes": [{"name": "config", "configMap": {"name": name}}],
    });
    bed.cloud.write((
        "POST",
        format!("{CORE}/configmaps"),
        config_map(&name, &noise(SMALL)),
    ));
    bed.cloud.write(("POST", format!("{CORE}/pods"), pod));
    let created = Instant::now();
    until(PATIENCE, || {
        let pod = bed
            .cloud
            .write(("GET", format!("{CORE}/pods/{name}"), json!({})));
        condition(&pod, "Ready")["status"] == "True"
    })?;
    pods.push(name);
    Ok(created.elapsed().as_secs_f64())
}

/// On the node, as a pod would run it. It must print so many bytes.
fn kubectl(bed: &Testbed, token: &str, arguments: &str, bytes: usize) -> Figure {
    let (server, authority) = bed.pods_server();
    let limit = PATIENCE.as_secs().to_string();
    let mut kubectl = bed.rig.lab.command(&["edge", "timeout", &limit, "kubectl"]);
    kubectl
        .args(["--kubeconfig=/dev/null", "--token", token])
        .arg(format!("--server=https://{server}"))
        .arg("--certificate-authority")
        .arg(authority)
        .arg("--cache-dir")
        .arg(bed.rig.lab.dir.join("cache"))
        .args(arguments.split(' '));
    let began = Instant::now();
    let output = kubectl.output().unwrap();
    match output.status.success() && output.stdout.len() == bytes {
        true => Ok(began.elapsed().as_secs_f64()),
        false => {
            eprintln!(
                "kubectl {arguments}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            Err(format!("{} of {bytes} bytes", output.stdout.len()))
        }
    }
}
