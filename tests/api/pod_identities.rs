//! On the listener for pods, a service account reads offline what it read online, and no more.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::objects::{named, names, secret, widget_definition};
use crate::harness::site::{DEFINITIONS, Site};
use crate::harness::wait::eventually;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const DAY: Duration = Duration::from_secs(86_400);

/// The pod's client, after kubelet has mounted a token for it.
fn mount(site: &Site, pod: &Value) -> Client {
    let issued = request_token(site, pod, "");
    site.agent.pod_client().bearer(token_in(&issued))
}

fn grant_default_account(site: &Site) {
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
}

#[test]
fn the_nodes_identity_is_never_lent_and_its_secrets_are_never_shown() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--lend-node-identity", "anyone");
    site.grant(&site.user());
    let mut site = site.started();
    site.create("secrets", &secret("password", "x"));
    site.add_account("stranger");
    let nobody = site.agent.pod_client();
    let nobody = nobody.with("user-agent", "kubelet/v1.34.3");
    let stranger = nobody.bearer(&site.token("stranger"));
    let list = site.only("secrets", "password");
    let paths = [
        site.path("secrets/password"),
        format!("{list}&watch=true"),
        list,
    ];
    let check = |site: &Site, unknown: u16| {
        for path in &paths {
            let status = |client: &Client| client.open("GET", path, &[]).unwrap().status;
            assert_eq!(status(&site.local), 200, "{path}");
            assert_eq!(status(&nobody), 401, "{path}");
            assert_eq!(status(&nobody.bearer("forged")), unknown, "{path}");
            assert_eq!(status(&stranger), 403, "{path}");
            let empty = status(&nobody.with("authorization", ""));
            assert!(empty == unknown || empty == 403, "{path}: {empty}");
        }
        nobody.post(&site.path("secrets"), &named("a")).refused(401);
    };
    check(&site, 401);
    site.restart_offline();
    site.agent.authority();
    check(&site, 503);
}

#[test]
fn after_thirty_days_offline_a_pod_reads_what_it_did_and_then_gets_a_fresh_token() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.program = vec![BINARY.into()];
    let clock = site.agent.fake_clock();
    let mut site = site.started();
    site.set("a", "");
    site.create("secrets", &secret("unread", "x"));
    grant_default_account(&site);
    let (pod, path) = (add_pod_with_tokens(&site, "web"), site.path("configmaps"));
    mount(&site, &pod).get(&path).ok();
    // A rotation, whose token the pod has not presented when the power goes.
    let rotated = request_token(&site, &pod, "");

    site.agent.kill();
    clock.set("+30d");
    site.reboot_offline();
    let replayed = request_token(&site, &pod, "");
    assert_eq!(token_in(&replayed), token_in(&rotated));
    let expiry = replayed["status"]["expirationTimestamp"].as_str().unwrap();
    let left = humantime::parse_rfc3339(expiry).unwrap();
    let left = left.duration_since(SystemTime::now() + 30 * DAY).unwrap();
    assert!(left.as_secs() <= 150, "kubelet would not ask again soon");
    let app = site.agent.pod_client().bearer(token_in(&replayed));
    assert_eq!(names(&app.get(&path).ok()), ["a"]);
    app.get(&site.path("secrets/unread")).refused(503);
    app.get(&site.pods()).refused(503);

    // The server's certificate, and its clock, have not moved on.
    clock.set("+0");
    site.heal();
    let fresh = request_token(&site, &pod, "");
    assert_ne!(token_in(&fresh), token_in(&replayed));
    site.set("b", "");
    let app = app.bearer(token_in(&fresh));
    assert_eq!(names(&app.get(&path).ok()), ["a", "b"]);
}

#[test]
fn a_token_recorded_before_its_account_first_called_works_offline() {
    let mut site = Site::stock();
    site.set("a", "");
    grant_default_account(&site);
    let [quiet, busy] = ["quiet", "busy"].map(|name| add_pod_with_tokens(&site, name));
    request_token(&site, &quiet, "");
    let foreign = request_token(&site, &quiet, "vault");
    let path = site.path("configmaps");
    mount(&site, &busy).get(&path).ok();

    site.reboot_offline();
    let app = mount(&site, &quiet);
    assert_eq!(names(&app.get(&path).ok()), ["a"]);
    app.bearer(token_in(&foreign)).get(&path).refused(503);
}

/// As a network plugin does, from the host and with a token in its kubeconfig.
#[test]
fn a_host_side_client_reads_a_cluster_scoped_custom_resource_offline() {
    let mut site = Site::stock();
    let group = format!("{}.test", site.name);
    let mut definition = widget_definition(&group, true);
    definition["spec"]["scope"] = json!("Cluster");
    site.admin.post(DEFINITIONS, &definition).ok();
    let widgets = format!("/apis/{group}/v1/widgets");
    eventually("widgets are served", || site.admin.answers(&widgets));
    let mut widget = named("default");
    widget["apiVersion"] = json!(format!("{group}/v1"));
    widget["kind"] = json!("Widget");
    let widget = site.admin.post(&widgets, &widget).ok();
    site.grant(&site.add_account("cni"));
    let plugin = site.agent.pod_client().bearer(&site.token("cni"));
    let path = format!("{widgets}/default");
    assert_eq!(plugin.get(&path).ok(), widget);

    site.reboot_offline();
    site.agent.authority();
    assert_eq!(plugin.get(&path).ok(), widget);
}
