//! Large gets and lists. The first of each kind only warms the connections, and no object is asked
//! for twice, so an agent has nothing stored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use serde_json::json;

use super::client::{self, get_persistently};
use super::report::{Figure, Line, Target, median_of};
use super::stock::{self, ConfigMap, LARGE};
use super::testbed::{CALLERS, Caller, Testbed, await_watching, until};
use crate::cloud::NODE;
use crate::harness::http::query;
use crate::harness::objects::named;
use crate::harness::reflector::{Program, collections};
use crate::harness::wait::PATIENCE;
use crate::readers::Readers;

const AT_ONCE: usize = 12;
const MOUNT_LIMIT: Duration = Duration::from_secs(240);

pub fn get(bed: &mut Testbed) -> Vec<Line> {
    by_each_caller(bed, "A get of 1 MB", |bed, program| {
        let mut times = bed.stock.large.chunks(1).map(|it| gets(bed, program, it));
        times.next().unwrap()?;
        median_of(times.take(bed.runs))
    })
}

pub fn list(bed: &mut Testbed) -> Vec<Line> {
    by_each_caller(bed, "A list of 5 MB", |bed, program| {
        let list = |set: &[ConfigMap]| {
            let reply = client::get(program.clone(), set[0].set_path());
            bed.bounded(PATIENCE, reply)?.checked_list(set)
        };
        list(&bed.stock.lists[0])?;
        list(&bed.stock.lists[1])
    })
}

pub fn gets_at_once(bed: &mut Testbed) -> Vec<Line> {
    by_each_caller(bed, "Twelve gets of 1 MB at once", |bed, program| {
        let (first, second) = bed.stock.large.split_at(AT_ONCE);
        gets(bed, program, first)?;
        gets(bed, program, second)
    })
}

fn by_each_caller(
    bed: &mut Testbed,
    label: &str,
    measure: impl Fn(&Testbed, &Arc<Program>) -> Figure,
) -> Vec<Line> {
    Vec::from(CALLERS.map(|caller| {
        let figure = bed.start().and_then(|()| measure(bed, &bed.caller(caller)));
        let target = Target::TimesAndARoundTrip(1.2);
        Line::time(format!("{label}, by {caller}"), target, figure)
    }))
}

/// Until the last has arrived.
fn gets(bed: &Testbed, program: &Arc<Program>, objects: &[ConfigMap]) -> Figure {
    let replies = objects
        .iter()
        .map(|it| client::get(program.clone(), it.path()));
    let replies = bed.bounded(PATIENCE, try_join_all(replies))?;
    for (reply, object) in replies.iter().zip(objects) {
        reply.checked(object)?;
    }
    let last = replies.iter().map(|reply| reply.arrived).max().unwrap();
    Ok((last - replies[0].asked).as_secs_f64())
}

pub fn mounted(bed: &mut Testbed) -> Vec<Line> {
    let label = "kubelet has a new pod's ConfigMap of 1 MB";
    vec![Line::time(label, Target::Arrives, mount(bed))]
}

fn mount(bed: &mut Testbed) -> Figure {
    bed.start()?;
    let (kubelet, mut readers) = (bed.caller(Caller::Node), Readers::default());
    for path in collections("kubelet", NODE) {
        readers.add(&kubelet, &path, &bed.rig.edge);
    }
    await_watching(&readers, PATIENCE)?;

    let set = stock::create(&bed.cloud, 1, LARGE);
    let mut pod = named("large");
    pod["spec"] = json!({
        "nodeName": NODE,
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "none", "volumeMounts": [{"name": "config", "mountPath": "/config"}]}],
        "volumes": [{"name": "config", "configMap": {"name": set[0].name}}],
    });
    let namespace = format!("/api/v1/namespaces/{}", set[0].namespace);
    until(PATIENCE, || {
        let accounts = ("GET", format!("{namespace}/serviceaccounts"), json!({}));
        bed.cloud.write(accounts)["items"][0].is_object()
    })?;
    bed.cloud.write(("POST", format!("{namespace}/pods"), pod));
    let created = Instant::now();
    let path = query(&set[0].only_path(), "limit=500&resourceVersion=0");
    let reply = bed.bounded(MOUNT_LIMIT, get_persistently(kubelet, path));
    bed.cloud
        .write(("DELETE", format!("{namespace}/pods/large"), json!({})));
    let reply = reply?;
    reply.checked_list(&set)?;
    Ok((reply.arrived - created).as_secs_f64())
}
