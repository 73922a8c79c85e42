//! What every kind of server is asked for.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use engine::model::error;

use super::failure::Fetched;

/// Each takes some memory, and an entry in the temporary folder.
const MAX_FILES: usize = 4_000_000;

/// A file, as it was listed.
pub(super) struct Entry {
    /// From the root of its repository, bucket or site.
    pub key: String,
    pub size: u64,
    /// It changes whenever the content does.
    pub version: String,
    /// What makes the version that of this file alone, unless it is a hash of the content.
    pub scope: String,
}

/// A service, and the files at a source's URL.
pub(super) type Found = (Arc<dyn Service>, Vec<Entry>);

#[async_trait]
pub(super) trait Service: Send + Sync {
    /// The files in a folder, and if `is_deep` those under it.
    async fn list(&self, folder: &str, is_deep: bool) -> Fetched<Vec<Entry>>;

    /// Fails if the file is no longer the one that was listed.
    async fn read(&self, file: &Entry, range: Range<u64>) -> Fetched<Bytes>;
}

pub(super) fn check_file_count(count: usize) -> Fetched<()> {
    let error = || error!(InvalidInput, "it has over {MAX_FILES} files; name a folder within it");
    if count > MAX_FILES { Err(error().into()) } else { Ok(()) }
}

/// A variable of the environment, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub(super) fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
