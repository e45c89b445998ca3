//! A file of yurthub's cache.

use serde_json::Value;

use super::super::kinds::PODS;
use super::check;
use crate::fuzz::Check;

impl Check {
    pub fn cache(input: &[u8]) {
        let whole = |json: &[u8]| check(json.into(), PODS, "default/web".into());
        let Some(cached) = whole(input) else {
            return;
        };
        assert!(cached.json.trim_ascii().starts_with(b"{") && !cached.json.contains(&b'\n'));
        let read = |json: &[u8]| serde_json::from_slice::<Value>(json).ok();
        assert_eq!(read(&cached.json), read(input));
        let torn = crc32fast::hash(input) as usize % input.trim_ascii_end().len();
        assert!(whole(&input[..torn]).is_none());
    }
}
