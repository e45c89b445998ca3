//! Kubeconfigs as kubeadm and people write them, and wrong ones.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::pki::EC_KEY;
use crate::harness::ports::free_address;
use crate::harness::site::Site;
use crate::harness::wait::PATIENCE;

/// Starts the agent, and checks that the server takes it for the node.
#[track_caller]
fn assert_connects(site: &mut Site) {
    site.agent.start();
    site.agent.await_link("up", PATIENCE);
    let review = site.local.post(
        "/apis/authentication.k8s.io/v1/selfsubjectreviews",
        &json!({}),
    );
    assert_eq!(review.ok()["status"]["userInfo"]["username"], site.user());
}

#[test]
fn yaml_with_inline_data_several_contexts_crlf_and_a_bom_works() {
    let mut site = Site::prepare(Cluster::shared());
    let credential = &site.credential;
    let [authority, certificate, key] = [
        &credential.authority,
        &credential.certificate,
        &credential.key,
    ]
    .map(|file| BASE64_STANDARD.encode(fs::read(file).unwrap()));
    let (server, nowhere) = (site.link.url(), free_address());
    let yaml = |current: &str| {
        format!(
            "\u{feff}# edited by hand
apiVersion: v1
kind: Config
preferences: {{}}
current-context: {current}
clusters:
- name: old
  cluster: {{server: 'https://{nowhere}'}}
- name: kubernetes
  cluster:
    certificate-authority-data: {authority}
    server: {server}/
contexts:
- name: old
  context: {{cluster: old, user: laptop}}
- name: node@kubernetes
  context: {{cluster: kubernetes, user: node}}
users:
- name: laptop
  user:
    exec: {{command: login}}
- name: node
  user:
    client-certificate-data: {certificate}
    client-key-data: {key}
"
        )
        .replace('\n', "\r\n")
    };
    fs::write(&site.agent.kubeconfig, yaml("node@kubernetes")).unwrap();
    assert_connects(&mut site);
    fs::write(&site.agent.kubeconfig, yaml("old")).unwrap();
    site.agent.flag("--context", "node@kubernetes");
    assert_connects(&mut site);
}

#[test]
fn relative_paths_and_every_usual_form_of_key_work() {
    let mut site = Site::prepare(Cluster::shared());
    let subject = format!("/O=system:nodes/CN={}", site.user());
    let directory = site.agent.kubeconfig.parent().unwrap().to_owned();
    for keygen in [
        EC_KEY,
        "ecparam -genkey -name prime256v1",
        "ecparam -genkey -noout -name secp384r1",
        "genrsa -traditional 2048",
        "genpkey -algorithm RSA",
    ] {
        let mut credential = site.cluster.authority.issue_with(&subject, keygen, 1);
        // One file for both, as kubelet keeps them.
        let both = [&credential.certificate, &credential.key].map(|file| fs::read(file).unwrap());
        fs::write(directory.join("client.pem"), both.concat()).unwrap();
        fs::copy(&credential.authority, directory.join("ca.crt")).unwrap();
        credential.certificate = "client.pem".into();
        credential.key = "./client.pem".into();
        credential.authority = "ca.crt".into();
        site.agent
            .configure(&credential.kubeconfig(&site.link.url()));
        assert_connects(&mut site);
    }
}

#[test]
fn server_addr_overrides_the_kubeconfigs_server() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.configure(
        &site
            .credential
            .kubeconfig(&format!("https://{}", free_address())),
    );
    site.agent.flag("--server-addr", &site.link.url());
    assert_connects(&mut site);
}

#[test]
fn what_is_wrong_or_unsupported_is_refused_by_name() {
    let site = Site::prepare(Cluster::shared());
    for (pointer, value, named) in [
        ("/current-context", json!("elsewhere"), "elsewhere"),
        (
            "/contexts/0/context/cluster",
            json!("lost-cluster"),
            "lost-cluster",
        ),
        ("/contexts/0/context/user", json!("lost-user"), "lost-user"),
        ("/clusters/0/cluster/server", json!("not a url"), "server"),
        (
            "/clusters/0/cluster/certificate-authority",
            json!("absent.crt"),
            "absent.crt",
        ),
        (
            "/users/0/user",
            json!({"exec": {"command": "login"}}),
            "exec",
        ),
        (
            "/users/0/user",
            json!({"auth-provider": {"name": "oidc"}}),
            "auth-provider",
        ),
        (
            "/users/0/user",
            json!({"client-certificate-data": "%", "client-key-data": "%"}),
            "-data",
        ),
    ] {
        let mut kubeconfig = site.credential.kubeconfig(&site.link.url());
        *kubeconfig.pointer_mut(pointer).unwrap() = value;
        site.agent.configure(&kubeconfig);
        let refusal = site.agent.refusal();
        assert!(refusal.contains(named), "{pointer}: {refusal}");
    }
}

#[test]
fn an_unreadable_kubeconfig_is_named_but_never_quoted() {
    let site = Site::prepare(Cluster::shared());
    let file = &site.agent.kubeconfig;
    for content in [
        Some("users:\n- user: {token: hunter2\n"),
        Some("users: hunter2"),
        Some(""),
        None,
    ] {
        match content {
            Some(content) => fs::write(file, content).unwrap(),
            None => fs::remove_file(file).unwrap(),
        }
        let refusal = site.agent.refusal();
        assert!(refusal.contains(file.to_str().unwrap()), "{refusal}");
        assert!(!refusal.contains("hunter2"), "{refusal}");
    }
}
