//! The episodes before a dataset's first fault. A recording that was killed has lost only its last.

use engine::model::{Error, ErrorKind, Result};

use super::meta::MetaEpisode;

#[derive(Default)]
pub(super) struct Intact {
    pub episodes: Vec<MetaEpisode>,
    /// What keeps the next one from being read.
    pub fault: Option<Error>,
}

impl Intact {
    pub fn into_whole(self) -> Result<Vec<MetaEpisode>> {
        let count = self.episodes.len();
        self.fault.map_or(Ok(self.episodes), |cause| Err(after_episodes(count, cause)))
    }
}

/// Says how to take the `count` episodes that come before a fault.
pub(super) fn after_episodes(count: usize, cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::InvalidInput | ErrorKind::MissingFile if count > 0 => {
            cause.advise(&format!("--max-episodes {count} takes the episodes before it"))
        }
        _ => cause,
    }
}
