//! Layouts in which an episode of T steps has T + 1 rows: OGBench, ExORL, V-D4RL and Dreamer.

use std::path::PathBuf;
use std::sync::Arc;

use engine::model::error::{Context, Result, bail};

use super::arrays::Timing::{Final, Following, Own};
use super::arrays::{Group, Pick, Timing, assemble, picks, runs};
use crate::import::block::{CUT, Span, TRUNCATED, spans_within, terminated_if};
use crate::import::containers::{Container, Npz};
use crate::import::options::Options;
use crate::import::source::{Opened, Outline};

const FLAGS: [&str; 5] = ["is_first", "is_last", "is_terminal", "step_type", "terminals"];
/// What Dreamer's agent adds to the environment's values.
const OF_THE_AGENT: [&str; 4] = ["log", "dyn/", "enc/", "dec/"];
const OGBENCH: &str = "\"terminals\" marks an episode's final observation, whose action is left \
    out; all episodes are truncated";
const ARRIVES_LATER: &str =
    "a step's action and reward are in the following row, and the first row's are placeholders";

/// `action` is the row that has the action taken at an observation.
fn picks_of(file: &dyn Container, action: Timing) -> Vec<Pick> {
    let known = [
        ("observation", "observation", Final),
        ("observations", "observation", Final),
        ("action", "action", action),
        ("actions", "action", action),
        ("reward", "reward", Following),
        ("discount", "discount", Following),
        ("logprob", "logprob", action),
    ];
    let group =
        if file.has("observation") || file.has("observations") { "" } else { "observation/" };
    let other = |key: &str| match key {
        _ if FLAGS.contains(&key) => None,
        "stepid" | "id" => Some(Pick::new(key, key, Own).optional()),
        _ if OF_THE_AGENT.iter().any(|start| key.starts_with(start)) => {
            Some(Pick::new(key, key, Own).optional())
        }
        _ => {
            let is_per_step = file.entry(key).is_ok_and(|e| !e.shape.is_empty() && e.rows.is_ok());
            Some(Pick {
                is_optional: !is_per_step,
                ..Pick::new(key, format!("{group}{key}"), Final)
            })
        }
    };
    let mut all = picks(file.names().iter().map(String::as_str), &known, other);
    all.sort_by_key(|pick| !pick.name.starts_with("observation"));
    all
}

pub(super) fn open_ogbench(
    file: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    file.require("OGBench's layout", &["observations", "actions", "terminals"])?;
    let mut group = Group::new(&file, "", "observations")?;
    for (rows, has_ended) in runs(file.flags("terminals", group.rows)?.into_iter()) {
        group.spans.push(Span::with_final_row(rows, if has_ended { TRUNCATED } else { CUT }));
    }
    outline.notes.push(OGBENCH.into());
    assemble(outline, picks_of(&*file, Own), vec![group], options)
}

/// Whether each row is a terminal state.
fn terminals(file: &dyn Container, rows: u64) -> Result<Vec<bool>> {
    match (file.has("is_terminal"), file.has("discount")) {
        (true, _) => file.flags("is_terminal", rows),
        (_, true) => file.flags_by("discount", rows, |discount| discount == 0.0),
        _ => Ok(Vec::new()),
    }
}

pub(super) fn open_episode(
    file: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    file.require("an episode's file", &["action", "reward"])?;
    let mut group = Group::new(&file, "", "reward")?;
    let flags = |name| if file.has(name) { file.flags(name, group.rows) } else { Ok(Vec::new()) };
    if let Some(row) = flags("is_first")?.iter().rposition(|&is| is).filter(|&row| row > 0) {
        bail!(
            InvalidInput,
            "\"is_first\" is set in row {row}, so it has several episodes; if it is a chunk of DreamerV3, give --format dreamerv3"
        );
    }
    let end = match terminals(&*file, group.rows)?.last() == Some(&true) {
        false if flags("is_last")?.last() == Some(&false) => CUT,
        terminated => terminated_if(terminated),
    };
    group.spans = vec![Span::with_final_row(group.all_rows(), end)];
    outline.notes.push(ARRIVES_LATER.into());
    assemble(outline, picks_of(&*file, Following), vec![group], options)
}

fn spans_of(firsts: &[bool], lasts: &[bool], terminals: &[bool]) -> Vec<Span> {
    let ends = (0..lasts.len()).map(|row| lasts[row] || firsts.get(row + 1) == Some(&true));
    let span = |(rows, _): (std::ops::Range<usize>, bool)| {
        let (is_last, is_terminal) =
            (lasts[rows.end - 1], terminals.get(rows.end - 1) == Some(&true));
        Span::with_final_row(rows, if is_last { terminated_if(is_terminal) } else { CUT })
    };
    runs(ends).into_iter().map(span).collect()
}

pub(super) fn open_vd4rl(
    file: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    file.require("V-D4RL's layout", &["observation", "action", "reward", "step_type"])?;
    let mut group = Group::new(&file, "", "observation")?;
    let is_unknown =
        file.flags_by("step_type", group.rows, |kind| ![0.0, 1.0, 2.0].contains(&kind))?;
    if let Some(row) = is_unknown.iter().position(|&is| is) {
        bail!(InvalidInput, "\"step_type\" is not 0, 1 or 2 in row {row}");
    }
    let firsts = file.flags_by("step_type", group.rows, |kind| kind == 0.0)?;
    let lasts = file.flags_by("step_type", group.rows, |kind| kind == 2.0)?;
    group.spans = spans_of(&firsts, &lasts, &terminals(&*file, group.rows)?);
    outline.notes.push(ARRIVES_LATER.into());
    assemble(outline, picks_of(&*file, Following), vec![group], options)
}

/// The name of a DreamerV3 chunk: `<time>-<id>-<successor's id>-<rows>.npz`.
pub(super) struct ChunkName<'a> {
    pub id: &'a str,
    pub successor: &'a str,
    pub rows: u64,
}

impl<'a> ChunkName<'a> {
    pub fn of(path: &'a std::path::Path) -> Option<Self> {
        let stem = path.file_name()?.to_str()?.strip_suffix(".npz")?;
        let [time, id, successor, rows] = *stem.split('-').collect::<Vec<_>>() else { return None };
        let is_time = time.as_bytes().get(8) == Some(&b'T') && time.starts_with(char::is_numeric);
        Some(Self { id, successor, rows: rows.parse().ok().filter(|_| is_time)? })
    }
}

/// `chain` is a chunk and its successors.
pub(super) fn open_dreamer(
    chain: &[PathBuf],
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    let (mut groups, mut flags) = (Vec::new(), [Vec::new(), Vec::new(), Vec::new()]);
    for path in chain {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut open = || {
            let file: Arc<dyn Container> = Arc::new(Npz::open(path)?);
            file.require("a DreamerV3 chunk", &["reward", "is_first", "is_last", "is_terminal"])?;
            let mut group = Group::new(&file, "", "is_first")?;
            // Early versions save a chunk at its full size, however few rows it has.
            let (stored, named) =
                (group.rows, ChunkName::of(path).map_or(group.rows, |name| name.rows));
            if named > stored {
                bail!(InvalidInput, "its name says {named} rows, but \"is_first\" has {stored}");
            }
            for (all, key) in flags.iter_mut().zip(FLAGS) {
                all.extend(&file.flags(key, stored)?[..named as usize]);
            }
            (group.rows, group.runs_on) = (named, true);
            Ok(group)
        };
        groups.push(match chain.len() {
            1 => open()?,
            _ => Group { name: name.to_string(), ..open().at(|| &name)? },
        });
    }
    let (spans, mut start) = (spans_of(&flags[0], &flags[1], &flags[2]), 0);
    for group in &mut groups {
        group.spans = spans_within(&spans, start..start + group.rows as usize);
        start += group.rows as usize;
    }
    let all = groups.first().map(|first| picks_of(&*first.container, Own)).unwrap_or_default();
    outline.notes.push("a step's reward is in the following row".into());
    assemble(outline, all, groups, options)
}
