//! What the operator writes: config files, kubeconfigs, names and quantities.

mod configuration;
mod file;
pub mod flag_values;
mod kubeconfig;
mod kubelet;
mod last_good;
mod mistake;
mod names;
mod units;
mod yaml;

pub use configuration::{Configuration, Validation};
pub use file::{Setting, read_settings};
pub use kubeconfig::{CredentialError, Kubeconfig, Plugin};
pub use kubelet::KubeletConfig;
pub use last_good::LastGood;
pub use mistake::Mistake;
pub use names::{namespace_name, node_name};
pub use units::parse_size;

/// UTF-8, or the UTF-16 that PowerShell's `>` writes, without its byte order mark.
fn decode_text(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
