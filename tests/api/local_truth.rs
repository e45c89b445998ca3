//! What kubelet reports offline, as the node's other clients see it.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, condition, items, noise, version};
use crate::harness::process::{Daemon, command};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::{self, DURATION, annotate, await_condition};
use crate::services::{SERVICES, add_service, add_slice, addresses, prepare, reader, slices_of};

fn kubelet(site: &Site) -> Client {
    site.local.with("user-agent", "kubelet/v1.34.3")
}

fn report(client: &Client, site: &Site, pod: &str, status: Value) -> Value {
    let (path, body) = (
        site.path(&format!("pods/{pod}/status")),
        json!({"status": status}),
    );
    let kind = "application/strategic-merge-patch+json";
    client
        .send("PATCH", &path, kind, body.to_string().as_bytes())
        .ok()
}

fn add_running_pod(site: &Site, name: &str, spec: Value) -> Value {
    site.add_pod(name, spec);
    let conditions =
        json!([{"type": "Ready", "status": "True"}, {"type": "Initialized", "status": "True"}]);
    let status = json!({"phase": "Running", "podIP": "10.0.0.5", "podIPs": [{"ip": "10.0.0.5"}], "conditions": conditions});
    report(&site.admin, site, name, status)
}

/// As kubelet words it.
fn moved(ready: &str) -> Value {
    json!({
        "podIP": "10.0.0.9", "$setElementOrder/podIPs": [{"ip": "10.0.0.9"}],
        "podIPs": [{"ip": "10.0.0.9"}, {"$patch": "delete", "ip": "10.0.0.5"}],
        "conditions": [{"type": "Ready", "status": ready}],
    })
}

fn report_move(site: &Site, ready: bool) {
    let status = moved(if ready { "True" } else { "False" });
    report(&kubelet(site), site, "web", status);
}

/// With a Service `web` of a local pod and a remote one.
fn site_with_endpoints() -> (Site, Client, Value) {
    let site = prepare(Cluster::shared()).started();
    let pod = add_running_pod(&site, "web", json!({}));
    let ready = json!({"ready": true, "serving": true, "terminating": false});
    let target = json!({"kind": "Pod", "name": "web", "namespace": site.name, "uid": pod["metadata"]["uid"]});
    let endpoints = json!([
        {"addresses": ["10.0.0.5"], "conditions": ready, "nodeName": site.name, "targetRef": target},
        {"addresses": ["10.0.1.5"], "conditions": ready, "nodeName": "far"},
    ]);
    add_service(&site, json!({"name": "web"}), json!({}));
    let slice = add_slice(&site, "web", endpoints);
    site.local.get(&site.pods()).ok();
    let proxy = reader(&site, "kube-proxy");
    (site, proxy, slice)
}

#[test]
fn endpoints_follow_a_pod_offline_and_return_to_the_clouds() {
    let (site, proxy, slice) = site_with_endpoints();
    let path = slices_of(&site);
    let mut watch = proxy.watch(&path, "allowWatchBookmarks=true");
    watch.expect("ADDED", "web");
    site.cut();

    let mut versions = vec![slice["metadata"]["resourceVersion"].clone()];
    for ready in [false, true] {
        report_move(&site, ready);
        let shown = watch.expect("MODIFIED", "web");
        assert_eq!(addresses(&shown), ["10.0.0.9", "10.0.1.5"]);
        assert_eq!(shown["endpoints"][0]["conditions"]["ready"], ready);
        assert_eq!(shown["endpoints"][1], slice["endpoints"][1]);
        assert_eq!(items(&proxy.get(&path).ok()), std::slice::from_ref(&shown));
        // client-go hands on only an update whose version differs, and takes up from the last that it saw.
        assert!(!versions.contains(&shown["metadata"]["resourceVersion"]));
        versions.push(shown["metadata"]["resourceVersion"].clone());
        let bookmark = watch.event().unwrap();
        assert_eq!(bookmark["type"], "BOOKMARK");
        assert_eq!(
            version(&bookmark["object"]),
            version(&proxy.get(&path).ok())
        );
    }
    let well_formed = |it: &Value| {
        let text = it.as_str().unwrap();
        text.parse::<i64>().unwrap().to_string() == text
    };
    assert!(versions.iter().all(well_formed), "{versions:?}");
    let from_invented = format!("watch=1&resourceVersion={}", versions[1].as_str().unwrap());
    proxy.get(&query(&path, &from_invented)).refused(410);

    site.heal();
    proxy.get(&query(&path, &from_invented)).refused(410);
    assert_eq!(watch.expect("MODIFIED", "web"), slice);
}

#[test]
fn a_deleted_pods_status_is_let_go_though_the_link_never_stays_up() {
    let (site, proxy, _) = site_with_endpoints();
    let first_address = || addresses(&items(&proxy.get(&slices_of(&site)).ok())[0])[0].to_owned();
    assert_eq!(first_address(), "10.0.0.5");
    site.cut();
    report_move(&site, false);
    eventually("the pod has moved", || first_address() == "10.0.0.9");
    site.remove_pod("web");
    eventually("the slice is the cloud's again", || {
        site.heal();
        site.local.get(&site.pods()).ok();
        site.cut();
        first_address() == "10.0.0.5"
    });
}

#[test]
fn a_client_that_was_not_watching_just_then_is_brought_up_to_date() {
    let (mut site, proxy, _) = site_with_endpoints();
    let path = slices_of(&site);
    proxy.watch(&path, "").expect("ADDED", "web");
    site.cut();
    let list = proxy.get(&path).ok();
    report(&kubelet(&site), &site, "web", moved("True"));
    let takes_up = || {
        let shown = proxy.watch(&path, &after(&list)).expect("MODIFIED", "web");
        assert_eq!(addresses(&shown)[0], "10.0.0.9");
    };
    takes_up();
    site.restart_offline();
    takes_up();

    // One that has just listed is sent nothing twice.
    let list = proxy.get(&path).ok();
    let mut watch = proxy.watch(&path, &format!("{}&timeoutSeconds=1", after(&list)));
    assert!(watch.rest().is_empty());
    // An address that the pod has lost may be another's.
    report(
        &kubelet(&site),
        &site,
        "web",
        json!({"podIP": null, "podIPs": null}),
    );
    assert_eq!(addresses(&items(&proxy.get(&path).ok())[0]), ["10.0.1.5"]);
}

#[test]
fn every_reader_but_kubelet_sees_the_merged_status_across_a_power_cut() {
    let mut site = Site::stock();
    let cloud = add_running_pod(&site, "web", json!({}));
    site.local.get(&site.pods()).ok();
    site.cut();
    assert_eq!(report(&kubelet(&site), &site, "web", moved("False")), cloud);
    let check = |site: &Site| {
        let got = site.local.get(&site.path("pods/web")).ok();
        assert_eq!(got["status"]["podIPs"], json!([{"ip": "10.0.0.9"}]));
        assert_eq!(condition(&got, "Ready")["status"], "False");
        assert_eq!(
            condition(&got, "Initialized"),
            condition(&cloud, "Initialized")
        );
        assert_eq!(items(&site.local.get(&site.pods()).ok()), [got]);
        assert_eq!(kubelet(site).get(&site.path("pods/web")).ok(), cloud);
    };
    check(&site);
    site.reboot_offline();
    check(&site);

    let mut watch = site.local.watch(&site.pods(), "");
    watch.expect("ADDED", "web");
    site.heal();
    assert_eq!(watch.expect("MODIFIED", "web"), cloud);
}

#[test]
fn a_pod_that_ran_to_its_end_stays_finished_and_the_cloud_is_told() {
    let mut site = Site::stock();
    let ended = |phase: &str, reason: &str| {
        let state = json!({"terminated": {"exitCode": 0, "reason": reason}});
        let container = json!({"name": "main", "image": "pause", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        json!({"phase": phase, "containerStatuses": [container]})
    };
    let mut shut_down = ended("Failed", "Error");
    shut_down["reason"] = "Terminated".into();
    let pods = [
        ("done", ended("Succeeded", "Completed")),
        ("shut-down", shut_down),
    ];
    for (name, _) in &pods {
        add_running_pod(&site, name, json!({"restartPolicy": "Never"}));
    }
    site.local.get(&site.pods()).ok();
    site.cut();
    for (name, status) in pods {
        report(&kubelet(&site), &site, name, status);
    }
    site.reboot_offline();
    report(&kubelet(&site), &site, "done", json!({"phase": "Pending"}));
    let phases = |client: &Client| {
        let list = client.get(&site.pods()).ok();
        json!(
            items(&list)
                .iter()
                .map(|pod| &pod["status"]["phase"])
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(phases(&kubelet(&site)), json!(["Succeeded", "Running"]));
    site.heal();
    eventually("the cloud knows", || {
        phases(&site.admin) == json!(["Succeeded", "Running"])
    });
}

#[test]
fn a_disk_that_cannot_be_read_for_a_while_forgets_neither_a_pods_end_nor_the_request() {
    let site = Site::stock();
    add_running_pod(&site, "done", json!({"restartPolicy": "Never"}));
    annotate(&site, DURATION, Some("1h"));
    // Too large for the agent to keep in memory.
    let padding = json!({"metadata": {"annotations": {"padding": noise(250_000)}}});
    let pod = site.path("pods/done");
    for object in [&pod, &site.node()] {
        site.admin.patch(object, &padding).ok();
        site.local.get(object).ok();
    }
    await_condition(&site, "True", "autonomy enabled successfully");
    site.cut();
    report(
        &kubelet(&site),
        &site,
        "done",
        json!({"phase": "Succeeded"}),
    );

    let mut strace = command("strace");
    strace.args(["-f", "-p", &site.agent.pid().to_string(), "-P"]);
    strace.arg(site.agent.root.join("store/boot.redb"));
    strace.args(["-e", "trace=pread64", "-e", "inject=pread64:error=EIO"]);
    let mut strace = Daemon::start(strace, scratch::directory().join("strace.log"));
    eventually("a read fails", || {
        let status = operator::json(&site, "status");
        assert_ne!(status["autonomy"]["requested"], false, "{status}");
        strace.log().contains("(INJECTED)")
    });
    site.heal();
    let has_heard = || site.admin.get(&pod).ok()["status"]["phase"] == "Succeeded";
    eventually("the cloud knows", has_heard);
    strace.terminate();
}

/// A Service that selects `app: web`, with a slice as the controller makes it.
fn add_selecting_service(site: &Site, name: &str, mut spec: Value, slice: Value) -> Value {
    spec["selector"] = json!({"app": "web"});
    spec["ports"] = json!([{"name": "http", "port": 80, "targetPort": "main"}]);
    site.create(
        "services",
        &json!({"metadata": {"name": name}, "spec": spec}),
    );
    add_managed_slice(site, name, name, slice)
}

fn add_managed_slice(site: &Site, name: &str, service: &str, mut slice: Value) -> Value {
    slice["addressType"] = "IPv4".into();
    slice["metadata"] = json!({"name": name, "labels": {
        "kubernetes.io/service-name": service,
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    }});
    site.admin.post(&slices_of(site), &slice).ok()
}

/// Its one pod has no address yet.
fn site_with_a_pending_backend() -> Site {
    let site = prepare(Cluster::shared()).started();
    let ports = json!([{"name": "main", "containerPort": 8080}]);
    let containers = json!([{"name": "main", "image": "pause", "ports": ports}]);
    site.add_pod(
        "web",
        json!({"containers": containers, "hostname": "one", "subdomain": "headless"}),
    );
    let label = json!({"metadata": {"labels": {"app": "web"}}});
    site.admin.patch(&site.path("pods/web"), &label).ok();
    site.local.get(&site.pods()).ok();
    site
}

fn far(address: &str) -> Value {
    json!({
        "endpoints": [{"addresses": [address], "conditions": {"ready": true}, "nodeName": "far"}],
        "ports": [{"name": "http", "port": 8080}],
    })
}

#[test]
fn a_pod_that_first_starts_offline_becomes_an_endpoint_until_the_cloud_has_heard() {
    let mut site = site_with_a_pending_backend();
    let placeholder = add_selecting_service(&site, "web", json!({}), json!({}));
    let (proxy, path) = (reader(&site, "kube-proxy"), slices_of(&site));
    proxy.watch(&path, "").expect("ADDED", "web");
    proxy.get(SERVICES).ok();
    site.reboot_offline();
    let mut watch = proxy.watch(&path, "");
    assert_eq!(watch.expect("ADDED", "web"), placeholder);

    for ready in [false, true] {
        report_move(&site, ready);
        let shown = watch.expect("MODIFIED", "web");
        assert_eq!(addresses(&shown), ["10.0.0.9"]);
        assert_eq!(shown["endpoints"][0]["conditions"]["ready"], ready);
        assert_eq!(
            shown["ports"],
            json!([{"name": "http", "port": 8080, "protocol": "TCP"}])
        );
    }
    site.heal();
    assert_eq!(addresses(&items(&proxy.get(&path).ok())[0]), ["10.0.0.9"]);
    assert_eq!(watch.expect("MODIFIED", "web"), placeholder);
}

#[test]
fn offline_a_service_with_a_ready_pod_here_has_no_endpoints_elsewhere_unless_it_is_headless() {
    let site = site_with_a_pending_backend();
    add_selecting_service(
        &site,
        "headless",
        json!({"clusterIP": "None"}),
        far("10.0.1.5"),
    );
    add_selecting_service(&site, "web", json!({}), far("10.0.1.5"));
    add_managed_slice(&site, "web-more", "web", far("10.0.1.6"));
    let (ingress, path) = (reader(&site, "traefik"), slices_of(&site));
    ingress.get(SERVICES).ok();
    let mut watch = ingress.watch(&path, "");
    let names = ["headless", "web", "web-more"];
    let cloud = names.map(|name| watch.expect("ADDED", name));
    site.cut();

    let mut after = |ready: &str| {
        report(&kubelet(&site), &site, "web", moved(ready));
        names.map(|name| watch.expect("MODIFIED", name))
    };
    let both = [
        ["10.0.1.5", "10.0.0.9"],
        ["10.0.1.5", "10.0.0.9"],
        ["10.0.1.6", "10.0.0.9"],
    ];
    assert_eq!(after("False").each_ref().map(addresses), both);
    let [headless, web, more] = after("True");
    assert_eq!(addresses(&headless), both[0]);
    assert_eq!(headless["endpoints"][1]["hostname"], "one");
    assert_eq!([addresses(&web), addresses(&more)], [["10.0.0.9"]; 2]);
    assert_eq!(after("False").each_ref().map(addresses), both);
    after("True");

    site.heal();
    for (name, expected) in names.iter().zip(both).skip(1) {
        assert_eq!(addresses(&watch.expect("MODIFIED", name)), expected);
    }
    assert_eq!(names.map(|name| watch.expect("MODIFIED", name)), cloud);
}

#[test]
fn only_a_pod_that_a_controller_would_replace_is_shown_to_kubelet_afresh() {
    let site = Site::stock();
    let pods = [
        ("bare", None, json!({})),
        ("job", Some("Job"), json!({"restartPolicy": "OnFailure"})),
        (
            "limited",
            Some("ReplicaSet"),
            json!({"activeDeadlineSeconds": 3600}),
        ),
        ("running", Some("ReplicaSet"), json!({})),
        ("web", Some("ReplicaSet"), json!({})),
    ];
    for (name, kind, spec) in &pods {
        add_running_pod(&site, name, spec.clone());
        let owner = kind.map(|kind| json!({"apiVersion": "holdfast.test/v1", "kind": kind, "name": "a", "uid": "a", "controller": true}));
        let owned = json!({"metadata": {"ownerReferences": Vec::from_iter(owner)}});
        site.admin
            .patch(&site.path(&format!("pods/{name}")), &owned)
            .ok();
    }
    let kubelet = kubelet(&site);
    kubelet.get(&site.pods()).ok();
    // The next list then has a version that the quiet view of the pods never reaches.
    site.set("unrelated", "");
    let list = kubelet.get(&site.pods()).ok();
    let mut watch = kubelet.watch(&site.pods(), &after(&list));
    site.cut();
    for (name, ..) in &pods {
        report(
            &kubelet,
            &site,
            name,
            json!({"phase": "Failed", "message": "Pod was rejected: no devices"}),
        );
    }
    // As when kubelet has restarted meanwhile.
    report(&kubelet, &site, "running", moved("True"));

    let hidden = watch.expect("DELETED", "web");
    assert_eq!(items(&kubelet.get(&site.pods()).ok()), &items(&list)[..4]);
    assert_eq!(items(&site.local.get(&site.pods()).ok()).len(), 5);
    assert_eq!(watch.expect("ADDED", "web"), hidden);
    assert_eq!(hidden["status"]["phase"], "Running");
}
