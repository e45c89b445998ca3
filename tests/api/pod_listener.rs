//! The TLS listener for pods, and the node's own CA. Its interface is in the node tier.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::json;

use crate::fake_kubelet::FakeKubelet;
use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::objects::{after, names};
use crate::harness::process::{Daemon, command, output, tool};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};

/// A pod that may do anything.
fn app(site: &Site) -> Client {
    site.grant(&site.add_account("app"));
    site.agent.pod_client().bearer(&site.token("app"))
}

/// Whether OpenSSL, at its strictest, accepts the listener under these conditions.
fn openssl_accepts(site: &Site, conditions: &[&str]) -> bool {
    let authority = scratch::directory().join("ca.crt");
    fs::write(&authority, site.agent.authority()).unwrap();
    let mut openssl = command("openssl");
    openssl
        .args(["s_client", "-x509_strict", "-verify_return_error"])
        .args(["-connect", &site.agent.secure.to_string(), "-CAfile"])
        .arg(authority)
        .args(conditions);
    openssl.output().unwrap().status.success()
}

#[test]
fn kubectl_verifies_the_listener_and_watches_over_http2() {
    let mut site = Site::stock();
    site.set("a", "");
    site.grant(&site.add_account("app"));
    let (home, token) = (scratch::directory(), site.token("app"));
    fs::write(home.join("ca.crt"), site.agent.authority()).unwrap();
    let flags = [
        format!("--server=https://{}", site.agent.secure),
        format!("--certificate-authority={}/ca.crt", home.display()),
        format!("--token={token}"),
        format!("--namespace={}", site.name),
    ];
    let kubectl = |arguments: &str| -> Command {
        let mut kubectl = tool("kubectl");
        kubectl.env("HOME", &home).env_remove("KUBECONFIG");
        kubectl.args(&flags).args(arguments.split(' '));
        kubectl
    };

    let mut watch = kubectl("get configmaps --watch -o name");
    watch.env("GODEBUG", "http2debug=1");
    let watch = Daemon::start(watch, home.join("watch.log"));
    eventually("it has listed", || watch.log().contains("configmap/a"));
    assert!(watch.log().contains("http2: Transport"), "{}", watch.log());
    output(&mut kubectl("create configmap b --from-literal=k=v"));
    eventually("it sees the write", || watch.log().contains("configmap/b"));

    site.restart_offline();
    site.agent.authority();
    let by_name = "--tls-server-name=kubernetes.default.svc get configmaps -o name";
    assert_eq!(output(&mut kubectl(by_name)), "configmap/a\nconfigmap/b\n");
}

#[test]
fn a_watch_over_http1_carries_events_and_ends_cleanly_with_the_agent() {
    let mut site = Site::stock();
    let (app, path) = (app(&site), site.path("configmaps"));
    let mut watch = app.watch(&path, &after(&app.get(&path).ok()));
    site.set("a", "");
    watch.expect("ADDED", "a");
    assert!(site.agent.terminate().success());
    assert_eq!(watch.event(), None);
}

#[test]
fn an_upgrade_carries_bytes_both_ways() {
    let site = Site::stock();
    let _kubelet = FakeKubelet::start(&site);
    site.add_pod("web", json!({}));
    let mut tunnel = app(&site)
        .with("connection", "Upgrade")
        .with("upgrade", "SPDY/3.1")
        .with("x-stream-protocol-version", "portforward.k8s.io")
        .open("POST", &site.path("pods/web/portforward"), &[])
        .unwrap();
    assert_eq!(tunnel.status, 101);
    let (sent, mut echoed) = (vec![7; 40_000], vec![0; 40_000]);
    tunnel.socket.get_mut().write_all(&sent).unwrap();
    tunnel.read_exact(&mut echoed).unwrap();
    assert!(echoed == sent);
}

#[test]
fn a_client_that_never_shakes_hands_is_dropped() {
    let site = Site::stock();
    site.agent.authority();
    let mut silent = TcpStream::connect(site.agent.secure).unwrap();
    silent.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_certificate_names_the_api_servers_service_also_after_an_offline_start() {
    let mut site = Site::stock();
    site.local.get("/api/v1/services").ok();
    let service = "/api/v1/namespaces/default/services/kubernetes";
    let service = site.admin.get(service).ok();
    let cluster_ip = ["-verify_ip", service["spec"]["clusterIP"].as_str().unwrap()];
    eventually("it is named", || openssl_accepts(&site, &cluster_ip));

    site.restart_offline();
    eventually("it is named again", || openssl_accepts(&site, &cluster_ip));
    let name = "kubernetes.default.svc.cluster.local";
    assert!(openssl_accepts(&site, &["-verify_hostname", name]));
    assert!(!openssl_accepts(&site, &["-verify_ip", "192.0.2.1"]));
}

#[test]
fn no_clock_invalidates_the_certificates() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.program = vec![BINARY.into()];
    let clock = site.agent.fake_clock();
    for made_at in ["@1970-01-02 00:00:00", "@2200-01-01 00:00:00"] {
        clock.set(made_at);
        site.agent.start();
        for checked_at in ["1", "1800000000", "200000000000"] {
            let accepted = openssl_accepts(&site, &["-attime", checked_at]);
            assert!(accepted, "made at {made_at}, checked at {checked_at}");
        }
        site.agent.kill();
        fs::remove_dir_all(&site.agent.root).unwrap();
    }
}

#[test]
fn the_authority_outlives_the_store_and_is_replaced_only_when_damaged() {
    let mut site = Site::stock();
    site.set("a", "");
    let (first, app) = (site.agent.authority(), app(&site));
    site.agent.kill();
    fs::remove_dir_all(site.agent.root.join("store")).unwrap();
    site.agent.start();
    site.agent.await_link("up", PATIENCE);
    assert_eq!(site.agent.authority(), first);
    assert_eq!(names(&app.get(&site.path("configmaps")).ok()), ["a"]);

    site.agent.kill();
    let file = site.agent.root.join("pod-ca.pem");
    fs::write(&file, &first).unwrap();
    site.agent.start();
    assert_ne!(site.agent.authority(), first);
    assert!(site.agent.log().contains("CA is damaged"));
    let aside = fs::read_to_string(file.with_added_extension("damaged"));
    assert_eq!(aside.unwrap(), first);
    assert!(app.try_send("GET", "/version", &[]).is_err());
    site.agent.pod_client().get("/version").refused(401);
}

/// Whether kubelet is told to send pods to the agent.
fn is_redirected(site: &Site) -> bool {
    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    let path = "/api/v1/services?fieldSelector=metadata.name%3Dkubernetes";
    kubelet.get(path).ok()["items"][0]["spec"]["clusterIP"] == "127.0.0.1"
}

#[test]
fn with_its_port_taken_kubelet_is_served_and_pods_are_once_it_is_free() {
    let site = Site::prepare(Cluster::shared());
    let squatter = TcpListener::bind(site.agent.secure).unwrap();
    let site = site.started();
    site.local.get(&site.pods()).ok();
    assert!(!is_redirected(&site));
    drop(squatter);
    site.agent.pod_client().get("/version").refused(401);
    assert_eq!(site.agent.log().matches("--proxy-secure-port):").count(), 1);
    eventually("pods are sent to it", || is_redirected(&site));
}

#[test]
fn pods_are_not_redirected_until_the_authority_is_stored() {
    let site = Site::prepare(Cluster::shared());
    let obstacle = site.agent.root.join("pod-ca.pem.new");
    fs::create_dir_all(&obstacle).unwrap();
    let site = site.started();
    eventually("the failure is logged", || {
        site.agent.log().contains("cannot store the node's CA")
    });
    assert!(!is_redirected(&site));
    fs::remove_dir(obstacle).unwrap();
    eventually("pods are sent to it", || is_redirected(&site));
}

#[test]
fn a_cloud_node_has_no_listener_and_no_authority() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--working-mode", "cloud");
    let site = site.started();
    site.local.get(&site.pods()).ok();
    assert!(TcpStream::connect(site.agent.secure).is_err());
    assert!(!site.agent.root.join("pod-ca.pem").exists());
}
