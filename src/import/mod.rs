//! Importing datasets: plan, decode in waves, stage under a journal, publish in one transaction.

mod block;
mod builder;
mod containers;
mod episodes;
mod fingerprint;
mod formats;
mod mapping;
mod options;
mod plan;
mod source;
mod staging;
mod summary;
mod waves;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

pub use builder::Import;
pub(crate) use formats::is_export;
pub use options::{Done, LastRow};
pub use summary::{ImportProgress, ImportSummary, SourceSummary};

use crate::database::{Engine, Freshness};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::limits::check_name;
use crate::storage::Workers;
use crate::store::records::SourceProgress;
use crate::table::Table;
use options::Options;
use plan::{Destination, Plan};
use staging::Staging;
use waves::Waves;

impl Import<'_> {
    /// Checks the sources' headers and says what importing them would do, into `table` or into a
    /// new one. Nothing is changed.
    pub fn preview(self, table: Option<&Table>) -> Result<ImportSummary> {
        let start = Instant::now();
        let destination = table.map(|table| table.read(Freshness::Latest, Destination::of));
        let destination = destination.transpose()?.unwrap_or_default();
        let options = Options::new(&self.choices)?;
        let plan = Workers::new(self.threads)?.run(|| Plan::new(&self, &options, destination))?;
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
        let options = Options::new(&self.choices)?;
        let plan = workers.run(|| Plan::new(&self, &options, destination))?;
        if plan.to_import().next().is_none() {
            return Ok(plan.summary(start));
        }

        let mut staging =
            Staging::open(engine, table, &plan, &self.choices).at(|| engine.path.display())?;
        let resumed_steps = staging.steps();
        let staged = workers.run(|| self.stage((&plan, &options), &mut staging, engine));
        if staged.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            // The same sources would fail again, so there is nothing to go on from.
            staging.abandon()?;
        }
        staged?;
        let evicted_steps = staging.publish(table)?;

        let mut summary = ImportSummary { resumed_steps, evicted_steps, ..plan.summary(start) };
        let imported = summary.sources.iter_mut().filter(|source| !source.is_skipped);
        let (mut progress, nothing) = (staging.progress().iter(), SourceProgress::default());
        imported.for_each(|source| source.record(progress.next().unwrap_or(&nothing)));
        Ok(summary)
    }

    /// Stores rows while the next are decoded.
    fn stage(
        &self,
        (plan, options): (&Plan, &Options<'_>),
        staging: &mut Staging<'_>,
        engine: &Engine,
    ) -> Result<()> {
        let total: u64 = plan.to_import().map(|source| source.outline.steps).sum();
        let cache_bytes = engine.storage.cache.budget();
        let mut waves =
            Waves::new(plan, options, staging.progress(), (cache_bytes, self.wave_bytes));
        let mut blocks = waves.next_until(|| true);
        while !blocks.is_empty() && !staging.is_full() {
            let is_stored = AtomicBool::new(false);
            let store = || {
                let stored = staging.store(blocks);
                is_stored.store(true, Relaxed);
                stored
            };
            let (stored, next) =
                rayon::join(store, || waves.next_until(|| is_stored.load(Relaxed)));
            blocks = stored.map(|()| next)?;
            let done = staging.steps();
            let reported = self.report(ImportProgress::Importing { done, total: total.max(done) });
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
