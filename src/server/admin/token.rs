//! `/v1/token`, by which a node that is locked out is given a way back in.

use std::collections::HashMap;

use hyper::body::Incoming;
use hyper::{Response, StatusCode};

use super::{Admin, guard};
use crate::api::body::Body;
use crate::compat::yurthub::reply::{Refusal, text};

impl Admin {
    pub(super) async fn take_token(&self, body: Incoming) -> Result<Response<Body>, Refusal> {
        let fields = serde_json::from_slice(&guard::small_body(body).await?);
        // serde's own message may quote the token.
        let fields: HashMap<String, String> = fields.map_err(|_| {
            Refusal::bad_request(r#"could not decode tokens, send JSON like {"jointoken":"TOKEN"}"#)
        })?;
        let token = fields.get("jointoken").filter(|token| !token.is_empty());
        let token = token.ok_or_else(|| Refusal::bad_request("no join token is set"))?;
        let failed = |cause| Refusal::failed(format!("could not update bootstrap token, {cause}"));
        self.certificates.take_token(token).await.map_err(failed)?;
        Ok(text(StatusCode::OK, "update bootstrap token successfully"))
    }
}
