use indicatif::{HumanBytes, HumanCount};
use replaydb::{Attribute, Database, FORMAT_VERSION, Remover};
use serde_json::{Map, json};

use crate::arguments::Info;
use crate::checkpoint;
use crate::episodes::{attributes_json, to_json};
use crate::output::{Outcome, Report, count, field_lines, fields_json};
use crate::progress::Bar;

const LETTERS_SHOWN: usize = 60;

fn attribute_line(name: &str, value: &Attribute) -> String {
    let text = to_json(value).to_string();
    let start: String = text.chars().take(LETTERS_SHOWN).collect();
    format!("  attribute {name}: {start}{}", if start.len() < text.len() { "..." } else { "" })
}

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
        let source = table.source()?.map(|path| path.display().to_string());
        lines.push(String::new());
        // The rest of the file is still worth showing.
        if let (Some(source), Err(error)) = (&source, table.len()) {
            lines.push(format!("table {}: {error}", table.name()));
            tables
                .insert(table.name().into(), json!({"source": source, "error": error.to_string()}));
            continue;
        }
        let (steps, episodes, schema) = (table.len()?, table.num_episodes()?, table.schema()?);
        let capacity = table.capacity().map(|steps| format!(", capacity {}", HumanCount(steps)));
        let size = format!("{} in {}", count(steps, "step"), count(episodes, "episode"));
        let remark = source.as_ref().map(|path| format!(", attached from {path}")).or(capacity);
        lines.push(format!("table {}: {size}{}", table.name(), remark.unwrap_or_default()));
        let (remover, limit) = (table.remover(), table.max_times_sampled());
        let limiter = table.rate_limiter().map(|limiter| format!("{limiter:?}"));
        lines.extend((remover != Remover::Fifo).then(|| format!("  remover {remover:?}")));
        lines.extend(limit.map(|times| format!("  max_times_sampled {times}")));
        lines.extend(limiter.iter().map(|limiter| format!("  rate limiter {limiter}")));
        lines.extend(schema.iter().flat_map(field_lines));
        let attributes = table.attributes()?;
        lines.extend(attributes.iter().map(|(name, value)| attribute_line(name, value)));
        let bar = Bar::new("checking")?;
        let non_finite = table.non_finite_from(0, &mut |share| {
            bar.show(share);
            Ok(())
        })?;
        lines.extend(non_finite.iter().map(|found| format!("  warning: field {found}")));
        let entry = json!({
            "steps": steps,
            "episodes": episodes,
            "capacity": table.capacity(),
            "remover": remover,
            "max_times_sampled": limit,
            "rate_limiter": limiter,
            "source": source,
            "fields": fields_json(schema.as_ref()),
            "attributes": attributes_json(&attributes),
            "non_finite": non_finite,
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
    Ok(Report::new(lines, json))
}
