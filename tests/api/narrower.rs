//! Questions that are narrower than a list which their identity has made.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, items, name, names};
use crate::harness::site::Site;
use crate::services::{
    SERVICES, SLICES, add_service, add_slice, allow, prepare, reader, slices_of,
};

const MAPS: &str = "/api/v1/configmaps";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

fn pod(site: &Site, account: &str) -> Client {
    site.grant(&site.add_account(account));
    site.local.bearer(&site.token(account))
}

/// It has the ConfigMaps `a` to `d`, of which `b` and `d` are labelled `even`.
fn site() -> Site {
    let site = Site::prepare(Cluster::shared()).started();
    for name in ["a", "b", "c", "d"] {
        let labels = if matches!(name, "b" | "d") {
            json!({"even": "yes"})
        } else {
            json!({})
        };
        site.create(
            "configmaps",
            &json!({"metadata": {"name": name, "labels": labels}}),
        );
    }
    site
}

#[test]
fn a_complete_list_answers_its_namespaces_selectors_and_gets_as_the_server_would() {
    let mut site = site();
    site.add_pod("web", json!({}));
    let (lister, other) = (pod(&site, "lister"), pod(&site, "other"));
    let (maps, pods) = (site.path("configmaps"), site.path("pods"));
    lister.get(&maps).ok();
    lister.get(&pods).ok();
    lister.get("/apis/rbac.authorization.k8s.io/v1/roles").ok();
    lister.get("/api/v1/nodes").ok();
    other.get("/version").ok();
    let lists = [
        "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-public/roles".into(),
        "/apis/rbac.authorization.k8s.io/v1/namespaces/nowhere/roles".into(),
        query(&maps, "labelSelector=even%3Dyes"),
        query(&maps, "labelSelector=even&fieldSelector=metadata.name!%3Db"),
        query(&maps, "fieldSelector=metadata.name%3Dc"),
        query(
            &pods,
            &format!("fieldSelector=spec.nodeName%3D{}", site.name),
        ),
        query(&pods, "fieldSelector=status.phase%3DFailed"),
    ];
    site.reboot_offline();

    for list in &lists {
        let [stored, cloud] = [&lister, &site.admin].map(|from| from.get(list).ok());
        assert_eq!(items(&stored), items(&cloud), "{list}");
        other.get(list).refused(503);
    }
    let (present, absent) = (format!("{maps}/a"), format!("{maps}/z"));
    assert_eq!(lister.get(&present).ok(), site.admin.get(&present).ok());
    let [stored, cloud] = [&lister, &site.admin].map(|from| from.get(&absent).refused(404));
    assert_eq!(stored, cloud);
    for stranger in [&other, &site.local] {
        stranger.get(&absent).refused(503);
    }
    // These are wider, or only the server can evaluate them.
    for unsettled in [
        MAPS,
        "/api/v1/namespaces/default/configmaps/z",
        "/api/v1/namespaces/default/nodes",
        &query(&maps, "fieldSelector=data.value%3D1"),
    ] {
        lister.get(unsettled).refused(503);
    }
}

#[test]
fn a_list_with_a_selector_settles_no_get_and_no_other_selector() {
    let site = site();
    let (lister, maps) = (pod(&site, "lister"), site.path("configmaps"));
    lister.get(&query(&maps, "labelSelector=even")).ok();
    site.cut();
    lister.get(&format!("{maps}/a")).refused(503);
    lister
        .get(&query(&maps, "labelSelector=!even"))
        .refused(503);
}

#[test]
fn a_narrowed_list_comes_in_pages_and_as_a_table_and_its_watch_ends_with_the_outage() {
    let site = site();
    let (lister, maps) = (pod(&site, "lister"), site.path("configmaps"));
    let (kubectl, even) = (
        lister.with("accept", TABLE),
        query(&maps, "labelSelector=even"),
    );
    lister.get(&maps).ok();
    kubectl.get(&maps).ok();
    site.cut();

    let table = kubectl.get(&even).ok();
    let rows = table["rows"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(rows.map(|row| name(&row["object"]))),
        ["b", "d"]
    );
    let first = lister.get(&query(&even, "limit=1")).ok();
    let token = first["metadata"]["continue"].as_str().unwrap();
    let second = lister
        .get(&query(&even, &format!("limit=1&continue={token}")))
        .ok();
    assert_eq!([names(&first), names(&second)], [["b"], ["d"]]);

    let mut watch = lister.watch(&even, "");
    watch.expect("ADDED", "b");
    watch.expect("ADDED", "d");
    let unlabel = json!({"metadata": {"labels": {"even": null}}});
    site.admin.patch(&format!("{maps}/b"), &unlabel).ok();
    site.heal();
    assert_eq!(watch.rest(), Vec::<Value>::new());
    lister.watch(&even, &after(&first)).expect("DELETED", "b");
}

#[test]
fn a_right_to_part_of_a_shared_view_settles_only_what_lies_within_it() {
    let mut site = prepare(Cluster::shared()).started();
    add_service(&site, json!({"name": "web"}), json!({}));
    allow(
        &site,
        &site.add_account("tenant"),
        &site.name,
        &["services"],
    );
    let (tenant, dns) = (
        site.local.bearer(&site.token("tenant")),
        reader(&site, "dns"),
    );
    let (own, default) = (site.path("services"), "/api/v1/namespaces/default/services");
    dns.watch(SERVICES, "").change();
    tenant.watch(&own, "").expect("ADDED", "web");
    site.reboot_offline();

    for client in [&tenant, &dns] {
        let one = client.get(&query(&own, "fieldSelector=metadata.name%3Dweb"));
        assert_eq!(names(&one.ok()), ["web"]);
        client.get(&format!("{own}/absent")).refused(404);
    }
    assert!(names(&dns.get(default).ok()).contains(&"kubernetes"));
    tenant.get(default).refused(503);
    tenant.get(&format!("{default}/absent")).refused(503);
}

#[test]
fn a_lookup_in_a_shared_view_follows_what_comes_goes_and_is_relabelled() {
    let site = prepare(Cluster::shared()).started();
    let (dns, service) = (reader(&site, "dns"), format!("{}-web", site.name));
    let _followed = dns.watch(SLICES, "");
    let by_service = format!("labelSelector=kubernetes.io/service-name%3D{service}");
    let by_name = format!("fieldSelector=metadata.name%3D{service}");
    let check = |expected: [usize; 2]| {
        for (selector, count) in [&by_service, &by_name].into_iter().zip(expected) {
            for path in [SLICES, &slices_of(&site)].map(|path| query(path, selector)) {
                let [ours, cloud] = [&dns, &site.admin].map(|from| from.get(&path).ok());
                assert_eq!(
                    (items(&ours), items(&ours).len()),
                    (items(&cloud), count),
                    "{path}"
                );
            }
        }
    };
    add_slice(&site, "other", json!([]));
    check([0, 0]);
    add_slice(&site, &service, json!([]));
    check([1, 1]);
    let relabel = json!({"metadata": {"labels": {"kubernetes.io/service-name": service}}});
    site.admin
        .patch(&format!("{}/other", slices_of(&site)), &relabel)
        .ok();
    check([2, 1]);
    site.admin
        .delete(&format!("{}/{service}", slices_of(&site)))
        .ok();
    check([1, 0]);
}
