//! Who on the node is lent its identity, and may use root's admin routes.

use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::agent::BINARY;
use crate::harness::http::read_head;
use crate::harness::lab::{AGENT_URL, Lab, ON_CGROUP_V1};
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const ADMIN: &str = "127.0.0.1:10267";
const IN_POD: [&str; 2] = ["exec", "on-host-network"];
/// With the powers that the shipped unit leaves.
const CONFINED: [&str; 2] = ["setpriv", "--bounding-set=-all,+net_admin"];

const AS_NOBODY: [&str; 5] = [
    "edge",
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];

/// The status and the body that `caller` gets from wget with these arguments.
fn fetch(lab: &Lab, caller: &[&str], arguments: &[&str]) -> (u16, String) {
    let mut wget = lab.command(caller);
    let wget = wget.args(["busybox", "wget", "-SqO-"]).args(arguments);
    let output = wget.output().unwrap();
    let headers = String::from_utf8_lossy(&output.stderr);
    let (_, status) = headers.split_once("HTTP/1.1 ").expect(&headers);
    let body = String::from_utf8_lossy(&output.stdout).into_owned();
    (status[..3].parse().unwrap(), body)
}

/// The status of a GET of the Node with no credentials, by root, another user and a root pod.
fn statuses(lab: &Lab) -> [u16; 3] {
    let url = format!("{AGENT_URL}/api/v1/nodes/edge-1");
    [&["node"][..], &AS_NOBODY, &IN_POD].map(|caller| fetch(lab, caller, &[&url]).0)
}

/// A pod changes nothing, and sees only what OpenYurt's upgrade worker waits for.
#[track_caller]
fn assert_admin_routes_are_closed_to_pods(lab: &Lab) {
    let ota = "/openyurt.io/v1/namespaces/a/pods/b";
    for path in [
        "/v1/token",
        &format!("{ota}/upgrade"),
        &format!("{ota}/imagepull"),
    ] {
        let post = ["--post-data={}", &format!("http://{ADMIN}{path}")];
        assert_eq!(fetch(lab, &IN_POD, &post).0, 403, "{path}");
    }
    let (_, pods) = fetch(lab, &IN_POD, &[&format!("http://{ADMIN}/pods")]);
    let worker_sees = json!([{
        "metadata": {
            "namespace": "default", "name": "newcomer",
            "annotations": {"openyurt.io/static-pod-hash": "abc"},
        },
        "status": {"phase": "Running"},
    }]);
    let pods: Value = serde_json::from_str(&pods).unwrap();
    assert_eq!(pods["items"], worker_sees);
}

/// Runs `holdfast kubelet ACTION` as on a host with cgroup v1.
fn run_kubelet_command(lab: &Lab, action: &str) {
    let root = format!("--root-dir={}/holdfast-node", lab.dir.display());
    lab.run(&[&ON_CGROUP_V1[..], &[BINARY, "kubelet", action, &root]].concat());
}

/// Waits until kubelet has heard of a change, and has told the server.
fn assert_kubelet_works(lab: &Lab, pod: &str) {
    lab.kubectl(&format!("run {pod} --image=localhost/busybox:lab"));
    lab.await_condition(&format!("pod/{pod}"), "Ready", "True");
}

#[test]
fn pods_and_other_users_get_the_nodes_identity_only_by_the_flag() {
    let mut lab = Lab::start(&[]);
    lab.apply("node/manifests/host-network.yaml");
    lab.await_condition("pod/host-network", "Ready", "True");
    assert_eq!(statuses(&lab), [200, 401, 401]);

    for (lent_to, expected) in [
        ("65533", [200, 401, 401]),
        ("65534", [200, 200, 401]),
        ("pods", [200, 401, 200]),
        ("65534,pods", [200, 200, 200]),
        ("anyone", [200, 200, 200]),
    ] {
        lab.start_agent("edge", &["--lend-node-identity", lent_to]);
        assert_eq!(statuses(&lab), expected, "lent to {lent_to}");
    }

    // From inside the node, the agent sees only the node's part of the cgroup hierarchy.
    lab.start_agent("node", &[]);
    assert_eq!(statuses(&lab), [200, 401, 401]);
    lab.apply("node/manifests/newcomer.yaml");
    lab.await_condition("pod/newcomer", "Ready", "True");
    lab.kubectl("annotate pod/newcomer openyurt.io/static-pod-hash=abc");
    let all_pods = format!("http://{ADMIN}/pods");
    eventually("root on the host sees it", || {
        fetch(&lab, &["node"], &[&all_pods]).1.contains("abc\"")
    });
    assert_admin_routes_are_closed_to_pods(&lab);

    // As in yurthub's place: the agent has all of root's powers, and kubelet shows nothing.
    lab.start_agent_on_cgroup_v1(&[]);
    assert_eq!(statuses(&lab), [200, 401, 401]);
    assert_admin_routes_are_closed_to_pods(&lab);
    assert_kubelet_works(&lab, "unconfined");

    // As just after an upgrade: kubelet is attached, and has not been started since.
    lab.start_agent_on_cgroup_v1(&CONFINED);
    run_kubelet_command(&lab, "attach");
    assert_eq!(statuses(&lab)[0], 200);

    // What kubelet's unit does at its next start, here in an outage.
    lab.run(&["cut", "reject"]);
    run_kubelet_command(&lab, "prepare");
    let read = |name: &str| lab.run(&["node", "cat", &format!("/run/holdfast-kubelet/{name}")]);
    assert!(read("holdfast.env").contains("=/run/holdfast-kubelet/holdfast.kubeconfig "));
    let (secret, kubeconfig) = (read("secret"), read("holdfast.kubeconfig"));
    lab.run(&["kubelet", kubeconfig.split('"').nth(1).unwrap()]);
    assert_eq!(statuses(&lab), [401, 401, 401]);
    assert_admin_routes_are_closed_to_pods(&lab);
    for (user, status) in [(secret.as_str(), 200), ("holdfast:guessed", 401)] {
        let url = format!("http://{user}@127.0.0.1:10261/api/v1/nodes/edge-1");
        assert_eq!(fetch(&lab, &["node"], &[&url]).0, status);
    }
    let (_, pods) = fetch(&lab, &["node"], &[&format!("http://{secret}@{ADMIN}/pods")]);
    assert!(pods.contains("host-network"), "{pods}");
    lab.run(&["heal"]);
    assert_kubelet_works(&lab, "confined");

    run_kubelet_command(&lab, "detach");
    run_kubelet_command(&lab, "prepare");
    lab.run(&["node", "test", "!", "-e", "/run/holdfast-kubelet"]);
}

#[test]
fn a_connection_is_not_refused_for_good_because_one_lookup_failed() {
    let site = Site::stock();
    let (pid, node) = (site.agent.pid(), site.node());
    site.local.get(&node).ok();
    let limit_files = |most: usize| {
        output(command("prlimit").args([format!("--pid={pid}"), format!("--nofile={most}:")]))
    };
    let is_free = |number: &usize| !Path::new(&format!("/proc/{pid}/fd/{number}")).is_symlink();
    let ask = |connection: &mut BufReader<TcpStream>| {
        write!(
            connection.get_mut(),
            "HEAD {node} HTTP/1.1\r\nhost: a\r\n\r\n"
        )
        .unwrap();
        read_head(connection).unwrap().0[9..12].to_owned()
    };
    // There is a descriptor for the connection, and none with which to ask the kernel about it.
    let mut refused = None;
    eventually("a lookup fails", || {
        limit_files((0..).find(is_free).unwrap() + 1);
        let mut connection = BufReader::new(TcpStream::connect(site.agent.proxy).unwrap());
        let status = ask(&mut connection);
        refused = ["401", "503"]
            .contains(&&*status)
            .then_some((connection, status));
        refused.is_some()
    });
    limit_files(1024);
    let (mut connection, status) = refused.unwrap();
    let direct = site.direct.send("HEAD", &node, "", &[]).status;
    assert_eq!(
        [status, ask(&mut connection)],
        ["503".into(), direct.to_string()]
    );
}
