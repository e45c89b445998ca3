//! Filters a list or a watch that comes straight from the server, as when the disk is bad.

use bytes::Bytes;
use hyper::Response;
use hyper::header::CONTENT_TYPE;

use super::{Inputs, Transform};
use crate::api::JSON;
use crate::api::body::{Body, BodyError, Content};
use crate::api::list::{ListHeader, Splitter};
use crate::api::object::Object;
use crate::api::watch::{Event, Lines};

pub struct Relay(Box<(Transform, Inputs)>);

enum Shape {
    Watch(Lines),
    /// With whether an item has been sent. `None` once the list has been closed.
    List(Option<Splitter>, bool),
}

struct Flow {
    relay: Relay,
    content: Content,
    shape: Shape,
}

impl Relay {
    pub(super) fn new(transform: Transform, inputs: Inputs) -> Self {
        Self(Box::new((transform, inputs)))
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
                false => Shape::List(Some(Splitter::default()), false),
            },
        };
        head.map(|()| crate::api::body::unfold(flow, Flow::next))
    }
}

impl Flow {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        let mut out = Vec::new();
        while out.is_empty() {
            if let Shape::List(None, _) = self.shape {
                return Ok(None);
            }
            match (self.content.next().await?, &mut self.shape) {
                (Some(piece), _) => self.take(&piece, &mut out)?,
                (None, Shape::Watch(_)) => return Ok(None),
                (None, Shape::List(splitter, begun)) => {
                    let (header, metadata) = splitter.take().unwrap_or_default().finish()?;
                    let opening = if *begun {
                        String::new()
                    } else {
                        header.opening()
                    };
                    out = format!("{opening}{}\n", ListHeader::closing(&metadata)).into();
                }
            }
        }
        Ok(Some((out.into(), self)))
    }

    fn take(&mut self, mut piece: &[u8], out: &mut Vec<u8>) -> Result<(), BodyError> {
        let (transform, inputs) = &*self.relay.0;
        match &mut self.shape {
            Shape::Watch(lines) => {
                while let Some(line) = lines.next_line(&mut piece)? {
                    transform.write_event_for(inputs, &Event::parse(line)?, None, out);
                }
            }
            Shape::List(Some(splitter), begun) => {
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
            Shape::List(None, _) => {}
        }
        Ok(())
    }
}
