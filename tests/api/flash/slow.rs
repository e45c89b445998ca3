//! A card whose syncs take seconds.

use std::io::{BufRead, BufReader};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::card::Card;
use super::{seed, setting};
use crate::harness::cluster::Cluster;
use crate::harness::http::query;
use crate::harness::objects::{condition, version};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout, within};
use crate::operator::{DURATION, annotate, await_condition};
use crate::services::{add_service, add_slice, addresses, prepare, reader, slices_of};

fn span(at_least: u64) -> Duration {
    Duration::from_secs(at_least.max(setting("HOLDFAST_SLOW_SECONDS", 0) as u64))
}

/// Returns the Node as it is then.
fn touch_node(site: &Site) -> Value {
    let label = json!({"metadata": {"labels": {"step": fastrand::u64(..).to_string()}}});
    site.admin.patch(&site.node(), &label).ok()
}

fn nodes(site: &Site) -> String {
    format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name)
}

/// An autonomous node that says all is well, and the Node's states from then on.
fn autonomous(mut site: Site) -> (Site, Card, Receiver<Value>) {
    let card = Card::under(&mut site.agent);
    annotate(&site, DURATION, Some("1h"));
    let site = site.started();
    await_condition(&site, "True", "autonomy enabled successfully");
    // Read as they come, since the server's history is shorter than a long run.
    let path = query(&nodes(&site), "watch=true");
    let events = site.admin.open("GET", &path, &[]).unwrap();
    let (seen, states) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(events).lines().map_while(Result::ok);
        lines.try_for_each(|line| {
            let mut event: Value = serde_json::from_str(&line).unwrap();
            seen.send(event["object"].take()).ok()
        })
    });
    (site, card, states)
}

/// Each status that the condition has had.
fn statuses(site: &Site, states: &Receiver<Value>) -> Vec<Value> {
    let (last, mut statuses) = (version(&touch_node(site)), Vec::new());
    loop {
        let node = states.recv_timeout(PATIENCE).unwrap();
        statuses.push(condition(&node, "Autonomy")["status"].clone());
        statuses.dedup();
        if version(&node) >= last {
            return statuses;
        }
    }
}

fn stored_node(site: &Site) -> u64 {
    let list = site.local.get(&query(&nodes(site), "resourceVersion=0"));
    version(&list.ok()["items"][0])
}

#[test]
fn syncs_of_two_seconds_hold_up_no_reader_and_change_no_answer() {
    let site = prepare(Cluster::shared());
    let topology = json!({"openyurt.io/topologyKeys": "kubernetes.io/hostname"});
    let metadata = json!({"name": "web", "annotations": topology});
    add_service(&site, metadata, json!({"clusterIP": "None"}));
    let endpoints = |here: &str| {
        let on = |node: &str, address: &str| json!({"addresses": [address], "nodeName": node});
        json!([on(&site.name, here), on("far", "10.0.1.1")])
    };
    add_slice(&site, "web", endpoints("10.0.0.1"));
    let moved = json!({"endpoints": endpoints("10.0.0.2")});
    let (mut site, card, states) = autonomous(site);
    let (proxy, slices) = (reader(&site, "kube-proxy"), slices_of(&site));
    let list = |path: &str| query(path, "resourceVersion=0");
    let shown = || proxy.get(&list(&slices)).ok()["items"][0].take();
    eventually("it is confined", || addresses(&shown()) == ["10.0.0.1"]);
    let mut watch = proxy.watch(&slices, "");
    watch.expect("ADDED", "web");
    // The first list of the shared view waits until the right to it is stored.
    shown();
    let mut newest = stored_node(&site);

    card.delay(2000);
    site.admin.patch(&format!("{slices}/web"), &moved).ok();
    let mut waits = Vec::new();
    throughout(span(7), "the readers are served", || {
        touch_node(&site);
        let began = Instant::now();
        let (node, slice) = (stored_node(&site), shown());
        waits.push(began.elapsed());
        let is_in_order = std::mem::replace(&mut newest, node) <= node;
        is_in_order && matches!(addresses(&slice)[..], ["10.0.0.1" | "10.0.0.2"])
    });
    // A commit was under way all the time. The slowest reads say more about this machine's load.
    waits.sort();
    let (median, most) = (waits[waits.len() / 2], waits[waits.len() - 1]);
    println!(
        "{} pairs of reads: median {median:.0?}, at most {most:.0?}",
        waits.len()
    );
    assert!(median < Duration::from_secs(1));
    assert_eq!(addresses(&watch.expect("MODIFIED", "web")), ["10.0.0.2"]);
    assert_eq!(statuses(&site, &states), ["True"]);

    card.delay(0);
    let last = version(&touch_node(&site));
    eventually("the last update is shown", || {
        stored_node(&site) >= last && !is_behind(&site)
    });
    site.reboot_offline();
    assert!(stored_node(&site) >= last);
}

fn is_behind(site: &Site) -> bool {
    let log = site.agent.log();
    log.matches("the store is behind,").count() > log.matches("the store has caught up").count()
}

#[test]
fn syncs_on_either_side_of_the_limit_turn_the_condition_once() {
    let (site, card, states) = autonomous(Site::prepare(Cluster::shared()));
    let busy_for = |span: Duration| throughout(span, "it runs", || touch_node(&site).is_object());
    card.delay(8000);
    within(PATIENCE * 2, "the condition turns", || {
        condition(&touch_node(&site), "Autonomy")["status"] == "Unknown"
    });
    card.delay(0);
    eventually("the store catches up", || !is_behind(&site));
    // Longer than it takes the next audit to come.
    busy_for(Duration::from_secs(12));

    let (mut rng, began) = (Rng::with_seed(seed()), Instant::now());
    while began.elapsed() < span(0) {
        card.delay(rng.u64(3000..7000));
        busy_for(Duration::from_secs(rng.u64(5..40)));
    }
    println!(
        "behind {} times",
        site.agent.log().matches("is behind,").count()
    );
    assert_eq!(statuses(&site, &states), ["True", "Unknown"]);
}
