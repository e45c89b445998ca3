//! Two like fleets, one with agents and one without, lose the server together and come back together.
//!
//! `HOLDFAST_NODES` is the size of each, and `HOLDFAST_OUTAGE` the seconds that they stay away.
//! `HOLDFAST_PODS` and `HOLDFAST_SERVICES` set what there is to read.
//! Leases and statuses are left out: online they pass through an agent one for one.

mod fleet;
mod load;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::objects::{named, version};
use crate::harness::settings::{seed, setting};
use crate::harness::wait::{PATIENCE, throughout, within};
use crate::services::{add_service, add_slice, slices_of};
use fleet::Fleet;
use load::Load;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// How long client-go takes to notice a silent link.
const CLIENT_GO_NOTICES: Duration = Duration::from_secs(45);
/// An agent shares three of its readers' watches, and has one for its own settings.
const WATCHES_SAVED: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Break {
    /// Connections are reset, and new ones refused.
    Reset,
    BlackHole,
    /// The server loses its watch history.
    Restart,
}

struct Herd {
    /// Without agents, and with.
    fleets: [Fleet; 2],
    cluster: Arc<Cluster>,
}

impl Herd {
    fn start() -> Self {
        let (cluster, size) = (
            Cluster::start(&["--audit-log-maxsize=10000"]),
            setting("HOLDFAST_NODES", 6),
        );
        allow_agents(&cluster);
        let fleets = ["plain", "held"].map(|name| Fleet::prepare(&cluster, name, size));
        let mut herd = Self { fleets, cluster };
        let site = &herd.fleets[0].sites[0];
        for name in (0..setting("HOLDFAST_SERVICES", 20)).map(|index| format!("service-{index}")) {
            add_service(site, json!({"name": name}), json!({}));
            add_slice(site, &name, json!([{"addresses": ["10.0.0.5"]}]));
        }
        let (mut loads, mut random) = (herd.loads(), fastrand::Rng::with_seed(seed()));
        herd.fleets[0].start(false, &mut random);
        herd.fleets[1].start(true, &mut random);
        herd.settle(&mut loads, 1);
        herd
    }

    fn loads(&self) -> [Load; 2] {
        (self.fleets.each_ref()).map(|fleet| Load::begin(&self.cluster, fleet.name))
    }

    /// Waits until every reader is current, and the server has held all watches for a while.
    fn settle(&self, loads: &mut [Load; 2], version: u64) {
        let [plain, held] = &self.fleets;
        let saved = held.sites.len() * WATCHES_SAVED;
        let wanted = [plain.reflectors.len(), held.reflectors.len() - saved];
        let mut since = Instant::now();
        within(PATIENCE * 5, "both fleets are back", || {
            let open = loads.each_mut().map(Load::open_watches);
            let current = self.fleets.iter().all(|fleet| fleet.has_reached(version));
            if !current || open[0] < wanted[0] || open[1] < wanted[1] {
                since = Instant::now();
            }
            since.elapsed() > Duration::from_millis(1500)
        });
    }

    fn suffer(&self, kind: Break, outage: Duration) -> [Load; 2] {
        let sites = || self.fleets.iter().flat_map(|fleet| &fleet.sites);
        for fleet in &self.fleets {
            fleet.silent_link.store(kind == Break::BlackHole, Relaxed);
        }
        match kind {
            Break::BlackHole => sites().for_each(|site| site.link.black_hole()),
            Break::Reset | Break::Restart => sites().for_each(|site| site.link.reset()),
        }
        let (cut, bytes) = (Instant::now(), self.fleets.each_ref().map(Fleet::bytes));
        let site = &self.fleets[0].sites[0];
        let change = json!({"metadata": {"annotations": {"after": format!("{kind:?}")}}});
        let slice = format!("{}/service-0", slices_of(site));
        let changed = version(&site.admin.patch(&slice, &change).ok());
        if kind == Break::Restart {
            self.cluster.stop();
            self.cluster.resume();
        }
        let rest = outage.saturating_sub(cut.elapsed());
        throughout(rest, "the agents' readers notice nothing", || {
            assert_eq!(self.fleets[1].not_watching(), [], "{kind:?}");
            true
        });

        let mut loads = self.loads();
        sites().for_each(|site| site.link.heal());
        self.settle(&mut loads, changed);
        let mut fleets = self.fleets.iter().zip(bytes);
        loads.map(|load| {
            let (fleet, before) = fleets.next().unwrap();
            let bytes = fleet.bytes() - before;
            println!(
                "seed {}, {kind:?}, {}: {} requests, {} lists, {bytes} bytes, peak {}/s, over {:.1?}\n  {:?}",
                seed(),
                fleet.name,
                load.requests(),
                load.of("list"),
                load.peak(),
                load.span(),
                load.kinds,
            );
            load
        })
    }
}

/// What the chart allows, and a little more.
fn allow_agents(cluster: &Cluster) {
    let mut role = named("agents");
    role["rules"] = json!([
        {"apiGroups": ["*"], "resources": ["endpointslices", "configmaps"], "verbs": ["list", "watch"]},
    ]);
    let mut binding = named("agents");
    binding["roleRef"] = json!({"kind": "ClusterRole", "name": "agents"});
    binding["subjects"] = json!([{"kind": "Group", "name": "system:nodes"}]);
    for (resource, object) in [("clusterroles", role), ("clusterrolebindings", binding)] {
        let path = format!("{RBAC}/{resource}");
        cluster.admin.post(&path, &object).ok();
    }
}

/// The counts that do not depend on timing. Bytes and peaks are only printed.
#[test]
fn agents_that_come_back_together_spare_the_server_its_large_lists_and_add_little() {
    let herd = Herd::start();
    let nodes = herd.fleets[0].sites.len();
    let outage = Duration::from_secs(setting("HOLDFAST_OUTAGE", 1) as u64);
    for kind in [Break::Reset, Break::BlackHole, Break::Restart] {
        if kind == Break::BlackHole && outage <= CLIENT_GO_NOTICES {
            continue;
        }
        let [plain, held] = herd.suffer(kind, outage);
        let fewer = |kind: &str| assert!(held.of(kind) < plain.of(kind), "{kind}");
        fewer("watch services");
        fewer("watch endpointslices");
        match kind {
            // An agent asks whether the server is ready, is the same, and has not gone back in time.
            Break::Reset => assert!(held.requests() <= plain.requests() + 4 * nodes),
            Break::BlackHole => assert!(held.requests() < plain.requests()),
            Break::Restart => {
                fewer("list services");
                fewer("list endpointslices");
                fewer("watch secrets");
                // Each reader with a token lists again, and has its rights checked.
                assert!(held.requests() <= plain.requests() + 16 * nodes);
            }
        }
    }
}
