//! Values that are written as text: numbers, and lists as JSON, Python and NumPy print them.

use engine::model::Result;
use engine::model::cast::Number;
use engine::model::limits::MAX_RANK;

use super::notation::{Marking, Notation, plain_marking};

/// The numbers in one value.
const MAX_ELEMENTS: usize = 1 << 22;
const RAGGED: &str = "lists of different lengths";
const NOT_NUMBERS: &str = "a list of something other than numbers";
/// What R, Python, databases and spreadsheets write where a number is missing.
const PLACEHOLDERS: [&str; 9] = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "None", "null", "NULL"];

/// One column's value in one step, with the text that it was read from.
#[derive(Clone, Copy)]
pub(super) enum LogCell<'a> {
    /// A null, an empty cell or a key that is not there.
    Missing,
    /// A text among texts, and missing among numbers.
    Placeholder(&'a str),
    Text(&'a str),
    Numbers(&'a CellNumbers, &'a str),
    /// What it is, that cannot be stored as numbers.
    Unfit(&'static str, &'a str),
}

impl<'a> LogCell<'a> {
    pub fn text(self) -> Option<&'a str> {
        match self {
            Self::Missing => None,
            Self::Placeholder(text) | Self::Text(text) => Some(text),
            Self::Numbers(_, text) | Self::Unfit(_, text) => Some(text),
        }
    }
}

/// One number or a tensor. Its memory is used again for the next.
#[derive(Default)]
pub(super) struct CellNumbers {
    notation: Notation,
    pub shape: Vec<usize>,
    pub elements: Vec<Number>,
    /// Whether any was written as a number, and not as true or false.
    pub has_digits: bool,
    /// Whether an element is missing, and so NaN.
    pub has_hole: bool,
    /// Whether it is a string of JSON.
    pub is_quoted: bool,
    pub marking: Option<Marking>,
}

/// Whether a string of JSON is digits that no number is written with, such as `007` or `+4930`.
fn is_code(word: &str) -> bool {
    matches!(word.as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+', ..])
        && word.bytes().skip(1).all(|byte| byte.is_ascii_digit())
}

/// `0.5` for `np.float32(0.5)`, as NumPy prints a number within a list.
fn numpy_scalar(word: &str) -> Option<&str> {
    let rest = word.strip_prefix("np.")?;
    rest.strip_suffix('_').or_else(|| rest.split_once('(')?.1.strip_suffix(')'))
}

/// Whether the parenthesis after the first `len` bytes closes one of NumPy's numbers, and no tuple.
fn is_open_call(text: &str, len: usize) -> bool {
    text[len..].starts_with(')') && text[..len].contains('(')
}

impl CellNumbers {
    pub fn new(notation: Notation) -> Self {
        Self { notation, ..Self::default() }
    }

    fn clear(&mut self) {
        self.shape.clear();
        self.elements.clear();
        (self.has_digits, self.has_hole, self.is_quoted) = (false, false, false);
        self.marking = None;
    }

    /// Returns whether `word` is a number. An integer that is too long to keep exactly is not.
    fn push(&mut self, word: &str) -> bool {
        let digits = word.strip_prefix(['-', '+']).unwrap_or(word);
        let number = match digits.bytes().all(|byte| byte.is_ascii_digit()) {
            true => word.parse().ok().map(Number::Int),
            false => word.parse().ok().map(Number::Float),
        };
        self.has_digits |= number.is_some();
        let truth = || ["false", "true"].iter().position(|truth| truth.eq_ignore_ascii_case(word));
        let number = number.or_else(|| truth().map(|truth| Number::Int(truth as i128)));
        self.elements.extend(number);
        number.is_some()
    }

    /// A valid JSON value that is not a string, an object or null.
    pub fn read_json<'a>(&'a mut self, text: &'a str) -> LogCell<'a> {
        self.clear();
        if text.starts_with('[') {
            return match self.read_list(text, false) {
                Ok(()) => LogCell::Numbers(self, text),
                Err(what) => LogCell::Unfit(what, text),
            };
        }
        if self.push(text) { LogCell::Numbers(self, text) } else { LogCell::Text(text) }
    }

    /// The content of a string of JSON.
    pub fn read_quoted<'a>(&'a mut self, text: &'a str) -> LogCell<'a> {
        self.clear();
        self.is_quoted = true;
        if is_code(text) { LogCell::Text(text) } else { self.read_single(text.trim(), text) }
    }

    pub fn read_csv<'a>(&'a mut self, cell: &'a str) -> LogCell<'a> {
        self.clear();
        let text = cell.trim();
        if text.is_empty() {
            return LogCell::Missing;
        }
        // One number in parentheses is no tuple, and a spreadsheet may mean it as negative.
        if text.starts_with('[') || (text.starts_with('(') && text.contains(',')) {
            let first = text.trim_start_matches(['[', '(', ' ', '-', '.']);
            return match self.read_list(text, true) {
                Ok(()) => LogCell::Numbers(self, cell),
                Err(what) if first.starts_with(char::is_numeric) => LogCell::Unfit(what, cell),
                Err(_) => LogCell::Text(cell),
            };
        }
        self.read_single(text, cell)
    }

    /// `text` is `cell` without the spaces around it.
    fn read_single<'a>(&'a mut self, text: &str, cell: &'a str) -> LogCell<'a> {
        if self.notation.thousands != Some('.') && self.push(text) {
            self.marking = plain_marking(text);
        } else if let Some((plain, marking)) = self.notation.respell(text)
            && self.push(&plain)
        {
            self.marking = marking;
        } else if PLACEHOLDERS.contains(&text) {
            return LogCell::Placeholder(cell);
        } else if !self.push(numpy_scalar(text).unwrap_or(text)) {
            return LogCell::Text(cell);
        }
        LogCell::Numbers(self, cell)
    }

    /// In CSV, `[0,5 1,5]` is refused, since its commas may be decimal marks.
    fn read_list(&mut self, text: &str, is_csv: bool) -> Result<(), &'static str> {
        const UNKNOWN: usize = usize::MAX;
        let is_gap = |byte: u8| byte == b',' || byte.is_ascii_whitespace();
        let (bytes, mut at) = (text.as_bytes(), 0);
        let (mut lengths, mut depth) = ([0; MAX_RANK + 1], 0);
        let (mut last_end, mut usual_gap) = (0, None);
        while let Some(&byte) = bytes.get(at) {
            let start = at;
            at += 1;
            match byte {
                _ if depth == 0 && start > 0 => return Err("text after a list"),
                _ if is_gap(byte) => {}
                b'[' | b'(' if depth == MAX_RANK => return Err("lists that are nested too deeply"),
                b'[' | b'(' => {
                    lengths[depth] += 1;
                    depth += 1;
                    lengths[depth] = 0;
                    if depth > self.shape.len() && !self.elements.is_empty() {
                        return Err(RAGGED);
                    }
                    self.shape.resize(depth.max(self.shape.len()), UNKNOWN);
                }
                b']' | b')' => {
                    let side = &mut self.shape[depth - 1];
                    if ![UNKNOWN, lengths[depth]].contains(&std::mem::replace(side, lengths[depth]))
                    {
                        return Err(RAGGED);
                    }
                    depth -= 1;
                }
                _ => {
                    let ends_word = |&byte: &u8| is_gap(byte) || byte == b']' || byte == b')';
                    at += bytes[at..].iter().position(ends_word).unwrap_or(bytes.len() - at);
                    at += usize::from(byte == b'n' && is_open_call(&text[start..], at - start));
                    self.push_element(&text[start..at], is_csv)?;
                    if depth != self.shape.len() {
                        return Err(RAGGED);
                    }
                    if is_csv && lengths[depth] > 0 {
                        let gap = &text[last_end..start];
                        let kind = (gap.matches(',').count(), gap == ",");
                        if *usual_gap.get_or_insert(kind) != kind || kind.0 > 1 {
                            return Err("a list with decimal commas, or with uneven separators");
                        }
                    }
                    (last_end, lengths[depth]) = (at, lengths[depth] + 1);
                }
            }
        }
        if depth > 0 { Err("a list that is not closed") } else { Ok(()) }
    }

    fn push_element(&mut self, word: &str, is_csv: bool) -> Result<(), &'static str> {
        let quoted = || word.strip_prefix('"')?.strip_suffix('"').filter(|word| !is_code(word));
        let wrapped = || if is_csv { numpy_scalar(word) } else { quoted() };
        match word {
            _ if self.elements.len() == MAX_ELEMENTS => {
                Err("a list of more than 4194304 numbers, which is the limit")
            }
            _ if self.push(word) || wrapped().is_some_and(|word| self.push(word)) => Ok(()),
            "..." | "…" => Err("a list that was shortened with \"...\" when it was printed"),
            "null" | "None" => {
                self.has_hole = true;
                self.elements.push(Number::Float(f64::NAN));
                Ok(())
            }
            _ => Err(NOT_NUMBERS),
        }
    }
}
