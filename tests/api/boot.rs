//! Starting without the cloud.

use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::harness::http::{JSON, PROTOBUF, query};
use crate::harness::objects::{items, lease, named};
use crate::harness::site::{LEASES, Site};
use crate::harness::wait::PATIENCE;

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

#[test]
fn kubelets_start_is_answered_without_waiting_for_a_silent_server() {
    let mut site = Site::stock();
    site.set("settings", "");
    site.create("secrets", &named("password"));
    let volumes = json!([
        {"name": "a", "configMap": {"name": "settings"}},
        {"name": "b", "secret": {"secretName": "password"}},
    ]);
    site.add_pod("web", json!({"volumes": volumes}));
    site.await_right(&site.only("secrets", "password"));
    let kubelet = site
        .local
        .with("accept", &format!("{PROTOBUF},{JSON}"))
        .with("user-agent", "kubelet/v1.34.3");
    let lists = [
        format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name),
        "/api/v1/services?fieldSelector=spec.clusterIP%21%3DNone".to_owned(),
        site.pods(),
        site.only("configmaps", "settings"),
        site.only("secrets", "password"),
    ]
    .map(|path| query(&path, "limit=500&resourceVersion=0"));
    for path in &lists {
        kubelet.get(path).ok();
    }
    // kubelet creates its CSINode and never reads it again, yet exits if it is told 404 offline.
    let csi_node = format!("{CSI_NODES}/{}", site.name);
    kubelet.get(&csi_node).refused(404);
    let created = json!({"metadata": {"name": site.name}, "spec": {"drivers": []}});
    kubelet.post(CSI_NODES, &created).expect(201);

    site.agent.kill();
    site.link.black_hole();
    site.agent.start();
    // Well short of any dial timeout.
    let kubelet = kubelet.timeout(Duration::from_secs(3));
    kubelet
        .post("/api/v1/nodes", &named(&site.name))
        .refused(409);
    assert_eq!(
        kubelet.get(&query(&site.node(), "timeout=10s")).ok()["kind"],
        "Node"
    );
    for parameters in ["resourceVersion=0", ""] {
        assert_eq!(
            kubelet.get(&query(&csi_node, parameters)).ok()["kind"],
            "CSINode"
        );
    }
    let own_lease = format!("{LEASES}/{}?timeout=10s", site.name);
    assert_eq!(kubelet.get(&own_lease).ok()["kind"], "Lease");
    kubelet.put(&own_lease, &lease(&site.name, &site.name)).ok();
    for path in &lists {
        assert!(!items(&kubelet.get(path).ok()).is_empty(), "{path}");
    }
}

#[test]
fn an_agent_started_in_a_black_hole_goes_online_by_itself() {
    let mut site = Site::stock();
    site.agent.kill();
    site.link.black_hole();
    site.agent.start();
    site.agent.await_link("down", PATIENCE);

    site.heal();
    assert_eq!(
        site.local.get("/version").ok(),
        site.direct.get("/version").ok()
    );
}

#[test]
fn a_lost_store_never_reads_as_no_pods() {
    let mut site = Site::stock();
    for index in 0..10 {
        site.add_pod(&format!("pod-{index}"), json!({}));
    }
    assert_eq!(items(&site.local.get(&site.pods()).ok()).len(), 10);
    site.agent.kill();
    fs::remove_dir_all(site.agent.root.join("store")).unwrap();

    site.reboot_offline();
    for parameters in ["", "limit=500&resourceVersion=0", "watch=true"] {
        site.local
            .get(&query(&site.pods(), parameters))
            .refused(503);
    }
    site.local.get(&site.node()).refused(503);
    site.local
        .get(&format!("{CSI_NODES}/{}", site.name))
        .refused(503);

    site.heal();
    assert_eq!(items(&site.local.get(&site.pods()).ok()).len(), 10);
}
