//! Seeded histories of a node and a pod, against a model of Kubernetes' evictor.

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;

use super::marks::{self, Pods};
use super::tolerations::{Edit, Step, Terms};
use crate::controller::history::History;
use crate::controller::node::{Condition, NO_EXECUTE, NOT_READY, Node, Taint, Truth, UNREACHABLE};
use crate::controller::pod::{Effect, Operator, Pod, Toleration};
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
        time_added: Some(at(added).to_string()),
        ..Taint::default()
    }
}

/// Unless Ready, it has been so and tainted since second 0.
fn node(duration: &str, status: Truth) -> Node {
    first_seen(
        0,
        Node {
            annotations: [(DURATION.into(), duration.into())].into(),
            conditions: vec![Condition {
                r#type: "Ready".into(),
                status,
                last_transition_time: Some(at(0).to_string()),
                ..Condition::default()
            }],
            taints: match status {
                Truth::True => vec![],
                Truth::False => vec![taint(NOT_READY, 0)],
                Truth::Unknown => vec![taint(UNREACHABLE, 0)],
            },
            ..Node::default()
        },
    )
}

fn first_seen(now: i64, mut node: Node) -> Node {
    node.history = History::of(&node, None, false, at(now));
    node
}

/// Gives it the marks that the controller would write.
fn mark(node: &mut Node) {
    let patch = marks::patch(node, Pods::UpToDate).unwrap_or_default();
    for (key, value) in patch["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten()
    {
        match value.as_str() {
            Some(value) => node.annotations.insert(key.clone(), value.into()),
            None => node.annotations.remove(key),
        };
    }
}

fn toleration(key: &str, seconds: Option<i64>) -> Toleration {
    Toleration {
        key: key.into(),
        operator: Operator::Exists,
        value: "".into(),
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
        _ => toleration(key, rng.choice([-1, 0, 5, 30, 300, 7200])),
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
    first_seen(0, node)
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
    match Terms::of(node, pod, false).step(at(now)) {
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
        let (used, own) = (settled(used, &last), settled(own, &last));
        // While a timer runs, the same deadline may have been set at different moments.
        let deadline = |pod| Terms::of(&last, pod, false).overdue_at();
        match deadline(&own) {
            None => assert_eq!(used, own, "seed {seed}"),
            some => assert_eq!(deadline(&used), some, "seed {seed}"),
        }
    }
}

#[test]
fn withdrawing_or_a_fault_before_its_taint_restores_each_pod_exactly() {
    for seed in 0..SEEDS {
        let (own, used) = any_history(&mut Rng::with_seed(seed));
        let mut faulty = node("1h", Truth::False);
        faulty.taints.clear();
        for last in [
            node("", Truth::True),
            node("", Truth::Unknown),
            first_seen(0, faulty),
        ] {
            assert_eq!(settled(used.clone(), &last), own, "seed {seed}");
        }
    }
}

#[test]
fn an_entry_for_an_outage_gets_the_duration_unless_its_author_asked_for_longer() {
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
        [None, Some(30), Some(600), Some(7), Some(30), None]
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
    node.taints.push(taint(MAINTENANCE, 990));
    node = first_seen(990, node);
    assert_eq!(seconds(&protected), [None]);
    assert_eq!(seconds(&settled(protected, &node)), [Some(50)]);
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
    mark(&mut node);
    let mut pod = settled(default_pod(), &self::node("100s", Truth::True));
    let mut timer = None;
    let evicted = (0..1000).find(|&now| {
        if now % 45 == 0 {
            node.taints = vec![taint(UNREACHABLE, now)];
            node = first_seen(now, node.clone());
            timer = None;
        }
        step(&mut pod, &node, now);
        timer = evictor(timer, &pod, now);
        timer.is_some_and(|due| due <= now)
    });
    assert_eq!(evicted, Some(111));

    // What was remembered of that outage does not shorten the next.
    node.conditions[0].last_transition_time = Some(at(500).to_string());
    node.taints = vec![taint(UNREACHABLE, 505)];
    let outage = first_seen(510, node).history.outage.unwrap();
    assert_eq!(outage.tainted, Some(at(505)));
}

#[test]
fn a_hold_needs_a_request_time_left_no_fault_and_any_required_grant() {
    let silent = node("30s", Truth::Unknown);
    assert!(
        holds(&Pod::default(), &silent, true, at(29))
            && !holds(&Pod::default(), &silent, false, at(30))
    );
    assert!(holds(
        &Pod::default(),
        &node("2562047h", Truth::Unknown),
        false,
        at(1 << 30)
    ));
    assert!(holds(
        &Pod::default(),
        &node("30s", Truth::True),
        false,
        at(99)
    ));
    assert!(!holds(
        &Pod::default(),
        &node("0", Truth::False),
        false,
        at(0)
    ));
    assert!(!holds(
        &Pod::default(),
        &node("1d", Truth::Unknown),
        false,
        at(0)
    ));
    let mut failed = silent;
    failed.conditions.push(Condition {
        r#type: policy::CONDITION.into(),
        reason: policy::REASON_CACHE_FAILED.into(),
        ..Condition::default()
    });
    assert!(
        holds(&Pod::default(), &failed, false, at(0))
            && !holds(&Pod::default(), &failed, true, at(0))
    );
}

/// Every second exactly, which the same check against a real control plane cannot be.
#[test]
fn a_pod_is_evicted_on_the_second_whatever_its_node_does_and_however_often_we_restart() {
    let mut evictions = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let [own, patience] = [[20, 300, 400], [5, 60, 900]].map(|all| rng.choice(all));
        let mut pod = pod(&[
            (NOT_READY, own),
            (UNREACHABLE, own),
            (MAINTENANCE, patience),
        ]);
        let mut duration = Some(100);
        let mut node = node("100s", Truth::True);
        pod = settled(pod, &node);
        let (mut down, mut faulty, mut maintained, mut timer) = (None, None, None, None);
        let mut changed = 0;
        for now in 1..600 {
            let before = node.clone();
            if now - changed > 2 && rng.u8(..20) == 0 {
                changed = now;
                match rng.u8(..7) {
                    0 => duration = [None, Some(30), Some(100), Some(3600)][rng.usize(..4)],
                    1 => maintained = maintained.xor(Some(now)),
                    2 => node.conditions[0].status = Truth::True,
                    3 | 4 => node.conditions[0].status = Truth::False,
                    _ => node.conditions[0].status = Truth::Unknown,
                }
            }
            let status = node.conditions[0].status;
            if Some(status) != before.ready() {
                node.conditions[0].last_transition_time = Some(at(now).to_string());
                node.taints = match status {
                    Truth::True => vec![],
                    Truth::False => vec![taint(NOT_READY, now)],
                    Truth::Unknown => vec![taint(UNREACHABLE, now)],
                };
            }
            node.taints.retain(|taint| taint.key != MAINTENANCE);
            (node.taints).extend(maintained.map(|since| taint(MAINTENANCE, since)));
            (node.annotations).insert(DURATION.into(), format!("{}s", duration.unwrap_or(0)));
            let restarted = changed != now && rng.u8(..30) == 0;
            let previous = Some(&before).filter(|_| !restarted);
            node.history = History::of(&node, previous, true, at(now));
            mark(&mut node);

            // The evictor sees each change of the taints before we do.
            for ours in [false, true] {
                if ours {
                    step(&mut pod, &node, now);
                }
                let used = (node.taints.iter()).filter_map(|t| pod.toleration_of(&t.key, ""));
                let least = used.filter_map(|i| pod.tolerations[i].seconds).min();
                timer = least.and_then(|seconds| timer.or(Some(now + seconds)));
            }

            down = down.or(Some(now)).filter(|_| status != Truth::True);
            faulty = down.and(faulty.or((status == Truth::False).then_some(now)));
            let (own, patience) = (own.unwrap(), patience.unwrap());
            let allowed = duration.map(|d| if own > 300 { own.max(d) } else { d });
            let outage = match status {
                Truth::False => faulty.map(|since| since + own),
                _ => down.zip(allowed).map(|(since, allowed)| since + allowed),
            };
            let due = (outage
                .into_iter()
                .chain(maintained.map(|since| since + patience)))
            .min();
            if timer.is_some_and(|timer| timer <= now) {
                assert!(
                    due.is_some_and(|due| due <= now),
                    "seed {seed}: early at {now}"
                );
                evictions += 1;
                break;
            }
            let late = due.is_some_and(|due| now > due.max(changed));
            assert!(!late, "seed {seed}: late at {now}, for {due:?}");
        }
    }
    assert!(evictions > SEEDS / 2, "{evictions}");
}
