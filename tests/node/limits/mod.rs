//! One pod asks for too much, in every way in turn, on a full node whose agent has 32 MiB.
//!
//! The long form: `HOLDFAST_ROUNDS=5 tests/run node limits`.

mod floods;
mod full_node;
mod pod;

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use crate::cgroup::MemoryCap;
use crate::harness::cluster::Cluster;
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use floods::Greedy;
use full_node::FullNode;
use pod::Pod;

const PACE: Duration = Duration::from_millis(200);

#[test]
fn no_pod_starves_kubelet_or_another_pod_or_pushes_out_what_they_stored() {
    let mut site = Site::prepare(Cluster::start(&[]));
    let cap = MemoryCap::on(&mut site.agent, 32 << 20);
    // glibc would keep freed megabytes for each thread, which the static build's allocator does not.
    site.agent.environment.extend([
        ("MALLOC_ARENA_MAX", "1".into()),
        ("MALLOC_MMAP_THRESHOLD_", "65536".into()),
    ]);
    site.agent.flag("--cache-size", "32MiB");
    let mut site = site.started();
    floods::prepare(&site);
    let node = Mutex::new(FullNode::new(&site));
    let work = || node.lock().unwrap().work();
    let report = |what: &str| {
        let [own, peak] =
            ["RssAnon", "VmHWM"].map(|field| site.agent.memory(field) as f64 / 1024.0);
        println!("{what}: {own:.1} MiB anonymous; resident at most {peak:.1} MiB so far");
    };
    report("a full node");

    let flood = || {
        let (runtime, mut rng) = (Runtime::new().unwrap(), fastrand::Rng::with_seed(seed()));
        let (site, pod) = (&site, Pod::new(&site, "greedy", 2));
        let mut greedy = Greedy {
            site,
            pod,
            asked: 0,
        };
        for _ in 0..setting("HOLDFAST_ROUNDS", 1) {
            let mut floods = Greedy::FLOODS;
            rng.shuffle(&mut floods);
            for flood in floods {
                println!("seed {}: {flood:?}", seed());
                let began = Instant::now();
                runtime.block_on(greedy.flood(flood, work));
                report(&format!("  after {:.1?}", began.elapsed()));
                eventually("the greedy pod is served again", || {
                    runtime.block_on(greedy.is_served())
                });
            }
        }
    };
    thread::scope(|scope| {
        let flooding = scope.spawn(flood);
        while !flooding.is_finished() {
            work();
            thread::sleep(PACE);
        }
    });

    let node = node.into_inner().unwrap();
    println!("the others waited at most {:.1?}", node.slowest);
    let assert_all_is_served = node.finish();
    site.reboot_offline();
    assert_all_is_served(&site);
    drop((site, cap));
}
