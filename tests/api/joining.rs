//! Joining with a bootstrap token, and coming back with one after an expiry.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::http::Reply;
use crate::harness::signer::{APPROVED, Signer};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::operator;

pub const SIGNED_BY_KUBELETS: &str = "kube-apiserver-client-kubelet";

pub fn site() -> Site {
    Site::prepare(Signer::shared().cluster.clone())
}

/// Puts the agent in token mode. The file is not there yet.
pub fn bootstrap_file(site: &mut Site) -> PathBuf {
    let file = site.agent.kubeconfig.with_file_name("bootstrap.conf");
    site.agent.flag("--bootstrap-file", file.to_str().unwrap());
    file
}

pub fn bootstrap_kubeconfig(site: &Site, token: &str) -> String {
    let mut kubeconfig = site.credential.kubeconfig(&site.link.url());
    kubeconfig["users"][0]["user"] = json!({"token": token});
    kubeconfig.to_string()
}

fn hand_over(site: &Site, token: &str) -> Reply {
    let admin = site.agent.health();
    admin.post("/v1/token", &json!({"jointoken": token}))
}

/// Waits until `holdfast status` says this, and returns all that it says.
#[track_caller]
pub fn await_status(site: &Site, words: &str) -> String {
    let mut status = String::new();
    eventually(&format!("status says {words:?}"), || {
        status = operator::text(site, "status").1;
        status.contains(words)
    });
    status
}

#[track_caller]
fn await_online(site: &Site) {
    let review = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    let client = site.local.with("content-type", "application/json");
    eventually("the node is heard as itself", || {
        let reply = client.try_send("POST", review, b"{}");
        reply.is_ok_and(|reply| reply.text().contains(&format!("\"{}\"", site.user())))
    });
}

#[test]
fn a_bootstrap_file_that_comes_late_joins_stock_kubernetes_and_is_needed_once() {
    let mut site = site();
    let file = bootstrap_file(&mut site);
    site.agent.launch();
    await_status(&site, "there is no bootstrap credential");
    site.agent.health().get("/v1/readyz").expect(500);

    let token = Signer::shared().token(APPROVED);
    fs::write(&file, bootstrap_kubeconfig(&site, &token)).unwrap();
    await_online(&site);
    site.agent.kill();
    for file in ["pki/yurthub-current.pem", "yurthub.conf"] {
        let facts = fs::metadata(site.agent.root.join(file)).unwrap();
        assert_eq!(facts.permissions().mode() & 0o777, 0o600);
    }
    assert!(site.agent.root.join("pki/yurthub-current.pem").is_symlink());
    fs::remove_file(file).unwrap();
    site.agent.start();
    await_online(&site);
}

#[test]
fn a_join_token_is_shown_only_to_a_server_that_is_pinned_and_knows_it() {
    let (signer, mut site) = (Signer::shared(), site());
    let (token, pin) = (signer.token(APPROVED), signer.pin());
    let (id, wrong_pin) = (&token[..6], format!("sha256:{}", "0".repeat(64)));
    let flags = |site: &mut Site, token: &str, trust: &str| {
        let server = site.link.url();
        site.agent.flags = vec![
            format!("--server-addr={server}"),
            format!("--join-token={token}"),
            format!("--discovery-token-{trust}"),
        ];
    };
    flags(&mut site, &token, "ca-cert-hash=");
    assert!(site.agent.refusal().contains("give --discovery-token-ca"));
    for (token, pin, cause) in [
        (&*token, &wrong_pin, "matches no --discovery-token-ca"),
        (
            &format!("{id}.0000000000000000"),
            &pin,
            "does not fit the token",
        ),
        ("nobody.0000000000000000", &pin, "may have expired"),
    ] {
        flags(&mut site, token, &format!("ca-cert-hash={pin}"));
        site.agent.launch();
        assert!(!await_status(&site, cause).contains("hunter2"));
    }
    let bearer = format!("system:bootstrap:{id}");
    assert!(signer.cluster.requests_by(&bearer).is_empty());

    flags(
        &mut site,
        &token,
        &format!("ca-cert-hash={wrong_pin},{pin}"),
    );
    site.agent.start();
    await_online(&site);
    assert!(!site.agent.log().contains("hunter2"));

    let mut trusting = self::site();
    flags(&mut trusting, &token, "unsafe-skip-ca-verification");
    trusting.agent.start();
    await_online(&trusting);
}

#[test]
fn where_only_yurt_manager_approves_it_finds_a_request_in_its_form() {
    let (signer, mut site) = (Signer::shared(), site());
    let token = signer.token("system:bootstrappers:unapproved");
    let kubeconfig = bootstrap_kubeconfig(&site, &token);
    fs::write(bootstrap_file(&mut site), kubeconfig).unwrap();
    site.agent.launch();
    await_status(&site, "kubectl certificate approve holdfast-");
    assert_eq!(signer.requests(&site.name, SIGNED_BY_KUBELETS).len(), 1);
    let requests = signer.requests(&site.name, "kube-apiserver-client");
    let [(request, text)] = &requests[..] else {
        panic!("{requests:?}");
    };
    assert_eq!(
        request["spec"]["usages"],
        json!(["key encipherment", "digital signature", "client auth"])
    );
    let subject = text.replace(", ", "/");
    assert!(
        subject.contains("O=openyurt:yurthub/O=system:nodes/CN="),
        "{text}"
    );
    signer.decide(request, "Approved");
    await_online(&site);
}

/// A node that has served its pods, and then stayed away until its certificate had expired.
fn expired(mut site: Site, install: impl Fn(&Site, &str)) -> (Site, Value) {
    site.add_pod("web", json!({}));
    install(&site, "+0");
    site = site.started();
    let pods = site.local.get(&site.pods()).ok();
    site.agent.kill();
    install(&site, "-2d");
    site.reboot_offline();
    assert_eq!(site.local.get(&site.pods()).ok()["items"], pods["items"]);
    site.link.heal();
    (site, pods)
}

fn dated_kubelet_certificate(site: &Site, offset: &str) {
    let subject = format!("/O=system:nodes/CN={}", site.user());
    let credential = Signer::shared()
        .cluster
        .authority
        .issue_at(&subject, offset);
    site.agent
        .configure(&credential.kubeconfig(&site.link.url()));
}

/// What yurthub leaves in token mode.
pub fn dated_own_certificate(site: &Site, offset: &str) {
    let subject = format!("/O=system:nodes/CN={}", site.user());
    let credential = Signer::shared()
        .cluster
        .authority
        .issue_at(&subject, offset);
    credential.install_as_yurthub(&site.agent.root, "yurthub");
    let kubeconfig = credential.kubeconfig(&site.link.url()).to_string();
    fs::write(site.agent.root.join("yurthub.conf"), kubeconfig).unwrap();
}

#[test]
fn an_expired_certificate_is_replaced_unattended_with_a_bootstrap_file() {
    let mut site = site();
    let kubeconfig = bootstrap_kubeconfig(&site, &Signer::shared().token(APPROVED));
    fs::write(bootstrap_file(&mut site), kubeconfig).unwrap();
    let (site, _) = expired(site, dated_own_certificate);
    await_online(&site);
}

#[test]
fn without_a_bootstrap_credential_status_names_the_expiry_and_a_token_ends_it() {
    let mut site = site();
    let file = bootstrap_file(&mut site);
    let (site, pods) = expired(site, dated_own_certificate);
    let status = await_status(&site, "so the API server refuses it");
    for words in [
        "certificate expired at",
        "kubeadm token create",
        "/v1/token",
    ] {
        assert!(status.contains(words), "{status}");
    }
    assert_eq!(site.local.get(&site.pods()).ok()["items"], pods["items"]);
    site.agent.health().get("/v1/readyz").expect(200);

    fs::write(file, bootstrap_kubeconfig(&site, "nobody.0000000000000000")).unwrap();
    let readiness = site.agent.health().get("/v1/readyz").expect(500);
    assert_eq!(readiness.text(), "certificates are not ready");
    await_status(&site, "the bootstrap credential does not work");

    let admin = site.agent.health();
    admin.get("/v1/token").expect(405);
    admin
        .send("PUT", "/v1/token", "text/plain", b"{")
        .expect(400);
    assert_eq!(
        hand_over(&site, "").expect(400).text(),
        "no join token is set"
    );
    let token = Signer::shared().token(APPROVED);
    for wrong in ["x", &format!("{}.0000000000000000", &token[..6])] {
        let refusal = hand_over(&site, wrong).expect(500).text();
        assert!(refusal.starts_with("could not update bootstrap token, "));
    }
    let reply = hand_over(&site, &token).expect(200);
    assert_eq!(reply.text(), "update bootstrap token successfully");
    await_online(&site);
    eventually("it is ready", || admin.answers("/v1/readyz"));
}

#[test]
fn a_token_stands_in_for_kubelets_expired_certificate_until_kubelet_has_a_new_one() {
    let (site, _) = expired(site(), dated_kubelet_certificate);
    await_status(&site, "so the API server refuses it");
    hand_over(&site, &Signer::shared().token(APPROVED)).expect(200);
    await_online(&site);

    dated_kubelet_certificate(&site, "+0");
    eventually("kubelet's certificate is in use", || {
        let status = operator::json(&site, "status");
        let expiry = humantime::parse_rfc3339(status["certificateExpiry"].as_str().unwrap());
        expiry.unwrap() > std::time::SystemTime::now() + PATIENCE * 10
    });
    await_online(&site);
}
