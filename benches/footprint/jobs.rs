//! What a CronJob that runs each minute costs a real node's flash.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::cloud::{Cloud, NODE, PODS, REFERENCE_SERVICES};
use crate::harness::lab::AGENT_URL;
use crate::harness::objects::named;
use crate::harness::wait::eventually;
use crate::kubelet::await_running;
use crate::rig::{ADMIN, Rig, Subject};
use crate::table::{Figures, Measure::*};

const JOBS: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

pub fn run(subject: &Subject) -> Figures {
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, REFERENCE_SERVICES);
    rig.start();
    rig.lab.run(&["node-up", AGENT_URL]);
    cloud.add_pods(PODS, |_| {});
    await_running(&rig, PODS);
    rig.settled_usage_since(rig.usage());

    let (before, written, began) = (rig.usage(), store_writes(&rig), Instant::now());
    for count in 1..=JOBS {
        let name = format!("job-{count}");
        let mut job = named(&name);
        job["spec"] = json!({"template": {"spec": {
            "nodeName": NODE,
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": "localhost/busybox:lab", "command": ["sleep", "3"]}],
        }}});
        cloud.write(("POST", "/apis/batch/v1/namespaces/default/jobs".into(), job));
        let succeeded = format!("get job {name} -ojsonpath={{.status.succeeded}}");
        eventually("the Job is done", || rig.lab.kubectl(&succeeded) == "1");
        // The pace is what is being played here.
        sleep((PERIOD * count).saturating_sub(began.elapsed()));
        rig.lab.kubectl(&format!("delete pods -l job-name={name}"));
    }
    let flash = rig.settled_usage_since(before).flash;
    let totals = [(JobWrites, store_writes(&rig) - written), (JobFlash, flash)];
    Figures::from(totals.map(|(measure, bytes)| (measure, bytes / f64::from(JOBS))))
}

/// By the agent's own count, which leaves out the file system's journal.
fn store_writes(rig: &Rig) -> f64 {
    let metrics = rig.lab.fetch(ADMIN, "/metrics").unwrap();
    (metrics.lines())
        .filter_map(|line| line.strip_prefix("holdfast_store_written_bytes_total"))
        .map(|sample| sample.split_once(' ').unwrap().1.parse::<f64>().unwrap())
        .sum()
}
