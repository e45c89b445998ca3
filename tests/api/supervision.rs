//! What the agent tells systemd and the log. `tests/vm` has the same under a real systemd.

use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::{eventually, throughout};
use crate::operator::watch_pods;
use crate::unattended::{Supervisor, configured};

#[test]
fn the_status_line_follows_the_link_and_an_outage_does_not_starve_the_watchdog() {
    let (site, supervisor) = (Site::prepare(Cluster::shared()), Supervisor::new());
    let _daemon = supervisor.start(configured(&site.agent));
    supervisor.await_message("STATUS=online");
    let _kubelet = watch_pods(&site);
    supervisor.await_message("STATUS=online; could reboot offline");
    site.link.reset();
    supervisor.await_message("STATUS=offline; ");
    supervisor.await_message("WATCHDOG=1");
}

#[test]
fn a_restart_on_the_listener_that_systemd_keeps_refuses_no_call() {
    let (site, supervisor) = (Site::prepare(Cluster::shared()), Supervisor::new());
    let kept = TcpListener::bind(site.agent.proxy).unwrap();
    let start = || supervisor.start_with(configured(&site.agent), Some(&kept));
    let mut daemon = start();
    let name = site.agent.serve.to_string().replace(':', "_");
    supervisor.await_message(&format!("FDSTORE=1\nFDNAME={name}"));
    supervisor.await_message("STATUS=online");
    let (is_done, mut calls) = (AtomicBool::new(false), 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                site.local.get(&site.node()).ok();
                calls += 1;
            }
        });
        for _ in 0..10 {
            assert!(daemon.terminate().success());
            daemon = start();
            supervisor.await_message("STATUS=online");
        }
        is_done.store(true, Relaxed);
    });
    assert!(calls >= 10, "{calls}");

    // One that the settings no longer name is given up.
    drop(daemon);
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    drop(kept);
    let _daemon = supervisor.start_with(configured(&site.agent), Some(&other));
    supervisor.await_message("FDSTOREREMOVE=1");
    supervisor.await_message("STATUS=online");
}

#[test]
fn an_agent_that_runs_but_cannot_accept_does_not_feed_the_watchdog() {
    let (site, supervisor) = (Site::prepare(Cluster::shared()), Supervisor::new());
    let daemon = supervisor.start(configured(&site.agent));
    supervisor.await_message("STATUS=online");
    output(command("prlimit").args(["--nofile=64", &format!("--pid={}", daemon.pid())]));
    let connect = |_| TcpStream::connect(site.agent.proxy).unwrap();
    let crowd: Vec<_> = (0..64).map(connect).collect();
    eventually("it says so", || daemon.log().contains("its own listener"));
    while supervisor.next().is_some() {}
    throughout(Duration::from_secs(4), "the watchdog starves", || {
        supervisor.next().is_none_or(|told| !told.contains("WATCH"))
    });
    drop(crowd);
    supervisor.await_message("WATCHDOG=1");
}

#[test]
fn a_line_that_repeats_is_cut_off_and_others_are_not() {
    let site = Site::stock();
    let ask = |pod: &serde_json::Value| {
        let bound =
            json!({"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
        let path = site.path("serviceaccounts/default/token");
        site.local
            .post(&path, &json!({"spec": {"boundObjectRef": bound}}))
            .ok();
    };
    let pods: Vec<_> = (0..40)
        .map(|n| site.add_pod(&format!("p{n}"), json!({})))
        .collect();
    site.local.get(&site.pods()).ok();
    site.cut();
    pods.iter().for_each(ask);
    let log = site.agent.log();
    assert_eq!(
        log.matches("no token is on record for").count(),
        30,
        "{log}"
    );
    assert_eq!(log.matches("shown only once a minute").count(), 1, "{log}");
    site.heal();
}
