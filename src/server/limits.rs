//! What clients may have open, so that no pod can use up the memory and sockets that kubelet needs,
//! or shut out other pods.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use hyper::Response;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpStream;

use super::allowance::{Allowance, Limit, Party, Share};
use super::unread;
use crate::api::body::{self, Body};
use crate::api::status;

/// kubelet has one for each watch.
const NODE_CONNECTIONS: usize = 4096;
const POD_CONNECTIONS: Limit = Limit {
    each: 128,
    all: 512,
    fair: 0,
};
/// The kernel would let megabytes wait for each stalled reader, and counts them as the agent's.
const SOCKET_BYTES: usize = 64 << 10;
const POD_REQUESTS: Limit = Limit {
    each: 200,
    all: 1024,
    fair: 8,
};
/// A request counts once more for each of these in its head, which is held until it ends.
const HEAD_BYTES: usize = 4 << 10;
const UNREAD_BYTES: Limit = Limit {
    each: 3 << 20,
    all: 8 << 20,
    fair: 256 << 10,
};
/// Even a refusal takes memory until it is read. Past these, it comes without its explanation.
const UNREAD_REFUSALS: Limit = Limit {
    each: 32,
    all: 256,
    fair: 0,
};

/// Those of one listener. Pods' are counted by address.
pub struct Connections {
    node: Arc<Allowance>,
    pods: Arc<Allowance>,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            node: Allowance::new(Limit {
                each: NODE_CONNECTIONS,
                all: NODE_CONNECTIONS,
                fair: 0,
            }),
            pods: Allowance::new(POD_CONNECTIONS),
        }
    }
}

impl Connections {
    /// An error says which limit has been reached.
    pub fn admit_node(&self) -> Result<Share, String> {
        self.node.take(Party::Node, 1).ok_or_else(|| {
            logged(format!(
                "too many connections from this node's own processes; the limit is {NODE_CONNECTIONS}"
            ))
        })
    }

    pub fn admit_pod(&self, stream: &TcpStream, address: IpAddr) -> Result<Share, String> {
        let _ = setsockopt(stream, sockopt::SndBuf, &SOCKET_BYTES);
        let Limit { each, all, .. } = POD_CONNECTIONS;
        self.pods.take(Party::Address(address), 1).ok_or_else(|| {
            logged(format!(
                "too many connections from {address}; the limit is {each} for each address and {all} in all"
            ))
        })
    }
}

fn logged(refusal: String) -> String {
    tracing::warn!("refusing a connection: {refusal}");
    refusal
}

/// Those that are not made as the node.
pub struct Requests {
    open: Arc<Allowance>,
    unread: Arc<Allowance>,
    refusals: Arc<Allowance>,
    hasher: RandomState,
}

impl Default for Requests {
    fn default() -> Self {
        Self {
            open: Allowance::new(POD_REQUESTS),
            unread: Allowance::new(UNREAD_BYTES),
            refusals: Allowance::new(UNREAD_REFUSALS),
            hasher: RandomState::new(),
        }
    }
}

/// A request that has been let in.
pub struct Admitted {
    party: Party,
    repeatable: bool,
    place: Share,
}

#[derive(Clone, Copy)]
pub enum Excess {
    Requests,
    Unread,
}

impl Requests {
    pub fn party_of(&self, token: &HeaderValue) -> Party {
        Party::Token(self.hasher.hash_one(token.as_bytes()))
    }

    pub fn admit(&self, party: Party, head: &Parts) -> Result<Admitted, Excess> {
        if !self.unread.has_room(party) {
            return Err(Excess::Unread);
        }
        let headers = head.headers.iter();
        let headers = headers.map(|(name, value)| name.as_str().len() + value.len());
        let target = head.uri.path_and_query();
        let bytes = headers.sum::<usize>() + target.map_or(0, |target| target.as_str().len());
        let place = self.open.take(party, 1 + bytes / HEAD_BYTES);
        Ok(Admitted {
            party,
            repeatable: head.method.is_safe(),
            place: place.ok_or(Excess::Requests)?,
        })
    }

    /// The response, counted against its client until that has read it.
    pub fn deliver(&self, admitted: Admitted, response: Response<Body>) -> Response<Body> {
        let Admitted { party, place, .. } = admitted;
        if admitted.repeatable && !self.unread.has_room(party) {
            return self.refuse(party, Excess::Unread);
        }
        response.map(|body| unread::count(body, self.unread.clone(), party, place))
    }

    pub fn refuse(&self, party: Party, excess: Excess) -> Response<Body> {
        let message = match excess {
            Excess::Requests => format!(
                "too many open requests; the limit is {} for each pod and {} in all",
                POD_REQUESTS.each, POD_REQUESTS.all
            ),
            Excess::Unread => format!(
                "earlier replies have not been read; the limit is {} MiB for each pod and {} MiB in all",
                UNREAD_BYTES.each >> 20,
                UNREAD_BYTES.all >> 20
            ),
        };
        tracing::warn!("refusing a pod's request: {message}");
        status::too_many(&message).map(|explanation| match self.refusals.take(party, 1) {
            Some(share) => body::full(unread::holding(explanation, share)),
            None => body::full(Default::default()),
        })
    }
}
