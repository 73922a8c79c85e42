//! What a format gives the importer. A format knows files and nothing of storage.
//!
//! A [`Dataset`] has parts that can be read side by side, such as its files or its episodes. A
//! [`Part`] gives [`SourceBlock`]s of rows, from front to back.

mod block;
mod options;

pub(crate) use block::*;
pub use options::{Axes, Done, LastRow};
pub(crate) use options::{Choices, Options};

use std::path::PathBuf;
use std::sync::Arc;

use engine::model::limits::check_array_count;
use engine::model::schema::NEXT_PREFIX;
use engine::model::{Attributes, Field, Result};

use crate::values::STRING_BYTES;

/// A dataset whose headers have been read and checked. The caller adds its path to errors, and
/// the part's name to those of a part.
pub(crate) trait Dataset: Send + Sync {
    /// Beyond the rows asked for, the part keeps about `buffer_bytes` of decoded data at most.
    fn part(self: Arc<Self>, number: usize, listing: &Listing, buffer_bytes: usize) -> OpenedPart;
}

pub(crate) type Opened = Result<Arc<dyn Dataset>>;
pub(crate) type OpenedPart = Result<Box<dyn Part>>;

pub(crate) trait Part: Send {
    /// Decodes about `rows` more rows, in the current rayon pool, and says whether they are the
    /// last. A format that reads whole episodes may give any number.
    fn read(&mut self, rows: usize) -> Result<(SourceBlock, bool)>;

    /// Passes over the first `rows` if that is cheaper than reading them, and says whether it has.
    fn skip(&mut self, _rows: u64) -> bool {
        false
    }
}

/// A part that has been read whole.
impl Part for SourceBlock {
    fn read(&mut self, _: usize) -> Result<(SourceBlock, bool)> {
        Ok((std::mem::take(self), true))
    }
}

/// One array of each [`SourceBlock`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SourceColumn {
    /// The source's name for it.
    pub key: String,
    /// In the names of our data model: a field, its `next_` value, or a flag of any numeric type.
    /// If it is encoded, the array has an image file for each row, or nothing for padding.
    pub field: Field,
    /// Whether it has a value in the row after an episode's last step.
    pub has_final: bool,
    /// Whether its items are frames of a video, and not image files.
    pub is_video: bool,
    /// Whether they are already as a table stores them, as a video's always are.
    pub has_items: bool,
}

impl SourceColumn {
    pub fn new(key: impl Into<String>, field: Field) -> Self {
        Self { key: key.into(), field, has_final: false, is_video: false, has_items: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ListedPart {
    /// For messages, such as its file or its group; empty if it is the whole dataset.
    pub name: String,
    /// A guess will do.
    pub rows: u64,
    /// Whether an episode that it leaves open goes on in the following part, or else is cut.
    pub runs_on: bool,
}

/// What a dataset holds, of the fields that the options want.
#[derive(Default, PartialEq)]
pub(crate) struct Listing {
    pub options: Arc<Options>,
    pub format: &'static str,
    pub columns: Vec<SourceColumn>,
    pub parts: Vec<ListedPart>,
    pub steps: u64,
    /// Whether `steps` is only a guess, since counting would take reading everything.
    pub is_estimate: bool,
    /// The keys of columns that are not fields, unless an option names others.
    pub episode_key: Option<String>,
    pub priority_key: Option<String>,
    /// The length at which an episode is truncated.
    pub step_limit: Option<u64>,
    /// Of the dataset as a whole.
    pub attributes: Attributes,
    /// Entries that are not imported, each with the reason.
    pub left_out: Vec<String>,
    /// How what is ambiguous is read, with the option for the other reading.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// The files whose content identifies the dataset.
    pub files: Vec<PathBuf>,
    /// A hash of whatever else identifies it, such as the choice of a split, and the size of the
    /// content that this covers.
    pub digest: Option<(u128, u64)>,
    /// The size of a row in a block, with a guess for strings and image files.
    pub step_bytes: usize,
    /// The most that one thread decodes at once, however few rows are asked for.
    pub chunk_bytes: usize,
}

impl Listing {
    pub fn add(&mut self, column: SourceColumn) -> Result<&mut SourceColumn> {
        column.field.check()?;
        check_array_count(self.columns.len() + 1)?;
        self.step_bytes += match column.field.width() {
            Some(width) if column.field.is_encoded => width / 8,
            width => width.unwrap_or(STRING_BYTES),
        };
        Ok(self.columns.push_mut(column))
    }

    /// Whether the options want what the source calls `key` and we call `name`. A next value is
    /// wanted if its field is.
    pub fn wants(&self, key: &str, name: &str) -> bool {
        let is_special = [&self.episode_key, &self.priority_key];
        let is_special = is_special.iter().any(|special| special.as_deref() == Some(key));
        let (options, current) = (&self.options, name.strip_prefix(NEXT_PREFIX));
        match self.columns.iter().find(|column| Some(&*column.field.name) == current) {
            Some(_) => !options.excludes(key, name),
            None if current.is_some_and(|current| options.has_refused(current)) => false,
            None => options.wants(key, name) || is_special,
        }
    }

    pub fn leave_out(&mut self, key: &str, reason: impl std::fmt::Display) {
        self.left_out.push(format!("{key} ({reason})"));
    }

    pub fn note_if(&mut self, applies: bool, note: &str) {
        self.notes.extend(applies.then(|| note.into()));
    }

    pub fn add_part(&mut self, name: impl Into<String>, rows: u64) {
        self.parts.push(ListedPart { name: name.into(), rows, runs_on: false });
    }
}
