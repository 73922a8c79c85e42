//! What a path must be before it is opened or replaced.

use std::path::Path;

use super::error::{Result, bail};

/// Refuses a pipe, a socket or a device: opening one can wait for ever, and replacing one breaks
/// whatever uses it. A folder and a path with nothing at it are the caller's to judge.
pub fn refuse_special_file(path: &Path) -> Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        bail!(InvalidInput, "it is not a regular file, but a pipe, socket or device; name a file");
    }
    Ok(())
}

/// Refuses to take a server's address for the name of a file that does not exist.
pub fn refuse_address(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let has_port = text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.contains(std::path::is_separator) && port.parse::<u16>().is_ok()
    });
    let has_scheme = text.starts_with("unix:") || text.starts_with("grpc") && text.contains("://");
    if (has_port || has_scheme) && !path.exists() {
        bail!(
            InvalidInput,
            "it looks like a server's address, which needs `connect`; for a file of this name, \
             put ./ in front"
        );
    }
    Ok(())
}
