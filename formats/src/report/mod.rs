//! One HTML page that says what is inside a database: `facts` reads it, and `page` words it.

mod distribution;
mod facts;
mod moments;
mod page;
mod picture;
mod ranking;

use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use engine::Database;
use engine::model::{Context, Progress, Result};
use engine::seam::{Output, Reporter};

use facts::Facts;

/// Settings for [`Database::report`].
///
/// It commits, and describes the tables and checkpoints in one self-contained HTML page, while
/// work goes on. Of a large table it reads a sample, and says so.
///
/// The page appears at `path` by a rename. It replaces only an earlier report, unless
/// [`ReportOptions::overwrite`] is set.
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
#[derive(Default)]
#[must_use]
pub struct ReportOptions<'a> {
    table: Option<String>,
    overwrite: bool,
    progress: Progress<'a>,
}

impl<'a> ReportOptions<'a> {
    /// Every table.
    pub fn new() -> Self {
        Self::default()
    }

    engine::setters! {
        /// Only this table.
        fn table(name: impl Into<String>) => table = Some(name.into());
        /// Also replaces a file that is not an earlier report, unless it is a database.
        fn overwrite(overwrite: bool) => overwrite = overwrite;
        /// Calls `report` with the share that is done. It must not close the database. If it
        /// breaks, the call fails with [`ErrorKind::Interrupted`](engine::ErrorKind::Interrupted).
        fn on_progress(report: impl FnMut(f64) -> ControlFlow<()> + 'a)
            => progress = Progress::new(report);
    }
}

impl Reporter for ReportOptions<'_> {
    fn report_on(mut self, db: &Database, path: &Path) -> Result<()> {
        let output = Output { kind: "a report", is_own: &page::is_at, overwrite: self.overwrite };
        output.check(path).at(|| path.display())?;
        db.commit()?;
        let mut progress = |share| {
            self.progress.report(share).at(|| format!("{} is left as it was", path.display()))
        };
        let facts = Facts::gather(db, self.table.as_deref(), &mut progress)?;
        progress(1.0)?;
        let page = page::render(&facts).into_string();
        output.publish(path, |mut file| file.write_all(page.as_bytes())).at(|| path.display())
    }
}
