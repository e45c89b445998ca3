//! Who on the node is lent its identity.

use crate::harness::lab::{AGENT_URL, Lab};

const AS_NOBODY: [&str; 5] = [
    "edge",
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];

/// The status of a GET of the Node with no credentials, by root, another user and a root pod.
fn statuses(lab: &Lab) -> [u16; 3] {
    let in_pod = ["kubectl", "exec", "host-network", "--"];
    [&["edge"][..], &AS_NOBODY, &in_pod].map(|caller| {
        let url = format!("{AGENT_URL}/api/v1/nodes/edge-1");
        let mut wget = lab.command(caller);
        let output = wget
            .args(["busybox", "wget", "-SqO-", &url])
            .output()
            .unwrap();
        let headers = String::from_utf8_lossy(&output.stderr);
        let (_, status) = headers.split_once("HTTP/1.1 ").expect(&headers);
        status[..3].parse().unwrap()
    })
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
}
