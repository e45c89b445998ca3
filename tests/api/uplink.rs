//! Dead and proxied links, and several servers.

use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::connect_proxy::ConnectProxy;
use crate::harness::cluster::Cluster;
use crate::harness::link::Link;
use crate::harness::objects::{after, config_map, names, noise};
use crate::harness::pki::Authority;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, within};

/// Added to the promised deadlines, for a loaded machine.
const SLACK: Duration = Duration::from_secs(3);

/// A site with a second route to its server, named after the first.
fn with_two_servers(mode: &str) -> (Site, Link) {
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    let second = Link::to(site.cluster.address);
    site.agent.flag(
        "--server-addr",
        &format!("{},{}", site.link.url(), second.url()),
    );
    site.agent.flag("--lb-mode", mode);
    (site.started(), second)
}

/// Whether a large write goes over this link.
fn carries(site: &Site, link: &Link) -> bool {
    let before = link.bytes_up();
    let object = config_map("probe", &noise(100_000));
    site.local
        .post(&site.path("configmaps?dryRun=All"), &object)
        .status
        == 201
        && link.bytes_up() - before > 100_000
}

#[test]
fn forgotten_connections_are_replaced_and_watches_miss_nothing() {
    let site = Site::privileged();
    let (path, lease) = (site.path("configmaps"), site.add_lease());
    let local = site.local.timeout(Duration::from_secs(30));
    let mut watch = local.watch(&path, &after(&local.get(&path).ok()));
    site.set("before", "");
    watch.expect("ADDED", "before");

    site.link.black_hole_established();
    site.set("during", "1");
    site.set("during", "2");
    watch.expect("ADDED", "during");
    watch.expect("MODIFIED", "during");
    within(
        Duration::from_secs(30),
        "the Lease reaches the server",
        || {
            local.patch(&lease, &json!({"spec": {"holderIdentity": "renewed"}}));
            site.admin.get(&lease).text().contains("renewed")
        },
    );
}

#[test]
fn a_black_hole_is_noticed_and_so_is_its_end() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    site.set("before", "");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));

    site.link.black_hole();
    site.agent
        .await_link("down", Duration::from_secs(15) + SLACK);
    site.set("during", "");
    assert_eq!(
        names(&site.local.timeout(SLACK).get(&path).ok()),
        ["before"]
    );

    site.link.heal();
    site.agent.await_link("up", Duration::from_secs(10) + SLACK);
    watch.expect("ADDED", "during");
}

#[test]
fn a_read_that_falls_into_a_black_hole_is_answered_from_the_replica() {
    let site = Site::privileged();
    site.set("a", "");
    let paths = [
        site.path("configmaps"),
        site.path("configmaps/a"),
        site.pods(),
        "/version".to_owned(),
    ];
    let online = paths.each_ref().map(|path| site.local.get(path).ok());

    site.link.black_hole();
    let local = site.local.timeout(Duration::from_secs(15) + SLACK);
    thread::scope(|scope| {
        for (path, online) in paths.iter().zip(&online) {
            scope.spawn(|| assert_eq!(local.get(path).ok()["kind"], online["kind"]));
        }
    });
}

#[test]
fn priority_mode_fails_over_and_comes_back() {
    let (site, second) = with_two_servers("priority");
    let path = site.path("configmaps");
    eventually("the first server is used", || carries(&site, &site.link));
    assert!((0..5).all(|_| carries(&site, &site.link)));
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));

    site.link.black_hole();
    site.set("a", "");
    watch.expect("ADDED", "a");
    eventually("the second server is used", || carries(&site, &second));

    site.link.heal();
    eventually("the first server is used again", || {
        carries(&site, &site.link)
    });
}

#[test]
fn round_robin_uses_every_server_that_works() {
    let (site, second) = with_two_servers("rr");
    eventually("the first server is used", || carries(&site, &site.link));
    eventually("the second server is used", || carries(&site, &second));

    site.link.reset();
    eventually("only the second is used", || {
        (0..5).all(|_| carries(&site, &second))
    });
    assert!(!site.agent.log().contains("link is down"));
    second.reset();
    site.agent.await_link("down", PATIENCE);
}

#[test]
fn https_proxy_carries_everything() {
    let mut site = Site::prepare(Cluster::shared());
    let proxy = ConnectProxy::to(site.cluster.address);
    site.link.reset();
    site.agent.environment = vec![(
        "HTTPS_PROXY",
        format!("http://edge:hunter2@{}", proxy.address),
    )];
    let site = site.started();
    site.admin.get(&site.add_lease()).ok();

    let (line, headers) = proxy.requests.lock().unwrap()[0].clone();
    assert_eq!(line, format!("CONNECT {} HTTP/1.1", site.link.address));
    assert_eq!(headers["proxy-authorization"], "Basic ZWRnZTpodW50ZXIy");
    assert!(!site.agent.log().contains("hunter2"));
}

#[test]
fn no_proxy_exempts_a_server() {
    for exempt in ["127.0.0.1", "example.test, 127.0.0.0/8", "*"] {
        let mut site = Site::prepare(Cluster::shared());
        let proxy = ConnectProxy::to(site.cluster.address);
        site.agent.environment = vec![
            ("https_proxy", format!("http://{}", proxy.address)),
            ("NO_PROXY", exempt.to_owned()),
        ];
        site.started().add_lease();
        assert!(proxy.requests.lock().unwrap().is_empty(), "{exempt}");
    }
}

#[test]
fn a_server_that_the_authority_did_not_sign_is_not_spoken_to() {
    let mut site = Site::prepare(Cluster::shared());
    site.credential.authority = Authority::generate().issue("/CN=other").authority;
    site.agent
        .configure(&site.credential.kubeconfig(&site.link.url()));
    site.agent.start();
    site.agent.await_link("down", PATIENCE);
    assert!(site.agent.log().contains("certificate"));
    site.local.get(&site.pods()).refused(503);
    assert!(site.cluster.requests_by(&site.user()).is_empty());
}
