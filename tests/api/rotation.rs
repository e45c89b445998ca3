//! Certificates that are renewed, replaced, or out of their dates.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, trusting};
use crate::harness::objects::names;
use crate::harness::pki::Authority;
use crate::harness::signer::Signer;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout, within};
use crate::joining::{self, SIGNED_BY_KUBELETS, await_status, dated_own_certificate};
use crate::operator::{self, DURATION};

/// As a pod that knows only the cluster's CA.
fn old_pod(site: &Site) -> Client {
    let authority = fs::read_to_string(&site.credential.authority).unwrap();
    Client::new(site.agent.secure, Some(trusting(&authority)))
}

fn is_trusted(client: &Client) -> bool {
    client.try_send("GET", "/version", b"").is_ok()
}

#[test]
fn yurthubs_certificate_is_kept_until_an_outage_could_outlast_it_and_renewals_fail_no_request() {
    let mut site = joining::site();
    joining::bootstrap_file(&mut site);
    dated_own_certificate(&site, "-12h");
    site.grant(&site.user());
    let site = site.started();
    let _pods = operator::watch_pods(&site);
    let mut watch = site.local.watch(&site.path("configmaps"), "");
    throughout(Duration::from_secs(2), "nothing is asked for", || {
        (Signer::shared().requests(&site.name, SIGNED_BY_KUBELETS)).is_empty()
    });

    operator::annotate(&site, DURATION, Some("12h"));
    let (pki, mut seen) = (site.agent.root.join("pki"), BTreeSet::new());
    let lease = site.add_lease();
    eventually("it has renewed three times", || {
        site.local.put(&lease, &site.local.get(&lease).ok()).ok();
        seen.insert(fs::read_link(pki.join("yurthub-current.pem")).unwrap());
        seen.len() > 3
    });
    site.set("after", "1");
    watch.expect("ADDED", "after");
    assert!(!site.agent.log().contains("link is down"));
    eventually("old keys are gone", || {
        fs::read_dir(&pki).unwrap().count() == 3
    });
}

#[test]
fn under_yurthubs_name_pods_are_shown_a_certificate_from_the_cluster_which_is_renewed() {
    let (signer, mut site) = (Signer::shared(), joining::site());
    site.agent.call_it_yurthub();
    site.agent.flags.push("--v=2".into());
    let site = site.started();
    assert_eq!(site.agent.log().matches("--v has no effect").count(), 1);
    assert!(is_trusted(&site.agent.pod_client()) && !is_trusted(&old_pod(&site)));

    let next_request = || {
        let mut open = None;
        eventually("it has asked", || {
            let mut requests = signer.requests(&site.name, "kubelet-serving").into_iter();
            open = requests.find(|(request, _)| request["status"]["conditions"].is_null());
            open.is_some()
        });
        open.unwrap()
    };
    let (request, text) = next_request();
    assert_eq!(
        request["spec"]["usages"],
        json!(["key encipherment", "digital signature", "server auth"])
    );
    for name in [
        "DNS:kubernetes.default.svc,",
        "Address:10.96.0.1",
        "Address:127.0.0.1",
    ] {
        assert!(text.contains(name), "{text}");
    }
    signer.decide(&request, "Approved");
    eventually("an old pod trusts it", || is_trusted(&old_pod(&site)));
    let expiry = || operator::json(&site, "status")["servingCertificateExpiry"].clone();
    let first = expiry();
    signer.decide(&next_request().0, "Approved");
    eventually("it is renewed", || {
        assert!(is_trusted(&old_pod(&site)));
        expiry() != first
    });
    let metrics = site.agent.health().get("/metrics").text();
    assert!(metrics.contains(r#"timestamp_seconds{certificate="serving"}"#));
    signer.decide(&next_request().0, "Denied");
    await_status(&site, "was refused: \"by the test\"");
}

#[test]
fn outside_the_dates_of_the_clusters_certificate_pods_are_shown_the_nodes_own() {
    let cluster = Cluster::shared();
    let mut site = Site::prepare(cluster.clone());
    let serving = cluster.authority.issue(&format!("/CN={}", site.user()));
    serving.install_as_yurthub(&site.agent.root, "yurthub-server");
    site.agent.call_it_yurthub();
    let clock = site.agent.fake_clock();
    site.reboot_offline();
    let new_pod = site.agent.pod_client();
    for (time, valid) in [("+0", true), ("+2d", false), ("-30d", false), ("+0", true)] {
        clock.set(time);
        let trusted = [old_pod(&site), new_pod.clone()].map(|pod| is_trusted(&pod));
        assert_eq!(trusted, [valid, !valid], "{time}");
    }
}

#[test]
fn in_yurthubs_cloud_mode_pods_keep_their_listener_and_the_node_is_left_alone() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.call_it_yurthub();
    site.agent.flag("--working-mode", "cloud");
    let site = site.started();
    assert!(is_trusted(&site.agent.pod_client()));
    let _pods = operator::watch_pods(&site);
    let kubelet = site.local.with("user-agent", "kubelet/v1");
    let services = kubelet.get("/api/v1/namespaces/default/services").ok();
    assert_eq!(services["items"][0]["spec"]["clusterIP"], "127.0.0.1");
    assert_eq!(operator::json(&site, "status")["workingMode"], "cloud");
    throughout(Duration::from_secs(2), "it sets no condition", || {
        operator::condition(&site).is_null()
    });
}

#[test]
fn a_changed_bundle_is_taken_up_without_a_restart() {
    let mut site = Site::prepare(Cluster::shared());
    let bundle = site.agent.kubeconfig.with_file_name("bundle.crt");
    let other = fs::read_to_string(&Authority::generate().own().certificate).unwrap();
    fs::write(&bundle, &other).unwrap();
    let mut kubeconfig = site.credential.kubeconfig(&site.link.url());
    kubeconfig["clusters"][0]["cluster"]["certificate-authority"] = json!(bundle);
    site.agent.configure(&kubeconfig);
    site.agent.start();
    site.agent.await_link("down", PATIENCE);
    let right = fs::read_to_string(&site.credential.authority).unwrap();
    fs::write(&bundle, other + &right).unwrap();
    site.agent.await_link("up", PATIENCE);
    assert!(!site.agent.log().contains("afresh"));
}

#[test]
fn with_the_time_in_the_past_it_serves_keeps_its_certificate_and_relaxes_nothing() {
    let mut site = joining::site();
    joining::bootstrap_file(&mut site);
    dated_own_certificate(&site, "+0");
    site.add_pod("web", json!({}));
    let clock = site.agent.fake_clock();
    let mut site = site.started();
    site.local.get(&site.pods()).ok();
    let certificate = site.agent.root.join("pki/yurthub-current.pem");
    let before = fs::read(&certificate).unwrap();
    for time in ["@1970-01-02 00:00:00", "-30d"] {
        site.agent.kill();
        clock.set(time);
        site.reboot_offline();
        assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
        await_status(&site, "the clock says");
    }
    site.link.heal();
    await_status(&site, "not valid");
    eventually("TLS has failed", || site.agent.log().contains("TLS with"));
    assert!(!site.agent.log().contains("link is up"));

    clock.set("+0");
    within(PATIENCE * 2, "the link is up", || {
        site.agent.log().contains("link is up")
    });
    assert!(!operator::text(&site, "status").1.contains("the clock says"));
    assert_eq!(fs::read(certificate).unwrap(), before);
}
