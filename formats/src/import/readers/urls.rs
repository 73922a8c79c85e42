//! What the formats need of a source that is a URL.

use std::path::Path;

use super::{Kind, Location, dqn_replay, minari, rlds};
use crate::containers::{file_name, has_ending};
use crate::fetch::is_remote;

/// The folders that a reader may look into for the source at `key`, each with whether it needs the
/// folders in them too.
pub(crate) fn surroundings(key: &str) -> Vec<(String, bool)> {
    let (path, levels) = (Path::new(key), Vec::from_iter(key.split('/')));
    let above = |count: usize| levels[..levels.len().saturating_sub(count)].join("/");
    match &*file_name(path) {
        "info.json" => return vec![(above(2), true)],
        minari::METADATA | minari::HDF5_FILE | rlds::FEATURES | rlds::INFO => {
            return vec![(above(1), true)];
        }
        _ => {}
    }
    let has_companions = file_name(path).contains(".tfrecord")
        || has_ending(path, &[".h5", ".hdf5"])
        || dqn_replay::parse_name(path).is_some();
    let mut folders = Vec::from_iter(has_companions.then(|| above(1)));
    // These show whether it is only a part of a dataset.
    for (count, level) in (1..=super::find::DEEPEST_PART).zip(levels.iter().rev()) {
        if super::find::PART_FOLDERS.contains(level) {
            let meta = format!("{}/meta", above(count));
            folders.extend([above(count), meta.trim_start_matches('/').into()]);
        }
    }
    folders.into_iter().map(|folder| (folder, false)).collect()
}

/// How a file starts, by its ending, if it is on a server. Asking would take a request for each
/// file of a folder, of which a limit may need only the first few.
pub(super) fn presumed_head(path: &Path) -> Option<Vec<u8>> {
    let head: &[u8] = match () {
        () if has_ending(path, &[".npz", ".zarr.zip"]) => b"PK\x03\x04",
        () if has_ending(path, &[".h5", ".hdf5"]) => b"\x89HDF\r\n\x1a\n",
        () => return None,
    };
    is_remote(path).then(|| head.into())
}

impl Location {
    /// Whether it takes temporary disk while it is open.
    pub fn is_fetched_whole(&self) -> bool {
        is_remote(&self.path)
            && match self.kind {
                Kind::Hdf5 | Kind::Database => true,
                Kind::Minari => self.path.join(minari::HDF5_FILE).is_file(),
                _ => false,
            }
    }
}
