//! The chart through its life: lint, install, upgrade, uninstall.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::chart::{ACCOUNT, CHART, NAMESPACE, Release};
use crate::harness::cluster::Cluster;
use crate::harness::controller::Controller;
use crate::harness::fleet::Fleet;
use crate::harness::http::Client;
use crate::harness::objects::{DURATION, items};
use crate::harness::process::{Daemon, output, tool};
use crate::harness::scratch;
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane};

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

/// Helm takes `key:` with nothing after it as leave to drop the default.
#[test]
fn a_value_that_the_chart_needs_cannot_be_left_empty() {
    let needed = "image image.repository image.pullPolicy logLevel replicas agents serviceMonitor serviceMonitor.interval \
        prometheusRule dns dns.image dns.namespace dns.podLabels dns.clusterDomain dns.upstream";
    for key in needed.split(' ') {
        let mut helm = tool("helm");
        helm.args([
            "template",
            CHART,
            "--kube-version=1.34.0",
            "--set",
            &format!("{key}=null"),
        ]);
        let said = String::from_utf8(helm.output().unwrap().stderr).unwrap();
        let name = key.rsplit('.').next().unwrap();
        assert!(
            said.contains(&format!("missing property '{name}'")),
            "{key}: {said}"
        );
    }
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
    too_old.args([
        "template",
        CHART,
        "--kube-version=1.32.9",
        "--set=nodeLifecycle=true",
    ]);
    assert!(
        String::from_utf8_lossy(&too_old.output().unwrap().stderr)
            .contains("needs Kubernetes 1.33")
    );
    release.install(&[]);
    assert_pod_is_restricted(admin);
    assert_rights_are_narrow(admin);
    assert_nodes_read_only_what_agents_need(admin, &release);
    assert_upgrade_keeps_the_webhook(admin, &release);
    assert_node_lifecycle_brings_its_flags_and_rights(admin, &release);
    assert_dns_is_optional_and_restricted(admin, &release);

    // The hook needs a kubelet; `tests/node/fleet.rs` has one.
    output(release.helm().args(["uninstall", "holdfast", "--no-hooks"]));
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

#[test]
fn values_are_checked_and_each_has_its_effect() {
    let render = |arguments: &str| {
        let mut helm = tool("helm");
        let output = helm
            .args(["template", CHART, "--kube-version=1.34.0"])
            .args(arguments.split(' '))
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let digest = format!("sha256:{}", "0".repeat(64));
    for (arguments, passes, part) in [
        ("--set-string nodeLifecycle=false", false, "nodeLifecycle"),
        ("--set replicaCount=1", false, "replicaCount"),
        ("--set policies[0].duration=1h", false, "nodeSelector"),
        (
            "--set policies[0].nodeSelector.a=b,policies[0].duration=3d",
            false,
            "duration",
        ),
        (
            "--set policies[0].nodeSelector.a=b,policies[0].duration=-1h",
            false,
            "duration",
        ),
        (
            "--set policies[0].nodeSelector.a=b,policies[0].nodeSelector.c=d,policies[0].duration=0",
            true,
            "--policy=a=b,c=d:0",
        ),
        (
            &format!("--set image.digest={digest}"),
            true,
            &format!("holdfast-controller@{digest}"),
        ),
        (
            "--set affinity.podAffinity.a=b",
            true,
            "podAffinity:\n          a: b",
        ),
        (
            "--set dns.enabled=true,dns.upstream={192.0.2.1,192.0.2.2}",
            true,
            "forward . 192.0.2.1 192.0.2.2\n",
        ),
        ("--set commonLabels.team=edge", true, "    team: edge"),
        ("--set annotations.a=b", true, "  annotations:\n    a: b"),
        (
            "--set podLabels.a=b,podAnnotations.c=d",
            true,
            "        c: d\n        holdfast/autonomy-duration: \"off\"",
        ),
        (
            "--set serviceMonitor.enabled=true,serviceMonitor.labels.a=b",
            true,
            "    a: b\nspec:\n  selector",
        ),
        (
            "--set prometheusRule.enabled=true",
            true,
            "alert: HoldfastAgentGone",
        ),
    ] {
        let (passed, said) = render(arguments);
        assert!(
            passed == passes && said.contains(part),
            "{arguments}: {said}"
        );
    }
}

#[test]
fn uninstalling_is_refused_under_node_lifecycle_and_for_a_held_node_unless_it_is_forced() {
    let plane = Plane::start(Options::default());
    let (_steady, node) = (plane.node("steady"), plane.node("cut"));
    node.annotate(DURATION, Some("1h"));
    let (pod, mut controller) = (node.pod("web"), plane.controller(&[]));
    node.fall_silent();
    eventually("it is held", || {
        node.condition("Ready")["status"] == "Unknown"
            && pod.toleration_seconds() == [Some(3600); 2]
    });
    let uninstall = |flags: &[&str]| {
        let mut hook = plane.replica();
        hook.flags = flags
            .iter()
            .map(|&it| it.into())
            .chain(["uninstall".into()])
            .collect();
        (hook.spawn().wait().success(), hook.log())
    };
    for (flags, cause) in [
        (&["--node-lifecycle"][..], "nodeLifecycle is on"),
        (&[], "would lose their pods: cut"),
    ] {
        let (passed, said) = uninstall(flags);
        assert!(
            !passed && said.contains(cause) && said.contains("holdfast/force-uninstall=true"),
            "{said}"
        );
    }
    let deployment =
        format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/holdfast-controller");
    let force = json!({"metadata": {"annotations": {"holdfast/force-uninstall": "true"}}});
    assert_eq!(
        plane.admin.patch(&deployment, &force).ok()["spec"]["replicas"],
        2
    );
    assert!(controller.terminate().success());
    let (passed, said) = uninstall(&[]);
    assert!(passed, "{said}");
    assert_eq!(
        (pod.toleration_seconds(), pod.ready()),
        ([Some(300); 2], false)
    );
    assert_eq!(
        node.get()["metadata"]["annotations"],
        json!({DURATION: "1h"})
    );
    assert_eq!(plane.admin.get(&deployment).ok()["spec"]["replicas"], 0);
}

#[test]
fn the_scheduler_keeps_both_replicas_off_the_nodes_of_a_policy() {
    let plane = Plane::start(Options {
        controllers: vec!["deployment-controller", "replicaset-controller"],
        ..Options::default()
    });
    plane.release.install(&["replicas=0"]);
    let start = |prefix, count, labels| {
        Fleet::start(&plane.admin, prefix, count, &labels, Duration::from_secs(2))
    };
    let _nodes = [
        start("shop", 8, json!({"tier": "edge"})),
        start("cloud", 1, json!({})),
    ];
    eventually("no node is tainted", || {
        !plane
            .admin
            .get("/api/v1/nodes")
            .text()
            .contains("NoSchedule")
    });
    let directory = scratch::directory();
    let credential = plane.cluster.authority.issue("/CN=system:kube-scheduler");
    fs::write(
        directory.join("kubeconfig"),
        credential.kubeconfig(&plane.cluster.url()).to_string(),
    )
    .unwrap();
    let mut scheduler = tool("kube-scheduler");
    scheduler.current_dir(&directory).args([
        "--kubeconfig=kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
    ]);
    let _scheduler = Daemon::start(scheduler, directory.join("kube-scheduler.log"));
    let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods");

    eventually("the first pods have gone", || {
        items(&plane.admin.get(&pods).ok()).is_empty()
    });

    plane
        .release
        .install(&["policies[0].nodeSelector.tier=edge,policies[0].duration=1h"]);
    let nodes = || {
        Vec::from_iter(
            items(&plane.admin.get(&pods).ok())
                .iter()
                .filter_map(|pod| pod["spec"]["nodeName"].as_str().map(String::from)),
        )
    };
    eventually("both are scheduled", || nodes().len() == 2);
    assert_eq!(nodes(), ["cloud-000"; 2]);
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
        "patch apps daemonsets default web",
        &format!("patch apps deployments {NAMESPACE} holdfast-controller"),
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
    let mut controller = Controller::new(&release.account_kubeconfig());
    controller.flags = vec![
        format!("--dns-namespace={NAMESPACE}"),
        "--leader-elect=false".into(),
    ];
    controller.start();
    eventually("the controller has made it", || admin.answers(&path));
    let mut pod = admin.get(&path).ok()["spec"]["template"].take();
    // No garbage collector runs here.
    controller.kill();
    assert_eq!(admin.delete(&path).ok()["status"], "Success");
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
