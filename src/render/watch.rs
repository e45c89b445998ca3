//! A view as a watch: its state if asked for, then its events.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{ClientState, Inputs};
use crate::api::body::{Body, BodyError};
use crate::api::list::ListHeader;
use crate::api::request::{Start, Watch};
use crate::api::watch::{Event, write_bookmark, write_event};
use crate::api::{Version, status};
use crate::cache::{Candidates, Content, Listing, Step, Watcher};
use crate::store::StoreError;

/// Like the server's: a watch that names no timeout lasts between this and twice this.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long a resync waits for a view that is behind its watcher, as just after a restart.
const CATCH_UP_TIME: Duration = Duration::from_secs(3);

enum Stage {
    /// Going through the rows.
    Rows(Box<Pass>),
    Events,
    Ended,
}

struct Pass {
    rows: Candidates,
    after: Option<Arc<str>>,
    purpose: Purpose,
}

enum Purpose {
    State {
        end_marked: bool,
    },
    /// Sending again what is now shown differently.
    Resync {
        now: Inputs,
        at: Version,
        /// The rows are older than what the client has, so they must not be sent.
        stale: bool,
        sent: bool,
    },
}

struct WatchStream {
    watcher: Watcher,
    header: Arc<ListHeader>,
    stage: Stage,
    client: Option<Box<ClientState>>,
    /// Set once a resync has been put off.
    resync_at: Option<Instant>,
    bookmarks: bool,
    deadline: Pin<Box<Sleep>>,
}

/// When a watch that begins now is to end.
pub fn deadline(watch: &Watch) -> Instant {
    let default = || DEFAULT_TIMEOUT.mul_f64(1.0 + fastrand::f64());
    Instant::now() + watch.timeout.unwrap_or_else(default)
}

pub fn body(
    watch: &Watch,
    watcher: Watcher,
    listing: Listing,
    mut client: Option<Box<ClientState>>,
    deadline: Instant,
) -> Body {
    if let (Some(client), Start::After(version)) = (&mut client, watch.start) {
        client.resume(version);
    }
    let header = listing.content.head.header.clone();
    let bookmarks = watch.bookmarks && !header.is_table();
    let stage = match watch.start {
        Start::State { end_marked, .. } => {
            let end_marked = end_marked && bookmarks;
            Stage::rows(listing.rows, Purpose::State { end_marked })
        }
        Start::After(_) | Start::Now(_) => Stage::Events,
    };
    let stream = WatchStream {
        watcher,
        header,
        stage,
        client,
        resync_at: None,
        bookmarks,
        deadline: Box::pin(sleep_until(deadline)),
    };
    crate::api::body::unfold(Box::new(stream), WatchStream::next)
}

impl Stage {
    fn rows(rows: Candidates, purpose: Purpose) -> Self {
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
                    let (client, resync_at) = (&self.client, self.resync_at);
                    let outdated = async {
                        let client = client.as_ref()?;
                        if let Some(due) = resync_at {
                            Box::pin(sleep_until(due)).await;
                        }
                        Some(Box::pin(client.outdated()).await)
                    };
                    // Events first: a resync is of the state that the client has reached.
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
                            Step::Closed => self.stage = Stage::Ended,
                        },
                        Some(now) = outdated => {
                            let begun = Box::pin(self.begin_resync(now, &mut out)).await;
                            begun.inspect_err(|cause| self.watcher.store_failed(*cause))?;
                        }
                        () = &mut self.deadline => {}
                    }
                }
            }
        }
        Ok(Some((out.into(), self)))
    }

    fn leaves_alone(&self, event: &Event) -> bool {
        self.client.as_ref().is_none_or(|client| {
            let (transform, key, json) = (&client.transform, &event.key, &event.object);
            self.watcher.previous(event.version).is_none()
                && transform.selects(key, json)
                && !transform.concerns(&client.inputs, key, json)
        })
    }

    fn events(&self, events: &[Arc<Event>], out: &mut Vec<u8>) {
        out.reserve(events.iter().map(|event| event.line.len()).sum());
        let mut changed = false;
        for event in events {
            let Some(client) = &self.client else {
                out.extend_from_slice(&event.line);
                continue;
            };
            let previous = self.watcher.previous(event.version);
            let (transform, inputs) = (&client.transform, &client.inputs);
            changed |= transform.write_event_for(inputs, event, previous.as_deref(), out);
        }
        // Its version may be invented, and must not be where the client takes up.
        if changed {
            self.bookmark(out);
        }
    }

    async fn begin_resync(&mut self, now: Inputs, out: &mut Vec<u8>) -> Result<(), StoreError> {
        let (Some(Content { head, rows, .. }), Some(client)) =
            (self.watcher.content(), &self.client)
        else {
            self.gone(0, out);
            return Ok(());
        };
        // Bookmarks are not worth a write, so after a crash a client is often ahead by those alone.
        let stale = self.watcher.is_ahead();
        if self.resync_at.take().is_none() && stale {
            self.resync_at = Some(Instant::now() + CATCH_UP_TIME);
            return Ok(());
        }
        let keys = client.affected(&now, &rows).await?;
        let rows = Candidates::new(rows, client.transform.namespace(), keys);
        let resync = Purpose::Resync {
            now,
            at: head.version,
            stale,
            sent: false,
        };
        self.stage = Stage::rows(rows, resync);
        Ok(())
    }

    async fn rows(&mut self, out: &mut Vec<u8>) -> Result<(), StoreError> {
        let Stage::Rows(pass) = &mut self.stage else {
            return Ok(());
        };
        let version = self.watcher.cursor();
        let rows = pass.rows.after(pass.after.as_deref()).await?;
        pass.after = rows.last().map(|row| row.key.clone());
        for row in &rows {
            let shown = match (&self.client, &pass.purpose) {
                (None, _) => Some(self.header.alone(&row.value, version)),
                (Some(client), Purpose::State { .. }) => client.show(row),
                (Some(client), Purpose::Resync { now, .. }) => {
                    client.resync(now, row, out);
                    None
                }
            };
            shown.inspect(|shown| write_event(out, "ADDED", shown));
        }
        match &mut pass.purpose {
            Purpose::Resync { stale: true, .. } if !out.is_empty() => {
                out.clear();
                self.gone(version, out);
            }
            Purpose::Resync { sent, .. } if !rows.is_empty() => *sent |= !out.is_empty(),
            Purpose::Resync { now, at, sent, .. } => {
                if let Some(client) = &mut self.client {
                    client.resynced(now.clone());
                }
                if *sent {
                    self.watcher.rewind(*at);
                    self.bookmark(out);
                }
                self.stage = Stage::Events;
            }
            Purpose::State { .. } if !rows.is_empty() => {}
            Purpose::State { end_marked } => {
                if *end_marked {
                    write_bookmark(out, &self.header, version, true);
                }
                self.stage = Stage::Events;
            }
        }
        Ok(())
    }

    fn end(&mut self, out: &mut Vec<u8>) {
        self.watcher.skip_quiet_versions();
        self.bookmark(out);
        if let Some(client) = &self.client {
            client.checkpoint(self.watcher.cursor());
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
            write_bookmark(out, &self.header, self.watcher.cursor(), false);
        }
    }
}
