//! From the last release's package to this one's in the middle of an outage, and back.
//!
//! Each deb is made by its own version's script around a debug build, unless `HOLDFAST_RELEASED_DEB`
//! or `HOLDFAST_DEB` names one. dpkg installs them in a scratch root. The lab has no systemd, so the
//! test restarts the agent as the package's script would.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::harness::agent::{BINARY, authority_in};
use crate::harness::chart::released_chart;
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::process::{Daemon, output};
use crate::harness::scratch;
use crate::harness::wait::eventually;
use crate::services::{
    DNS_VALUES, assert_clients_keep_to_their_own, await_services, install_cluster_parts, start_shop,
};

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
/// Should a package's script stray out of its root, it finds this machine read-only and without systemd.
const CONFINED: &str = r#"for each in /etc /usr /var/lib; do mount --bind -o ro $each $each; done
    mount -t tmpfs tmpfs /run && exec "$@""#;

#[test]
fn pods_services_and_dns_come_back_after_an_upgrade_and_a_rollback_in_mid_outage() {
    let packaging = turn();
    let released = package("HOLDFAST_RELEASED_DEB", || {
        let source =
            PathBuf::from(output(&mut Command::new(format!("{SOURCE}/tests/released"))).trim());
        (source.join("holdfast"), source)
    });
    let ours = package("HOLDFAST_DEB", || (BINARY.into(), SOURCE.into()));
    let lab = Lab::new(None, &[]);
    lab.run(&["up"]);
    let mut node = Node::new(lab);
    let old = node.install(&released);
    node.lab.run(&["node-up", AGENT_URL]);
    drop(packaging);
    node.lab.await_condition("node/edge-1", "Ready", "True");
    install_cluster_parts(&node.lab);
    node.lab.apply("node/manifests/cluster-dns.yaml");
    // As the release's own manual has it.
    node.lab.inside("cloud", || {
        node.lab
            .release()
            .install_from(&released_chart(), &DNS_VALUES)
    });
    node.lab.kubectl(
        "-n kube-system annotate service kube-dns openyurt.io/topologyKeys=kubernetes.io/hostname",
    );
    start_shop(&node.lab);
    let authority = authority_in(&node.state());

    node.lab.run(&["cut"]);
    eventually("the link is down", || node.log().contains("link is down"));
    let new = node.install(&ours);
    assert_eq!(new, format!("holdfast {}", env!("CARGO_PKG_VERSION")));
    assert_ne!(new, old);
    node.assert_works();
    node.reboot();
    node.assert_works();

    assert_eq!(node.install(&released), old);
    node.reboot();
    node.assert_works();
    assert_eq!(authority_in(&node.state()), authority);

    node.install(&ours);
    node.lab.run(&["heal"]);
    node.lab.apply("node/manifests/newcomer.yaml");
    node.lab.await_condition("pod/newcomer", "Ready", "True");
    node.assert_works();
    assert!(!node.lab.log("kubelet").contains("lab: kubelet exited"));
}

/// The deb that `variable` names, or else one of a program and its source.
fn package(variable: &str, version: impl FnOnce() -> (PathBuf, PathBuf)) -> PathBuf {
    if let Some(deb) = env::var_os(variable) {
        return fs::canonicalize(deb).expect(variable);
    }
    let ((program, source), work) = (version(), scratch::directory());
    // The script leaves its result below the directory that it runs in.
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        if entry.file_name() != "dist" {
            symlink(entry.path(), work.join(entry.file_name())).unwrap();
        }
    }
    fs::create_dir(work.join("dist")).unwrap();
    let stripped = work.join("stripped");
    output(Command::new("strip").arg("-o").args([&stripped, &program]));
    output(
        Command::new(work.join("packaging/deb/build"))
            .arg(format!("{}-unknown-linux-musl", env::consts::ARCH))
            .arg(stripped)
            .current_dir(&work)
            .env("DPKG_DEB_COMPRESSOR_LEVEL", "0"),
    );
    let mut made = fs::read_dir(work.join("dist")).unwrap();
    made.next().unwrap().unwrap().path()
}

struct Node {
    agent: Option<Daemon>,
    lab: Lab,
    /// Where packages are installed.
    root: PathBuf,
}

impl Node {
    fn new(lab: Lab) -> Self {
        let root = lab.dir.join("root");
        fs::create_dir_all(root.join("var/lib/dpkg")).unwrap();
        let settings = format!(
            "kubeconfig = {0}/node.kubeconfig\nnode-name = edge-1\nroot-dir = {0}/root/var/lib/holdfast\n",
            lab.dir.display()
        );
        let drop_ins = root.join("etc/holdfast/holdfast.conf.d");
        fs::create_dir_all(&drop_ins).unwrap();
        fs::write(drop_ins.join("lab.conf"), settings).unwrap();
        Self {
            agent: None,
            lab,
            root,
        }
    }

    fn state(&self) -> PathBuf {
        self.root.join("var/lib/holdfast")
    }

    fn log(&self) -> String {
        self.agent.as_ref().unwrap().log()
    }

    /// Returns the version that then runs.
    fn install(&mut self, deb: &Path) -> String {
        output(
            Command::new("unshare")
                .args(["--mount", "sh", "-ec", CONFINED, "sh"])
                .args([
                    "dpkg",
                    "--force-script-chrootless",
                    "--log=/dev/null",
                    "--root",
                ])
                .arg(&self.root)
                .arg("--install")
                .arg(deb),
        );
        if let Some(agent) = &mut self.agent {
            assert!(agent.terminate().success());
        }
        self.start_agent();
        let version = output(Command::new(self.root.join("usr/bin/holdfast")).arg("--version"));
        assert!(self.log().contains(&format!("{} serves", version.trim())));
        version.trim().into()
    }

    fn start_agent(&mut self) {
        let root = self.root.display();
        let program = format!("{root}/usr/bin/holdfast");
        let config = format!("--config={root}/etc/holdfast/holdfast.conf");
        let agent = self
            .agent
            .insert(self.lab.spawn(&["service", &program, &config]));
        eventually("the agent is ready", || {
            agent.assert_running();
            let ready = self.lab.fetch((Ipv4Addr::LOCALHOST, 10267), "/v1/readyz");
            ready.is_some()
        });
    }

    fn reboot(&mut self) {
        self.agent = None;
        self.lab.power_off();
        let _turn = turn();
        self.start_agent();
        self.lab.run(&["node-up", AGENT_URL]);
        await_services(&self.lab);
    }

    #[track_caller]
    fn assert_works(&self) {
        eventually("pods are served", || self.log().contains("serving pods"));
        await_services(&self.lab);
        assert_clients_keep_to_their_own(&self.lab);
        assert!(!self.log().contains("damaged"), "{}", self.log());
    }
}
