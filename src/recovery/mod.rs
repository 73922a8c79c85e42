//! Checking a file, and copying what is intact. Both work out the same mended records; only
//! `salvage` goes on to write them.

mod columns;
mod findings;
mod rewrite;
mod table;

use std::ops::ControlFlow;
use std::path::Path;

pub use findings::{Damage, Findings};

use crate::column::read_bytes;
use crate::database::{Contents, Draft};
use crate::error::{Context, Result, bail};
use crate::progress::Progress;
use crate::storage::{Storage, Workers};
use crate::store::records::{CheckpointRecord, ImportRecord, Record, record_key};
use crate::store::{Extent, ExtentSet, Store, Survey};
use crate::table::IdSpace;
use columns::{Examiner, split_damage};

/// The share of an examination that goes to finding the blobs.
const SURVEY_SHARE: f64 = 0.1;

/// Settings for [`verify`] and [`salvage`].
#[derive(Default)]
#[must_use]
pub struct RecoveryOptions<'a> {
    progress: Progress<'a>,
}

impl<'a> RecoveryOptions<'a> {
    /// No reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `report` with the share that is done, whenever work has been. If it breaks, the call
    /// fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn on_progress(mut self, report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        self.progress = Progress::new(report);
        self
    }
}

/// Reads and checks all of the last commit: every table, checkpoint and page. It changes nothing,
/// and works beside a writer.
///
/// Damage is a finding. It fails only if there is no database to examine, or too little of one.
///
/// ```
/// use replaydb::{Database, Import, RecoveryOptions};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.replay");
/// let imported = Database::open(&path)?.import("demos", Import::new(["datasets/cartpole.hdf5"]))?;
/// let findings = replaydb::verify(&path, RecoveryOptions::new())?;
/// assert!(findings.damage.is_empty());
/// assert_eq!(findings.steps, imported.steps());
/// # Ok::<(), replaydb::Error>(())
/// ```
pub fn verify(path: impl AsRef<Path>, mut options: RecoveryOptions<'_>) -> Result<Findings> {
    let path = path.as_ref();
    let examined = examine(path, &mut |share| options.progress.report(share));
    Ok(examined.at(|| path.display())?.0)
}

/// Copies every intact episode to a new database at `out`, with its ids, priorities, samplers and
/// checkpoints. Returns what [`verify`] would, which lists what is left out. `path` is only read.
pub fn salvage(
    path: impl AsRef<Path>,
    out: impl AsRef<Path>,
    mut options: RecoveryOptions<'_>,
) -> Result<Findings> {
    let (path, out) = (path.as_ref(), out.as_ref());
    path.metadata().at(|| path.display())?;
    if out.metadata().is_ok_and(|file| file.len() > 0) {
        bail!(
            InvalidInput,
            "{}: it exists, and salvage writes only a new file; name another",
            out.display()
        );
    }
    let draft = Draft::new(path, out).at(|| out.display())?;
    let examined = examine(path, &mut |share| options.progress.report(share / 2.0));
    let (findings, contents, survey) = examined.at(|| path.display())?;
    let snapshot = survey.snapshot();
    let read = |key| snapshot.blob(key).at(|| path.display());
    let draft = draft.resuming_at(survey.root.resume_point);
    draft.publish(contents, read, |share| options.progress.report(0.5 + share / 2.0))?;
    Ok(findings)
}

fn examine(
    path: &Path,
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
    let mut examiner = Examiner::new(&survey, storage.clone(), &mut report);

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
    ) -> Result<Option<crate::Error>> {
        let Some(series) = series else { return Ok(None) };
        match split_damage(self.survey.snapshot().record(record_key(series)))? {
            Ok(record) => self.first_damage(&ExtentSet::from_iter(extents(record))),
            Err(cause) => Ok(Some(cause)),
        }
    }
}
