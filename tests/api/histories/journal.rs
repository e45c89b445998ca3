//! The journal's histories. kubelet, a pod and the cloud write the Node's annotations through outages,
//! and power cuts at any point of a replay.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::flannel::{flannel, grant_flannels_rights};
use crate::harness::http::Client;
use crate::harness::link::Shape;
use crate::harness::objects::{after, version};
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::add_pod_with_tokens;

const KEYS: [&str; 4] = ["a", "b", "c", "d"];

/// Each value is written once, and is larger than those before.
type State = BTreeMap<&'static str, u64>;

fn state_of(node: &Value) -> State {
    let value = |key| {
        Some((
            key,
            node["metadata"]["annotations"][key]
                .as_str()?
                .parse()
                .ok()?,
        ))
    };
    KEYS.into_iter().filter_map(value).collect()
}

#[test]
fn every_write_that_was_taken_reaches_the_cloud_once_unless_the_cloud_wrote_that_field_too() {
    let (mut site, mut rng) = (Site::stock(), Rng::with_seed(seed()));
    grant_flannels_rights(&site);
    let pod = flannel(&site, &add_pod_with_tokens(&site, "flannel"));
    let writers = [site.local.with("user-agent", "kubelet"), pod];
    let (node, status) = (site.node(), format!("{}/status", site.node()));
    eventually("the pod has its rights", || {
        writers[1].patch(&status, &json!({})).status == 200
    });
    let by_name = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", site.name);
    let mut history = site
        .admin
        .watch(&by_name, &after(&site.admin.get(&by_name).ok()));
    let read = |client: &Client| state_of(&client.get(&node).ok());
    let mut count = 0;
    let mut write = |client: &Client, state: &mut State, rng: &mut Rng| {
        count += 1;
        let key = rng.choice(KEYS).unwrap();
        client
            .patch(
                &status,
                &json!({"metadata": {"annotations": {key: count.to_string()}}}),
            )
            .ok();
        state.insert(key, count);
    };
    site.link.shape(Some(Shape {
        round_trip: Duration::from_millis(40),
        bits_per_second: 10_000_000,
    }));

    let (mut expected, mut conflicts) = (State::new(), 0);
    for outage in 0..setting("HOLDFAST_OUTAGES", 12) {
        let case = format!("seed {}, outage {outage}", seed());
        write(&writers[rng.usize(..2)], &mut expected, &mut rng);
        eventually("the node is current", || {
            writers.iter().all(|it| read(it) == expected) && read(&site.admin) == expected
        });
        site.local.get(&by_name).ok();
        site.cut();
        let (mut clouds, before) = (State::new(), expected.clone());
        for _ in 0..rng.u8(1..8) {
            match rng.usize(..6) {
                0 => write(&site.admin, &mut clouds, &mut rng),
                1 => site.reboot_offline(),
                who => write(&writers[who % 2], &mut expected, &mut rng),
            }
            writers
                .iter()
                .for_each(|it| assert_eq!(read(it), expected, "{case}"));
        }
        let own = State::from_iter(
            expected
                .clone()
                .into_iter()
                .filter(|(key, value)| before.get(key) != Some(value)),
        );
        conflicts += clouds.keys().filter(|key| own.contains_key(*key)).count();
        for _ in 0..rng.u8(..3) {
            let requests = || site.cluster.requests_by(&site.user()).len();
            let enough = requests() + rng.usize(..4);
            site.heal();
            eventually("the replay is under way", || requests() >= enough);
            site.reboot_offline();
            for (writer, (key, value)) in writers
                .iter()
                .flat_map(|it| own.iter().map(move |field| (it, field)))
            {
                let shown = read(writer)[key];
                assert!(
                    shown == *value || Some(&shown) == clouds.get(key),
                    "{case}: {key} is {shown}"
                );
            }
        }
        site.heal();
        expected.extend(clouds);
        eventually(&case, || {
            writers.iter().all(|it| read(it) == expected) && read(&site.admin) == expected
        });
    }

    let (end, mut last) = (version(&site.admin.get(&node).ok()), State::new());
    loop {
        let changed = history.change()["object"].take();
        let state = state_of(&changed);
        assert!(
            last.iter().all(|(key, value)| state[key] >= *value),
            "{last:?} came before {state:?}"
        );
        last = state;
        if version(&changed) >= end {
            break;
        }
    }
    println!("{count} writes, {conflicts} conflicts");
}
