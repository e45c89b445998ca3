//! The process: starting, election, and the webhook's certificate and registration.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::cloud::{CONFIGURATION, Cloud, DURATION, HELD, await_seconds, cut, serving};
use crate::harness::chart::{NAMESPACE, Release};
use crate::harness::cluster::Cluster;
use crate::harness::controller::{BINARY, Controller};
use crate::harness::process::{Daemon, command, output};
use crate::harness::scratch;
use crate::harness::wait::eventually;

fn leads(replica: &Controller) -> bool {
    replica.metric("holdfast_controller_leader") == Some(1.0)
}

fn lease() -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/holdfast-controller")
}

#[test]
fn any_replica_serves_the_webhook_and_takes_over_when_the_leader_goes() {
    let cloud = Cloud::start();
    let admin = &cloud.plane.admin;
    let (mut first, mut second) = (cloud.plane.replica(), cloud.plane.replica());
    first.webhook_url = second.webhook_url.clone();
    first.start();
    eventually("the first leads", || leads(&first));
    second.start();
    cloud.await_webhook(&second);
    let edge = cloud.edge("1h");
    let pod = serving(&edge, &json!({}));
    await_seconds(&pod, Some(3600));
    let start = pod.get();
    cut(&edge);
    eventually("the standby has held the pod", || {
        second.metric(HELD).is_some()
    });
    assert!(leads(&first) && !leads(&second));

    let holder = || admin.get(&lease()).ok()["spec"]["holderIdentity"].take();
    let before = holder();
    assert!(first.terminate().success());
    assert_ne!(holder(), before, "SIGTERM releases the Lease");
    eventually("the second leads", || leads(&second));

    first.start();
    second.kill();
    edge.annotate(DURATION, Some("0"));
    await_seconds(&pod, None);
    assert!(leads(&first) && cloud.stayed_ready(&pod, &start));

    admin
        .patch(&lease(), &json!({"spec": {"holderIdentity": "another"}}))
        .ok();
    assert!(!first.daemon().wait().success());
    assert!(first.log().contains("no longer the leader"));
}

#[test]
fn it_mends_its_webhook_and_outlives_a_restore_of_etcd_unless_it_holds_the_lease() {
    let cloud = Cloud::start();
    let admin = &cloud.plane.admin;
    let mut controller = cloud
        .plane
        .controller(&["--leader-elect=false", "--log-level=trace"]);
    cloud.await_webhook(&controller);
    let webhooks = || admin.get(CONFIGURATION).ok()["webhooks"].take();
    let registered = webhooks();
    admin.patch(CONFIGURATION, &json!({"webhooks": null})).ok();
    eventually("the registration is back", || webhooks() == registered);

    let secret = format!("/api/v1/namespaces/{NAMESPACE}/secrets/holdfast-controller-webhook");
    admin
        .patch(&secret, &json!({"stringData": {"ca.key": "damaged"}}))
        .ok();
    eventually("a new authority is registered", || webhooks() != registered);
    cloud.await_webhook(&controller);

    let edge = cloud.edge("1h");
    let pod = edge.pod("web");
    // Or the node is Unknown if the API server takes longer than the grace period to restart.
    cloud.plane.stop_manager();
    cloud.plane.cluster.back_up();
    // Versions that the restored server will take a while to reach again.
    for minutes in (1..=300).rev() {
        edge.annotate(DURATION, Some(&format!("{minutes}m")));
    }
    await_seconds(&pod, Some(60));
    let mut leader = cloud.plane.replica();
    leader.webhook_url = controller.webhook_url.clone();
    leader.start();
    eventually("the other replica leads", || leads(&leader));
    cloud.plane.cluster.stop();
    assert!(!leader.daemon().wait().success());
    assert!(leader.log().contains("could not be renewed"));
    cloud.plane.cluster.restore();
    edge.annotate(DURATION, Some("0"));
    await_seconds(&pod, None);

    controller.daemon().assert_running();
    let account = cloud.plane.release.account_kubeconfig();
    let token = account["users"][0]["user"]["token"].as_str().unwrap();
    let log = controller.log();
    assert!(!log.contains(&token[..20]) && !log.contains("PRIVATE KEY"));
}

#[test]
fn without_a_url_it_registers_its_service_and_has_a_certificate_for_that_name() {
    let cluster = Cluster::start(&[]);
    let release = Release::on(&cluster);
    release.install(&[]);
    let replica = Controller::new(&release.account_kubeconfig());
    let mut controller = command(BINARY);
    controller
        .arg(format!("--kubeconfig={}", replica.kubeconfig.display()))
        .args([
            "--namespace",
            NAMESPACE,
            "--health-addr",
            &replica.health.to_string(),
        ])
        .args(["--webhook-bind-address", &replica.webhook.ip().to_string()])
        .args(["--webhook-port", &replica.webhook.port().to_string()]);
    let directory = scratch::directory();
    let _daemon = Daemon::start(controller, directory.join("holdfast-controller.log"));
    let client = || cluster.admin.get(CONFIGURATION).ok()["webhooks"][0]["clientConfig"].clone();
    eventually("the webhook is registered", || client().is_object());

    let client = client();
    let name = client["service"]["name"].as_str().unwrap();
    let service = cluster
        .admin
        .get(&format!("/api/v1/namespaces/{NAMESPACE}/services/{name}"))
        .ok();
    assert_eq!(client["service"]["namespace"], NAMESPACE);
    assert_eq!(
        client["service"]["port"],
        service["spec"]["ports"][0]["port"]
    );
    let authority = BASE64_STANDARD.decode(client["caBundle"].as_str().unwrap());
    fs::write(directory.join("ca.crt"), authority.unwrap()).unwrap();
    output(
        command("openssl")
            .current_dir(&directory)
            .args(["s_client", "-verify_return_error", "-CAfile", "ca.crt"])
            .args(["-verify_hostname", &format!("{name}.{NAMESPACE}.svc")])
            .args(["-connect", &replica.webhook.to_string()]),
    );
}

#[test]
fn mistakes_at_the_start_are_named_without_quoting_the_kubeconfig() {
    let broken = scratch::directory().join("kubeconfig");
    fs::write(&broken, "users: [{name: a, user: {token: hunter2}\n").unwrap();
    for (flag, advice) in [
        ("--log-level=info", "pass --kubeconfig"),
        (
            &format!("--kubeconfig={}", broken.display()),
            "kubeconfig: line ",
        ),
        ("--webhook-url=http://127.0.0.1:1", "https://HOST:PORT"),
        ("--namespace=a/b", "lower-case"),
    ] {
        let mut command = command(BINARY);
        let output = command
            .arg(flag)
            .env_remove("KUBERNETES_SERVICE_HOST")
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && said.contains(advice),
            "{flag}: {said}"
        );
        assert!(!said.contains("hunter2"), "{said}");
    }
}
