//! Dopamine's checkpoints: a ring buffer, saved as a gzipped array for each field.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::{Array, Field, Result, bail, error};
use rayon::prelude::*;

use crate::containers::{ArrayFile, ArrayReader, Container, NpzFile};
use crate::errors::in_order;
use crate::import::source::{
    Dataset, Done, Listing, Opened, OpenedPart, Part, SourceBlock, SourceColumn, Span, TRUNCATED,
    terminated_if,
};
use crate::values::{guessed_width, is_blank, zeroed};

const STORE: &str = "$store$_";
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

fn name_of(what: &str, checkpoint: u64) -> String {
    format!("{what}_ckpt.{checkpoint}.gz")
}

pub(super) fn is_stored_field(path: &Path) -> bool {
    parse_name(path).is_some_and(|name| name.0.starts_with(STORE))
}

/// The file that stands for the checkpoint that `path` is a file of.
pub(super) fn representative(path: &Path) -> Option<PathBuf> {
    Some(path.with_file_name(name_of(&format!("{STORE}observation"), parse_name(path)?.1)))
}

struct SavedRing {
    files: ArrayFile,
    /// The file of each array that is read, what it holds, and whether it is a column.
    arrays: Vec<(String, Field, bool)>,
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
            files.push((name_of(what, checkpoint), path.clone()));
        }
    }
    files.sort();
    Ok(files)
}

fn add_count(files: &dyn Container, checkpoint: u64) -> Result<u64> {
    let name = name_of("add_count", checkpoint);
    match files.numbers(&name, |count| count as i64)?[..] {
        [count] if count >= 0 => Ok(count as u64),
        _ => bail!(InvalidInput, "{name:?} is not a count"),
    }
}

pub(super) fn open(path: &Path, earlier: Option<&Path>, listing: &mut Listing) -> Opened {
    let (_, number) = parse_name(path)
        .ok_or_else(|| error!(InvalidInput, "its name is not {STORE}<field>_ckpt.<k>.gz"))?;
    let beside = files_beside(path, number)?;
    listing.files = beside.iter().map(|file| file.1.clone()).collect();
    let files: ArrayFile = Arc::new(NpzFile::of_gzip_files(beside)?);
    let stored = |key: &str| name_of(&format!("{STORE}{key}"), number);
    for name in REQUIRED.map(stored).into_iter().chain([name_of("add_count", number)]) {
        files.require("a checkpoint", &[&name])?;
    }
    let measure = stored("observation");
    let (capacity, added) = (files.rows_of(&measure)?, add_count(&*files, number)?);

    let suffix = name_of("", number);
    let extras = files.names_after(STORE).filter_map(|name| name.strip_suffix(&suffix));
    let mut arrays = Vec::new();
    for key in REQUIRED.into_iter().chain(extras.filter(|key| !REQUIRED.contains(key))) {
        let (name, is_wanted) = (stored(key), key != "terminal" && listing.wants(key, key));
        if !is_wanted && !REQUIRED.contains(&key) {
            continue;
        }
        let rows = files.rows_of(&name)?;
        if rows != capacity {
            bail!(InvalidInput, "{name:?} has {rows} rows, but {measure:?} has {capacity}");
        }
        let field = files.reader(&name)?.field(key);
        field.check()?;
        arrays.push((name, field.clone(), is_wanted));
        if is_wanted {
            listing.add(SourceColumn::new(key, field))?;
        }
    }
    // Its length is the stack's plus the update horizon, which is at least 1.
    let invalid = files.reader(&name_of("invalid_range", number)).ok();
    let most_blanks = invalid.and_then(|entry| entry.shape.first()?.checked_sub(2));
    let rows = added.min(capacity);
    let shared = earlier.and_then(added_at).filter(|&before| before <= added);
    let shared = shared.map_or(0, |before| before.saturating_sub(added - rows));
    let note =
        format!("its first {shared} rows are in the checkpoint before it, and are taken once");
    listing.note_if(shared > 0, &note);
    let checkpoint = SavedRing {
        has_timeouts: files.has(&name_of("episode_end_indices", number)),
        most_blanks: most_blanks.map_or(USUAL_BLANKS, |most| most as usize),
        terminates: listing.options.done() != Some(Done::Truncated),
        oldest: (added - rows + shared) % capacity.max(1),
        rows: rows - shared,
        files,
        arrays,
        capacity,
    };
    listing.note_if(listing.options.done().is_none(), TERMINAL);
    (listing.steps, listing.is_estimate) = (checkpoint.rows, true);
    listing.add_part("", checkpoint.rows);
    Ok(Arc::new(checkpoint))
}

/// `None` for a damaged checkpoint, which is reported when it is opened.
fn added_at(path: &Path) -> Option<u64> {
    let number = parse_name(path)?.1;
    add_count(&NpzFile::of_gzip_files(files_beside(path, number).ok()?).ok()?, number).ok()
}

impl Dataset for SavedRing {
    fn part(self: Arc<Self>, _: usize, _: &Listing, _: usize) -> OpenedPart {
        let readers =
            self.arrays.iter().map(|array| self.files.reader(&array.0)).collect::<Result<_>>()?;
        Ok(Box::new(Ring { checkpoint: self, readers, row: 0, blanks: Some(0) }))
    }
}

struct Ring {
    checkpoint: Arc<SavedRing>,
    readers: Vec<ArrayReader>,
    /// Counted from the oldest.
    row: u64,
    /// The blank rows since an episode ended; `None` within one.
    blanks: Option<usize>,
}

fn is_blank_row(arrays: &[Array], row: usize) -> bool {
    arrays[..REQUIRED.len()].iter().all(|array| is_blank(array.row(row)))
}

impl Ring {
    /// So many blank rows within an episode mean that it has ended. Fewer are experience.
    fn telling_blanks(&self) -> usize {
        if self.checkpoint.has_timeouts { self.checkpoint.most_blanks.min(USUAL_BLANKS) } else { 0 }
    }

    /// Fills some of `rows`, and returns how many.
    fn fill(&mut self, arrays: &mut [Array], rows: Range<usize>) -> Result<usize> {
        let SavedRing { capacity, oldest, rows: total, .. } = *self.checkpoint;
        let start = (oldest + self.row) % capacity.max(1);
        let count = (rows.len() as u64).min(total - self.row).min(capacity - start) as usize;
        let rows = rows.start..rows.start + count;
        let readers = self.readers.par_iter_mut().zip(arrays);
        in_order(readers.map(|(reader, out)| reader.read(start, out, rows.clone())))?;
        self.row += count as u64;
        Ok(count)
    }

    fn spans(&mut self, arrays: &[Array], rows: usize) -> Vec<Span> {
        let SavedRing { most_blanks, terminates, .. } = *self.checkpoint;
        let (mut spans, mut start, telling) = (Vec::new(), 0, self.telling_blanks());
        for row in 0..rows {
            let is_padding = match self.blanks {
                Some(blanks) => blanks < most_blanks && is_blank_row(arrays, row),
                None => {
                    telling > 0
                        && (row..row + telling).all(|row| row < rows && is_blank_row(arrays, row))
                }
            };
            if is_padding {
                spans.extend(self.blanks.is_none().then(|| Span::episode(start..row, TRUNCATED)));
                (self.blanks, start) = (Some(self.blanks.unwrap_or(0) + 1), row + 1);
            } else if is_blank(arrays[0].row(row)) {
                self.blanks = None;
            } else {
                spans.push(Span::episode(start..row + 1, terminated_if(terminates)));
                (self.blanks, start) = (Some(0), row + 1);
            }
        }
        spans.push(Span::open(start..rows));
        spans
    }
}

impl Part for Ring {
    fn read(&mut self, _: usize) -> Result<(SourceBlock, bool)> {
        let fields = self.checkpoint.arrays.iter().map(|array| &array.1);
        let usual = (BLOCK_BYTES / fields.clone().map(guessed_width).sum::<usize>().max(1)).max(1);
        let (room, total) = (usual + self.telling_blanks(), self.checkpoint.rows);
        let mut arrays = fields.map(|field| zeroed(field, room)).collect::<Result<Vec<_>>>()?;
        let mut rows = self.fill(&mut arrays, 0..usual)?;
        // Blank rows are judged together.
        while rows < room && self.row < total && is_blank_row(&arrays, rows - 1) {
            rows += self.fill(&mut arrays, rows..rows + 1)?;
        }
        let spans = self.spans(&arrays, rows);
        let wanted = arrays.iter().zip(&self.checkpoint.arrays).filter(|pair| pair.1.2);
        let arrays = wanted.map(|pair| pair.0.copy_of_rows(0..rows)).collect::<Result<_>>()?;
        Ok((SourceBlock { rows, arrays, spans }, self.row == total))
    }
}
