//! What is wrong in a config file, and where.

use std::fmt;

use serde::Serialize;

use super::Setting;

/// A mistake never holds the setting's value, which may be a token.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mistake {
    pub file: String,
    /// The line number, or 0 for the whole file.
    pub line: usize,
    /// Empty if the line has none that can safely be shown.
    pub key: String,
    pub problem: String,
}

impl Mistake {
    pub fn new(setting: &Setting, key: &str, problem: impl Into<String>) -> Self {
        Self {
            file: setting.file.display().to_string(),
            line: setting.line,
            key: key.into(),
            problem: problem.into(),
        }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if self.line > 0 {
            write!(f, ", line {}", self.line)?;
        }
        if !self.key.is_empty() {
            write!(f, ": {}", self.key)?;
        }
        write!(f, ": {}", self.problem)
    }
}

impl std::error::Error for Mistake {}
