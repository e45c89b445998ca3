//! Kubeconfigs with an exec plugin or a token file, as managed control planes hand out.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::objects::names;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::joining::await_status;

fn beside(site: &Site, name: &str) -> PathBuf {
    site.agent.kubeconfig.with_file_name(name)
}

fn write(site: &Site, name: &str, content: &str) {
    let staged = beside(site, "staged");
    fs::write(&staged, content).unwrap();
    fs::set_permissions(&staged, fs::Permissions::from_mode(0o700)).unwrap();
    fs::rename(staged, beside(site, name)).unwrap();
}

fn with_user(user: Value) -> Site {
    let site = Site::prepare(Cluster::shared());
    let mut kubeconfig = site.credential.kubeconfig(&site.link.url());
    kubeconfig["users"][0]["user"] = user;
    site.agent.configure(&kubeconfig);
    site
}

/// Its plugin prints the file `reply`.
fn with_plugin() -> Site {
    let site = with_user(json!({"exec": {
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "command": "./login",
        "args": ["token", " a b"],
        "env": [{"name": "PROFILE", "value": "hybrid"}],
        "provideClusterInfo": true,
    }}));
    let script = r#"#!/bin/sh
        cd "$(dirname "$0")" && echo "$1|$2|$PROFILE|$KUBERNETES_EXEC_INFO" >asked && cat reply"#;
    write(&site, "login", script);
    site
}

fn reply(site: &Site, status: Value) {
    let reply = json!({"kind": "ExecCredential", "status": status});
    write(site, "reply", &reply.to_string());
}

fn account(site: &Site, name: &str) -> String {
    site.add_account(name);
    site.token(name)
}

#[track_caller]
fn await_identity(site: &Site, name: &str) {
    let review = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    eventually(&format!("the node is {name}"), || {
        let reply = site.local.post(review, &json!({})).text();
        reply.contains(&format!("{}:{name}\"", site.name))
    });
}

#[test]
fn a_plugin_is_run_again_before_its_token_ends_and_when_that_is_refused() {
    let mut site = with_plugin();
    let end = humantime::format_rfc3339(SystemTime::now() + Duration::from_secs(4)).to_string();
    let token = account(&site, "first");
    reply(&site, json!({"token": token, "expirationTimestamp": end}));
    site.agent.start();
    await_identity(&site, "first");
    let asked = fs::read_to_string(beside(&site, "asked")).unwrap();
    let asked = asked.strip_prefix("token| a b|hybrid|").unwrap();
    let asked: Value = serde_json::from_str(asked).unwrap();
    assert_eq!(asked["spec"]["cluster"]["server"], site.link.url());
    assert_eq!(asked["spec"]["interactive"], false);

    reply(&site, json!({"token": account(&site, "second")}));
    await_identity(&site, "second");
    assert_eq!(site.agent.log().matches("link is up").count(), 1);

    reply(&site, json!({"token": "hunter2"}));
    site.agent.start();
    await_status(&site, "refuses the node's credentials");
    reply(&site, json!({"token": token}));
    await_identity(&site, "first");
    assert!(!site.agent.log().contains("hunter2"));
}

#[test]
fn a_plugin_that_hangs_or_fails_means_offline_and_the_pods_are_served() {
    let mut site = with_plugin();
    let read = |file: &PathBuf| fs::read_to_string(file).unwrap();
    let (certificate, key) = (&site.credential.certificate, &site.credential.key);
    let pair = json!({"clientCertificateData": read(certificate), "clientKeyData": read(key)});
    reply(&site, pair);
    site.add_pod("web", json!({}));
    site = site.started();
    site.local.get(&site.pods()).ok();
    let working = read(&beside(&site, "login"));

    // It ends by itself once the agent has, which closes the pipe.
    write(&site, "login", "#!/bin/sh\nwhile echo; do sleep 1; done");
    site.agent.start();
    assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
    assert!(
        !site.agent.log().contains("exec plugin"),
        "it was waited for"
    );

    write(&site, "login", "#!/bin/sh\necho no role >&2; exit 1");
    site.agent.start();
    await_status(&site, r#"login failed (exit status: 1): "no role""#);
    assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
    write(&site, "login", &working);
    site.agent.await_link("up", PATIENCE);
}

#[test]
fn a_token_file_is_followed() {
    let mut site = with_user(json!({"tokenFile": "token"}));
    write(&site, "token", &account(&site, "first"));
    site.agent.start();
    await_identity(&site, "first");
    write(&site, "token", &account(&site, "second"));
    await_identity(&site, "second");
}
