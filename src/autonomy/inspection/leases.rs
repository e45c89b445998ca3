//! The pods that elect a leader, and would lose their Lease offline.

use std::sync::Arc;

use super::{Finding, Findings, PodRights};
use crate::host::{blocking, clock};
use crate::node::Pod;
use crate::policy::OFFLINE_LEASES;

/// These are warnings, since such a pod starts all the same, and waits for the Lease.
pub async fn inspect(pods: &[Arc<Pod>], rights: &PodRights, found: &mut Findings) {
    let is_holder = |pod: &&Arc<Pod>| {
        (rights.get(&pod.uid).into_iter().flatten())
            .any(|it| it.target.resource.is("coordination.k8s.io", "leases"))
    };
    let (keeping, losing): (Vec<_>, Vec<_>) = pods
        .iter()
        .filter(is_holder)
        .partition(|pod| pod.has_offline_leases);
    let problem = "it holds a Lease, which it would lose offline, and most programs then exit or stop working";
    let fix = format!(
        "if it has one replica, annotate it {OFFLINE_LEASES}: \"true\", or turn its leader election off"
    );
    found
        .warnings
        .extend(Finding::new("leases", problem, &fix).of_any(losing.into_iter()));

    let limited = keeping
        .into_iter()
        .filter(|pod| pod.demand.tolerated_silence().is_some());
    let problem = "it would lose its Lease at an offline reboot, since without a hardware clock the box cannot tell whether the cloud has replaced it meanwhile";
    let fix = "make the node's autonomy duration 0, which is for ever, or give the board a clock with a battery";
    if let Some(finding) = Finding::new("leases", problem, fix).of_any(limited)
        && blocking(clock::hardware_time).await.is_none()
    {
        found.warnings.push(finding);
    }
}
