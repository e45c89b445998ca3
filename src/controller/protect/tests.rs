//! Seeded histories of a node and a pod, against a model of Kubernetes' evictor.

use fastrand::Rng;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::tolerations::{Edit, Step, Terms};
use super::{Agenda, Memory, marks};
use crate::controller::node::{Condition, NO_EXECUTE, NOT_READY, Node, Taint, Truth, UNREACHABLE};
use crate::controller::pod::{Effect, Pod, Toleration};
use crate::controller::standing::holds;
use crate::policy::{self, DEPRECATED, DURATION, EDGE_WORKER};

const SEEDS: u64 = 500;
const MAINTENANCE: &str = "example.com/maintenance";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn taint(key: &str, added: i64) -> Taint {
    Taint {
        key: key.into(),
        effect: NO_EXECUTE.into(),
        time_added: Some(Time(at(added))),
        ..Taint::default()
    }
}

/// Unless Ready, it has been so and tainted since second 0.
fn node(duration: &str, status: Truth) -> Node {
    Node {
        annotations: [(DURATION.into(), duration.into())].into(),
        conditions: vec![Condition {
            r#type: "Ready".into(),
            status,
            last_transition_time: Some(Time(at(0))),
            ..Condition::default()
        }],
        taints: match status {
            Truth::True => vec![],
            Truth::False => vec![taint(NOT_READY, 0)],
            Truth::Unknown => vec![taint(UNREACHABLE, 0)],
        },
        ..Node::default()
    }
}

fn toleration(key: &str, seconds: Option<i64>) -> Toleration {
    Toleration {
        key: key.into(),
        effect: Effect::NoExecute,
        seconds,
    }
}

fn pod(tolerations: &[(&str, Option<i64>)]) -> Pod {
    Pod {
        tolerations: tolerations
            .iter()
            .map(|(key, seconds)| toleration(key, *seconds))
            .collect(),
        ..Pod::default()
    }
}

fn default_pod() -> Pod {
    pod(&[(NOT_READY, Some(300)), (UNREACHABLE, Some(300))])
}

fn seconds(pod: &Pod) -> Vec<Option<i64>> {
    pod.tolerations.iter().map(|t| t.seconds).collect()
}

fn any_toleration(rng: &mut Rng) -> Toleration {
    let key = [NOT_READY, UNREACHABLE, "", MAINTENANCE][rng.usize(..4)];
    match rng.u8(..6) {
        0 => Toleration {
            effect: Effect::Any,
            ..toleration(key, None)
        },
        1 => toleration(key, None),
        _ => toleration(key, rng.choice([-1, 0, 5, 30, 300])),
    }
}

fn any_pod(rng: &mut Rng) -> Pod {
    Pod {
        tolerations: (0..rng.usize(..7)).map(|_| any_toleration(rng)).collect(),
        pinned: rng.u8(..10) == 0,
        ..Pod::default()
    }
}

fn any_node(rng: &mut Rng, statuses: &[Truth]) -> Node {
    let duration = ["", "30s", "5m", "500ms", "0", "-1h", "1d"][rng.usize(..7)];
    let mut node = node(duration, statuses[rng.usize(..statuses.len())]);
    match rng.u8(..8) {
        0 => drop(
            node.annotations
                .insert(DEPRECATED[rng.usize(..2)].into(), "true".into()),
        ),
        1 => drop(
            node.labels
                .insert(EDGE_WORKER.into(), rng.bool().to_string()),
        ),
        2 => node.taints.push(taint(MAINTENANCE, 0)),
        3 => node.taints.clear(),
        _ => {}
    }
    node
}

fn apply(pod: &mut Pod, edit: Edit) {
    for (index, seconds) in edit.seconds {
        pod.tolerations[index].seconds = seconds;
    }
    let mut annotations = pod.annotations.take().unwrap_or_default().into_vec();
    for (key, value) in edit.annotations {
        annotations.retain(|(name, _)| **name != *key);
        annotations.extend(value.map(|value| (key.into(), value.into())));
    }
    annotations.sort();
    pod.annotations = (!annotations.is_empty()).then(|| annotations.into());
}

/// Makes one write, if one is wanted.
fn step(pod: &mut Pod, node: &Node, now: i64) -> bool {
    match Terms::of(node, false).step(pod, at(now)) {
        Some(Step::Write(edit) | Step::WriteOnceCancelled(edit)) => apply(pod, edit),
        None => return false,
    }
    true
}

fn settled(mut pod: Pod, node: &Node) -> Pod {
    assert!(
        (0..3).any(|_| !step(&mut pod, node, 1000)),
        "never settles: {pod:?}"
    );
    pod
}

/// Returns the pod as its owner wrote it, and as a controller that keeps dying has left it.
fn any_history(rng: &mut Rng) -> (Pod, Pod) {
    let mut own = any_pod(rng);
    let mut pod = own.clone();
    for _ in 0..rng.usize(..12) {
        let node = any_node(rng, &[Truth::True, Truth::False, Truth::Unknown]);
        for _ in 0..rng.usize(..3) {
            step(&mut pod, &node, rng.i64(0..400));
        }
        if rng.u8(..8) == 0 {
            let appended = [any_toleration(rng)];
            for pod in [&mut own, &mut pod] {
                pod.tolerations = [&pod.tolerations[..], &appended].concat().into();
            }
        }
    }
    (own, pod)
}

#[test]
fn the_result_does_not_depend_on_what_came_before() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (own, used) = any_history(rng);
        let last = any_node(rng, &[Truth::True, Truth::False, Truth::Unknown]);
        assert_eq!(settled(used, &last), settled(own, &last), "seed {seed}");
    }
}

#[test]
fn withdrawing_or_a_fault_restores_each_pod_exactly() {
    for seed in 0..SEEDS {
        let (own, used) = any_history(&mut Rng::with_seed(seed));
        for last in [
            node("", Truth::True),
            node("", Truth::Unknown),
            node("1h", Truth::False),
        ] {
            assert_eq!(settled(used.clone(), &last), own, "seed {seed}");
        }
    }
}

#[test]
fn every_entry_for_an_outage_gets_the_duration_and_no_other_does() {
    let own = pod(&[
        (NOT_READY, None),
        (UNREACHABLE, Some(5)),
        (UNREACHABLE, Some(600)),
        (MAINTENANCE, Some(7)),
        ("", Some(60)),
        ("", None),
    ]);
    let finite = settled(own.clone(), &node("30s", Truth::True));
    assert_eq!(
        seconds(&finite),
        [Some(30), Some(30), Some(30), Some(7), Some(30), None]
    );
    let forever = settled(own.clone(), &node("0", Truth::True));
    assert_eq!(seconds(&forever), [None, None, None, Some(7), None, None]);
    let pinned = Pod {
        pinned: true,
        ..own
    };
    assert_eq!(settled(pinned.clone(), &node("30s", Truth::True)), pinned);
}

#[test]
fn a_wildcard_does_not_shield_its_pod_from_somebody_elses_taint() {
    let mut node = node("0", Truth::True);
    let protected = settled(pod(&[("", Some(60))]), &node);
    node.taints.push(taint(MAINTENANCE, 0));
    assert_eq!(seconds(&protected), [None]);
    assert_eq!(seconds(&settled(protected, &node)), [Some(60)]);
    let answered = pod(&[(MAINTENANCE, None), ("", Some(60))]);
    assert_eq!(seconds(&settled(answered, &node)), [None, None]);
}

#[test]
fn a_pod_that_openyurt_rewrote_is_taken_over_with_its_originals() {
    let mut theirs = pod(&[(NOT_READY, None), (UNREACHABLE, None)]);
    let key = |taint| format!("apps.openyurt.io/original-{taint}-toleration-duration");
    theirs.annotations = Some(
        ["not-ready", "unreachable"]
            .map(|taint| (key(taint).into(), "300".into()))
            .into(),
    );
    let ours = settled(theirs.clone(), &node("30s", Truth::True));
    assert_eq!(seconds(&ours), [Some(30), Some(30)]);
    assert_eq!(ours.annotation(&key("unreachable")), Some("300"));
    for pod in [theirs, ours] {
        assert_eq!(settled(pod, &node("", Truth::True)), default_pod());
    }
}

/// Kubernetes' rule: a running timer is cancelled by "for ever", and deaf to anything else.
fn evictor(timer: Option<i64>, pod: &Pod, now: i64) -> Option<i64> {
    let seconds = pod.tolerations[1].seconds?;
    timer.or(Some(now + seconds))
}

#[test]
fn a_pod_is_evicted_when_the_last_duration_ends_however_often_it_changed() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut pod = settled(default_pod(), &node("100s", Truth::True));
        let mut timer = evictor(None, &pod, 0);
        let last = rng.i64(1..300);
        let mut duration = "100s".to_string();
        let evicted = (1..1000).find(|&now| {
            if now == 40 {
                duration = format!("{last}s");
            } else if now < 40 && rng.u8(..6) == 0 {
                duration = ["", "0", "60s", "100s", "5m"][rng.usize(..5)].into();
            }
            step(&mut pod, &node(&duration, Truth::Unknown), now);
            timer = evictor(timer, &pod, now);
            timer.is_some_and(|due| due <= now)
        });
        let due = last.max(40);
        assert!(
            (due..=due + 1).contains(&evicted.unwrap()),
            "seed {seed}: {evicted:?} for {last}"
        );
    }
}

#[test]
fn restarts_of_the_evictor_do_not_put_eviction_off() {
    let mut node = node("100s", Truth::Unknown);
    let remembered = &marks::patch(&node).unwrap()["metadata"]["annotations"];
    let remembered: Vec<_> = (remembered.as_object().unwrap().iter())
        .map(|(key, value)| (key.clone(), value.as_str().unwrap().to_string()))
        .collect();
    node.annotations.extend(remembered);
    let mut pod = settled(default_pod(), &self::node("100s", Truth::True));
    let mut timer = None;
    let evicted = (0..1000).find(|&now| {
        if now % 45 == 0 {
            node.taints = vec![taint(UNREACHABLE, now)];
            timer = None;
        }
        step(&mut pod, &node, now);
        timer = evictor(timer, &pod, now);
        timer.is_some_and(|due| due <= now)
    });
    assert_eq!(evicted, Some(111));

    // What was remembered of that outage does not shorten the next.
    node.conditions[0].last_transition_time = Some(Time(at(500)));
    node.taints = vec![taint(UNREACHABLE, 505)];
    assert_eq!(marks::tainted_since(&node), Some(at(505)));
}

#[test]
fn a_hold_needs_a_request_time_left_no_fault_and_any_required_grant() {
    let silent = node("30s", Truth::Unknown);
    assert!(holds(&silent, true, at(29)) && !holds(&silent, false, at(30)));
    assert!(holds(&node("2562047h", Truth::Unknown), false, at(1 << 30)));
    assert!(holds(&node("30s", Truth::True), false, at(99)));
    assert!(!holds(&node("0", Truth::False), false, at(0)));
    assert!(!holds(&node("1d", Truth::Unknown), false, at(0)));
    let mut failed = silent;
    failed.conditions.push(Condition {
        r#type: policy::CONDITION.into(),
        reason: policy::REASON_CACHE_FAILED.into(),
        ..Condition::default()
    });
    assert!(holds(&failed, false, at(0)) && !holds(&failed, true, at(0)));
}

#[test]
fn nodes_in_an_outage_go_first_and_a_change_during_a_pass_gets_another() {
    let mut agenda = Agenda::default();
    let begin = |agenda: &mut Agenda| agenda.begin().map(|(name, _)| name);
    for (name, urgent) in [("a", false), ("b", false), ("a", false), ("b", true)] {
        agenda.add(name.into(), urgent);
    }
    assert_eq!(begin(&mut agenda).unwrap(), "b");
    agenda.add("b".into(), true);
    assert_eq!(begin(&mut agenda).unwrap(), "a");
    assert_eq!(begin(&mut agenda), None);
    for name in ["a", "b"] {
        agenda.end(name.into(), Memory::default());
    }
    assert_eq!(begin(&mut agenda).unwrap(), "b");
    assert_eq!(begin(&mut agenda), None);
}
