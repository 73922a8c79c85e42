use indicatif::{HumanBytes, ProgressBar};
use replaydb::{BackupOptions, Database};
use serde_json::json;

use crate::arguments::Backup;
use crate::output::{Outcome, Report, count};
use crate::progress;

const TICKS: u64 = 1000;

pub fn run(arguments: &Backup) -> Outcome {
    progress::catch_interrupts()?;
    let open = |path| Database::options().read_only(true).open(path);
    let db = open(&arguments.db)?;
    let bar = ProgressBar::new(TICKS).with_style(progress::style()?).with_message("copying");
    let options = BackupOptions::new().on_progress(|share| {
        bar.set_position((share * TICKS as f64) as u64);
        progress::unless_interrupted()
    });
    let options = arguments.checkpoint.iter().fold(options, BackupOptions::checkpoint);
    let copied = db.backup(&arguments.out, options);
    bar.finish_and_clear();
    copied?;

    let (copy, path) = (open(&arguments.out)?, arguments.out.display());
    let (disk_bytes, checkpoints) = (copy.disk_bytes()?, copy.checkpoints()?.len() as u64);
    let line = format!(
        "{path}: {} on disk, with {}",
        HumanBytes(disk_bytes),
        count(checkpoints, "checkpoint")
    );
    let json =
        json!({"path": path.to_string(), "disk_bytes": disk_bytes, "checkpoints": checkpoints});
    Ok(Report { lines: vec![line], json })
}
