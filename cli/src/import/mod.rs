mod arguments;
mod bar;

use std::collections::HashSet;

pub use arguments::Arguments;
pub use bar::ImportBar;
use indicatif::{HumanBytes, HumanCount};
use replaydb::{Database, ErrorKind, Field, Import, ImportSummary, SourceSummary};
use serde_json::{Value, json};

use crate::output::{Outcome, Report, columns, count, fields_json, notice};
use crate::progress;

/// Further sources of the same kind are only counted.
const SOURCES_SHOWN: usize = 20;

pub fn run(arguments: &Arguments) -> Outcome {
    progress::catch_interrupts()?;
    let bar = ImportBar::default();
    let import = arguments.to_import().on_progress(|stage| {
        bar.show(stage);
        progress::unless_interrupted()
    });
    let result =
        if arguments.dry_run { preview(arguments, import) } else { store(arguments, import, &bar) };
    drop(bar);
    let (summary, disk_bytes) = result?;
    for source in summary.sources.iter().filter(|source| source.is_skipped) {
        let path = source.path.display();
        notice(&format!(
            "{path}: skipped, since it is already in the table; --again imports it anyway"
        ));
    }
    for source in summary.imported() {
        let path = source.path.display();
        source.warnings.iter().for_each(|warning| notice(&format!("warning: {path}: {warning}")));
    }
    summary.non_finite.iter().for_each(|found| notice(&format!("warning: field {found}")));
    Ok(Report::new(lines(arguments, &summary, disk_bytes), json(arguments, &summary, disk_bytes)))
}

type Imported = replaydb::Result<(ImportSummary, Option<u64>)>;

fn preview(arguments: &Arguments, import: Import<'_>) -> Imported {
    let mut tables = Vec::new();
    if arguments.db.exists() {
        tables = Database::options().read_only(true).open(&arguments.db)?.tables()?;
    }
    Ok((import.preview(tables.iter().find(|table| table.name() == arguments.table))?, None))
}

fn store(arguments: &Arguments, import: Import<'_>, bar: &ImportBar) -> Imported {
    let is_new = !arguments.db.exists();
    let db = Database::options().keep_open(true).commit_interval(None).open(&arguments.db)?;
    let summary = db.import(&arguments.table, import).inspect_err(|error| {
        let has_nothing_to_resume = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::MissingFile => true,
            ErrorKind::Denied | ErrorKind::Disconnected => !bar.is_importing(),
            _ => false,
        };
        if is_new && has_nothing_to_resume {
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
fn lines(arguments: &Arguments, summary: &ImportSummary, disk_bytes: Option<u64>) -> Vec<String> {
    let size = |steps, episodes, is_estimate| match disk_bytes {
        Some(_) => format!("{} in {}", count(steps, "step"), count(episodes, "episode")),
        None if arguments.max_episodes.is_some() => {
            format!("up to {}", count(steps, "step"))
        }
        None => format!("{}{}", if is_estimate { "about " } else { "" }, count(steps, "step")),
    };
    let (mut lines, mut said, mut hidden) = (Vec::new(), HashSet::new(), 0);
    for (number, source) in summary.imported().enumerate() {
        let mut remarks = counted_remarks(source);
        let news: Vec<_> = other_remarks(source).filter(|r| said.insert(r.clone())).collect();
        if number >= SOURCES_SHOWN && news.is_empty() && remarks.is_empty() {
            hidden += 1;
            continue;
        }
        remarks.extend(if number < SOURCES_SHOWN { other_remarks(source).collect() } else { news });
        let (path, format) = (source.path.display(), source.format);
        let size = size(source.steps, source.episodes, source.is_estimate);
        lines.push(format!("{path} ({format}): {size}"));
        lines.extend(remarks.iter().map(|remark| format!("  {remark}")));
    }
    lines.extend((hidden > 0).then(|| format!("and {} like these", count(hidden, "more source"))));
    let verb = if disk_bytes.is_some() { "imported" } else { "would import" };
    let is_estimate = summary.imported().any(|source| source.is_estimate);
    let total = size(summary.steps(), summary.episodes(), is_estimate);
    lines.push(format!("{verb} {total} into table {}", arguments.table));
    lines.extend(field_lines(summary));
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

/// Each field, with the first source's name for it.
fn field_lines(summary: &ImportSummary) -> Vec<String> {
    let (fields, first) = (summary.schema.fields(), summary.imported().next());
    let width = fields.iter().map(|field| field.to_string().len()).max().unwrap_or(0);
    let describe = |field: &Field| {
        let origin = first.and_then(|first| first.mapping.iter().find(|m| m.0 == field.name()));
        match origin.filter(|origin| origin.0 != origin.1) {
            Some((_, key)) => format!("{:width$}  from {key}", field.to_string()),
            None => field.to_string(),
        }
    };
    columns(fields.iter().map(|field| (field.name(), describe(field))))
}

fn counted_remarks(source: &SourceSummary) -> Vec<String> {
    let mut remarks = Vec::new();
    if source.splits > 0 {
        let splits = count(source.splits, "place");
        remarks.push(format!("split: in {splits} the next observation is not the following row's"));
    }
    if source.cuts > 0 {
        let cuts = count(source.cuts, "episode");
        remarks.push(format!("cut: {cuts} ended with no flag, which reads as truncated"));
    }
    remarks
}

fn other_remarks(source: &SourceSummary) -> impl Iterator<Item = String> {
    [("note", &source.notes), ("cast", &source.casts), ("left out", &source.left_out)]
        .into_iter()
        .flat_map(|(kind, texts)| texts.iter().map(move |text| format!("{kind}: {text}")))
}

fn json(arguments: &Arguments, summary: &ImportSummary, disk_bytes: Option<u64>) -> Value {
    let if_read = |number: u64| disk_bytes.map(|_| number);
    let source = |source: &SourceSummary| {
        json!({
            "path": source.path.to_string_lossy(),
            "format": source.format,
            "bytes": source.file_bytes,
            "skipped": source.is_skipped,
            "steps": source.steps,
            "steps_are_estimated": source.is_estimate,
            "episodes": if_read(source.episodes),
            "splits": if_read(source.splits),
            "cuts": if_read(source.cuts),
            "mapping": Value::from_iter(source.mapping.iter().cloned()),
            "casts": source.casts,
            "left_out": source.left_out,
            "notes": source.notes,
            "warnings": source.warnings,
        })
    };
    json!({
        "table": arguments.table,
        "dry_run": arguments.dry_run,
        "steps": summary.steps(),
        "episodes": if_read(summary.episodes()),
        "resumed_steps": summary.resumed_steps,
        "evicted_steps": if_read(summary.evicted_steps),
        "non_finite": disk_bytes.map(|_| &summary.non_finite),
        "source_bytes": source_bytes(summary),
        "disk_bytes": disk_bytes,
        "seconds": summary.elapsed.as_secs_f64(),
        "steps_per_second": if_read(steps_per_second(summary)),
        "fields": fields_json(Some(&summary.schema)),
        "sources": Value::from_iter(summary.sources.iter().map(source)),
    })
}
