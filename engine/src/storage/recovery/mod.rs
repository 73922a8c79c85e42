//! Checking a file, and copying what is intact. Both work out the same mended records; only
//! `salvage` goes on to write them.

mod columns;
mod findings;
mod rewrite;
mod table;

pub use findings::{Damage, Findings};

use std::path::Path;
use std::sync::Arc;

use self::columns::{Examiner, split_damage};
use super::column::read_bytes;
use super::draft::{Contents, Draft};
use super::saved::SavedTable;
use super::shared::{Storage, Workers};
use super::store::records::{CheckpointRecord, ImportRecord, Record, record_key};
use super::store::{Extent, ExtentSet, Snapshot, Store, Survey};
use crate::model::{Context, Error, IdSpace, Progress, Result, bail};

/// The share of an examination that goes to finding the blobs.
const SURVEY_SHARE: f64 = 0.1;

/// Loads a table, and gives its live steps and episodes. That is the last check of a mended one.
pub(crate) type Load = fn(&Arc<Storage>, &SavedTable, &Snapshot<'_>) -> Result<(u64, u64)>;

pub(crate) fn examine(path: &Path, load: Load, progress: &mut Progress<'_>) -> Result<Findings> {
    Ok(mend(path, load, &mut |share| progress.report(share)).at(|| path.display())?.0)
}

pub(crate) fn salvage(
    path: &Path,
    out: &Path,
    load: Load,
    progress: &mut Progress<'_>,
) -> Result<Findings> {
    path.metadata().at(|| path.display())?;
    if out.metadata().is_ok_and(|file| file.len() > 0) {
        bail!(
            InvalidInput,
            "{}: it exists, and salvage writes only a new file; name another",
            out.display()
        );
    }
    let draft = Draft::new(path, out).at(|| out.display())?;
    let examined = mend(path, load, &mut |share| progress.report(share / 2.0));
    let (findings, contents, survey) = examined.at(|| path.display())?;
    let snapshot = survey.snapshot();
    let read = |key| snapshot.blob(key).at(|| path.display());
    let draft = draft.resuming_at(survey.root.resume_point);
    draft.publish(contents, read, |share| progress.report(0.5 + share / 2.0))?;
    Ok(findings)
}

fn mend(
    path: &Path,
    load: Load,
    report: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<(Findings, Contents, Survey)> {
    let mut furthest = 0.0f64;
    let survey = Survey::new(path, &mut |share| {
        furthest = furthest.max(share);
        report(SURVEY_SHARE * furthest)
    })?;
    let root = &survey.root;
    let storage = Storage::new(Store::default(), 0, Workers::new(None)?, root.next_series)?;
    let mut report = |share| report(SURVEY_SHARE + (1.0 - SURVEY_SHARE) * share);
    let mut examiner = Examiner::new(&survey, storage.clone(), load, &mut report);

    let mut findings = Findings::default();
    let mut tables = Vec::new();
    for (number, table) in root.tables.iter().enumerate() {
        let mended = examiner.table(table, IdSpace::of_table(number))?;
        findings.steps += mended.steps;
        findings.episodes += mended.episodes;
        findings.damage.extend(mended.damage);
        tables.push(mended.record);
    }
    let mut checkpoints = Vec::new();
    for (position, &series) in root.checkpoints.iter().enumerate() {
        let mended = examiner.checkpoint(series, position, &mut findings.damage)?;
        findings.checkpoints.extend(mended.iter().map(|checkpoint| checkpoint.name.clone()));
        checkpoints.extend(mended.map(|checkpoint| (series, checkpoint)));
    }

    let undo = examiner.leftover(root.undo, |undo: CheckpointRecord| undo.extents().collect())?;
    let import =
        examiner.leftover(root.import, |import: ImportRecord| import.extents().collect())?;
    let mut general = survey.faults();
    general.extend(undo.map(|cause| format!("the last restore cannot be undone: {cause}")));
    general.extend(import.map(|cause| format!("the unfinished import is lost: {cause}")));
    findings.damage.splice(0..0, general.into_iter().map(|cause| Damage::new(vec![cause])));

    let (original_epoch, next_series) = (root.epoch, storage.next_series());
    Ok((findings, Contents { tables, checkpoints, original_epoch, next_series }, survey))
}

impl Examiner<'_> {
    /// `None` if a run could not resume from it.
    fn checkpoint(
        &mut self,
        series: u64,
        position: usize,
        damage: &mut Vec<Damage>,
    ) -> Result<Option<CheckpointRecord>> {
        let snapshot = self.survey.snapshot();
        let read = snapshot.record::<CheckpointRecord>(record_key(series));
        let mut record = match split_damage(read)? {
            Ok(record) => record,
            Err(cause) => {
                let cause = format!("checkpoint number {} is lost: {cause}", position + 1);
                damage.push(Damage::new(vec![cause]));
                return Ok(None);
            }
        };
        let checkpoint = Some(record.name.clone());
        for key in record.run_state.filter(|_| record.state_len == 0).unwrap_or(record.state).keys()
        {
            self.advance(1)?;
            if let Err(cause) = split_damage(read_bytes(&snapshot, key.into()))? {
                let cause = format!("it is lost, with the trainer's bytes: {cause}");
                damage.push(Damage { checkpoint, ..Damage::new(vec![cause]) });
                return Ok(None);
            }
        }
        for (number, table) in record.tables.iter_mut().enumerate() {
            let mended = self.table(table, IdSpace::of_table(number))?;
            damage.extend(mended.damage.map(|d| Damage { checkpoint: checkpoint.clone(), ..d }));
            *table = mended.record;
        }
        Ok(Some(record))
    }

    /// Checks a record that no copy keeps, and its blobs. Returns the first damage.
    fn leftover<R: Record>(
        &mut self,
        series: Option<u64>,
        extents: impl Fn(R) -> Vec<Extent>,
    ) -> Result<Option<Error>> {
        let Some(series) = series else { return Ok(None) };
        match split_damage(self.survey.snapshot().record(record_key(series)))? {
            Ok(record) => self.first_damage(&ExtentSet::from_iter(extents(record))),
            Err(cause) => Ok(Some(cause)),
        }
    }
}
