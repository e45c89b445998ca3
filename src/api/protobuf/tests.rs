use std::io::Write;

use bytes::Bytes;
use hyper::header::CONTENT_ENCODING;

use super::json::write_struct;
use super::schema::KINDS;
use super::text::{write_compact, write_string};
use super::*;
use crate::fuzz::protobuf::transcode;

/// A response of kube-apiserver 1.34 in both encodings.
macro_rules! recorded {
    ($expected:ident, $name:literal) => {
        (
            Expected::$expected,
            include_bytes!(concat!("../../../tests/fuzz/seeds/protobuf/", $name)),
            include_str!(concat!("recorded/", $name, ".json")),
        )
    };
}

type Recorded = (Expected, &'static [u8], &'static str);

const PAGE: Recorded = recorded!(List, "list-page");
const SLICES: Recorded = recorded!(Events, "watch-slices");
const RECORDED: [Recorded; 7] = [
    PAGE,
    SLICES,
    recorded!(List, "list-empty"),
    recorded!(Events, "watch-bookmark"),
    recorded!(Events, "watch-expired"),
    recorded!(Object, "status-continue"),
    recorded!(Object, "status-too-large"),
];

#[test]
fn a_response_in_any_pieces_becomes_the_servers_json() {
    for (expected, protobuf, json) in RECORDED {
        for size in (1..40).chain([usize::MAX]) {
            assert_eq!(transcode(expected, protobuf, size), (json.into(), Ok(())));
        }
    }
}

#[test]
fn a_response_cut_short_never_passes_for_another() {
    for (expected, protobuf, json) in RECORDED {
        let mut clean_ends = 0;
        for length in 1..protobuf.len() {
            let (start, end) = transcode(expected, &protobuf[..length], usize::MAX);
            assert!(json.starts_with(&start), "{length} bytes: {start}");
            match expected {
                Expected::Events => clean_ends += usize::from(start.ends_with('\n')),
                _ => assert!(end.is_err() || start == json, "{length} bytes: {start}"),
            }
        }
        assert_eq!(clean_ends, json.lines().count() - 1);
    }
}

#[test]
fn all_before_an_unknown_field_is_let_out_and_nothing_of_its_object() {
    for ((expected, protobuf, json), next) in [(SLICES, r#""DELETED""#), (PAGE, r#",{"metadata""#)]
    {
        let mut protobuf = protobuf.to_vec();
        // The last `managedFields` becomes field 18.
        let at = memchr::memmem::rfind(&protobuf, b"\x8a\x01").unwrap();
        protobuf[at] += 8;
        let before = json[..json.rfind(next).unwrap()].into();
        let doubt = Err(TranscodeError::Unknown("metadata", 18));
        assert_eq!(transcode(expected, &protobuf, usize::MAX), (before, doubt));
    }
}

#[test]
fn what_the_server_would_not_write_is_doubted() {
    use TranscodeError::{Unexpected, Unknown};
    let of_metadata = |metadata: &[u8]| {
        let service = [
            b"\x0a",
            &[metadata.len() as u8][..],
            metadata,
            b"\x12\0\x1a\x02\x0a\0",
        ];
        write_struct(&mut Vec::new(), "Service", KINDS[0].2, &service.concat())
    };
    assert_eq!(of_metadata(b"\x0a\x01a"), Ok(()));
    for (metadata, doubt) in [
        (&b"\x7a\0"[..], Unknown("metadata", 15)),
        (b"\xc0\x3e\0", Unknown("metadata", 1000)),
        (b"\x42\x02\x18\0", Unknown("creationTimestamp", 3)),
        // Twice, out of order, and of another type.
        (b"\x0a\x01a\x0a\x01b", Unexpected("metadata")),
        (b"\x1a\x01a\x0a\x01b", Unexpected("metadata")),
        (b"\x08\x01", Unexpected("name")),
        (b"\x5a\x03\x0a\x01b\x5a\x03\x0a\x01a", Unexpected("labels")),
        (b"\x42\x02\x10\x01", Unexpected("creationTimestamp")),
        (b"\x6a\0", Unexpected("apiVersion")),
        (b"\x8a\x01\x06\x3a\x04\x0a\x02}{", Unexpected("fieldsV1")),
    ] {
        assert_eq!(of_metadata(metadata), Err(doubt), "{metadata:x?}");
    }
    // A line of JSON would be an event of two gigabytes.
    let (_, end) = transcode(Expected::Events, SLICES.2.as_bytes(), 1);
    assert_eq!(end, Err(Unexpected("size")));
}

#[test]
fn text_is_escaped_as_go_does_it() {
    let mut out = Vec::new();
    write_string(&mut out, b"\x01\x7f/\xe2\x80\xa8\xe2\x80!\xff\xc3\xa9");
    write_compact(&mut out, "{ \"a \\\" <\\\\\" :\n[1, \"\u{2029}\"] }");
    let expected = "\"\\u0001\x7f/\\u2028\\ufffd\\ufffd!\\ufffdé\"";
    let expected = [expected, r#"{"a \" \u003c\\":[1,"\u2029"]}"#].concat();
    assert_eq!(String::from_utf8(out).unwrap(), expected);
}

/// The pieces of a response that arrives in these.
async fn adapted(head: hyper::http::response::Builder, pieces: Vec<Bytes>) -> Vec<Bytes> {
    let frames = futures_util::stream::iter(pieces.into_iter().map(Frame::data).map(Ok));
    let response = head.extension(7).body(Body::new(StreamBody::new(frames)));
    let (head, mut content) = Content::of(as_json(response.unwrap()));
    assert_eq!(head.headers()[CONTENT_TYPE], JSON);
    assert_eq!(head.extensions().get(), Some(&7));
    let mut pieces = Vec::new();
    while let Some(piece) = content.next().await.unwrap() {
        pieces.push(piece);
    }
    pieces
}

#[tokio::test]
async fn a_body_shows_progress_and_comes_in_small_pieces() {
    let watch = || Response::builder().header(CONTENT_TYPE, format!("{PROTOBUF};stream=watch"));
    let (_, protobuf, json) = SLICES;
    let bytes = protobuf.chunks(1).map(Bytes::from_static);
    let pieces = adapted(watch(), bytes.collect()).await;
    assert!(pieces.len() >= protobuf.len());
    assert_eq!(pieces.concat(), json.as_bytes());

    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&protobuf.repeat(300)).unwrap();
    let gzipped = vec![gzip.finish().unwrap().into()];
    let pieces = adapted(watch().header(CONTENT_ENCODING, "gzip"), gzipped).await;
    assert!(pieces.iter().all(|piece| piece.len() < 40 << 10));
    assert!(pieces.concat() == json.repeat(300).as_bytes());
}

#[tokio::test]
async fn a_refusal_comes_as_json() {
    let (_, protobuf, json): Recorded = recorded!(Object, "status-continue");
    let head = Response::builder()
        .status(410)
        .header(CONTENT_TYPE, PROTOBUF);
    let pieces = adapted(head, vec![protobuf.into()]).await;
    assert_eq!(pieces.concat(), json.as_bytes());
}
