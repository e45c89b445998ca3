//! Takes credentials out of text that leaves the box. The agent logs none, but an Event may quote a
//! probe's output, and a URL may have a password in it.

pub const HIDDEN: &str = "<hidden>";

/// Hides JSON web tokens, bootstrap tokens, whatever follows `Bearer` or `Basic`, the users of URLs, and PEM.
pub fn redact(text: &str) -> String {
    let is_of_token = |c: char| c.is_ascii_alphanumeric() || "-_.+/".contains(c);
    let mut out = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        let (line, pem) = line.split_at(line.find("-----BEGIN").unwrap_or(line.len()));
        for piece in without_users(line).split_inclusive(|c| !is_of_token(c)) {
            let word = piece.trim_end_matches(|c| !is_of_token(c));
            let follows_scheme = ["Bearer ", "bearer ", "Basic "]
                .iter()
                .any(|it| out.ends_with(it));
            let is_secret = follows_scheme
                || word.contains("eyJ")
                || is_bootstrap_token(word.trim_end_matches('.'));
            out.extend([if is_secret { HIDDEN } else { word }, &piece[word.len()..]]);
        }
        if !pem.is_empty() {
            out.extend([HIDDEN, "\n"]);
        }
    }
    out
}

fn is_bootstrap_token(word: &str) -> bool {
    let is_part = |part: &str, length| {
        part.len() == length
            && part
                .bytes()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
    };
    word.split_once('.')
        .is_some_and(|(id, secret)| is_part(id, 6) && is_part(secret, 16))
}

fn without_users(line: &str) -> String {
    let mut parts = line.split("://");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |line, rest| {
        let authority = rest.split(['/', ' ']).next().unwrap_or_default();
        match authority.rfind('@') {
            Some(at) => format!("{line}://{HIDDEN}{}", &rest[at..]),
            None => format!("{line}://{rest}"),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_the_rest_stays() {
        for (text, expected) in [
            (
                "pod a/b: é at https://a.test/x@y\n",
                "pod a/b: é at https://a.test/x@y\n",
            ),
            (
                "via http://user:p@ss@proxy:3128/, then",
                "via http://<hidden>@proxy:3128/, then",
            ),
            ("token=eyJhbGc.eyJzdWI.c2ln-_, next", "token=<hidden>, next"),
            ("\"abcdef.0123456789abcdef\"", "\"<hidden>\""),
            (
                "Authorization: Bearer opaque\n",
                "Authorization: Bearer <hidden>\n",
            ),
            (
                "key -----BEGIN EC PRIVATE KEY-----\\nMHc\nnext\n",
                "key <hidden>\nnext\n",
            ),
        ] {
            assert_eq!(redact(text), expected);
        }
    }
}
