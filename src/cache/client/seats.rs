//! Lets a few at a time do something, in the order of their asking. A pod's identity cannot have
//! all of the seats, and its further requests do not queue before anybody else's. The node has
//! seats of its own, so it waits for no pod.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::auth::Identity;

pub struct Seats {
    node: Arc<Semaphore>,
    all: Arc<Semaphore>,
    each: usize,
    pods: Mutex<HashMap<Identity, Weak<Semaphore>>>,
}

/// Over when it is dropped.
pub struct Seat {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Seats {
    /// How many the node has, how many all pods have, and how many of those one identity may.
    pub fn new([node, all, each]: [usize; 3]) -> Self {
        Self {
            node: Arc::new(Semaphore::new(node)),
            all: Arc::new(Semaphore::new(all)),
            each,
            pods: Mutex::default(),
        }
    }

    pub async fn take(&self, identity: &Identity) -> Seat {
        let (own, all) = match identity {
            Identity::Node => (None, &self.node),
            Identity::User { .. } => (self.of(identity).acquire_owned().await.ok(), &self.all),
        };
        Seat {
            _permits: [own, all.clone().acquire_owned().await.ok()],
        }
    }

    /// How many of all pods have a seat or wait for one.
    pub fn queued_in_all(&self) -> usize {
        self.pods.lock().values().map(Weak::strong_count).sum()
    }

    /// How many of a pod's identity have a seat or wait for one.
    pub fn queued(&self, identity: &Identity) -> usize {
        self.pods.lock().get(identity).map_or(0, Weak::strong_count)
    }

    fn of(&self, identity: &Identity) -> Arc<Semaphore> {
        let mut pods = self.pods.lock();
        pods.get(identity)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let own = Arc::new(Semaphore::new(self.each));
                pods.retain(|_, seats| seats.strong_count() > 0);
                pods.insert(identity.clone(), Arc::downgrade(&own));
                own
            })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_pod_with_a_long_queue_holds_up_nobody_else() {
        let pod = |name: &str| Identity::User {
            name: name.into(),
            digest: name.into(),
        };
        let (seats, greedy) = (Seats::new([4, 4, 2]), pod("greedy"));
        let mut queue: Vec<_> = (0..100).map(|_| Box::pin(seats.take(&greedy))).collect();
        let taken = queue.iter_mut().filter_map(FutureExt::now_or_never);
        let taken: Vec<_> = taken.collect();
        assert_eq!((taken.len(), seats.queued(&greedy)), (2, 100));
        let others = [pod("modest"), pod("other"), pod("late"), Identity::Node];
        let others = others.map(|identity| seats.take(&identity).now_or_never());
        assert_eq!(
            others.each_ref().map(Option::is_some),
            [true, true, false, true]
        );
    }
}
