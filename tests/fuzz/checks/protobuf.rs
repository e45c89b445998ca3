//! Responses in protobuf: any pieces give what the whole gives, and that is JSON or a doubt.

use serde::de::IgnoredAny;

use super::stream::piece_sizes;
use crate::api::protobuf::{Expected, TranscodeError, Transcoder};

/// All that is let out, and how it ends.
pub fn transcode(
    expected: Expected,
    input: &[u8],
    size: usize,
) -> (String, Result<(), TranscodeError>) {
    let (mut transcoder, mut json) = (Transcoder::new(expected), Vec::new());
    let mut end = input.chunks(size).try_for_each(|piece| {
        transcoder.push(piece);
        loop {
            match transcoder.pull()? {
                piece if piece.is_empty() => return Ok(()),
                piece => json.extend(piece),
            }
        }
    });
    end = end.and_then(|()| transcoder.finish().map(|last| json.extend(last)));
    (String::from_utf8(json).expect("JSON is UTF-8"), end)
}

pub fn response(input: &[u8]) {
    for expected in [Expected::Events, Expected::List, Expected::Object] {
        let [whole, bytes, pieces] =
            piece_sizes(input).map(|size| transcode(expected, input, size));
        assert_eq!(whole, bytes);
        assert_eq!(whole, pieces);
        let (json, end) = whole;
        if !matches!(expected, Expected::Events) {
            assert_eq!(json.matches('\n').count(), usize::from(end.is_ok()));
        }
        for line in json
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            serde_json::from_str::<IgnoredAny>(line).expect("a whole line is JSON");
            assert!(!line.contains(['<', '>', '&', '\u{2028}', '\u{2029}']));
        }
    }
}
