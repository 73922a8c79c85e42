//! One HTML page that says what is inside a database: `facts` reads it, and `page` words it.

mod distribution;
mod facts;
mod moments;
mod page;
mod picture;
mod target;

use std::ops::ControlFlow;
use std::path::Path;

use crate::database::Database;
use crate::error::{Context, Result};
use crate::progress::Progress;
use facts::Facts;

/// Settings for [`Database::report`].
#[derive(Default)]
#[must_use]
pub struct ReportOptions<'a> {
    table: Option<String>,
    progress: Progress<'a>,
}

impl<'a> ReportOptions<'a> {
    /// Every table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this table.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.table = Some(name.into());
        self
    }

    /// Calls `report` with the share that is done. It must not close the database. If it breaks,
    /// the call fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn on_progress(mut self, report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        self.progress = Progress::new(report);
        self
    }
}

impl Database {
    /// Commits, and describes the tables and checkpoints in one self-contained HTML page, while
    /// work goes on. Of a large table it reads a sample, and says so.
    ///
    /// The page appears at `path` by a rename. It never replaces a database, and another file only
    /// if that is empty, is a page, or is named like one.
    ///
    /// ```
    /// use replaydb::{Database, ReportOptions, Step};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// db.table("online")?.add(&Step::new().with("reward", f32::NAN))?;
    /// db.report(folder.path().join("run.html"), ReportOptions::new())?;
    /// assert!(std::fs::read_to_string(folder.path().join("run.html"))?.contains("1 NaN"));
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn report(&self, path: impl AsRef<Path>, mut options: ReportOptions<'_>) -> Result<()> {
        let path = path.as_ref();
        target::check(path).at(|| path.display())?;
        self.commit()?;
        let mut progress = |share| {
            options.progress.report(share).at(|| format!("{} is left as it was", path.display()))
        };
        let facts = Facts::gather(self, options.table.as_deref(), &mut progress)?;
        progress(1.0)?;
        target::publish(path, &page::render(&facts).into_string()).at(|| path.display())
    }
}
