//! `holdfast kubelet`, with a stand-in for `systemctl`. `tests/vm` has the real one and a real kubelet.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::process::{Daemon, command, output, tool};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const SYSTEMCTL: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
if [ "$1" = show ]; then cat unit; else echo "$*" >>calls; fi
"#;

struct Host {
    directory: PathBuf,
    kubelet: Option<Daemon>,
}

impl Host {
    fn new() -> Self {
        let directory = scratch::directory();
        let program = directory.join("systemctl");
        fs::write(&program, SYSTEMCTL).unwrap();
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
        let mut host = Self {
            directory,
            kubelet: None,
        };
        host.run_kubelet(&["--kubeconfig=/direct"]);
        host
    }

    /// A shell that waits stands for it, since only its arguments count.
    fn run_kubelet(&mut self, arguments: &[&str]) {
        let mut shell = command("sh");
        let script = "echo started; kill -STOP $$";
        shell.args(["-c", script, "kubelet"]).args(arguments);
        let kubelet = Daemon::start(shell, self.directory.join("log"));
        eventually("it runs", || kubelet.log().contains("started"));
        let unit = format!(
            "MainPID={}\nExecStart=kubelet $KUBELET_KUBECONFIG_ARGS\nEnvironmentFiles={}/holdfast.env\n",
            kubelet.pid(),
            self.directory.display()
        );
        fs::write(self.directory.join("unit"), unit).unwrap();
        self.kubelet = Some(kubelet);
    }

    fn holdfast(&self, site: &Site, action: &str) -> std::process::Command {
        let mut holdfast = command(BINARY);
        let runtime = self.directory.join("absent.sock");
        holdfast.arg("--container-runtime-endpoint").arg(runtime);
        holdfast.arg("kubelet").args(action.split(' '));
        holdfast.arg("--root-dir").arg(&site.agent.root);
        holdfast.arg("--kubelet-dir").arg(&self.directory);
        let path = std::env::var("PATH").unwrap();
        holdfast.env("PATH", format!("{}:{path}", self.directory.display()));
        holdfast
    }

    #[track_caller]
    fn assert_refuses(&self, site: &Site, cause: &str) {
        let output = self.holdfast(site, "attach").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{said}");
        assert!(said.contains(cause), "{said}");
        assert_eq!((self.read("holdfast.env"), self.restarts()), ("".into(), 0));
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(name)).unwrap_or_default()
    }

    fn restarts(&self) -> usize {
        self.read("calls").matches("try-restart kubelet").count()
    }
}

#[test]
fn attach_and_detach_restart_kubelet_only_while_it_runs_the_other_way() {
    let (mut site, mut host) = (Site::stock(), Host::new());
    let ours = format!(
        "--kubeconfig={}/holdfast.kubeconfig",
        host.directory.display()
    );
    output(&mut host.holdfast(&site, "attach"));
    assert_eq!(
        host.read("holdfast.env"),
        format!("KUBELET_KUBECONFIG_ARGS=\"{ours} --bootstrap-kubeconfig=\"\n")
    );
    let node = output(tool("kubectl").args([&ours, "get", "--raw", &site.node()]));
    assert!(node.contains(&site.name));
    // That restart did not take, as if the power had gone before it.
    output(&mut host.holdfast(&site, "attach"));
    assert_eq!(host.restarts(), 2);
    host.run_kubelet(&[&ours]);
    assert!(output(&mut host.holdfast(&site, "attach")).contains("already"));
    assert_eq!(host.restarts(), 2);

    site.agent.kill();
    output(&mut host.holdfast(&site, "detach"));
    assert!(host.read("holdfast.env").starts_with('#'));
    host.run_kubelet(&["--kubeconfig=/direct"]);
    assert!(output(&mut host.holdfast(&site, "detach")).contains("already"));
    assert_eq!(host.restarts(), 3);
}

#[test]
fn detach_needs_force_offline() {
    let (mut site, host) = (Site::prepare(Cluster::shared()), Host::new());
    site.agent.flag(
        "--container-runtime-endpoint",
        host.directory.join("absent.sock").to_str().unwrap(),
    );
    let site = site.started();
    output(&mut host.holdfast(&site, "attach"));
    site.cut();
    let refusal = host.holdfast(&site, "detach").output().unwrap();
    assert!(
        String::from_utf8_lossy(&refusal.stderr).contains("offline") && !refusal.status.success()
    );
    assert!(host.read("holdfast.env").starts_with("KUBELET"));
    output(&mut host.holdfast(&site, "detach --force"));
    assert!(host.read("holdfast.env").starts_with('#'));
}

#[test]
fn attach_refuses_what_would_leave_kubelet_without_its_pods_or_change_nothing() {
    let (mut site, mut host) = (Site::prepare(Cluster::shared()), Host::new());
    host.assert_refuses(&site, "no agent is running");
    site.reboot_offline();
    host.assert_refuses(&site, "it is offline");
    site.heal();
    host.run_kubelet(&["--kubeconfig=/direct", "--kubeconfig", "/other"]);
    host.assert_refuses(&site, "second --kubeconfig (/other)");
    for (unit, cause) in [
        ("ExecStart=kubelet", "as kubeadm's does"),
        ("ExecStart=$KUBELET_KUBECONFIG_ARGS", "daemon-reload"),
    ] {
        fs::write(host.directory.join("unit"), format!("MainPID=0\n{unit}")).unwrap();
        host.assert_refuses(&site, cause);
    }
}

#[test]
fn attach_can_wait_for_the_agent() {
    let (mut site, host) = (Site::prepare(Cluster::shared()), Host::new());
    let log = scratch::directory().join("attach.log");
    let mut waiting = Daemon::start(host.holdfast(&site, "attach --wait"), log);
    site.reboot_offline();
    waiting.assert_running();
    site.heal();
    assert!(waiting.wait().success());
    assert_eq!(host.restarts(), 1);
}
