//! Fields, and the names that have a meaning of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::dtype::DType;
use super::error::{Error, Result, bail};
use super::image::ImageFormat;
use super::limits::{MAX_FIELDS, MAX_RANK, MAX_STEP_BYTES, MAX_VALUE_BYTES, check_name};
use super::shape;

#[doc(hidden)]
pub const OBSERVATION: &str = "observation";
#[doc(hidden)]
pub const ACTION: &str = "action";
#[doc(hidden)]
pub const REWARD: &str = "reward";
#[doc(hidden)]
pub const TERMINATED: &str = "terminated";
#[doc(hidden)]
pub const TRUNCATED: &str = "truncated";
#[doc(hidden)]
pub const NEXT_PREFIX: &str = "next_";

/// Whether `name` is `group` or lies under `group/`.
#[doc(hidden)]
pub fn is_within(name: &str, group: &str) -> bool {
    name.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The value of the longest name that is `field`'s, or of a group that has it.
#[doc(hidden)]
pub fn covering<T: Copy>(by_name: &BTreeMap<String, T>, field: &str) -> Option<T> {
    by_name.iter().rfind(|(name, _)| is_within(field, name)).map(|(_, value)| *value)
}

/// By the name of a field, or of a group of them.
#[doc(hidden)]
pub type ImageFormats = BTreeMap<String, ImageFormat>;

/// The name, type and per-step shape of one field.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub dtype: DType,
    #[doc(hidden)]
    #[serde(with = "shape")]
    pub shape: Vec<usize>,
    /// Whether `next_<name>` is folded into the following step.
    #[doc(hidden)]
    #[serde(default)]
    pub has_next: bool,
    /// Whether a step's value may be a JPEG or PNG file, or a frame of a video, in place of its pixels.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_encoded: bool,
    /// What the pixels of an encoded field become when they are written.
    #[doc(hidden)]
    #[serde(skip)]
    pub image_format: Option<ImageFormat>,
    /// For one that was added to its table, the value of a step that has no other. A tensor's is
    /// repeated to fill it.
    #[doc(hidden)]
    #[serde(skip)]
    pub default: Option<Arc<[u8]>>,
}

impl Field {
    /// As the first side of a shape, it makes a field *ragged*: that side varies from step to step.
    pub const VARIABLE: usize = shape::VARIABLE;

    /// Describes a field. Scalars, bytes and text have an empty shape.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        let (name, shape) = (name.into(), shape.to_vec());
        let (has_next, is_encoded, image_format, default) = Default::default();
        Self { name, dtype, shape, has_next, is_encoded, image_format, default }
    }

    /// The name, with `/` between the levels of a nested one.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape of one step's value.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether the length of its first axis varies from step to step.
    #[inline]
    pub fn is_ragged(&self) -> bool {
        shape::is_ragged(&self.shape)
    }

    /// One step's value, if it has a default.
    pub(crate) fn default_value(&self) -> Option<Vec<u8>> {
        let pattern = self.default.as_ref()?;
        Some(pattern.repeat(self.width().map_or(1, |width| width / pattern.len().max(1))))
    }

    /// As [`Self::width`], in a column.
    #[inline]
    pub(crate) fn stored_width(&self) -> Option<usize> {
        self.width().filter(|_| !self.is_encoded)
    }
}

#[doc(hidden)]
impl Field {
    /// The array that has its next values.
    pub fn next(&self) -> Self {
        Self::new(format!("{NEXT_PREFIX}{}", self.name), self.dtype, &self.shape)
    }

    /// Bytes per step, or `None` for bytes, text and ragged values.
    pub fn width(&self) -> Option<usize> {
        let size = self.dtype.size().filter(|_| !self.is_ragged())?;
        Some(self.shape.iter().fold(size, |bytes, &side| bytes.saturating_mul(side)))
    }

    pub fn can_be_encoded(&self) -> bool {
        matches!(self.shape.len(), 2 | 3) && self.width() > Some(0) && self.name != REWARD
    }

    /// Whether it has a height, a width and perhaps a few channels.
    pub fn can_be_resized(&self) -> bool {
        self.can_be_encoded() && self.shape.get(2).is_none_or(|&channels| channels <= 4)
    }

    /// Whether it is taken for a frame with channels, without having been named as one.
    pub fn is_image(&self) -> bool {
        let has_pixels = matches!(self.dtype, DType::U8 | DType::U16);
        self.shape.len() == 3 && self.can_be_resized() && (self.is_encoded || has_pixels)
    }

    pub fn is_one_number(&self) -> bool {
        self.width().is_some() && self.width() == self.dtype.size()
    }

    pub fn is_observation(&self) -> bool {
        is_within(&self.name, OBSERVATION)
    }

    pub fn is_flag(&self) -> bool {
        self.name == TERMINATED || self.name == TRUNCATED
    }

    pub fn check(&self) -> Result<()> {
        check_name("field", &self.name)?;
        let name = &self.name;
        if self.shape.len() > MAX_RANK {
            let rank = self.shape.len();
            bail!(InvalidInput, "field {name:?} has {rank} axes; the limit is {MAX_RANK}");
        }
        let fixed = self.shape.strip_prefix(&[Self::VARIABLE]).unwrap_or(&self.shape);
        if shape::is_ragged(fixed) {
            bail!(
                InvalidInput,
                "field {name:?} is {self}: it has rows of several lengths within one step, but only \
                 a step's first axis can vary; pad them, or make each row a step"
            );
        }
        if self.is_ragged() && fixed.contains(&0) {
            bail!(InvalidInput, "field {name:?} is {self}, but a ragged field has no side of 0");
        }
        // An empty axis does not excuse the others, which a batch's shape must still multiply.
        let sides = fixed.iter().map(|&side| side.max(1));
        match self.dtype.size().map(|size| sides.fold(size, usize::saturating_mul)) {
            None if !self.shape.is_empty() => {
                bail!(InvalidInput, "field {name:?} is {self}, but a step holds one {}", self.dtype)
            }
            Some(width) if width > MAX_VALUE_BYTES => bail!(
                InvalidInput,
                "field {name:?} is {self}, over the limit of {MAX_VALUE_BYTES} bytes a step"
            ),
            _ => Ok(()),
        }
    }
}

/// Prints the type and shape, as in `float32[17]`, or `int32[None]` for a ragged one.
impl Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shape.is_empty() {
            return write!(formatter, "{}", self.dtype);
        }
        write!(formatter, "{}{}", self.dtype, shape::shown(&self.shape))
    }
}

/// The fields of a table, in the order given and followed by `terminated` and `truncated`, which
/// every table has.
///
/// A `next_<field>` is not a field of its own, since it is stored once, as the following step's
/// `<field>`.
///
/// ```
/// use replaydb::{DType, Field, Schema};
///
/// let schema = Schema::new([
///     Field::new("observation", DType::U8, &[84, 84]),
///     Field::new("action", DType::I64, &[]),
/// ])?;
/// assert_eq!(schema.fields().len(), 4);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Vec<Field>", into = "Vec<Field>")]
pub struct Schema {
    fields: Vec<Field>,
    /// The numbers of the fields that have a `next_` form.
    pub(crate) next_fields: Vec<usize>,
    /// Sorted by length and then by name.
    roles: Vec<(String, Role)>,
}

/// What a name in a write stands for. Fields are numbered as in [`Schema::stored`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Role {
    Current(usize),
    Next(usize),
    Terminated,
    Truncated,
}

impl Schema {
    /// Checks the fields against each other and against the limits.
    ///
    /// # Errors
    /// `InvalidInput` if a name comes twice, there are only flags, or a limit is passed.
    pub fn new(fields: impl IntoIterator<Item = Field>) -> Result<Self> {
        let given: Vec<Field> = fields.into_iter().take(MAX_FIELDS + 1).collect();
        if given.len() > MAX_FIELDS {
            bail!(InvalidInput, "a step has more than {MAX_FIELDS} fields, which is the limit");
        }
        let mut names = BTreeSet::new();
        for field in &given {
            field.check()?;
            if !names.insert(field.name.as_str()) {
                bail!(InvalidInput, "field {:?} is given twice", field.name);
            }
        }
        let next_is_given =
            |field: &Field| names.contains(&*format!("{NEXT_PREFIX}{}", field.name));
        // Next values are kept or dropped together, so other pairs fold only beside observations'.
        let folds = given.iter().filter(|field| field.is_observation()).all(next_is_given);
        let mut fields: Vec<Field> = given.iter().filter(|f| !f.is_flag()).cloned().collect();
        for field in &mut fields {
            let is_next = field.name.starts_with(NEXT_PREFIX);
            field.has_next |= field.is_observation() || (folds && !is_next && next_is_given(field));
        }
        let folded: BTreeSet<String> = (fields.iter().filter(|field| field.has_next))
            .map(|field| format!("{NEXT_PREFIX}{}", field.name))
            .collect();
        fields.retain(|field| !folded.contains(&field.name));
        if fields.is_empty() {
            bail!(InvalidInput, "a step needs at least one field besides its flags");
        }
        let bytes: usize = fields.iter().filter_map(Field::width).sum();
        if bytes > MAX_STEP_BYTES {
            bail!(InvalidInput, "a step has {bytes} bytes; the limit is {MAX_STEP_BYTES}");
        }
        Ok(Self::from_stored(fields))
    }

    pub(crate) fn from_stored(mut fields: Vec<Field>) -> Self {
        let next_fields: Vec<usize> = (0..fields.len()).filter(|&i| fields[i].has_next).collect();
        let mut roles =
            vec![(TERMINATED.into(), Role::Terminated), (TRUNCATED.into(), Role::Truncated)];
        roles.extend(fields.iter().enumerate().map(|(i, f)| (f.name.clone(), Role::Current(i))));
        roles.extend(next_fields.iter().map(|&i| (fields[i].next().name, Role::Next(i))));
        roles.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        fields.extend([TERMINATED, TRUNCATED].map(|flag| Field::new(flag, DType::Bool, &[])));
        Self { fields, next_fields, roles }
    }

    /// Every field.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// The field with this name.
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub(crate) fn has_observation(&self) -> bool {
        self.fields.iter().any(Field::is_observation)
    }
}

#[doc(hidden)]
impl Schema {
    #[inline]
    pub fn role(&self, name: &str) -> Option<Role> {
        let order = |(known, _): &(String, Role)| (known.len(), &**known).cmp(&(name.len(), name));
        self.roles.binary_search_by(order).ok().map(|found| self.roles[found].1)
    }

    /// The numbers of the fields that `names` make mutable.
    pub fn mutable_fields(&self, names: &[String]) -> Result<Vec<usize>> {
        let fields = self.stored();
        if let Some(name) =
            names.iter().find(|name| fields.iter().all(|f| !is_within(&f.name, name)))
        {
            bail!(InvalidInput, "{name:?} is declared mutable, but is a flag or not one of {self}");
        }
        let is_named =
            |number: &usize| names.iter().any(|name| is_within(&fields[*number].name, name));
        let numbers: Vec<usize> = (0..fields.len()).filter(is_named).collect();
        if let Some(field) = numbers.iter().map(|&number| &fields[number]).find(|f| f.has_next) {
            let name = &field.name;
            bail!(InvalidInput, "{name:?} cannot be mutable, since it is also a step's next value");
        }
        Ok(numbers)
    }

    /// The same fields, of which those that `formats` name are stored as images.
    pub fn with_images(mut self, formats: &ImageFormats, mutable: &[String]) -> Result<Self> {
        let count = self.stored().len();
        let is_unknown = |name: &&String| self.stored().iter().all(|f| !is_within(&f.name, name));
        if let Some(name) = formats.keys().find(is_unknown) {
            bail!(InvalidInput, "{name:?} is declared as images, but is not one of {self}");
        }
        for field in &mut self.fields[..count] {
            field.image_format = covering(formats, &field.name);
            let Some(format) = field.image_format else { continue };
            if mutable.iter().any(|name| is_within(&field.name, name)) {
                bail!(InvalidInput, "{:?} cannot be both mutable and images", field.name);
            }
            field.is_encoded = format.check(field).map(|()| true)?;
        }
        Ok(self)
    }

    /// The fields that take up space in chunks. Flags live in the episode index instead.
    pub fn stored(&self) -> &[Field] {
        &self.fields[..self.fields.len() - 2]
    }

    /// Whether it has the same fields as `stored`, in any order and however they are stored. It may
    /// lack those that have been added there.
    pub fn agrees_with(&self, stored: &Self) -> bool {
        let is_shared = |field: &Field| {
            stored.field(&field.name).is_some_and(|theirs| {
                (theirs.dtype, &theirs.shape, theirs.has_next)
                    == (field.dtype, &field.shape, field.has_next)
            })
        };
        let is_given = |field: &Field| field.default.is_some() || self.field(&field.name).is_some();
        self.fields.iter().all(is_shared) && stored.fields.iter().all(is_given)
    }

    /// The numbers of the stored fields that `name` takes, of which there is at least one.
    pub fn numbers_within(&self, name: &str) -> Result<Vec<usize>> {
        check_name("field", name)?;
        let is_named = |number: &usize| is_within(&self.fields[*number].name, name);
        let numbers = Vec::from_iter((0..self.stored().len()).filter(is_named));
        if numbers.is_empty() {
            let names = Vec::from_iter(self.stored().iter().map(Field::name));
            bail!(NotFound, "it stores no field {name:?}, only {names:?}");
        }
        Ok(numbers)
    }
}

impl TryFrom<Vec<Field>> for Schema {
    type Error = Error;

    fn try_from(fields: Vec<Field>) -> Result<Self> {
        Self::new(fields)
    }
}

/// Without the flags, which every schema gets again.
impl From<Schema> for Vec<Field> {
    fn from(schema: Schema) -> Self {
        schema.stored().to_vec()
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Schema({self})")
    }
}

/// Prints each field, as in `observation float32[17], reward float32`.
impl Display for Schema {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields: Vec<_> = self.fields.iter().map(|f| format!("{} {f}", f.name)).collect();
        formatter.write_str(&fields.join(", "))
    }
}
