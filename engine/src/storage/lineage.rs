//! Which database a file is, and which backups are its own.

use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::store::records::{LineageRecord, RootRecord};

/// A run that is requeued from its backup gains an ancestor each time.
const MAX_ANCESTORS: usize = 64;

pub(super) fn place_of(path: &Path) -> u64 {
    xxh3_64(path.canonicalize().unwrap_or(path.into()).as_os_str().as_encoded_bytes())
}

impl RootRecord {
    /// A file of format 1 goes by its path, which a reader can work out without writing.
    pub(super) fn identify(&mut self, place: u64) {
        self.lineage.identity.get_or_insert(place);
    }

    /// Comes before a change, which makes a backup or any other copy a database of its own.
    pub(super) fn branch_if_copy(&mut self, here: u64, new_identity: u64) {
        let LineageRecord { identity, place, is_backup, ancestors, .. } = &mut self.lineage;
        if std::mem::take(is_backup) | (std::mem::replace(place, here) != here) {
            ancestors.extend(identity.replace(new_identity).map(|old| (old, self.next_series)));
            ancestors.drain(..ancestors.len().saturating_sub(MAX_ANCESTORS));
        }
    }

    /// Whether it is an unchanged backup of `other`, as that is or once was.
    pub(super) fn is_earlier_backup_of(&self, other: &Self) -> bool {
        let itself = other.lineage.identity.map(|identity| (identity, other.next_series));
        let mut history = other.lineage.ancestors.iter().chain(&itself);
        self.lineage.is_backup
            && history.any(|&(identity, next_series)| {
                self.lineage.identity == Some(identity) && self.next_series <= next_series
            })
    }
}
