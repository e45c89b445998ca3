//! What a peer sends.

use futures_util::FutureExt;

use super::*;

impl crate::fuzz::Check {
    pub fn messages(input: &[u8]) {
        let mut wire = input;
        let framed = std::iter::from_fn(|| read(&mut wire).now_or_never()?.ok());
        for json in framed.chain([input.to_vec()]) {
            if let Ok(hello) = parse::<Hello>(&json) {
                assert_eq!(parse::<Hello>(&encode(&hello)).ok(), Some(hello));
            }
            let Ok(report) = Report::parse(&json) else {
                continue;
            };
            let pods = report.pods.iter().flat_map(|pods| pods.values());
            for address in pods.flat_map(|pod| &pod.addresses) {
                let address: IpAddr = address.parse().expect("an address");
                assert!(!address.to_canonical().is_loopback());
            }
            assert_eq!(Report::parse(&encode(&report)).ok(), Some(report));
        }
    }
}
