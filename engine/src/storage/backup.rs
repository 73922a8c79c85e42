//! Copying one commit into a new file, blob by blob, while work goes on.

use std::path::Path;

use super::commit::Commit;
use super::draft::{Contents, Draft};
use super::lineage::place_of;
use super::store::Store;
use super::store::records::{CheckpointRecord, ROOT, RootRecord, TableRecord};
use crate::model::error::{Context, Result, bail};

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
        if !overwrite {
            check_replaceable(target, &self.root).at(|| target.display())?;
        }
        let contents = self.contents(only).at(|| path.display())?;
        let own = |(series, record): &(u64, CheckpointRecord)| {
            (record.run_state.is_some() || record.resume_point == Some(*series)).then_some(*series)
        };
        let resume_point = only.map_or(self.root.resume_point, |_| own(&contents.checkpoints[0]));
        let draft = Draft::new(path, target).at(|| target.display())?;
        let draft = draft.resuming_at(resume_point).backing_up(&self.root.lineage);
        draft.publish(contents, |key| self.snapshot.blob(key).at(|| path.display()), report)
    }

    fn contents(&self, only: Option<&str>) -> Result<Contents> {
        let (root, records) = (self.root.clone(), self.checkpoint_records()?);
        let chosen = only.map(|name| super::checkpoints::find(&records, Some(name))).transpose()?;
        let mut checkpoints: Vec<_> = root.checkpoints.into_iter().zip(records).collect();
        let mut tables = root.tables;
        if let Some(position) = chosen {
            checkpoints = vec![checkpoints.swap_remove(position)];
            // As with a restore, a source that has moved is looked for where it is now.
            let then = checkpoints[0].1.tables.iter().zip(tables);
            tables = then
                .map(|(then, now)| TableRecord { source: now.source, ..then.clone() })
                .collect();
        }
        Ok(Contents {
            tables,
            checkpoints,
            original_epoch: root.epoch,
            next_series: root.next_series,
        })
    }
}

/// Looks through a reader, since a writer's open changes bytes of a file that may have to stay.
fn check_replaceable(target: &Path, original: &RootRecord) -> Result<()> {
    let is_taken = target.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    let found = || Store::open_reader(target)?.snapshot()?.record::<RootRecord>(ROOT);
    if is_taken && !found().is_ok_and(|found| found.is_earlier_backup_of(original)) {
        bail!(
            InvalidInput,
            "it exists, and is not an unchanged, earlier backup of this database; choose another \
             path, or replace it with --force (overwrite=True)"
        );
    }
    Ok(())
}
