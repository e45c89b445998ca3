//! The audit as one number, for metrics.

use super::Manager;
use super::audit::Cause;

impl Manager {
    /// How many things a reboot would need and not find. It may wait for the disk.
    pub async fn missing_objects(&self) -> u64 {
        let gaps = self.audit(false).await.gaps;
        let is_object = |cause: &Cause| !matches!(cause, Cause::Disk(_));
        gaps.iter().filter(|gap| is_object(&gap.cause)).count() as u64
    }
}
