//! The chart through its life: lint, install, upgrade, uninstall.

use serde_json::{Value, json};

use crate::harness::chart::{ACCOUNT, CHART, NAMESPACE, Release};
use crate::harness::cluster::Cluster;
use crate::harness::controller::Controller;
use crate::harness::http::Client;
use crate::harness::objects::items;
use crate::harness::process::output;
use crate::harness::wait::eventually;

const WEBHOOKS: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/holdfast-controller";

fn pod_template(admin: &Client) -> Value {
    let path = format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/holdfast-controller");
    admin.get(&path).ok()["spec"]["template"].take()
}

/// `request` is "VERB GROUP RESOURCE NAMESPACE NAME", with `-` for an empty part.
fn allowed(admin: &Client, request: &str) -> bool {
    allowed_to(admin, json!({"user": ACCOUNT}), request)
}

fn allowed_to(admin: &Client, mut subject: Value, request: &str) -> bool {
    let parts = request.split(' ').map(|part| part.trim_start_matches('-'));
    let keys = ["verb", "group", "resource", "namespace", "name"];
    let attributes: Value = keys.into_iter().zip(parts).collect();
    subject["resourceAttributes"] = attributes;
    let review = json!({"spec": subject});
    let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
    admin.post(path, &review).ok()["status"]["allowed"] == true
}

#[test]
fn the_chart_installs_upgrades_and_uninstalls() {
    let cluster = Cluster::start(&[]);
    let (admin, release) = (&cluster.admin, Release::on(&cluster));
    for mode in [
        "nodeLifecycle=false",
        "nodeLifecycle=true",
        "dns.enabled=true",
    ] {
        output(
            release
                .helm()
                .args(["lint", "--strict", CHART, "--set", mode]),
        );
    }
    let mut too_old = release.helm();
    too_old.args(["template", CHART, "--kube-version=1.32.9", "--set=nodeLifecycle=true"]);
    assert!(String::from_utf8_lossy(&too_old.output().unwrap().stderr).contains("needs Kubernetes 1.33"));
    release.install(&[]); assert_pod_is_restricted(admin);
    assert_rights_are_narrow(admin);
    assert_nodes_read_only_what_agents_need(admin, &release);
    assert_upgrade_keeps_the_webhook(admin, &release);
    assert_node_lifecycle_brings_its_flags_and_rights(admin, &release);
    assert_dns_is_optional_and_restricted(admin, &release);

    output(release.helm().args(["uninstall", "holdfast"]));
    for kind in [
        "api/v1/secrets",
        "apis/apps/v1/deployments",
        "apis/apps/v1/daemonsets",
        "apis/rbac.authorization.k8s.io/v1/roles",
        "apis/rbac.authorization.k8s.io/v1/clusterroles",
        "apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
        "apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies",
    ] {
        let left = admin
            .get(&format!("/{kind}?labelSelector=app.kubernetes.io/instance"))
            .ok();
        assert!(items(&left).is_empty(), "{left}");
    }
}

fn assert_pod_is_restricted(admin: &Client) {
    let namespace = format!("/api/v1/namespaces/{NAMESPACE}");
    let enforce = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    admin
        .patch(&namespace, &json!({"metadata": {"labels": enforce}}))
        .ok();
    let mut pod = pod_template(admin);
    pod["metadata"]["name"] = "controller".into();
    let mut lax = pod.clone();
    lax["spec"]["securityContext"].take();
    let create = |pod| admin.post(&format!("{namespace}/pods?dryRun=All"), pod);
    eventually("the standard is enforced", || {
        create(&lax).text().contains("violates PodSecurity")
    });
    create(&pod).ok();
}

fn assert_rights_are_narrow(admin: &Client) {
    let own = format!("get - secrets {NAMESPACE} holdfast-controller-webhook");
    eventually("it may read its Secret", || allowed(admin, &own));
    for request in [
        &format!("get - secrets {NAMESPACE} other"),
        &format!("list - secrets {NAMESPACE} -"),
        &format!("update coordination.k8s.io leases {NAMESPACE} other"),
        "list coordination.k8s.io leases kube-node-lease -",
        "create - pods default -",
        "delete - pods default web",
        "delete - nodes - edge",
        "create admissionregistration.k8s.io mutatingwebhookconfigurations - -",
        "patch admissionregistration.k8s.io mutatingwebhookconfigurations - other",
    ] {
        assert!(!allowed(admin, request), "{request}");
    }
}

fn assert_nodes_read_only_what_agents_need(admin: &Client, release: &Release) {
    let node = json!({"user": "system:node:edge", "groups": ["system:nodes"]});
    let may = |request: &str| allowed_to(admin, node.clone(), request);
    let further = "watch example.com widgets - -";
    for request in [
        "list discovery.k8s.io endpointslices - -",
        "watch discovery.k8s.io endpointslices - -",
        "watch apps.openyurt.io nodepools - -",
        "list apps.openyurt.io nodebuckets - -",
        "watch - configmaps kube-system yurt-hub-cfg",
    ] {
        eventually(request, || may(request));
    }
    for request in [
        further,
        "update discovery.k8s.io endpointslices default web",
        "list - configmaps kube-system -",
        "get - configmaps kube-system other",
        "get - configmaps default yurt-hub-cfg",
        "update - configmaps kube-system yurt-hub-cfg",
    ] {
        assert!(!may(request), "{request}");
    }
    release.install(&[
        "agents.poolScopeResources[0].apiGroup=example.com",
        "agents.poolScopeResources[0].resources={widgets}",
    ]);
    eventually(further, || may(further));
}

fn assert_dns_is_optional_and_restricted(admin: &Client, release: &Release) {
    let path = format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/holdfast-dns");
    let all = admin.get("/apis/apps/v1/daemonsets").ok();
    assert!(items(&all).is_empty(), "{all}");
    // This namespace enforces the restricted standard by now.
    release.install(&["dns.enabled=true", &format!("dns.namespace={NAMESPACE}")]);
    let mut pod = admin.get(&path).ok()["spec"]["template"].take();
    pod["metadata"]["name"] = "dns".into();
    let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All");
    let pod = admin.post(&pods, &pod).ok();
    // Admission adds its five-minute tolerations to a pod that lacks its own.
    assert_eq!(pod["spec"]["tolerations"], json!([{"operator": "Exists"}]));
}

fn assert_upgrade_keeps_the_webhook(admin: &Client, release: &Release) {
    let secret = format!("/api/v1/namespaces/{NAMESPACE}/secrets/holdfast-controller-webhook");
    let managed = || {
        [
            admin.get(WEBHOOKS).ok()["webhooks"].take(),
            admin.get(&secret).ok()["data"].take(),
        ]
    };
    let mut controller = Controller::new(&release.account_kubeconfig());
    controller.start();
    eventually("the controller has filled in both", || {
        !managed().contains(&Value::Null)
    });
    // Or it would repair what the upgrade broke.
    controller.kill();
    let before = managed();
    release.install(&["image.tag=next"]);
    assert_eq!(
        pod_template(admin)["spec"]["containers"][0]["image"],
        "holdfast-controller:next"
    );
    assert_eq!(managed(), before);
}

fn assert_node_lifecycle_brings_its_flags_and_rights(admin: &Client, release: &Release) {
    release.install(&[
        "nodeLifecycle=true",
        "requireGrant=true",
        "extraArgs={--leader-elect=false}",
    ]);
    eventually("it may read heartbeats", || {
        allowed(admin, "list coordination.k8s.io leases kube-node-lease -")
    });
    let arguments = pod_template(admin)["spec"]["containers"][0]["args"].take();
    let mut controller = Controller::new(&release.account_kubeconfig());
    controller.flags = serde_json::from_value(arguments).unwrap();
    for flag in [
        "--node-lifecycle",
        "--require-grant",
        "--leader-elect=false",
    ] {
        assert!(controller.flags.iter().any(|given| given == flag), "{flag}");
    }
    // The harness gives this one itself.
    controller
        .flags
        .retain(|flag| *flag != format!("--namespace={NAMESPACE}"));
    controller.start();
}
