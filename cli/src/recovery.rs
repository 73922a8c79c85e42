//! `verify` and `salvage`.

use std::ffi::OsString;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use replaydb::{Damage, RecoveryOptions};
use serde_json::{Value, json};

use crate::arguments::Verify;
use crate::output::{Outcome, Report, count};
use crate::progress::{self, Bar};
use crate::supervisor::{Ending, supervise};

/// `--json` has them all.
const RANGES_SHOWN: usize = 8;

/// `verify`, or with `out` `salvage`.
pub struct Recovery<'a> {
    pub arguments: &'a Verify,
    pub out: Option<&'a std::path::Path>,
}

impl Recovery<'_> {
    pub fn run_supervised(&self, command_line: (&[OsString], &[OsString])) -> Outcome {
        progress::catch_interrupts()?;
        let (name, activity) =
            if self.out.is_some() { ("salvage", "salvaging") } else { ("check", "checking") };
        let patience = Duration::from_secs(self.arguments.patience.get().into());
        match supervise(command_line, patience, &Bar::new(activity)?)? {
            Ending::Answered(outcome) => outcome,
            Ending::Silent(fate) => {
                let cause = format!("the {name} did not finish: {fate}");
                let failure = Some(format!("{}: {cause}", self.arguments.db.display()));
                let json = json!({"ok": false, "finished": false, "damage": [{"causes": [cause]}]});
                Ok(Report { lines: Vec::new(), json, failure })
            }
        }
    }

    pub fn run(&self, report: &mut dyn FnMut(f64) -> ControlFlow<()>) -> Outcome {
        let (db, options) = (&self.arguments.db, RecoveryOptions::new().on_progress(report));
        let findings = match self.out {
            Some(out) => replaydb::salvage(db, out, options)?,
            None => replaydb::verify(db, options)?,
        };
        let intact = format!(
            "{} in {}, and {}",
            count(findings.steps, "step"),
            count(findings.episodes, "episode"),
            count(findings.checkpoints.len() as u64, "checkpoint")
        );
        let of_one_place = findings.damage.chunk_by(|a, b| place(a) == place(b));
        let mut lines: Vec<String> = of_one_place
            .flat_map(|all| {
                [format!("{}:", place(&all[0]))].into_iter().chain(all.iter().flat_map(describe))
            })
            .collect();
        let (db, first) = (db.display(), findings.damage.first());
        lines.push(match (self.out, first) {
            (Some(out), _) => format!("{}: saved {intact}", out.display()),
            (None, None) => format!("{db}: ok; {intact}"),
            (None, Some(_)) => format!("{db}: damaged; `replaydb salvage` would save {intact}"),
        });
        let failure = first.filter(|_| self.out.is_none());
        let json = json!({
            "ok": first.is_none(),
            "finished": true,
            "steps": findings.steps,
            "episodes": findings.episodes,
            "checkpoints": findings.checkpoints,
            "damage": Value::from_iter(findings.damage.iter().map(damage_json)),
        });
        let failure = failure.map(|first| format!("{db}: {}: {}", place(first), first.causes[0]));
        Ok(Report { lines, json, failure })
    }
}

fn place(damage: &Damage) -> String {
    match (&damage.checkpoint, &damage.table) {
        (Some(checkpoint), Some(table)) => format!("checkpoint {checkpoint:?}, table {table:?}"),
        (Some(checkpoint), None) => format!("checkpoint {checkpoint:?}"),
        (None, Some(table)) => format!("table {table:?}"),
        (None, None) => "the file".into(),
    }
}

fn describe(damage: &Damage) -> Vec<String> {
    let mut lines: Vec<String> = damage.causes.iter().map(|cause| format!("  {cause}")).collect();
    if !damage.steps.is_empty() {
        lines.push(format!("  damaged steps: {}", list(&damage.steps)));
    }
    if !damage.episodes.is_empty() {
        lines.push(format!("  lost episodes: {}", list(&damage.episodes)));
    }
    if damage.lost_steps > 0 {
        lines.push(format!("  lost in all: {}", count(damage.lost_steps, "step")));
    }
    lines
}

fn list(ranges: &[Range<u64>]) -> String {
    let show = |range: &Range<u64>| match range.end - 1 {
        last if last == range.start => last.to_string(),
        last => format!("{} to {last}", range.start),
    };
    let mut shown: Vec<String> = ranges.iter().take(RANGES_SHOWN).map(show).collect();
    if let Some(more @ 1..) = ranges.len().checked_sub(RANGES_SHOWN) {
        shown.push(format!("and {}", count(more as u64, "more range")));
    }
    shown.join(", ")
}

fn damage_json(damage: &Damage) -> Value {
    let pairs = |all: &[Range<u64>]| Value::from_iter(all.iter().map(|r| json!([r.start, r.end])));
    json!({
        "checkpoint": damage.checkpoint,
        "table": damage.table,
        "causes": damage.causes,
        "steps": pairs(&damage.steps),
        "episodes": pairs(&damage.episodes),
        "lost_steps": damage.lost_steps,
    })
}
