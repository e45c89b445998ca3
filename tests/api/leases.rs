//! Leader election offline. kube-scheduler stands for any program that uses client-go's.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::accounts::{self, AccountPod, rule};
use crate::harness::cluster::Cluster;
use crate::harness::fake_pod::{UNREACHABLE, toleration};
use crate::harness::http::Client;
use crate::harness::objects::lease;
use crate::harness::process::{Daemon, tool};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout};
use crate::operator::named_by;

/// Longer than a leader goes on without a renewal.
const SPAN: Duration = Duration::from_secs(6);

fn leases(site: &Site) -> String {
    format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
        site.name
    )
}

/// `seconds` is how long the cloud leaves it on a silent node.
fn add_candidate(site: &Site, name: &str, is_annotated: bool, seconds: Option<u64>) -> AccountPod {
    let pod = json!({
        "metadata": {"annotations": {"holdfast/offline-leases": is_annotated.to_string()}},
        "spec": {"tolerations": [toleration(UNREACHABLE, seconds)]},
    });
    let rules = [
        rule(&["leases"], &["create", "update"]),
        rule(&["*"], &["get", "list", "watch"]),
    ];
    AccountPod::add_with(site, name, &rules, pod)
}

/// It may write nothing else, and so schedules nothing. Returns once it leads.
fn elect(site: &Site, pod: &AccountPod) -> Daemon {
    let directory = scratch::directory();
    let file = |name: &str, content: String| {
        fs::write(directory.join(name), content).unwrap();
        directory.join(name)
    };
    let mut kubeconfig = site
        .credential
        .kubeconfig(&format!("https://{}", site.agent.secure));
    kubeconfig["clusters"][0]["cluster"]["certificate-authority"] =
        json!(file("ca.crt", site.agent.authority()));
    kubeconfig["users"][0]["user"] = json!({"token": pod.token});
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": file("kubeconfig", kubeconfig.to_string())}, "delayCacheUntilActive": true,
        "leaderElection": {
            "resourceNamespace": site.name, "resourceName": pod.name,
            "leaseDuration": "7s", "renewDeadline": "5s", "retryPeriod": "500ms",
        },
    });
    let mut scheduler = tool("kube-scheduler");
    scheduler
        .arg("--secure-port=0")
        .arg("--config")
        .arg(file("config", config.to_string()));
    let mut scheduler = Daemon::start(scheduler, directory.join("log"));
    eventually("it leads", || {
        scheduler.assert_running();
        scheduler
            .log()
            .to_lowercase()
            .contains("successfully acquired lease")
    });
    scheduler
}

fn in_cloud(site: &Site, name: &str) -> Value {
    site.admin.get(&format!("{}/{name}", leases(site))).ok()["spec"].take()
}

fn await_renewals(site: &Site, name: &str) {
    for _ in 0..2 {
        let last = in_cloud(site, name);
        eventually("it is renewed in the cloud", || {
            in_cloud(site, name) != last
        });
    }
}

fn keeps_leading(leader: &mut Daemon) {
    throughout(SPAN, "it leads", || {
        leader.assert_running();
        true
    });
}

#[test]
fn the_only_candidate_leads_through_a_black_hole_a_reboot_and_a_reconnect() {
    let mut site = Site::prepare(Cluster::start(&[])).started();
    let [sole, plain] = [("sole", true), ("plain", false)]
        .map(|(name, is_annotated)| add_candidate(&site, name, is_annotated, None));
    let [mut leader, mut other] = [&sole, &plain].map(|pod| elect(&site, pod));
    for name in ["sole", "plain"] {
        await_renewals(&site, name);
    }
    assert_eq!(named_by(&site, "warnings", "leases").unwrap(), ["plain"]);
    let first = in_cloud(&site, "sole")["holderIdentity"].take();

    site.link.black_hole();
    other.wait();
    assert!(
        other.log().to_lowercase().contains("leaderelection lost"),
        "{}",
        other.log()
    );
    site.agent.await_link("down", PATIENCE);
    leader.assert_running();

    drop(leader);
    accounts::reboot_offline(&mut site);
    let mut leader = elect(&site, &sole);
    accounts::reboot_offline(&mut site);
    keeps_leading(&mut leader);
    assert_eq!(in_cloud(&site, "sole")["holderIdentity"], first);

    site.heal();
    await_renewals(&site, "sole");
    keeps_leading(&mut leader);
    assert_ne!(in_cloud(&site, "sole")["holderIdentity"], first);
}

/// Takes a Lease of 40 s online, and returns its path.
fn acquire(site: &Site, client: &Client, name: &str) -> String {
    let path = format!("{}/{name}", leases(site));
    let created = client.post(&leases(site), &lease(name, "here")).ok();
    client.put(&path, &created).ok();
    path
}

fn renew(client: &Client, path: &str, time: &str) -> u16 {
    let found = client.get(path);
    if found.status != 200 {
        return found.status;
    }
    let mut lease = found.ok();
    lease["spec"]["renewTime"] = format!("2030-01-01T00:00:{time}.000000Z").into();
    client.put(path, &lease).status
}

#[test]
fn a_lease_ends_before_the_cloud_could_replace_its_pod() {
    let mut site = Site::prepare(Cluster::shared());
    let clock = site.agent.fake_clock();
    let mut site = site.started();
    let held =
        [("hour", Some(3600)), ("brief", Some(30)), ("endless", None)].map(|(name, seconds)| {
            let client = add_candidate(&site, name, true, seconds).client(&site);
            (acquire(&site, &client, name), client)
        });
    let renewals = |time: &str| {
        held.each_ref()
            .map(|(path, client)| renew(client, path, time))
    };
    accounts::restart_offline(&mut site);
    assert_eq!(renewals("01"), [200, 503, 200]);
    clock.set("+3570");
    assert_eq!(renewals("02"), [503, 503, 200]);
}

#[test]
fn a_lease_that_another_took_during_the_outage_is_lost_and_nothing_is_replayed() {
    let site = Site::stock();
    let client = add_candidate(&site, "sole", true, None).client(&site);
    let path = acquire(&site, &client, "sole");
    site.cut();
    let stale = client.get(&path).ok();
    assert_eq!(renew(&client, &path, "01"), 200);
    client.put(&path, &stale).refused(409);
    client.get(&format!("{}/other", leases(&site))).refused(503);
    let local = client.get(&path).ok();
    site.admin
        .patch(&path, &json!({"spec": {"holderIdentity": "successor"}}))
        .ok();

    site.heal();
    client.put(&path, &local).refused(409);
    assert_eq!(
        in_cloud(&site, "sole"),
        json!({"holderIdentity": "successor", "leaseDurationSeconds": 40})
    );
    site.cut();
    client.get(&path).refused(503);
}
