//! `holdfast kubelet attach` and `detach` on a k0s worker. kubectl stands for k0s, which reads the same
//! kubeconfig with client-go.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::objects::config_map;
use crate::harness::process::{command, output, tool};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::named_by;

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const SYSTEMCTL: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
if [ "$1" = show ]; then cat unit; else echo "$*" >>calls; fi
"#;

fn beside(site: &Site, name: &str) -> PathBuf {
    site.agent.kubeconfig.with_file_name(name)
}

fn worker() -> Site {
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    for (name, content) in [
        ("worker-profile.yaml", ""),
        ("systemctl", SYSTEMCTL),
        ("unit", "LoadState=loaded"),
        ("calls", ""),
    ] {
        fs::write(beside(&site, name), content).unwrap();
    }
    fs::set_permissions(
        beside(&site, "systemctl"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    let runtime = beside(&site, "absent.sock");
    site.agent
        .flag("--container-runtime-endpoint", runtime.to_str().unwrap());
    site.started()
}

fn holdfast(site: &Site, action: &str) -> Command {
    let mut holdfast = command(BINARY);
    // So that it makes no difference which cgroups this host has.
    holdfast
        .arg("--lend-node-identity=pods")
        .arg("--kubeconfig")
        .arg(&site.agent.kubeconfig);
    holdfast
        .args(["kubelet", action, "--root-dir"])
        .arg(&site.agent.root);
    let path = format!(
        "{}:{}",
        beside(site, "").display(),
        std::env::var("PATH").unwrap()
    );
    holdfast.env("PATH", path);
    holdfast
}

fn restarts(site: &Site) -> usize {
    fs::read_to_string(beside(site, "calls"))
        .unwrap()
        .matches("try-restart k0sworker")
        .count()
}

fn kubectl(site: &Site, arguments: &[&str]) -> String {
    output(
        tool("kubectl")
            .arg("--kubeconfig")
            .arg(&site.agent.kubeconfig)
            .args(arguments),
    )
}

#[test]
fn an_attached_worker_reads_its_profile_offline_and_a_detach_restores_its_kubeconfig() {
    let mut site = worker();
    let name = format!("worker-config-{}-1.34", site.name);
    site.admin
        .post(CONFIG_MAPS, &config_map(&name, "profile"))
        .ok();
    let profile = |site: &Site| kubectl(site, &["get", "--raw", &format!("{CONFIG_MAPS}/{name}")]);
    let original = fs::read(&site.agent.kubeconfig).unwrap();
    eventually("the profile is missed", || {
        named_by(&site, "obstacles", "k0s").is_some()
    });

    output(&mut holdfast(&site, "attach"));
    assert!(output(&mut holdfast(&site, "attach")).contains("already"));
    assert_eq!(restarts(&site), 1);
    // k0s takes the node's certificate from there, and gives kubelet the CA for the server's calls.
    let view: Value = serde_json::from_str(&kubectl(
        &site,
        &["config", "view", "--raw", "--output=json"],
    ))
    .unwrap();
    assert_eq!(
        view["users"][0]["user"]["client-certificate"],
        site.credential.certificate.to_str().unwrap()
    );
    let direct = [
        "--server",
        &site.cluster.url(),
        "get",
        "--raw",
        &site.node(),
    ];
    assert!(kubectl(&site, &direct).contains(&site.name));
    assert!(profile(&site).contains("profile"));
    assert_eq!(named_by(&site, "obstacles", "k0s"), None);

    site.reboot_offline();
    assert!(profile(&site).contains("profile"));
    site.heal();
    output(&mut holdfast(&site, "detach"));
    assert!(output(&mut holdfast(&site, "detach")).contains("already"));
    assert_eq!(
        (fs::read(&site.agent.kubeconfig).unwrap(), restarts(&site)),
        (original, 2)
    );
}

#[test]
fn attach_refuses_a_controller_and_a_worker_that_is_offline() {
    let site = worker();
    let original = fs::read(&site.agent.kubeconfig).unwrap();
    let assert_refuses = |cause: &str| {
        let said = String::from_utf8(holdfast(&site, "attach").output().unwrap().stderr).unwrap();
        assert!(said.contains(cause), "{said}");
        assert_eq!(
            (&fs::read(&site.agent.kubeconfig).unwrap(), restarts(&site)),
            (&original, 0)
        );
    };
    fs::write(beside(&site, "unit"), "LoadState=not-found").unwrap();
    assert_refuses("no k0sworker.service");
    fs::write(beside(&site, "unit"), "LoadState=loaded").unwrap();
    site.cut();
    assert_refuses("offline");
}
