//! Values that are written as text: numbers, and lists as JSON, Python and NumPy print them.

use engine::model::Result;
use engine::model::cast::Number;
use engine::model::limits::MAX_RANK;

/// The numbers in one value.
const MAX_ELEMENTS: usize = 1 << 22;
const RAGGED: &str = "lists of different lengths";
const NOT_NUMBERS: &str = "a list of something other than numbers";

/// One column's value in one step.
#[derive(Clone, Copy)]
pub(super) enum LogCell<'a> {
    Null,
    /// An empty cell of CSV, which is a value only among texts.
    Blank,
    Text(&'a str),
    /// With the text that they were read from.
    Numbers(&'a CellNumbers, &'a str),
    /// What it is, that cannot be stored.
    Unfit(&'static str),
}

/// What stands before the fraction of a single number in CSV.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum DecimalMark {
    #[default]
    None,
    Point,
    Comma,
    /// As in `1,234`.
    CommaOrThousands,
}

/// One number or a tensor. Its memory is used again for the next.
#[derive(Default)]
pub(super) struct CellNumbers {
    pub shape: Vec<usize>,
    pub elements: Vec<Number>,
    /// Whether any was written as a number, and not as true or false.
    pub has_digits: bool,
    pub mark: DecimalMark,
}

impl CellNumbers {
    fn clear(&mut self) {
        self.shape.clear();
        self.elements.clear();
        (self.has_digits, self.mark) = (false, DecimalMark::None);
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
                Err(what) => LogCell::Unfit(what),
            };
        }
        if self.push(text) { LogCell::Numbers(self, text) } else { LogCell::Text(text) }
    }

    pub fn read_csv<'a>(&'a mut self, cell: &'a str, allows_decimal_comma: bool) -> LogCell<'a> {
        self.clear();
        let text = cell.trim();
        if text.is_empty() {
            return LogCell::Blank;
        }
        // One number in parentheses is no tuple, and a spreadsheet may mean it as negative.
        if text.starts_with('[') || (text.starts_with('(') && text.contains(',')) {
            let first = text.trim_start_matches(['[', '(', ' ', '-', '.']);
            return match self.read_list(text, true) {
                Ok(()) => LogCell::Numbers(self, cell),
                Err(what) if first.starts_with(char::is_numeric) => LogCell::Unfit(what),
                Err(_) => LogCell::Text(cell),
            };
        }
        if self.push(text) {
            self.mark = if text.contains('.') { DecimalMark::Point } else { DecimalMark::None };
        } else if let Some((whole, fraction)) = text.split_once(',')
            && allows_decimal_comma
            && self.push(&format!("{whole}.{fraction}"))
        {
            let whole = whole.trim_start_matches(['-', '+']);
            let may_be_thousands =
                fraction.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0');
            self.mark =
                if may_be_thousands { DecimalMark::CommaOrThousands } else { DecimalMark::Comma };
        } else {
            return LogCell::Text(cell);
        }
        LogCell::Numbers(self, cell)
    }

    /// With `checks_gaps`, `[0,5 1,5]` is refused, since its commas may be decimal marks.
    fn read_list(&mut self, text: &str, checks_gaps: bool) -> Result<(), &'static str> {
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
                    self.push_element(&text[start..at])?;
                    if depth != self.shape.len() {
                        return Err(RAGGED);
                    }
                    if checks_gaps && lengths[depth] > 0 {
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

    fn push_element(&mut self, word: &str) -> Result<(), &'static str> {
        match word {
            _ if self.elements.len() == MAX_ELEMENTS => {
                Err("a list of more than 4194304 numbers, which is the limit")
            }
            _ if self.push(word) => Ok(()),
            "..." | "…" => Err("a list that was shortened with \"...\" when it was printed"),
            "null" | "None" => Err("a list with a missing value"),
            _ => Err(NOT_NUMBERS),
        }
    }
}
