//! The next steps of one DaemonSet's rollout. Pure.
//!
//! On each node a pod pulls the new images, and then the old pod is deleted. The pull pod stays until
//! the new one is there: it keeps the images from being collected, and tells any leader that the node
//! has no pod. A node that is not Ready is left as it is, and counts for nothing.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::daemon_set::Strategy;
use super::member::Member;
use crate::controller::node::Truth;
use crate::controller::pod::Pod;
use crate::controller::standing::after;
use crate::policy::{IMAGE_READY, NEEDS_UPGRADE, REVISION_PREFIX};

/// So many nodes pull at once, or `max-unavailable` if that is more.
const MIN_PULLS: usize = 10;
/// An older pull no longer keeps another from starting.
const SLOW_PULL: Duration = Duration::from_secs(300);
/// Before a pull pod that kubelet has refused or evicted is made again.
const PULL_RETRY: Duration = Duration::from_secs(30);

/// A node's part in it.
#[derive(Default)]
pub struct Slot {
    pub node: String,
    pub is_online: bool,
    /// That is not being deleted.
    pub pod: Option<Arc<Pod>>,
    /// It has a pod that has been Ready for `minReadySeconds`.
    pub is_available: bool,
    pub pull: Option<Arc<Pod>>,
    /// It has no pod, and the DaemonSet wants none there.
    pub is_abandoned: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Pull {
        node: String,
    },
    EndPull(Arc<Pod>),
    Replace(Arc<Pod>),
    /// With the condition's type and status. Its message names the revision.
    Mark(Arc<Pod>, &'static str, bool),
}

fn member(pod: &Option<Arc<Pod>>) -> Option<&Member> {
    pod.as_ref()?.member.as_deref()
}

impl Slot {
    fn is_outdated(&self, revision: &str) -> bool {
        member(&self.pod).is_some_and(|it| *it.revision != *revision)
    }

    fn has_images(&self, revision: &str) -> bool {
        self.pull.as_ref().is_some_and(|pull| !pull.terminating)
            && member(&self.pull).is_some_and(|it| *it.revision == *revision && it.has_images)
    }

    fn says(&self, condition: &str, is_true: bool, revision: &str) -> bool {
        let mut conditions = member(&self.pod).into_iter().flat_map(|it| &it.conditions);
        conditions.any(|(kind, status, message)| {
            *kind == condition
                && (*status == Truth::True) == is_true
                && message.strip_prefix(REVISION_PREFIX) == Some(revision)
        })
    }

    /// Its pull pod, if that has no more use.
    fn spent_pull(&self, revision: &str, now: Timestamp) -> Option<Arc<Pod>> {
        let (pull, state) = (self.pull.clone()?, member(&self.pull)?);
        let has_failed =
            state.has_ended && !state.has_images && now > after(pull.created, PULL_RETRY);
        let is_spent = match self.pod {
            Some(_) => !self.is_outdated(revision) || *state.revision != *revision || has_failed,
            None => self.is_abandoned,
        };
        (is_spent && !pull.terminating).then_some(pull)
    }
}

pub fn plan(
    strategy: Strategy,
    revision: &str,
    max_unavailable: usize,
    slots: &[Slot],
    now: Timestamp,
) -> Vec<Step> {
    let mut online = Vec::from_iter(slots.iter().filter(|slot| slot.is_online));
    // A pod that does not work is replaced first, and at no cost.
    online.sort_by_key(|slot| slot.is_available);
    let is_unavailable = |slot: &&&Slot| !slot.is_available && !slot.is_abandoned;
    let mut spare = max_unavailable.saturating_sub(online.iter().filter(is_unavailable).count());
    let is_pulling = |slot: &&&Slot| {
        let is_recent = slot
            .pull
            .as_ref()
            .is_some_and(|it| now < after(it.created, SLOW_PULL));
        is_recent && slot.is_outdated(revision) && !slot.has_images(revision)
    };
    let mut pulls = max_unavailable
        .max(MIN_PULLS)
        .saturating_sub(online.iter().filter(is_pulling).count());
    let take = |left: &mut usize| left.checked_sub(1).map(|fewer| *left = fewer).is_some();

    let mut steps = Vec::new();
    for slot in online {
        steps.extend(slot.spent_pull(revision, now).map(Step::EndPull));
        let Some(pod) = &slot.pod else { continue };
        let (is_outdated, has_images) = (slot.is_outdated(revision), slot.has_images(revision));
        if is_outdated && slot.pull.is_none() && take(&mut pulls) {
            steps.push(Step::Pull {
                node: slot.node.clone(),
            });
        }
        match strategy {
            Strategy::Rolling
                if is_outdated && has_images && (!slot.is_available || take(&mut spare)) =>
            {
                steps.push(Step::Replace(pod.clone()));
            }
            Strategy::Rolling => {}
            // The agent refuses an upgrade while the first is False, so that is written first.
            Strategy::Ota if is_outdated && !slot.says(IMAGE_READY, has_images, revision) => {
                steps.push(Step::Mark(pod.clone(), IMAGE_READY, has_images));
            }
            Strategy::Ota if !slot.says(NEEDS_UPGRADE, is_outdated, revision) => {
                steps.push(Step::Mark(pod.clone(), NEEDS_UPGRADE, is_outdated));
            }
            Strategy::Ota => {}
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(node: usize, revision: &str, has_images: bool) -> Option<Arc<Pod>> {
        let (set, revision, conditions) = ("set".into(), revision.into(), Vec::new());
        let member = Member {
            set,
            revision,
            is_pull: false,
            has_images,
            has_ended: false,
            conditions,
        };
        Some(Arc::new(Pod {
            node: node.to_string().into(),
            member: Some(member.into()),
            ..Pod::default()
        }))
    }

    /// Nodes come and go, and pulls and starts take any time. On node 0 no pull ever ends.
    #[test]
    fn no_pod_goes_before_its_images_are_there_or_beyond_the_budget_and_all_catch_up() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let budget = rng.usize(1..5);
            let fresh = |node: usize| Slot {
                node: node.to_string(),
                pod: pod(node, "old", true),
                is_available: true,
                ..Slot::default()
            };
            let mut slots = Vec::from_iter((0..30).map(fresh));
            let down = |slots: &[Slot]| {
                slots
                    .iter()
                    .filter(|it| it.is_online && !it.is_available)
                    .count()
            };
            for round in 0..500 {
                for (node, slot) in slots.iter_mut().enumerate() {
                    slot.is_online = round > 200 || (slot.is_online != (rng.u8(..8) == 0));
                    match (&slot.pod, &slot.pull) {
                        _ if !slot.is_online || rng.bool() => {}
                        (None, _) => slot.pod = pod(node, "new", true),
                        _ if !slot.is_available => slot.is_available = true,
                        (_, Some(_)) => slot.pull = pod(node, "new", node > 0),
                        _ => {}
                    }
                }
                let before = down(&slots);
                for step in plan(
                    Strategy::Rolling,
                    "new",
                    budget,
                    &slots,
                    Timestamp::UNIX_EPOCH,
                ) {
                    let at = |node: &str| node.parse::<usize>().unwrap();
                    match step {
                        Step::Pull { node } => slots[at(&node)].pull = pod(at(&node), "new", false),
                        Step::EndPull(pull) => slots[at(&pull.node)].pull = None,
                        Step::Replace(old) => {
                            let slot = &mut slots[at(&old.node)];
                            assert!(slot.is_online && slot.has_images("new"), "seed {seed}");
                            (slot.pod, slot.is_available) = (None, false);
                        }
                        Step::Mark(..) => panic!("seed {seed}: a rolling update marks no pod"),
                    }
                }
                assert!(down(&slots) <= budget.max(before), "seed {seed}");
            }
            let is_done =
                |slot: &Slot| slot.is_available && !slot.is_outdated("new") && slot.pull.is_none();
            assert!(
                slots[0].is_outdated("new") && slots[1..].iter().all(is_done),
                "seed {seed}"
            );
        }
    }
}
