//! A view as a watch: its state if asked for, then its events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::Response;
use tokio::time::{Instant, timeout_at};

use crate::access::Caller;
use crate::api::body::{Body, BodyError};
use crate::api::call::{Start, Watch};
use crate::api::list::Frame;
use crate::api::status;
use crate::api::watch::{write_bookmark, write_event};
use crate::replica::{Outcome, Replica, Step, Subscription};
use crate::store::{Snapshot, StoreError};

/// Like the server's: a watch that names no timeout lasts between this and twice this.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

enum Stage {
    State {
        rows: Snapshot,
        after: Option<Arc<str>>,
        end_marked: bool,
    },
    Events,
    Ended,
}

struct Watcher {
    subscription: Subscription,
    frame: Arc<Frame>,
    stage: Stage,
    bookmarks: bool,
    deadline: Instant,
}

pub async fn watch(
    replica: &Arc<Replica>,
    caller: &Caller,
    watch: &Watch,
) -> Outcome<Response<Body>> {
    let began = Instant::now();
    let (subscription, content) = match replica.watch(caller, watch).await.served() {
        Ok(served) => served,
        Err(other) => return other,
    };
    let frame = content.head.frame.clone();
    let bookmarks = watch.bookmarks && !frame.is_table();
    let stage = match watch.start {
        Start::State { end_marked, .. } => Stage::State {
            rows: content.rows.clone(),
            after: None,
            end_marked: end_marked && bookmarks,
        },
        Start::After(_) | Start::Now(_) => Stage::Events,
    };
    let deadline = began
        + watch
            .timeout
            .unwrap_or_else(|| DEFAULT_TIMEOUT.mul_f64(1.0 + fastrand::f64()));
    Outcome::Serve(super::stream(
        &content,
        Watcher {
            subscription,
            frame,
            stage,
            bookmarks,
            deadline,
        },
        Watcher::next,
    ))
}

impl Watcher {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        let mut out = Vec::new();
        while out.is_empty() {
            match self.stage {
                Stage::Ended => return Ok(None),
                // Boxed, so that an idle watch does not carry the room that reading takes.
                Stage::State { .. } => Box::pin(self.state(&mut out))
                    .await
                    .inspect_err(|cause| self.subscription.store_failed(*cause))?,
                Stage::Events => match timeout_at(self.deadline, self.subscription.next()).await {
                    Ok(Step::Events(lines)) => {
                        if Instant::now() >= self.deadline {
                            self.stage = Stage::Ended;
                        }
                        return Ok(Some((lines, self)));
                    }
                    Ok(Step::Bookmark) => self.bookmark(&mut out),
                    Ok(Step::Gone(oldest)) => {
                        write_event(
                            &mut out,
                            "ERROR",
                            status::version_too_old(self.subscription.cursor(), oldest).body(),
                        );
                        self.stage = Stage::Ended;
                    }
                    Ok(Step::Dismissed) => self.stage = Stage::Ended,
                    Err(_) => {
                        self.subscription.skip_quiet_versions();
                        self.bookmark(&mut out);
                        self.stage = Stage::Ended;
                    }
                },
            }
        }
        Ok(Some((out.into(), self)))
    }

    async fn state(&mut self, out: &mut Vec<u8>) -> Result<(), StoreError> {
        let Stage::State {
            rows,
            after,
            end_marked,
        } = &mut self.stage
        else {
            return Ok(());
        };
        let version = self.subscription.cursor();
        for row in rows.after(after.as_deref()).await? {
            write_event(out, "ADDED", &self.frame.alone(&row.value, version));
            *after = Some(row.key);
        }
        if out.is_empty() {
            if *end_marked {
                write_bookmark(out, &self.frame, version, true);
            }
            self.stage = Stage::Events;
        }
        Ok(())
    }

    fn bookmark(&self, out: &mut Vec<u8>) {
        if self.bookmarks {
            write_bookmark(out, &self.frame, self.subscription.cursor(), false);
        }
    }
}
