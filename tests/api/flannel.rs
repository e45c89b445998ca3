//! What flannel needs in order to start offline. The requests are those of flanneld with its vxlan
//! backend, in the order in which the API server's audit log showed them.

use serde_json::{Value, json};

use crate::harness::http::Client;
use crate::harness::objects::{items, name, named, version};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::watch::Watch;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const NODES: &str = "/api/v1/nodes";
const BACKEND_DATA: &str = "flannel.alpha.coreos.com/backend-data";
const PUBLIC_IP: &str = "flannel.alpha.coreos.com/public-ip";
const DEVICE: &str = r#"{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}"#;

/// Gives the site's default account flannel's rights, and no others.
pub fn grant_flannels_rights(site: &Site) {
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let role = format!("flannel-{}", site.name);
    let rule = |resource, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
    let mut object = named(&role);
    object["rules"] = json!([
        rule("pods", &["get"]),
        rule("nodes", &["get", "list", "watch"]),
        rule("nodes/status", &["patch"]),
    ]);
    site.admin
        .post(&format!("{rbac}/clusterroles"), &object)
        .ok();
    let mut binding = named(&role);
    binding["roleRef"] = json!({"kind": "ClusterRole", "name": role});
    binding["subjects"] =
        json!([{"kind": "ServiceAccount", "name": "default", "namespace": site.name}]);
    site.admin
        .post(&format!("{rbac}/clusterrolebindings"), &binding)
        .ok();
}

/// With the token that kubelet would mount now.
pub fn flannel(site: &Site, pod: &Value) -> Client {
    let issued = request_token(site, pod, "");
    let client = site.agent.pod_client().bearer(token_in(&issued));
    client.with("user-agent", "flanneld/v0.0.0 (linux/amd64)")
}

/// Its reads at start: its Node as listed and as got, and the watch that it keeps open.
fn start(site: &Site, flannel: &Client) -> ([Value; 2], Watch) {
    let pod = flannel.get(&site.path("pods/flannel")).ok();
    assert_eq!(pod["spec"]["nodeName"], *site.name);
    let list = flannel
        .get(&format!("{NODES}?limit=500&resourceVersion=0"))
        .ok();
    let from = format!(
        "allowWatchBookmarks=true&resourceVersion={}",
        version(&list)
    );
    let watch = flannel.watch(NODES, &from);
    let listed = items(&list).iter().find(|node| name(node) == site.name);
    (
        [listed.unwrap().clone(), flannel.get(&site.node()).ok()],
        watch,
    )
}

/// flannel gives its device the address in the Node that it gets, and compares that with the Node
/// that it lists. Unless both have what it last wrote, it writes again.
#[test]
fn flannel_finds_what_it_wrote_at_its_first_start_and_so_need_not_write_offline() {
    let mut site = Site::stock();
    grant_flannels_rights(&site);
    let pod = add_pod_with_tokens(&site, "flannel");
    let subnet = json!({"spec": {"podCIDR": "10.244.7.0/24"}});
    site.admin.patch(&site.node(), &subnet).ok();
    let status = format!("{}/status", site.node());
    let annotate = |device| json!({"metadata": {"annotations": {BACKEND_DATA: device}}});
    let condition =
        json!({"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"});
    let is_up = json!({"status": {"conditions": [condition]}});

    let online = flannel(&site, &pod);
    eventually("its rights have arrived", || {
        online.answers(&site.path("pods/flannel"))
    });
    let (nodes, mut watch) = start(&site, &online);
    assert!(nodes[1]["metadata"]["annotations"][BACKEND_DATA].is_null());
    online.patch(&status, &annotate(DEVICE)).ok();
    let written = version(&online.patch(&status, &is_up).ok());
    while version(&watch.change()["object"]) < written {}

    site.reboot_offline();
    let offline = flannel(&site, &pod);
    let (nodes, mut watch) = start(&site, &offline);
    for node in nodes {
        assert_eq!(node["metadata"]["annotations"][BACKEND_DATA], DEVICE);
        assert_eq!(node["spec"]["podCIDR"], "10.244.7.0/24");
    }
    offline.patch(&status, &is_up).ok();

    site.heal();
    let peer = format!("{}-peer", site.name);
    site.admin.post(NODES, &named(&peer)).ok();
    while name(&watch.change()["object"]) != peer {}
}

#[test]
fn a_pods_annotations_are_journaled_only_while_it_has_the_right_and_are_replayed_in_its_name() {
    let mut site = Site::stock();
    grant_flannels_rights(&site);
    let (pod, status) = (
        add_pod_with_tokens(&site, "flannel"),
        format!("{}/status", site.node()),
    );
    let client = flannel(&site, &pod);
    let annotate = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
    let in_cloud = |site: &Site| {
        site.admin.get(&site.node()).ok()["metadata"]["annotations"][PUBLIC_IP].take()
    };
    let account = format!("system:serviceaccount:{}:default", site.name);
    eventually("its rights have arrived", || client.answers(&site.node()));
    // It has never made such a write.
    site.cut();
    client
        .patch(&status, &annotate(PUBLIC_IP, "first"))
        .refused(503);
    site.heal();
    client.patch(&status, &annotate(PUBLIC_IP, "first")).ok();

    site.reboot_offline();
    let client = flannel(&site, &pod);
    client.patch(&status, &annotate(PUBLIC_IP, "second")).ok();
    for (path, patch) in [
        (status.clone(), json!({"metadata": {"labels": {"a": "b"}}})),
        (status.clone(), json!({"spec": {"unschedulable": true}})),
        (status.clone(), annotate("not a key", "")),
        (status.clone() + "?dryRun=All", annotate("a", "")),
        (format!("{}-peer/status", site.node()), annotate("a", "")),
        (site.node(), annotate("a", "")),
    ] {
        client.patch(&path, &patch).refused(503);
    }
    let large = "x".repeat(9000);
    client.patch(&status, &annotate("a", &large)).ok();
    client.patch(&status, &annotate("b", &large)).refused(503);
    site.heal();
    eventually("it is replayed", || in_cloud(&site) == "second");
    eventually("the pod's account made both writes", || {
        site.cluster.patches_by(&account) == 2
    });

    // The right goes during the outage.
    site.cut();
    client.patch(&status, &annotate(PUBLIC_IP, "third")).ok();
    site.admin
        .delete(&format!(
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/flannel-{}",
            site.name
        ))
        .ok();
    let impersonated = site.admin.with("impersonate-user", &account);
    eventually("the right has gone", || !impersonated.answers(&site.node()));
    site.heal();
    eventually("the write is dropped", || {
        site.local.get(&site.node()).ok()["metadata"]["annotations"][PUBLIC_IP] == "second"
    });
    assert!(site.agent.log().contains("was refused") && in_cloud(&site) == "second");
    site.cut();
    client
        .patch(&status, &annotate(PUBLIC_IP, "fourth"))
        .refused(503);
}

#[test]
fn one_refusal_takes_the_right_to_annotate_along_if_that_has_gone_too() {
    let site = Site::stock();
    let account = format!("system:serviceaccount:{}:default", site.name);
    site.grant(&account);
    let client = flannel(&site, &add_pod_with_tokens(&site, "flannel"));
    let patch = || {
        client.patch(
            &format!("{}/status", site.node()),
            &json!({"metadata": {"annotations": {"a": "b"}}}),
        )
    };
    patch().ok();
    site.revoke(&account);
    client.get(&site.path("secrets")).refused(403);
    site.cut();
    patch().refused(503);
}
