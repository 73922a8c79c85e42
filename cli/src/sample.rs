use replaydb::{Array, Database, SamplerOptions};
use serde_json::{Value, json};

use crate::arguments::Sample;
use crate::output::{Outcome, Report, columns, count};

const IDS_SHOWN: usize = 8;

pub fn run(arguments: &Sample) -> Outcome {
    // One batch reads each chunk once, so a cache would only take memory.
    let db = Database::options().read_only(true).cache_bytes(0).open(&arguments.db)?;
    let mut options = SamplerOptions::new();
    if let Some(seed) = arguments.seed {
        options = options.seed(seed);
    }
    if let Some(length) = arguments.slice_length {
        options = options.slice_length(length.get());
    }
    let batch = db.table(&arguments.table)?.sampler(options)?.sample(arguments.batch_size.get())?;
    replaydb::memory::check(batch.len() * size_of::<Value>())?;

    let noun = if arguments.slice_length.is_some() { "slice" } else { "transition" };
    let mut lines =
        vec![format!("{} from table {}", count(batch.len() as u64, noun), arguments.table)];
    let ids: Vec<String> = batch.ids.iter().take(IDS_SHOWN).map(u64::to_string).collect();
    let ids = ids.join(" ") + if batch.len() > IDS_SHOWN { " ..." } else { "" };
    let arrays = batch.iter().map(|(name, a)| (name, format!("{}{:?}", a.dtype(), a.shape())));
    lines.extend(columns(arrays.chain([("ids", ids)])));
    if let Some(out) = &arguments.out {
        batch.save_npz_with(out, arguments.force)?;
        lines.push(format!("saved to {}", out.display()));
    }
    let entry = |(name, array): (&str, &Array)| {
        (name.to_owned(), json!({"dtype": array.dtype().name(), "shape": array.shape()}))
    };
    let json = json!({
        "table": arguments.table,
        "batch_size": batch.len(),
        "fields": Value::from_iter(batch.iter().map(entry)),
        "ids": batch.ids,
    });
    Ok(Report::new(lines, json))
}
