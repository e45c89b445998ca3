//! `holdfast clock`.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::BoxError;
use crate::autonomy::last_server_time;
use crate::host::clock;
use crate::server::control;
use crate::store::{Store, Tier};

/// Returns what it did.
pub fn run(root: &Path) -> Result<String, BoxError> {
    let now = clock::now()?;
    if matches!(control::connect(root), Ok(Some(_))) {
        return Ok("The clock stays: it is stepped only before the agent starts.".into());
    }
    let floor = match Store::open_read_only(root, &[Tier::Boot]) {
        Ok(store) => tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()?
            .block_on(last_server_time(&store)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        Err(cause) => Err(format!(
            "cannot read the store in {}: {cause}",
            root.display()
        ))?,
    };
    let Some(floor) = floor else {
        return Ok("The clock stays: this node has not been online yet.".into());
    };
    let text =
        |seconds| humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    let online = format!("{}, when this node was last online", text(floor));
    // Read again, since a time server may have answered meanwhile.
    if clock::now()? >= floor {
        return Ok(format!("The clock stays: it is past {online}."));
    }
    clock::set(floor)?;
    Ok(format!("Stepped the clock from {} to {online}.", text(now)))
}
