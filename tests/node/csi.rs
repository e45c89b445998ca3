//! A pod with an attached CSI volume, whose driver has to register without the cloud.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::csi_driver::{CsiDriver, NAME, PAGE};
use crate::harness::lab::Lab;
use crate::harness::wait::eventually;

/// kubelet mounts an attached volume only after a status report, which it makes every 10 s.
const POD_RETURNS: Duration = Duration::from_secs(40);

#[test]
fn a_driver_that_left_cleanly_registers_offline_and_the_cloud_hears_of_it() {
    let mut lab = Lab::start(&[]);
    let pages = BTreeSet::from([PAGE.to_owned()]);
    let driver = CsiDriver::start(&lab);
    add_pod_with_volume(&lab);
    lab.await_pages(&pages);

    // As at a graceful shutdown, the cloud hears that the driver has gone and the volume is unused.
    drop(driver);
    eventually("the driver has left", || {
        !lab.kubectl("get csinode/edge-1 node/edge-1 -o json")
            .contains("the-box")
    });
    lab.run(&["node-off"]);
    lab.kubectl(r#"patch node edge-1 --subresource=status -p {"status":{"volumesInUse":null}}"#);
    eventually("the agent has heard", || {
        lab.ask_agent("/api/v1/nodes/edge-1")["status"]["volumesInUse"].is_null()
    });

    lab.run(&["cut"]);
    lab.power_off();
    let _driver = CsiDriver::start(&lab);
    lab.power_on(&pages, POD_RETURNS);
    lab.run(&["heal"]);
    eventually("the cloud has the driver", || is_registered(&lab));

    lab.run(&["cut"]);
    lab.power_off();
    lab.power_on(&pages, POD_RETURNS);
    lab.kubectl("delete node edge-1");
    eventually("the CSINode goes with it", || {
        lab.kubectl("get csinodes -o name").is_empty()
    });
    lab.run(&["heal"]);
    eventually("the Node is back with its driver", || is_registered(&lab));
    lab.await_condition("node/edge-1", "Ready", "True");
}

/// The driver must be running.
pub fn add_pod_with_volume(lab: &Lab) {
    eventually("the driver registers", || is_registered(lab));
    lab.apply("node/manifests/csi-volume.yaml");
    let attachment = || {
        lab.kubectl("get volumeattachments -o name")
            .trim()
            .to_owned()
    };
    eventually("the volume is to be attached", || !attachment().is_empty());
    lab.kubectl(&format!(
        r#"patch {} --subresource=status -p {{"status":{{"attached":true}}}}"#,
        attachment()
    ));
}

/// By the cloud's CSINode, and the annotation and label of its Node.
fn is_registered(lab: &Lab) -> bool {
    let found = lab.kubectl("get csinode/edge-1 node/edge-1 --ignore-not-found -o json");
    let found: Value = serde_json::from_str(&found).unwrap_or_default();
    let (csi_node, node) = (&found["items"][0], &found["items"][1]["metadata"]);
    csi_node["spec"]["drivers"][0]["name"] == NAME
        && node["annotations"]["csi.volume.kubernetes.io/nodeid"] == r#"{"disk.test":"the-box"}"#
        && node["labels"]["disk.test/zone"] == "a"
}
