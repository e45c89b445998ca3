//! One view of the Services and one of the EndpointSlices, for all of a node's clients.

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, is_probe};
use crate::harness::http::{Client, query};
use crate::harness::objects::{after, items, name, named, names, version};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator;
use crate::services::{
    SERVICES, SLICES, add_service, add_slice, allow, prepare, reader, slices_of,
};

/// The cluster-wide watches and lists that a user has sent, but for those that only check a right.
pub fn upstream(site: &Site, user: &str, resource: &str) -> [usize; 2] {
    let requests = site.cluster.requests_by(user);
    ["watch", "list"].map(|verb| {
        let counts = |request: &&Value| {
            request["verb"] == verb
                && request["objectRef"]["resource"] == resource
                && !is_probe(request["requestURI"].as_str().unwrap())
        };
        requests.iter().filter(counts).count()
    })
}

fn copies(site: &Site, resource: &str) -> usize {
    let entries = operator::json(site, "cache");
    let of_it = |entry: &&Value| entry["resource"].as_str().unwrap().starts_with(resource);
    entries.as_array().unwrap().iter().filter(of_it).count()
}

#[test]
fn three_clients_cost_one_watch_and_one_copy_and_restarts_cost_no_list() {
    let mut site = prepare(Cluster::start(&[])).started();
    let (proxy, dns) = (reader(&site, "kube-proxy"), reader(&site, "coredns"));
    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    let not_headless = "fieldSelector=spec.clusterIP!%3DNone";
    let questions = [
        (&kubelet, query(SERVICES, not_headless)),
        (
            &proxy,
            query(
                SERVICES,
                "labelSelector=!service.kubernetes.io/service-proxy-name",
            ),
        ),
        (
            &proxy,
            query(SLICES, "labelSelector=!service.kubernetes.io/headless"),
        ),
        (&dns, SERVICES.into()),
        (&dns, SLICES.into()),
    ];
    let start_clients_and_see = |site: &Site, service: &str| {
        let watches = questions.each_ref().map(|(client, path)| {
            let list = client.get(&query(path, "resourceVersion=0")).ok();
            client.watch(path, &after(&list))
        });
        add_service(site, json!({"name": service}), json!({}));
        add_slice(site, service, json!([]));
        watches.map(|mut watch| {
            while name(&watch.change()["object"]) != service {}
            watch
        })
    };
    drop(start_clients_and_see(&site, "first"));
    let held = start_clients_and_see(&site, "second");
    for resource in ["services", "endpointslices"] {
        assert_eq!(upstream(&site, &site.user(), resource)[0], 1, "{resource}");
        assert_eq!(copies(&site, resource), 1, "{resource}");
    }
    let lists = |site: &Site| {
        ["services", "endpointslices"].map(|each| upstream(site, &site.user(), each)[1])
    };
    let before = lists(&site);

    site.cut();
    site.heal();
    drop((held, start_clients_and_see(&site, "flapped")));
    site.agent.terminate();
    site = site.started();
    drop(start_clients_and_see(&site, "restarted"));
    site.agent.terminate();
    site = site.started();
    let streaming = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
    dns.watch(SLICES, streaming).expect("ADDED", "first");
    assert_eq!(lists(&site), before);
    for account in ["kube-proxy", "coredns"] {
        let user = format!("system:serviceaccount:{}:{account}", site.name);
        for resource in ["services", "endpointslices"] {
            assert_eq!(upstream(&site, &user, resource), [0, 0], "{user}");
        }
    }
}

#[test]
fn each_caller_gets_its_own_part_online_and_offline_and_no_more() {
    let mut site = prepare(Cluster::shared()).started();
    add_service(&site, json!({"name": "web"}), json!({}));
    allow(
        &site,
        &site.add_account("tenant"),
        &site.name,
        &["services"],
    );
    site.add_account("stranger");
    let client = |account| site.local.bearer(&site.token(account));
    let (tenant, stranger, own) = (client("tenant"), client("stranger"), site.path("services"));
    let check = || {
        assert_eq!(names(&tenant.get(&own).ok()), ["web"]);
        tenant.watch(&own, "").expect("ADDED", "web");
        tenant.get(SERVICES).refused(403);
        stranger
            .with("user-agent", "kubelet")
            .get(&own)
            .refused(403);
    };
    check();
    site.reboot_offline();
    check();
    assert_eq!(name(&tenant.get(&format!("{own}/web")).ok()), "web");
    stranger.get(&format!("{own}/web")).refused(503);
    for path in ["services", "services/kubernetes"] {
        tenant
            .get(&format!("/api/v1/namespaces/default/{path}"))
            .refused(503);
    }

    site.heal();
    let user = format!("system:serviceaccount:{0}:tenant:services", site.name);
    let bindings = format!(
        "/apis/rbac.authorization.k8s.io/v1/namespaces/{}/rolebindings",
        site.name
    );
    site.admin.delete(&format!("{bindings}/{user}")).ok();
    eventually("the right is gone", || tenant.get(&own).status == 403);
    site.reboot_offline();
    tenant.get(&own).refused(403);
    assert_eq!(
        tenant
            .open("GET", &query(&own, "watch=1"), &[])
            .unwrap()
            .status,
        403
    );
}

#[test]
fn a_refusal_of_its_own_list_ends_a_callers_share() {
    let mut site = prepare(Cluster::shared()).started();
    let user = site.add_account("tenant");
    site.grant(&user);
    add_slice(&site, "web", json!([]));
    let (tenant, path) = (site.local.bearer(&site.token("tenant")), slices_of(&site));
    tenant.watch(&path, "").expect("ADDED", "web");
    // Now nobody watches the shared view, so one namespace's list goes past it.
    site.agent.terminate();
    site = site.started();
    site.revoke(&user);
    tenant.get(&path).refused(403);
    site.reboot_offline();
    tenant.get(&path).refused(403);
    tenant.get(&format!("{path}/web")).refused(503);
}

#[test]
fn without_the_right_to_slices_the_node_leaves_each_caller_its_own_view() {
    let mut site = Site::stock();
    let dns = reader(&site, "coredns");
    add_slice(&site, "web", json!([]));
    let check = || {
        assert!(names(&dns.get(SLICES).ok()).contains(&"web"));
        dns.watch(&slices_of(&site), "").expect("ADDED", "web");
    };
    check();
    site.local.get(SLICES).refused(403);
    site.reboot_offline();
    assert!(names(&dns.get(SLICES).ok()).contains(&"web"));
}

#[test]
fn further_resources_are_shared_if_named() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--pool-scope-resources", "/v1/limitranges");
    allow(&site, &site.user(), "", &["limitranges"]);
    let site = site.started();
    site.create("limitranges", &named("small"));
    for account in ["a", "b"] {
        allow(
            &site,
            &site.add_account(account),
            &site.name,
            &["limitranges"],
        );
        let client = site.local.bearer(&site.token(account));
        client
            .watch(&site.path("limitranges"), "")
            .expect("ADDED", "small");
    }
    assert_eq!(copies(&site, "limitranges"), 1);
}

fn generate(rng: &mut fastrand::Rng) -> String {
    fn pick<'a>(rng: &mut fastrand::Rng, choices: &[&'a str]) -> &'a str {
        choices[rng.usize(..choices.len())]
    }
    let label = |rng: &mut fastrand::Rng| {
        let key = pick(
            rng,
            &[
                "a", "a", "x.io/b", "x.io/b", "n", "n", "in", "notin", "A.io/b", "-a",
            ],
        );
        let [v, w] = [(); 2].map(|()| pick(rng, &["1", "1", "2", "2", "z", "", "in", "07", "-1"]));
        let gap = pick(rng, &["", "", " "]);
        match pick(
            rng,
            &[
                "", "!", "=", "==", "!=", "<", ">", "in", "notin", "in", "=!", ",",
            ],
        ) {
            operator @ ("" | "!") => format!("{gap}{operator}{gap}{key}"),
            operator @ ("in" | "notin") => format!("{key} {operator}{gap}({v},{gap}{w}){gap}"),
            operator => format!("{key}{gap}{operator}{gap}{v}"),
        }
    };
    let field = |rng: &mut fastrand::Rng| {
        let names = [
            "metadata.name",
            "metadata.namespace",
            "spec.clusterIP",
            "spec.type",
            "spec.x",
            " spec.type",
        ];
        let values = [
            "s1",
            "s2",
            "None",
            "ClusterIP",
            "ExternalName",
            "",
            "default",
            " s1",
            "a\\,b",
        ];
        [&names[..], &["=", "==", "!=", "!=", "!=="], &values]
            .map(|part| pick(rng, part))
            .concat()
    };
    let labels: Vec<_> = (0..rng.usize(..3)).map(|_| label(rng)).collect();
    let fields: Vec<_> = (0..rng.usize(..5) / 2).map(|_| field(rng)).collect();
    form_urlencoded::Serializer::new(String::new())
        .append_pair("labelSelector", &labels.join(","))
        .append_pair("fieldSelector", &fields.join(","))
        .finish()
}

fn labels(rng: &mut fastrand::Rng) -> Value {
    let mut value = || {
        rng.choice([None, Some("1"), Some("2"), Some("z"), Some(""), Some("7")])
            .unwrap()
    };
    json!({"a": value(), "x.io/b": value(), "n": value(), "in": value()})
}

fn add_varied_services(site: &Site, rng: &mut fastrand::Rng) {
    for n in 0..12 {
        let spec = match n % 3 {
            0 => json!({}),
            1 => json!({"clusterIP": "None"}),
            _ => json!({"type": "ExternalName", "externalName": "example.test"}),
        };
        add_service(site, json!({"name": format!("s{n}")}), spec);
        let change = json!({"metadata": {"labels": labels(rng)}});
        site.admin
            .patch(&site.path(&format!("services/s{n}")), &change)
            .ok();
    }
}

#[test]
fn generated_selectors_select_what_the_server_selects() {
    let (site, mut rng) = (Site::stock(), fastrand::Rng::with_seed(6));
    add_varied_services(&site, &mut rng);
    site.local.get(SERVICES).ok();
    // Offline, so that no answer can be the server's own.
    site.cut();
    let (mut evaluated, mut partial) = (0, 0);
    for _ in 0..1500 {
        let path = query(&site.path("services"), &generate(&mut rng));
        let ours = site.local.get(&path);
        if ours.status != 503 {
            let (ours, theirs) = (ours.ok(), site.direct.get(&path));
            assert_eq!(theirs.status, 200, "{path}: {}", theirs.text());
            assert_eq!(ours["items"], theirs.ok()["items"], "{path}");
            evaluated += 1;
            partial += usize::from((1..12).contains(&items(&ours).len()));
        }
    }
    assert!(evaluated > 300 && partial > 100, "{evaluated}, {partial}");
}

#[test]
fn a_selecting_watch_and_its_pages_equal_the_servers() {
    let (site, mut rng) = (Site::stock(), fastrand::Rng::with_seed(7));
    add_varied_services(&site, &mut rng);
    let pages = |client: &Client, path: &str| {
        let (mut pages, mut token) = (Vec::new(), String::new());
        loop {
            let page = client
                .get(&query(path, &format!("limit=5&continue={token}")))
                .ok();
            pages.push((
                page["items"].clone(),
                page["metadata"]["remainingItemCount"].clone(),
            ));
            match page["metadata"]["continue"].as_str() {
                Some(next) => token = next.into(),
                None => return pages,
            }
        }
    };
    let path = site.path("services");
    assert_eq!(pages(&site.local, &path), pages(&site.direct, &path));

    let path = query(&path, "labelSelector=a+in+(1,2,z),n!%3D1");
    let list = site.local.get(&path).ok();
    let mut watches = [&site.local, &site.direct].map(|client| client.watch(&path, &after(&list)));
    for _ in 0..60 {
        let change = json!({"metadata": {"labels": labels(&mut rng)}});
        let service = site.path(&format!("services/s{}", rng.u8(..12)));
        site.admin.patch(&service, &change).ok();
    }
    site.admin.delete(&site.path("services/s0")).ok();
    let last = add_service(
        &site,
        json!({"name": "last", "labels": {"a": "1"}}),
        json!({}),
    );
    let mut kinds = std::collections::BTreeSet::new();
    loop {
        let [ours, theirs] = watches.each_mut().map(|watch| watch.change());
        assert_eq!(ours, theirs);
        kinds.insert(ours["type"].to_string());
        if version(&ours["object"]) == version(&last) {
            break;
        }
    }
    assert_eq!(kinds.len(), 3);
}
