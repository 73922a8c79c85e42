//! Importing datasets: plan, decode in waves, stage under a journal, publish in one transaction.
//!
//! From the bottom up: [`source`] is what a format gives, and [`readers`] has the formats.
//! [`planned`] is one source on its way, which [`waves`] decodes and [`divider`] makes episodes of.
//! [`plan`] checks all sources against the table, and [`staging`] stores them.

mod attributes;
mod builder;
mod divider;
mod fingerprint;
mod known;
mod mapping;
mod opening;
mod overlap;
mod plan;
mod planned;
mod readers;
mod source;
mod staging;
mod summary;
mod waves;

pub use builder::Import;
pub use source::{Axes, Done, LastRow};
pub use summary::{ImportProgress, ImportSummary, SourceSummary};

use std::time::Instant;

use engine::model::{Context, ErrorKind, Result};
use engine::seam::{BulkWrite, Importer, Workers};
use engine::{Database, Table};

use crate::fetch::{Sources, Traffic, with_sources};
use plan::ImportPlan;
use staging::Staging;

impl Import<'_> {
    /// Checks the sources' headers and says what importing them would do, into `table` or into a
    /// new one. Nothing is changed.
    ///
    /// # Errors
    /// `InvalidInput` if a source cannot be read, or does not fit the options or the table.
    pub fn preview(self, table: Option<&Table>) -> Result<ImportSummary> {
        let cache_bytes = table.map_or(0, |table| table.database().cache_bytes());
        self.with_sources(cache_bytes, |sources, start| {
            let plan = self.plan(&Workers::new(self.threads)?, sources, table)?;
            Ok(plan.summary(start, plan.is_empty().then_some(&[])))
        })
    }

    fn with_sources(
        &self,
        cache_bytes: usize,
        work: impl FnOnce(&Sources, Instant) -> Result<ImportSummary>,
    ) -> Result<ImportSummary> {
        let start = Instant::now();
        let report = |Traffic { received_bytes: done, awaited_bytes, wait }| {
            self.report(ImportProgress::Fetching { done, total: done + awaited_bytes, wait })
        };
        with_sources(&self.sources, readers::surroundings, cache_bytes, &report, |sources| {
            let mut summary = work(sources, start)?;
            summary.sources.iter_mut().for_each(|source| source.show_urls(sources));
            Ok(summary)
        })
    }

    fn plan(
        &self,
        workers: &Workers,
        sources: &Sources,
        table: Option<&Table>,
    ) -> Result<ImportPlan> {
        let plan = || ImportPlan::new(self, sources, table);
        match self.threads {
            None if sources.has_urls() => Workers::new(Some(opening::THREADS_FOR_URLS))?.run(plan),
            _ => workers.run(plan),
        }
    }

    fn run(
        &self,
        (db, table, write): (&Database, &str, BulkWrite<'_>),
        sources: &Sources,
        start: Instant,
    ) -> Result<ImportSummary> {
        // Threads of its own, because they wait for commits, which need the database's.
        let workers = Workers::new(self.threads.or(Some(db.threads())))?;
        let plan = self.plan(&workers, sources, db.find_table(table).as_ref())?;
        if plan.is_empty() {
            return Ok(plan.summary(start, Some(&[])));
        }

        let mut staging = Staging::open(write, table, &plan, self).at(|| db.path().display())?;
        let resumed_steps = staging.steps();
        let staged = workers.run(|| staging.run(self, sources, db.cache_bytes()));
        if staged.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            // The same sources would fail again, so there is nothing to go on from.
            staging.write.abandon()?;
        }
        staged?;
        let ((first_id, evicted_steps), mut warnings) = staging.publish()?;
        // They are counted where their episodes have ids. The import has happened, whatever this meets.
        let may_have_any = staging.has_non_finite || resumed_steps > 0;
        let count = |table: Table| table.non_finite_from(first_id, &mut |_| Ok(()));
        let counted = db.find_table(table).filter(|_| may_have_any).map_or(Ok(Vec::new()), count);
        let non_finite = counted.unwrap_or_else(|cause| {
            warnings.push(format!("its NaN and infinite values could not be counted: {cause}"));
            Vec::new()
        });
        let mut summary = plan.summary(start, Some(&staging.progress));
        let last = summary.sources.iter_mut().rfind(|source| !source.is_skipped);
        last.into_iter().for_each(|last| last.warnings.extend_from_slice(&warnings));
        Ok(ImportSummary { resumed_steps, evicted_steps, non_finite, ..summary })
    }
}

impl Importer for Import<'_> {
    type Summary = ImportSummary;

    fn import_into(self, db: &Database, table: &str) -> Result<ImportSummary> {
        db.bulk_write(table, |write| {
            self.with_sources(db.cache_bytes(), |sources, start| {
                self.run((db, table, write), sources, start)
            })
        })
    }
}
