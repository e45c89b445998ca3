//! The interface that holds the pods' address. Each agent here is in a network namespace of its
//! own, with no cloud, and serves what it stored before.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::json;

use crate::harness::agent::{BINARY, authority_in};
use crate::harness::http::{Client, trusting};
use crate::harness::objects::names;
use crate::harness::process::{Daemon, command, output};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::{eventually, within};

const LISTENER: &str = "169.254.2.1:10268";
/// Well below the agent's pause between retries, so only a notice from the kernel can explain it.
const PROMPT: Duration = Duration::from_secs(4);

struct Network(File);

impl Network {
    fn new() -> Self {
        let made = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let network = Self(made.join().unwrap());
        network.ip("link set lo up");
        network
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn command(&self) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--net={}", self.path()));
        nsenter
    }

    #[track_caller]
    fn ip(&self, arguments: &str) -> String {
        output(self.command().arg("ip").args(arguments.split(' ')))
    }

    fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// A pod's network, which has this one as its gateway.
    fn add_pod(&self) -> Self {
        let pod = Self::new();
        let peer = format!("peer name eth0 netns {}", pod.path());
        self.ip(&format!("link add pod0 up type veth {peer}"));
        pod.ip("link set eth0 up");
        for (gateway, own, prefix) in [
            ("10.9.0.1", "10.9.0.2", "24"),
            ("fd09::1", "fd09::2", "64 nodad"),
        ] {
            self.ip(&format!("address add {gateway}/{prefix} dev pod0"));
            pod.ip(&format!("address add {own}/{prefix} dev eth0"));
            pod.ip(&format!("route add default via {gateway}"));
        }
        pod
    }
}

struct Node {
    site: Site,
    token: String,
    host: Network,
    pod: Network,
}

impl Node {
    fn new() -> Self {
        let mut site = Site::stock();
        site.add_pod("web", json!({}));
        site.local.get(&site.pods()).ok();
        site.grant(&site.add_account("app"));
        let token = site.token("app");
        let app = site.agent.pod_client().bearer(&token);
        app.get(&site.path("configmaps")).ok();
        assert!(site.agent.terminate().success());
        let host = Network::new();
        Self {
            pod: host.add_pod(),
            site,
            token,
            host,
        }
    }

    /// Returns once kubelet is served. `wrapper` is a command to run the agent under.
    fn start(&self, wrapper: &[&str], flags: &[&str]) -> Daemon {
        let mut agent = self.host.command();
        agent.args(wrapper).arg(BINARY).args(flags);
        agent.arg("--kubeconfig").arg(&self.site.agent.kubeconfig);
        agent.arg("--root-dir").arg(&self.site.agent.root);
        let agent = Daemon::start(agent, scratch::directory().join("holdfast.log"));
        eventually("it listens", || agent.log().contains("serves node"));
        self.assert_kubelet_is_served();
        agent
    }

    fn assert_kubelet_is_served(&self) {
        let kubelet = Client::new("127.0.0.1:10261".parse().unwrap(), None);
        let (kubelet, path) = (
            kubelet.with("user-agent", "kubelet/v1.34.3"),
            self.site.pods(),
        );
        let pods = self.host.inside(|| kubelet.get(&path).ok());
        assert_eq!(names(&pods), ["web"]);
    }

    fn pod_is_served(&self, address: &str) -> bool {
        let tls = trusting(&authority_in(&self.site.agent.root));
        let app = Client::new(address.parse().unwrap(), Some(tls)).bearer(&self.token);
        let path = self.site.path("configmaps");
        self.pod.inside(|| app.answers(&path))
    }

    fn has_address(&self, address: &str) -> bool {
        let (ip, _port) = address.rsplit_once(':').unwrap();
        let held = format!(" {}/", ip.trim_matches(['[', ']']));
        self.host.ip("-brief address").contains(&held)
    }
}

#[test]
fn the_interface_is_made_repaired_and_left_in_place() {
    for (flags, listener) in [
        (&[][..], LISTENER),
        (&["--bind-address=::1"], "[fd00::2:1]:10268"),
    ] {
        let node = Node::new();
        let mut agent = node.start(&[], flags);
        eventually("the pod is served", || node.pod_is_served(listener));

        for damage in ["address flush dev hub-dummy0", "link delete hub-dummy0"] {
            // A flush repeats until nothing is left, so the repair may make it give up.
            let mut ip = node.host.command();
            let repairs = || agent.log().matches("gave hub-dummy0").count();
            let before = repairs();
            ip.arg("ip").args(damage.split(' ')).output().unwrap();
            node.assert_kubelet_is_served();
            within(PROMPT, &format!("`{damage}` is undone"), || {
                repairs() > before && node.has_address(listener)
            });
            eventually("the pod is served again", || node.pod_is_served(listener));
        }

        assert!(agent.terminate().success());
        assert!(node.has_address(listener));
        let agent = node.start(&[], flags);
        eventually("the pod is served", || node.pod_is_served(listener));
        assert!(!agent.log().contains("hub-dummy0"), "{}", agent.log());
    }
}

#[test]
fn the_interface_is_a_bridge_only_where_the_kernel_has_no_dummy_driver() {
    let node = Node::new();
    let mut probe = node.host.command();
    probe.args(["ip", "link", "add", "probe", "type", "dummy"]);
    let has_driver = probe.output().unwrap().status.success();
    let kind = if has_driver { "dummy" } else { "bridge" };
    let _agent = node.start(&[], &["--dummy-if-name=pods0"]);
    eventually("the pod is served", || node.pod_is_served(LISTENER));
    let links = node.host.ip(&format!("-brief link show type {kind}"));
    assert!(links.contains("pods0"), "no {kind} in {links:?}");
}

#[test]
fn without_the_capability_kubelet_is_served_and_pods_are_once_the_address_exists() {
    let node = Node::new();
    let agent = node.start(&["setpriv", "--bounding-set=-all"], &[]);
    eventually("it has given up for now", || {
        agent.log().contains("keeps trying")
    });
    assert!(!node.has_address(LISTENER));
    node.assert_kubelet_is_served();

    node.host.ip("address add 169.254.2.1/32 dev lo");
    eventually("the pod is served", || node.pod_is_served(LISTENER));
    for complaint in ["CAP_NET_ADMIN", "keeps trying"] {
        assert_eq!(agent.log().matches(complaint).count(), 1, "{complaint}");
    }
}

#[test]
fn the_one_capability_that_the_unit_grants_is_enough() {
    let node = Node::new();
    let _agent = node.start(&["setpriv", "--bounding-set=-all,+net_admin"], &[]);
    eventually("the pod is served", || node.pod_is_served(LISTENER));
}
