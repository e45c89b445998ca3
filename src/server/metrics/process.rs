//! The `process_*` metrics that Prometheus' client libraries export, and the count of tasks.

use std::fs;
use std::time::{Duration, SystemTime};

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;

use super::since_1970;
use crate::telemetry::metrics::Page;

pub fn write(page: &mut Page, started: SystemTime) {
    page.gauge("process_start_time_seconds", "When the agent started.")
        .seconds(&[], since_1970(started));
    let runtime = tokio::runtime::Handle::current().metrics();
    page.gauge("holdfast_tasks", "Asynchronous tasks that are alive.")
        .value(runtime.num_alive_tasks() as u64);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        page.counter("process_cpu_seconds_total", "User and system CPU time.")
            .seconds(&[], Duration::from_micros(micros.unsigned_abs()));
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(bytes) = bytes_in(&status, "VmRSS:") {
        page.gauge("process_resident_memory_bytes", "Resident memory.")
            .value(bytes);
    }
    if let Some(bytes) = bytes_in(&status, "VmSize:") {
        page.gauge("process_virtual_memory_bytes", "Virtual memory.")
            .value(bytes);
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        page.gauge("process_open_fds", "Open file descriptors.")
            .value(descriptors.count() as u64);
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        page.gauge("process_max_fds", "The most that may be open.")
            .value(limit as _);
    }
}

fn bytes_in(status: &str, field: &str) -> Option<u64> {
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}
