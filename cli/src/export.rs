use indicatif::HumanBytes;
use replaydb::Database;
use serde_json::json;

use crate::arguments::Export;
use crate::output::{Outcome, Report, count, notice};
use crate::progress::{self, Bar};

/// The episodes of interleaved streams share chunks, which would otherwise be read once for each.
const CACHE_BYTES: usize = 128 << 20;

pub fn run(arguments: &Export) -> Outcome {
    progress::catch_interrupts()?;
    let db = Database::options().read_only(true).cache_bytes(CACHE_BYTES).open(&arguments.db)?;
    let (table, bar) = (db.table(&arguments.table)?, Bar::new("exporting")?);
    let export = replaydb::Export::new(&arguments.out).overwrite(arguments.force);
    let export = arguments.fps.into_iter().fold(export, replaydb::Export::fps);
    let export = export.on_progress(|share| bar.follow(share));
    let summary = table.export(arguments.format.iter().fold(export, replaydb::Export::format))?;
    drop(bar);

    summary.notes.iter().for_each(|note| notice(&format!("note: {note}")));
    let path = arguments.out.display();
    let line = format!(
        "{path}: {} in {}, as {} of {}",
        count(summary.steps, "step"),
        count(summary.episodes, "episode"),
        HumanBytes(summary.bytes),
        summary.format
    );
    let json = json!({
        "path": path.to_string(),
        "table": arguments.table,
        "format": summary.format,
        "steps": summary.steps,
        "episodes": summary.episodes,
        "bytes": summary.bytes,
        "notes": summary.notes,
    });
    Ok(Report::new(vec![line], json))
}
