//! A cloud that answers 403, 429 and 5xx for a long time costs no data and stops no boot.
//!
//! `HOLDFAST_MINUTES=12` outlasts the ten minutes after which a 403 is believed, and also stops etcd.

mod node;
mod phase;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::front::{Asked, Fault};
use crate::harness::cluster::Cluster;
use crate::harness::link::Shape;
use crate::harness::objects::{items, name, secret};
use crate::harness::settings::{seed, setting};
use crate::harness::site::Site;
use crate::harness::wait::{eventually, throughout};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use node::Node;
use phase::Phase;

const DENIAL_PERIOD: Duration = Duration::from_secs(600);

fn length() -> Duration {
    Duration::from_secs(60 * setting("HOLDFAST_MINUTES", 0) as u64)
}

/// No question is repeated before its `Retry-After`, but for two that were already on their way.
/// kubelet is shown the refusals of its Lease, so that one is its own affair.
fn assert_patient(asked: &[Asked]) {
    for (index, told) in asked.iter().enumerate() {
        let Some(wait) = told.retry_after.filter(|_| matches!(told.code, 429 | 503)) else {
            continue;
        };
        let soon = asked[index + 1..].iter();
        let soon = soon.take_while(|next| next.at < told.at + wait);
        let repeats = soon.filter(|next| next.question == told.question).count();
        let exempt = told.question.contains("/leases/") || told.question.contains("/readyz");
        assert!(exempt || repeats <= 2, "{repeats} repeats of {told:?}");
    }
}

/// While no client asks anything, the agent's pauses grow. Returns how many requests it made.
fn assert_calm(node: &Node, span: Duration) -> usize {
    let (start, mut counts) = (Instant::now(), BTreeMap::<String, u64>::new());
    throughout(span, "the agent does not hammer", || {
        for asked in node.front.asked() {
            *counts.entry(asked.question).or_default() += 1;
        }
        let limit = 8 + start.elapsed().as_secs() / 4;
        assert!(counts.values().all(|&count| count <= limit), "{counts:#?}");
        true
    });
    counts.values().sum::<u64>() as usize
}

/// The cloud recovers, everyone reads again, and then the power and the link go.
fn recover_and_reboot_offline(node: &mut Node) {
    node.front.set(Fault::default());
    node.learn();
    node.start_kubelet();
    node.site.restart_offline();
    let tokens = node.start_kubelet();
    node.read_others(false);
    node.site.reboot_offline();
    assert_eq!(node.start_kubelet(), tokens);
    assert_eq!(node.losses(), [].into());
}

#[test]
fn phases_of_refusals_cost_no_data_and_stop_no_boot() {
    let (long, mut random) = (!length().is_zero(), fastrand::Rng::with_seed(seed()));
    let cluster = match long {
        true => Cluster::start(&[]),
        false => Cluster::shared(),
    };
    let mut node = Node::warm(cluster, seed());
    let (longest_wait, busy, calm) = match long {
        true => (20, Duration::from_secs(10), Duration::from_secs(20)),
        // Long enough for an agent that never paused to exceed the limits, at one request per round trip.
        false => (3, Duration::ZERO, Shape::MOBILE.round_trip * 12),
    };
    let (start, mut watches, mut denied) = (Instant::now(), node.watches(), false);
    for round in 0.. {
        for phase in Phase::round(&mut random, longest_wait, long) {
            let reboot = random.u8(..4);
            println!("seed {}, round {round}: {phase:?}, reboot {reboot}", seed());
            phase.begin(&node);
            denied |= phase.denies();
            if reboot == 0 {
                // The cloud goes altogether, before it has recovered.
                node.read_others(denied);
                node.site.reboot_offline();
                node.start_kubelet();
                node.read_others(denied);
                node.site.heal();
            }
            if reboot <= 1 {
                node.reboot();
                watches = node.watches();
            }
            node.front.asked();
            let (began, mut starts, mut slowest) = (Instant::now(), 0, Duration::ZERO);
            while starts == 0 || began.elapsed() < busy || (starts < 4 && !long) {
                let one = Instant::now();
                node.start_kubelet();
                (starts, slowest) = (starts + 1, slowest.max(one.elapsed()));
                node.read_others(denied);
            }
            assert_patient(&node.front.asked());
            let unasked = assert_calm(&node, calm);
            println!(
                "  {starts} starts, slowest {slowest:.1?}; {unasked} requests in {calm:?} of calm"
            );
            assert_eq!(node.losses(), [].into());
            phase.end(&node);
        }

        // The watches have stayed open, and miss nothing.
        let (site, value) = (&node.site, format!("round {round}"));
        let label = json!({"metadata": {"annotations": {"round": value}}});
        site.admin.patch(&site.path("pods/db"), &label).ok();
        let password = site.path("secrets/password");
        site.admin.put(&password, &secret("password", &value)).ok();
        node.learn();
        denied = false;
        watches[0].expect("MODIFIED", "db");
        watches[1].expect("MODIFIED", "password");
        if start.elapsed() >= length() {
            break;
        }
        node.flush();
        watches = node.watches();
    }
    recover_and_reboot_offline(&mut node);
}

/// 403 to everything, on connections that were made while the server was well.
fn deny_throughout(readyz: Option<u16>) {
    let mut node = Node::warm(Cluster::shared(), seed());
    node.front.asked();
    node.front.set(Fault {
        codes: vec![403],
        in_watches: true,
        readyz,
        ..Fault::default()
    });
    let (start, mut probes) = (Instant::now(), 0);
    let ask = |node: &Node| {
        node.start_kubelet();
        node.read_others(true);
    };
    eventually("the agent asks whether the server is ready", || {
        ask(&node);
        let asked = node.front.asked().into_iter();
        probes += asked.filter(|it| it.question.contains("/readyz")).count();
        // One that is not is asked again.
        probes > usize::from(readyz.is_some())
    });
    while start.elapsed() < length() {
        ask(&node);
        node.front.asked();
        assert_calm(&node, Duration::from_secs(15));
        let may_lose = readyz.is_none() && start.elapsed() >= DENIAL_PERIOD;
        assert!(may_lose || node.losses().is_empty(), "{:#?}", node.losses());
    }
    let losses = node.losses();
    println!(
        "/readyz {readyz:?}: after {:.0?}, gone are {losses:#?}",
        start.elapsed()
    );
    if readyz.is_none() && length() > DENIAL_PERIOD {
        assert!(losses.iter().any(|lost| lost.contains("app list secrets")));
    }
    node.reboot();
    node.start_kubelet();
    node.site.reboot_offline();
    node.start_kubelet();
    node.site.heal();
    recover_and_reboot_offline(&mut node);
}

#[test]
fn a_server_that_forbids_even_its_health_is_never_believed() {
    deny_throughout(Some(403));
}

#[test]
fn a_server_that_has_ceased_to_be_ready_is_never_believed() {
    deny_throughout(Some(500));
}

#[test]
fn a_ready_server_is_believed_but_takes_nothing_that_a_boot_needs() {
    deny_throughout(None);
}

#[test]
fn an_unwell_server_is_no_worse_for_pods_than_none() {
    let mut node = Node::warm(Cluster::shared(), seed());
    node.site.add_pod("job", json!({"restartPolicy": "Never"}));
    let tokenless = add_pod_with_tokens(&node.site, "tokenless");
    node.front.set(Fault {
        codes: vec![500],
        readyz: Some(500),
        ..Fault::default()
    });
    let finished = json!({"status": {"phase": "Succeeded"}});
    let path = node.site.path("pods/job/status");
    let kubelet = node.site.local.with("user-agent", "kubelet");
    kubelet.patch(&path, &finished).refused(500);

    node.reboot();
    let site = &node.site;
    let kubelet = site.local.with("user-agent", "kubelet/v1.34.3");
    let pods = kubelet.get(&site.pods()).ok();
    let job = items(&pods).iter().find(|pod| name(pod) == "job").unwrap();
    assert_eq!(job["status"]["phase"], "Succeeded", "it would run again");
    let token = request_token(site, &tokenless, "vault");
    assert!(!token_in(&token).is_empty());

    node.front.set(Fault::default());
    eventually("the cloud knows", || {
        site.admin.get(&path).ok()["status"]["phase"] == "Succeeded"
    });
}

#[test]
fn a_token_whose_review_fails_still_works_after_a_reboot() {
    let mut node = Node::warm(Cluster::shared(), seed());
    let account = format!("system:serviceaccount:{}:default", node.site.name);
    node.site.grant(&account);
    let pod = add_pod_with_tokens(&node.site, "app");
    let read = |site: &Site| {
        let token = token_in(&request_token(site, &pod, "")).to_owned();
        site.local.bearer(&token).get(&site.path("configmaps")).ok();
        token
    };
    let first = read(&node.site);
    node.front.set(Fault {
        codes: vec![500],
        only: Some("selfsubjectreviews"),
        ..Fault::default()
    });
    let second = token_in(&request_token(&node.site, &pod, "")).to_owned();
    assert_ne!(first, second);
    node.site.restart_offline();
    assert_eq!(read(&node.site), second);
}
