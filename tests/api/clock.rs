//! The clock's floor. Stepping to it is in `tests/vm`, which has a clock of its own.

use std::time::{Duration, SystemTime};

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};

fn clock(site: &Site) -> String {
    let mut clock = command("setpriv");
    // So that no fault can set this machine's.
    if nix::unistd::geteuid().is_root() {
        clock.arg("--bounding-set=-sys_time");
    }
    clock.args([BINARY, "clock", "--root-dir"]);
    output(clock.arg(&site.agent.root))
}

#[test]
fn the_floor_is_the_servers_time_and_survives_a_power_cut() {
    let mut site = Site::prepare(Cluster::shared());
    assert!(clock(&site).contains("has not been online"));
    site.reboot_offline();
    assert!(clock(&site).contains("before the agent starts"));
    site.agent.kill();
    assert!(clock(&site).contains("has not been online"));

    site.link.heal();
    let before = SystemTime::now() - Duration::from_secs(1);
    let mut floor = None;
    eventually("a floor is stored", || {
        site.agent.start();
        site.agent.await_link("up", PATIENCE);
        site.local.get(&site.pods()).ok();
        site.agent.kill();
        let said = clock(&site);
        let mut words = said.split([' ', ',']);
        floor = words.find_map(|word| humantime::parse_rfc3339(word).ok());
        floor.is_some()
    });
    assert!((before..=SystemTime::now()).contains(&floor.unwrap()));
}
