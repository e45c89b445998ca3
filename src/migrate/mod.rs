//! yurthub's cache, read once.

use std::path::PathBuf;

pub struct Settings {
    pub cache: PathBuf,
    #[expect(dead_code, reason = "nothing reads the cache yet")]
    pub kubelet_root: PathBuf,
}
