//! The quick form: every seed, and seeded mutations of them, with no guidance from coverage.

use std::path::Path;
use std::{fs, panic};

use fastrand::Rng;

#[path = "../../harness/settings.rs"]
mod settings;

/// Only plain words are taken, which spares reading libFuzzer's escapes.
const WORDS: &str = include_str!("../words.dict");

/// For each target. The other processors are emulated.
const MUTATIONS: usize = if cfg!(target_arch = "x86_64") {
    1500
} else {
    150
};

fn seeds(target: &str) -> Vec<Vec<u8>> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz/seeds");
    let entries = fs::read_dir(directory.join(target)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

/// Draws the same numbers on 32 bits as on 64.
fn below(rng: &mut Rng, end: usize) -> usize {
    rng.u32(..end as u32) as usize
}

fn mutate(input: &mut Vec<u8>, other: &[u8], words: &[&str], rng: &mut Rng) {
    let mut span = |of: &[u8]| {
        let start = below(rng, of.len() + 1);
        let longest = 1 << rng.u8(..7);
        start..of.len().min(start + below(rng, longest + 1))
    };
    let (here, there) = (span(input), span(other));
    let (gone, new) = match rng.u8(..6) {
        0 => (here, Vec::new()),
        1 => (here, other[there].to_vec()),
        2 => (here.start..here.start, input[here].repeat(below(rng, 40))),
        3 => (here.start..here.end.min(here.start + 1), vec![rng.u8(..)]),
        4 => (here, words[below(rng, words.len())].into()),
        _ => (
            here.start..here.start,
            words[below(rng, words.len())].into(),
        ),
    };
    input.splice(gone, new);
}

#[test]
fn parsers_hold_for_their_seeds_and_mutations_of_them() {
    let seed = settings::seed();
    let words = WORDS.lines().filter(|line| !line.contains(['\\', '#']));
    let words: Vec<_> = words.map(|line| line.trim_matches('"')).collect();
    for (target, _) in super::TARGETS {
        let (seeds, mut rng) = (seeds(target), Rng::with_seed(seed));
        for case in 0..seeds.len() + settings::setting("HOLDFAST_MUTATIONS", MUTATIONS) {
            let mut input = seeds[case % seeds.len()].clone();
            for _ in 0..rng.u8(1..4) * u8::from(case >= seeds.len()) {
                let other = &seeds[below(&mut rng, seeds.len())];
                mutate(&mut input, other, &words, &mut rng);
            }
            assert!(
                panic::catch_unwind(|| super::run(target, &input)).is_ok(),
                "seed {seed}, target {target}, case {case}: {}",
                input.escape_ascii()
            );
        }
    }
}

/// libFuzzer's inputs are too short to fill a stack.
#[test]
fn no_nesting_overflows_the_stack() {
    let [arrays, objects] = [("[", "]"), (r#"{"a":"#, "}")]
        .map(|(open, close)| format!("{}0{}", open.repeat(30_000), close.repeat(30_000)));
    let pod = r#""kind":"Pod","apiVersion":"v1","metadata":{"name":"web","namespace":"default"}"#;
    for deep in [arrays, objects] {
        for (target, input) in [
            ("stream", format!(r#"{{"items":[{{"a":{deep}}}]}}"#)),
            (
                "stream",
                format!("{{\"type\":\"ERROR\",\"object\":{{\"a\":{deep}}}}}\n"),
            ),
            ("body", format!(r#"{{{pod},"spec":{{"a":{deep}}}}}"#)),
            ("body", format!("[{deep},{deep}]")),
            ("config", format!("clusters: {deep}")),
            ("credentials", format!(r#"{{"status":{deep}}}"#)),
            ("node", format!(r#"{{{pod},"spec":{deep}}}"#)),
        ] {
            super::run(target, input.as_bytes());
        }
    }
}
