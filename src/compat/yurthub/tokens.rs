//! Tells the tokens that yurthub makes up during an outage from real ones.

use crate::auth::{is_stand_in, jwt_parts};

/// Whether yurthub or this agent invented it offline. No server could accept it, and it is not to
/// leave the node.
pub fn is_made_up(token: &[u8]) -> bool {
    is_stand_in(token)
        || jwt_parts(token)
            .is_some_and(|[header, claims]| header["alg"] == "HS256" && claims["iss"] == "openyurt")
}

pub fn is_issued(token: &str) -> bool {
    jwt_parts(token.as_bytes()).is_some() && !is_made_up(token.as_bytes())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;

    use super::*;

    #[test]
    fn only_a_token_that_a_server_signed_counts_as_issued() {
        let jwt = |alg: &str, iss: &str| {
            let parts = [
                format!(r#"{{"alg":"{alg}"}}"#),
                format!(r#"{{"iss":"{iss}"}}"#),
            ];
            parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join(".") + ".c2ln"
        };
        for (token, issued, made_up) in [
            (jwt("RS256", "https://kubernetes.default.svc"), true, false),
            (jwt("RS256", "openyurt"), true, false),
            (jwt("HS256", "openyurt"), false, true),
            ("holdfast-offline-pass-abc".into(), false, true),
            ("holdfast-offline-placeholder".into(), false, false),
        ] {
            let found = (is_issued(&token), is_made_up(token.as_bytes()));
            assert_eq!(found, (issued, made_up), "{token}");
        }
    }
}
