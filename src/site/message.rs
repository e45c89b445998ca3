//! What peers say to each other. Each message is JSON, after its length in four bytes. The one that dials
//! begins with a [`Hello`]. Then each sends a [`Report`] whenever its own changes, and otherwise empty
//! messages as heartbeats.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::node::PeerPods;
use crate::policy::site::MAX_MEMBERS;

/// Room for [`MAX_PODS`] with two addresses each.
const MAX_BYTES: usize = 96 << 10;
pub const MAX_PODS: usize = 500;
/// One for each family.
pub const MAX_ADDRESSES: usize = 2;

/// The key proves a name. It does not give one, since a node could publish another's key as its own.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub from: String,
    pub to: String,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// `None` if it does not know them.
    pub pods: Option<Arc<PeerPods>>,
    pub has_cloud: bool,
    /// It has the cloud, which has yet to hear of some changes to its pods.
    pub is_catching_up: bool,
    /// Where it hears its peers, so that two which both have new addresses find each other.
    pub peers: BTreeMap<String, IpAddr>,
}

impl Report {
    pub fn parse(json: &[u8]) -> io::Result<Self> {
        let report: Self = parse(json)?;
        let pods = || report.pods.iter().flat_map(|pods| pods.values());
        if pods().count() > MAX_PODS || report.peers.len() > MAX_MEMBERS {
            return Err(invalid("it names too many pods or peers"));
        }
        let is_fit =
            |all: &[String]| all.len() <= MAX_ADDRESSES && all.iter().all(|it| is_endpoint(it));
        match pods().all(|pod| is_fit(&pod.addresses)) {
            true => Ok(report),
            false => Err(invalid(
                "it gives a pod an address that no endpoint may have",
            )),
        }
    }
}

/// As the API server checks an EndpointSlice. Any other would lead a client to its own host.
pub fn is_endpoint(address: &str) -> bool {
    let is_remote = |address: IpAddr| {
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        !(is_link_local
            || address.is_loopback()
            || address.is_unspecified()
            || address.is_multicast())
    };
    (address.parse()).is_ok_and(|it: IpAddr| it == it.to_canonical() && is_remote(it))
}

/// serde's own message would quote what the peer sent.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json).map_err(|_| invalid("its message cannot be read"))
}

pub fn invalid(why: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

pub fn encode(message: &impl Serialize) -> Bytes {
    serde_json::to_vec(message).unwrap_or_default().into()
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), json: &[u8]) -> io::Result<()> {
    let length = (json.len() as u32).to_be_bytes();
    stream.write_all(&[&length, json].concat()).await?;
    stream.flush().await
}

pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if length > MAX_BYTES {
        return Err(invalid("its message is too long"));
    }
    let mut json = vec![0; length];
    stream.read_exact(&mut json).await?;
    Ok(json)
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/site.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::pod::Reachability;

    #[test]
    fn a_peer_cannot_send_clients_to_their_own_host() {
        for (address, is_taken) in [
            ("10.244.1.5", true),
            ("fd00::5", true),
            ("127.0.0.1", false),
            ("169.254.2.1", false),
            ("0.0.0.0", false),
            ("::1", false),
            ("::ffff:127.0.0.1", false),
            ("fe80::1", false),
            ("224.0.0.1", false),
            ("010.0.0.1", false),
            ("example.com", false),
        ] {
            let report = json!({"pods": {"uid": {"addresses": [address], "ready": true}}});
            assert_eq!(
                Report::parse(&encode(&report)).is_ok(),
                is_taken,
                "{address}"
            );
        }
    }

    #[tokio::test]
    async fn the_largest_honest_report_is_read_and_a_longer_message_is_not() {
        let addresses = ["192.168.100.100", "fd00:1111:2222:3333:4444:5555:6666:7777"];
        let pod = Reachability {
            addresses: addresses.map(String::from).into(),
            is_ready: false,
        };
        let pods = (0..MAX_PODS).map(|n| (format!("{n:036}").into(), pod.clone()));
        let peers = (0..MAX_MEMBERS).map(|n| (format!("{n:0253}"), addresses[1].parse().unwrap()));
        let report = Report {
            pods: Some(Arc::new(pods.collect())),
            peers: peers.collect(),
            ..Report::default()
        };
        let mut wire = Vec::new();
        write(&mut wire, &encode(&report)).await.unwrap();
        write(&mut wire, &vec![b' '; MAX_BYTES + 1]).await.unwrap();
        let mut wire = &wire[..];
        assert_eq!(
            Report::parse(&read(&mut wire).await.unwrap()).unwrap(),
            report
        );
        assert_eq!(
            read(&mut wire).await.unwrap_err().kind(),
            ErrorKind::InvalidData
        );
    }
}
