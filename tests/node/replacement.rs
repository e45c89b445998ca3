//! Pods that kubelet ends while no controller can replace them.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::device_plugin;
use crate::harness::lab::{AGENT_URL, Lab};
use crate::harness::objects::items;
use crate::harness::wait::{PATIENCE, eventually, throughout, within};

const EVICTION_INTERVAL: Duration = Duration::from_secs(10);
const PODS: &str = "get pods -o jsonpath={.items[*]['metadata.uid','status.phase']}";

#[test]
fn a_pod_that_is_refused_or_evicted_offline_comes_back_and_the_cloud_has_one_of_it() {
    let mut lab = Lab::start(&[]);
    let pages = BTreeSet::from(["front", "empty"].map(String::from));
    let plugin = device_plugin::start(&lab, 1);
    lab.apply("node/manifests/replaced.yaml");
    lab.await_pages(&pages);
    eventually("the cloud has both running", || {
        lab.kubectl(PODS).ends_with("Running Running")
    });
    let before = lab.kubectl(PODS);

    lab.run(&["cut"]);
    lab.power_off();
    drop(plugin);
    lab.start_agent("edge", &[]);
    lab.run(&["node-up", AGENT_URL]);
    let has_ended = |app: &str| {
        let pods = lab.ask_agent("/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-1");
        let mut pods = items(&pods).iter();
        pods.any(|pod| {
            pod["metadata"]["labels"]["app"] == app && pod["status"]["phase"] == "Failed"
        })
    };
    eventually("kubelet refuses the pod", || has_ended("camera"));
    let _plugin = device_plugin::start(&lab, 1);
    let fill = "echo full >/spool/index.html && head -c 2000000 /dev/zero >/spool/large";
    eventually("the other runs", || lab.exec("spool", fill).is_ok());
    // kubelet measures volumes every minute or two.
    within(PATIENCE * 3, "kubelet evicts it", || has_ended("spool"));
    within(PATIENCE * 2, "both are back", || lab.pages() == pages);
    throughout(EVICTION_INTERVAL * 2, "they stay", || lab.pages() == pages);

    let stale = lab.kubectl("get pods -o jsonpath={.items[*].status.podIP}");
    lab.run(&["heal"]);
    eventually("the cloud has heard of both", || {
        let now = lab.kubectl("get pods -o jsonpath={.items[*].status.podIP}");
        now.split(' ').count() == 2
            && now
                .split(' ')
                .all(|it| !stale.split(' ').any(|old| old == it))
    });
    assert_eq!(lab.kubectl(PODS), before);
    assert_eq!(lab.pages(), pages);
}
