//! The part of a table that has its steps' values, in this file or in another.

use std::sync::Arc;

use super::poll::Freshness;
use super::source::Source;
use super::stamp::Stamp;
use crate::index::Event;
use crate::model::{Context, Error, ErrorKind, Result, Schema, Settings, bail};
use crate::storage::{
    Discontinuity, Layout, Prepared, Rows, SavedTable, SourceName, Storage, TableAttributes,
    TableInFile,
};

/// Counters that rise with each change and never rewind, to tell whether work done earlier holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Versions {
    /// Which fields a batch has, and the views: rises with a new schema, a reload or a repack.
    pub layout: u64,
    pub steps: u64,
    pub priorities: u64,
}

pub(crate) struct StoredSteps {
    pub(super) storage: Arc<Storage>,
    /// `None` until there is a schema.
    rows: Option<Rows>,
    pub attributes: TableAttributes,
    /// `Some` if the rows and the episode log are another file's.
    pub(super) attachment: Option<Attachment>,
    layout_version: u64,
    version: u64,
    pub(super) stamp: Stamp,
}

pub(super) enum Attachment {
    Open(Arc<Source>),
    /// The table is unusable, and is saved as it was found until it is attached again.
    Lost {
        saved: Box<SavedTable>,
        name: SourceName,
        cause: Error,
    },
}

impl StoredSteps {
    pub(super) fn new(storage: &Arc<Storage>) -> Self {
        let (rows, attributes, attachment, layout_version, version, stamp) = Default::default();
        Self {
            storage: storage.clone(),
            rows,
            attributes,
            attachment,
            layout_version,
            version,
            stamp,
        }
    }

    #[inline]
    pub fn rows(&self) -> Option<&Rows> {
        self.rows.as_ref()
    }

    #[inline]
    pub(super) fn rows_mut(&mut self) -> Option<&mut Rows> {
        self.rows.as_mut()
    }

    pub fn schema(&self) -> Option<&Schema> {
        self.rows().map(Rows::schema)
    }

    #[inline]
    pub(super) fn versions(&self) -> Versions {
        Versions { layout: self.layout_version, steps: self.version, priorities: 0 }
    }

    pub(super) fn note_new_layout(&mut self) {
        self.layout_version += 1;
    }

    #[inline]
    pub(super) fn note_change(&mut self) {
        self.version += 1;
    }

    pub(super) fn set_schema(&mut self, schema: Schema, settings: &Settings) -> Result<()> {
        let schema = schema.with_images(&settings.images, &settings.mutable)?;
        self.set_layout(Layout::new(schema), &settings.mutable)
    }

    pub(super) fn set_layout(&mut self, layout: Layout, mutable: &[String]) -> Result<()> {
        let mutable = layout.schema.mutable_fields(mutable)?;
        self.rows.insert(Rows::new(&self.storage, layout)).make_mutable(mutable);
        self.note_new_layout();
        Ok(())
    }

    /// Takes back [`Self::set_layout`], after which nothing has been stored.
    pub(super) fn forget_layout(&mut self) {
        self.rows = None;
    }

    /// Frees the rows, and forgets the schema.
    pub(super) fn clear(&mut self) {
        (self.rows, self.attributes, self.stamp) = Default::default();
        self.note_new_layout();
    }

    /// Stores a write that has been checked, and tells `emit` where episodes end.
    #[inline]
    pub(super) fn append(
        &mut self,
        write: &Prepared<'_>,
        stream: u32,
        cuts: &[Discontinuity],
        emit: impl FnMut(Event<'_>),
    ) {
        let Some(rows) = &mut self.rows else { return };
        let had_next = rows.next_was_given;
        rows.append(write, stream, cuts, emit);
        self.layout_version += u64::from(rows.next_was_given != had_next);
    }

    /// Follows a change, after which nothing needs the rows before these.
    #[inline]
    pub(super) fn settle(&mut self, oldest: u64, first_final: Option<u64>) {
        if let Some(rows) = &mut self.rows {
            rows.drop_steps_before(oldest);
            first_final.into_iter().for_each(|row| rows.drop_finals_before(row));
        }
        self.note_change();
    }

    /// Whether the steps have not changed since they got their stamp.
    #[inline]
    pub(super) fn is_stamped(&self) -> bool {
        self.stamp.version == self.version
    }

    /// Has the stamp stand for the steps as they are now.
    pub(super) fn keep_stamp(&mut self) {
        self.stamp.version = self.version;
    }

    /// Takes only the fields and the stamp of `saved`.
    pub(super) fn outline(&mut self, saved: &SavedTable) -> Result<()> {
        let empty = |rows| Rows::for_record(&self.storage, rows, &saved.defaults);
        self.rows = saved.rows.as_ref().map(empty).transpose()?;
        self.stamp = Stamp::of(saved, self.version);
        Ok(())
    }

    pub(super) fn catch_up(&mut self, table: TableInFile<'_>) -> Result<()> {
        let TableInFile { saved, storage, snapshot } = table;
        self.attributes.catch_up(saved.attributes, snapshot)?;
        if let Some(stored) = &saved.rows {
            let known = self.rows.take().filter(|rows| rows.has_fields_of(stored));
            let had_next = known.as_ref().map(|rows| rows.next_was_given);
            let rows =
                known.map_or_else(|| Rows::for_record(storage, stored, &saved.defaults), Ok)?;
            let rows = self.rows.insert(rows);
            rows.catch_up(stored, saved.held.clone(), snapshot)?;
            self.layout_version += u64::from(had_next != Some(rows.next_was_given));
        }
        self.note_change();
        self.stamp = Stamp::of(saved, self.version);
        Ok(())
    }

    /// The table of another file that has the steps, if they are not this one's.
    #[inline]
    pub fn source(&self) -> Option<&SourceName> {
        self.attachment.as_ref().map(|attachment| match attachment {
            Attachment::Open(source) => &source.name,
            Attachment::Lost { name, .. } => name,
        })
    }

    /// Fails if the table's source is missing or has changed.
    #[inline]
    pub fn check_source(&self, freshness: Freshness) -> Result<()> {
        match &self.attachment {
            None => Ok(()),
            Some(Attachment::Open(source)) => source.check(freshness).at(|| source.place()),
            Some(Attachment::Lost { cause, .. }) => Err(cause.clone()),
        }
    }

    #[inline]
    pub fn check_own(&self) -> Result<()> {
        match self.source() {
            None => Ok(()),
            Some(source) => bail!(ReadOnly, "its steps are read-only, in {}", source.path),
        }
    }

    /// Names the source in the failure of a read, since that is where the steps are.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let is_of_the_file = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Io);
        match (&self.attachment, self.check_source(Freshness::Latest)) {
            (_, Err(changed)) => changed,
            (Some(Attachment::Open(source)), _) if is_of_the_file => error.at(source.place()),
            _ => error,
        }
    }
}
