//! Saving a table's parts together, and loading them.

use std::sync::Arc;

use super::TableState;
use super::episodes::LoggedEpisodes;
use super::fillers::Fillers;
use super::poll::Freshness;
use super::source::Source;
use super::steps::Attachment;
use crate::model::{Author, Context, IMPORT_STREAM, Result, Settings, bail};
use crate::storage::{Outbox, Rows, SavedTable, SourceName, Storage, TableInFile};

impl TableState {
    /// Hands over sealed chunks, so that memory stays bounded between commits.
    pub fn spill(&mut self) {
        if self.steps.source().is_none() {
            self.steps.storage.clone().spills.add(|outbox| {
                self.steps.rows_mut().into_iter().for_each(|rows| rows.spill(outbox));
                self.episodes.spill(outbox);
                outbox.end_table();
            });
        }
    }

    /// Hands over all that is not in the file, and describes this moment, but for the name.
    pub fn capture(&mut self, run: Option<Author>, outbox: &mut Outbox) -> SavedTable {
        self.episodes.index.drop_unused_views();
        let (source, outside_mark) = (self.steps.source().cloned(), self.authorship.mark(run));
        if let Some(Attachment::Lost { saved, .. }) = &self.steps.attachment {
            return SavedTable { source, outside_mark, ..*saved.clone() };
        }
        let samplers = self.samplers.iter().map(|(name, at)| (name.clone(), *at.lock())).collect();
        let clients = self.clients.all().collect();
        if let Some(saved) = &self.unloaded {
            return SavedTable { samplers, clients, outside_mark, ..*saved.clone() };
        }
        let mut saved = SavedTable {
            settings: self.settings.clone(),
            held: self.episodes().held(),
            source,
            fillers_due: self.fillers.due(),
            samplers,
            clients,
            outside_mark,
            ..SavedTable::default()
        };
        self.admission.capture(&mut saved, &self.episodes.index, outbox);
        self.priorities.capture(&mut saved, &self.episodes.index, outbox);
        if saved.source.is_none() {
            saved.rows = self.steps.rows_mut().map(|rows| rows.capture(outbox));
            self.episodes.capture(&mut saved, &self.steps.storage, outbox);
            saved.attributes = self.steps.attributes.capture(&self.steps.storage, outbox);
            saved.defaults = self.steps.rows().map_or(Vec::new(), |rows| rows.layout.defaults());
            self.stamp();
            (saved.stamp, saved.grown_from) =
                (self.steps.stamp.value, self.steps.stamp.grown_from.clone());
        }
        outbox.end_table();
        saved
    }

    /// Has the next commit hold any removed rows where a compaction can blank them for good.
    pub fn prepare_to_compact(&mut self) -> Result<()> {
        self.load_if_due()?;
        let has_lost_steps = self.episodes().live_steps != self.episodes().head;
        let has_dead_values = |rows: &Rows| {
            rows.mutable().next().is_some() || rows.layout.steps.columns.iter().any(|c| c.has_gaps)
        };
        let may_have_overwritten = self.steps.rows().is_some_and(has_dead_values)
            || self.episodes().all_attributes().next().is_some();
        // A tail has its frames as pixels.
        let has_unencoded = !self.settings.images.is_empty();
        if (has_lost_steps || may_have_overwritten || has_unencoded)
            && self.steps.source().is_none()
        {
            self.steps.rows_mut().into_iter().for_each(Rows::start_afresh);
            self.episodes.start_afresh();
        }
        Ok(())
    }

    /// Comes before the last commit. The room that a tail has early in the file lasts only for this
    /// opening, and a file that is cut off needs that tail for all the steps that came after.
    pub fn prepare_to_close(&mut self) {
        let (all, inherited) = (self.episodes(), self.authorship.inherited_head);
        // An import has put its tails where they belong.
        let has_imported =
            all.latest_episode(IMPORT_STREAM).is_some_and(|id| all.reaches(id, inherited));
        let has_recorded = all.head > inherited && !has_imported && self.steps.source().is_none();
        if has_recorded && self.steps.rows_mut().is_some_and(Rows::seal_long_tails) {
            self.episodes.seal_if_long();
        }
    }

    /// Frees the steps and the index. The settings, the attachment, and who uses the table stay.
    fn clear(&mut self) {
        let storage = &self.steps.storage.clone();
        self.steps.clear();
        self.priorities.clear(storage);
        self.admission.clear(storage);
        self.unloaded = None;
        (self.episodes, self.repack, self.fillers) =
            (LoggedEpisodes::new(storage, 0), None, Fillers::default());
    }

    /// Frees the steps and the index, and lets go of any source.
    pub fn close(&mut self) {
        self.steps.attachment = None;
        self.clear();
    }

    /// Leaves what a restore does not bring back: the settings and the clients.
    pub fn delete(&mut self) {
        self.close();
        self.put_samplers_back(&SavedTable::default());
        self.admission.wake_all();
    }

    pub fn loaded(table: TableInFile<'_>) -> Result<Self> {
        let mut state = Self::new(table.storage, table.saved.settings.clone());
        state.load(table).map(|()| state)
    }

    /// For a writer. The steps and the index are loaded only by [`Self::load_if_due`], since a
    /// resume may replace them before anyone has looked.
    pub fn opened(table: TableInFile<'_>) -> Result<Self> {
        let (saved, mut state) =
            (table.saved, Self::new(table.storage, table.saved.settings.clone()));
        // An attached table has its fields from its source, and one without fields can still change.
        if saved.source.is_some() || saved.rows.is_none() {
            state.load(table)?;
            state.resume_writing(saved);
        } else {
            state.steps.outline(saved)?;
            state.put_samplers_back(saved);
            state.unloaded = Some(saved.clone().into());
        }
        Ok(state)
    }

    #[inline]
    pub fn is_loaded(&self) -> bool {
        self.unloaded.is_none()
    }

    #[inline]
    pub fn load_if_due(&mut self) -> Result<()> {
        self.unloaded.take().map_or(Ok(()), |saved| self.load_late(saved))
    }

    #[cold]
    fn load_late(&mut self, saved: Box<SavedTable>) -> Result<()> {
        let storage = self.steps.storage.clone();
        let loaded = storage.snapshot().and_then(|at| self.load(saved.within(&storage, &at)));
        let Err(cause) = loaded else {
            self.resume_counting(&saved);
            return Ok(());
        };
        let outlined = self.steps.outline(&saved);
        self.unloaded = Some(saved);
        outlined.and(Err(cause.with_salvage_advice()))
    }

    /// Replaces the steps and priorities by those of `table`.
    pub fn load(&mut self, table: TableInFile<'_>) -> Result<()> {
        self.clear();
        self.steps.attachment.take_if(|_| table.saved.is_deleted());
        table.ask_for_tails();
        if let Some(source) = &table.saved.source {
            return self.load_attached(table, source);
        }
        self.episodes = LoggedEpisodes::new(table.storage, table.saved.held.start);
        self.catch_up(table).inspect_err(|_| self.clear())
    }

    /// For a reader. It reads only what is new, if `table` is of the same history as this one.
    pub fn follow(&mut self, table: TableInFile<'_>, is_same_history: bool) -> Result<()> {
        // If a source is unusable, it is looked for wherever the writer now has it.
        let is_usable = self.steps.check_source(Freshness::Latest).is_ok();
        self.steps.attachment.take_if(|_| !is_usable);
        let followed = match self.steps.source() {
            _ if !(is_same_history && is_usable) || table.saved.is_deleted() => {
                return self.load(table);
            }
            Some(_) => self.catch_up_priorities(table),
            None if self.episodes.can_catch_up(table.saved) => self.catch_up(table),
            None => return self.load(table),
        };
        followed.inspect_err(|_| self.clear())
    }

    fn catch_up(&mut self, table: TableInFile<'_>) -> Result<()> {
        let Settings { capacity, limiter, .. } = table.saved.settings;
        self.change_limits(Settings { capacity, limiter, ..self.settings.clone() });
        self.catch_up_steps(table, table.saved.held.end)?;
        self.catch_up_priorities(table)
    }

    fn catch_up_steps(&mut self, table: TableInFile<'_>, head: u64) -> Result<()> {
        let is_first_load = self.episodes().head == 0;
        self.steps.catch_up(table)?;
        if let (Some(later), Some(rows)) =
            (self.episodes.catch_up(table, head)?, self.steps.rows_mut())
        {
            let all = &self.episodes.index.episodes;
            rows.keep_pending_of(&Vec::from_iter(all.streams_with_pending_values()));
            for (stream, row, is_final) in later.found {
                rows.set_pending_from(stream, row, is_final)?;
            }
        }
        match self.steps.rows() {
            Some(rows) => rows.check_against(self.episodes(), is_first_load),
            None if self.episodes().head == 0 => Ok(()),
            None => bail!(Corrupt, "it has no fields"),
        }
    }

    fn catch_up_priorities(&mut self, table: TableInFile<'_>) -> Result<()> {
        let index = &mut self.episodes.index;
        self.priorities.catch_up(table, index)?;
        self.admission.catch_up(table, index).map(|()| index.refresh())
    }

    /// A table with the source's steps and priorities.
    pub fn attached_to(storage: &Arc<Storage>, source: Arc<Source>) -> Result<Self> {
        let mut state = Self::new(storage, Settings::default());
        state.load_source(&source, true).at(|| source.place()).map(|()| state)
    }

    /// The table must be loaded again after this.
    pub fn replace_source(&mut self, source: Arc<Source>) {
        self.steps.attachment = Some(Attachment::Open(source));
    }

    fn load_source(&mut self, source: &Arc<Source>, takes_priorities: bool) -> Result<()> {
        *source.loaded.lock() = source.storage.with_last_commit(|commit| {
            let (saved, head) = source.table_in(&commit)?;
            source.storage.vouch_for(&commit.snapshot);
            let theirs = saved.within(&source.storage, &commit.snapshot);
            self.steps.clear();
            self.episodes = LoggedEpisodes::new(&source.storage, saved.held.start);
            self.episodes.index.episodes.is_frozen = true;
            self.catch_up_steps(theirs, head)?;
            if takes_priorities {
                self.priorities.take_from(theirs, &mut self.episodes.index)?;
            }
            Ok(saved)
        })?;
        self.replace_source(source.clone());
        Ok(())
    }

    /// Loads an empty table. If its source fails, it reports that whenever it is used.
    fn load_attached(&mut self, table: TableInFile<'_>, named: &SourceName) -> Result<()> {
        // A restore does not undo a move.
        let name = self.steps.source().unwrap_or(named).clone();
        let source = match &self.steps.attachment {
            Some(Attachment::Open(source)) => Ok(source.clone()),
            _ => Source::open(table.storage, name.path.as_ref(), &name.table, Some(name.stamp)),
        };
        let loaded =
            source.and_then(|source| self.load_source(&source, false).at(|| source.place()));
        let replayed = if loaded.is_ok() { self.catch_up_priorities(table) } else { Ok(()) };
        if let Err(cause) = loaded.and(replayed.clone()) {
            self.clear();
            let saved = table.saved.clone().into();
            self.steps.attachment = Some(Attachment::Lost { saved, name, cause });
        }
        replayed
    }

    /// For a writer: takes up what `saved` has besides the steps and priorities that it has loaded.
    pub fn resume_writing(&mut self, saved: &SavedTable) {
        self.resume_counting(saved);
        self.put_samplers_back(saved);
    }

    fn resume_counting(&mut self, saved: &SavedTable) {
        self.admission.set_flow(saved.flow);
        // Salvage may have left steps out.
        self.admission.forget_lost_steps(self.episodes.live_steps());
        self.priorities.resume_writing();
        (self.repack, self.fillers) = (None, Fillers::due_on(&saved.fillers_due));
    }

    /// Named samplers go where `saved` has them, or else to their start.
    pub fn put_samplers_back(&mut self, saved: &SavedTable) {
        if let Some(Attachment::Lost { saved: kept, .. }) = &mut self.steps.attachment {
            kept.samplers.clone_from(&saved.samplers);
        }
        for mut cursor in self.samplers.values().map(|cursor| cursor.lock()) {
            *cursor = cursor.at_start();
        }
        for (name, cursor) in &saved.samplers {
            *self.samplers.entry(name.clone()).or_default().lock() = *cursor;
        }
    }

    /// For environments that go back to `saved` while the steps do not: cuts the episodes that
    /// have gone on since.
    pub fn fit_streams_to(&mut self, saved: &SavedTable) {
        if self.steps.source().is_none() {
            let all = self.episodes();
            let gone_on = all.open_episodes().filter(|open| all.reaches(open.1, saved.held.end));
            Vec::from_iter(gone_on).into_iter().for_each(|(stream, _)| self.cut(stream));
            self.fillers = Fillers::due_on(&saved.fillers_due);
        }
    }
}
