//! A pod that is annotated as a Service's endpoint for its own node.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::objects::{after, items};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::watch_pods;
use crate::services::{prepare, reader, slices_of};

fn add_service(site: &Site, name: &str, selector: Value) {
    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP", "targetPort": "dns"}]);
    site.create(
        "services",
        &json!({"metadata": {"name": name}, "spec": {"selector": selector, "ports": ports}}),
    );
    for manager in ["endpointslice-controller.k8s.io", "other"] {
        let labels = json!({"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": manager});
        let slice = json!({
            "metadata": {"generateName": format!("{name}-"), "labels": labels}, "addressType": "IPv4",
            "endpoints": [{"addresses": ["10.9.9.9"], "nodeName": "cloud"}], "ports": [{"name": "dns", "port": 53, "protocol": "UDP"}],
        });
        site.admin
            .post(
                &format!(
                    "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices",
                    site.name
                ),
                &slice,
            )
            .ok();
    }
}

fn slices(site: &Site, service: &str) -> String {
    format!(
        "{}?labelSelector=kubernetes.io/service-name%3D{service}",
        slices_of(site)
    )
}

#[test]
fn it_is_the_only_endpoint_while_it_is_ready_online_and_offline() {
    let mut site = prepare(Cluster::shared()).started();
    let _kubelet = watch_pods(&site);
    let before_the_view = after(&site.admin.get(&slices_of(&site)).ok());
    add_service(&site, "dns", json!({"k8s-app": "dns"}));
    add_service(&site, "manual", Value::Null);
    let report = |client: &Client, site: &Site, pod: &str, address: &str, ready: &str| {
        let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"$patch": "replace"}, {"ip": address}], "conditions": [{"type": "Ready", "status": ready}]});
        client
            .patch(
                &site.path(&format!("pods/{pod}/status")),
                &json!({"status": status}),
            )
            .ok();
    };
    for name in ["dns", "manual"] {
        let ports = json!([{"name": "dns", "containerPort": 5353, "protocol": "UDP"}]);
        site.add_pod(
            name,
            json!({"containers": [{"name": "main", "image": "dns:1", "ports": ports}]}),
        );
        let annotation =
            json!({"metadata": {"annotations": {"holdfast/local-endpoint-for": name}}});
        site.admin
            .patch(&site.path(&format!("pods/{name}")), &annotation)
            .ok();
    }
    let (proxy, cloud) = (reader(&site, "kube-proxy"), ["10.9.9.9:53"; 2]);
    let await_endpoints = |site: &Site, service: &str, expected: &[&str]| {
        eventually(&format!("{service} has {expected:?}"), || {
            let list = proxy.get(&slices(site, service)).ok();
            let of_slice = |slice: &Value| {
                let endpoints = slice["endpoints"].as_array().unwrap().iter();
                Vec::from_iter(endpoints.map(|it| {
                    format!(
                        "{}:{}",
                        it["addresses"][0].as_str().unwrap(),
                        slice["ports"][0]["port"]
                    )
                }))
            };
            items(&list)
                .iter()
                .flat_map(of_slice)
                .eq(expected.iter().copied())
        });
    };
    await_endpoints(&site, "dns", &cloud);
    let path = slices(&site, "dns");
    let mut watch = proxy.watch(&path, "resourceVersion=0");
    assert!(
        [watch.change(), watch.change()]
            .iter()
            .all(|it| it["type"] == "ADDED")
    );

    for pod in ["manual", "dns"] {
        report(&site.admin, &site, pod, "10.0.0.5", "True");
    }
    await_endpoints(&site, "dns", &["10.0.0.5:5353"]);
    await_endpoints(&site, "manual", &cloud);
    assert!(format!("{}{}", watch.change(), watch.change()).contains("10.0.0.5"));

    // This one comes from the server, and cannot be corrected.
    let mut forwarded = proxy.watch(&path, &before_the_view);
    assert!(format!("{}{}", forwarded.change(), forwarded.change()).contains("10.0.0.5"));
    report(&site.admin, &site, "dns", "10.0.0.4", "True");
    forwarded.expect_gone();

    site.restart_offline();
    await_endpoints(&site, "dns", &["10.0.0.4:5353"]);
    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    report(&kubelet, &site, "dns", "10.0.0.5", "False");
    await_endpoints(&site, "dns", &cloud);
    report(&kubelet, &site, "dns", "10.0.0.6", "True");
    await_endpoints(&site, "dns", &["10.0.0.6:5353"]);

    site.heal();
    site.admin.delete(&site.path("pods/dns")).ok();
    await_endpoints(&site, "dns", &cloud);
}
