//! Dopamine's checkpoints: a ring buffer, saved as a gzipped array for each field.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::error::{Context, Result, bail, error};
use engine::model::{Array, Field};
use rayon::prelude::*;

use crate::import::block::{Block, Span, TRUNCATED, terminated_if};
use crate::import::containers::{Container, Entry, Npz, RowReader};
use crate::import::options::{Done, Options};
use crate::import::source::{Dataset, Opened, Outline, Part, STRING_BYTES, SourceArray};

pub(super) const STORE: &str = "$store$_";
/// A blank row is zero in all of these, which come first among a part's arrays.
const REQUIRED: [&str; 4] = ["terminal", "observation", "action", "reward"];
/// Atari's frame stack, less one.
const USUAL_BLANKS: usize = 3;
/// Blocks have a fixed size, so that a resumed import finds an episode's end in the same one.
const BLOCK_BYTES: usize = 4 << 20;
const TERMINAL: &str = "\"terminal\" is read as terminated, though some agents also set it at a \
    step limit; --done truncated truncates all";

/// What a file `<what>_ckpt.<k>.gz` holds, and of which checkpoint.
pub(super) fn parse_name(path: &Path) -> Option<(&str, u64)> {
    let (what, number) = path.file_name()?.to_str()?.strip_suffix(".gz")?.rsplit_once("_ckpt.")?;
    Some((what, number.parse().ok()?))
}

fn file_name(what: &str, checkpoint: u64) -> String {
    format!("{what}_ckpt.{checkpoint}.gz")
}

/// The file that stands for the checkpoint that `path` is a file of.
pub(super) fn representative(path: &Path) -> Option<PathBuf> {
    Some(path.with_file_name(file_name(&format!("{STORE}observation"), parse_name(path)?.1)))
}

#[derive(Clone)]
struct Checkpoint {
    files: Arc<dyn Container>,
    /// The file of each array that is read, and whether it is a column.
    arrays: Vec<(String, bool)>,
    capacity: u64,
    oldest: u64,
    rows: u64,
    most_blanks: usize,
    /// Whether episodes may end without a `terminal`, which shows only in the blanks after them.
    has_timeouts: bool,
    terminates: bool,
}

fn files_beside(path: &Path, checkpoint: u64) -> Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    for entry in path.with_file_name(".").read_dir()? {
        let path = entry?.path();
        if let Some((what, _)) =
            parse_name(&path).filter(|name| name.1 == checkpoint && !name.0.starts_with('.'))
        {
            files.push((file_name(what, checkpoint), path.clone()));
        }
    }
    files.sort();
    Ok(files)
}

fn add_count(files: &dyn Container, checkpoint: u64) -> Result<u64> {
    let name = file_name("add_count", checkpoint);
    match files.numbers(&name, |count| count as i64)?[..] {
        [count] if count >= 0 => Ok(count as u64),
        _ => bail!(InvalidInput, "{name:?} is not a count"),
    }
}

pub(super) fn open(
    path: &Path,
    earlier: Option<&Path>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    let (_, number) = parse_name(path)
        .ok_or_else(|| error!(InvalidInput, "its name is not {STORE}<field>_ckpt.<k>.gz"))?;
    let beside = files_beside(path, number)?;
    outline.files = beside.iter().map(|file| file.1.clone()).collect();
    let files: Arc<dyn Container> = Arc::new(Npz::of_gzip_files(beside.into_iter())?);
    let stored = |key: &str| file_name(&format!("{STORE}{key}"), number);
    let needed = REQUIRED.map(stored);
    let count_name = file_name("add_count", number);
    files.require(
        "a checkpoint",
        &needed.iter().chain([&count_name]).map(|n| &**n).collect::<Vec<_>>(),
    )?;
    let (capacity, added) = (files.rows_of(&stored("observation"))?, add_count(&*files, number)?);

    let suffix = file_name("", number);
    let extras = files.names_after(STORE).filter_map(|name| name.strip_suffix(&suffix));
    let mut arrays = Vec::new();
    for key in REQUIRED.into_iter().chain(extras.filter(|key| !REQUIRED.contains(key))) {
        let (name, is_wanted) =
            (stored(key), key != "terminal" && outline.wants(options, key, key));
        if !is_wanted && !REQUIRED.contains(&key) {
            continue;
        }
        let rows = files.rows_of(&name)?;
        if rows != capacity {
            bail!(
                InvalidInput,
                "{name:?} has {rows} rows, but {:?} has {capacity}",
                stored("observation")
            );
        }
        let field = Stream::open(&*files, &name, key)?.field;
        field.check()?;
        arrays.push((name, is_wanted));
        if is_wanted {
            outline.add(SourceArray::new(key, field))?;
        }
    }
    // Its length is the stack's plus the update horizon, which is at least 1.
    let invalid = files.entry(&file_name("invalid_range", number)).ok();
    let most_blanks = invalid.and_then(|entry| entry.shape.first()?.checked_sub(2));
    let rows = added.min(capacity);
    let shared = earlier.and_then(added_at).filter(|&before| before <= added);
    let shared = shared.map_or(0, |before| before.saturating_sub(added - rows));
    if shared > 0 {
        let note =
            format!("its first {shared} rows are in the checkpoint before it, and are taken once");
        outline.notes.push(note);
    }
    let checkpoint = Checkpoint {
        has_timeouts: files.has(&file_name("episode_end_indices", number)),
        most_blanks: most_blanks.map_or(USUAL_BLANKS, |most| most as usize),
        terminates: options.done() != Some(Done::Truncated),
        oldest: (added - rows + shared) % capacity.max(1),
        rows: rows - shared,
        files,
        arrays,
        capacity,
    };
    outline.notes.extend(options.done().is_none().then(|| TERMINAL.into()));
    (outline.steps, outline.is_estimate) = (checkpoint.rows, true);
    outline.add_part("", checkpoint.rows);
    Ok((outline, Box::new(checkpoint)))
}

/// `None` for a damaged checkpoint, which is reported when it is opened.
fn added_at(path: &Path) -> Option<u64> {
    let number = parse_name(path)?.1;
    add_count(&Npz::of_gzip_files(files_beside(path, number).ok()?.into_iter()).ok()?, number).ok()
}

struct Stream {
    name: String,
    field: Field,
    reader: Box<dyn RowReader>,
}

impl Stream {
    fn open(files: &dyn Container, name: &str, key: &str) -> Result<Self> {
        let entry = files.entry(name)?;
        let (shape, Entry { rows, .. }) = (entry.row_shape(), entry);
        let (dtype, reader) = rows.map_err(|why| error!(InvalidInput, "{name:?} is {why}"))?;
        Ok(Self { name: name.into(), field: Field::new(key, dtype, &shape), reader })
    }

    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let end = start + rows.len() as u64;
        self.reader.read(start, out, rows).at(|| format!("{:?}, rows {start} to {end}", self.name))
    }
}

impl Dataset for Checkpoint {
    fn part(&self, _: usize, _: &Outline, _: usize) -> Result<Box<dyn Part>> {
        let streams = self.arrays.iter().map(|(name, _)| Stream::open(&*self.files, name, ""));
        let streams = streams.collect::<Result<_>>()?;
        Ok(Box::new(Ring { checkpoint: self.clone(), streams, row: 0, blanks: Some(0) }))
    }
}

struct Ring {
    checkpoint: Checkpoint,
    streams: Vec<Stream>,
    /// Counted from the oldest.
    row: u64,
    /// The blank rows since an episode ended; `None` within one.
    blanks: Option<usize>,
}

fn is_zero(array: &Array, row: usize) -> bool {
    array.row(row).iter().all(|&byte| byte == 0)
}

fn is_blank(arrays: &[Array], row: usize) -> bool {
    arrays[..REQUIRED.len()].iter().all(|array| is_zero(array, row))
}

impl Ring {
    /// So many blank rows within an episode mean that it has ended. Fewer are experience.
    fn telling_blanks(&self) -> usize {
        if self.checkpoint.has_timeouts { self.checkpoint.most_blanks.min(USUAL_BLANKS) } else { 0 }
    }

    /// Fills some of `rows`, and returns how many.
    fn fill(&mut self, arrays: &mut [Array], rows: Range<usize>) -> Result<usize> {
        let Checkpoint { capacity, oldest, rows: total, .. } = self.checkpoint;
        let start = (oldest + self.row) % capacity.max(1);
        let count = (rows.len() as u64).min(total - self.row).min(capacity - start) as usize;
        let read = |(stream, out): (&mut Stream, _)| {
            stream.read(start, out, rows.start..rows.start + count)
        };
        let results: Vec<Result<()>> = self.streams.par_iter_mut().zip(arrays).map(read).collect();
        self.row += count as u64;
        results.into_iter().collect::<Result<()>>().map(|()| count)
    }

    fn spans(&mut self, arrays: &[Array], rows: usize) -> Vec<Span> {
        let (Checkpoint { most_blanks, terminates, .. }, telling) =
            (&self.checkpoint, self.telling_blanks());
        let (mut spans, mut start) = (Vec::new(), 0);
        for row in 0..rows {
            let is_padding = match self.blanks {
                Some(blanks) => blanks < *most_blanks && is_blank(arrays, row),
                None => {
                    telling > 0
                        && (row..row + telling).all(|row| row < rows && is_blank(arrays, row))
                }
            };
            if is_padding {
                spans.extend(self.blanks.is_none().then(|| Span::episode(start..row, TRUNCATED)));
                (self.blanks, start) = (Some(self.blanks.unwrap_or(0) + 1), row + 1);
            } else if is_zero(&arrays[0], row) {
                self.blanks = None;
            } else {
                spans.push(Span::episode(start..row + 1, terminated_if(*terminates)));
                (self.blanks, start) = (Some(0), row + 1);
            }
        }
        spans.push(Span::open(start..rows));
        spans
    }
}

impl Part for Ring {
    fn read(&mut self, _: usize) -> Result<(Block, bool)> {
        let widths = self.streams.iter().map(|stream| stream.field.width().unwrap_or(STRING_BYTES));
        let usual = (BLOCK_BYTES / widths.sum::<usize>().max(1)).max(1);
        let (room, total) = (usual + self.telling_blanks(), self.checkpoint.rows);
        let zeroed =
            |stream: &Stream| Array::try_zeroed_rows(stream.field.dtype, room, &stream.field.shape);
        let mut arrays = self.streams.iter().map(zeroed).collect::<Result<Vec<_>>>()?;
        let mut rows = self.fill(&mut arrays, 0..usual)?;
        // Blank rows are judged together.
        while rows < room && self.row < total && is_blank(&arrays, rows - 1) {
            rows += self.fill(&mut arrays, rows..rows + 1)?;
        }
        let spans = self.spans(&arrays, rows);
        let wanted = arrays.iter().zip(&self.checkpoint.arrays).filter(|pair| pair.1.1);
        let arrays = wanted.map(|pair| pair.0.copy_of_rows(0..rows)).collect::<Result<_>>()?;
        Ok((Block { rows, arrays, spans }, self.row == total))
    }
}
