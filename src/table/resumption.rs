//! What a writer does with a table that it has opened or restored, before it goes on.

use std::collections::BTreeSet;

use super::source::Attachment;
use super::state::TableState;
use super::write::IMPORT_STREAM;
use crate::store::records::{SamplerRecord, TableRecord};

/// Lower streams are a program's own. These are those of a server's clients, and of imports.
pub(crate) const FIRST_CLIENT_STREAM: u32 = 1 << 31;

impl TableState {
    /// Takes up what `saved` has besides the steps and priorities that have been loaded from it.
    pub fn resume_writing(&mut self, saved: &TableRecord) {
        (self.flow, self.repack) = (saved.flow, None);
        if self.needs_touches {
            self.keep_touches();
        }
        self.fillers_due = saved.fillers_due.iter().copied().collect();
        self.put_samplers_back(saved);
    }

    /// Named samplers go where `saved` has them, or else to their start.
    pub fn put_samplers_back(&mut self, saved: &TableRecord) {
        if let Some(Attachment::Lost { saved: kept, .. }) = &mut self.attachment {
            kept.samplers.clone_from(&saved.samplers);
        }
        for sampler in self.samplers.values() {
            let mut sampler = sampler.lock();
            *sampler = SamplerRecord::new(sampler.seed, sampler.initial_beta);
        }
        for (name, record) in &saved.samplers {
            *self.samplers.entry(name.clone()).or_default().lock() = *record;
        }
    }

    /// The streams whose next row under next-step autoreset is a filler.
    pub fn fillers_due_mut(&mut self) -> &mut BTreeSet<u32> {
        &mut self.fillers_due
    }

    /// Waiting with this until it matters lets a program look at a stopped run without changing it.
    #[inline]
    pub fn cut_if_due(&mut self) {
        if std::mem::take(&mut self.is_cut_due) && self.attachment.is_none() {
            self.cut_open_episodes();
        }
    }

    /// For environments that go back to `saved` while the steps do not: cuts the episodes that
    /// have gone on since.
    pub fn fit_streams_to(&mut self, saved: &TableRecord) {
        if self.attachment.is_some() {
            return;
        }
        let all = self.episodes();
        let gone_on = all.open_episodes().filter(|open| self.reaches(open.1, saved.head));
        for stream in Vec::from_iter(gone_on.map(|open| open.0)) {
            self.cut_streams(stream..stream + 1);
        }
        self.filler_starts.clear();
        self.fillers_due = saved.fillers_due.iter().copied().collect();
    }

    /// Whether any step from `first` on was imported, or written through a server.
    pub fn has_others_steps_from(&self, first: u64) -> bool {
        let mut all = self.episodes().iter();
        all.any(|(id, episode)| episode.stream >= FIRST_CLIENT_STREAM && self.reaches(id, first))
    }

    /// Whether any step from `first` on was imported before the database was opened.
    pub fn has_inherited_imports_from(&self, first: u64) -> bool {
        let mut imported = self.episodes().iter().filter(|(_, e)| e.stream == IMPORT_STREAM);
        imported.any(|(id, _)| self.reaches(id, first) && !self.reaches(id, self.inherited_head))
    }

    fn reaches(&self, id: u64, step: u64) -> bool {
        let episode = self.episodes().episode(id);
        let last = episode.outline.len.checked_sub(1);
        last.is_some_and(|last| self.episodes().step_at(episode, last) >= step)
    }
}
