//! What a review asks, from the body of its request.

use serde_json::Value;

use super::protobuf::wire::{self, MAGIC, raw_object, values};

/// The one key in a user's `extra` that changes with each token. An authorizer may decide by the others.
const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

// Field numbers, from the generated.proto of the reviews' groups.
const REVIEW_SPEC: u64 = 2;
const SPEC_TOKEN: u64 = 1;
const SPEC_EXTRA: u64 = 5;
const ENTRY_KEY: u64 = 1;

pub struct Review {
    /// Equal for two reviews of one resource that ask the same, in the same encoding.
    pub question: Vec<u8>,
    /// Of a TokenReview.
    pub token: Option<String>,
    /// To be sent back, if it came as JSON.
    pub spec: Option<Value>,
}

impl Review {
    /// Reads JSON or Kubernetes protobuf. `None` if the body is neither.
    pub fn parse(plural: &str, body: &[u8]) -> Option<Self> {
        let mut review = match body.strip_prefix(MAGIC) {
            Some(envelope) => Self::of_protobuf(envelope)?,
            None => Self::of_json(body)?,
        };
        review.token.take_if(|_| plural != "tokenreviews");
        Some(review)
    }

    fn of_json(body: &[u8]) -> Option<Self> {
        let mut review: Value = serde_json::from_slice(body).ok()?;
        let spec = review.as_object_mut()?.remove("spec");
        let mut asked = spec.clone().unwrap_or_default();
        if let Some(Value::Object(extra)) = asked.get_mut("extra") {
            extra.remove(CREDENTIAL_ID);
        }
        Some(Self {
            question: asked.to_string().into(),
            token: asked["token"].as_str().map(String::from),
            spec,
        })
    }

    fn of_protobuf(envelope: &[u8]) -> Option<Self> {
        let spec = values(raw_object(envelope)?, REVIEW_SPEC)?.concat();
        let (mut question, mut rest) = (MAGIC.to_vec(), &spec[..]);
        while !rest.is_empty() {
            let start = rest;
            let is_credential_id = match wire::field(&mut rest)? {
                (SPEC_EXTRA, wire::Value::Delimited(entry)) => {
                    values(entry, ENTRY_KEY)? == [CREDENTIAL_ID.as_bytes()]
                }
                _ => false,
            };
            if !is_credential_id {
                question.extend_from_slice(&start[..start.len() - rest.len()]);
            }
        }
        let token = values(&spec, SPEC_TOKEN)?.pop();
        Some(Self {
            question,
            token: token.and_then(|token| String::from_utf8(token.into()).ok()),
            spec: None,
        })
    }
}
