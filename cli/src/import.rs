use indicatif::{HumanBytes, HumanCount, ProgressBar};
use replaydb::{Database, ErrorKind, Import, ImportProgress, ImportSummary, SourceSummary};
use serde_json::{Value, json};

use crate::output::{Outcome, Report, count, field_lines, fields_json, notice};
use crate::{arguments, progress};

pub fn run(arguments: &arguments::Import) -> Outcome {
    progress::catch_interrupts()?;
    let bar = ProgressBar::no_length().with_style(progress::style()?);
    let mut import = Import::new(&arguments.sources).again(arguments.again).on_progress(|stage| {
        show(&bar, stage);
        progress::unless_interrupted()
    });
    if let Some(format) = &arguments.format {
        import = import.format(format);
    }
    if let Some(threads) = arguments.threads {
        import = import.threads(threads.get());
    }
    let result =
        if arguments.dry_run { preview(arguments, import) } else { store(arguments, import) };
    bar.finish_and_clear();
    let (summary, disk_bytes) = result?;
    for source in summary.sources.iter().filter(|source| source.is_skipped) {
        let path = source.path.display();
        notice(&format!(
            "{path}: skipped, since it is already in the table; --again imports it anyway"
        ));
    }
    Ok(Report {
        failure: None,
        lines: lines(arguments, &summary, disk_bytes),
        json: json(arguments, &summary, disk_bytes),
    })
}

fn show(bar: &ProgressBar, progress: ImportProgress) {
    let (stage, done, total) = match progress {
        ImportProgress::Checking { done, total } => ("checking", done, total),
        ImportProgress::Importing { done, total } => ("importing", done, total),
        _ => return,
    };
    if bar.message() != stage {
        bar.reset();
        bar.set_message(stage);
        bar.set_length(total);
    }
    bar.set_position(done);
}

type Imported = replaydb::Result<(ImportSummary, Option<u64>)>;

fn preview(arguments: &arguments::Import, import: Import<'_>) -> Imported {
    let mut tables = Vec::new();
    if arguments.db.exists() {
        tables = Database::options().read_only(true).open(&arguments.db)?.tables()?;
    }
    Ok((import.preview(tables.iter().find(|table| table.name() == arguments.table))?, None))
}

fn store(arguments: &arguments::Import, import: Import<'_>) -> Imported {
    let is_new = !arguments.db.exists();
    let db = Database::options().keep_open(true).commit_interval(None).open(&arguments.db)?;
    let summary = db.import(&arguments.table, import).inspect_err(|error| {
        if is_new && matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::MissingFile) {
            // The error that brought us here is the one to report.
            let _ = std::fs::remove_file(&arguments.db);
        }
    })?;
    let disk_bytes = db.disk_bytes()?;
    db.close().map(|()| (summary, Some(disk_bytes)))
}

fn source_bytes(summary: &ImportSummary) -> u64 {
    summary.imported().map(|source| source.file_bytes).sum()
}

fn steps_per_second(summary: &ImportSummary) -> u64 {
    ((summary.steps() - summary.resumed_steps) as f64 / summary.elapsed.as_secs_f64()) as u64
}

/// `disk_bytes` is `None` for a dry run.
fn lines(
    arguments: &arguments::Import,
    summary: &ImportSummary,
    disk_bytes: Option<u64>,
) -> Vec<String> {
    let size = |steps, episodes| match disk_bytes {
        Some(_) => format!("{} in {}", count(steps, "step"), count(episodes, "episode")),
        None => count(steps, "step"),
    };
    let mut lines = Vec::new();
    for source in summary.imported() {
        let (path, format) = (source.path.display(), source.format);
        lines.push(format!("{path} ({format}): {}", size(source.steps, source.episodes)));
        lines.extend(remarks(source).iter().map(|remark| format!("  {remark}")));
    }
    let verb = if disk_bytes.is_some() { "imported" } else { "would import" };
    let (total, table) = (size(summary.steps(), summary.episodes()), &arguments.table);
    lines.push(format!("{verb} {total} into table {table}"));
    lines.extend(field_lines(&summary.schema));
    if summary.resumed_steps > 0 {
        lines.push(format!("an earlier run had staged {}", count(summary.resumed_steps, "step")));
    }
    if summary.evicted_steps > 0 {
        lines
            .push(format!("the table's capacity evicted {}", count(summary.evicted_steps, "step")));
    }
    lines.extend(disk_bytes.map(|disk_bytes| {
        format!(
            "read {} in {:.2} s ({} steps/s); {} takes {}",
            HumanBytes(source_bytes(summary)),
            summary.elapsed.as_secs_f64(),
            HumanCount(steps_per_second(summary)),
            arguments.db.display(),
            HumanBytes(disk_bytes),
        )
    }));
    lines
}

fn remarks(source: &SourceSummary) -> Vec<String> {
    let mut remarks = Vec::new();
    if source.splits > 0 {
        let splits = count(source.splits, "place");
        remarks.push(format!("split: in {splits} the next observation is not the following row's"));
    }
    if source.ends_unflagged {
        remarks.push("cut: the last row has no flag, and reads as truncated".into());
    }
    remarks.extend(source.casts.iter().map(|cast| format!("cast: {cast}")));
    remarks.extend(source.left_out.iter().map(|entry| format!("left out: {entry}")));
    remarks
}

fn json(arguments: &arguments::Import, summary: &ImportSummary, disk_bytes: Option<u64>) -> Value {
    let if_read = |number: u64| disk_bytes.map(|_| number);
    let source = |source: &SourceSummary| {
        json!({
            "path": source.path.to_string_lossy(),
            "format": source.format,
            "bytes": source.file_bytes,
            "skipped": source.is_skipped,
            "steps": source.steps,
            "episodes": if_read(source.episodes),
            "splits": if_read(source.splits),
            "ends_unflagged": disk_bytes.map(|_| source.ends_unflagged),
            "casts": source.casts,
            "left_out": source.left_out,
        })
    };
    json!({
        "table": arguments.table,
        "dry_run": arguments.dry_run,
        "steps": summary.steps(),
        "episodes": if_read(summary.episodes()),
        "resumed_steps": summary.resumed_steps,
        "evicted_steps": if_read(summary.evicted_steps),
        "source_bytes": source_bytes(summary),
        "disk_bytes": disk_bytes,
        "seconds": summary.elapsed.as_secs_f64(),
        "steps_per_second": if_read(steps_per_second(summary)),
        "fields": fields_json(Some(&summary.schema)),
        "sources": Value::from_iter(summary.sources.iter().map(source)),
    })
}
