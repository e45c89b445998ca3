//! Which pods kubelet would admit. It asks that anew at each of its starts, and of the Node as it is
//! by then. Pure.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::Pod;
use crate::api::object::items;
use crate::api::quantity::thousandths;

/// Devices are left out, since their plugins count them anew after a boot.
const RESOURCES: [&str; 4] = ["pods", "cpu", "memory", "ephemeral-storage"];
const NO_EXECUTE: &str = "NoExecute";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
/// kubelet evicts other pods to make room for one of this priority.
const CRITICAL: i64 = 2_000_000_000;

/// In thousandths, in the order of [`RESOURCES`].
type Amounts = [u64; 4];

/// What kubelet goes by, of a Node.
#[derive(Default, Hash)]
pub struct Offer {
    name: String,
    labels: BTreeMap<String, String>,
    /// The keys and values of its NoExecute taints.
    taints: Vec<(String, String)>,
    /// `None` until kubelet has reported.
    allocatable: Option<Amounts>,
}

/// What kubelet goes by, of a pod.
#[derive(Default)]
pub struct Demand {
    /// All must match.
    selectors: Box<[NodeSelector]>,
    /// Those that answer a NoExecute taint.
    tolerations: Box<[Toleration]>,
    requests: Amounts,
    is_critical: bool,
}

/// One of its terms must match.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    node_selector_terms: Box<[Term]>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Box<[Requirement]>,
    match_fields: Box<[Requirement]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirement {
    key: Box<str>,
    operator: Box<str>,
    values: Box<[Box<str>]>,
}

struct Toleration {
    /// Empty for any.
    key: Box<str>,
    /// `None` for any.
    value: Option<Box<str>>,
    seconds: Option<i64>,
}

impl Offer {
    pub fn of(node: &Value) -> Self {
        let taints = items(node, "/spec/taints").filter(|taint| taint["effect"] == NO_EXECUTE);
        Self {
            name: text(&node["metadata"]["name"]).into(),
            labels: BTreeMap::from_iter(
                entries(&node["metadata"]["labels"]).map(|(key, value)| (key.into(), value.into())),
            ),
            taints: taints
                .map(|it| (text(&it["key"]).into(), text(&it["value"]).into()))
                .collect(),
            allocatable: node["status"].get("allocatable").map(amounts),
        }
    }

    /// The pods that kubelet would refuse, and why. It takes them from the oldest.
    pub fn refusals<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Vec<(&'a Pod, String)> {
        let mut pods = Vec::from_iter(pods);
        pods.sort_by_key(|pod| (!pod.is_static && !pod.demand.is_critical, pod.created));
        let mut free = self.allocatable.unwrap_or([u64::MAX; 4]);
        let refusal = |pod: &'a Pod| {
            let Demand {
                selectors,
                requests,
                ..
            } = &pod.demand;
            let is_untolerated = |(key, value): &&(String, String)| {
                !pod.is_static && pod.demand.toleration(key, value).is_none()
            };
            let reason = if !selectors.iter().all(|selector| selector.matches(self)) {
                "the Node's labels no longer match its nodeSelector or node affinity".into()
            } else if let Some((key, _)) = self.taints.iter().find(is_untolerated) {
                format!("it does not tolerate the Node's taint {key}:{NO_EXECUTE}")
            } else if let Some(short) = (0..RESOURCES.len()).find(|&at| requests[at] > free[at]) {
                format!(
                    "the Node's allocatable {} is too little for it beside older pods",
                    RESOURCES[short]
                )
            } else {
                (free.iter_mut().zip(requests)).for_each(|(free, taken)| *free -= taken);
                return None;
            };
            Some((pod, reason))
        };
        pods.into_iter().filter_map(refusal).collect()
    }
}

impl Demand {
    pub(super) fn of(spec: &Value) -> Self {
        let equals = |(key, value): (&str, &str)| Requirement {
            key: key.into(),
            operator: "In".into(),
            values: [value.into()].into(),
        };
        let by_labels = spec.get("nodeSelector").map(|labels| NodeSelector {
            node_selector_terms: [Term {
                match_expressions: entries(labels).map(equals).collect(),
                ..Term::default()
            }]
            .into(),
        });
        let affinity =
            &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let tolerations = items(spec, "/tolerations")
            .filter(|it| ["", NO_EXECUTE].contains(&text(&it["effect"])));
        let toleration = |it: &Value| Toleration {
            key: text(&it["key"]).into(),
            value: (it["operator"] != "Exists").then(|| text(&it["value"]).into()),
            seconds: it["tolerationSeconds"].as_i64(),
        };
        Self {
            selectors: by_labels
                .into_iter()
                .chain(NodeSelector::parse(affinity))
                .collect(),
            tolerations: tolerations.map(toleration).collect(),
            requests: requests(spec),
            is_critical: spec["priority"].as_i64() >= Some(CRITICAL),
        }
    }

    /// How many seconds the cloud leaves the pod on a silent node. `None` is for ever.
    pub fn tolerated_silence(&self) -> Option<u64> {
        let seconds = self
            .toleration(UNREACHABLE, "")
            .map_or(Some(0), |it| it.seconds)?;
        Some(seconds.try_into().unwrap_or(0))
    }

    fn toleration(&self, key: &str, value: &str) -> Option<&Toleration> {
        self.tolerations.iter().find(|it| {
            (it.key.is_empty() || *it.key == *key)
                && it.value.as_deref().is_none_or(|it| it == value)
        })
    }
}

impl NodeSelector {
    /// `None` for null.
    pub fn parse(selector: &Value) -> Option<Self> {
        Self::deserialize(selector).ok()
    }

    pub fn matches(&self, node: &Offer) -> bool {
        self.node_selector_terms.iter().any(|term| {
            let (labels, fields) = (&term.match_expressions, &term.match_fields);
            labels.len() + fields.len() > 0
                && labels
                    .iter()
                    .all(|it| it.matches(node.labels.get(&*it.key)))
                && fields.iter().all(|it| it.matches(Some(&node.name)))
        })
    }
}

impl Requirement {
    fn matches(&self, value: Option<&String>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|it| **it == **value));
        let number = |text: &str| text.parse::<i64>().ok();
        let numbers = || number(value?).zip(number(self.values.first()?));
        match &*self.operator {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => true,
        }
    }
}

/// The most that the pod asks for at one time. A sidecar runs beside all that start after it.
fn requests(spec: &Value) -> Amounts {
    let of = |holder: &Value| amounts(&holder["resources"]["requests"]);
    let (mut running, mut most) = ([0; 4], [0; 4]);
    for container in items(spec, "/initContainers") {
        let beside = combined(running, of(container), u64::saturating_add);
        most = combined(most, beside, u64::max);
        if container["restartPolicy"] == "Always" {
            running = beside;
        }
    }
    for container in items(spec, "/containers") {
        running = combined(running, of(container), u64::saturating_add);
    }
    let most = [running, of(spec), [1000, 0, 0, 0]]
        .into_iter()
        .fold(most, |most, it| combined(most, it, u64::max));
    combined(most, amounts(&spec["overhead"]), u64::saturating_add)
}

fn combined(one: Amounts, other: Amounts, by: fn(u64, u64) -> u64) -> Amounts {
    std::array::from_fn(|at| by(one[at], other[at]))
}

fn amounts(list: &Value) -> Amounts {
    RESOURCES.map(|name| {
        thousandths(text(&list[name]))
            .unwrap_or(0)
            .try_into()
            .unwrap_or(u64::MAX)
    })
}

fn entries(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    let entries = map.as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.as_str(), text(value)))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(spec: Value) -> Pod {
        Pod {
            demand: Demand::of(&spec),
            ..Pod::default()
        }
    }

    #[test]
    fn a_pod_is_refused_for_labels_taints_and_room() {
        let node = Offer::of(&json!({
            "metadata": {"name": "edge-1", "labels": {"shop": "7"}},
            "spec": {"taints": [{"key": "a", "value": "1", "effect": "NoExecute"}, {"key": "b", "effect": "NoSchedule"}]},
            "status": {"allocatable": {"pods": "10", "cpu": "2", "memory": "1Gi"}},
        }));
        let term = |kind: &str, key: &str, operator: &str, value: &str| json!({kind: [{"key": key, "operator": operator, "values": [value]}]});
        let label = |operator, value| term("matchExpressions", "shop", operator, value);
        let affinity = |terms: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
        let cpu = |amount: &str| json!({"resources": {"requests": {"cpu": amount}}});
        let mut sidecar = cpu("1");
        sidecar["restartPolicy"] = "Always".into();
        for (mut spec, refusal) in [
            (json!({"nodeSelector": {"shop": "7"}}), None),
            (json!({"nodeSelector": {"shop": "8"}}), Some("labels")),
            (
                affinity(json!([label("NotIn", "7"), label("Gt", "6")])),
                None,
            ),
            (affinity(json!([label("Lt", "7"), {}])), Some("labels")),
            (
                affinity(json!([term(
                    "matchFields",
                    "metadata.name",
                    "In",
                    "edge-1"
                )])),
                None,
            ),
            (json!({"tolerations": [{"key": "a", "value": "1"}]}), None),
            (
                json!({"tolerations": [{"key": "a", "value": "2"}]}),
                Some("taint a"),
            ),
            (
                json!({"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}),
                Some("taint a"),
            ),
            (
                json!({"initContainers": [cpu("2")], "containers": [cpu("1"), cpu("1")]}),
                None,
            ),
            (
                json!({"initContainers": [sidecar, cpu("1001m")]}),
                Some("cpu"),
            ),
            (
                json!({"containers": [cpu("2")], "overhead": {"cpu": "1m"}}),
                Some("cpu"),
            ),
        ] {
            spec.as_object_mut()
                .unwrap()
                .entry("tolerations")
                .or_insert(json!([{"operator": "Exists"}]));
            let pod = pod(spec.clone());
            let found = node.refusals([&pod].into_iter()).pop().map(|it| it.1);
            assert_eq!(found.is_some(), refusal.is_some(), "{spec}");
            assert!(
                found.unwrap_or_default().contains(refusal.unwrap_or("")),
                "{spec}"
            );
        }
    }

    #[test]
    fn the_oldest_pods_get_the_room_but_after_critical_ones() {
        let node = Offer::of(&json!({"status": {"allocatable": {"pods": "2"}}}));
        let pods = [(2, 0), (1, 0), (3, CRITICAL)].map(|(created, priority)| Pod {
            created,
            ..pod(json!({"priority": priority}))
        });
        let refused = Vec::from_iter(node.refusals(pods.iter()).iter().map(|it| it.0.created));
        assert_eq!(refused, [2]);
    }
}
