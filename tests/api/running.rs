//! The agent as a process: flags, health, signals and the log.

use std::net::TcpListener;

use crate::harness::agent::{Agent, BINARY};
use crate::harness::objects::{after, config_map, names};
use crate::harness::pki::Authority;
use crate::harness::ports::free_address;
use crate::harness::process::{command, output};
use crate::harness::site::Site;

/// An agent with a sound kubeconfig, for a server that is not there.
fn lone_agent() -> Agent {
    let credential = Authority::generate().issue("/O=system:nodes/CN=system:node:lone");
    Agent::new(
        "lone",
        &credential.kubeconfig(&format!("https://{}", free_address())),
    )
}

#[test]
fn help_names_every_flag_and_version_the_release() {
    let help = output(command(BINARY).arg("--help"));
    let flags = "kubeconfig context node-name root-dir server-addr lb-mode bind-address serve-port \
                 bind-proxy-address proxy-port cache-size write-budget lend-node-identity log-level working-mode";
    for flag in flags.split(' ') {
        assert!(help.contains(&format!("--{flag} ")), "{flag}: {help}");
    }
    let version = output(command(BINARY).arg("--version"));
    assert_eq!(
        version.trim(),
        concat!("holdfast ", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn a_bad_flag_is_refused_by_name() {
    let mut agent = lone_agent();
    for (flag, value) in [
        ("--cache-size", "lots"),
        ("--cache-size", "1KiB"),
        ("--write-budget", "-1"),
        ("--lb-mode", "random"),
        ("--bind-address", "127.0.0.256"),
        ("--lend-node-identity", "friends"),
        ("--log-level", "loud"),
        ("--no-such-flag", "1"),
    ] {
        agent.flags = vec![format!("{flag}={value}")];
        let refusal = agent.refusal();
        assert!(refusal.contains(flag), "{flag}={value}: {refusal}");
    }
    agent.flags = vec!["--server-addr=ftp://127.0.0.1".to_owned()];
    assert!(agent.refusal().contains("ftp://127.0.0.1"));
}

#[test]
fn sizes_are_taken_as_people_type_them() {
    let mut agent = lone_agent();
    for size in ["64MiB", "1.5GB", "200M", "512Mi", "1 gib", "10000000"] {
        agent.flags = vec![
            format!("--cache-size={size}"),
            format!("--write-budget={size}"),
        ];
        agent.start();
        assert!(agent.terminate().success(), "{size}");
    }
}

#[test]
fn it_is_healthy_and_ready_without_the_cloud() {
    let mut agent = lone_agent();
    agent.start();
    for path in ["/v1/healthz", "/v1/readyz"] {
        assert_eq!(agent.health().get(path).expect(200).text(), "OK");
    }
    agent.health().get("/api/v1/pods").expect(404);
}

#[test]
fn a_port_in_use_is_named() {
    let agent = lone_agent();
    for address in [agent.proxy, agent.serve] {
        let _taken = TcpListener::bind(address).unwrap();
        let refusal = agent.refusal();
        assert!(refusal.contains(&address.to_string()), "{refusal}");
    }
}

#[test]
fn a_second_agent_on_the_same_directory_is_refused_and_harms_nothing() {
    let mut site = Site::privileged();
    site.set("a", "");
    site.local.get(&site.path("configmaps")).ok();

    let mut second = Agent::new(&site.name, &site.credential.kubeconfig(&site.link.url()));
    second.root = site.agent.root.clone();
    let refusal = second.refusal();
    assert!(refusal.contains(second.root.to_str().unwrap()), "{refusal}");

    site.reboot_offline();
    assert_eq!(names(&site.local.get(&site.path("configmaps")).ok()), ["a"]);
}

#[test]
fn sigterm_ends_watches_cleanly_and_stores_everything() {
    let mut site = Site::privileged();
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    site.set("a", "");
    watch.expect("ADDED", "a");

    assert_eq!(site.agent.terminate().code(), Some(0));
    assert_eq!(watch.event(), None);
    site.reboot_offline();
    assert_eq!(names(&site.local.get(&path).ok()), ["a"]);
}

#[test]
fn the_log_has_a_line_per_change_of_state_and_none_per_request() {
    let site = Site::privileged();
    let lease = site.add_lease();
    let requests = |site: &Site| {
        let before = site.agent.log().lines().count();
        for index in 0..20 {
            let name = format!("item-{index}");
            site.local.get(&site.only("configmaps", &name));
            site.local.get(&site.path(&format!("secrets/{name}")));
            site.local
                .post(&site.path("configmaps"), &config_map(&name, ""));
            site.local.bearer(&name).get("/version");
            site.local.get(&lease);
        }
        // A line about start-up or the link may still have been on its way.
        let log = site.agent.log();
        assert!(log.lines().count() <= before + 2, "{log}");
    };
    requests(&site);
    site.cut();
    requests(&site);
    site.heal();
    let log = site.agent.log();
    assert_eq!(
        ["link is up", "link is down"].map(|line| log.matches(line).count()),
        [2, 1]
    );
}
