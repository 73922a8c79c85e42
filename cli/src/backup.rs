use indicatif::HumanBytes;
use replaydb::{BackupOptions, Database};
use serde_json::json;

use crate::arguments::Backup;
use crate::output::{Outcome, Report, count};
use crate::progress::{self, Bar};

pub fn run(arguments: &Backup) -> Outcome {
    progress::catch_interrupts()?;
    let open = |path| Database::options().read_only(true).open(path);
    let db = open(&arguments.db)?;
    let bar = Bar::new("copying")?;
    let options =
        BackupOptions::new().overwrite(arguments.force).on_progress(|share| bar.follow(share));
    db.backup(
        &arguments.out,
        arguments.checkpoint.iter().fold(options, BackupOptions::checkpoint),
    )?;

    let (copy, path) = (open(&arguments.out)?, arguments.out.display());
    let (disk_bytes, checkpoints) = (copy.disk_bytes()?, copy.checkpoints()?.len() as u64);
    let line = format!(
        "{path}: {} on disk, with {}",
        HumanBytes(disk_bytes),
        count(checkpoints, "checkpoint")
    );
    let json =
        json!({"path": path.to_string(), "disk_bytes": disk_bytes, "checkpoints": checkpoints});
    Ok(Report::new(vec![line], json))
}
