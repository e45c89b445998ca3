//! What must hold for any input to each parser. libFuzzer and the unit tests share these.
//!
//! They are compiled into the library only for those two. The checks of a private parser are a
//! child module of its file, and are reached from here as functions of [`Check`].

mod body;
mod heap;
pub mod protobuf;
#[cfg(test)]
mod quick;
mod request;
mod stream;
mod values;

pub struct Check;

type Checks = &'static [fn(&[u8])];

/// Each has a file in `targets` and a directory in `seeds`.
const TARGETS: [(&str, Checks); 8] = [
    ("request", &[request::call, request::selectors]),
    ("stream", &[stream::list, stream::watch]),
    ("site", &[Check::messages]),
    ("protobuf", &[protobuf::response]),
    (
        "body",
        &[body::object, body::patch, body::token, body::written],
    ),
    (
        "config",
        &[Check::settings, Check::kubeconfig, values::values],
    ),
    (
        "credentials",
        &[Check::pem, Check::der, Check::plugin, Check::join],
    ),
    (
        "node",
        &[Check::codec, Check::peer, Check::interface, Check::cache],
    ),
];

/// Panics if a parser does, gives a wrong result, or takes memory out of proportion to its input.
pub fn run(target: &str, input: &[u8]) {
    let found = TARGETS.iter().find(|(name, _)| *name == target);
    for check in found.expect("a target of that name").1 {
        let peak = heap::peak_of(|| check(input));
        // The costliest is a tree of tiny maps.
        let allowed = (8 << 20) + 1024 * input.len();
        assert!(peak <= allowed, "{} bytes took {peak}", input.len());
    }
}
