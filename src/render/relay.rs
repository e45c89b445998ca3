//! Filters a list or a watch that comes straight from the server, as when the disk is bad.

use std::sync::Arc;

use bytes::Bytes;
use hyper::Response;
use hyper::header::CONTENT_TYPE;

use super::{CurrentInputs, Inputs, Transform};
use crate::api::JSON;
use crate::api::body::{Body, BodyError, Content};
use crate::api::list::{ListHeader, Splitter};
use crate::api::object::Object;
use crate::api::path::Resource;
use crate::api::status;
use crate::api::watch::{Event, Lines, write_event};

/// With the inputs as they were at its start, and as they are.
pub struct Relay(Box<(Transform, Inputs, Arc<CurrentInputs>)>);

enum Shape {
    Watch(Lines),
    /// With whether an item has been sent.
    List(Splitter, bool),
    Ended,
}

struct Flow {
    relay: Relay,
    content: Content,
    shape: Shape,
}

impl Relay {
    pub(super) fn new(transform: Transform, inputs: Inputs, current: Arc<CurrentInputs>) -> Self {
        Self(Box::new((transform, inputs, current)))
    }

    /// Returns once the client may have a local endpoint that has gone. The server knows of none, and
    /// nothing here knows the slices, so they cannot be sent again.
    async fn outdated(&self) {
        let (transform, first, current) = &*self.0;
        let has_changed = |now: &Inputs| now.facts.local_endpoints != first.facts.local_endpoints;
        current
            .until(|now| transform.resource == Resource::slices() && has_changed(now))
            .await;
    }

    pub fn pass(self, response: Response<Body>, watch: bool) -> Response<Body> {
        let kind = response.headers().get(CONTENT_TYPE);
        let is_json = kind.is_some_and(|kind| kind.as_bytes().starts_with(JSON.as_bytes()));
        if !response.status().is_success() || !is_json {
            return response;
        }
        let (head, content) = Content::of(response);
        let flow = Flow {
            relay: self,
            content,
            shape: match watch {
                true => Shape::Watch(Lines::default()),
                false => Shape::List(Splitter::default(), false),
            },
        };
        head.map(|()| crate::api::body::unfold(flow, Flow::next))
    }
}

impl Flow {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        let mut out = Vec::new();
        while out.is_empty() {
            if let Shape::Ended = self.shape {
                return Ok(None);
            }
            let piece = tokio::select! {
                piece = self.content.next() => piece?,
                () = self.relay.outdated(), if matches!(self.shape, Shape::Watch(_)) => {
                    let expired = status::expired("this node's local endpoints have changed; list them again");
                    write_event(&mut out, "ERROR", expired.body());
                    self.shape = Shape::Ended;
                    break;
                }
            };
            match (piece, &mut self.shape) {
                (Some(piece), _) => self.take(&piece, &mut out)?,
                (None, Shape::Watch(_) | Shape::Ended) => return Ok(None),
                (None, Shape::List(splitter, begun)) => {
                    let (header, metadata) = std::mem::take(splitter).finish()?;
                    let opening = if *begun {
                        String::new()
                    } else {
                        header.opening()
                    };
                    out = format!("{opening}{}\n", ListHeader::closing(&metadata)).into();
                    self.shape = Shape::Ended;
                }
            }
        }
        Ok(Some((out.into(), self)))
    }

    fn take(&mut self, mut piece: &[u8], out: &mut Vec<u8>) -> Result<(), BodyError> {
        let (transform, inputs, _) = &*self.relay.0;
        match &mut self.shape {
            Shape::Watch(lines) => {
                while let Some(line) = lines.next_line(&mut piece)? {
                    transform.write_event_for(inputs, &Event::parse(line)?, None, out);
                }
            }
            Shape::List(splitter, begun) => {
                while let Some(item) = splitter.next_item(&mut piece)? {
                    let key = Object::parse(&item)?.metadata.key();
                    let Some(shown) = transform.show(inputs, &key, &item) else {
                        continue;
                    };
                    match std::mem::replace(begun, true) {
                        true => out.push(b','),
                        false => out.extend(splitter.header_so_far()?.opening().into_bytes()),
                    }
                    out.extend_from_slice(&shown);
                }
            }
            Shape::Ended => {}
        }
        Ok(())
    }
}
