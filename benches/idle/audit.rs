//! When the API server began and answered the node's requests, and of what kind each was.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::Value;

use crate::table::Kind;

/// Seconds since the epoch.
pub type Moment = (f64, Kind);

#[derive(Default)]
pub struct Audit {
    pub requests: Vec<Moment>,
    /// A watch is answered twice: when it starts, and when it ends.
    pub answers: Vec<Moment>,
}

impl Audit {
    pub fn read(log: &Path) -> Self {
        let mut audit = Self::default();
        let log = fs::read_to_string(log).unwrap();
        // The first and the last line may be partial.
        for event in log.lines().flat_map(serde_json::from_str::<Value>) {
            let source = event["sourceIPs"].as_array().unwrap().last().unwrap();
            if ["10.77.0.1", "127.0.0.1", "::1"].contains(&source.as_str().unwrap()) {
                continue;
            }
            let (moments, time) = match event["stage"] == "RequestReceived" {
                true => (&mut audit.requests, "requestReceivedTimestamp"),
                false => (&mut audit.answers, "stageTimestamp"),
            };
            let time = humantime::parse_rfc3339(event[time].as_str().unwrap()).unwrap();
            let time = time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
            moments.push((time, kind(&event)));
        }
        audit
    }
}

fn kind(event: &Value) -> Kind {
    let object = |field| event["objectRef"][field].as_str().unwrap_or_default();
    let uri = event["requestURI"].as_str().unwrap();
    match (object("resource"), object("subresource")) {
        // The agent sends these only to learn whether a pod may still watch.
        _ if uri.ends_with("&timeoutSeconds=1") || uri.contains("limit=1&resourceVersion=1&") => {
            Kind::AccessReviews
        }
        _ if event["verb"] == "watch" => Kind::RenewedWatches,
        ("leases", _) => Kind::Lease,
        ("nodes", "status") => Kind::NodeStatus,
        ("serviceaccounts", "token") => Kind::Tokens,
        ("tokenreviews" | "selfsubjectreviews", _) => Kind::TokenReviews,
        (resource, _) if resource.ends_with("reviews") => Kind::AccessReviews,
        _ => Kind::Rest,
    }
}
