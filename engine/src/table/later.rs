//! What a source's episode log has after the steps that were attached. All that matters of it is
//! where the next values of the episodes that were open then have gone.

use std::collections::{BTreeMap, BTreeSet};

use crate::index::{Episodes, Event};

pub(super) struct Later {
    head: u64,
    next_final_row: u64,
    /// For each open episode's stream, whether its last step has next values.
    has_next: BTreeMap<u32, bool>,
    unfound: BTreeSet<u32>,
    /// A stream, a row, and whether that is a final row or else a step.
    pub found: Vec<(u32, u64, bool)>,
}

impl Later {
    pub fn after(all: &Episodes) -> Self {
        let open =
            all.open_episodes().map(|(stream, id)| (stream, all.episode(id).outline.has_next));
        let (has_next, unfound) = (open.collect(), all.streams_with_pending_values().collect());
        let Episodes { head, next_final_row, .. } = *all;
        Self { head, next_final_row, has_next, unfound, found: Vec::new() }
    }

    pub fn note(&mut self, event: Event<'_>) {
        match event {
            Event::Steps { stream, count, has_next } => {
                self.find(stream, self.head, false);
                self.has_next.insert(stream, has_next);
                self.head = self.head.saturating_add(count);
            }
            Event::End { stream, .. } if self.has_next.remove(&stream) == Some(true) => {
                self.find(stream, self.next_final_row, true);
                self.next_final_row = self.next_final_row.saturating_add(1);
            }
            Event::Discard { stream } => drop(self.has_next.remove(&stream)),
            Event::Skip { count } => self.head = self.head.saturating_add(count),
            Event::SkipFinals { count } => {
                self.next_final_row = self.next_final_row.saturating_add(count)
            }
            _ => {}
        }
    }

    fn find(&mut self, stream: u32, row: u64, is_final: bool) {
        self.found.extend(self.unfound.remove(&stream).then_some((stream, row, is_final)));
    }
}
