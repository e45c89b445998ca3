//! Services, their EndpointSlices, and the clients that read them.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

pub const SERVICES: &str = "/api/v1/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// A stock node that may also read EndpointSlices, as the chart lets it. Not started.
pub fn prepare(cluster: std::sync::Arc<Cluster>) -> Site {
    let site = Site::prepare(cluster);
    allow(&site, &site.user(), "", &["endpointslices"]);
    site
}

/// Lets a user list and watch, in one namespace or, with none, in all.
pub fn allow(site: &Site, user: &str, namespace: &str, resources: &[&str]) {
    allow_verbs(site, user, namespace, resources, &["list", "watch"]);
}

pub fn allow_verbs(site: &Site, user: &str, namespace: &str, resources: &[&str], verbs: &[&str]) {
    let metadata = json!({"name": format!("{user}:{}", resources.join("-"))});
    let rules = json!([{"apiGroups": ["*"], "resources": resources, "verbs": verbs}]);
    let role = json!({"metadata": metadata, "rules": rules});
    site.admin.post(&format!("{RBAC}/clusterroles"), &role).ok();
    let binding = json!({
        "metadata": metadata, "subjects": [{"kind": "User", "name": user}],
        "roleRef": {"kind": "ClusterRole", "name": metadata["name"]},
    });
    let bindings = match namespace {
        "" => format!("{RBAC}/clusterrolebindings"),
        _ => format!("{RBAC}/namespaces/{namespace}/rolebindings"),
    };
    site.admin.post(&bindings, &binding).ok();
    let attributes =
        json!({"verb": verbs[0], "resource": resources[0], "group": "x", "namespace": namespace});
    let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
    eventually("the right is in force", || {
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        site.admin.post(path, &review).ok()["status"]["allowed"] == true
    });
}

/// A service account of this name that may read both everywhere, with this User-Agent.
pub fn reader(site: &Site, name: &str) -> Client {
    allow(
        site,
        &site.add_account(name),
        "",
        &["services", "endpointslices"],
    );
    let client = site.local.bearer(&site.token(name));
    client.with("user-agent", &format!("{name}/v1.34.3 (linux/arm64)"))
}

pub fn slices_of(site: &Site) -> String {
    format!(
        "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices",
        site.name
    )
}

pub fn add_service(site: &Site, metadata: Value, mut spec: Value) -> Value {
    spec["ports"] = json!([{"port": 80}]);
    site.create("services", &json!({"metadata": metadata, "spec": spec}))
}

/// Named as its Service.
pub fn add_slice(site: &Site, service: &str, endpoints: Value) -> Value {
    let slice = json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4", "endpoints": endpoints,
    });
    site.admin.post(&slices_of(site), &slice).ok()
}

pub fn addresses(slice: &Value) -> Vec<&str> {
    let endpoints = slice["endpoints"].as_array().into_iter().flatten();
    endpoints
        .map(|endpoint| endpoint["addresses"][0].as_str().unwrap())
        .collect()
}
