//! Writing an episode log in which the lost episodes are discarded. Their steps keep their numbers,
//! so no id changes and no chunk has to be rewritten.

use std::ops::Range;

use super::columns::Examiner;
use super::findings::includes;
use crate::index::{Event, Index};
use crate::model::{IMPORT_STREAM, Result};
use crate::storage::column::Outbox;
use crate::storage::journal::EventLog;
use crate::storage::store::records::{LogRecord, TableRecord};

struct Rewriter<'a> {
    index: Index,
    log: EventLog,
    lost: &'a [Range<u64>],
}

impl Rewriter<'_> {
    fn emit(&mut self, event: Event<'_>) {
        self.index.apply(event, |_| 0.0);
        self.log.push(event);
    }

    fn pass_on(&mut self, event: Event<'_>) {
        let episodes = &self.index.episodes;
        match event {
            Event::End { stream, .. } => {
                let open = episodes.open_episode(stream);
                let Some(id) = open.filter(|&id| includes(self.lost, id)) else {
                    return self.emit(event);
                };
                let count = episodes.episode(id).outline.has_next.into();
                self.emit(Event::Discard { stream });
                self.emit(Event::SkipFinals { count });
            }
            // Attributes are kept by the last episode that they describe.
            Event::Describe { age, count, attributes } => {
                let first = episodes.next_episode - age;
                let last = (first..first + count).rev().find(|&id| !includes(self.lost, id));
                let count = last.map_or(0, |last| last + 1 - first);
                self.emit(Event::Describe { age, count, attributes });
            }
            _ => self.emit(event),
        }
    }
}

impl Examiner<'_> {
    /// Replays as much of `log` as makes sense, and says why it stopped early if it did.
    pub(super) fn replay(&self, table: &TableRecord, log: &LogRecord) -> (Index, Result<()>) {
        let mut index = Index::starting_at(table.oldest);
        let apply = |event: Event<'_>| index.replay(event, table.head);
        let replayed = EventLog::new(&self.storage).catch_up(log, &self.survey.snapshot(), apply);
        (index, replayed)
    }

    /// Gives `table` a new log, made of what `log` has, without the `lost` episodes or any steps
    /// that `log` does not reach. Returns the streams whose open episodes are gone.
    pub(super) fn rewrite(
        &self,
        table: &mut TableRecord,
        log: &LogRecord,
        lost: &[Range<u64>],
        (final_rows, is_whole): (u64, bool),
    ) -> Result<Vec<u32>> {
        let (index, head) = (Index::starting_at(table.oldest), table.head);
        let mut rewriter = Rewriter { index, log: EventLog::new(&self.storage), lost };
        let pass_on =
            |event: Event<'_>| rewriter.index.check(event, head).map(|()| rewriter.pass_on(event));
        // It stops where the first replay did.
        let _ = EventLog::new(&self.storage).catch_up(log, &self.survey.snapshot(), pass_on);

        let episodes = &rewriter.index.episodes;
        let (unreached, skipped) = (head - episodes.head, final_rows - episodes.next_final_row);
        let gone = episodes.open_episodes().filter(|&(_, id)| !is_whole || includes(lost, id));
        let gone: Vec<u32> = gone.map(|(stream, _)| stream).collect();
        gone.iter().for_each(|&stream| rewriter.emit(Event::Discard { stream }));
        if unreached > 0 {
            let stream = IMPORT_STREAM;
            rewriter.emit(Event::Steps { stream, count: unreached, has_next: false });
            rewriter.emit(Event::Discard { stream });
        }
        rewriter.emit(Event::SkipFinals { count: skipped });

        let mut outbox = Outbox::default();
        table.events = rewriter.log.capture(&mut outbox);
        table.oldest = rewriter.index.episodes.oldest;
        self.keep(outbox).map(|()| gone)
    }
}
