//! A TokenRequest, and its reply.

use serde::Deserialize;

use super::protobuf::wire::{MAGIC, raw_object, values};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenRequest {
    /// Empty for the API server's own audience.
    pub audiences: Vec<String>,
    /// `None` when the token is bound to nothing, or to another kind of object.
    pub pod: Option<BoundPod>,
    /// The kind, name and UID of whatever it is bound to, if anything.
    pub bound_to: Option<[String; 3]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoundPod {
    pub name: String,
    pub uid: String,
}

#[derive(Deserialize)]
struct Body {
    spec: Option<Spec>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    audiences: Option<Vec<String>>,
    bound_object_ref: Option<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: String,
    name: String,
    uid: String,
}

impl TokenRequest {
    /// Reads JSON or Kubernetes protobuf. `None` if the body is neither.
    pub fn parse(body: &[u8]) -> Option<TokenRequest> {
        let spec = match body.strip_prefix(MAGIC) {
            Some(envelope) => protobuf_spec(envelope)?,
            None => {
                let body: Body = serde_json::from_slice(body).ok()?;
                body.spec.unwrap_or_default()
            }
        };
        let bound = spec.bound_object_ref.filter(|bound| !bound.kind.is_empty());
        let bound_to = bound.map(|Reference { kind, name, uid }| [kind, name, uid]);
        let pod = bound_to.clone().filter(|[kind, ..]| kind == "Pod");
        Some(TokenRequest {
            audiences: spec.audiences.unwrap_or_default(),
            pod: pod.map(|[_, name, uid]| BoundPod { name, uid }),
            bound_to,
        })
    }
}

// Field numbers, from the generated.proto of authentication.k8s.io/v1.
const REQUEST_SPEC: u64 = 2;
const REQUEST_STATUS: u64 = 3;
const STATUS_TOKEN: u64 = 1;
const SPEC_AUDIENCES: u64 = 1;
const SPEC_BOUND_OBJECT: u64 = 3;
const REFERENCE_KIND: u64 = 1;
const REFERENCE_NAME: u64 = 3;
const REFERENCE_UID: u64 = 4;

fn protobuf_spec(envelope: &[u8]) -> Option<Spec> {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).ok();
    // To protobuf, the last string wins and the repeats of a message merge as if joined. Reading
    // it the same way means that we and the API server agree on which token was asked for.
    let request = raw_object(envelope)?;
    let spec = values(request, REQUEST_SPEC)?.concat();
    let bound = values(&spec, SPEC_BOUND_OBJECT)?.concat();
    let bound_text = |number| text(values(&bound, number)?.pop().unwrap_or_default());
    let audiences = values(&spec, SPEC_AUDIENCES)?.into_iter().map(text);
    Some(Spec {
        audiences: Some(audiences.collect::<Option<_>>()?),
        bound_object_ref: Some(Reference {
            kind: bound_text(REFERENCE_KIND)?,
            name: bound_text(REFERENCE_NAME)?,
            uid: bound_text(REFERENCE_UID)?,
        }),
    })
}

/// The token in the server's reply to a request, which is JSON or protobuf.
pub fn issued(reply: &super::body::Reply) -> Option<String> {
    let Some(envelope) = reply.body().strip_prefix(MAGIC) else {
        let reply: serde_json::Value = serde_json::from_slice(reply.body()).ok()?;
        return reply["status"]["token"].as_str().map(String::from);
    };
    let status = values(raw_object(envelope)?, REQUEST_STATUS)?.pop()?;
    String::from_utf8(values(status, STATUS_TOKEN)?.pop()?.into()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As sent by `kubectl create token` 1.34.
    const PROTOBUF: &[u8] = b"\
        k8s\x00\x0a(\x0a\x18authentication.k8s.io/v1\x12\x0cTokenRequest\x127\x0a\x10\x0a\x00\
        \x12\x00\x1a\x00\x22\x00*\x002\x008\x00B\x00\x12\x1d\x0a\x01a\x0a\x01b\x1a\x12\x0a\x03\
        Pod\x12\x02v1\x1a\x03web\x22\x02u1\x20\x90\x1c\x1a\x04\x0a\x00\x12\x00\x1a\x00\x22\x00";
    const JSON: &[u8] = br#"{"kind": "TokenRequest", "spec": {
        "audiences": ["a", "b"], "expirationSeconds": 3600,
        "boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": "web", "uid": "u1"}}}"#;

    #[test]
    fn json_and_protobuf_say_the_same() {
        let expected = Some(TokenRequest {
            audiences: vec!["a".into(), "b".into()],
            pod: Some(BoundPod {
                name: "web".into(),
                uid: "u1".into(),
            }),
            bound_to: Some(["Pod", "web", "u1"].map(String::from)),
        });
        assert_eq!(TokenRequest::parse(JSON), expected);
        assert_eq!(TokenRequest::parse(PROTOBUF), expected);
    }

    #[test]
    fn a_token_need_not_be_bound_to_a_pod() {
        for body in [
            &br#"{"spec": {"audiences": null, "boundObjectRef": null}}"#[..],
            br#"{"spec": {"boundObjectRef": {"kind": "Secret", "name": "s", "uid": "u"}}}"#,
            b"k8s\0\x12\x02\x12\x00",
        ] {
            let request = TokenRequest::parse(body).unwrap();
            assert!(request.pod.is_none() && request.audiences.is_empty());
        }
    }

    #[test]
    fn a_body_cut_short_is_never_read_as_another_request() {
        for body in [JSON, PROTOBUF] {
            let whole = TokenRequest::parse(body);
            for length in 0..body.len() {
                let read = TokenRequest::parse(&body[..length]);
                assert!(read.is_none() || read == whole, "{length} bytes: {read:?}");
            }
        }
    }

    #[test]
    fn damaged_bodies_are_read_or_refused_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let rounds = 20_000;
        let refused = (0..rounds).filter(|round| {
            let mut body = [JSON, PROTOBUF][round % 2].to_vec();
            let start = random.usize(..body.len());
            let end = body.len().min(start + random.usize(..4));
            let noise = vec![random.u8(..); random.usize(..12)];
            body.splice(start..end, noise);
            TokenRequest::parse(&body).is_none()
        });
        assert!((1..rounds).contains(&refused.count()));
    }
}
