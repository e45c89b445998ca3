//! Writes offline: 503, but for kubelet's own heartbeats and tokens.

use serde_json::{Value, json};

use crate::harness::http::{JSON, PROTOBUF};
use crate::harness::objects::{config_map, lease, named};
use crate::harness::site::{LEASES, Site};
use crate::operator::await_condition;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

#[test]
fn other_writes_are_refused_and_never_replayed() {
    let site = Site::privileged();
    site.add_pod("web", json!({}));
    let original = site.set("a", "original");
    let (all, one) = (site.path("configmaps"), site.path("configmaps/a"));
    site.local.get(&all).ok();
    site.cut();

    let label = json!({"metadata": {"labels": {"a": "b"}}});
    site.local.post(&all, &config_map("b", "")).refused(503);
    site.local
        .put(&one, &config_map("a", "changed"))
        .refused(503);
    site.local.patch(&one, &label).refused(503);
    site.local.delete(&one).refused(503);
    site.local.delete(&site.path("pods/web")).refused(503);
    site.local.patch(&site.node(), &label).refused(503);
    site.local
        .patch("/api/v1/nodes/another/status", &label)
        .refused(503);
    site.local
        .post(&site.path("events"), &named("started"))
        .refused(503);
    site.local
        .post(
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            &json!({}),
        )
        .refused(503);

    site.heal();
    assert_eq!(site.local.get(&one).ok(), original);
    site.local.get(&site.path("configmaps/b")).refused(404);
}

#[test]
fn only_the_nodes_own_lease_is_echoed_and_only_offline() {
    let site = Site::privileged();
    let own = site.add_lease();
    let elections = LEASES.replace("kube-node-lease", &site.name);
    let leader = format!("{elections}/{}", site.name);
    let held = site.admin.post(&elections, &lease(&site.name, "me")).ok();
    site.local.get(&leader).ok();
    site.grant(&site.add_account("app"));
    let app = site.local.bearer(&site.token("app"));
    app.get(&own).ok();
    site.cut();

    let renewal = lease(&site.name, "offline");
    assert_eq!(site.local.put(&own, &renewal).ok()["spec"], renewal["spec"]);
    let encoded = site.admin.with("accept", PROTOBUF).get(&own).body;
    let kubelet = site.local.with("accept", &format!("{PROTOBUF},{JSON}"));
    let echo = kubelet.send("PUT", &own, PROTOBUF, &encoded).expect(200);
    assert_eq!(
        (&*echo.headers["content-type"], echo.body),
        (PROTOBUF, encoded)
    );
    site.local.put(&leader, &held).refused(503);
    site.local.get(&leader).refused(503);
    site.local
        .put(&format!("{LEASES}/another"), &lease("another", "me"))
        .refused(503);
    app.put(&own, &renewal).refused(503);

    site.heal();
    assert_eq!(
        site.local.get(&own).ok()["spec"]["holderIdentity"],
        site.name
    );
    site.local
        .patch(&own, &json!({"spec": {"holderIdentity": "online"}}))
        .ok();
    assert_eq!(
        site.admin.get(&own).ok()["spec"]["holderIdentity"],
        "online"
    );
}

#[test]
fn a_status_patch_is_answered_with_the_clouds_copy_so_that_kubelet_repeats_it() {
    let site = Site::stock();
    site.add_pod("web", json!({}));
    // The agent writes to the Node's status too.
    await_condition(&site, "False", "autonomy disabled");
    site.local.get(&site.pods()).ok();
    site.local.get(&site.node()).ok();
    let paths = [site.node(), site.path("pods/web")];
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    site.cut();

    let kubelet = site.local.with("user-agent", "kubelet");
    for path in &paths {
        let stored = kubelet.get(path).ok();
        assert_eq!(stored["status"], site.admin.get(path).ok()["status"]);
        assert_eq!(
            kubelet.patch(&format!("{path}/status"), &ready).ok(),
            stored
        );
        assert_eq!(kubelet.get(path).ok(), stored);
    }
    site.local
        .patch(&site.path("pods/unknown/status"), &ready)
        .refused(503);

    site.heal();
    for path in &paths {
        site.local.patch(&format!("{path}/status"), &ready).ok();
        let cloud = site.admin.get(path).ok();
        let mut conditions = cloud["status"]["conditions"].as_array().unwrap().iter();
        let ready = conditions.find(|condition| condition["type"] == "Ready");
        assert_eq!(ready.unwrap()["status"], "True");
    }
}

#[test]
fn each_pod_and_audience_gets_its_last_real_token_again() {
    let mut site = Site::stock();
    let pods = ["a", "b"].map(|name| add_pod_with_tokens(&site, name));
    let first = request_token(&site, &pods[0], "");
    site.local.bearer(token_in(&first)).get("/version").ok();
    let asked = [(&pods[0], ""), (&pods[0], "vault"), (&pods[1], "")];
    let online = asked.map(|(pod, audience)| request_token(&site, pod, audience));
    // The pod has its next token, but has not used it yet.
    let app = site.local.bearer(token_in(&online[0]));

    site.reboot_offline();
    for ((pod, audience), online) in asked.into_iter().zip(&online) {
        let offline = request_token(&site, pod, audience);
        assert_eq!(token_in(&offline), token_in(online));
        assert!(offline["spec"]["expirationSeconds"].is_u64(), "{offline}");
        let expiry = |reply: &Value| {
            reply["status"]["expirationTimestamp"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        assert!(
            expiry(&offline) < expiry(online),
            "kubelet must ask again soon"
        );
    }
    app.get("/version").ok();
    site.local
        .bearer(token_in(&online[1]))
        .get("/version")
        .refused(503);
}

#[test]
fn a_pod_with_no_token_on_record_gets_one_that_grants_nothing() {
    let site = Site::stock();
    let [served, unserved] = ["served", "unserved"].map(|name| add_pod_with_tokens(&site, name));
    let real = request_token(&site, &served, "");
    site.local.bearer(token_in(&real)).get("/version").ok();
    site.cut();

    let placeholder = request_token(&site, &unserved, "");
    let holder = site.local.bearer(token_in(&placeholder));
    assert!(!token_in(&placeholder).is_empty());
    holder.get("/version").refused(503);
    site.heal();
    holder.get("/version").refused(401);
}
