//! Offline grants nothing that online did not.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;

use crate::harness::http::Client;
use crate::harness::objects::{after, names, secret};
use crate::harness::pki::EC_KEY;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

fn whoami(client: &Client) -> String {
    let review = client
        .post(
            "/apis/authentication.k8s.io/v1/selfsubjectreviews",
            &json!({}),
        )
        .ok();
    review["status"]["userInfo"]["username"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn a_bearer_token_never_borrows_the_nodes_certificate() {
    let site = Site::stock();
    let account = site.add_account("app");
    assert_eq!(whoami(&site.local), site.user());
    assert_eq!(whoami(&site.local.bearer(&site.token("app"))), account);

    site.local.get(&site.pods()).ok();
    for credentials in ["Bearer nonsense", "Bearer", "Basic YTpi"] {
        let status = site
            .local
            .with("authorization", credentials)
            .get(&site.pods())
            .status;
        assert!(status == 401 || status == 403, "{credentials}: {status}");
    }
}

#[test]
fn nobody_is_served_what_another_identity_read() {
    let mut site = Site::stock();
    site.create("secrets", &secret("password", "x"));
    site.grant(&site.add_account("reader"));
    site.add_account("stranger");
    let [reader, stranger] = ["reader", "stranger"].map(|name| {
        site.local
            .bearer(&site.token(name))
            .with("user-agent", "kubelet/v1.34.3")
    });
    let (secrets, password) = (site.path("secrets"), site.path("secrets/password"));
    let _followed = reader.watch(&secrets, &after(&reader.get(&secrets).ok()));
    site.local.get(&site.pods()).ok();
    site.local.get("/api/v1/services").ok();
    stranger.get("/version").ok();
    let check = |site: &Site, refusals: &[u16]| {
        assert_eq!(names(&reader.get(&secrets).ok()), ["password"]);
        for (client, path) in [
            (&stranger, &secrets),
            (
                &stranger,
                &format!("{secrets}?watch=true&resourceVersion=0"),
            ),
            (&stranger, &password),
            (&stranger, &site.pods()),
            (&stranger, &"/api/v1/services".to_owned()),
            (&site.local, &secrets),
            (&site.local, &password),
        ] {
            let status = client.open("GET", path, &[]).unwrap().status;
            assert!(refusals.contains(&status), "{path}: {status}");
        }
    };
    check(&site, &[403]);
    site.reboot_offline();
    check(&site, &[403, 503]);
    reader.get(&site.pods()).refused(503);
}

#[test]
fn a_token_that_only_claims_an_identity_gets_nothing() {
    let mut site = Site::stock();
    site.grant(&site.add_account("reader"));
    let (token, path) = (site.token("reader"), site.path("configmaps"));
    site.local.bearer(&token).get(&path).ok();
    let (claims, _signature) = token.rsplit_once('.').unwrap();
    let unsigned = format!("{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode([1; 64]));
    site.local.bearer(&unsigned).get(&path).refused(401);

    site.reboot_offline();
    site.local.bearer(&token).get(&path).ok();
    // Offline a forged token cannot be told from a good one that is new, whose client a 401 would end.
    for unknown in [unsigned, site.token("reader")] {
        site.local.bearer(&unknown).get(&path).refused(503);
    }
}

#[test]
fn an_identity_keeps_its_answers_when_its_token_rotates() {
    let mut site = Site::stock();
    site.set("a", "");
    site.grant(&site.add_account("reader"));
    let [old, new] = [(); 2].map(|()| site.local.bearer(&site.token("reader")));
    old.get(&site.path("configmaps")).ok();
    new.get("/version").ok();

    site.reboot_offline();
    assert_eq!(names(&new.get(&site.path("configmaps")).ok()), ["a"]);
}

#[test]
fn an_impersonated_read_is_not_mixed_with_the_callers_own() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let _followed = site.local.watch(&path, "");
    let nobody = site.local.with("impersonate-user", "nobody");
    nobody
        .get(&format!("{path}?resourceVersion=0"))
        .refused(403);

    site.cut();
    site.local.get(&path).ok();
    nobody.get(&path).refused(503);
}

#[test]
fn a_403_suspends_a_view_until_the_right_returns() {
    let mut site = Site::stock();
    site.set("a", "");
    let user = site.add_account("reader");
    site.grant(&user);
    let (reader, path) = (
        site.local.bearer(&site.token("reader")),
        site.path("configmaps"),
    );
    reader.get(&path).ok();
    site.revoke(&user);
    reader.get(&path).refused(403);

    site.restart_offline();
    for path in [&path, &site.path("configmaps/a")] {
        let status = reader.get(path).status;
        assert!(status == 403 || status == 503, "{path}: {status}");
    }

    site.grant(&user);
    site.heal();
    reader.get(&path).ok();
    site.cut();
    assert_eq!(names(&reader.get(&path).ok()), ["a"]);
}

#[test]
fn an_open_watch_does_not_prolong_a_right_that_was_taken_away() {
    let site = Site::stock();
    let user = site.add_account("reader");
    site.grant(&user);
    let (reader, path) = (
        site.local.bearer(&site.token("reader")),
        site.path("configmaps"),
    );
    let _followed = reader.watch(&path, "");
    site.revoke(&user);
    reader
        .get(&format!("{path}?resourceVersion=0"))
        .refused(403);
}

#[test]
fn an_expired_node_certificate_counts_as_offline() {
    let mut site = Site::stock();
    site.add_pod("web", json!({}));
    site.local.get(&site.pods()).ok();
    let subject = format!("/O=system:nodes/CN={}", site.user());
    let expired = site.cluster.authority.issue_with(&subject, EC_KEY, 0);
    let direct = Client::new(site.cluster.address, Some(expired.client_tls()));
    eventually("the certificate expires", || {
        direct.get("/version").status == 401
    });
    site.grant(&site.add_account("app"));

    site.agent.configure(&expired.kubeconfig(&site.link.url()));
    site.agent.start();
    eventually("the refusal is reported", || {
        site.agent.log().contains("401")
    });
    assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
    site.add_lease();
    site.local
        .get("/apis/node.k8s.io/v1/runtimeclasses")
        .refused(503);
    let app = site.local.bearer(&site.token("app"));
    eventually("other identities are online", || {
        app.answers(&site.path("configmaps"))
    });
}
