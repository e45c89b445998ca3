//! Digests of the labels that a view's objects have. Most changes leave the labels alone, and then
//! the object that they replace need not be read.

use std::collections::HashMap;
use std::hash::BuildHasher;

/// They take 300 kB. Further objects are read.
const MAX_OBJECTS: usize = 28_000;

/// Two keys may share an entry, which then fits only the one that was noted last.
#[derive(Default)]
pub struct LabelDigests(HashMap<u32, u32>);

impl LabelDigests {
    /// Takes note of an object's new labels, or with none that it is gone. Returns whether they are
    /// known to be what it had.
    pub fn note(&mut self, key: &str, digest: Option<u64>) -> bool {
        let hash = self.0.hasher().hash_one(key);
        let before = self.0.remove(&(hash as u32));
        let Some(now) = digest.map(|digest| ((hash ^ digest) >> 32) as u32) else {
            return false;
        };
        if self.0.len() < MAX_OBJECTS {
            self.0.insert(hash as u32, now);
        }
        before == Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_called_unchanged_only_if_they_are_and_mostly_when_they_are() {
        let mut random = fastrand::Rng::with_seed(1);
        let choices = [None, Some(random.u64(..)), Some(random.u64(..))];
        let (mut labels, mut truth) = (LabelDigests::default(), HashMap::new());
        let (mut unchanged, mut known) = (0, 0);
        for _ in 0..200_000 {
            let (key, digest) = (random.u32(..50_000), choices[random.usize(..3)]);
            let same = truth.insert(key, digest) == Some(digest) && digest.is_some();
            let said = labels.note(&key.to_string(), digest);
            assert!(same || !said);
            (unchanged, known) = (unchanged + u32::from(same), known + u32::from(said));
            assert!(labels.0.len() <= MAX_OBJECTS);
        }
        assert!(known > unchanged / 2, "{known} of {unchanged}");
    }
}
