//! A root directory belongs to one cluster and one node, and outlasts a release that cannot read it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::agent::{Agent, words};
use crate::harness::cluster::Cluster;
use crate::harness::http::query;
use crate::harness::link::Link;
use crate::harness::objects::{names, secret};
use crate::harness::pki::{Authority, Credential};
use crate::harness::process::output;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::operator;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::SERVICES;

fn certificate(authority: &Authority) -> String {
    fs::read_to_string(&authority.own().certificate).unwrap()
}

/// Gives the node other credentials for the same address.
fn configure(site: &Site, credential: &Credential) {
    site.agent
        .configure(&credential.kubeconfig(&site.link.url()));
}

fn foreign_credential(site: &Site) -> Credential {
    Authority::generate().issue(&format!("/O=system:nodes/CN={}", site.user()))
}

fn pods(site: &Site) -> Value {
    site.local
        .get(&query(&site.pods(), "resourceVersion=0"))
        .ok()
}

/// A site with the pod `web`.
fn warm_site() -> Site {
    let site = Site::stock();
    site.add_pod("web", json!({}));
    site.local.get(&site.pods()).ok();
    site
}

#[test]
fn under_another_clusters_ca_everything_is_withheld_and_nothing_is_deleted() {
    let mut site = Site::privileged();
    site.create("secrets", &secret("password", "x"));
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    let pod = add_pod_with_tokens(&site, "web");
    let issued = request_token(&site, &pod, "");
    let app = site.local.bearer(token_in(&issued));
    let reads = [
        site.pods(),
        site.node(),
        site.path("pods/web"),
        site.path("secrets"),
        site.path("secrets/password"),
        SERVICES.into(),
        "/version".into(),
    ];
    let read_all = |site: &Site, status| {
        for path in &reads {
            site.local.get(path).expect(status);
            app.get(path).expect(status);
        }
    };
    read_all(&site, 200);

    site.cut();
    configure(&site, &foreign_credential(&site));
    for restarted in [false, true] {
        match restarted {
            true => site.restart_offline(),
            false => eventually("the running agent withholds its store", || {
                !site.local.answers(&site.pods())
            }),
        }
        read_all(&site, 503);
        let watch = query(&site.pods(), "watch=true&resourceVersion=1");
        site.local.get(&watch).refused(503);
        let bound = json!({"kind": "Pod", "name": "web", "uid": pod["metadata"]["uid"]});
        let request = json!({"spec": {"boundObjectRef": bound}});
        let tokens = site.path("serviceaccounts/default/token");
        site.local.post(&tokens, &request).refused(503);
        assert!(!site.agent.health().answers("/pods"));
        let (code, said) = operator::text(&site, "check");
        assert!(code != 0 && said.contains("another cluster"), "{said}");
    }

    configure(&site, &site.credential);
    site.restart_offline();
    read_all(&site, 200);
    assert_eq!(token_in(&request_token(&site, &pod, "")), token_in(&issued));
}

#[test]
fn another_cluster_at_the_same_address_empties_the_store_of_a_running_agent() {
    let mut site = warm_site();
    site.grant(&site.add_account("app"));
    let app = site.local.bearer(&site.token("app"));
    app.get(SERVICES).ok();
    let other = Site::prepare_as(Cluster::start(&[]), &site.name);
    other.add_pod("new", json!({}));

    site.cut();
    configure(&site, &other.credential);
    let address = site.link.address;
    site.link = Link::to(other.cluster.address);
    site.link.reset();
    site.link.address = address;
    site.heal();
    assert_eq!(names(&pods(&site)), ["new"]);
    site.reboot_offline();
    assert_eq!(names(&pods(&site)), ["new"]);
    assert!(!app.answers(SERVICES));
}

/// The server keeps its certificate here. What counts offline is only what the node trusts.
#[test]
fn a_rotated_ca_strands_no_node() {
    let mut site = warm_site();
    let [old, new] = [&site.cluster.authority, &Authority::generate()].map(certificate);
    let (bundle, root) = (site.credential.authority.clone(), site.agent.root.clone());
    let known = || {
        let manifest = fs::read(root.join("store/manifest.json")).unwrap();
        let manifest: Value = serde_json::from_slice(&manifest).unwrap();
        manifest["cluster"]["authorities"].as_array().unwrap().len()
    };

    // The first step comes while the link stays up, and the second during an outage.
    fs::write(&bundle, format!("{old}{new}")).unwrap();
    eventually("the store knows both CAs", || known() == 2);
    site.agent.kill();
    fs::write(&bundle, &new).unwrap();
    site.reboot_offline();
    assert_eq!(names(&pods(&site)), ["web"]);
}

#[test]
fn a_ca_that_was_replaced_at_one_stroke_costs_nothing_once_the_server_is_heard() {
    let mut site = Site::privileged();
    site.set("kept", "");
    let maps = site.path("configmaps");
    site.local.get(&maps).ok();
    assert!(site.agent.terminate().success());
    // As if it had been filled under the cluster's last CA.
    let path = site.agent.root.join("store/manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["cluster"]["authorities"] = json!(["00000000"]);
    manifest["authoritiesCheck"] = crc32fast::hash(b"00000000").into();
    fs::write(&path, manifest.to_string()).unwrap();

    site.reboot_offline();
    site.local.get(&maps).refused(503);
    site.heal();
    site.local.get(&site.pods()).ok();
    site.reboot_offline();
    assert_eq!(names(&site.local.get(&maps).ok()), ["kept"]);
}

/// An agent for another node of the cluster, which is offline, on this root directory.
fn start_as(site: &Site, node: &str, root: &Path) -> Agent {
    let subject = format!("/O=system:nodes/CN=system:node:{node}");
    let credential = site.cluster.authority.issue(&subject);
    site.link.reset();
    let mut agent = Agent::new(node, &credential.kubeconfig(&site.link.url()));
    agent.root = root.into();
    agent.start();
    agent
}

#[test]
fn a_copy_under_another_name_gets_a_ca_of_its_own_with_or_without_the_store() {
    let mut site = warm_site();
    let original = site.agent.authority();
    assert!(site.agent.terminate().success());
    for without in ["nothing", "store", "store/manifest.json"] {
        let copy = site.agent.root.with_extension(without.replace('/', "-"));
        output(Command::new("cp").arg("-a").args([&site.agent.root, &copy]));
        output(Command::new("rm").arg("-rf").arg(copy.join(without)));
        let mut clone = start_as(&site, "clone", &copy);
        let own = clone.authority();
        assert_ne!(own, original, "without {without}");
        clone.client().get(&site.pods()).refused(503);
        clone.start();
        assert_eq!(clone.authority(), own, "without {without}");
    }
}

#[test]
fn after_wrong_names_the_right_one_has_its_store_and_its_ca_again() {
    let mut site = warm_site();
    let original = site.agent.authority();
    assert!(site.agent.terminate().success());
    for node in ["mistyped", "mistyped-again"] {
        start_as(&site, node, &site.agent.root).authority();
    }
    site.reboot_offline();
    assert_eq!(names(&pods(&site)), ["web"]);
    assert_eq!(site.agent.authority(), original);
}

/// Without its certificate, only the store tells the agent that this box has worked.
#[test]
fn a_manifest_that_cannot_be_read_at_first_does_not_make_the_store_nobodys() {
    let mut site = warm_site();
    assert!(site.agent.terminate().success());
    fs::write(&site.credential.certificate, "").unwrap();
    let strace = format!(
        "strace -D -f -qq -P {}/store/manifest.json -e trace=read -e inject=read:error=EIO:when=1",
        site.agent.root.display()
    );
    site.agent.program.splice(..0, words(&strace));
    site.reboot_offline();
    assert_eq!(names(&pods(&site)), ["web"]);
    assert!(site.agent.log().contains("(INJECTED)"));
}

#[test]
fn files_of_a_newer_redb_are_left_whole() {
    let mut site = warm_site();
    assert!(site.agent.terminate().success());
    let store = site.agent.root.join("store");
    let files = ["boot.redb", "bulk.redb"].map(|name| store.join(name));
    // Each of the header's two commit slots begins with the file format.
    let set_format = |format: u8| {
        for file in &files {
            let file = fs::File::options().write(true).open(file).unwrap();
            for at in [64, 192] {
                file.write_all_at(&[format], at).unwrap();
            }
        }
    };
    let contents = || files.each_ref().map(|file| fs::read(file).unwrap());
    set_format(4);
    let before = contents();

    site.agent.start();
    site.agent.await_link("up", PATIENCE);
    assert_eq!(names(&pods(&site)), ["web"]);
    let (code, said) = operator::text(&site, "check");
    assert!(site.agent.terminate().success());
    assert!(contents() == before, "{}", site.agent.log());
    let reason = "has redb's format 4 and this release reads only 3";
    assert!(code != 0 && said.contains(reason), "{said}");
    assert!(site.agent.log().contains(reason) && !site.agent.log().contains("damaged"));

    set_format(3);
    site.reboot_offline();
    assert_eq!(names(&pods(&site)), ["web"]);
}
