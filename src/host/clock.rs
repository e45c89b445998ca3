//! The wall clock.

use std::path::Path;

use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

/// Each of these files shows a service that keeps a boot from starting in the past: our own unit,
/// systemd-timesyncd and fake-hwclock.
const FLOORS: [&str; 3] = [
    "/run/holdfast-clock",
    "/var/lib/systemd/timesync/clock",
    "/etc/fake-hwclock.data",
];

#[derive(Debug, thiserror::Error)]
pub enum ClockError {
    #[error(
        "this 32-bit build cannot handle a time past 2038-01-19; correct the clock, or use the arm64 build"
    )]
    TooLate,
    #[error("cannot read the clock: {0}")]
    Read(Errno),
    #[error("cannot set the clock, which takes root: {0}")]
    Set(Errno),
}

/// Seconds since 1970. Where this fails, `SystemTime::now` would panic.
pub fn now() -> Result<u64, ClockError> {
    match ClockId::CLOCK_REALTIME.now() {
        Ok(now) => Ok(now.tv_sec().try_into().unwrap_or(0)),
        Err(Errno::EOVERFLOW) => Err(ClockError::TooLate),
        Err(cause) => Err(ClockError::Read(cause)),
    }
}

pub fn set(seconds: u64) -> Result<(), ClockError> {
    let seconds = seconds.try_into().map_err(|_| ClockError::TooLate)?;
    ClockId::CLOCK_REALTIME
        .set_time(TimeSpec::new(seconds, 0))
        .map_err(ClockError::Set)
}

/// This differs from boot to boot, even where the clock starts at the same time.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// What the board's hardware clock says, if it has one, in seconds since 1970.
pub fn hardware_time() -> Option<u64> {
    std::fs::read_to_string("/sys/class/rtc/rtc0/since_epoch")
        .ok()?
        .trim()
        .parse()
        .ok()
}

pub fn has_floor() -> bool {
    FLOORS.iter().any(|path| Path::new(path).exists())
}
