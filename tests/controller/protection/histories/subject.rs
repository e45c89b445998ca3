//! A node with its pods, and the check of each sample of them against the model.

use serde_json::{Value, json};

use super::model::{Clocks, Facts, NEVER, Own, Ready};
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::{FakePod, NOT_READY, UNREACHABLE, toleration};
use crate::harness::objects::{items, name};
use crate::harness::wait::eventually;
use crate::protection::cloud::MAINTENANCE;

/// How long a timer may outlive its reason.
const LAG: f64 = 7.0;
/// How late an eviction may be: the controller waits 13 s for a timer that it believes is right.
pub const LATE: f64 = 20.0;

/// Seconds for an outage, and for maintenance.
pub const PODS: [(f64, f64); 3] = [(12.0, NEVER), (300.0, 6.0), (400.0, NEVER)];

pub struct Watched {
    pub pod: FakePod,
    own: Own,
    /// Until when the controller may be unable to write to it.
    pub obstructed: f64,
    /// Until when its eviction would not be early.
    excused: f64,
    /// Since when it has had to go.
    wanted: Option<f64>,
    pub evicted: bool,
}

pub struct Subject {
    pub node: FakeNode,
    pub pods: Vec<Watched>,
    facts: Facts,
    early: Clocks,
    late: Clocks,
    changed: f64,
    /// Its last word was that it is not Ready; `None` if the controller may have missed it.
    faulty: Option<bool>,
    story: Vec<String>,
}

fn find<'a>(list: &'a Value, wanted: &str) -> &'a Value {
    items(list).iter().find(|o| name(o) == wanted).unwrap()
}

impl Subject {
    pub fn new(node: FakeNode) -> Self {
        let pods = PODS.map(|(outage, maintenance)| {
            let tolerations = [
                (NOT_READY, outage),
                (UNREACHABLE, outage),
                (MAINTENANCE, maintenance),
            ]
            .map(|(key, seconds)| toleration(key, (seconds < NEVER).then_some(seconds as u64)));
            let fields = json!({"spec": {"tolerations": tolerations}});
            Watched {
                pod: node.pod_with(&format!("{}-{outage}", node.name), &fields),
                own: Own {
                    outage,
                    maintenance,
                },
                obstructed: -NEVER,
                excused: -NEVER,
                wanted: None,
                evicted: false,
            }
        });
        Self {
            node,
            pods: pods.into(),
            facts: Facts::default(),
            early: Clocks::default(),
            late: Clocks::default(),
            changed: -NEVER,
            faulty: Some(false),
            story: Vec::new(),
        }
    }

    pub fn note(&mut self, time: f64, what: impl std::fmt::Debug) {
        self.story.push(format!("{time:5.1} {what:?}"));
    }

    /// The controller has been away from `since` until `now`.
    pub fn unattended(&mut self, since: f64, now: f64) {
        self.note(now, "no controller");
        // It cannot tell what it missed, or when a taint came, so it may count from now.
        if self.changed > since - LAG || self.facts.maintained {
            (self.late, self.faulty) = (Clocks::default(), None);
        }
        for watched in &mut self.pods {
            watched.obstructed = watched.obstructed.max(now);
        }
    }

    /// The lists show a moment between `before`, when the last were asked for, and `now`.
    pub fn check(&mut self, nodes: &Value, pods: &Value, before: f64, now: f64) {
        let facts = Facts::of(find(nodes, &self.node.name));
        let last = std::mem::replace(&mut self.facts, facts);
        if facts != last {
            self.note(now, facts);
            self.changed = now;
        }
        if facts.ready != Ready::Unknown {
            self.faulty = Some(facts.ready == Ready::False);
        }
        // Withdrawing gives the pods their own time, from then.
        if facts.duration.is_none() && last.duration.is_some() {
            self.late = Clocks::default();
        }
        let ready = facts.ready == Ready::True;
        self.early.see(facts, ready && !facts.tainted, before - 1.0);
        self.late.see(facts, ready, now);

        for watched in self.pods.iter_mut().filter(|watched| !watched.evicted) {
            let fail = |how: &str| {
                let story = self.story.join("\n");
                panic!("at {now:.1}, {} is {how}:\n{story}", watched.pod.name)
            };
            let earliest = self.early.due(facts, watched.own);
            // A timer that is running may end before the controller has heard of a change.
            if earliest <= now + LAG {
                watched.excused = watched.excused.max(earliest + LAG).max(now + LAG);
            }
            if find(pods, &watched.pod.name)["metadata"]["deletionTimestamp"].is_string() {
                watched.evicted = true;
                let unattended = before < watched.obstructed + LAG && watched.own.outage <= 300.0;
                let just_changed = self.changed > before - LAG && before <= watched.excused;
                if earliest > now && !just_changed && !unattended {
                    fail("evicted early");
                }
            }
            // Kubernetes alone keeps to the timer of whichever taint came first.
            let deaf = facts.duration.is_none() && facts.maintained;
            let must_go = self.late.due(facts, watched.own) <= now
                && (facts.tainted || facts.maintained)
                && now > watched.obstructed
                && !deaf;
            watched.wanted = watched.wanted.or(Some(now)).filter(|_| must_go);
            if !watched.evicted && watched.wanted.is_some_and(|since| before > since + LATE) {
                fail("still there");
            }
        }
    }

    /// For a history that ends with a node that is silent and asks for autonomy.
    pub fn check_readiness(&self) {
        let (Ready::Unknown, Some(duration), Some(faulty)) =
            (self.facts.ready, self.facts.duration, self.faulty)
        else {
            return;
        };
        for Watched { pod, .. } in &self.pods {
            let what = format!(
                "{} is Ready only if held:\n{}",
                pod.name,
                self.story.join("\n")
            );
            eventually(&what, || {
                pod.ready() == (duration > 60.0 && !faulty && !pod.evicted())
            });
        }
    }
}
