//! The node lifecycle controller, for clusters that switch off the one in kube-controller-manager.
//!
//! It marks and taints. Kubernetes' taint-eviction controller does the evicting.

mod edits;
mod flags;
mod leases;
mod metrics;
mod monitor;
mod rival;
mod tasks;
mod zone;

use parking_lot::Mutex;

use super::Context;
pub use flags::Flags;
use metrics::Metrics;
use monitor::Monitor;
use tasks::Tasks;

/// Runs until it is dropped.
pub async fn run(context: Context, flags: Flags) {
    let metrics = Metrics::register(&mut context.registry.lock());
    let tasks = Tasks {
        context,
        metrics,
        marking: Default::default(),
        period: flags.node_monitor_period,
        monitor: Mutex::new(Monitor::new(flags)),
    };
    tokio::join!(
        tasks.watch_heartbeats(),
        tasks.keep_taints(),
        tasks.mark_pods(),
        rival::look_out(&tasks.context),
    );
}
