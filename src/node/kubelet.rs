//! What kubelet has said of its Node since the agent started.

use std::net::IpAddr;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::api::object::{items, mentions};
use crate::host::interface;
use crate::policy::SHUTTING_DOWN;

/// kubelet reports within a second or two of its start, and three round trips.
const REPORT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default, PartialEq)]
enum Report {
    #[default]
    None,
    Running,
    ShuttingDown,
}

#[derive(Default)]
pub struct Kubelet(watch::Sender<Report>);

impl Kubelet {
    /// Takes in the Node, or its status, as kubelet has just reported it.
    pub fn reported(&self, node: &[u8]) {
        self.0.send_replace(match mentions(node, SHUTTING_DOWN) {
            true => Report::ShuttingDown,
            false => Report::Running,
        });
    }

    pub fn has_reported(&self) -> bool {
        *self.0.borrow() != Report::None
    }

    pub fn is_shutting_down(&self) -> bool {
        *self.0.borrow() == Report::ShuttingDown
    }

    /// kubelet gives containers the address in the Node that it is shown, and they keep it. So if
    /// the `stored` Node has one that the box has lost, this waits until kubelet has corrected it.
    pub async fn address_is_current(&self, stored: &Value) {
        let internal = items(stored, "/status/addresses").filter(|it| it["type"] == "InternalIP");
        let mut addresses =
            internal.filter_map(|it| it["address"].as_str()?.parse::<IpAddr>().ok());
        if addresses.any(|address| !interface::is_local(address)) {
            let mut reports = self.0.subscribe();
            let _ = timeout(REPORT_TIME, reports.wait_for(|it| *it != Report::None)).await;
        }
    }
}
