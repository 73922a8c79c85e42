//! Which line of CSV is the first row, with which separator, and whether that is a header.

use engine::model::{Result, error};

use super::rows::cells_of;
use super::stream::{TextStream, is_line_end};
use crate::import::readers::logs::cells::{CellNumbers, LogCell};
use crate::import::readers::logs::notation::Notation;
use crate::import::readers::names::Named;
use crate::import::source::Choices;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far the header is looked for, and how much of each line is looked at.
const SEARCHED_LINES: u64 = 32;
const SEARCHED_BYTES: usize = 1 << 20;
const SEARCHED_LINE_BYTES: usize = 16 << 10;

/// How many of a line's cells are of each kind.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// Those that are not empty.
    filled: usize,
    /// Names that have a meaning.
    known: usize,
    /// Numbers and lists, and those of them that are only digits, as a name may be.
    numbers: usize,
    counts: usize,
}

impl Tally {
    fn of(cells: &[String], separator: u8) -> Self {
        let (mut tally, choices) = (Self::default(), Choices::default());
        let mut numbers = CellNumbers::new(notation_of(separator));
        let cells = cells.iter().map(|cell| cell.trim_matches(['"', '#', ' ', '\t']));
        for cell in cells.filter(|cell| !cell.is_empty()) {
            let is_number = matches!(numbers.read_csv(cell), LogCell::Numbers(..))
                && cell.contains(|letter: char| letter.is_ascii_digit());
            tally.filled += 1;
            tally.known += usize::from(Named::new(cell, &choices).meaning.is_some());
            tally.numbers += usize::from(is_number);
            tally.counts += usize::from(cell.bytes().all(|byte| byte.is_ascii_digit()));
        }
        tally
    }
}

pub(super) fn notation_of(separator: u8) -> Notation {
    Notation { allows_decimal_comma: separator != b',', thousands: None }
}

#[derive(Clone, Copy)]
pub(super) struct FirstRow {
    pub line: u64,
    pub separator: u8,
    /// Whether there is text above it.
    pub has_title: bool,
}

/// The separator that makes the most sense of a line, and what the line then has.
fn divide(line: &[u8], columns: Option<usize>) -> (u8, Tally) {
    let line = &line[..line.len().min(SEARCHED_LINE_BYTES)];
    let judge = |separator| {
        let cells = cells_of(line, separator);
        let tally @ Tally { filled, known, numbers, .. } = Tally::of(&cells, separator);
        // Commas are also within values, and cut those into pieces that are no numbers.
        let clarity = columns.filter(|_| known < 2).map(|columns| {
            (numbers * SEARCHED_LINE_BYTES / filled.max(1), cells.len() == columns, cells.len())
        });
        let rank = (if clarity.is_some() { 0 } else { known }, clarity, filled);
        (rank, (separator, tally))
    };
    let best = SEPARATORS.into_iter().rev().map(judge).max_by_key(|judged| judged.0);
    best.map(|best| best.1).unwrap_or_default()
}

impl FirstRow {
    /// The first line with several known names, or else the first with several cells. If the user
    /// has named so many `columns`, only a comment is passed over, since a row may have one value.
    pub fn find(mut stream: TextStream, columns: Option<usize>) -> Result<Self> {
        let (mut line, mut bytes, mut first_text) = (Vec::new(), 0, None);
        let (mut best, mut best_rank) = (None, (false, false));
        while stream.line <= SEARCHED_LINES && bytes < SEARCHED_BYTES && best_rank != (true, true) {
            let number = stream.line;
            line.clear();
            let has_more = stream.take_until(&mut line, is_line_end)?;
            bytes += line.len();
            let is_blank =
                line.iter().all(|byte| byte.is_ascii_whitespace() || b",;|".contains(byte));
            if !is_blank && !line.starts_with(b"sep=") && !line.starts_with(b"\"sep=") {
                let (separator, Tally { filled, known, .. }) = divide(&line, columns);
                let rank =
                    (known > 1, (filled > 1 || columns.is_some()) && !line.starts_with(b"#"));
                let has_title = *first_text.get_or_insert(number) < number;
                if best.is_none() || rank > best_rank {
                    (best, best_rank) = (Some(Self { line: number, separator, has_title }), rank);
                }
            }
            if !has_more {
                break;
            }
        }
        best.ok_or_else(|| {
            error!(InvalidInput, "it has no row in its first {SEARCHED_LINES} lines")
        })
    }

    /// Whether the row's cells are names. Digits are, beside a known name or if an option has one.
    pub fn is_header(self, cells: &[String], choices: &Choices) -> bool {
        let Tally { known, numbers, counts, .. } = Tally::of(cells, self.separator);
        let Choices { renames, fields, episode_column, columns, .. } = choices;
        let mut given = (renames.iter().map(|rename| &rename.0))
            .chain(fields.iter().flatten())
            .chain(episode_column);
        let is_named = |given: &String| cells.iter().any(|cell| cell.trim().starts_with(given));
        let is_in_use = columns.is_none() && (known > 0 || given.any(is_named));
        known > 1 || numbers == 0 || (numbers == counts && is_in_use)
    }
}

/// Whether they are 0, 1, 2 and so on, which is pandas' header for columns without names.
pub(super) fn are_numbered(cells: &[String]) -> bool {
    let cells = Vec::from_iter(cells.iter().skip_while(|cell| cell.is_empty()));
    cells.len() > 2 && cells.iter().enumerate().all(|(number, cell)| **cell == number.to_string())
}
