//! A cache of every Node and every bound Pod, cut down to the fields in use, with a queue of their changes.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Weak};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::api::Api;
use super::history::History;
use super::node::Node;
use super::pod::Pod;
use super::policies::{self, Policy};
use super::reflector::{WatchEvent, list_and_watch};

/// Both carry a node's name. The Node itself may be gone, or not there yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Node(String),
    Pods(String),
}

/// What counts besides a Node's own annotations.
pub enum Requests {
    WithPolicies(Vec<Policy>),
    /// Not even those.
    Withdrawn,
}

pub struct Cache {
    requests: Requests,
    state: Mutex<State>,
    /// Whether nodes, and pods, have been listed once.
    listed: watch::Sender<(bool, bool)>,
}

#[derive(Default)]
struct State {
    nodes: BTreeMap<String, Entry<Node>>,
    /// By node, then by UID.
    pods: HashMap<Box<str>, BTreeMap<Box<str>, Entry<Pod>>>,
    /// A relist updates entries in place and then drops those of older lists, so that memory
    /// does not double.
    node_list: u32,
    pod_list: u32,
    subscribers: Vec<Weak<Changes>>,
}

struct Entry<T> {
    object: Arc<T>,
    list: u32,
}

/// Changes that a subscriber has yet to take. Repeats are merged, so it is bounded by the nodes.
#[derive(Default)]
pub struct Changes {
    waiting: Mutex<(VecDeque<Change>, HashSet<Change>)>,
    added: Notify,
}

impl Changes {
    /// Safe to cancel.
    pub async fn next(&self) -> Change {
        loop {
            if let Some(change) = self.pop() {
                return change;
            }
            self.added.notified().await;
        }
    }

    fn pop(&self) -> Option<Change> {
        let (order, members) = &mut *self.waiting.lock();
        members.take(&order.pop_front()?)
    }

    fn push(&self, change: &Change) {
        let (order, members) = &mut *self.waiting.lock();
        if members.insert(change.clone()) {
            order.push_back(change.clone());
            self.added.notify_one();
        }
    }
}

impl Cache {
    pub fn new(requests: Requests) -> Self {
        Self {
            requests,
            state: Mutex::default(),
            listed: watch::Sender::default(),
        }
    }

    /// Keeps the cache current.
    pub async fn run(&self, api: &Api) -> Infallible {
        tokio::select! {
            never = list_and_watch(api, "/api/v1/nodes", "", |seen| self.see_node(seen)) => never,
            never = list_and_watch(api, "/api/v1/pods", "spec.nodeName!=", |seen| self.see_pod(seen)) => never,
        }
    }

    pub fn is_filled(&self) -> bool {
        *self.listed.borrow() == (true, true)
    }

    pub async fn filled(&self) {
        let mut listed = self.listed.subscribe();
        // The sender is ours, so this cannot fail.
        let _ = listed.wait_for(|listed| *listed == (true, true)).await;
    }

    pub fn node(&self, name: &str) -> Option<Arc<Node>> {
        Some(self.state.lock().nodes.get(name)?.object.clone())
    }

    /// In order of name.
    pub fn nodes(&self) -> Vec<Arc<Node>> {
        let state = self.state.lock();
        state.nodes.values().map(|e| e.object.clone()).collect()
    }

    pub fn pods_on(&self, node: &str) -> Vec<Arc<Pod>> {
        let state = self.state.lock();
        let pods = state.pods.get(node).into_iter().flat_map(BTreeMap::values);
        pods.map(|entry| entry.object.clone()).collect()
    }

    pub fn pods_where(&self, wanted: impl Fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        let state = self.state.lock();
        let pods = state
            .pods
            .values()
            .flat_map(BTreeMap::values)
            .map(|entry| &entry.object);
        pods.filter(|pod| wanted(pod)).cloned().collect()
    }

    /// Begins with a change for everything that is there already.
    pub fn subscribe(&self) -> Arc<Changes> {
        let changes = Arc::new(Changes::default());
        let mut state = self.state.lock();
        for name in state.nodes.keys() {
            changes.push(&Change::Node(name.clone()));
        }
        for name in state.pods.keys() {
            changes.push(&Change::Pods(name.to_string()));
        }
        state.subscribers.push(Arc::downgrade(&changes));
        changes
    }

    fn see_node(&self, seen: WatchEvent<Node>) {
        let state = &mut *self.state.lock();
        let list = state.node_list;
        match seen {
            WatchEvent::Listing => state.node_list = list.wrapping_add(1),
            WatchEvent::Listed => {
                for (name, _) in state.nodes.extract_if(.., |_, entry| entry.list != list) {
                    announce(&state.subscribers, &Change::Node(name));
                }
                self.listed.send_modify(|listed| listed.0 = true);
            }
            WatchEvent::Applied(mut node) => {
                match &self.requests {
                    Requests::WithPolicies(all) => node.policy = policies::duration_for(all, &node),
                    Requests::Withdrawn => node.is_withdrawn = true,
                }
                node.drop_other_labels();
                let last = state.nodes.get(&node.name);
                // Between one list and the next, versions were missed.
                let unbroken = last.is_some_and(|last| last.list == list);
                let previous = last.map(|last| &*last.object);
                node.history = History::of(&node, previous, unbroken, Timestamp::now());
                announce(&state.subscribers, &Change::Node(node.name.clone()));
                let (name, object) = (node.name.clone(), Arc::new(node));
                state.nodes.insert(name, Entry { object, list });
            }
            WatchEvent::Deleted(node) => {
                state.nodes.remove(&node.name);
                announce(&state.subscribers, &Change::Node(node.name));
            }
        }
    }

    fn see_pod(&self, seen: WatchEvent<Pod>) {
        let state = &mut *self.state.lock();
        let list = state.pod_list;
        let changed = |node: &str| announce(&state.subscribers, &Change::Pods(node.into()));
        match seen {
            WatchEvent::Listing => state.pod_list = list.wrapping_add(1),
            WatchEvent::Listed => {
                state.pods.retain(|node, pods| {
                    if pods.extract_if(.., |_, entry| entry.list != list).count() > 0 {
                        changed(node);
                    }
                    !pods.is_empty()
                });
                self.listed.send_modify(|listed| listed.1 = true);
            }
            WatchEvent::Applied(pod) => {
                changed(&pod.node);
                let pods = state.pods.entry(pod.node.clone()).or_default();
                let (uid, object) = (pod.uid.clone(), Arc::new(pod));
                pods.insert(uid, Entry { object, list });
            }
            WatchEvent::Deleted(pod) => {
                changed(&pod.node);
                if let Some(pods) = state.pods.get_mut(&pod.node) {
                    pods.remove(&pod.uid);
                    if pods.is_empty() {
                        state.pods.remove(&pod.node);
                    }
                }
            }
        }
    }
}

fn announce(subscribers: &[Weak<Changes>], change: &Change) {
    for subscriber in subscribers.iter().filter_map(Weak::upgrade) {
        subscriber.push(change);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str, node: &str) -> WatchEvent<Pod> {
        WatchEvent::Applied(Pod {
            uid: uid.into(),
            node: node.into(),
            ..Pod::default()
        })
    }

    #[test]
    fn a_relist_drops_what_it_does_not_name_but_only_once_it_is_whole() {
        let cache = Cache::new(Requests::WithPolicies(Vec::new()));
        for seen in [
            WatchEvent::Listing,
            pod("1", "a"),
            pod("2", "b"),
            WatchEvent::Listed,
        ] {
            cache.see_pod(seen);
        }
        let changes = cache.subscribe();
        while changes.pop().is_some() {}

        for seen in [
            WatchEvent::Listing,
            pod("1", "a"),
            WatchEvent::Listing,
            pod("1", "a"),
        ] {
            cache.see_pod(seen);
        }
        assert_eq!(cache.pods_on("b").len(), 1);
        cache.see_pod(WatchEvent::Listed);
        assert_eq!((cache.pods_on("a").len(), cache.pods_on("b").len()), (1, 0));
        assert_eq!(
            std::iter::from_fn(|| changes.pop()).collect::<Vec<_>>(),
            [Change::Pods("a".into()), Change::Pods("b".into())]
        );
    }
}
