//! What a scan has found in each column. Surveys of consecutive rows add up to that of them all.

use std::collections::HashMap;

use engine::model::cast::Number;
use engine::model::limits::check_array_name;
use engine::model::{DType, Field, Result, bail};

use super::cells::{CellNumbers, DecimalMark, LogCell};

/// How an LZ4 frame starts in base64, which is how RLlib wraps a pickle.
const PICKLE_START: &[u8] = b"BCJNG";
const LETTERS_QUOTED: usize = 40;
/// With each element of a vector that has a column for each.
const MAX_COLUMNS: usize = 1 << 16;

/// A clause that names a line and what it has, such as `line 7 has no value`.
type Finding = Option<String>;

/// A value's shape, and its line or row.
type PlacedShape = (Vec<usize>, String);

fn quoted(place: String, text: &str) -> String {
    let start: String = text.chars().take(LETTERS_QUOTED).collect();
    format!("{place} has {start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

fn no_value(place: &str) -> String {
    format!("{place} has no value")
}

/// One column. Each finding is the first of its kind.
#[derive(Default)]
pub(super) struct Profile {
    /// Why it cannot be stored.
    pub fault: Finding,
    pub is_pickled: bool,
    pub text: Finding,
    pub blank: Finding,
    pub decimal_point: Finding,
    pub decimal_comma: Finding,
    /// Whether some comma cannot be a separator of thousands.
    pub has_sure_comma: bool,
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

    pub fn declare(&mut self, field: &Field, place: String) {
        self.declared = Some(field.dtype);
        self.see_shape(&field.shape, || place.clone());
    }

    pub fn see(&mut self, cell: LogCell<'_>, place: impl Fn() -> String) {
        match cell {
            LogCell::Null => self.fail(|| no_value(&place())),
            LogCell::Unfit(what) => self.fail(|| format!("{} has {what}", place())),
            LogCell::Blank => _ = self.blank.get_or_insert_with(|| no_value(&place())),
            LogCell::Text(text) => {
                self.see_string(text.as_bytes());
                self.text.get_or_insert_with(|| quoted(place(), text));
            }
            LogCell::Numbers(numbers, text) => {
                self.see_shape(&numbers.shape, &place);
                self.see_elements(numbers);
                self.has_sure_comma |= numbers.mark == DecimalMark::Comma;
                let finding = match numbers.mark {
                    DecimalMark::None => return,
                    DecimalMark::Point => &mut self.decimal_point,
                    DecimalMark::Comma | DecimalMark::CommaOrThousands => &mut self.decimal_comma,
                };
                finding.get_or_insert_with(|| quoted(place(), text));
            }
        }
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
            self.fault.get_or_insert_with(fault);
        } else if first.0.first() != shape.first() {
            self.other_length.get_or_insert_with(placed);
        }
    }

    pub fn is_ragged(&self) -> bool {
        self.other_length.is_some()
    }

    /// If it is ragged, a clause that names the first two lists whose lengths differ.
    pub fn unevenness(&self) -> Finding {
        let ((first, at), (other, place)) = self.shape.as_ref().zip(self.other_length.as_ref())?;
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
                    self.range = (self.range.0.min(value), self.range.1.max(value));
                    value != 0 && value != 1
                }
                Number::Float(value) => {
                    self.has_floats = true;
                    value != 0.0 && value != 1.0
                }
            };
        }
    }

    fn append(&mut self, later: Self) {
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
            (&mut self.blank, later.blank),
            (&mut self.decimal_point, later.decimal_point),
            (&mut self.decimal_comma, later.decimal_comma),
        ] {
            *own = own.take().or(later);
        }
        self.range = (self.range.0.min(later.range.0), self.range.1.max(later.range.1));
        self.is_pickled |= later.is_pickled;
        self.has_sure_comma |= later.has_sure_comma;
        self.has_digits |= later.has_digits;
        self.has_floats |= later.has_floats;
        self.has_other_than_0_and_1 |= later.has_other_than_0_and_1;
    }

    pub fn has_values(&self) -> bool {
        self.shape.is_some() || self.text.is_some() || self.fault.is_some()
    }

    /// If it has both texts and numbers, a clause that names one of each.
    pub fn mixture(&self) -> Finding {
        let (text, (_, place)) = self.text.as_ref().zip(self.shape.as_ref())?;
        Some(format!("{text}, which is not a number as in {place}"))
    }

    /// Whether it is text that spells only zeros and ones, in any way.
    pub fn is_binary(&self) -> bool {
        self.declared.is_none() && self.text.is_none() && !self.has_other_than_0_and_1
    }

    /// The field that holds all its values, or the reason why there is none.
    pub fn field(&self, name: &str) -> Result<Field, String> {
        let shape = &self.common_shape();
        let mixed_lists = self.mixture().filter(|_| !shape.is_empty());
        let blank = self.blank.clone().filter(|_| self.text.is_none());
        if let Some(fault) = self.fault.clone().or(mixed_lists).or(blank) {
            return Err(fault);
        }
        let fits = |least: i128, most: i128| self.range.0 >= least && self.range.1 <= most;
        let dtype = match self.declared {
            Some(dtype) => dtype,
            None if self.text.is_some() => DType::Text,
            None if self.shape.is_none() => return Err("it has no values".into()),
            None if self.has_floats || shape.contains(&0) => DType::F64,
            None if !self.has_digits => DType::Bool,
            None if fits(i64::MIN.into(), i64::MAX.into()) => DType::I64,
            None if fits(0, u64::MAX.into()) => DType::U64,
            None if shape.is_empty() => DType::Text,
            None => return Err("its integers need more than 64 bits".into()),
        };
        let field = Field::new(name, dtype, shape);
        field.check().map_err(|error| error.to_string()).map(|()| field)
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

#[derive(Default)]
pub(super) struct LogSurvey {
    pub rows: u64,
    pub first_place: String,
    /// Each with its key, in the order of their first appearance.
    pub columns: Vec<(String, Profile)>,
    numbers: HashMap<String, usize>,
}

impl LogSurvey {
    /// The number of a column, which is added if it is new.
    pub fn column(&mut self, key: &str) -> Result<usize> {
        if let Some(&number) = self.numbers.get(key) {
            return Ok(number);
        }
        check_array_name(key)?;
        check_column_count(self.columns.len() + 1)?;
        let fault = (self.rows > 0).then(|| no_value(&self.first_place));
        self.numbers.insert(key.into(), self.columns.len());
        self.columns.push((key.into(), Profile { fault, ..Profile::default() }));
        Ok(self.columns.len() - 1)
    }

    pub fn append(&mut self, later: Self) -> Result<()> {
        if later.rows == 0 {
            return Ok(());
        }
        for (key, profile) in &mut self.columns {
            if !later.numbers.contains_key(key) {
                profile.fail(|| no_value(&later.first_place));
            }
        }
        for (key, profile) in later.columns {
            let number = self.column(&key)?;
            self.columns[number].1.append(profile);
        }
        if self.rows == 0 {
            self.first_place = later.first_place;
        }
        self.rows += later.rows;
        Ok(())
    }
}

pub(super) fn check_column_count(count: usize) -> Result<()> {
    if count > MAX_COLUMNS {
        bail!(InvalidInput, "it has more than {MAX_COLUMNS} columns, which is the limit");
    }
    Ok(())
}
