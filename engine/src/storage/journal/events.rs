//! The log of how steps form episodes.
//!
//! Step, episode and final-row numbers follow from counting, so an entry is a few bytes. Now and
//! then the counters and the open episodes are restated, and once every step before a restatement
//! has been evicted, the log starts there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::index::{Episodes, Event, OpenEpisode, Restatement};
use crate::model::{End, Result, bail};
use crate::storage::column::{Log, Outbox};
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::LogRecord;

const STEPS: u64 = 0;
const STEPS_WITH_NEXT: u64 = 1;
const DISCARD: u64 = 2;
const DESCRIBE: u64 = 3;
/// Plus 1 if terminated, and 2 if truncated.
const END: u64 = 4;
const RESTATE: u64 = 8;
const SKIP_FINALS: u64 = 9;
const REMOVE: u64 = 10;
const SKIP: u64 = 11;
/// Plus 1 if clipped, and 2 if its last step had next values.
const OPEN: u64 = 12;
const BREAK: u64 = 16;
const OMIT: u64 = 17;

const MIN_BYTES_BETWEEN_RESTATEMENTS: u64 = 4096;

pub(crate) struct EventLog {
    log: Log,
    /// Steps that later ones of the same stream may still join in one entry.
    run: Option<(u32, u64, bool)>,
    /// The head and the log offset of each restatement after the start.
    restatements: VecDeque<(u64, u64)>,
    last_restatement: u64,
}

impl EventLog {
    pub fn new(storage: &Arc<Storage>) -> Self {
        let restatements = VecDeque::new();
        Self { log: Log::new(storage).with_spare(), run: None, restatements, last_restatement: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event<'_>) {
        if let (Event::Steps { stream, count, has_next }, Some(run)) = (event, &mut self.run)
            && run.0 == stream
        {
            *run = (stream, run.1 + count, has_next);
            return;
        }
        self.close_run();
        match event {
            Event::Steps { stream, count, has_next } => self.run = Some((stream, count, has_next)),
            Event::End { stream, end } => {
                let tag = END + u64::from(end.terminated) + 2 * u64::from(end.truncated);
                self.log.push_numbers([tag, stream.into()]);
            }
            Event::Discard { stream } => self.log.push_numbers([DISCARD, stream.into()]),
            Event::Describe { age, count, attributes } => {
                self.log.push_numbers([DESCRIBE, age, count, attributes.len() as u64]);
                self.log.push(attributes);
            }
            Event::SkipFinals { count } => self.log.push_numbers([SKIP_FINALS, count]),
            Event::Skip { count } => self.log.push_numbers([SKIP, count]),
            Event::Remove { age } => self.log.push_numbers([REMOVE, age]),
            Event::Open { stream, is_clipped, has_next } => {
                let tag = OPEN + u64::from(is_clipped) + 2 * u64::from(has_next);
                self.log.push_numbers([tag, stream.into()]);
            }
            Event::Break { stream } => self.log.push_numbers([BREAK, stream.into()]),
            Event::Omit { stream, count } => {
                self.log.push_numbers([OMIT, stream.into(), count.into()])
            }
            Event::Restate(Restatement { head, next_episode, next_final_row, open }) => {
                let count = open.len() as u64;
                self.log.push_numbers([RESTATE, *head, *next_episode, *next_final_row, count]);
                for &OpenEpisode { stream, id, has_next, position } in open {
                    let packed = u64::from(position) << 1 | u64::from(has_next);
                    self.log.push_numbers([stream.into(), id, packed]);
                }
            }
        }
    }

    #[inline]
    fn close_run(&mut self) {
        if let Some((stream, count, has_next)) = self.run.take() {
            self.log.push_numbers([STEPS + u64::from(has_next), stream.into(), count]);
        }
    }

    pub fn seal_if_long(&mut self) {
        self.log.seal_if_long();
    }

    /// Restates `episodes` if it is time, and drops what eviction has made obsolete.
    #[inline]
    pub fn maintain(&mut self, episodes: &Episodes) {
        // The spacing keeps restatements a small share of the log, however many streams there are.
        let spacing = MIN_BYTES_BETWEEN_RESTATEMENTS + 64 * episodes.stream_count() as u64;
        if self.log.end() >= self.last_restatement + spacing {
            self.restate(episodes);
        }
        while let Some((_, offset)) = self.restatements.pop_front_if(|r| r.0 <= episodes.oldest) {
            self.log.start_at(offset);
        }
    }

    #[cold]
    fn restate(&mut self, episodes: &Episodes) {
        self.close_run();
        self.last_restatement = self.log.end();
        self.restatements.push_back((episodes.head, self.log.end()));
        let Episodes { head, next_episode, next_final_row, .. } = *episodes;
        let describe = |(stream, id)| {
            let outline = episodes.episode(id).outline;
            let position = episodes.position_at(id, outline.len);
            OpenEpisode { stream, id, has_next: outline.has_next, position }
        };
        let open = episodes.open_episodes().map(describe).collect();
        self.push(Event::Restate(&Restatement { head, next_episode, next_final_row, open }));
        for (_, id) in episodes.open_episodes() {
            let Some(attributes) = episodes.attributes(id) else { continue };
            self.push(Event::Describe { age: next_episode - id, count: 1, attributes });
            // They may be large, so they put the next restatement off.
            self.last_restatement += 4 * attributes.len() as u64;
        }
    }

    pub fn seal_early(&mut self) {
        self.close_run();
        self.log.seal_early();
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.log.spill(outbox);
    }

    pub fn capture(&mut self, outbox: &mut Outbox) -> LogRecord {
        self.close_run();
        self.log.capture(outbox)
    }

    /// Whether `record` still holds every event after those that this log has seen.
    pub fn can_catch_up(&self, record: &LogRecord) -> bool {
        record.start <= self.log.end()
    }

    /// Moves on to `record`, and passes each new event to `apply`.
    pub fn catch_up(
        &mut self,
        record: &LogRecord,
        snapshot: &Snapshot<'_>,
        apply: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<()> {
        self.catch_up_locating(record, snapshot, apply, |_| ())
    }

    /// As [`Self::catch_up`]. Before each [`Event::Describe`], `locate` gets the bytes of the log
    /// that have its attributes.
    pub(in crate::storage) fn catch_up_locating(
        &mut self,
        record: &LogRecord,
        snapshot: &Snapshot<'_>,
        mut apply: impl FnMut(Event<'_>) -> Result<()>,
        mut locate: impl FnMut(Range<u64>),
    ) -> Result<()> {
        let starts_afresh = self.log.end() == 0;
        let mut reader = self.log.catch_up(record, snapshot)?;
        while !reader.is_at_end() {
            let offset = reader.position();
            match reader.number()? {
                tag @ (STEPS | STEPS_WITH_NEXT) => {
                    let (stream, count) = (reader.number()? as u32, reader.number()?);
                    apply(Event::Steps { stream, count, has_next: tag == STEPS_WITH_NEXT })?;
                }
                tag @ END..RESTATE => {
                    let end = End { terminated: tag & 1 != 0, truncated: tag & 2 != 0 };
                    apply(Event::End { stream: reader.number()? as u32, end })?;
                }
                DISCARD => apply(Event::Discard { stream: reader.number()? as u32 })?,
                SKIP_FINALS => apply(Event::SkipFinals { count: reader.number()? })?,
                SKIP => apply(Event::Skip { count: reader.number()? })?,
                REMOVE => apply(Event::Remove { age: reader.number()? })?,
                tag @ OPEN..BREAK => {
                    let (is_clipped, has_next) = (tag & 1 != 0, tag & 2 != 0);
                    apply(Event::Open { stream: reader.number()? as u32, is_clipped, has_next })?;
                }
                BREAK => apply(Event::Break { stream: reader.number()? as u32 })?,
                OMIT => {
                    let (stream, count) = (reader.number()? as u32, reader.number()? as u32);
                    apply(Event::Omit { stream, count })?;
                }
                DESCRIBE => {
                    let (age, count, len) = (reader.number()?, reader.number()?, reader.number()?);
                    locate(reader.position()..reader.position().saturating_add(len));
                    apply(Event::Describe { age, count, attributes: reader.take(len as usize)? })?;
                }
                RESTATE => {
                    let mut number = || reader.number();
                    let (head, next_episode, next_final_row) = (number()?, number()?, number()?);
                    let open = (0..number()?).map(|_| {
                        let (stream, id, packed) = (number()? as u32, number()?, number()?);
                        let (has_next, position) = (packed & 1 != 0, (packed >> 1) as u32);
                        Ok(OpenEpisode { stream, id, has_next, position })
                    });
                    let open: Vec<_> = open.collect::<Result<_>>()?;
                    self.last_restatement = offset;
                    // Format 1 has no positions here, so starting at it would shift the strides.
                    if open.iter().all(|episode| episode.position > 0) {
                        self.restatements.push_back((head, offset));
                    }
                    if starts_afresh && offset == record.start {
                        let restatement = Restatement { head, next_episode, next_final_row, open };
                        apply(Event::Restate(&restatement))?;
                    }
                }
                tag => bail!(Unsupported, "its episode log has an unknown entry ({tag})"),
            }
        }
        self.restatements.retain(|&(_, offset)| offset > record.start);
        Ok(())
    }
}
