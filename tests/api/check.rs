//! What `holdfast check` finds besides the store. `tests/node/verdict` holds it against real reboots.

use std::fs;

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, has_release};
use crate::harness::objects::named;
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::{self, DURATION, annotate, await_check_passes, named_by, watch_pods};
use crate::pod_tokens::{request_token, token_in};

fn add_pod(site: &Site, name: &str, mut spec: Value) -> Value {
    let containers = json!([{"name": "main", "image": "pause:1"}]);
    spec.as_object_mut()
        .unwrap()
        .entry("containers")
        .or_insert(containers);
    site.add_pod(name, spec)
}

#[track_caller]
fn await_named(site: &Site, weight: &str, kind: &str, pods: &[&str]) {
    eventually(
        &format!("{weight} of the kind {kind} name {pods:?}"),
        || named_by(site, weight, kind).unwrap_or_default() == pods,
    );
}

#[test]
fn status_promises_no_more_than_the_pods_tolerate_and_a_missing_controller_is_a_warning() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    let tolerating = |seconds: Value| json!({"tolerations": [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}]});
    add_pod(&site, "default", json!({}));
    add_pod(&site, "endless", tolerating(Value::Null));
    add_pod(&site, "hour", tolerating(3600.into()));
    for (duration, left, short) in [
        ("72h", 300, &["default", "hour"][..]),
        ("30s", 30, &[]),
        ("0", 300, &["default", "hour"]),
        ("1h", 300, &["default"]),
    ] {
        annotate(&site, DURATION, Some(duration));
        await_named(&site, "warnings", "controller", short);
        assert_eq!(
            operator::json(&site, "status")["autonomy"]["secondsLeft"],
            left
        );
    }
    let (_, screen) = operator::text(&site, "status");
    assert!(
        screen.contains("1h requested, but pods tolerate only 5m")
            && screen.contains("no controller"),
        "{screen}"
    );
    await_check_passes(&site);
}

#[test]
fn a_node_with_no_request_is_warned_and_status_says_where_one_comes_from() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    let await_source = |source: Value, is_warned: bool| {
        eventually(&format!("it is from {source}"), || {
            operator::json(&site, "status")["autonomy"]["source"] == source
                && named_by(&site, "warnings", "request").is_some() == is_warned
        });
    };
    await_source(Value::Null, true);
    annotate(&site, "holdfast/policy-duration", Some("72h"));
    await_source("policy".into(), false);
    assert!(
        operator::text(&site, "status")
            .1
            .contains("72h, all of it left")
    );

    assert!(operator::text(&site, "check").1.contains("set by a policy"));

    // A pod that has asked for less is no sign of a missing controller.
    for (name, duration) in [("short", "5m"), ("off", "off"), ("long", "1h")] {
        add_pod(&site, name, json!({}));
        let own = json!({"metadata": {"annotations": {"holdfast/autonomy-duration": duration}}});
        site.admin
            .patch(&site.path(&format!("pods/{name}")), &own)
            .ok();
    }
    await_named(&site, "warnings", "controller", &["long"]);
    let job = json!({"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "a", "uid": "a", "controller": true}]}});
    site.admin.patch(&site.path("pods/off"), &job).ok();
    await_named(&site, "warnings", "job", &["off"]);

    annotate(&site, DURATION, Some("off"));
    await_source("annotation".into(), false);
    site.admin
        .patch(
            &site.node(),
            &json!({"metadata": {"labels": {DURATION: "1h"}}}),
        )
        .ok();
    await_source("annotation".into(), true);
}

#[test]
fn a_pod_that_kubelet_would_refuse_at_its_next_start_is_an_obstacle() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    let status = format!("{}/status", site.node());
    let set_room = |cpu: &str| {
        site.admin
            .patch(
                &status,
                &json!({"status": {"allocatable": {"pods": "9", "cpu": cpu}}}),
            )
            .ok()
    };
    set_room("2");
    let containers =
        json!([{"name": "main", "image": "pause:1", "resources": {"requests": {"cpu": "1500m"}}}]);
    add_pod(&site, "large", json!({"containers": containers}));
    add_pod(
        &site,
        "tolerant",
        json!({"tolerations": [{"operator": "Exists"}]}),
    );
    site.local.get(&site.pods()).ok();
    await_check_passes(&site);

    set_room("1");
    await_named(&site, "obstacles", "admission", &["large"]);
    eventually("the Node says so", || {
        site.admin.get(&site.node()).ok()["metadata"]["annotations"]["holdfast/check"] == "fail"
    });
    set_room("2");
    await_check_passes(&site);
    site.admin
        .patch(
            &site.node(),
            &json!({"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}),
        )
        .ok();
    await_named(&site, "obstacles", "admission", &["large"]);
}

#[test]
fn a_network_plugin_that_needs_the_cloud_is_an_obstacle_and_what_cannot_be_checked_a_warning() {
    let mut site = Site::prepare(Cluster::shared());
    let directory = scratch::directory();
    for (flag, name) in [
        ("--cni-conf-dir", ""),
        ("--kubelet-root-dir", "kubelet"),
        ("--container-runtime-endpoint", "absent.sock"),
    ] {
        site.agent
            .flag(flag, directory.join(name).to_str().unwrap());
    }
    let runtime = json!({"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2"}}});
    site.admin
        .patch(&format!("{}/status", site.node()), &runtime)
        .ok();
    add_pod(&site, "host", json!({"hostNetwork": true}));
    add_pod(
        &site,
        "web",
        json!({"containers": [{"name": "main", "image": "pause:1", "args": [format!("--server={}/", site.link.url())]}]}),
    );
    let site = site.started();
    await_named(&site, "warnings", "network", &["web"]);
    await_named(&site, "warnings", "bypass", &["web"]);
    assert_eq!(named_by(&site, "warnings", "image"), Some(Vec::new()));

    for (file, config, obstacle, warning) in [
        ("30.conf", json!({"type": "novel"}), false, true),
        (
            "20.conflist",
            json!({"plugins": [{"type": "calico"}, {"type": "portmap"}]}),
            true,
            false,
        ),
        (
            "10.conflist",
            json!({"plugins": [{"type": "flannel"}, {"type": "portmap"}]}),
            false,
            false,
        ),
        ("00.bak", json!({"type": "cilium-cni"}), false, false),
    ] {
        fs::write(directory.join(file), config.to_string()).unwrap();
        let named = ["obstacles", "warnings"].map(|weight| named_by(&site, weight, "network"));
        assert_eq!(
            named,
            [obstacle, warning].map(|is| is.then(|| vec!["web".to_owned()])),
            "{file}"
        );
    }
}

#[test]
fn a_pod_that_is_being_deleted_is_an_obstacle_until_its_successor_is_here() {
    let site = Site::stock();
    let add = |name: &str, hash: &str| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("web-{hash}"), "uid": hash, "controller": true});
        let metadata = json!({"name": name, "labels": {"pod-template-hash": hash}, "ownerReferences": [owner]});
        let spec =
            json!({"nodeName": site.name, "containers": [{"name": "main", "image": "pause:1"}]});
        site.create("pods", &json!({"metadata": metadata, "spec": spec}));
    };
    add("old", "aaa");
    site.admin.delete(&site.path("pods/old")).ok();
    await_named(&site, "obstacles", "rollout", &["old"]);
    add("new", "bbb");
    await_named(&site, "obstacles", "rollout", &[]);
}

#[test]
fn the_tokens_that_a_csi_driver_is_given_are_kept_for_each_of_its_pods() {
    let mut site = Site::stock();
    let _kubelet = watch_pods(&site);
    let driver = json!({"metadata": {"name": site.name}, "spec": {"tokenRequests": [{"audience": "vault"}]}});
    site.admin
        .post("/apis/storage.k8s.io/v1/csidrivers", &driver)
        .ok();
    let pod = add_pod(
        &site,
        "web",
        json!({"volumes": [{"name": "a", "csi": {"driver": site.name}}]}),
    );
    await_named(&site, "obstacles", "missing", &["web"]);
    await_check_passes(&site);

    site.reboot_offline();
    let review = json!({"spec": {"token": token_in(&request_token(&site, &pod, "vault")), "audiences": ["vault"]}});
    let reviewed = site
        .admin
        .post("/apis/authentication.k8s.io/v1/tokenreviews", &review)
        .ok();
    assert_eq!(reviewed["status"]["authenticated"], true);
}

#[test]
fn claims_and_trust_bundles_are_kept_and_image_volumes_and_certificates_are_checked() {
    if !has_release(34) {
        return println!("this release of Kubernetes has none of these");
    }
    let cluster = Cluster::start(&[
        "--feature-gates=ImageVolume=true,ClusterTrustBundle=true,ClusterTrustBundleProjection=true,PodCertificateRequest=true",
        "--runtime-config=certificates.k8s.io/v1beta1=true,certificates.k8s.io/v1alpha1=true",
    ]);
    let mut site = Site::prepare(cluster).started();
    let _kubelet = watch_pods(&site);
    let bundles = "/apis/certificates.k8s.io/v1beta1/clustertrustbundles";
    let mut bundle = named("shops");
    bundle["spec"] = json!({"trustBundle": site.agent.authority()});
    site.admin.post(bundles, &bundle).ok();
    let claims = format!(
        "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims",
        site.name
    );
    let claim = json!({"metadata": {"name": "camera"}, "spec": {"devices": {}}});
    site.admin.post(&claims, &claim).ok();
    let projected = |source: Value| json!([{"name": "a", "projected": {"sources": [source]}}]);
    let spec = json!({
        "volumes": projected(json!({"clusterTrustBundle": {"name": "shops", "path": "ca"}})),
        "resourceClaims": [{"name": "a", "resourceClaimName": "camera"}],
    });
    add_pod(&site, "web", spec);
    site.local.get(&site.pods()).ok();
    await_check_passes(&site);

    add_pod(
        &site,
        "model",
        json!({"volumes": [{"name": "a", "image": {"reference": "model:latest"}}]}),
    );
    let certificate =
        json!({"signerName": "a.test/b", "keyType": "ED25519", "credentialBundlePath": "c"});
    add_pod(
        &site,
        "signed",
        json!({"volumes": projected(json!({"podCertificate": certificate}))}),
    );
    await_named(&site, "obstacles", "imagePullPolicy", &["model"]);
    await_named(&site, "obstacles", "podCertificate", &["signed"]);

    site.agent
        .flag("--extra-resource-filters", "imagepullpolicy");
    site.reboot_offline();
    assert!(site.local.get(bundles).text().contains("shops"));
    site.local.get(&format!("{claims}/camera")).ok();
    let model = site
        .local
        .with("user-agent", "kubelet")
        .get(&site.path("pods/model"))
        .ok();
    assert_eq!(
        model["spec"]["volumes"][0]["image"]["pullPolicy"],
        "IfNotPresent"
    );
}
