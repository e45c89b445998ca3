//! What is on disk: private, bounded, and not written without cause.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::objects::{after, items, names, noise, secret};
use crate::harness::site::Site;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

#[test]
fn no_secret_token_or_key_is_readable_on_disk_or_in_the_log() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--log-level", "trace");
    let mut site = site.started();
    // Random, so that compression alone cannot hide it.
    let marker = noise(48);
    site.create("secrets", &secret("password", &marker));
    site.add_pod(
        "mounts",
        json!({"volumes": [{"name": "v", "secret": {"secretName": "password"}}]}),
    );
    let mounted = site.only("secrets", "password");
    site.await_right(&mounted);
    site.local.get(&mounted).ok();
    let issued = request_token(&site, &add_pod_with_tokens(&site, "web"), "");
    site.grant(&site.add_account("reader"));
    let presented = site.token("reader");
    let reader = site.local.bearer(&presented);
    reader.get(&site.path("secrets")).ok();
    reader.get(&site.path("secrets/password")).ok();
    let table = reader.with("accept", "application/json;as=Table;g=meta.k8s.io;v=v1");
    table.get(&site.path("secrets?includeObject=Object")).ok();
    reader
        .post(&site.path("secrets"), &secret("written", &marker))
        .ok();
    assert!(site.agent.terminate().success());

    let key = fs::read_to_string(&site.credential.key).unwrap();
    let encoded = BASE64_STANDARD.encode(&marker);
    let secrets = [
        &marker,
        &encoded,
        token_in(&issued),
        &presented,
        key.lines().nth(2).unwrap(),
    ];
    let mut places = vec![("the log".into(), site.agent.log().into_bytes())];
    for file in site.agent.files() {
        assert_eq!(
            file.metadata().unwrap().mode() & 0o077,
            0,
            "{file:?} is not owner-only"
        );
        if file.is_file() {
            places.push((file.clone(), fs::read(file).unwrap()));
        }
    }
    for (place, content) in &places {
        for secret in secrets {
            let piece = &secret[secret.len() - 32..][..24];
            assert!(
                memchr::memmem::find(content, piece.as_bytes()).is_none(),
                "{place:?} holds {secret}"
            );
        }
    }
    site.reboot_offline();
    assert_eq!(
        site.local.get(&mounted).ok()["items"][0]["data"]["value"],
        encoded
    );
}

#[test]
fn the_quota_holds_and_spares_what_pods_need() {
    const QUOTA: u64 = 8 << 20;
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    site.agent.flag("--cache-size", "8MiB");
    let mut site = site.started();
    site.set("needed", &noise(100_000));
    site.add_pod(
        "web",
        json!({"volumes": [{"name": "v", "configMap": {"name": "needed"}}]}),
    );
    site.local.get(&site.pods()).ok();
    site.local.get(&site.only("configmaps", "needed")).ok();
    for index in 0..60 {
        let name = format!("bulk-{index}");
        site.set(&name, &noise(200_000));
        assert_eq!(
            names(&site.local.get(&site.only("configmaps", &name)).ok()),
            [name]
        );
    }
    let too_large = site.path("configmaps");
    assert_eq!(items(&site.local.get(&too_large).ok()).len(), 61);

    site.restart_offline();
    let used: u64 = site
        .agent
        .files()
        .iter()
        .map(|file| file.metadata().unwrap().blocks() * 512)
        .sum();
    assert!(used <= QUOTA, "{used} bytes on disk");
    assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
    assert_eq!(
        names(&site.local.get(&site.only("configmaps", "needed")).ok()),
        ["needed"]
    );
    site.local
        .get(&site.only("configmaps", "bulk-0"))
        .refused(503);
    site.local.get(&too_large).refused(503);
}

/// Shows a change that no pod needs to a watcher, and then gives the store time to take it.
fn change_is_stored(then: impl FnOnce(&Site), limit: Duration) {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    site.set("a", "");
    watch.expect("ADDED", "a");
    then(&site);
    site.await_stored(limit, |offline| {
        offline.get(&path).text().contains(r#""name":"a""#)
    });
}

#[test]
fn any_change_is_stored_within_a_minute() {
    change_is_stored(|_| (), Duration::from_secs(75));
}

#[test]
fn any_change_is_stored_when_the_link_drops() {
    change_is_stored(Site::cut, Duration::from_secs(15));
}

#[test]
fn a_damaged_store_is_no_obstacle_and_refills() {
    for (damaged, intact) in [("boot.redb", 1), ("bulk.redb", 0)] {
        let mut site = Site::privileged();
        site.add_pod("web", json!({}));
        site.set("web", "");
        let paths = [site.pods(), site.path("configmaps")];
        let read_all = |site: &Site| {
            paths
                .iter()
                .for_each(|path| assert_eq!(names(&site.local.get(path).ok()), ["web"]))
        };
        read_all(&site);
        assert!(site.agent.terminate().success());
        let file = site.agent.root.join("store").join(damaged);
        fs::write(&file, noise(file.metadata().unwrap().len() as usize)).unwrap();

        site.reboot_offline();
        assert_eq!(
            names(&site.local.get(&paths[intact]).ok()),
            ["web"],
            "{damaged}"
        );
        site.local.get(&paths[1 - intact]).refused(503);
        site.heal();
        read_all(&site);
        site.restart_offline();
        read_all(&site);
    }
}
