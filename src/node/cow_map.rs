//! A map whose copies share what they have in common. So it is cheap to keep an old copy, to change
//! one entry, and to find the entries in which two copies differ. Pure.
//!
//! The imbl crate has such a map, but its licence, the MPL, is not among those that we link.

use std::sync::Arc;

const FANOUT: usize = 32;

type Level<T> = Arc<[T; FANOUT]>;
type Leaf<V> = Arc<Vec<(Arc<str>, V)>>;

#[derive(Clone, Debug)]
pub struct CowMap<V> {
    root: Level<Level<Leaf<V>>>,
    len: usize,
}

impl<V> Default for CowMap<V> {
    fn default() -> Self {
        fn level<T: Clone>(child: T) -> Level<T> {
            Arc::new(std::array::from_fn(|_| child.clone()))
        }
        let root = level(level(Leaf::default()));
        Self { root, len: 0 }
    }
}

impl<V: Clone + PartialEq> CowMap<V> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, key: &str) -> Option<&V> {
        let (branch, leaf) = path(key);
        let mut entries = self.root[branch][leaf].iter();
        entries.find(|entry| *entry.0 == *key).map(|entry| &entry.1)
    }

    /// `None` removes the entry.
    pub fn set(&mut self, key: &str, value: Option<V>) {
        if self.get(key) != value.as_ref() {
            let (branch, leaf) = path(key);
            let branch = Arc::make_mut(&mut Arc::make_mut(&mut self.root)[branch]);
            let entries = Arc::make_mut(&mut branch[leaf]);
            self.len -= entries.len();
            entries.retain(|entry| *entry.0 != *key);
            entries.extend(value.map(|value| (key.into(), value)));
            self.len += entries.len();
        }
    }

    /// The keys that only one of the two has, or whose values differ.
    pub fn diff(&self, other: &Self) -> Vec<String> {
        let mut keys = Vec::new();
        for (ours, theirs) in unshared(&self.root, &other.root) {
            for (ours, theirs) in unshared(ours, theirs) {
                let changed = ours.iter().filter(|entry| !theirs.contains(entry));
                let added = theirs.iter().filter(|entry| self.get(&entry.0).is_none());
                keys.extend(changed.chain(added).map(|entry| entry.0.to_string()));
            }
        }
        keys
    }
}

impl<V: Clone + PartialEq> PartialEq for CowMap<V> {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && self.diff(other).is_empty()
    }
}

fn path(key: &str) -> (usize, usize) {
    let hash = crc32fast::hash(key.as_bytes()) as usize;
    (hash % FANOUT, hash / FANOUT % FANOUT)
}

fn unshared<'a, T>(
    ours: &'a Level<Arc<T>>,
    theirs: &'a Level<Arc<T>>,
) -> impl Iterator<Item = (&'a Arc<T>, &'a Arc<T>)> {
    std::iter::zip(&**ours, &**theirs).filter(|(ours, theirs)| !Arc::ptr_eq(ours, theirs))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn an_old_copy_keeps_its_entries_and_differs_in_exactly_the_changed_keys() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (CowMap::default(), BTreeMap::new());
        for _ in 0..100 {
            let (old, old_model) = (map.clone(), model.clone());
            for _ in 0..random.u8(..100) {
                let key = random.u16(..3000).to_string();
                let value = random.u8(..3).checked_sub(1);
                map.set(&key, value);
                model.insert(key, value);
            }
            let before = |key: &String| old_model.get(key).copied().flatten();
            assert!(model.keys().all(|key| old.get(key).copied() == before(key)));
            let mut found = map.diff(&old);
            found.sort();
            let changed = model.keys().filter(|key| model[*key] != before(key));
            assert_eq!(found, Vec::from_iter(changed.cloned()));
            assert_eq!(map.len, model.values().flatten().count());
        }
    }
}
