//! What a scan has found in one column, and the field that holds all of that.

use engine::model::cast::Number;
use engine::model::{DType, Field};

use super::cells::{CellNumbers, LogCell};
use super::notation::Marking;

/// How an LZ4 frame starts in base64, which is how RLlib wraps a pickle.
const PICKLE_START: &[u8] = b"BCJNG";
const LETTERS_QUOTED: usize = 40;
/// Up to here, a float holds every integer.
const MAX_EXACT: i128 = 1 << f64::MANTISSA_DIGITS;

/// A clause that names a line and what it has, such as `line 7 has no value`.
type Finding = Option<String>;

/// A value's shape, and its line or row.
type PlacedShape = (Vec<usize>, String);

fn quoted(place: String, text: &str) -> String {
    let start: String = text.chars().take(LETTERS_QUOTED).collect();
    format!("{place} has {start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// Each finding is the first of its kind.
#[derive(Default)]
pub(super) struct Profile {
    /// Why it cannot be stored at all, and why not as numbers.
    fault: Finding,
    misfit: Finding,
    pub is_pickled: bool,
    text: Finding,
    missing: Finding,
    placeholder: Finding,
    /// A list that lacks an element.
    hole: Finding,
    pub quoted_number: Finding,
    /// The place of a number or a list that is no string.
    bare_at: Option<String>,
    markings: Vec<(Marking, String)>,
    /// Of its first numbers.
    shape: Option<PlacedShape>,
    /// The first whose first side is not that of `shape`.
    other_length: Option<PlacedShape>,
    /// The first that is not an empty list, which would not show its inner sides.
    filled: Option<PlacedShape>,
    /// Parquet's type.
    declared: Option<DType>,
    /// The least and the greatest of zero and its integers.
    range: (i128, i128),
    has_digits: bool,
    has_floats: bool,
    has_other_than_0_and_1: bool,
}

impl Profile {
    pub fn fail(&mut self, fault: impl FnOnce() -> String) {
        self.fault.get_or_insert_with(fault);
    }

    pub fn see_string(&mut self, bytes: &[u8]) {
        self.is_pickled |= bytes.starts_with(PICKLE_START);
    }

    pub fn declare(&mut self, dtype: DType) {
        self.declared = Some(dtype);
    }

    pub fn see_missing(&mut self, place: impl Fn() -> String) {
        self.missing.get_or_insert_with(|| format!("{} has no value", place()));
    }

    pub fn see_hole(&mut self, place: impl Fn() -> String) {
        self.hole.get_or_insert_with(|| format!("{} has a list with a missing value", place()));
    }

    pub fn see_integer(&mut self, value: i128) {
        self.range = (self.range.0.min(value), self.range.1.max(value));
    }

    pub fn see(&mut self, cell: LogCell<'_>, place: impl Fn() -> String) {
        match cell {
            LogCell::Missing => self.see_missing(place),
            LogCell::Placeholder(text) => {
                self.placeholder.get_or_insert_with(|| quoted(place(), text));
            }
            LogCell::Unfit(what, _) => {
                self.misfit.get_or_insert_with(|| format!("{} has {what}", place()));
                self.bare_at.get_or_insert_with(place);
            }
            LogCell::Text(text) => {
                self.see_string(text.as_bytes());
                self.text.get_or_insert_with(|| quoted(place(), text));
            }
            LogCell::Numbers(numbers, text) => {
                self.see_shape(&numbers.shape, &place);
                self.see_elements(numbers);
                if numbers.has_hole {
                    self.see_hole(&place);
                }
                if let Some(marking) = numbers.marking {
                    self.see_marking(marking, || quoted(place(), text));
                }
                match numbers.is_quoted {
                    true => self.quoted_number.get_or_insert_with(|| quoted(place(), text)),
                    false => self.bare_at.get_or_insert_with(place),
                };
            }
        }
    }

    fn see_marking(&mut self, marking: Marking, finding: impl FnOnce() -> String) {
        if self.markings.iter().all(|known| known.0 != marking) {
            self.markings.push((marking, finding()));
        }
    }

    /// A clause that names its first number with one of these.
    pub fn marked(&self, markings: &[Marking]) -> Option<&str> {
        self.markings.iter().find(|known| markings.contains(&known.0)).map(|known| &*known.1)
    }

    pub fn see_shape(&mut self, shape: &[usize], place: impl Fn() -> String) {
        let placed = || (shape.to_vec(), place());
        let first = &*self.shape.get_or_insert_with(placed);
        let filled = (shape.first() != Some(&0)).then(|| &*self.filled.get_or_insert_with(placed));
        let unlike = match first.0.is_empty() == shape.is_empty() {
            true => filled.filter(|filled| filled.0.get(1..) != shape.get(1..)),
            false => Some(first),
        };
        if let Some((known, at)) = unlike {
            let fault = || format!("{} has the shape {shape:?}, but {at} has {known:?}", place());
            self.misfit.get_or_insert_with(fault);
        } else if first.0.first() != shape.first() {
            self.other_length.get_or_insert_with(placed);
        }
    }

    pub fn is_ragged(&self) -> bool {
        self.other_length.is_some()
    }

    /// If it is ragged, a clause that names the first two lists whose lengths differ.
    pub fn unevenness(&self) -> Finding {
        let other = self.other_length.as_ref().filter(|_| !self.is_text());
        let ((first, at), (other, place)) = self.shape.as_ref().zip(other)?;
        Some(format!(
            "{place} has a list of {}, but {at} has one of {}",
            other.first()?,
            first.first()?
        ))
    }

    /// The shape that holds all the numbers that it has seen.
    pub fn common_shape(&self) -> Vec<usize> {
        let known = self.filled.as_ref().or(self.shape.as_ref());
        let mut shape = known.map(|known| known.0.clone()).unwrap_or_default();
        if let Some(side) = shape.first_mut().filter(|_| self.is_ragged()) {
            *side = Field::VARIABLE;
        }
        shape
    }

    fn see_elements(&mut self, numbers: &CellNumbers) {
        self.has_digits |= numbers.has_digits;
        for &element in &numbers.elements {
            self.has_other_than_0_and_1 |= match element {
                Number::Int(value) => {
                    self.see_integer(value);
                    value != 0 && value != 1
                }
                Number::Float(value) => {
                    self.has_floats |= !(numbers.has_hole && value.is_nan());
                    value != 0.0 && value != 1.0
                }
            };
        }
    }

    pub fn append(&mut self, later: Self) {
        for (shape, place) in
            [&later.shape, &later.other_length, &later.filled].into_iter().flatten()
        {
            self.see_shape(shape, || place.clone());
        }
        if let Some((_, place)) = &later.shape {
            self.declared = match (self.declared, later.declared) {
                (Some(a), Some(b)) => common_type(a, b).or_else(|| {
                    self.fail(|| format!("{place} is {b}, but earlier rows are {a}"));
                    Some(a)
                }),
                (a, b) => a.or(b),
            };
        }
        for (own, later) in [
            (&mut self.fault, later.fault),
            (&mut self.text, later.text),
            (&mut self.misfit, later.misfit),
            (&mut self.missing, later.missing),
            (&mut self.placeholder, later.placeholder),
            (&mut self.hole, later.hole),
            (&mut self.quoted_number, later.quoted_number),
            (&mut self.bare_at, later.bare_at),
        ] {
            *own = own.take().or(later);
        }
        for (marking, finding) in later.markings {
            self.see_marking(marking, || finding);
        }
        self.range = (self.range.0.min(later.range.0), self.range.1.max(later.range.1));
        self.is_pickled |= later.is_pickled;
        self.has_digits |= later.has_digits;
        self.has_floats |= later.has_floats;
        self.has_other_than_0_and_1 |= later.has_other_than_0_and_1;
    }

    pub fn has_values(&self) -> bool {
        self.shape.is_some() || self.bare_at.is_some() || self.fault.is_some() || self.is_text()
    }

    /// Whether it has a text that is no number, nor stands for a missing one.
    pub fn is_text(&self) -> bool {
        let has_numbers = self.shape.is_some() || self.bare_at.is_some();
        self.text.is_some()
            || self.declared == Some(DType::Text)
            || (self.placeholder.is_some() && !has_numbers)
    }

    pub fn first_text(&self) -> Finding {
        self.text.clone().or_else(|| self.placeholder.clone())
    }

    /// A clause that names a value or an element that it lacks.
    pub fn gap(&self) -> Option<&String> {
        let among_numbers = self.placeholder.as_ref().or(self.hole.as_ref());
        self.missing.as_ref().or(among_numbers.filter(|_| !self.is_text()))
    }

    /// If it has both texts and numbers, a clause that names one of each.
    pub fn mixture(&self) -> Finding {
        let (text, place) = self.text.as_ref().zip(self.bare_at.as_ref())?;
        Some(format!("{text}, which is not a number as in {place}"))
    }

    /// Whether it is text that spells only zeros and ones, in any way.
    pub fn is_binary(&self) -> bool {
        self.declared.is_none() && self.text.is_none() && !self.has_other_than_0_and_1
    }

    /// The field that holds all its values, or the reason why there is none.
    pub fn field(&self, name: &str) -> Result<Field, String> {
        if let Some(fault) =
            self.fault.as_ref().or(self.misfit.as_ref().filter(|_| !self.is_text()))
        {
            return Err(fault.clone());
        }
        let shape = &if self.is_text() { Vec::new() } else { self.common_shape() };
        // A missing list is empty, where lengths may differ.
        let needs_nan = self.hole.is_some() || (self.gap().is_some() && !self.is_ragged());
        let fits = |least: i128, most: i128| self.range.0 >= least && self.range.1 <= most;
        let dtype = match self.declared {
            _ if self.is_text() => DType::Text,
            _ if self.shape.is_none() => return Err("it has no values".into()),
            Some(dtype) if !needs_nan || dtype.is_float() || dtype.size().is_none() => dtype,
            None if self.has_floats || shape.contains(&0) => DType::F64,
            _ if needs_nan && fits(-MAX_EXACT, MAX_EXACT) => DType::F64,
            _ if needs_nan && shape.is_empty() => DType::Text,
            _ if needs_nan => return Err(self.too_long_for_nan()),
            _ if !self.has_digits => DType::Bool,
            _ if fits(i64::MIN.into(), i64::MAX.into()) => DType::I64,
            _ if fits(0, u64::MAX.into()) => DType::U64,
            _ if shape.is_empty() => DType::Text,
            _ => return Err("its integers need more than 64 bits".into()),
        };
        let field = Field::new(name, dtype, shape);
        field.check().map_err(|error| error.to_string()).map(|()| field)
    }

    fn too_long_for_nan(&self) -> String {
        let gap = self.gap().map_or("", String::as_str);
        format!("{gap}, and its integers are too long for a type that has NaN")
    }
}

/// The type for numbers of both. A value that does not fit it is an error when it is read.
pub(super) fn common_type(a: DType, b: DType) -> Option<DType> {
    match a.size().and(b.size()) {
        _ if a == b => Some(a),
        Some(_) if a.is_float() || b.is_float() => Some(DType::F64),
        Some(_) if a == DType::U64 || b == DType::U64 => Some(DType::U64),
        Some(_) => Some(DType::I64),
        None => None,
    }
}
