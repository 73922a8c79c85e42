//! An import's steps on their way in: written over many transactions, under a journal that says
//! how far it has come, and invisible until one last transaction adds them to the table.

use xxhash_rust::xxh3::Xxh3;

use super::plan::Plan;
use super::waves::Block;
use crate::column::Outbox;
use crate::data::NamedValue;
use crate::database::Engine;
use crate::error::{Context, Result, bail};
use crate::index::End;
use crate::journal::{Event, EventLog};
use crate::rows::{Input, Prepared, Rows};
use crate::store::records::{ImportRecord, Record, SourceProgress};
use crate::table::{IMPORT_STREAM, TableOptions};

/// Sealed chunks are written once there are this many bytes of them.
const BYTES_PER_TRANSACTION: usize = 12 << 20;

pub(super) struct Staging<'a> {
    engine: &'a Engine,
    identity: u128,
    rows: Rows,
    events: EventLog,
    progress: Vec<SourceProgress>,
}

impl<'a> Staging<'a> {
    /// Takes up the journal if it is this import's. Another's is replaced at the first save.
    pub fn open(engine: &'a Engine, table: &str, plan: &Plan) -> Result<Self> {
        let mut identity = Xxh3::new();
        identity.update(format!("{table:?}").as_bytes());
        for source in plan.to_import() {
            identity.update(format!(" {} {}", source.format.name(), source.fingerprint).as_bytes());
        }
        let mut staging = Self {
            engine,
            identity: identity.digest128(),
            rows: Rows::new(&engine.storage, plan.layout.clone(), false),
            events: EventLog::new(&engine.storage),
            progress: Vec::new(),
        };
        let journal = engine.lock_catalog()?.import().cloned();
        if let Some(journal) = journal
            && (journal.identity, &journal.rows.fields)
                == (staging.identity, &plan.layout.to_records())
        {
            let snapshot = engine.storage.store.snapshot()?;
            staging.rows.catch_up(&journal.rows, 0..0, &snapshot)?;
            staging.events.catch_up(&journal.events, &snapshot, |_| Ok(()))?;
            staging.progress = journal.sources;
        }
        Ok(staging)
    }

    pub fn progress(&self) -> &[SourceProgress] {
        &self.progress
    }

    pub fn steps(&self) -> u64 {
        self.progress.iter().map(|source| source.steps).sum()
    }

    pub fn store(&mut self, wave: Vec<Block<'_>>) -> Result<()> {
        for block in wave {
            let end = block.start + block.count as u64;
            let place =
                || format!("{}: rows {} to {end}", block.source.path.display(), block.start);
            self.store_block(&block).at(place)?;
        }
        if self.rows.staged_bytes() >= BYTES_PER_TRANSACTION {
            self.save()?;
        }
        Ok(())
    }

    fn store_block(&mut self, block: &Block<'_>) -> Result<()> {
        let fields = block.source.outline.fields.iter().zip(&block.arrays);
        let values: Vec<NamedValue> =
            fields.map(|(field, array)| (field.name(), array.into())).collect();
        let write = Prepared::new(
            &self.rows.layout,
            Input { values: &values, has_time_axis: true, splits: true },
        )?;
        let cuts = self.rows.discontinuities(&write, IMPORT_STREAM);

        let mut done = if block.start > 0 { self.progress.pop() } else { None }.unwrap_or_default();
        done.steps += block.count as u64;
        done.splits += cuts.len() as u64;
        self.rows.append(&write, IMPORT_STREAM, &cuts, |event| {
            done.ends_unflagged = matches!(event, Event::Steps { .. });
            done.episodes += u64::from(!done.ends_unflagged);
            self.events.push(event);
        });
        if block.is_last() {
            if done.ends_unflagged {
                done.episodes += 1;
                self.rows.finish_episode(IMPORT_STREAM);
                self.events.push(Event::End { stream: IMPORT_STREAM, end: End::default() });
            }
            let attributes = &block.source.attributes().to_bytes()?;
            self.events.push(Event::Describe {
                age: done.episodes,
                count: done.episodes,
                attributes,
            });
        }
        self.progress.push(done);
        Ok(())
    }

    /// Writes what has been stored, with a journal that a later run can go on from. It encodes in
    /// the current rayon pool.
    pub fn save(&mut self) -> Result<()> {
        let mut outbox = Outbox::default();
        let journal = ImportRecord {
            identity: self.identity,
            rows: self.rows.capture(&mut outbox),
            events: self.events.capture(&mut outbox),
            sources: self.progress.clone(),
        };
        let blobs = outbox.encode()?;
        let mut catalog = self.engine.lock_catalog()?;
        catalog.set_import(&self.engine.storage, Some(journal));
        let written = catalog.write(&self.engine.storage, &blobs, false);
        drop(blobs);
        self.engine.conclude(&mut catalog, outbox, written)
    }

    /// Frees whatever is staged.
    pub fn abandon(&self) -> Result<()> {
        let mut catalog = self.engine.lock_catalog()?;
        catalog.set_import(&self.engine.storage, None);
        self.engine.write(&mut catalog, Outbox::default())
    }

    /// Adds the saved steps to the table and commits. Returns how many steps that evicted.
    pub fn publish(&mut self, name: &str) -> Result<u64> {
        let events = self.saved_events().at(|| self.engine.path.display())?;
        // Held to the end, so that no other commit sees the steps while the journal still exists.
        let mut catalog = self.engine.lock_catalog()?;
        let table = self.engine.table(name, TableOptions::new())?;
        let mut state = table.state.write();
        if state.rows.as_ref().is_some_and(|rows| rows.layout != self.rows.layout) {
            bail!(InvalidInput, "table {name:?} got other fields during the import; run it again");
        }
        let (steps, live) = (self.steps(), state.episodes().live_steps);
        state.check_room(steps)?;
        state.adopt(&self.rows, (steps, self.identity), events.iter().map(SavedEvent::as_event))?;
        let evicted = live + steps - state.episodes().live_steps;
        drop(state);
        catalog.set_import(&self.engine.storage, None);
        self.engine.commit_with(&mut catalog).map(|()| evicted)
    }

    /// Read in full first, so that a failure cannot leave the table with half of them.
    fn saved_events(&mut self) -> Result<Vec<SavedEvent>> {
        let record = self.events.capture(&mut Outbox::default());
        let mut events = Vec::new();
        let mut keep = |event: Event<'_>| match event {
            Event::Steps { count, has_next, .. } => events.push(SavedEvent::Steps(count, has_next)),
            Event::End { end, .. } => events.push(SavedEvent::End(end)),
            Event::Describe { count, attributes, .. } => {
                events.push(SavedEvent::Describe(Box::new((count, attributes.into()))));
            }
            Event::Discard { .. } | Event::SkipFinals { .. } | Event::Restate(_) => {}
        };
        let storage = &self.engine.storage;
        EventLog::new(storage).catch_up(&record, &storage.store.snapshot()?, |event| {
            keep(event);
            Ok(())
        })?;
        Ok(events)
    }
}

/// The events that an import makes, in 16 bytes each, since a file may have millions of episodes.
enum SavedEvent {
    Steps(u64, bool),
    End(End),
    Describe(Box<(u64, Vec<u8>)>),
}

impl SavedEvent {
    fn as_event(&self) -> Event<'_> {
        let stream = IMPORT_STREAM;
        match *self {
            Self::Steps(count, has_next) => Event::Steps { stream, count, has_next },
            Self::End(end) => Event::End { stream, end },
            Self::Describe(ref of) => Event::Describe { age: of.0, count: of.0, attributes: &of.1 },
        }
    }
}
