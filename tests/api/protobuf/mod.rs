//! The shared Services and EndpointSlices, and the changes of Nodes, cross the link as protobuf, and no client can tell.

mod fields;
mod objects;
pub mod wire;

use std::io::{BufRead, BufReader};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::front::{Front, Protobuf};
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, JSON, PROTOBUF, query};
use crate::harness::metrics::Scrape;
use crate::harness::objects::{after, name, named, names};
use crate::harness::settings::seed;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::services::{SERVICES, SLICES, add_service, prepare, reader, slices_of};
use crate::sharing::upstream;
use fields::Paths;

const FELL_BACK: &str = "as JSON instead of protobuf";
const NEWER: &str = "example.com/newer";

/// A watch's changes, as they were written.
fn lines(client: &Client, path: &str, from: &Value) -> impl Iterator<Item = String> + use<> {
    let path = query(&query(path, "watch=true"), &after(from));
    let lines = BufReader::new(client.open("GET", &path, &[]).unwrap()).lines();
    let lines = lines.map(Result::unwrap);
    lines.filter(|line| !line.starts_with(r#"{"type":"BOOKMARK""#))
}

/// Lists through the agent, and returns the same watch through it and on the server.
fn watch_both(
    site: &Site,
    client: &Client,
    path: &str,
) -> [impl Iterator<Item = String> + use<>; 2] {
    let list = client.get(&query(path, "resourceVersion=0")).ok();
    [client, &site.admin].map(|client| lines(client, path, &list))
}

/// Compares them up to the event of the object `last`, and returns the events.
fn assert_same_events(both: &mut [impl Iterator<Item = String>; 2], last: &str) -> Vec<Value> {
    let mut events = Vec::<Value>::new();
    while events
        .last()
        .is_none_or(|event| name(&event["object"]) != last)
    {
        let [ours, theirs] = both.each_mut().map(|lines| lines.next().unwrap());
        assert_eq!(ours, theirs, "seed {}", seed());
        events.push(serde_json::from_str(&ours).unwrap());
    }
    events
}

/// A list's items as they were written, from their metadata on: the agent's also name their kind.
fn raw_items(client: &Client, path: &str) -> Vec<String> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Box<RawValue>>,
    }
    let list: List = serde_json::from_slice(&client.get(path).expect(200).body).unwrap();
    let items = list.items.iter().map(|item| item.get());
    items
        .map(|item| item[item.find(r#""metadata""#).unwrap()..].into())
        .collect()
}

fn assert_same_list(site: &Site, client: &Client, path: &str) {
    let ours = raw_items(client, &query(path, "resourceVersion=0"));
    let theirs = raw_items(&site.admin, path);
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert_eq!(ours, theirs, "seed {}", seed());
    }
    assert_eq!(ours.len(), theirs.len());
}

fn received(site: &Site, labels: &str) -> usize {
    let labels = format!("client=holdfast direction=received {labels}");
    Scrape::of(&site.agent).sum("holdfast_uplink_body_bytes_total", &labels) as usize
}

/// Creates an object and gives it its status and its managers, as far as the server takes them.
fn try_add(site: &Site, collection: &str, object: &Value) -> bool {
    let created = site.admin.post(collection, object).status == 201;
    let path = format!("{collection}/{}", name(object));
    if created && let Some(status) = object.get("status") {
        site.admin
            .patch(&format!("{path}/status"), &json!({"status": status}));
    }
    created
}

/// Cuts an object's first emoji short, which only a client that writes protobuf can do.
fn spoil_utf8(site: &Site, path: &str) {
    let mut object = site.admin.with("accept", PROTOBUF).get(path).body;
    let at = memchr::memmem::find(&object, "😀".as_bytes()).unwrap();
    object[at + 3] = b'!';
    site.admin.send("PUT", path, PROTOBUF, &object).ok();
}

#[test]
fn every_field_comes_through_as_the_server_writes_it_by_watch_and_by_list() {
    let mut site = prepare(Cluster::start(&[])).started();
    let client = reader(&site, "reader");
    let mut rng = fastrand::Rng::with_seed(seed());
    let services = Vec::from(objects::services());
    // No client can set these.
    let unset = ["metadata.selfLink", "endpoints.deprecatedTopology"];
    for (kind, path, collection, whole) in [
        ("Service", SERVICES, site.path("services"), services),
        (
            "EndpointSlice",
            SLICES,
            slices_of(&site),
            vec![objects::slice("all")],
        ),
    ] {
        let mut both = watch_both(&site, &client, path);
        for object in &whole {
            assert!(
                try_add(&site, &collection, object),
                "{}",
                site.admin.post(&collection, object).text()
            );
        }
        spoil_utf8(&site, &format!("{collection}/{}", name(&whole[0])));
        let mut taken = 0;
        while taken < 40 {
            let mut object = whole[0].clone();
            objects::thin_out(&mut object, &mut rng);
            object["metadata"]["name"] = format!("some-{taken}").into();
            taken += usize::from(try_add(&site, &collection, &object));
        }
        let mut last = whole[whole.len() - 1].clone();
        last["metadata"] = json!({"name": "last"});
        // The first has finalizers, and stays.
        for object in &whole {
            site.admin
                .delete(&format!("{collection}/{}", name(object)))
                .ok();
        }
        site.admin.post(&collection, &last).ok();

        let mut used = Paths::from(unset.map(|path| format!("{kind}.{path}")));
        for event in assert_same_events(&mut both, "last") {
            fields::add_used(kind, &event["object"], &mut used);
        }
        assert_eq!(&fields::known(kind) - &used, Paths::new());
    }
    // With this the Services are gzipped, and the slices are not.
    let ballast = json!({"name": "ballast", "annotations": {"a": "<>".repeat(100_000)}});
    add_service(&site, ballast, json!({}));
    assert!(!site.agent.log().contains(FELL_BACK));

    site.agent.terminate();
    std::fs::remove_dir_all(&site.agent.root).unwrap();
    site = site.started();
    for (path, resource) in [(SERVICES, "services"), (SLICES, "endpointslices")] {
        assert_same_list(&site, &client, path);
        let listed = received(&site, &format!("resource={resource} verb=list"));
        let json = site.admin.get(path).body.len();
        assert!((1..json * 4 / 5).contains(&listed), "{listed} of {json}");
    }
    assert!(!site.agent.log().contains(FELL_BACK));
}

#[test]
fn every_field_of_a_node_comes_through_by_watch_and_in_the_reply_to_its_status() {
    const NODES: &str = "/api/v1/nodes";
    let site = Site::privileged_in(Cluster::start(&[]));
    let mut rng = fastrand::Rng::with_seed(seed());
    let mut both = watch_both(&site, &site.local, NODES);
    assert!(try_add(&site, NODES, &objects::node("all")));
    let mut taken = 0;
    while taken < 40 {
        let mut object = objects::node("some");
        objects::thin_out(&mut object, &mut rng);
        object["metadata"]["name"] = format!("some-{taken}").into();
        taken += usize::from(try_add(&site, NODES, &object));
    }
    site.admin.delete(&format!("{NODES}/all")).ok();
    site.admin.post(NODES, &named("last")).ok();
    let mut used = Paths::from(["selfLink", "namespace"].map(|it| format!("Node.metadata.{it}")));
    let events = assert_same_events(&mut both, "last");
    for event in &events {
        fields::add_used("Node", &event["object"], &mut used);
    }
    assert_eq!(&fields::known("Node") - &used, Paths::new());
    let json: usize = events.iter().map(|event| event.to_string().len()).sum();
    let watched = received(&site, "resource=nodes verb=watch");
    assert!((1..json * 4 / 5).contains(&watched), "{watched} of {json}");

    let kubelet = site.local.with("accept", &format!("{PROTOBUF},{JSON}"));
    let status = json!({"status": objects::node("")["status"]});
    let reply = kubelet.patch(&format!("{}/status", site.node()), &status);
    assert_eq!(reply.text(), site.admin.get(&site.node()).text());
    assert!(!site.agent.log().contains(FELL_BACK));
}

#[test]
fn a_full_slices_update_costs_under_half_of_its_json_and_an_expired_watch_is_understood() {
    const UPDATES: usize = 10;
    let site = prepare(Cluster::start(&[])).started();
    let client = reader(&site, "reader");
    let update = |generation| {
        let slice = objects::full_slice("web", &site.name, generation);
        site.admin
            .put(&format!("{}/web", slices_of(&site)), &slice)
            .ok()
    };
    let mut both = watch_both(&site, &client, SLICES);
    (site.admin.post(
        &slices_of(&site),
        &objects::full_slice("web", &site.name, 0),
    ))
    .ok();
    assert_same_events(&mut both, "web");

    let (before, mut json) = (site.link.bytes_down(), 0);
    for generation in 1..=UPDATES {
        json += update(generation).to_string().len();
        assert_same_events(&mut both, "web");
    }
    let used = (site.link.bytes_down() - before) as usize;
    println!(
        "an update: {} bytes, and {} as JSON",
        used / UPDATES,
        json / UPDATES
    );
    assert!(used < json / 2, "{used} of {json}");

    // A server that has restarted ends a watch from before with a 410.
    drop(both);
    let _followed = client.watch(SLICES, "");
    site.cut();
    let latest = update(0);
    site.cluster.stop_server();
    site.cluster.resume();
    site.heal();
    eventually("the view is listed again", || {
        let list = client.get(&query(SLICES, "resourceVersion=0"));
        list.status == 200 && list.ok()["items"][0]["metadata"] == latest["metadata"]
    });
    let log = site.agent.log();
    assert!(
        !log.contains(FELL_BACK) && !log.contains("cannot follow"),
        "{log}"
    );
}

/// A node behind a front, its client, and the path of the Services that [`add`] makes.
fn behind(protobuf: Protobuf) -> (Site, Front, Client, String) {
    let mut site = prepare(Cluster::shared());
    let front = Front::before(&mut site, 0);
    front.set_protobuf(protobuf);
    let site = site.started();
    let client = reader(&site, "reader");
    let path = query(SERVICES, &format!("labelSelector=site%3D{}", site.name));
    (site, front, client, path)
}

fn add(site: &Site, name: &str, finalizers: &[&str]) {
    let metadata = json!({"name": name, "labels": {"site": site.name}, "finalizers": finalizers});
    add_service(site, metadata, json!({"clusterIP": "None"}));
}

#[test]
fn at_an_unknown_field_a_watch_goes_on_as_json_with_every_event_and_no_list() {
    let (site, _front, client, path) = behind(Protobuf::WithUnknownField(NEWER));
    let mut both = watch_both(&site, &client, &path);
    add(&site, "first", &[]);
    assert_same_events(&mut both, "first");
    let [watches, lists] = upstream(&site, &site.user(), "services");

    for (name, finalizers) in [
        ("before", &[][..]),
        ("newer", &[NEWER]),
        ("again", &[NEWER]),
        ("last", &[]),
    ] {
        add(&site, name, finalizers);
    }
    assert_eq!(assert_same_events(&mut both, "last").len(), 4);
    assert_eq!(
        upstream(&site, &site.user(), "services"),
        [watches + 1, lists]
    );
    let log = site.agent.log();
    assert_eq!(log.matches(FELL_BACK).count(), 1, "{log}");
    assert!(
        log.contains(r#"does not know field 16 of "metadata""#),
        "{log}"
    );
    assert!(!log.contains("cannot follow"), "{log}");
}

#[test]
fn at_an_unknown_field_a_list_begins_again_as_json() {
    const LISTED: &str = "example.com/listed";
    let (site, _front, client, path) = behind(Protobuf::WithUnknownField(LISTED));
    for (name, finalizers) in [("a", &[][..]), ("b", &[LISTED]), ("c", &[])] {
        add(&site, name, finalizers);
    }
    assert_eq!(names(&client.get(&path).ok()), ["a", "b", "c"]);
    assert_same_list(&site, &client, &path);
    assert_eq!(site.agent.log().matches(FELL_BACK).count(), 1);
}

#[test]
fn a_server_that_answers_json_anyway_is_followed() {
    let (site, _front, client, path) = behind(Protobuf::Never);
    add(&site, "listed", &[]);
    let mut both = watch_both(&site, &client, &path);
    add(&site, "watched", &[]);
    assert_same_events(&mut both, "watched");
    assert_same_list(&site, &client, &path);
    assert!(!site.agent.log().contains(FELL_BACK));
}
