//! Offline grants nothing that online would not: rights that were withdrawn, tokens that have
//! expired, and pods that have left.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::front::{Fault, Front};
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, named, names, secret};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, within};
use crate::operator;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{self, SERVICES, add_service, allow};

fn default_account(site: &Site) -> String {
    format!("system:serviceaccount:{}:default", site.name)
}

/// The token that kubelet gets for a new pod of the default account.
fn mount(site: &Site, pod: &str) -> String {
    token_in(&request_token(site, &add_pod_with_tokens(site, pod), "")).into()
}

/// What `holdfast cache` lists for a user.
fn stored_for(site: &Site, user: &str) -> Vec<Value> {
    let mut entries = operator::json(site, "cache").as_array().unwrap().clone();
    entries.retain(|entry| entry["identity"] == user);
    entries
}

/// Reads a list, an object, a shared view and what it has a right of its own to. Returns their paths.
fn read_all(site: &Site, app: &Client) -> [String; 4] {
    site.create("secrets", &secret("password", "x"));
    site.set("settings", "");
    add_service(site, json!({"name": "web"}), json!({}));
    let _followed = site.local.watch(SERVICES, "");
    let paths =
        ["secrets", "configmaps/settings", "services", "limitranges"].map(|it| site.path(it));
    paths.iter().for_each(|path| drop(app.get(path).ok()));
    paths
}

#[test]
fn one_refusal_takes_all_that_the_identity_has_lost_and_no_more() {
    type Refused = fn(&Site, &Client) -> u16;
    let requests: [Refused; 3] = [
        |site, app| app.get(&site.path("secrets/other")).status,
        |site, app| app.post(&site.path("events"), &named("a")).status,
        |site, app| app.get(&site.path("pods/web/log")).status,
    ];
    for refused in requests {
        let mut site = Site::stock();
        let user = site.add_account("app");
        site.grant(&user);
        allow(&site, &user, &site.name, &["podtemplates"]);
        let (app, kept) = (
            site.local.bearer(&site.token("app")),
            site.path("podtemplates"),
        );
        let lost = read_all(&site, &app);
        app.get(&kept).ok();
        let absent = site.path("secrets/absent");
        app.get(&absent).refused(404);
        site.revoke(&user);
        assert_eq!(refused(&site, &app), 403);

        site.reboot_offline();
        for path in lost.iter().chain([&site.path("secrets/password"), &absent]) {
            let status = app.get(path).status;
            assert!(status == 403 || status == 503, "{path}: {status}");
        }
        app.get(&kept).ok();
    }
}

#[test]
fn what_cannot_be_checked_after_a_refusal_is_withheld_until_it_has_been() {
    let mut site = Site::prepare(Cluster::shared());
    let front = Front::before(&mut site, 0);
    let mut site = site.started();
    site.grant(&default_account(&site));
    let token = mount(&site, "web");
    let app = site.local.bearer(&token);
    let paths = read_all(&site, &app);
    front.set(Fault {
        codes: vec![403],
        only: Some("/secrets/other"),
        ..Fault::default()
    });
    // A refusal that changes nothing costs nothing.
    app.get(&site.path("secrets/other")).refused(403);
    site.reboot_offline();
    paths.iter().for_each(|path| drop(app.get(path).ok()));

    site.heal();
    front.set(Fault {
        codes: vec![500],
        only: Some("selfsubjectaccessreviews"),
        ..Fault::default()
    });
    site.revoke(&default_account(&site));
    app.get(&site.path("secrets/another")).refused(403);
    site.reboot_offline();
    paths
        .iter()
        .for_each(|path| drop(app.get(path).refused(503)));

    site.grant(&default_account(&site));
    front.set(Fault::default());
    site.heal();
    site.await_stored(PATIENCE, |offline| {
        paths
            .iter()
            .all(|path| offline.bearer(&token).answers(path))
    });
}

/// It is asked hourly, and at each start, since no clock says how long the agent was stopped.
#[test]
fn a_right_to_secrets_is_checked_though_nobody_asks_for_them() {
    let mut site = Site::stock();
    let user = default_account(&site);
    site.grant(&user);
    let (app, path) = (
        site.local.bearer(&mount(&site, "web")),
        site.path("secrets"),
    );
    site.create("secrets", &secret("password", "x"));
    app.get(&path).ok();
    site.agent.kill();
    site.revoke(&user);

    site = site.started();
    eventually("the list is suspended", || {
        stored_for(&site, &user)[0]["refused"] == 403
    });
    site.restart_offline();
    app.get(&path).refused(403);
}

#[test]
fn a_refusal_is_stored_even_when_the_write_budget_is_spent() {
    let mut site = Site::stock();
    let user = site.add_account("app");
    site.grant(&user);
    let app = site.local.bearer(&site.token("app"));
    let paths = read_all(&site, &app);
    assert!(site.agent.terminate().success());
    site.agent.flag("--write-budget", "100kB");
    site = site.started();
    site.revoke(&user);
    app.get(&paths[0]).refused(403);

    site.reboot_offline();
    paths
        .iter()
        .for_each(|path| assert_ne!(app.get(path).status, 200, "{path}"));
}

#[test]
fn each_page_of_a_list_is_checked_like_the_first() {
    let mut site = services::prepare(Cluster::shared()).started();
    let user = site.add_account("app");
    site.grant(&user);
    site.add_account("stranger");
    let [app, stranger] = ["app", "stranger"].map(|name| site.local.bearer(&site.token(name)));
    for name in ["a", "b"] {
        site.set(name, "");
        add_service(&site, json!({"name": name}), json!({}));
    }
    let second_pages = ["configmaps", "services"].map(|resource| {
        let first = query(&site.path(resource), "limit=1");
        let token = app.get(&first).ok()["metadata"]["continue"].take();
        query(&first, &format!("continue={}", token.as_str().unwrap()))
    });
    for page in &second_pages {
        assert_eq!(names(&app.get(page).ok()), ["b"]);
        stranger.get(page).refused(403);
    }
    site.revoke(&user);
    second_pages
        .iter()
        .for_each(|page| drop(app.get(page).refused(403)));
    site.reboot_offline();
    for page in &second_pages {
        for client in [&app, &stranger] {
            client.get(page).refused(403);
        }
    }
}

#[test]
fn a_renewed_token_works_after_a_power_cut_though_the_write_budget_is_spent() {
    let mut site = Site::stock();
    site.set("a", "");
    site.grant(&default_account(&site));
    let (pod, path) = (add_pod_with_tokens(&site, "web"), site.path("configmaps"));
    site.local
        .bearer(token_in(&request_token(&site, &pod, "")))
        .get(&path)
        .ok();
    assert!(site.agent.terminate().success());
    site.agent.flag("--write-budget", "100kB");
    site = site.started();
    let renewed = [(); 3].map(|()| request_token(&site, &pod, ""));

    site.reboot_offline();
    let replayed = request_token(&site, &pod, "");
    assert_eq!(token_in(&replayed), token_in(&renewed[2]));
    assert_eq!(
        names(&site.local.bearer(token_in(&replayed)).get(&path).ok()),
        ["a"]
    );
}

/// The same token, but the server takes it for only this much longer. It issues none for under ten minutes.
fn shortened(site: &Site, token: &str, left: Duration) -> String {
    const LEEWAY: u64 = 60;
    let parts = Vec::from_iter(token.split('.'));
    let mut claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(parts[1]).unwrap()).unwrap();
    claims["exp"] = ((SystemTime::UNIX_EPOCH.elapsed().unwrap() + left).as_secs() - LEEWAY).into();
    let signed = format!(
        "{}.{}",
        parts[0],
        BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())
    );
    let (key, random) = (
        PrivatePkcs8KeyDer::from_pem_file(&site.cluster.serving.key).unwrap(),
        SystemRandom::new(),
    );
    let key = EcdsaKeyPair::from_pkcs8(
        &ECDSA_P256_SHA256_FIXED_SIGNING,
        key.secret_pkcs8_der(),
        &random,
    );
    let signature = key.unwrap().sign(&random, signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[test]
fn only_the_token_of_a_pod_on_this_node_outlives_its_expiry() {
    let mut site = Site::stock();
    site.grant(&default_account(&site));
    let tokens = [mount(&site, "web"), site.token("default")];
    let life = Duration::from_secs(20);
    let [resident, other] = tokens.map(|token| site.local.bearer(&shortened(&site, &token, life)));
    let path = site.path("configmaps");
    for client in [&resident, &other] {
        client.get(&path).ok();
    }

    site.reboot_offline();
    other.get(&path).ok();
    within(life + PATIENCE, "the token expires", || {
        other.get(&path).status != 200
    });
    other.get(&path).refused(401);
    resident.get(&path).ok();
    // The clock's floor goes back to the cut, and the token must not come back with it.
    site.reboot_offline();
    assert_ne!(other.get(&path).status, 200);
    resident.get(&path).ok();
}

#[test]
fn what_an_account_has_read_leaves_with_its_last_pod() {
    let site = Site::stock();
    let user = default_account(&site);
    site.grant(&user);
    let [first, second] = ["first", "second"].map(|pod| site.local.bearer(&mount(&site, pod)));
    let paths = read_all(&site, &first);
    assert_eq!(stored_for(&site, &user).len(), 3);

    site.remove_pod("first");
    eventually("its token is refused", || {
        first.get(&paths[0]).status == 401
    });
    site.local.get(&site.pods()).ok();
    site.cut();
    paths.iter().for_each(|path| drop(second.get(path).ok()));

    site.remove_pod("second");
    site.heal();
    eventually("nothing of it is left", || {
        stored_for(&site, &user).is_empty()
    });
}

#[test]
fn a_watch_of_a_followed_view_needs_the_right_to_watch_and_losing_that_keeps_the_list() {
    let mut site = Site::stock();
    let user = site.add_account("app");
    site.grant(&user);
    services::allow_verbs(&site, &user, &site.name, &["configmaps"], &["list"]);
    site.set("settings", "");
    let (app, path) = (
        site.local.bearer(&site.token("app")),
        site.path("configmaps"),
    );
    let from = after(&app.get(&path).ok());
    let _followed = [(); 2].map(|()| app.watch(&path, &from));
    site.revoke(&user);
    let watch = query(&query(&path, "watch=true&timeoutSeconds=1"), &from);
    app.get(&watch).refused(403);
    site.reboot_offline();
    assert_eq!(names(&app.get(&path).ok()), ["settings"]);
}

#[test]
fn offline_a_token_review_no_longer_authenticates_a_token_that_has_expired() {
    let site = Site::stock();
    let life = Duration::from_secs(10);
    let review = json!({"spec": {"token": shortened(&site, &site.token("default"), life)}});
    let is_authenticated = || {
        site.local
            .post("/apis/authentication.k8s.io/v1/tokenreviews", &review)
            .ok()["status"]["authenticated"]
            == true
    };
    assert!(is_authenticated());
    site.cut();
    assert!(is_authenticated());
    within(life + PATIENCE, "it expires", || !is_authenticated());
}
