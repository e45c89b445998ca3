//! What would keep this node from its site's Services in an outage. None keeps a pod down, so all are warnings.

use super::Finding;
use crate::site::{PeerStatus, SiteStatus};

pub fn of(site: &SiteStatus, is_online: bool) -> Vec<Finding> {
    let unlisted = (!site.in_roster).then(|| {
        let problem = format!("this node is not in the roster of site {}, so it has no peers", site.name);
        let fix = "bring the link up, and see that holdfast-controller runs and that its chart is current; the Node's events may say more";
        Finding::new("site", problem, fix)
    });
    let deaf = site.listener_fault.as_ref().map(|fault| {
        Finding::new(
            "site",
            fault,
            "free the port, or choose another with --site-port",
        )
    });
    // In an outage it is too late to prepare, and `status` shows the peers.
    let silent = site
        .peers
        .iter()
        .filter(|peer| is_online && peer.heard == Some(false));
    unlisted
        .into_iter()
        .chain(deaf)
        .chain(silent.map(unreachable))
        .collect()
}

fn unreachable(peer: &PeerStatus) -> Finding {
    let place = peer
        .address
        .map(|it| format!(" at {it}"))
        .unwrap_or_default();
    let cause = peer.cause.as_deref().unwrap_or("it does not answer");
    let problem = format!(
        "peer {} cannot be reached{place} ({cause}), so offline its pods would be in no Service here",
        peer.node
    );
    Finding::new(
        "site",
        problem,
        "see that the box is on and runs the agent, and that no firewall closes that port",
    )
}
