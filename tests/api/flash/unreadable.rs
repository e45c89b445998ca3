//! A store that cannot be read just now, or not by this release, is left as it is.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use crate::harness::agent::words;
use crate::harness::objects::{names, noise, secret};
use crate::harness::pki::Authority;
use crate::harness::ports::free_address;
use crate::harness::process::{Daemon, command};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout};
use crate::operator;

/// A stopped agent that has stored the pod `web` and its Secret `db`.
fn warm_site() -> Site {
    let mut site = Site::privileged();
    site.create("secrets", &secret("db", "password"));
    let volumes = json!([{"name": "s", "secret": {"secretName": "db"}}]);
    site.add_pod("web", json!({"volumes": volumes}));
    await_served(&site);
    site.agent.authority();
    assert!(site.agent.terminate().success());
    site
}

#[track_caller]
fn await_served(site: &Site) {
    for (path, name) in [(site.pods(), "web"), (site.only("secrets", "db"), "db")] {
        eventually(&format!("{path} is served"), || {
            let reply = site.local.get(&path);
            reply.status != 503 && names(&reply.ok()) == [name]
        });
    }
}

/// Starts the agent with strace failing its calls on one file. It counts for each thread.
fn start_failing(site: &mut Site, file: &str, fault: &str) {
    let (calls, path) = (fault.split(':').next().unwrap(), site.agent.root.join(file));
    let strace = format!(
        "strace -D -f -qq -P {} -e trace={calls} -e inject={fault}",
        path.display()
    );
    let program = site.agent.program.clone();
    site.agent.program = [words(&strace), program.clone()].concat();
    site.agent.launch();
    site.agent.program = program;
}

fn contents(site: &Site, wanted: impl Fn(&str) -> bool) -> BTreeMap<PathBuf, Vec<u8>> {
    (site.agent.files().into_iter())
        .filter(|file| file.is_file() && wanted(file.to_str().unwrap()))
        .map(|file| (file.clone(), fs::read(file).unwrap()))
        .collect()
}

#[test]
fn a_read_error_that_passes_costs_nothing() {
    let mut site = warm_site();
    site.link.reset();
    let is_small = |file: &str| {
        ![".redb", ".wal", "/behind"]
            .iter()
            .any(|end| file.ends_with(end))
    };
    let before = contents(&site, is_small);
    for (file, fault) in [
        ("store/key", "read:error=EIO:when=1"),
        ("store/key", "openat:error=EACCES:when=1"),
        ("store/manifest.json", "read:error=EIO:when=1..3"),
        ("store/boot.redb", "openat:error=EMFILE:when=1..2"),
        ("store/boot.redb", "pread64:error=EIO:when=1"),
        ("store/boot.redb", "pread64:error=EIO:when=6"),
        ("store/boot.wal", "read:error=EIO:when=1..2"),
        ("pod-ca.pem", "read:error=EIO:when=1"),
    ] {
        println!("{file}, {fault}");
        start_failing(&mut site, file, fault);
        await_served(&site);
        site.agent.authority();
        assert!(site.agent.log().contains("(INJECTED)"));
        assert!(contents(&site, is_small) == before);
    }
}

/// A running agent that has stored a pod, its claim and its volume. Returns the volume's path.
fn site_with_volume() -> (Site, String) {
    let site = Site::stock();
    let (name, mode) = (&site.name, ["ReadWriteOnce"]);
    let volume = json!({"metadata": {"name": name}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": mode, "hostPath": {"path": "/data"},
        "claimRef": {"namespace": name, "name": "data"},
    }});
    site.admin.post("/api/v1/persistentvolumes", &volume).ok();
    // Too large for redb to keep in its cache, so that each look at it reads the disk.
    let metadata = json!({"name": "data", "annotations": {"padding": noise(250_000)}});
    let claim = json!({"accessModes": mode, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name});
    site.create(
        "persistentvolumeclaims",
        &json!({"metadata": metadata, "spec": claim}),
    );
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    site.add_pod("web", json!({"volumes": volumes}));
    let path = format!("/api/v1/persistentvolumes/{name}");
    site.await_stored(PATIENCE, |offline| offline.answers(&path));
    (site, path)
}

#[test]
fn a_volume_is_kept_while_its_claim_cannot_be_read() {
    let (mut site, volume) = site_with_volume();
    assert!(site.agent.terminate().success());
    site.link.reset();
    site.agent.start();
    site.local.get(&volume).ok();
    // The link's return has the agent work out again what the pods need, and its first read stalls.
    let mut strace = command("strace");
    let stall = "-f -e trace=pread64 -e inject=pread64:delay_enter=9000000:when=1 -p";
    strace.args(words(stall)).arg(site.agent.pid().to_string());
    let strace = Daemon::start(strace, scratch::directory().join("strace.log"));
    eventually("strace is attached", || strace.log().contains("attached"));
    site.heal();
    site.cut();
    eventually("the stall has passed", || {
        strace.log().contains("(DELAYED)")
            && site
                .local
                .answers(&site.path("persistentvolumeclaims/data"))
    });
    drop(strace);
    site.restart_offline();
    site.local.get(&volume).ok();
}

#[test]
fn a_volume_is_kept_while_the_store_is_withheld() {
    let (mut site, volume) = site_with_volume();
    assert!(site.agent.terminate().success());
    let other = Authority::generate().issue(&format!("/O=system:nodes/CN={}", site.user()));
    site.agent
        .configure(&other.kubeconfig(&format!("https://{}", free_address())));
    site.agent.launch();
    throughout(Duration::from_secs(2), "it is withheld", || {
        site.local.get(&volume).status == 503
    });

    site.agent
        .configure(&site.credential.kubeconfig(&site.link.url()));
    site.restart_offline();
    site.local.get(&volume).ok();
}

/// The agent runs from memory, says why, and leaves every byte of the store.
fn assert_left_alone(site: &mut Site, start: impl FnOnce(&mut Site), reason: &str) {
    let is_stored = |file: &str| file.contains("/store/");
    let before = contents(site, is_stored);
    start(site);
    site.agent.await_link("up", PATIENCE);
    await_served(site);
    let (code, said) = operator::text(site, "check");
    assert!(code != 0 && said.contains(reason), "{said}");
    assert!(site.agent.log().contains(reason));
    assert!(site.agent.terminate().success());
    assert!(contents(site, is_stored) == before);
}

#[test]
fn a_store_whose_key_stays_unreadable_or_that_is_too_new_is_left_untouched() {
    let mut site = warm_site();
    let start = |site: &mut Site| start_failing(site, "store/key", "read:error=EIO");
    assert_left_alone(&mut site, start, "store/key: Input/output error");
    site.reboot_offline();
    await_served(&site);
    assert!(site.agent.terminate().success());

    site.link.heal();
    let manifest = json!({"format": 4, "oldestReader": 3, "node": {"name": site.name}});
    let path = site.agent.root.join("store/manifest.json");
    fs::write(path, manifest.to_string()).unwrap();
    let reason = "has format 4 and this release reads up to 2; upgrade holdfast";
    assert_left_alone(&mut site, |site| site.agent.start(), reason);
}
