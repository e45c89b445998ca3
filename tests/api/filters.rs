//! What kubelet, kube-proxy and CoreDNS are shown differently.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, items, name, names, noise, widget_definition};
use crate::harness::site::{DEFINITIONS, Site};
use crate::harness::wait::eventually;
use crate::operator;
use crate::services::{add_service, add_slice, addresses, allow, prepare, reader, slices_of};

const KUBERNETES: &str = "/api/v1/namespaces/default/services";
const TOPOLOGY: &str = "openyurt.io/topologyKeys";

fn as_kubelet(site: &Site) -> Client {
    site.local
        .with("user-agent", "kubelet/v1.34.3 (linux/arm64)")
}

fn first(client: &Client, path: &str) -> Value {
    client.get(path).ok()["items"][0].take()
}

fn annotate(site: &Site, service: &str, key: &str, value: Option<&str>) {
    let change = json!({"metadata": {"annotations": {key: value}}});
    site.admin
        .patch(&site.path(&format!("services/{service}")), &change)
        .ok();
}

/// A slice `web` with an endpoint here, one on the node `near` and one on `far`.
fn add_spread_service(site: &Site, topology: &str) {
    add_service(
        site,
        json!({"name": "web", "annotations": {TOPOLOGY: topology}}),
        json!({}),
    );
    let on = |node: &str, address: &str| json!({"addresses": [address], "nodeName": node});
    let endpoints = json!([
        on(&site.name, "10.0.0.1"),
        on("near", "10.0.0.2"),
        on("far", "10.0.0.3")
    ]);
    add_slice(site, "web", endpoints);
}

fn move_to_pool(site: &Site, pool: &str) {
    let label = json!({"metadata": {"labels": {"apps.openyurt.io/nodepool": pool}}});
    site.admin.patch(&site.node(), &label).ok();
}

/// Defines its kind first. Returns the path of its collection.
fn add_openyurt_object(site: &Site, version: &str, kind: &str, mut object: Value) -> String {
    let (group, plural) = ("apps.openyurt.io", kind.to_lowercase() + "s");
    let mut definition = widget_definition(group, true);
    definition["metadata"]["name"] = format!("{plural}.{group}").into();
    definition["spec"]["scope"] = "Cluster".into();
    definition["spec"]["names"] = json!({"plural": plural, "kind": kind});
    definition["spec"]["versions"][0]["name"] = version.into();
    site.admin.post(DEFINITIONS, &definition).ok();
    object["apiVersion"] = format!("{group}/{version}").into();
    object["kind"] = kind.into();
    let path = format!("/apis/{group}/{version}/{plural}");
    eventually("it is made", || {
        site.admin.post(&path, &object).status == 201
    });
    path
}

#[test]
fn kubelet_alone_is_shown_the_way_to_the_agent_and_the_store_stays_as_the_server_wrote_it() {
    let mut site = Site::prepare(Cluster::start(&[]));
    site.grant(&site.user());
    site.agent
        .flag("--extra-resource-filters", "imagepullpolicy");
    site.create(
        "configmaps",
        &json!({"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": "CLUSTER\n"}}),
    );
    let config = "clientConnection:\n  kubeconfig: /var/lib/kube-proxy/kubeconfig.conf\n  qps: 0\nx:\n  kubeconfig: a:b\n";
    let system = "/api/v1/namespaces/kube-system/configmaps";
    site.admin
        .post(
            system,
            &json!({"metadata": {"name": "kube-proxy"}, "data": {"config.conf": config}}),
        )
        .ok();
    let env = json!([{"name": "KUBERNETES_SERVICE_HOST", "value": "api.test"}, {"name": "KUBERNETES_SERVICE_PORT", "value": "1"}]);
    site.add_pod(
        "web",
        json!({
            "initContainers": [{"name": "first", "image": "web:latest", "env": env}],
            "containers": [{"name": "main", "image": "web:latest", "env": env}, {"name": "told", "image": "web:1", "envFrom": [{"configMapRef": {"name": "endpoint"}}]}],
        }),
    );
    let mut site = site.started();
    let (kubelet, root_ca) = (
        as_kubelet(&site),
        site.only("configmaps", "kube-root-ca.crt"),
    );
    let kube_proxy = query(system, "fieldSelector=metadata.name%3Dkube-proxy");
    eventually("the Service exists", || {
        !items(&kubelet.get(KUBERNETES).ok()).is_empty()
    });

    let check = |site: &Site| {
        let service = first(&kubelet, KUBERNETES)["spec"].take();
        assert_eq!(service["clusterIPs"], json!(["127.0.0.1"]));
        let port = service["ports"][0]["port"].to_string();
        assert_ne!(port, "443");
        let pod = kubelet.get(&site.path("pods/web")).ok();
        assert_eq!(kubelet.watch(&site.pods(), "").expect("ADDED", "web"), pod);
        let container = &pod["spec"]["containers"][0];
        assert_eq!(
            json!([container["env"][0]["value"], container["env"][1]["value"]]),
            json!(["127.0.0.1", port])
        );
        assert_eq!(pod["spec"]["initContainers"][0]["env"], container["env"]);
        assert_eq!(
            pod["spec"]["containers"][1]["env"],
            json!([container["env"][1], container["env"][0]])
        );
        assert_eq!(container["imagePullPolicy"], "IfNotPresent");
        let bundle = first(&kubelet, &root_ca)["data"]["ca.crt"].take();
        assert_eq!(bundle, site.agent.authority() + "CLUSTER\n");
        assert_eq!(
            first(&kubelet, &kube_proxy)["data"]["config.conf"],
            config.replacen("kubeconfig", "#kubeconfig", 1)
        );
        for path in [KUBERNETES, &site.pods(), &root_ca, &kube_proxy] {
            assert_eq!(
                first(&site.local, path),
                first(&site.direct, path),
                "{path}"
            );
        }
    };
    check(&site);
    let (_, said) = operator::text(&site, "check");
    assert!(!said.contains("imagePullPolicy"), "{said}");
    // kubelet outlives the agent, from a version that only a bookmark had told it.
    let ahead = after(&site.set("moves-the-version-on", ""));
    site.agent.start();
    let again = kubelet
        .watch(KUBERNETES, &ahead)
        .expect("MODIFIED", "kubernetes");
    assert_eq!(again["spec"]["clusterIP"], "127.0.0.1");
    site.reboot_offline();
    check(&site);

    for flag in [
        "--disabled-resource-filters=*",
        "--enable-resource-filter=false",
        "--disabled-resource-filters=rootca",
    ] {
        let kept = site.agent.flags.clone();
        site.agent.flags.push(flag.into());
        site.reboot_offline();
        for path in [KUBERNETES, &root_ca, &kube_proxy] {
            assert_eq!(
                first(&kubelet, path),
                first(&site.direct, path),
                "{flag} {path}"
            );
        }
        site.agent.flags = kept;
    }
}

#[test]
fn kube_proxy_sees_a_service_come_and_go_with_its_annotations() {
    let mut site = prepare(Cluster::shared());
    site.agent.flag("--nodepool-name", "shop");
    let site = site.started();
    let (proxy, dns, path) = (
        reader(&site, "kube-proxy"),
        reader(&site, "coredns"),
        site.path("services"),
    );
    add_service(
        &site,
        json!({"name": "balanced"}),
        json!({"type": "LoadBalancer"}),
    );
    let mut watch = proxy.watch(&path, "");
    watch.expect("ADDED", "balanced");
    for (key, hides, shows) in [
        ("svc.openyurt.io/discard", "true", "false"),
        ("nodeport.openyurt.io/listen", "*, -shop", "depot, shop"),
    ] {
        annotate(&site, "balanced", key, Some(hides));
        watch.expect("DELETED", "balanced");
        annotate(&site, "balanced", "unseen", Some(hides));
        assert!(names(&proxy.get(&path).ok()).is_empty());
        assert_eq!(names(&dns.get(&path).ok()), ["balanced"]);
        annotate(&site, "balanced", key, Some(shows));
        watch.expect("ADDED", "balanced");
    }
}

#[test]
fn watchers_see_a_change_of_topology_of_the_pool_and_of_the_config() {
    let site = prepare(Cluster::start(&[]));
    allow(&site, &site.user(), "", &["nodepools", "configmaps"]);
    move_to_pool(&site, "shop");
    add_spread_service(&site, "kubernetes.io/hostname");
    let mut site = site.started();
    let (proxy, other, path) = (
        reader(&site, "kube-proxy"),
        reader(&site, "my-ingress"),
        slices_of(&site),
    );
    eventually("it is confined", || {
        addresses(&first(&proxy, &path)) == ["10.0.0.1"]
    });
    let [mut watch, mut others_watch] = [&proxy, &other].map(|client| client.watch(&path, ""));
    watch.expect("ADDED", "web");
    assert_eq!(addresses(&others_watch.expect("ADDED", "web")).len(), 3);
    let mut sees =
        |count: usize| assert_eq!(addresses(&watch.expect("MODIFIED", "web")).len(), count);

    // There is no such thing as a NodePool yet.
    annotate(&site, "web", TOPOLOGY, Some("openyurt.io/nodepool"));
    eventually("the operator is told", || {
        operator::text(&site, "check")
            .1
            .contains("pool \"shop\" does not exist")
    });
    assert_eq!(addresses(&first(&proxy, &path)), ["10.0.0.1"]);
    let pool = json!({"metadata": {"name": "shop"}, "status": {"nodes": [site.name, "near"]}});
    let pools = add_openyurt_object(&site, "v1beta2", "NodePool", pool);
    sees(2);
    let mut pool = site.admin.get(&format!("{pools}/shop")).ok();
    pool["status"]["nodes"] = json!([site.name]);
    site.admin.put(&format!("{pools}/shop"), &pool).ok();
    sees(1);
    let config =
        json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"servicetopology": "a, my-ingress"}});
    site.admin
        .post("/api/v1/namespaces/kube-system/configmaps", &config)
        .ok();
    assert_eq!(
        addresses(&others_watch.expect("MODIFIED", "web")),
        ["10.0.0.1"]
    );
    let log = site.agent.log();
    assert!(
        !log.contains("ERROR") && !log.contains("nodepools"),
        "{log}"
    );

    site.restart_offline();
    assert_eq!(addresses(&first(&other, &path)), ["10.0.0.1"]);
    let mut watch = proxy.watch(&path, &after(&proxy.get(&path).ok()));
    site.heal();
    annotate(&site, "web", TOPOLOGY, None);
    assert_eq!(
        watch.expect("MODIFIED", "web"),
        site.admin.get(&format!("{path}/web")).ok()
    );
}

#[test]
fn what_the_store_has_no_room_for_is_filtered_all_the_same() {
    let mut site = Site::prepare(Cluster::start(&[]));
    site.agent.flag("--cache-size", "1MiB");
    add_spread_service(&site, "kubernetes.io/hostname");
    for n in 0..3 {
        let metadata = json!({"name": format!("x{n}"), "annotations": {"noise": noise(200_000)}});
        site.admin
            .post(
                &slices_of(&site),
                &json!({"metadata": metadata, "addressType": "IPv4"}),
            )
            .ok();
    }
    let site = site.started();
    let (proxy, path) = (reader(&site, "kube-proxy"), slices_of(&site));
    eventually("it is confined", || {
        addresses(&first(&proxy, &path)) == ["10.0.0.1"]
    });
    assert!(site.agent.log().contains("without storing it"));
    let list = proxy.get(&path).ok();
    assert_eq!(names(&list), ["web", "x0", "x1", "x2"]);
    let mut watch = proxy.watch(&path, &after(&list));
    site.admin
        .patch(
            &format!("{path}/web"),
            &json!({"metadata": {"labels": {"novel": "1"}}}),
        )
        .ok();
    let changed = watch.change()["object"].take();
    assert_eq!(
        (name(&changed), addresses(&changed)),
        ("web", vec!["10.0.0.1"])
    );
    assert_eq!(changed["metadata"]["labels"]["novel"], "1");
}

#[test]
fn a_node_that_changes_its_pool_gets_that_pools_bucket_and_node_ports() {
    let mut site = prepare(Cluster::shared());
    site.agent
        .flags
        .push("--enable-pool-service-topology".into());
    allow(&site, &site.user(), "", &["nodebuckets"]);
    let metadata = json!({"name": "b", "labels": {"openyurt.io/pool-name": "depot"}});
    let bucket = json!({"metadata": metadata, "nodes": [{"name": site.name}, {"name": "far"}]});
    add_openyurt_object(&site, "v1alpha1", "NodeBucket", bucket);
    add_spread_service(&site, "kubernetes.io/zone");
    let elsewhere = json!({"name": "door", "annotations": {"nodeport.openyurt.io/listen": "shop"}});
    add_service(&site, elsewhere, json!({"type": "NodePort"}));
    let site = site.started();
    let proxy = reader(&site, "kube-proxy");
    let mut services = proxy.watch(&site.path("services"), "");
    for service in ["door", "web"] {
        services.expect("ADDED", service);
    }
    let endpoints = || addresses(&first(&proxy, &slices_of(&site))).join(" ");
    eventually("it is a pool of its own", || endpoints() == "10.0.0.1");

    move_to_pool(&site, "depot");
    services.expect("DELETED", "door");
    eventually("it has company", || endpoints() == "10.0.0.1 10.0.0.3");
    move_to_pool(&site, "shop");
    services.expect("ADDED", "door");
}
