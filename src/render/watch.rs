//! A view as a watch: its state if asked for, then its events.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::Response;
use tokio::time::{Instant, Sleep, sleep_until};

use super::sight::Sight;
use super::{Reader, Renderer, Surroundings};
use crate::api::Version;
use crate::api::body::{Body, BodyError};
use crate::api::list::ListHeader;
use crate::api::request::{Start, Watch};
use crate::api::selector::Selector;
use crate::api::status;
use crate::api::watch::{Event, write_bookmark, write_event};
use crate::cache::{Content, Step, Watcher};
use crate::store::{Snapshot, StoreError};

/// Like the server's: a watch that names no timeout lasts between this and twice this.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long a review waits for a view that is behind its watcher, as just after a restart.
const CATCH_UP_TIME: Duration = Duration::from_secs(3);

enum Stage {
    /// Going through the rows.
    Rows(Box<Pass>),
    Events,
    Ended,
}

struct Pass {
    rows: Snapshot,
    after: Option<Arc<str>>,
    purpose: Purpose,
}

enum Purpose {
    State {
        end_marked: bool,
    },
    /// Sending again what is now shown differently.
    Review {
        now: Surroundings,
        at: Version,
        /// The rows are older than what the client has, so they must not be sent.
        stale: bool,
        sent: bool,
    },
}

struct WatchStream {
    watcher: Watcher,
    frame: Arc<ListHeader>,
    stage: Stage,
    sight: Option<Box<Sight>>,
    /// Set once a review has been put off.
    review_at: Option<Instant>,
    bookmarks: bool,
    deadline: Pin<Box<Sleep>>,
}

impl Renderer {
    pub async fn watch(
        self: &Arc<Self>,
        reader: &Reader,
        watch: &Watch,
        (watcher, content, selector): (Watcher, Content, Option<Selector>),
    ) -> Response<Body> {
        let (began, asked) = (Instant::now(), &watch.collection);
        let frame = content.head.frame.clone();
        let mut sight = self.sight(reader, asked, &frame, selector).await;
        if let (Some(sight), Start::After(version)) = (&mut sight, watch.start) {
            sight.take_up(version);
        }
        let bookmarks = watch.bookmarks && !frame.is_table();
        let stage = match watch.start {
            Start::State { end_marked, .. } => {
                let end_marked = end_marked && bookmarks;
                Stage::rows(content.rows.clone(), Purpose::State { end_marked })
            }
            Start::After(_) | Start::Now(_) => Stage::Events,
        };
        let lasts = watch
            .timeout
            .unwrap_or_else(|| DEFAULT_TIMEOUT.mul_f64(1.0 + fastrand::f64()));
        let watcher = WatchStream {
            watcher,
            frame,
            stage,
            sight,
            review_at: None,
            bookmarks,
            deadline: Box::pin(sleep_until(began + lasts)),
        };
        super::respond(&content, super::body(Box::new(watcher), WatchStream::next))
    }
}

impl Stage {
    fn rows(rows: Snapshot, purpose: Purpose) -> Self {
        Self::Rows(Box::new(Pass {
            rows,
            after: None,
            purpose,
        }))
    }
}

impl WatchStream {
    async fn next(mut self: Box<Self>) -> Result<Option<(Bytes, Box<Self>)>, BodyError> {
        let mut out = Vec::new();
        while out.is_empty() {
            match self.stage {
                Stage::Ended => return Ok(None),
                // Boxed, so that an idle watch does not carry the room that reading takes.
                Stage::Rows(_) => Box::pin(self.rows(&mut out))
                    .await
                    .inspect_err(|cause| self.watcher.store_failed(*cause))?,
                Stage::Events if Instant::now() >= self.deadline.deadline() => self.end(&mut out),
                Stage::Events => {
                    let (sight, review_at) = (&self.sight, self.review_at);
                    let outdated = async {
                        let sight = sight.as_ref()?;
                        if let Some(due) = review_at {
                            Box::pin(sleep_until(due)).await;
                        }
                        Some(Box::pin(sight.outdated()).await)
                    };
                    // Events first: a review is of the state that the client has reached.
                    tokio::select! {
                        biased;
                        step = self.watcher.next() => match step {
                            // It may be megabytes, and is not copied.
                            Step::Events(events) if events.len() == 1 && self.leaves_alone(&events[0]) => {
                                return Ok(Some((events[0].line.clone(), self)));
                            }
                            Step::Events(events) => self.events(&events, &mut out),
                            Step::Bookmark => self.bookmark(&mut out),
                            Step::Gone(oldest) => self.gone(oldest, &mut out),
                            Step::Dismissed => self.stage = Stage::Ended,
                        },
                        Some(now) = outdated => self.begin_review(now, &mut out),
                        () = &mut self.deadline => {}
                    }
                }
            }
        }
        Ok(Some((out.into(), self)))
    }

    fn leaves_alone(&self, event: &Event) -> bool {
        self.sight
            .as_deref()
            .is_none_or(|Sight { lens, around, .. }| {
                self.watcher.previous(event.version).is_none()
                    && lens.selects(&event.key, &event.object)
                    && !lens.concerns(around, &event.key, &event.object)
            })
    }

    fn events(&self, events: &[Arc<Event>], out: &mut Vec<u8>) {
        out.reserve(events.iter().map(|event| event.line.len()).sum());
        let mut changed = false;
        for event in events {
            let Some(Sight { lens, around, .. }) = self.sight.as_deref() else {
                out.extend_from_slice(&event.line);
                continue;
            };
            let previous = self.watcher.previous(event.version);
            changed |= lens.tell(around, event, previous.as_deref(), out);
        }
        // Its version may be invented, and must not be where the client takes up.
        if changed {
            self.bookmark(out);
        }
    }

    fn begin_review(&mut self, now: Surroundings, out: &mut Vec<u8>) {
        let Some(content) = self.watcher.content() else {
            return self.gone(0, out);
        };
        let at = content.head.version;
        // Bookmarks are not worth a write, so after a crash a client is often ahead by those alone.
        let stale = at < self.watcher.cursor() && !self.watcher.is_live();
        if self.review_at.take().is_none() && stale {
            self.review_at = Some(Instant::now() + CATCH_UP_TIME);
            return;
        }
        let sent = false;
        self.stage = Stage::rows(
            content.rows,
            Purpose::Review {
                now,
                at,
                stale,
                sent,
            },
        );
    }

    async fn rows(&mut self, out: &mut Vec<u8>) -> Result<(), StoreError> {
        let Stage::Rows(pass) = &mut self.stage else {
            return Ok(());
        };
        let version = self.watcher.cursor();
        let namespace = self
            .sight
            .as_ref()
            .map_or("", |sight| sight.lens.namespace());
        let rows = super::list::rows_after(&pass.rows, namespace, pass.after.as_deref()).await?;
        for row in &rows {
            let shown = match (&self.sight, &pass.purpose) {
                (None, _) => Some(self.frame.alone(&row.value, version)),
                (Some(sight), Purpose::State { .. }) => {
                    sight.lens.show(&sight.around, &row.key, &row.value)
                }
                (Some(sight), Purpose::Review { now, .. }) => {
                    sight.review(now, row, out);
                    None
                }
            };
            shown.inspect(|shown| write_event(out, "ADDED", shown));
        }
        pass.after = rows.last().map(|row| row.key.clone());
        match &mut pass.purpose {
            Purpose::Review { stale: true, .. } if !out.is_empty() => {
                out.clear();
                self.gone(version, out);
            }
            Purpose::Review { sent, .. } if !rows.is_empty() => *sent |= !out.is_empty(),
            Purpose::Review { now, at, sent, .. } => {
                self.sight
                    .iter_mut()
                    .for_each(|sight| sight.reviewed(now.clone()));
                if *sent {
                    self.watcher.rewind(*at);
                    self.bookmark(out);
                }
                self.stage = Stage::Events;
            }
            Purpose::State { .. } if !rows.is_empty() => {}
            Purpose::State { end_marked } => {
                if *end_marked {
                    write_bookmark(out, &self.frame, version, true);
                }
                self.stage = Stage::Events;
            }
        }
        Ok(())
    }

    fn end(&mut self, out: &mut Vec<u8>) {
        self.watcher.skip_quiet_versions();
        self.bookmark(out);
        if let Some(sight) = &self.sight {
            sight.leave_off(self.watcher.cursor());
        }
        self.stage = Stage::Ended;
    }

    fn gone(&mut self, oldest: Version, out: &mut Vec<u8>) {
        let status = status::version_too_old(self.watcher.cursor(), oldest);
        write_event(out, "ERROR", status.body());
        self.stage = Stage::Ended;
    }

    fn bookmark(&self, out: &mut Vec<u8>) {
        if self.bookmarks {
            write_bookmark(out, &self.frame, self.watcher.cursor(), false);
        }
    }
}
