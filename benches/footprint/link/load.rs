//! Pods that ask for more than the link can carry.

use std::iter::repeat_with;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::client::request;
use super::stock::{self, LARGE};
use super::testbed::{Caller, Testbed};
use crate::harness::reflector::Program;
use crate::readers::Readers;

const PODS: usize = 10;

/// It ends when this is dropped.
pub struct Load {
    _watches: Readers,
    _tasks: JoinSet<()>,
}

impl Load {
    /// Each pod has an account of its own, and watches an object of 1 MB that changes every 5 s.
    /// Over and over, it also gets 1 MB, lists 5 MB or writes 1 MB.
    pub fn start(bed: &Testbed) -> Self {
        let (mut watches, mut tasks) = (Readers::default(), JoinSet::new());
        let [mut watched, mut written] =
            [(); 2].map(|()| stock::create(&bed.cloud, 1, LARGE).remove(0));
        for index in 0..PODS {
            let pod = bed.caller(Caller::Pod);
            watches.add(&pod, &watched.only_path(), &bed.rig.edge);
            let (method, path, body) = match index % 5 {
                0 => ("PUT", written.path(), written.replacement()),
                1 => ("GET", bed.stock.lists[0][0].set_path(), Default::default()),
                _ => ("GET", bed.stock.large[index].path(), Default::default()),
            };
            tasks.spawn_on(repeat(pod, method, path, body), bed.rig.edge.handle());
        }
        let changes = bed.cloud.pace(0.2, repeat_with(move || watched.change()));
        tasks.spawn_on(async { drop(changes.await) }, bed.cloud.runtime.handle());
        Self {
            _watches: watches,
            _tasks: tasks,
        }
    }
}

async fn repeat(pod: Arc<Program>, method: &'static str, path: String, body: bytes::Bytes) {
    loop {
        // It goes on whatever the answer, and the pause keeps one that is made up from spinning.
        let _ = request(pod.clone(), method, path.clone(), body.clone()).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
