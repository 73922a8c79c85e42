//! Layouts in which an episode of T steps has T + 1 rows: OGBench, ExORL, V-D4RL and Dreamer.

use std::path::PathBuf;
use std::sync::Arc;

use engine::model::{Context, Result, bail};

use super::arrays::Timing::{Final, Following, Own};
use super::arrays::{ArrayGroup, Pick, Timing, assemble, picks, runs};
use crate::containers::{ArrayFile, NpzFile, file_name};
use crate::import::source::{CUT, Listing, Opened, Span, TRUNCATED, spans_within, terminated_if};

const FLAGS: [&str; 5] = ["is_first", "is_last", "is_terminal", "step_type", "terminals"];
/// What Dreamer's agent adds to the environment's values.
const OF_THE_AGENT: [&str; 4] = ["log", "dyn/", "enc/", "dec/"];
const OGBENCH: &str = "\"terminals\" marks an episode's final observation, whose action is left \
    out; all episodes are truncated";
const ARRIVES_LATER: &str =
    "a step's action and reward are in the following row, and the first row's are placeholders";

/// `action` is the row that has the action taken at an observation.
fn picks_of(file: &ArrayFile, action: Timing) -> Vec<Pick> {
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
    let other = |key: &str| {
        let is_agents = OF_THE_AGENT.iter().any(|start| key.starts_with(start));
        if is_agents || ["stepid", "id"].contains(&key) {
            return Some(Pick::extra(key, Own));
        }
        let pick = || Pick::new(key, format!("{group}{key}"), Final);
        (!FLAGS.contains(&key)).then(|| Pick { is_optional: !file.has_rows(key), ..pick() })
    };
    let mut all = picks(file.names(), &known, other);
    all.sort_by_key(|pick| !pick.name.starts_with("observation"));
    all
}

pub(super) fn open_ogbench(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("OGBench's layout", &["observations", "actions", "terminals"])?;
    let mut group = ArrayGroup::new(file, "", "observations")?;
    for (rows, has_ended) in runs(file.flags("terminals", group.rows)?.into_iter()) {
        group.spans.push(Span::with_final_row(rows, if has_ended { TRUNCATED } else { CUT }));
    }
    listing.notes.push(OGBENCH.into());
    assemble(listing, picks_of(file, Own), vec![group])
}

/// Whether each row is a terminal state.
fn terminals(file: &ArrayFile, rows: u64) -> Result<Vec<bool>> {
    match (file.has("is_terminal"), file.has("discount")) {
        (true, _) => file.flags("is_terminal", rows),
        (_, true) => file.flags_by("discount", rows, |discount| discount == 0.0),
        _ => Ok(Vec::new()),
    }
}

pub(super) fn open_episode(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("an episode's file", &["action", "reward"])?;
    let mut group = ArrayGroup::new(file, "", "reward")?;
    let flags = |name| if file.has(name) { file.flags(name, group.rows) } else { Ok(Vec::new()) };
    if let Some(row) = flags("is_first")?.iter().rposition(|&is| is).filter(|&row| row > 0) {
        bail!(
            InvalidInput,
            "\"is_first\" is set in row {row}, so it has several episodes; if it is a chunk of DreamerV3, give --format dreamerv3"
        );
    }
    let end = match terminals(file, group.rows)?.last() == Some(&true) {
        false if flags("is_last")?.last() == Some(&false) => CUT,
        terminated => terminated_if(terminated),
    };
    group.spans = vec![Span::with_final_row(group.all_rows(), end)];
    listing.notes.push(ARRIVES_LATER.into());
    assemble(listing, picks_of(file, Following), vec![group])
}

fn spans_of(firsts: &[bool], lasts: &[bool], terminals: &[bool]) -> Vec<Span> {
    let ends = (0..lasts.len()).map(|row| lasts[row] || firsts.get(row + 1) == Some(&true));
    let span = |(rows, _): (std::ops::Range<usize>, bool)| {
        let (last, end) = (rows.end - 1, terminated_if(terminals.get(rows.end - 1) == Some(&true)));
        Span::with_final_row(rows, if lasts[last] { end } else { CUT })
    };
    runs(ends).into_iter().map(span).collect()
}

pub(super) fn open_vd4rl(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("V-D4RL's layout", &["observation", "action", "reward", "step_type"])?;
    let mut group = ArrayGroup::new(file, "", "observation")?;
    let is_unknown =
        file.flags_by("step_type", group.rows, |kind| ![0.0, 1.0, 2.0].contains(&kind))?;
    if let Some(row) = is_unknown.iter().position(|&is| is) {
        bail!(InvalidInput, "\"step_type\" is not 0, 1 or 2 in row {row}");
    }
    let firsts = file.flags_by("step_type", group.rows, |kind| kind == 0.0)?;
    let lasts = file.flags_by("step_type", group.rows, |kind| kind == 2.0)?;
    group.spans = spans_of(&firsts, &lasts, &terminals(file, group.rows)?);
    listing.notes.push(ARRIVES_LATER.into());
    assemble(listing, picks_of(file, Following), vec![group])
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
pub(super) fn open_dreamer(chain: &[PathBuf], listing: &mut Listing) -> Opened {
    let (mut groups, mut flags) = (Vec::new(), [Vec::new(), Vec::new(), Vec::new()]);
    for path in chain {
        let name = file_name(path);
        let mut open = || {
            let file: ArrayFile = Arc::new(NpzFile::open(path)?);
            file.require("a DreamerV3 chunk", &["reward", "is_first", "is_last", "is_terminal"])?;
            let mut group = ArrayGroup::new(&file, "", "is_first")?;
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
            _ => ArrayGroup { name: name.to_string(), ..open().at(|| &name)? },
        });
    }
    let (spans, mut start) = (spans_of(&flags[0], &flags[1], &flags[2]), 0);
    for group in &mut groups {
        group.spans = spans_within(&spans, start..start + group.rows as usize);
        start += group.rows as usize;
    }
    let all = groups.first().map(|first| picks_of(&first.container, Own)).unwrap_or_default();
    listing.notes.push("a step's reward is in the following row".into());
    assemble(listing, all, groups)
}
