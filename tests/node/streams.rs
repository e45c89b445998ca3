//! kubectl's logs, exec and port-forward, through the agent to a real container.

use std::fs::{self, File};
use std::net::Ipv4Addr;

use crate::harness::lab::Lab;
use crate::harness::objects::noise;
use crate::harness::process::{Daemon, output};
use crate::harness::scratch;
use crate::harness::wait::eventually;

#[test]
fn logs_exec_and_port_forward_pass_through_over_websockets_and_spdy() {
    let lab = Lab::start(&[]);
    lab.apply("lab/pod.yaml");
    // A node may not use these subresources, so a second agent stands for the administrator.
    let _agent = lab.spawn_agent(
        "edge",
        "admin",
        10266,
        &["--proxy-port=10262", "--proxy-secure-port=10263"],
    );
    lab.await_condition("pod/demo", "Ready", "True");
    let scratch = scratch::directory();
    let kubectl = |websockets: &str, arguments: &[&str]| {
        let mut command = lab.command(&["edge", "kubectl", "--server=http://127.0.0.1:10262"]);
        command
            .args(arguments)
            .env("HOME", &scratch)
            .env_remove("KUBECONFIG")
            .env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets)
            .env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
        command
    };

    let follower = Daemon::start(kubectl("", &["logs", "-f", "demo"]), scratch.join("logs"));
    eventually("the log is followed", || {
        follower.log().starts_with("hello")
    });
    assert_eq!(output(&mut kubectl("", &["logs", "demo"])), follower.log());

    for (websockets, port) in [("true", 8001), ("false", 8002)] {
        let (page, input) = (noise(2 << 20), scratch.join("input"));
        fs::write(&input, &page).unwrap();
        let script = format!("tee /tmp/big; echo logged {port} >/proc/1/fd/1; exit 7");
        let mut exec = kubectl(
            websockets,
            &["exec", "-i", "demo", "--", "sh", "-c", &script],
        );
        let echo = exec.stdin(File::open(input).unwrap()).output().unwrap();
        let errors = String::from_utf8_lossy(&echo.stderr);
        assert_eq!(echo.status.code(), Some(7), "{errors}");
        assert!(
            echo.stdout == page.as_bytes(),
            "{} bytes came back",
            echo.stdout.len()
        );
        eventually("a new line reaches the follower", || {
            follower.log().contains(&format!("logged {port}"))
        });

        let forward = kubectl(
            websockets,
            &["port-forward", "demo", &format!("{port}:8080")],
        );
        let _forward = Daemon::start(forward, scratch.join("port-forward"));
        eventually("the page comes through the forwarded port", || {
            lab.fetch((Ipv4Addr::LOCALHOST, port), "/big")
                .is_some_and(|served| served == page)
        });
    }
}
