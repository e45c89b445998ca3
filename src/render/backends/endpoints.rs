//! Does without the cloud what the EndpointSlice controller would do for the pods of this node and its
//! peers, and keeps a Service that has a ready one of them from using the pods beyond the cut. Pure.

use serde_json::{Value, json};

use super::{Backend, Place, Service};
use crate::api::object::{items, split_key};
use crate::api::patch::merge;
use crate::api::pod::{Reachability, of_family};
use crate::node::{Presence, Statuses};
use crate::render::Facts;

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const CONTROLLER: &str = "endpointslice-controller.k8s.io";

impl Backend {
    /// If it is on this node. `by_cloud` allows the cloud's last word, where kubelet has said nothing since.
    fn here(&self, statuses: &Statuses, by_cloud: bool) -> Option<Reachability> {
        let Place::Here(last) = &self.place else {
            return None;
        };
        let local = statuses.by_uid.get(&self.uid);
        (local.map(|it| Reachability::of(&it.status()))).or_else(|| by_cloud.then(|| last.clone()))
    }

    fn has_the_ports_of(&self, slice: &Value) -> bool {
        items(slice, "/ports").count() == self.ports.len()
            && items(slice, "/ports").all(|port| self.ports.contains(port))
    }

    fn endpoint(&self, node: &str, address: &str, serving: bool, always_ready: bool) -> Value {
        let (namespace, name) = split_key(&self.key);
        let mut endpoint = json!({
            "addresses": [address],
            "conditions": {"ready": serving || always_ready, "serving": serving, "terminating": false},
            "nodeName": node,
            "targetRef": {"kind": "Pod", "namespace": namespace, "name": name, "uid": self.uid},
        });
        if let Some(hostname) = &self.hostname {
            endpoint["hostname"] = hostname.as_str().into();
        }
        endpoint
    }
}

impl Service {
    /// While one of its local endpoints is ready, the controller's slices have those, and no slice any other.
    pub fn replace(&self, node: &str, statuses: &Statuses, slice: &mut Value) {
        let ready = self.pods.iter().filter_map(|pod| {
            let now = pod.here(statuses, true).filter(|it| it.is_ready)?;
            Some((
                pod,
                pod.endpoint(
                    node,
                    of_family(&now.addresses, &slice["addressType"])?,
                    true,
                    false,
                ),
            ))
        });
        let mut ready = Vec::from_iter(ready);
        let Some(&(first, _)) = ready.first() else {
            return;
        };
        let is_managed = slice["metadata"]["labels"][MANAGED_BY] == CONTROLLER;
        if is_managed {
            slice["ports"] = first.ports.clone().into();
        }
        ready.retain(|(pod, _)| is_managed && pod.ports == first.ports);
        slice["endpoints"] = ready.into_iter().map(|(_, endpoint)| endpoint).collect();
    }

    /// Each slice is corrected without a look at the others, so a pod may come to stand in several.
    /// Readers must expect that of the controller too.
    pub fn correct(
        &self,
        facts: &Facts,
        statuses: &Statuses,
        always_ready: bool,
        slice: &mut Value,
    ) {
        let reachable = |pod: &Backend| {
            let (node, now) = match &pod.place {
                Place::Here(_) => (&*facts.node, pod.here(statuses, self.is_cut_off)?),
                Place::Peer(name) => match &facts.peers.get(&**name)?.presence {
                    Presence::Heard(pods) => (&**name, pods.get(&*pod.uid)?.clone()),
                    Presence::Unknown | Presence::Silent => return None,
                },
            };
            let address = of_family(&now.addresses, &slice["addressType"])?;
            Some(pod.endpoint(node, address, now.is_ready, always_ready))
        };
        let local = Vec::from_iter(
            self.pods
                .iter()
                .filter_map(|pod| Some((pod, reachable(pod)?))),
        );

        let mut endpoints = Vec::from_iter(items(slice, "/endpoints").cloned());
        // Watchers are told of a peer's changes only in the Services that the roster ties it to.
        let peer_of = |endpoint: &Value| {
            let node = endpoint["nodeName"].as_str()?;
            let is_there =
                |pod: &Backend| matches!(&pod.place, Place::Peer(name) if **name == *node);
            facts
                .peers
                .get(node)
                .filter(|_| self.pods.iter().any(is_there))
        };
        endpoints.retain_mut(|endpoint| {
            peer_of(endpoint).is_none_or(|peer| {
                self.follow(
                    &peer.presence,
                    &slice["addressType"],
                    always_ready,
                    endpoint,
                )
            })
        });
        let serves = |(_, endpoint): &(_, Value)| endpoint["conditions"]["serving"] == true;
        if self.is_cut_off && !self.is_headless && local.iter().any(serves) {
            let is_here = |endpoint: &Value| {
                endpoint["nodeName"]
                    .as_str()
                    .is_none_or(|on| on == facts.node)
            };
            endpoints.retain(|endpoint| is_here(endpoint) || peer_of(endpoint).is_some());
        }
        let is_managed = slice["metadata"]["labels"][MANAGED_BY] == CONTROLLER;
        for (pod, endpoint) in local.into_iter().filter(|_| is_managed) {
            if endpoints.is_empty() && !pod.has_the_ports_of(slice) {
                slice["ports"] = pod.ports.clone().into();
            }
            let is_listed = endpoints.iter().any(|it| it["targetRef"]["uid"] == pod.uid);
            if !is_listed && pod.has_the_ports_of(slice) {
                endpoints.push(endpoint);
            }
        }
        if !endpoints.is_empty() || slice["endpoints"].is_array() {
            slice["endpoints"] = endpoints.into();
        }
    }

    /// Corrects an endpoint that the cloud has placed on a peer. Returns whether it stays.
    fn follow(
        &self,
        peer: &Presence,
        address_type: &Value,
        always_ready: bool,
        endpoint: &mut Value,
    ) -> bool {
        let is_terminating = endpoint["conditions"]["terminating"] == true;
        match (peer, endpoint["targetRef"]["uid"].as_str()) {
            (Presence::Unknown, _) | (_, None) => true,
            (Presence::Heard(pods), Some(uid)) => match pods.get(uid) {
                Some(now) => move_endpoint(now, address_type, always_ready, endpoint),
                // A peer does not report those.
                None => is_terminating,
            },
            // Its name must go on resolving if the Service publishes what is not ready.
            (Presence::Silent, _) if self.is_headless => {
                merge(
                    endpoint,
                    &json!({"conditions": {"ready": always_ready, "serving": false}}),
                    false,
                );
                true
            }
            (Presence::Silent, _) => false,
        }
    }
}

/// Returns whether it stays.
pub fn move_endpoint(
    now: &Reachability,
    address_type: &Value,
    always_ready: bool,
    endpoint: &mut Value,
) -> bool {
    // Its old address may be another pod's by now.
    let Some(address) = of_family(&now.addresses, address_type) else {
        return false;
    };
    let terminating = endpoint["conditions"]["terminating"] == true;
    let ready = always_ready || (now.is_ready && !terminating);
    let change =
        json!({"addresses": [address], "conditions": {"ready": ready, "serving": now.is_ready}});
    merge(endpoint, &change, false);
    true
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::{Backends, Candidates};
    use super::*;
    use crate::cache::Delta;
    use crate::node::{Peer, Peers};

    /// It is bound these pods, as `namespace/app/uid`, and says that those with the `claimed` UIDs are at `address`.
    fn peer(bound: &[&str], claimed: &[&str], address: &str) -> Peer {
        let pod = |text: &&str| {
            let [namespace, app, uid] = Vec::from_iter(text.split('/'))[..] else {
                unreachable!()
            };
            json!({"name": format!("{namespace}/{uid}"), "uid": uid, "backend": {"labels": format!("app={app}")}})
        };
        let now = Reachability {
            addresses: vec![address.into()],
            is_ready: true,
        };
        Peer {
            bound: serde_json::from_value(bound.iter().map(pod).collect()).unwrap(),
            presence: Presence::Heard(Arc::new(
                claimed
                    .iter()
                    .map(|&uid| (uid.into(), now.clone()))
                    .collect(),
            )),
            cloud_is_behind: true,
        }
    }

    #[test]
    fn a_peer_speaks_only_for_the_pods_that_the_cloud_bound_to_it() {
        let claims = [
            "own",
            "honest",
            "far",
            "invented",
            "other-app",
            "other-namespace",
        ];
        let bound = ["a/db/own", "a/web/other-app", "b/db/other-namespace"];
        let peers = Peers::from([
            ("liar".into(), peer(&bound, &claims, "10.6.6.6")),
            (
                "honest".into(),
                peer(&["a/db/honest"], &["honest"], "10.0.2.9"),
            ),
        ]);
        let mut backends = Backends::default();
        let service = json!({"spec": {"selector": {"app": "db"}, "clusterIP": "None"}}).to_string();
        let pods = Candidates::new(&[], &peers, true);
        backends.apply(&Delta::Object("a/db", Some(service.as_bytes())), &pods);

        let endpoint = |node: &str| json!({"addresses": ["10.0.0.1"], "nodeName": node, "targetRef": {"uid": node}});
        let mut slice = json!({
            "metadata": {"labels": {MANAGED_BY: CONTROLLER}},
            "addressType": "IPv4",
            "endpoints": [endpoint("honest"), endpoint("far")],
        });
        let facts = Facts {
            peers,
            ..Facts::default()
        };
        let service = backends.by_service.get("a/db").unwrap();
        service.correct(&facts, &Statuses::default(), false, &mut slice);
        let shown = items(&slice, "/endpoints")
            .map(|it| json!([it["targetRef"]["uid"], it["addresses"][0]]));
        let expected = json!([
            ["honest", "10.0.2.9"],
            ["far", "10.0.0.1"],
            ["own", "10.6.6.6"]
        ]);
        assert_eq!(Value::from_iter(shown), expected);

        backends.apply(&Delta::Object("a/db", None), &pods);
        assert_eq!(backends, Backends::default());
    }
}
