//! Copying one commit into another file, blob by blob, while work goes on.

use std::path::Path;

use super::checkpoints::find;
use super::commit::Commit;
use super::draft::Draft;
use super::lineage::place_of;

use super::store::Store;
use super::store::records::{CheckpointRecord, LineageRecord, RootRecord, TableRecord};
use crate::model::{Context, ErrorKind, Result, bail};

impl Commit<'_> {
    /// Copies the file at `path` to `target`; with `only`, as it was at that checkpoint.
    pub fn back_up(
        mut self,
        (path, target): (&Path, &Path),
        only: Option<&str>,
        overwrite: bool,
        report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        self.root.identify(place_of(path));
        let earlier = (!overwrite).then(|| earlier_backup(target, &self.root)).transpose();
        // Blanking rows changes blobs under their keys.
        let originals_scrub = self.snapshot.last_scrub();
        let earlier = earlier.at(|| target.display())?.flatten();
        let is_earlier = earlier.is_some_and(|earlier| earlier.originals_scrub == originals_scrub);
        // Another name for the file may be someone's way to keep that backup.
        #[cfg(unix)]
        let is_earlier =
            is_earlier && std::os::unix::fs::MetadataExt::nlink(&target.metadata()?) == 1;
        let mut checkpoints = self.checkpoint_records().at(|| path.display())?;
        if only.is_some() {
            let position = find(&checkpoints, only).at(|| path.display())?;
            checkpoints = vec![checkpoints.swap_remove(position)];
            self.root.go_back_to(self.root.checkpoints[position], &checkpoints[0]);
        }
        let mut draft =
            Draft::new(path, target, is_earlier && only.is_none()).at(|| target.display())?;
        draft.lineage =
            LineageRecord { is_backup: true, originals_scrub, ..self.root.lineage.clone() };
        draft.publish(self, &checkpoints, report)
    }
}

impl RootRecord {
    pub(super) fn go_back_to(&mut self, series: u64, checkpoint: &CheckpointRecord) {
        let is_own = checkpoint.run_state.is_some() || checkpoint.resume_point == Some(series);
        (self.checkpoints, self.resume_point) = (vec![series], is_own.then_some(series));
        // As with a restore, a source that has moved is looked for where it is now.
        let tables = checkpoint.tables.iter().zip(std::mem::take(&mut self.tables));
        let moved = tables.map(|(then, now)| TableRecord {
            source: then.source.clone().map(|earlier| now.source.unwrap_or(earlier)),
            ..then.clone()
        });
        self.tables = moved.collect();
    }
}

/// The lineage of the earlier backup at `target`, if there is a file. It looks through a reader,
/// since a writer would upgrade one that may have to stay.
fn earlier_backup(target: &Path, original: &RootRecord) -> Result<Option<LineageRecord>> {
    if !target.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
        return Ok(None);
    }
    match Store::open_reader(target).and_then(|store| store.snapshot()?.root()) {
        Ok(found) if found.is_earlier_backup_of(original) => Ok(Some(found.lineage)),
        Err(cause) if cause.kind() == ErrorKind::Io => Err(cause),
        _ => bail!(
            InvalidInput,
            "it exists, and is not an unchanged, earlier backup of this database; choose another \
             path, or replace it with --force (overwrite=True)"
        ),
    }
}
