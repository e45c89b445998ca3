//! Gives each captured packet a kind.

use std::collections::HashMap;
use std::path::Path;

use crate::audit::{Audit, Moment};
use crate::harness::process::{command, output};
use crate::table::Kind;

const SERVER: &str = "10.77.0.1.6443";
const ETHERNET_HEADER: u64 = 14;
/// An HTTP/2 PING of 17 bytes in a TLS 1.3 record.
const PING: u64 = 39;
/// Seconds between a packet and the line of the audit log that explains it, at most.
const NEAR: f64 = 0.05;
/// Seconds within which a packet follows from the one before: two round trips and more.
const FOLLOWS: f64 = 1.0;

struct Packet<'a> {
    time: f64,
    /// The node's address and port.
    connection: &'a str,
    to_server: bool,
    payload: u64,
}

/// The kind and the IP length of each packet.
pub fn attribute(capture: &Path, audit: &Audit) -> Vec<(Kind, u64)> {
    let lines = output(command("tcpdump").args(["-tt", "-neqr"]).arg(capture));
    let mut latest = HashMap::new();
    let attribute = |line| {
        let (length, packet) = parse(line);
        let kind = packet.map_or(Kind::Rest, |packet| {
            let kind = kind(&packet, latest.get(packet.connection), audit);
            if packet.payload > 0 {
                latest.insert(packet.connection, (packet.time, kind));
            }
            kind
        });
        (kind, length)
    };
    lines.lines().map(attribute).collect()
}

/// `latest` is the connection's last packet with data.
fn kind(packet: &Packet, latest: Option<&Moment>, audit: &Audit) -> Kind {
    let latest = latest.filter(|(time, _)| packet.time - time < FOLLOWS);
    let latest = latest.map(|(_, kind)| *kind);
    let nearest = |moments: &[Moment]| {
        let distances = moments
            .iter()
            .map(|(time, kind)| ((time - packet.time).abs(), *kind));
        let near = distances.filter(|(distance, _)| *distance < NEAR);
        near.min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, kind)| kind)
    };
    match packet.payload {
        0 => latest.unwrap_or(Kind::Keepalives),
        PING => Kind::Pings,
        _ if packet.to_server => nearest(&audit.requests).or(latest).unwrap_or(Kind::Rest),
        // Nothing else comes unasked on an idle node.
        _ => nearest(&audit.answers).unwrap_or(Kind::Bookmarks),
    }
}

/// Of `TIME MAC > MAC, IPv4, length 105: FROM > TO: tcp 39`: the IP length, and the packet if it is the API server's.
fn parse(line: &str) -> (u64, Option<Packet<'_>>) {
    let words = Vec::from_iter(line.split(' ').map(|word| word.trim_end_matches(':')));
    let length = words[6].parse::<u64>().expect(line) - ETHERNET_HEADER;
    let packet = match words[7..] {
        [from, ">", to, "tcp", payload] if from == SERVER || to == SERVER => Some(Packet {
            time: words[0].parse().unwrap(),
            connection: if to == SERVER { from } else { to },
            to_server: to == SERVER,
            payload: payload.parse().unwrap(),
        }),
        _ => None,
    };
    (length, packet)
}
