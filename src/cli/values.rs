//! The config files' values that apply.

use crate::config::Setting;

/// Good lines, one for each key, in the order of their keys. A `BTreeMap` takes far more code.
#[derive(Clone, Default)]
pub struct Values(Vec<Setting>);

impl Values {
    pub fn all(&self) -> &[Setting] {
        &self.0
    }

    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.key == key)
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|setting| setting.key != key);
    }

    pub fn set(&mut self, setting: &Setting) {
        self.remove(&setting.key);
        let at = self.0.partition_point(|other| other.key < setting.key);
        self.0.insert(at, setting.clone());
    }
}
