//! One pod asks for too much in every way in turn, and then many do at once, on a full node whose agent has 32 MiB.
//!
//! The long form: `HOLDFAST_ROUNDS=5 tests/run node limits`.

mod crowd;
mod floods;
mod full_node;
mod pod;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::runtime::Runtime;

use crate::cgroup::MemoryCap;
use crate::harness::cluster::Cluster;
use crate::harness::objects::noise;
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crowd::Crowd;
use floods::{Flood, Greedy, LARGE};
use full_node::{FullNode, PODS};
use pod::{Pod, text};

const PACE: Duration = Duration::from_millis(200);

fn capped_site() -> (Site, MemoryCap) {
    let mut site = Site::prepare(Cluster::start(&[]));
    let cap = MemoryCap::on(
        &mut site.agent,
        (setting("HOLDFAST_MEMORY_MIB", 32) as u64) << 20,
    );
    // glibc would keep freed megabytes for each thread, which the static build's allocator does not.
    site.agent.environment.extend([
        ("MALLOC_ARENA_MAX", "1".into()),
        ("MALLOC_MMAP_THRESHOLD_", "65536".into()),
    ]);
    site.agent.flag("--cache-size", "32MiB");
    let site = site.started();
    floods::prepare(&site);
    (site, cap)
}

fn report(site: &Site, what: &str) {
    let [own, peak] = ["RssAnon", "VmHWM"].map(|field| site.agent.memory(field) as f64 / 1024.0);
    println!("{what}: {own:.1} MiB anonymous; resident at most {peak:.1} MiB so far");
}

/// The most anonymous memory that the agent is seen to have during `work`, in MiB.
fn most_memory(site: &Site, work: impl FnOnce() + Send) -> f64 {
    thread::scope(|scope| {
        let (working, mut most) = (scope.spawn(work), 0);
        while !working.is_finished() {
            most = most.max(site.agent.memory("RssAnon"));
            thread::sleep(Duration::from_millis(10));
        }
        most as f64 / 1024.0
    })
}

#[test]
fn no_pod_starves_kubelet_or_another_pod_or_pushes_out_what_they_stored() {
    let (mut site, cap) = capped_site();
    let node = Mutex::new(FullNode::new(&site));
    let work = || node.lock().unwrap().work();
    let report = |what: &str| report(&site, what);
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
            // By then the pod counts as greedy, so its new connections wait behind its others.
            for flood in floods.into_iter().chain([Flood::Watches]) {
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

#[test]
fn no_number_of_pods_takes_the_agent_past_its_memory_or_holds_up_kubelet() {
    let (mut site, cap) = capped_site();
    site.set("watched", "");
    let mut node = FullNode::new(&site);
    let pods = (0..60).map(|index| Pod::new(&site, &format!("greedy-{index}"), 2 + index));
    let pods: Vec<_> = pods.map(Arc::new).collect();
    report(&site, "a full node");

    let runtime = Runtime::new().unwrap();
    let _entered = runtime.enter();
    for crowd in Crowd::ALL {
        println!("{crowd:?}");
        let mut flooding = crowd.start(&site, &pods);
        (node.slowest, node.kubelets_slowest) = (Duration::ZERO, Duration::ZERO);
        let most = most_memory(&site, || {
            for turn in 0..setting("HOLDFAST_ROUNDS", 1) * 6 {
                if turn % 6 == 2 {
                    site.set("watched", &noise(LARGE));
                }
                node.work();
                thread::sleep(PACE);
            }
        });
        runtime.block_on(flooding.shutdown());
        site.set("watched", "");
        let (kubelet, all) = (node.kubelets_slowest, node.slowest);
        println!("  {most:.1} MiB anonymous; kubelet waited {kubelet:.1?}, anyone {all:.1?}");
        assert!(kubelet < Duration::from_secs(1));
    }
    report(&site, "afterwards");
    let assert_all_is_served = node.finish();
    site.reboot_offline();
    assert_all_is_served(&site);
    drop((site, cap));
}

#[test]
fn a_node_full_of_ordinary_pods_is_within_the_limits() {
    let (site, cap) = capped_site();
    report(&site, "with no pods");
    let pods =
        Vec::from_iter((0..5).map(|index| Pod::new(&site, &format!("app-{index}"), 2 + index)));
    let lists = [
        "/api/v1/services",
        &site.path("serviceaccounts"),
        &site.path("limitranges"),
    ];
    let watches = lists.map(|list| format!("{list}?watch=true"));
    Runtime::new().unwrap().block_on(async {
        let replicas = pods.iter().cycle().take(PODS);
        let mut open = Vec::new();
        for some in Vec::from_iter(replicas).chunks(10) {
            let replies = join_all(some.iter().map(|pod| pod.ask(watches.clone()))).await;
            open.extend(
                replies
                    .into_iter()
                    .flatten()
                    .filter(|reply| reply.status() == 200),
            );
        }
        assert_eq!(open.len(), PODS * watches.len());
        report(&site, "with 110 pods that watch");
        for pod in &pods {
            let large = pod.ask([site.path("configmaps/large")]).await.remove(0);
            assert!(text(large).await.len() > LARGE);
        }
        drop(open);
    });
    assert!(!site.agent.log().contains("closing a connection"));
    drop((site, cap));
}
