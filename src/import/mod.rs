//! Importing datasets: plan, decode in waves, stage under a journal, publish in one transaction.

mod block;
mod builder;
mod containers;
mod episodes;
mod fingerprint;
mod formats;
mod mapping;
mod options;
mod overlap;
mod plan;
mod source;
mod staging;
mod summary;
mod waves;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

pub use builder::Import;
pub(crate) use formats::is_export;
pub use options::{Done, LastRow};
pub use summary::{ImportProgress, ImportSummary, SourceSummary};

use crate::database::{Engine, Session};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::limits::check_name;
use crate::storage::Workers;
use crate::table::{Author, Table};
use options::Options;
use plan::Plan;
use staging::Staging;
use waves::Waves;

impl Import<'_> {
    /// Checks the sources' headers and says what importing them would do, into `table` or into a
    /// new one. Nothing is changed.
    pub fn preview(self, table: Option<&Table>) -> Result<ImportSummary> {
        let start = Instant::now();
        let options = Options::new(&self.choices)?;
        let plan = Workers::new(self.threads)?.run(|| Plan::new(&self, &options, table))?;
        Ok(plan.summary(start, plan.is_empty().then_some(&[])))
    }

    pub(crate) fn run(self, session: &Arc<Session>, table: &str) -> Result<ImportSummary> {
        let engine: &Engine = session;
        let start = Instant::now();
        check_name("table", table)?;
        engine.check_writable()?;
        engine.check_disk()?;
        let _alone = engine.importing.lock();
        // Threads of its own, because they wait for commits, which need the database's.
        let workers = Workers::new(self.threads.or(Some(engine.storage.workers.count())))?;
        let to_read = |core| Table { session: session.clone(), core, author: Author::Outsider };
        let existing = engine.find_table(table).map(to_read);
        let options = Options::new(&self.choices)?;
        let plan = workers.run(|| Plan::new(&self, &options, existing.as_ref()))?;
        if plan.is_empty() {
            return Ok(plan.summary(start, Some(&[])));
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
        let summary = plan.summary(start, Some(staging.progress()));
        Ok(ImportSummary { resumed_steps, evicted_steps, ..summary })
    }

    /// Stores rows while the next are decoded.
    fn stage(
        &self,
        (plan, options): (&Plan, &Options<'_>),
        staging: &mut Staging<'_>,
        engine: &Engine,
    ) -> Result<()> {
        let total: u64 =
            plan.to_import().map(|source| source.held.lacked_of(source.outline.steps)).sum();
        let cache_bytes = engine.storage.cache.budget();
        let mut waves = Waves::new(
            plan.to_import().collect(),
            options,
            staging.progress(),
            (cache_bytes, self.wave_bytes),
        );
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
