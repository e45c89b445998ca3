//! Keeps what this node tells its peers current.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Membership;
use super::message::{self, MAX_ADDRESSES, MAX_PODS, Report};
use crate::api::pod::Reachability;
use crate::node::{Pod, PodList, Statuses};

/// A burst of changes is sent once.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

/// Returns once the first report is ready, with the work that keeps it so.
pub async fn start(site: &Membership) -> impl Future<Output = Infallible> {
    let node = &site.node;
    node.statuses.loaded().await;
    let (mut pods, mut statuses) = (node.pods.subscribe(), node.statuses.subscribe());
    let mut members = site.members.subscribe();
    update(site).await;
    async move {
        loop {
            tokio::select! {
                _ = pods.changed() => {}
                _ = statuses.changed() => {}
                _ = members.changed() => {}
            }
            update(site).await;
            sleep(MIN_INTERVAL).await;
        }
    }
}

async fn update(site: &Membership) {
    let node = &site.node;
    let knows_pods = node.pods.sync().await.0 == PodList::Read && node.pods.all_parsed();
    let statuses = node.statuses.subscribe().borrow().clone();
    let mut pods = node.pods.all();
    pods.retain(|pod| pod.starts_at_boot());
    let entry = |pod: &Arc<Pod>| (pod.uid.as_str().into(), reachability(pod, &statuses));
    let json = message::encode(&Report {
        pods: (knows_pods && pods.len() <= MAX_PODS)
            .then(|| Arc::new(pods.iter().map(entry).collect())),
        has_cloud: statuses.online,
        is_catching_up: statuses.online && !statuses.by_key.is_empty(),
        peers: site.members.borrow().addresses(),
    });
    (site.report).send_if_modified(|last| std::mem::replace(last, json) != *last);
}

/// Without what would have the peers refuse the whole report.
fn reachability(pod: &Pod, statuses: &Statuses) -> Reachability {
    let local = statuses.by_uid.get(&pod.uid);
    let mut now = local.map_or_else(
        || pod.reachability.clone(),
        |it| Reachability::of(&it.status()),
    );
    now.addresses.dedup();
    now.addresses
        .retain(|address| message::is_endpoint(address));
    now.addresses.truncate(MAX_ADDRESSES);
    now
}
