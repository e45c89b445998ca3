//! The audit as one number, for metrics.

use super::Manager;
use super::audit::Cause;

impl Manager {
    /// How many things a reboot would need and not find. It may wait for the disk.
    pub async fn missing_objects(&self) -> u64 {
        let missing = self.audit(false).await.missing;
        let is_object = |cause: &Cause| !matches!(cause, Cause::Disk(_));
        missing.iter().filter(|item| is_object(&item.cause)).count() as u64
    }
}
