//! What a token says of itself. Only the API server can tell whether that is true.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

/// The header and the claims, if it is a JWT.
pub fn parts(token: &[u8]) -> Option<[Value; 2]> {
    let mut parts = token.split(|&byte| byte == b'.');
    let mut part = || serde_json::from_slice(&URL_SAFE_NO_PAD.decode(parts.next()?).ok()?).ok();
    Some([part()?, part()?])
}

/// In seconds since 1970.
pub fn expiry(token: &[u8]) -> Option<u64> {
    let [_, claims] = parts(token)?;
    claims["exp"].as_u64()
}

/// The UID of the pod that a service account's token is bound to.
pub fn pod_uid(token: &[u8]) -> Option<String> {
    let [_, claims] = parts(token)?;
    Some(claims["kubernetes.io"]["pod"]["uid"].as_str()?.into())
}
