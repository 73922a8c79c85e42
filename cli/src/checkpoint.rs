use std::time::SystemTime;

use indicatif::HumanBytes;
use replaydb::{CheckpointInfo, Database, RestoreOptions};
use serde_json::{Value, json};

use crate::arguments::{Checkpoint, CheckpointAction};
use crate::output::{Outcome, Report, columns, count};

pub fn run(arguments: &Checkpoint) -> Outcome {
    let db = Database::options()
        .read_only(matches!(arguments.action, CheckpointAction::List))
        .create(false)
        .open(&arguments.db)?
        .outside_the_run();
    let (line, json) = match &arguments.action {
        CheckpointAction::List => return list(&db),
        CheckpointAction::Create { name, keep_last } => {
            // Replacing it would lose the trainer's bytes, which this command cannot supply.
            if db.checkpoints()?.iter().any(|checkpoint| checkpoint.name == *name) {
                let path = arguments.db.display();
                return Err(format!("{path}: checkpoint {name:?} exists; delete it first").into());
            }
            db.checkpoint_keeping_last(name, &[], keep_last.map_or(usize::MAX, usize::from))?;
            (format!("created checkpoint {name}"), json!({"created": name}))
        }
        CheckpointAction::Restore { name, table } => {
            // Whether to cut open episodes is for the trainer to say, when it next opens the file.
            let all = RestoreOptions::named(name).keep_open(true);
            db.restore_with(&if table.is_empty() { all } else { all.tables(table) })?;
            (format!("restored checkpoint {name}; `undo` goes back"), json!({"restored": name}))
        }
        CheckpointAction::Undo => {
            db.undo_restore()?;
            ("undid the last restore".into(), json!({"undone": true}))
        }
        CheckpointAction::Delete { name } => {
            db.delete_checkpoint(name)?;
            (format!("deleted checkpoint {name}"), json!({"deleted": name}))
        }
    };
    db.close()?;
    Ok(Report::new(vec![line], json))
}

pub fn list(db: &Database) -> Outcome {
    let checkpoints = db.checkpoints()?;
    let mut lines = vec![count(checkpoints.len() as u64, "checkpoint")];
    lines.extend(columns(checkpoints.iter().map(|checkpoint| {
        let (created, state) = (timestamp(checkpoint.created), HumanBytes(checkpoint.state_bytes));
        let mark = if checkpoint.is_resume_point { "; the run resumes here" } else { "" };
        (checkpoint.name.as_str(), format!("{created}  {state} of trainer state{mark}"))
    })));
    let entry = |checkpoint: &CheckpointInfo| {
        json!({
            "name": checkpoint.name,
            "created": timestamp(checkpoint.created),
            "state_bytes": checkpoint.state_bytes,
            "is_resume_point": checkpoint.is_resume_point,
        })
    };
    Ok(Report::new(lines, json!({"checkpoints": Value::from_iter(checkpoints.iter().map(entry))})))
}

fn timestamp(time: SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default())
}
