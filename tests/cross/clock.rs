//! armv7's 32-bit `time_t`, which ends on 19 January 2038.

use std::process::Command;

use crate::harness::cluster::Cluster;
use crate::harness::process::output;
use crate::harness::site::Site;

/// Only the emulator is told the time. It must be linked dynamically, for libfaketime to get in.
fn site_at(time: &str) -> Site {
    let library = output(Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
    let mut site = Site::prepare(Cluster::shared());
    site.agent.environment.extend([
        ("LD_PRELOAD", library.trim().to_owned()),
        ("FAKETIME", format!("@{time}")),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".to_owned()),
        ("TZ", "UTC".to_owned()),
    ]);
    site
}

#[test]
#[ignore = "cross/test runs it on armv7"]
fn the_agent_starts_in_the_last_hour_of_32_bit_time() {
    let mut site = site_at("2038-01-19 02:14:08");
    site.agent.start();
    let log = site.agent.log();
    assert!(log.contains("2038-01-19T02:"), "{log}");
}

#[test]
#[ignore = "cross/test runs it on armv7"]
fn a_later_clock_is_refused_by_name() {
    let refusal = site_at("2040-06-01 00:00:00").agent.refusal();
    assert!(refusal.contains("2038"), "{refusal}");
    assert!(!refusal.contains("panicked"), "{refusal}");
}
