//! kubelet's directory of static pods.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::Mutex;

use crate::host::blocking;
use crate::host::files;

const DISK_TIMEOUT: Duration = Duration::from_secs(20);

/// The lock keeps two upgrades from one staged file, and a hung disk from taking more than one thread.
pub struct Manifests(Arc<Mutex<PathBuf>>);

impl Manifests {
    pub fn new(directory: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(directory)))
    }

    /// Replaces `NAME.yaml`, which must exist.
    pub async fn replace(&self, name: String, content: String) -> Result<(), String> {
        let replacing = async {
            let directory = self.0.clone().lock_owned().await;
            let work = move || {
                replace(&directory, &name, content.as_bytes()).map_err(|cause| {
                    let advice = match cause.kind() {
                        io::ErrorKind::ReadOnlyFilesystem => {
                            "; under systemd, add the directory to the unit's ReadWritePaths"
                        }
                        _ => "",
                    };
                    let directory = directory.display();
                    format!("cannot replace {name}.yaml in {directory}: {cause}{advice}")
                })
            };
            blocking(work).await
        };
        let outcome = tokio::time::timeout(DISK_TIMEOUT, replacing).await;
        outcome.unwrap_or_else(|_| Err("the disk does not answer".into()))
    }
}

/// kubelet takes every file here for a manifest, but those whose names begin with a dot.
fn replace(directory: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if name.is_empty() || name.starts_with('.') || !name.bytes().all(plain) {
        return Err(io::Error::other("that is no name for a manifest"));
    }
    let manifest = directory.join(format!("{name}.yaml"));
    let staged = directory.join(format!(".{name}.new"));
    let old = fs::read(&manifest)?;
    // A repeated request must not cost the backup.
    if old != content {
        files::replace_through(&staged, &directory.join(format!(".{name}.bak")), &old)?;
    }
    files::replace_through(&staged, &manifest, content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_reaches_outside_the_directory_or_a_hidden_file() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("manifests");
        fs::create_dir_all(directory.join("sub")).unwrap();
        let outside = root.path().join("outside").display().to_string();
        for name in ["../outside", &outside, "sub/inner", ".hidden", "", ".."] {
            let file = directory.join(format!("{name}.yaml"));
            fs::write(&file, "old").unwrap();
            assert!(replace(&directory, name, b"new").is_err(), "{name}");
            assert_eq!(fs::read(file).unwrap(), b"old");
        }
    }
}
