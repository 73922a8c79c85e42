use indicatif::{HumanBytes, HumanCount};
use replaydb::{Database, FORMAT_VERSION};
use serde_json::{Map, json};

use crate::arguments::Info;
use crate::checkpoint;
use crate::output::{Outcome, Report, count, field_lines, fields_json};

pub fn run(arguments: &Info) -> Outcome {
    let db = Database::options().read_only(true).open(&arguments.db)?;
    let (path, disk_bytes) = (arguments.db.display(), db.disk_bytes()?);
    let mut lines =
        vec![format!("{path}: format {FORMAT_VERSION}, {} on disk", HumanBytes(disk_bytes))];
    let mut tables = Map::new();
    let shown = match &arguments.table {
        Some(name) => vec![db.table(name)?],
        None => db.tables()?,
    };
    for table in shown {
        let (steps, episodes, schema) = (table.len()?, table.num_episodes()?, table.schema()?);
        let capacity = table.capacity().map(|steps| format!(", capacity {}", HumanCount(steps)));
        let size = format!("{} in {}", count(steps, "step"), count(episodes, "episode"));
        lines.push(String::new());
        lines.push(format!("table {}: {size}{}", table.name(), capacity.unwrap_or_default()));
        lines.extend(schema.iter().flat_map(field_lines));
        let entry = json!({
            "steps": steps,
            "episodes": episodes,
            "capacity": table.capacity(),
            "fields": fields_json(schema.as_ref()),
        });
        tables.insert(table.name().into(), entry);
    }
    let checkpoints = checkpoint::list(&db)?;
    lines.push(String::new());
    lines.extend(checkpoints.lines);
    let json = json!({
        "format_version": FORMAT_VERSION,
        "epoch": db.epoch()?,
        "disk_bytes": disk_bytes,
        "checkpoints": checkpoints.json["checkpoints"],
        "tables": tables,
    });
    Ok(Report { lines, json })
}
