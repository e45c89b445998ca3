//! A request as lines: method, target, `Accept`, two label selectors, a field selector, an object.

use hyper::Request;

use crate::api::media_type::MediaType;
use crate::api::path::{Path, Resource};
use crate::api::request::{Collection, RequestInfo, Selection};
use crate::api::selector::Selector;

fn lines(text: &str) -> [&str; 7] {
    let mut lines = text.split('\n');
    std::array::from_fn(|_| lines.next().unwrap_or_default())
}

fn parse(method: &str, target: &str, accept: &str) -> Option<RequestInfo> {
    let request = Request::builder().method(method).uri(target);
    let request = request.header("accept", accept).body(()).ok()?;
    Some(RequestInfo::parse(&request.into_parts().0))
}

fn collection(call: RequestInfo) -> Option<Collection> {
    match call {
        RequestInfo::List(list) => Some(list.collection),
        RequestInfo::Watch(watch) => Some(watch.collection),
        _ => None,
    }
}

/// As Go's `url.QueryUnescape`, which fails on a broken escape and keeps any bytes.
fn unescape(text: &str) -> Option<Vec<u8>> {
    let (mut bytes, mut plain) = (text.bytes(), Vec::new());
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        plain.push(match byte {
            b'%' => (digit()? * 16 + digit()?) as u8,
            b'+' => b' ',
            _ => byte,
        });
    }
    Some(plain)
}

/// The first value that Go keeps.
fn parameter(query: &str, wanted: &str) -> Option<Vec<u8>> {
    let mut pairs = query.split('&').filter(|pair| !pair.contains(';'));
    pairs.find_map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        unescape(value).filter(|_| unescape(name).as_deref() == Some(wanted.as_bytes()))
    })
}

fn query(selection: &Selection) -> String {
    form_urlencoded::Serializer::new(String::new())
        .append_pair("labelSelector", &selection.labels)
        .append_pair("fieldSelector", &selection.fields)
        .finish()
}

pub fn call(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [method, target, accept, ..] = lines(&text);
    for list in [false, true] {
        for media_type in MediaType::accepted(accept, list) {
            assert_eq!(
                MediaType::accepted(&media_type.accept_header(list), list),
                [media_type]
            );
        }
    }
    let Ok(uri) = target.parse::<hyper::Uri>() else {
        return;
    };
    let path = Path::parse(uri.path());
    assert!(path == Path::Other || unescape(uri.path()).is_some());
    if let Path::Resource(found) = &path
        && found.subresource.is_empty()
    {
        let again = found.resource.path(&found.namespace, &found.name);
        assert_eq!(Path::parse(&again), path);
    }
    let Some(asked) = parse(method, target, accept).and_then(collection) else {
        return;
    };
    let labels = parameter(uri.query().unwrap_or_default(), "labelSelector");
    assert_eq!(
        asked.selection.labels.as_bytes(),
        labels.unwrap_or_default()
    );

    // What a reflector then asks the server is the same question.
    if matches!(path, Path::Resource(_)) && target.len() < 4096 {
        let path = asked.resource.path(&asked.selection.namespace, "");
        let target = format!("{path}?{}&{}", query(&asked.selection), asked.extra);
        let again = parse("GET", &target, "").and_then(collection);
        assert_eq!(
            again.map(|again| (again.resource, again.selection, again.extra)),
            Some((asked.resource, asked.selection, asked.extra))
        );
    }
}

pub fn selectors(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [.., first, second, fields, object] = lines(&text);
    let selection = |labels: &str, fields: &str| Selection {
        namespace: String::new(),
        labels: labels.into(),
        fields: fields.into(),
    };
    let holds = |labels: &str, fields: &str| {
        let selector = Selector::parse(&Resource::services(), &selection(labels, fields))?;
        Some(selector.matches("default/web", object.as_bytes()))
    };
    if let (Some(one), Some(other)) = (holds(first, ""), holds(second, ""))
        && !first.is_empty()
        && !second.is_empty()
    {
        assert_eq!(holds(&format!("{first},{second}"), ""), Some(one && other));
    }
    for (yes, no) in [("=", "!="), (" in ", " notin ")] {
        let both = [yes, no].map(|operator| holds(&format!("app{operator}{second}"), ""));
        if let [Some(met), opposite] = both
            && !second.contains([',', '='])
        {
            assert_eq!(opposite, Some(!met));
        }
    }
    // The one spelling that views go by selects what the client's did.
    let target = format!("/api/v1/services?{}", query(&selection("", fields)));
    if let Some(asked) = parse("GET", &target, "").and_then(collection) {
        assert_eq!(holds("", &asked.selection.fields), holds("", fields));
    }
}
