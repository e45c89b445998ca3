//! Keeps each node's pods, label and condition in step with its autonomy. What is done depends
//! only on what is seen then, and never on what changed.

mod attempts;
mod marks;
mod pass;
mod queue;
mod readiness;
#[cfg(test)]
mod tests;
mod tolerations;
mod writes;

use std::convert::Infallible;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

pub use marks::has_marked_node;
pub use tolerations::has_changed_pod;

use super::Context;
use super::cache::Change;
use queue::WorkQueue;
use writes::Writer;

pub async fn run(context: &Context) -> Infallible {
    let writer = &Writer::new(context);
    let changes = context.cache.subscribe();
    let mut queue = WorkQueue::new(context);
    let mut writes = FuturesUnordered::new();
    loop {
        while let Some((name, write)) = queue.begin() {
            writes.push(async move { (writer.send(&write).await, name, write) });
        }
        let next_due = queue.next_due();
        tokio::select! {
            change = changes.next() => match change {
                Change::Node(name) | Change::Pods(name) => queue.reconcile(&name),
            },
            Some((outcome, name, write)) = writes.next() => queue.end(&name, &write, outcome),
            () = sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {
                queue.reconcile_due();
                tokio::task::yield_now().await;
            }
        }
    }
}
