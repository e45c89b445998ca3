//! What kubelet writes only once: taken offline, kept through a power cut, and replayed once.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::http::{Client, JSON, PROTOBUF};
use crate::harness::link::Shape;
use crate::harness::objects::items;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";
const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
const ZONE: &str = "disk.test/zone";

fn kubelet(site: &Site) -> Client {
    site.local.with("user-agent", "kubelet/v1.34.3")
}

fn driver(name: &str, id: &str) -> Value {
    json!({"name": name, "nodeID": id, "topologyKeys": [ZONE], "allocatable": {"count": 8}})
}

fn csi_node(site: &Site) -> String {
    format!("{CSI_NODES}/{}", site.name)
}

/// Its CSINode has these drivers, and kubelet has read that and the Node.
fn site_with(drivers: Value) -> Site {
    let site = Site::stock();
    let object = json!({"metadata": {"name": site.name}, "spec": {"drivers": drivers}});
    kubelet(&site).post(CSI_NODES, &object).ok();
    kubelet(&site).get(&csi_node(&site)).ok();
    let by_name = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name);
    kubelet(&site).get(&by_name).ok();
    site
}

fn patch_node(site: &Site, metadata: Value) -> u16 {
    let path = format!("{}/status", site.node());
    kubelet(site)
        .patch(&path, &json!({"metadata": metadata}))
        .status
}

fn set_drivers(site: &Site, drivers: Value) {
    let mut object = kubelet(site).get(&csi_node(site)).ok();
    object["spec"]["drivers"] = drivers;
    kubelet(site).put(&csi_node(site), &object).ok();
}

/// The annotation, the label and the drivers.
fn registered(site: &Site, client: &Client) -> Value {
    let node = client.get(&site.node()).ok()["metadata"].take();
    let drivers = client.get(&csi_node(site)).ok()["spec"]["drivers"].take();
    json!([node["annotations"][NODE_IDS], node["labels"][ZONE], drivers])
}

fn register_driver(site: &Site) -> Value {
    let metadata = json!({"annotations": {NODE_IDS: "ids"}, "labels": {ZONE: "a"}});
    assert_eq!(patch_node(site, metadata), 200);
    let drivers = json!([driver("disk.test", "new")]);
    set_drivers(site, drivers.clone());
    json!(["ids", "a", drivers])
}

#[test]
fn a_driver_that_registers_offline_is_shown_after_a_power_cut_and_reaches_the_cloud_once() {
    let mut site = site_with(json!([
        driver("disk.test", "old"),
        driver("gone.test", "old")
    ]));
    let by_name = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name);
    site.cut();
    let mut watch = kubelet(&site).watch(&by_name, "");
    watch.expect("ADDED", &site.name);
    let expected = register_driver(&site);
    assert_eq!(
        watch.expect("MODIFIED", &site.name)["metadata"]["labels"][ZONE],
        "a"
    );
    site.reboot_offline();
    assert_eq!(registered(&site, &kubelet(&site)), expected);
    assert_eq!(registered(&site, &site.local), expected);

    site.heal();
    // It comes after the replay, and so is not undone by it.
    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "b"}})), 200);
    let expected = json!([expected[0], "b", expected[2]]);
    assert_eq!(registered(&site, &site.admin), expected);
    site.reboot_offline();
    assert_eq!(registered(&site, &kubelet(&site)), expected);
    site.heal();
    set_drivers(&site, Value::Null);
    let requests = site.cluster.requests_by(&site.user());
    let is_replayed =
        |it: &&Value| it["verb"] == "update" && it["userAgent"].to_string().contains("holdfast");
    // The server takes a changed driver only in two writes.
    assert_eq!(requests.iter().filter(is_replayed).count(), 2);
}

#[test]
fn a_power_cut_at_any_point_of_the_replay_loses_nothing() {
    let mut site = site_with(Value::Null);
    for requests in 1..=7 {
        site.cut();
        let id = requests.to_string();
        assert_eq!(
            patch_node(&site, json!({"annotations": {NODE_IDS: id}})),
            200
        );
        let drivers = json!([driver("disk.test", &id)]);
        set_drivers(&site, drivers.clone());
        let expected = json!([id, null, drivers]);

        // The replay reads and writes the Node, and then the CSINode.
        let replayed = |site: &Site| {
            let all = site.cluster.requests_by(&site.user());
            let is_replay = |it: &&Value| {
                it["objectRef"]["name"] == site.name
                    && ["get", "patch", "update"]
                        .iter()
                        .any(|verb| it["verb"] == *verb)
            };
            all.iter().filter(is_replay).count()
        };
        let before = replayed(&site);
        site.link.shape(Some(Shape {
            round_trip: Duration::from_millis(200),
            bits_per_second: 10_000_000,
        }));
        site.heal();
        eventually("it has got so far", || replayed(&site) >= before + requests);
        site.reboot_offline();
        assert_eq!(registered(&site, &kubelet(&site)), expected, "{requests}");
        site.link.shape(None);
        site.heal();
        eventually("the cloud has it", || {
            registered(&site, &site.admin) == expected
        });
    }
}

#[test]
fn what_a_replay_has_left_in_the_cloud_is_no_conflict_for_a_later_change() {
    let site = site_with(Value::Null);
    site.cut();
    let expected = register_driver(&site);
    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "b"}})), 200);
    // As if the link had gone between the replay's write and its reply.
    let replayed = json!({"metadata": {"labels": {ZONE: "b"}}});
    site.admin.patch(&site.node(), &replayed).ok();
    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "a"}})), 200);
    site.heal();
    eventually("the last state is replayed", || {
        registered(&site, &site.admin) == expected
    });
}

#[test]
fn in_a_conflict_the_cloud_wins_and_an_event_says_so() {
    let site = site_with(Value::Null);
    site.cut();
    let mut expected = register_driver(&site);
    let label = json!({"metadata": {"labels": {ZONE: "the-clouds"}}});
    site.admin.patch(&site.node(), &label).ok();
    expected[1] = "the-clouds".into();
    site.heal();
    for client in [&site.admin, &kubelet(&site)] {
        eventually("the rest is replayed", || {
            registered(&site, client) == expected
        });
    }
    let events = format!(
        "/api/v1/events?fieldSelector=reason%3DOfflineWriteDropped,involvedObject.name%3D{}",
        site.name
    );
    let events = site.admin.get(&events).ok();
    let [event] = items(&events) else {
        panic!("{events}")
    };
    assert!(event["message"].as_str().unwrap().contains(ZONE), "{event}");
}

#[test]
fn the_journal_takes_only_what_the_server_would_and_is_bounded() {
    let site = site_with(json!([driver("disk.test", "old")]));
    let labels = [
        ZONE,
        "plain",
        "topology.kubernetes.io/zone",
        "a.node.kubernetes.io/b",
        "notkubernetes.io/a",
        "kubernetes.io/role",
        "node-role.kubernetes.io/edge",
        "a.node-restriction.kubernetes.io/site",
        "a.k8s.io/b",
    ];
    let allowed =
        |value| labels.map(|key| patch_node(&site, json!({"labels": {key: value}})) == 200);
    let online = allowed("online");
    assert!(online.contains(&true) && online.contains(&false));
    let before = site.admin.get(&csi_node(&site)).ok();
    let encoded = site
        .admin
        .with("accept", PROTOBUF)
        .get(&csi_node(&site))
        .body;
    site.cut();
    assert_eq!(allowed("offline"), online);

    assert_eq!(
        patch_node(
            &site,
            json!({"annotations": {"large": "x".repeat(300_000)}})
        ),
        503
    );
    assert_eq!(
        patch_node(&site, json!({"annotations": {"number": 1}})),
        503
    );
    assert_eq!(patch_node(&site, json!({"finalizers": ["a.test/b"]})), 503);
    let mut stale = before.clone();
    stale["metadata"]["resourceVersion"] = "1".into();
    kubelet(&site).put(&csi_node(&site), &stale).refused(503);
    site.local.put(&csi_node(&site), &before).refused(503);

    set_drivers(&site, Value::Null);
    let kubelet = kubelet(&site).with("accept", &format!("{PROTOBUF},{JSON}"));
    kubelet
        .send("PUT", &csi_node(&site), PROTOBUF, &encoded)
        .ok();
    assert_eq!(kubelet.get(&csi_node(&site)).ok(), before);
}

#[test]
fn a_deleted_node_returns_with_its_drivers_only_if_kubelet_has_registered_since() {
    let mut site = site_with(Value::Null);
    let expected = register_driver(&site);
    let delete = |site: &Site| {
        site.admin.delete(&csi_node(site)).ok();
        site.admin.delete(&site.node()).ok();
    };
    site.reboot_offline();
    delete(&site);
    let node = json!({"kind": "Node", "apiVersion": "v1", "metadata": {"name": site.name}});
    kubelet(&site).post("/api/v1/nodes", &node).refused(409);
    site.reboot_offline();
    site.heal();
    eventually("it is back", || {
        site.admin.get(&csi_node(&site)).status == 200 && registered(&site, &site.admin) == expected
    });
    let owner = site.admin.get(&csi_node(&site)).ok()["metadata"]["ownerReferences"][0].take();
    assert_eq!(
        owner["uid"],
        site.admin.get(&site.node()).ok()["metadata"]["uid"]
    );

    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "b"}})), 200);
    site.cut();
    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "c"}})), 200);
    delete(&site);
    site.heal();
    assert_eq!(patch_node(&site, json!({"labels": {ZONE: "d"}})), 404);
}

#[test]
fn offline_kubelet_is_told_its_own_volumes_in_use_and_still_shown_the_clouds() {
    let site = site_with(Value::Null);
    site.cut();
    let volumes = json!(["kubernetes.io/csi/disk.test^one"]);
    let patch = json!({"status": {"volumesInUse": volumes}});
    let reply = kubelet(&site).patch(&format!("{}/status", site.node()), &patch);
    assert_eq!(reply.ok()["status"]["volumesInUse"], volumes);
    let shown = kubelet(&site).get(&site.node()).ok();
    assert_eq!(shown["status"]["volumesInUse"], Value::Null);
}

#[test]
fn kubelet_is_shown_its_own_addresses_and_devices_until_the_cloud_has_them() {
    let mut site = site_with(Value::Null);
    let status = format!("{}/status", site.node());
    let address = |address: &str| json!({"type": "InternalIP", "address": address});
    let before = json!({"addresses": [address("192.0.2.1")], "allocatable": {"cpu": "2", "a.test/camera": "0"}});
    site.admin.patch(&status, &json!({"status": before})).ok();
    site.local.get(&site.pods()).ok();
    site.local
        .get(&format!(
            "/api/v1/nodes?fieldSelector=metadata.name%3D{}",
            site.name
        ))
        .ok();
    site.reboot_offline();

    // The box has lost that address, so kubelet's pods wait for its report.
    let addresses = json!([address("192.0.2.2"), address("2001:db8::2")]);
    let report = json!({"addresses": [addresses[0], addresses[1], {"$patch": "replace"}], "allocatable": {"a.test/camera": "1"}});
    let pods = |site: &Site| {
        kubelet(site)
            .timeout(Duration::from_secs(2))
            .try_send("GET", &site.pods(), b"")
    };
    assert!(pods(&site).is_err());
    kubelet(&site)
        .send(
            "PATCH",
            &status,
            "application/strategic-merge-patch+json",
            json!({"status": report}).to_string().as_bytes(),
        )
        .ok();
    pods(&site).unwrap().ok();

    let is_own = |client: &Client| {
        let status = client.get(status.trim_end_matches("/status")).ok()["status"].take();
        status["addresses"] == addresses
            && status["allocatable"] == json!({"cpu": "2", "a.test/camera": "1"})
    };
    site.reboot_offline();
    assert!(is_own(&kubelet(&site)) && is_own(&site.local));
    site.heal();
    eventually("the cloud has them", || {
        assert!(is_own(&kubelet(&site)));
        is_own(&site.admin)
    });
}
