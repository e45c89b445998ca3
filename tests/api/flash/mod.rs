//! Power cuts, damage and failing disks. For the first two, the real agent runs once under strace. Each case then builds a disk that
//! this run could have left, and starts the agent on it without the cloud.

mod card;
mod cuts;
mod damage;
mod disk;
mod full;
mod history;
mod idle;
mod inventory;
mod refill;
mod slow;
mod trace;
mod unreadable;
mod workload;

use std::thread;

use serde_json::Value;

use crate::harness::agent::Agent;
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;

/// Shares out the cases `0..count` among some agents of the site's node which have not been started.
fn share_out(site: &Site, count: usize, work: impl Fn(&mut Agent, Vec<usize>) + Sync) {
    let workers = setting("HOLDFAST_WORKERS", 2);
    let kubeconfig = site.credential.kubeconfig(&site.link.url());
    thread::scope(|scope| {
        for first in 0..workers {
            let (mut agent, work) = (Agent::new(&site.name, &kubeconfig), &work);
            scope.spawn(move || work(&mut agent, (first..count).step_by(workers).collect()));
        }
    });
}

/// `None` if the agent says that it does not know, or breaks the answer off.
fn listed(agent: &Agent, path: &str) -> Option<Value> {
    let reply = agent.client().try_send("GET", path, b"").ok()?;
    (reply.status != 503).then(|| reply.ok())
}
