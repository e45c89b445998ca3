//! Keeps each node's pods, label and condition in step with its autonomy. What is done depends
//! only on what is seen then, and never on what changed.

mod agenda;
mod attempts;
mod marks;
mod pass;
mod readiness;
#[cfg(test)]
mod tests;
mod tolerations;
mod writes;

use std::convert::Infallible;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::Context;
use super::cache::Change;
use agenda::Agenda;
use writes::Writer;

pub async fn run(context: &Context) -> Infallible {
    let writer = &Writer::new(context);
    let changes = context.cache.subscribe();
    let mut agenda = Agenda::new(context);
    let mut writes = FuturesUnordered::new();
    loop {
        while let Some((name, write)) = agenda.begin() {
            writes.push(async move { (writer.send(&write).await, name, write) });
        }
        let alarm = agenda.alarm();
        tokio::select! {
            change = changes.next() => match change {
                Change::Node(name) | Change::Pods(name) => agenda.look_at(&name),
            },
            Some((outcome, name, write)) = writes.next() => agenda.end(&name, &write, outcome),
            () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {
                agenda.ring();
                tokio::task::yield_now().await;
            }
        }
    }
}
