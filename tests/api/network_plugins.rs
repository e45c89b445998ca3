//! What Calico with `host-local` addresses and Multus need in order to start pods offline. The requests are
//! those of Calico 3.31 and Multus 4.2, as the API server's audit log showed them.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::accounts::{self, AccountPod, rule, set_rights, user};
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, JSON, PROTOBUF, Reply};
use crate::harness::objects::{after, condition, named, now};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::{self, named_by};
use crate::pod_tokens::token_in;

const POD_IP: &str = "cni.projectcalico.org/podIP";
const NODE_IP: &str = "projectcalico.org/IPv4Address";
const NETWORK_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

fn annotation(object: &Value, key: &str) -> Value {
    object["metadata"]["annotations"][key].clone()
}

/// A site whose agent finds its CNI configuration in the directory.
fn site_with_plugin(config: &Value) -> (Site, PathBuf) {
    let (mut site, directory) = (Site::prepare(Cluster::shared()), scratch::directory());
    for (flag, name) in [
        ("--cni-conf-dir", ""),
        ("--container-runtime-endpoint", "absent.sock"),
    ] {
        site.agent
            .flag(flag, directory.join(name).to_str().unwrap());
    }
    fs::write(directory.join("10.conflist"), config.to_string()).unwrap();
    let runtime = json!({"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2"}}});
    site.admin
        .patch(&format!("{}/status", site.node()), &runtime)
        .ok();
    (site, directory)
}

fn calico(ipam: &str) -> Value {
    json!({"plugins": [{"type": "calico", "datastore_type": "kubernetes", "ipam": {"type": ipam}}, {"type": "portmap"}]})
}

fn add_running_pod(site: &Site, name: &str) -> Value {
    site.add_pod(name, json!({}));
    let time = now();
    let container = json!({
        "name": "main", "image": "pause", "imageID": "", "ready": true, "started": true, "restartCount": 1,
        "state": {"running": {"startedAt": time}},
        "lastState": {"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": time, "finishedAt": time}},
        "resources": {"requests": {"cpu": "100m"}}, "volumeMounts": [{"name": "t", "mountPath": "/t", "readOnly": true}],
        "user": {"linux": {"uid": 0, "gid": 0, "supplementalGroups": [0, 10]}},
    });
    let status = json!({"status": {
        "phase": "Running", "podIP": "10.244.0.2", "podIPs": [{"ip": "10.244.0.2"}], "hostIP": "192.0.2.2", "startTime": time,
        "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": time}], "containerStatuses": [container],
    }});
    site.local
        .patch(&site.path(&format!("pods/{name}/status")), &status)
        .ok()
}

/// `install-cni` and `calico-node -startup`. Returns the CNI plugin's client.
fn start_calico(site: &Site, node: &Client, tiers: &str, address: &str) -> Client {
    let request = json!({"spec": {"audiences": [], "expirationSeconds": 86400}});
    let issued = node
        .post(&site.path("serviceaccounts/cni/token"), &request)
        .ok();
    node.get("/api/v1/nodes/foo").refused(404);
    let mut object = node.get(&site.node()).ok();
    object["metadata"]["annotations"][NODE_IP] = address.into();
    let status = format!("{}/status", site.node());
    assert_eq!(
        annotation(&node.put(&status, &object).ok(), NODE_IP),
        address
    );
    let tier = json!({"apiVersion": format!("{}.test/v1", site.name), "kind": "Widget", "metadata": {"name": "default"}});
    let created = node.post(tiers, &tier);
    assert!(created.status == 201 || created.refused(409)["reason"] == "AlreadyExists");
    let is_up = json!({"type": "NetworkUnavailable", "status": "False", "reason": "CalicoIsUp", "message": address, "lastHeartbeatTime": now()});
    node.patch(&status, &json!({"status": {"conditions": [is_up]}}))
        .ok();
    site.agent.pod_client().bearer(token_in(&issued))
}

fn calico_add(site: &Site, cni: &Client, name: &str, address: &str) {
    let path = site.path(&format!("pods/{name}"));
    let pod = cni.get(&path).ok();
    cni.get(&site.node()).ok();
    cni.get(&format!("/api/v1/namespaces/{}", site.name)).ok();
    let patch =
        json!({"metadata": {"uid": pod["metadata"]["uid"], "annotations": {POD_IP: address}}});
    assert_eq!(
        annotation(&cni.patch(&format!("{path}/status"), &patch).ok(), POD_IP),
        address
    );
}

fn add_calico(site: &Site) -> AccountPod {
    site.create("serviceaccounts", &named("cni"));
    set_rights(
        site,
        "cni",
        &[
            rule(&["pods", "nodes", "namespaces"], &["get"]),
            rule(&["pods/status"], &["patch"]),
        ],
    );
    let rules = [
        rule(&["serviceaccounts/token", "widgets"], &["create"]),
        rule(&["pods", "nodes"], &["get", "list", "watch"]),
        rule(&["nodes/status"], &["patch", "update"]),
    ];
    AccountPod::add_with(
        site,
        "calico",
        &rules,
        json!({"spec": {"hostNetwork": true}}),
    )
}

#[test]
fn calico_starts_its_pods_after_a_month_offline_and_the_cloud_then_hears_of_them() {
    let (mut site, _) = site_with_plugin(&calico("host-local"));
    let clock = site.agent.fake_clock();
    let mut site = site.started();
    let (tiers, calico) = (site.add_widgets(), add_calico(&site));
    let pods = Vec::from_iter((0..40).map(|n| format!("web-{n}")));
    for pod in &pods {
        add_running_pod(&site, pod);
    }
    let cni = start_calico(&site, &calico.client(&site), &tiers, "192.0.2.2/24");
    for pod in &pods[1..] {
        calico_add(&site, &cni, pod, "10.244.0.2/32");
    }
    assert_eq!(named_by(&site, "obstacles", "network").unwrap(), ["web-0"]);
    calico_add(&site, &cni, "web-0", "10.244.0.2/32");
    assert_eq!(named_by(&site, "obstacles", "network"), None);
    calico.client(&site).get(&site.path("pods")).ok();

    clock.set("+30d");
    accounts::reboot_offline(&mut site);
    let felix = calico.client(&site);
    let cni = start_calico(&site, &felix, &tiers, "192.0.2.9/24");
    let mut watch = felix.watch(
        &site.path("pods"),
        &after(&felix.get(&site.path("pods")).ok()),
    );
    calico_add(&site, &cni, "web-0", "10.244.0.7/32");
    assert_eq!(
        annotation(&watch.expect("MODIFIED", "web-0"), POD_IP),
        "10.244.0.7/32"
    );
    for pod in &pods {
        calico_add(&site, &cni, pod, "");
        calico_add(&site, &cni, pod, "10.244.0.9/32");
    }

    // One is made anew meanwhile, and must not get its namesake's address.
    site.remove_pod("web-1");
    site.add_pod("web-1", json!({}));
    clock.set("+0");
    accounts::reboot_offline(&mut site);
    site.heal();
    let in_cloud = |pod: &str| {
        annotation(
            &site.admin.get(&site.path(&format!("pods/{pod}"))).ok(),
            POD_IP,
        )
    };
    eventually("the cloud has the pods' addresses", || {
        pods.iter()
            .all(|pod| pod == "web-1" || in_cloud(pod) == "10.244.0.9/32")
    });
    eventually("the cloud has the Node's", || {
        let node = site.admin.get(&site.node()).ok();
        annotation(&node, NODE_IP) == "192.0.2.9/24"
            && condition(&node, "NetworkUnavailable")["message"] == "192.0.2.9/24"
    });
    assert!(in_cloud("web-1").is_null());
    eventually("each was replayed once, in the plugin's name", || {
        site.cluster.patches_by(&user(&site, "cni")) == 2 * pods.len() - 1
    });
    assert!(
        !site.agent.log().contains("dropped"),
        "{}",
        site.agent.log()
    );
}

/// Multus updates the whole pod, in protobuf, and may not patch. The server encodes the body for it here.
fn multus_add(site: &Site, multus: &Client, status: &str, change: Value) -> Reply {
    let path = site.path("pods/web");
    multus.get(&path).ok();
    let mut patch = change;
    patch["metadata"]["annotations"][NETWORK_STATUS] = status.into();
    let body = site
        .admin
        .with("accept", PROTOBUF)
        .patch(&format!("{path}/status?dryRun=All"), &patch)
        .expect(200)
        .body;
    multus.with("accept", &format!("{PROTOBUF},{JSON}")).send(
        "PUT",
        &format!("{path}/status"),
        PROTOBUF,
        &body,
    )
}

#[test]
fn multus_updates_a_pod_offline_and_that_is_replayed_as_an_update() {
    let bridge = json!({"plugins": [{"type": "bridge", "ipam": {"type": "host-local"}}]});
    let mut site =
        site_with_plugin(&json!({"plugins": [{"type": "multus", "delegates": [bridge]}]}))
            .0
            .started();
    let rules = [
        rule(&["pods", "pods/status"], &["get", "update"]),
        rule(&["events"], &["create"]),
    ];
    let multus = AccountPod::add_with(
        &site,
        "multus",
        &rules,
        json!({"spec": {"hostNetwork": true}}),
    );
    let (pod, client) = (add_running_pod(&site, "web"), multus.client(&site));
    let event = |name: &str| {
        json!({
            "metadata": {"name": name}, "reason": "AddedInterface",
            "involvedObject": {"kind": "Pod", "namespace": pod["metadata"]["namespace"], "name": "web"},
        })
    };
    assert_eq!(named_by(&site, "obstacles", "network").unwrap(), ["web"]);
    multus_add(&site, &client, "first", json!({})).ok();
    client.post(&site.path("events"), &event("first")).ok();
    assert_eq!(
        ["obstacles", "warnings"].map(|weight| named_by(&site, weight, "network")),
        [None, None]
    );

    accounts::reboot_offline(&mut site);
    multus_add(
        &site,
        &client,
        "second",
        json!({"status": {"phase": "Failed"}}),
    )
    .refused(503);
    assert_eq!(
        annotation(
            &multus_add(&site, &client, "second", json!({})).ok(),
            NETWORK_STATUS
        ),
        "second"
    );
    client.post(&site.path("events"), &event("second")).ok();
    // That was for the version before.
    assert_eq!(
        multus_add(&site, &client, "third", json!({})).refused(409)["reason"],
        "Conflict"
    );
    let kubelets = site
        .local
        .with("user-agent", "kubelet/v1")
        .get(&site.pods())
        .text();
    assert!(
        kubelets.contains(&format!(r#""{NETWORK_STATUS}":"second""#)),
        "{kubelets}"
    );

    site.heal();
    eventually("the cloud has the annotation and the Event", || {
        annotation(&site.admin.get(&site.path("pods/web")).ok(), NETWORK_STATUS) == "second"
            && site.admin.answers(&site.path("events/second"))
    });
    assert_eq!(
        site.admin.get(&site.path("pods/web")).ok()["status"],
        pod["status"]
    );
    let creates = || {
        site.cluster
            .requests_by(&user(&site, "multus"))
            .iter()
            .filter(|it| it["objectRef"]["resource"] == "events")
            .count()
    };
    eventually("both Events were its own", || creates() == 2);
}

#[test]
fn check_names_a_plugin_that_cannot_start_offline_and_the_setting_that_mends_it() {
    let (site, directory) = site_with_plugin(&calico("calico-ipam"));
    site.add_pod("web", json!({}));
    let site = site.started();
    site.local.get(&site.pods()).ok();
    for (first, second, said) in [
        (calico("calico-ipam"), json!({}), "usePodCidr"),
        (
            json!({"type": "multus-shim"}),
            calico("calico-ipam"),
            "usePodCidr",
        ),
        (
            json!({"type": "multus", "delegates": [{"type": "cilium-cni"}]}),
            json!({}),
            "CiliumNode",
        ),
        (
            json!({"type": "calico", "ipam": {"type": "host-local"}}),
            json!({}),
            "datastore_type",
        ),
        (
            json!({"type": "macvlan", "ipam": {"type": "whereabouts"}}),
            json!({}),
            "whereabouts",
        ),
    ] {
        fs::write(directory.join("10.conflist"), first.to_string()).unwrap();
        fs::write(directory.join("20.conflist"), second.to_string()).unwrap();
        eventually(&format!("an obstacle says {said}"), || {
            operator::json(&site, "check")["obstacles"]
                .to_string()
                .contains(said)
        });
    }
}

#[test]
fn short_lived_pods_do_not_push_out_what_the_plugin_read_of_a_lasting_one() {
    let mut site = Site::stock();
    let cni =
        AccountPod::add(&site, "cni", &[rule(&["pods", "configmaps"], &["get"])]).client(&site);
    site.add_pod("lasting", json!({}));
    cni.get(&site.path("pods/lasting")).ok();
    let mut kubelet = operator::watch_pods(&site);
    for n in 0..20 {
        let name = format!("job-{n}");
        site.add_pod(&name, json!({}));
        kubelet.expect("ADDED", &name);
        cni.get(&site.path(&format!("pods/{name}"))).ok();
        site.remove_pod(&name);
        while kubelet.change()["type"] != "DELETED" {}
    }
    // An identity may have 512 entries, so the last few of these each take another's place.
    for n in 0..500 {
        cni.get(&site.path(&format!("configmaps/{n}"))).refused(404);
    }
    accounts::reboot_offline(&mut site);
    cni.get(&site.path("pods/lasting")).ok();
}
