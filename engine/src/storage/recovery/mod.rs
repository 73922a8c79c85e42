//! Checking a file, and copying what is intact. Both work out the same mended records; only
//! `salvage` goes on to write them.

mod columns;
mod findings;
mod rewrite;
mod table;

pub use findings::{Damage, Findings};
pub(super) use findings::{includes, merged, ranges_of};

use std::path::Path;

use self::columns::{Examiner, split_damage};
use super::column::read_bytes;
use super::commit::Commit;
use super::draft::Draft;
use super::saved::TableInFile;
use super::store::records::{CheckpointRecord, ImportRecord, record_key};
use super::store::{ExtentSet, Survey};
use crate::model::{Advance, Context, Error, IdSpace, Progress, Result, bail};

/// The share of an examination that goes to finding the blobs.
const SURVEY_SHARE: f64 = 0.1;

/// Loads a table, and gives its live steps and episodes. That is the last check of a mended one.
pub(crate) type Load = fn(TableInFile<'_>) -> Result<(u64, u64)>;

/// With `out`, it goes on to copy what is intact there.
pub(crate) fn examine(
    path: &Path,
    out: Option<&Path>,
    load: Load,
    progress: &mut Progress<'_>,
) -> Result<Findings> {
    let Some(out) = out else {
        return Ok(mend(path, load, &mut |share| progress.report(share)).at(|| path.display())?.0);
    };
    path.metadata().at(|| path.display())?;
    if out.metadata().is_ok_and(|file| file.len() > 0) {
        let out = out.display();
        bail!(InvalidInput, "{out}: it exists, and salvage writes only a new file; name another");
    }
    let draft = Draft::new(path, out, false).at(|| out.display())?;
    let examined = mend(path, load, &mut |share| progress.report(share / 2.0));
    let (findings, survey, checkpoints) = examined.at(|| path.display())?;
    let mended = Commit { snapshot: survey.snapshot(), root: survey.root.clone() };
    draft.publish(mended, &checkpoints, |share| progress.report(0.5 + share / 2.0))?;
    Ok(findings)
}

/// The survey's root lists what is left, and the records are those of its checkpoints.
fn mend(
    path: &Path,
    load: Load,
    report: Advance<'_>,
) -> Result<(Findings, Survey, Vec<CheckpointRecord>)> {
    let mut furthest = 0.0f64;
    let mut survey = Survey::new(path, &mut |share| {
        furthest = furthest.max(share);
        report(SURVEY_SHARE * furthest)
    })?;
    let root = &survey.root;
    let mut report = |share| report(SURVEY_SHARE + (1.0 - SURVEY_SHARE) * share);
    let mut examiner = Examiner::new(&survey, load, &mut report)?;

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

    let snapshot = survey.snapshot();
    let undo = examiner
        .leftover(root.undo, |series| Ok(snapshot.checkpoint(series)?.extents().collect()))?;
    let journal =
        |series| Ok(snapshot.record::<ImportRecord>(record_key(series))?.extents().collect());
    let import = examiner.leftover(root.import, journal)?;
    drop(snapshot);
    let mut general = survey.faults();
    general.extend(undo.map(|cause| format!("the last restore cannot be undone: {cause}")));
    general.extend(import.map(|cause| format!("the unfinished import is lost: {cause}")));
    findings.damage.splice(0..0, general.into_iter().map(|cause| Damage::new(vec![cause])));

    if !findings.damage.is_empty() {
        survey.check_not_overtaken()?;
    }
    survey.root.next_series = examiner.storage.next_series();
    let (series, checkpoints) = checkpoints.into_iter().unzip();
    (survey.root.tables, survey.root.checkpoints) = (tables, series);
    Ok((findings, survey, checkpoints))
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
        let mut record = match split_damage(snapshot.checkpoint(series))? {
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
            // Loading each checkpoint's tables would read what they share once for each of them.
            if damage.is_empty() && self.first_damage(&table.extents().collect())?.is_none() {
                continue;
            }
            let mended = self.table(table, IdSpace::of_table(number))?;
            damage.extend(mended.damage.map(|d| Damage { checkpoint: checkpoint.clone(), ..d }));
            *table = mended.record;
        }
        Ok(Some(record))
    }

    /// Checks a record that no copy keeps, and the `blobs` that it needs. Returns the first damage.
    fn leftover(
        &mut self,
        series: Option<u64>,
        blobs: impl Fn(u64) -> Result<ExtentSet>,
    ) -> Result<Option<Error>> {
        match series.map(blobs).map(split_damage).transpose()? {
            Some(Ok(blobs)) => self.first_damage(&blobs),
            Some(Err(cause)) => Ok(Some(cause)),
            None => Ok(None),
        }
    }
}
