//! What chooses a seeded suite's run, and turns its quick form into the long one.

use std::env;

pub fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |value| value.parse().expect(name))
}

pub fn seed() -> u64 {
    setting("HOLDFAST_SEED", 1) as u64
}
