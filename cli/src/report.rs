use indicatif::HumanBytes;
use replaydb::{Database, ReportOptions};
use serde_json::json;

use crate::arguments;
use crate::output::{Outcome, Report};
use crate::progress::{self, Bar};

/// A report reads most chunks once, so a larger cache would only take memory.
const CACHE_BYTES: usize = 32 << 20;

pub fn run(arguments: &arguments::Report) -> Outcome {
    progress::catch_interrupts()?;
    let db = Database::options().read_only(true).cache_bytes(CACHE_BYTES).open(&arguments.db)?;
    let bar = Bar::new("reading")?;
    let options =
        ReportOptions::new().overwrite(arguments.force).on_progress(|share| bar.follow(share));
    db.report(&arguments.out, arguments.table.iter().fold(options, ReportOptions::table))?;

    let path = arguments.out.display();
    let bytes = arguments.out.metadata().map_err(|cause| format!("{path}: {cause}"))?.len();
    let line = format!("{path}: a page of {}", HumanBytes(bytes));
    Ok(Report::new(vec![line], json!({"path": path.to_string(), "bytes": bytes})))
}
