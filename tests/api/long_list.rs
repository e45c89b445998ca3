//! A list that takes longer than the server keeps a state.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::harness::cluster::Cluster;
use crate::harness::link::Shape;
use crate::harness::objects::{config_map, items, name, noise, version};
use crate::harness::site::Site;
use crate::harness::wait::PATIENCE;

#[test]
fn a_list_that_outlasts_compaction_still_ends_as_one_state_that_existed() {
    const OBJECTS: usize = 900;
    let site = Site::privileged_in(Cluster::start(&["--etcd-compaction-interval=2s"]));
    // Each object's version after every change, or none after its deletion.
    let mut history = Vec::new();
    let key = |index: usize| format!("item-{index:03}");
    for index in 0..OBJECTS {
        let created = version(&site.create("configmaps", &config_map(&key(index), &noise(400))));
        history.push((created, key(index), true));
    }
    site.link.shape(Some(Shape {
        round_trip: Duration::from_millis(100),
        bits_per_second: 64_000,
    }));

    let path = site.path("configmaps");
    let list = thread::scope(|scope| {
        let reader = scope.spawn(|| site.local.timeout(PATIENCE * 4).get(&path).ok());
        let mut rng = fastrand::Rng::with_seed(1);
        while !reader.is_finished() {
            let key = key(rng.usize(0..OBJECTS + 50));
            history.push((version(&site.set(&key, &noise(8))), key.clone(), true));
            if rng.bool() {
                site.admin.delete(&format!("{path}/{key}")).ok();
                // Nothing else changes ConfigMaps, so the next change's version bounds this one's.
                history.push((history.last().unwrap().0, key, false));
            }
            // The pace of change, which must stay below the link's.
            thread::park_timeout(Duration::from_secs(1));
        }
        reader.join().unwrap()
    });

    let listed: BTreeMap<_, _> = items(&list)
        .iter()
        .map(|item| (name(item), version(item)))
        .collect();
    let mut state = BTreeMap::new();
    let mut existed = false;
    for (at, key, present) in history.iter().take_while(|(at, ..)| *at <= version(&list)) {
        match present {
            true => state.insert(key.as_str(), *at),
            false => state.remove(key.as_str()),
        };
        // The last deletion may lie on either side of the list's version.
        existed = state == listed || (existed && !present);
    }
    assert!(existed, "the list is no state that the server had");

    let went_on_from_a_newer_state = |request: &serde_json::Value| {
        let token = request["requestURI"].as_str()?.split_once("continue=")?.1;
        Some(
            String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?)
                .ok()?
                .contains(r#""rv":-1"#),
        )
    };
    let requests = site.cluster.requests_by(&site.user());
    assert!(
        requests
            .iter()
            .any(|request| went_on_from_a_newer_state(request) == Some(true))
    );
}
