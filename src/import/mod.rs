//! Importing datasets: plan, decode in waves, stage under a journal, publish in one transaction.

mod fingerprint;
mod formats;
mod plan;
mod source;
mod staging;
mod summary;
mod waves;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

pub use summary::{ImportProgress, ImportSummary, SourceSummary};

use crate::database::{Engine, Freshness};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::limits::check_name;
use crate::storage::Workers;
use crate::table::Table;
use plan::{Destination, Plan};
use staging::Staging;
use waves::Waves;

type OnProgress<'a> = dyn Fn(ImportProgress) -> ControlFlow<()> + Send + Sync + 'a;

/// Datasets to import, and how.
///
/// D4RL's HDF5 files and NPZ files with the same keys are recognised by their content. The result
/// does not depend on the number of threads.
///
/// ```
/// use replaydb::{Database, Import};
///
/// # let folder = tempfile::tempdir()?;
/// let db = Database::open(folder.path().join("run.replay"))?;
/// let summary = db.import("demos", Import::new(["datasets/cartpole.hdf5"]))?;
/// assert_eq!(db.table("demos")?.len()?, summary.steps());
/// # Ok::<(), replaydb::Error>(())
/// ```
#[must_use]
pub struct Import<'a> {
    sources: Vec<PathBuf>,
    format: Option<String>,
    threads: Option<usize>,
    again: bool,
    on_progress: Box<OnProgress<'a>>,
}

impl<'a> Import<'a> {
    /// Files, or folders that are searched for `.hdf5`, `.h5` and `.npz` files.
    pub fn new<P: Into<PathBuf>>(sources: impl IntoIterator<Item = P>) -> Self {
        let sources = sources.into_iter().map(Into::into).collect();
        let on_progress = Box::new(|_| ControlFlow::Continue(()));
        Self { sources, format: None, threads: None, again: false, on_progress }
    }

    /// Reads every source as `d4rl` or `npz`, instead of recognising each.
    pub fn format(mut self, name: impl Into<String>) -> Self {
        self.format = Some(name.into());
        self
    }

    /// How many threads to use; as many as the database has by default.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Also imports sources that are already in the table, instead of skipping them.
    pub fn again(mut self, again: bool) -> Self {
        self.again = again;
        self
    }

    /// Calls `report` many times a second, from any thread. If it breaks, the import fails with
    /// [`ErrorKind::Interrupted`].
    pub fn on_progress(
        mut self,
        report: impl Fn(ImportProgress) -> ControlFlow<()> + Send + Sync + 'a,
    ) -> Self {
        self.on_progress = Box::new(report);
        self
    }

    /// Checks the sources' headers and says what importing them would do, into `table` or into a
    /// new one. Nothing is changed.
    pub fn preview(self, table: Option<&Table>) -> Result<ImportSummary> {
        let start = Instant::now();
        let destination = table.map(|table| table.read(Freshness::Latest, Destination::of));
        let destination = destination.transpose()?.unwrap_or_default();
        let plan = Workers::new(self.threads)?.run(|| Plan::new(&self, destination))?;
        Ok(plan.summary(start))
    }

    pub(crate) fn run(self, engine: &Engine, table: &str) -> Result<ImportSummary> {
        let start = Instant::now();
        check_name("table", table)?;
        engine.check_writable()?;
        engine.check_disk()?;
        let _alone = engine.importing.lock();
        // Threads of its own, because they wait for commits, which need the database's.
        let workers = Workers::new(self.threads.or(Some(engine.storage.workers.count())))?;
        let destination =
            engine.find_table(table).map(|table| Destination::of(&table.state.read()));
        let destination = destination.transpose()?.unwrap_or_default();
        let plan = workers.run(|| Plan::new(&self, destination))?;
        if plan.to_import().next().is_none() {
            return Ok(plan.summary(start));
        }

        let mut staging = Staging::open(engine, table, &plan).at(|| engine.path.display())?;
        let resumed_steps = staging.steps();
        let staged = workers.run(|| self.stage(&plan, &mut staging, engine));
        if staged.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            // The same sources would fail again, so there is nothing to go on from.
            staging.abandon()?;
        }
        staged?;
        let evicted_steps = staging.publish(table)?;

        let mut summary = ImportSummary { resumed_steps, evicted_steps, ..plan.summary(start) };
        let imported = summary.sources.iter_mut().filter(|source| !source.is_skipped);
        for (source, done) in imported.zip(staging.progress()) {
            (source.episodes, source.splits) = (done.episodes, done.splits);
            source.ends_unflagged = done.ends_unflagged;
        }
        Ok(summary)
    }

    /// Stores rows while the next are decoded.
    fn stage(&self, plan: &Plan, staging: &mut Staging<'_>, engine: &Engine) -> Result<()> {
        let total = plan.to_import().map(|source| source.outline.steps).sum();
        let mut waves = Waves::new(plan, staging.progress(), engine.storage.cache.budget());
        let mut blocks = waves.next_until(|| true)?;
        while !blocks.is_empty() {
            let is_stored = AtomicBool::new(false);
            let store = || {
                let stored = staging.store(blocks);
                is_stored.store(true, Relaxed);
                stored
            };
            let (stored, next) =
                rayon::join(store, || waves.next_until(|| is_stored.load(Relaxed)));
            blocks = stored.and(next)?;
            let reported = self.report(ImportProgress::Importing { done: staging.steps(), total });
            if reported.is_err() {
                return staging.save().and(reported);
            }
        }
        staging.save()
    }

    fn report(&self, progress: ImportProgress) -> Result<()> {
        if (self.on_progress)(progress).is_break() {
            bail!(
                Interrupted,
                "interrupted; nothing was added, and the same import will go on from here"
            );
        }
        Ok(())
    }
}
