//! Everything that is not replicated passes through unchanged, as a stream.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::fake_kubelet::{FakeKubelet, log_line};
use crate::harness::cluster::Cluster;
use crate::harness::http::{JSON, PROTOBUF};
use crate::harness::objects::{after, config_map, items, noise};
use crate::harness::site::Site;
use crate::harness::wait::eventually;

#[test]
fn every_verb_reaches_the_server_under_the_clients_own_user_agent() {
    let site = Site::privileged();
    let local = site.local.with("user-agent", "writer/1.0");
    let (all, one) = (site.path("configmaps"), site.path("configmaps/a"));
    let in_cloud = || site.admin.get(&one).ok();

    local
        .post(&format!("{all}?dryRun=All"), &config_map("a", "dry"))
        .expect(201);
    assert_eq!(
        local
            .post(&all, &config_map("a", "posted"))
            .expect(201)
            .ok(),
        in_cloud()
    );
    local.post(&all, &config_map("a", "again")).refused(409);
    assert_eq!(local.put(&one, &config_map("a", "put")).ok(), in_cloud());
    assert_eq!(
        local
            .patch(&one, &json!({"data": {"value": "patched"}}))
            .ok(),
        in_cloud()
    );
    assert_eq!(in_cloud()["data"]["value"], "patched");
    for method in ["HEAD", "OPTIONS"] {
        let [ours, theirs] =
            [&local, &site.direct].map(|client| client.send(method, &one, JSON, &[]));
        assert_eq!(
            (ours.status, ours.text()),
            (theirs.status, theirs.text()),
            "{method}"
        );
    }
    let wrong_uid = json!({"preconditions": {"uid": "another"}}).to_string();
    local
        .send("DELETE", &one, JSON, wrong_uid.as_bytes())
        .refused(409);
    local.delete(&one).ok();
    site.admin.get(&one).refused(404);
    site.set("b", "");
    local.delete(&all).ok();
    assert!(items(&site.admin.get(&all).ok()).is_empty());

    let requests = site.cluster.requests_by(&site.user());
    let patch = requests
        .iter()
        .find(|event| event["verb"] == "patch" && event["objectRef"]["resource"] == "configmaps")
        .unwrap();
    assert_eq!(patch["userAgent"], "writer/1.0");
}

#[test]
fn a_protobuf_body_arrives_intact() {
    let site = Site::privileged();
    let (original, path) = (site.set("a", "original"), site.path("configmaps/a"));
    let mut body = site
        .admin
        .with("accept", PROTOBUF)
        .get(&path)
        .expect(200)
        .body;
    let at = memchr::memmem::find(&body, b"original").unwrap();
    body[at..at + 8].copy_from_slice(b"replaced");

    site.local
        .with("accept", &format!("{PROTOBUF},{JSON}"))
        .send("PUT", &path, PROTOBUF, &body)
        .expect(200);
    let replaced = site.admin.get(&path).ok();
    assert_eq!(replaced["data"]["value"], "replaced");
    assert_eq!(replaced["metadata"]["uid"], original["metadata"]["uid"]);
}

#[test]
fn a_large_body_of_unknown_length_arrives_intact() {
    let site = Site::privileged();
    let value = noise(900_000);
    let mut body = Vec::new();
    for chunk in config_map("large", &value)
        .to_string()
        .as_bytes()
        .chunks(10_000)
        .chain([&[][..]])
    {
        body.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let chunked = site.local.with("transfer-encoding", "chunked");
    chunked
        .send("POST", &site.path("configmaps"), JSON, &body)
        .expect(201);
    assert!(site.admin.get(&site.path("configmaps/large")).ok()["data"]["value"] == value);
}

#[test]
fn a_log_flows_only_as_fast_as_it_is_read() {
    let site = Site::privileged();
    let kubelet = FakeKubelet::start(&site);
    site.add_pod("web", json!({}));
    let log = site
        .local
        .open("GET", &site.path("pods/web/log?follow=true"), &[])
        .unwrap();
    assert_eq!(log.status, 200);

    let (mut sent, mut since) = (0, Instant::now());
    eventually("the endless log stalls", || {
        let now = kubelet.log_bytes_sent.load(Ordering::Relaxed);
        if now != sent {
            (sent, since) = (now, Instant::now());
        }
        since.elapsed() > Duration::from_secs(2)
    });
    site.local.get(&site.path("pods/web")).ok();

    let mut lines = BufReader::new(log);
    for number in 0..sent / 1024 + 1000 {
        let mut line = String::new();
        lines.read_line(&mut line).unwrap();
        assert!(line == log_line(number), "line {number}");
    }
    drop(lines);
    eventually("the source is hung up on", || {
        kubelet.streams_ended.load(Ordering::Relaxed) == 1
    });
}

#[test]
fn a_stream_that_the_link_cuts_short_does_not_look_complete() {
    let site = Site::privileged();
    FakeKubelet::start(&site);
    site.add_pod("web", json!({}));
    let mut log = site
        .local
        .open("GET", &site.path("pods/web/log"), &[])
        .unwrap();
    log.read_exact(&mut [0; 4096]).unwrap();
    site.link.reset();
    let error = log.read_to_end(&mut Vec::new()).unwrap_err();
    assert_ne!(
        error.kind(),
        std::io::ErrorKind::WouldBlock,
        "the stream was left hanging"
    );
}

#[test]
fn exec_and_port_forward_carry_bytes_both_ways() {
    let site = Site::privileged();
    let kubelet = FakeKubelet::start(&site);
    site.add_pod("web", json!({}));
    let upgrading = site
        .local
        .with("connection", "Upgrade")
        .with("upgrade", "SPDY/3.1");
    for (ended, path, protocol) in [
        (
            1,
            "pods/web/exec?command=cat&stdin=true&stdout=true",
            "v4.channel.k8s.io",
        ),
        (2, "pods/web/portforward", "portforward.k8s.io"),
    ] {
        let client = upgrading.with("x-stream-protocol-version", protocol);
        let mut tunnel = client.open("POST", &site.path(path), &[]).unwrap();
        assert_eq!(tunnel.status, 101, "{path}");
        assert_eq!(tunnel.headers["upgrade"], "SPDY/3.1");
        assert_eq!(tunnel.headers["x-stream-protocol-version"], protocol);
        for length in [4, 40_000, 4] {
            let (sent, mut echoed) = (noise(length), vec![0; length]);
            tunnel.socket.get_mut().write_all(sent.as_bytes()).unwrap();
            tunnel.read_exact(&mut echoed).unwrap();
            assert!(echoed == sent.as_bytes());
        }
        drop(tunnel);
        eventually("the far end is closed", || {
            kubelet.streams_ended.load(Ordering::Relaxed) == ended
        });
    }
    upgrading
        .send("POST", &site.path("pods/absent/portforward"), JSON, &[])
        .refused(404);
}

#[test]
fn a_watch_over_a_websocket_is_upgraded() {
    let site = Site::privileged();
    site.set("a", "");
    let client = site
        .local
        .with("connection", "Upgrade")
        .with("upgrade", "websocket")
        .with("origin", "http://localhost")
        .with("sec-websocket-version", "13")
        .with("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    let mut socket = client
        .open("GET", &site.path("configmaps?watch=true"), &[])
        .unwrap();
    assert_eq!(socket.status, 101);
    // The example of RFC 6455, section 1.3.
    assert_eq!(
        socket.headers["sec-websocket-accept"],
        "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="
    );
    let mut frame = [0; 32];
    socket.read_exact(&mut frame).unwrap();
    assert!(String::from_utf8_lossy(&frame).contains(r#"{"type":"ADDED""#));
}

#[test]
fn a_server_without_http2_works() {
    let mut site = Site::privileged_in(Cluster::start(&["--disable-http2-serving"]));
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    site.add_lease();
    site.local.post(&path, &config_map("a", "")).expect(201);
    watch.expect("ADDED", "a");

    // There are no pings here to show that a connection is dead.
    site.link.black_hole();
    site.agent.await_link("down", Duration::from_secs(30));
    site.set("b", "");
    site.heal();
    watch.expect("ADDED", "b");
    site.restart_offline();
    assert_eq!(items(&site.local.get(&path).ok()).len(), 2);
}
