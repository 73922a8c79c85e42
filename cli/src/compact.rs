use indicatif::HumanBytes;
use replaydb::{CompactOptions, Database};
use serde_json::json;

use crate::arguments::Compact;
use crate::output::{Outcome, Report};
use crate::progress::{self, Bar};

pub fn run(arguments: &Compact) -> Outcome {
    progress::catch_interrupts()?;
    // Whether to cut open episodes is for the trainer to say, when it next opens the file.
    let db = Database::options().create(false).open(&arguments.db)?;
    let (before, bar) = (db.disk_bytes()?, Bar::new("moving")?);
    db.compact(CompactOptions::new().on_progress(|share| bar.follow(share)))?;
    db.close()?;
    let (path, after) = (arguments.db.display(), db.disk_bytes()?);
    let line = format!("{path}: from {} to {} on disk", HumanBytes(before), HumanBytes(after));
    Ok(Report::new(vec![line], json!({"disk_bytes_before": before, "disk_bytes": after})))
}
