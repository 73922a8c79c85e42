//! An import's steps on their way in: written over many transactions, under a journal that says
//! how far it has come, and invisible until one last transaction adds them to the table.

use xxhash_rust::xxh3::Xxh3;

use super::episodes::{Episodes, numbers};
use super::options::Choices;
use super::plan::{Plan, Planned};
use super::waves::Decoded;
use crate::column::{Log, Outbox};
use crate::data::memory;
use crate::database::Engine;
use crate::error::{Context, Result, bail};
use crate::index::{End, is_valid_priority};
use crate::journal::{Event, EventLog};
use crate::limits::check_step_count;
use crate::rows::Rows;
use crate::store::records::{ImportRecord, SourceProgress};
use crate::table::{IMPORT_STREAM, TableOptions};

/// Sealed chunks are written once there are this many bytes of them.
const BYTES_PER_TRANSACTION: usize = 12 << 20;

pub(super) struct Staging<'a> {
    engine: &'a Engine,
    sources: Vec<&'a Planned>,
    max_episodes: Option<u64>,
    identity: u128,
    rows: Rows,
    events: EventLog,
    priorities: Log,
    has_priorities: bool,
    progress: Vec<SourceProgress>,
    /// The staged steps, and all episodes, of the sources before the last in `progress`.
    earlier: (u64, u64),
}

impl<'a> Staging<'a> {
    /// Takes up the journal if it is this import's. Another's is replaced at the first save.
    pub fn open(
        engine: &'a Engine,
        table: &str,
        plan: &'a Plan,
        choices: &Choices,
    ) -> Result<Self> {
        let mut identity = Xxh3::new();
        identity.update(format!("{table:?} {}", choices.identity()).as_bytes());
        for source in plan.to_import() {
            identity
                .update(format!(" {} {}", source.outline.format, source.fingerprint).as_bytes());
            // The journal's position counts parts, which another release may choose otherwise.
            source.outline.parts.iter().for_each(|part| identity.update(&part.rows.to_le_bytes()));
            for held in source.held.ranges() {
                identity.update(bytemuck::cast_slice(&[held.start, held.end]));
            }
        }
        let mut staging = Self {
            engine,
            sources: plan.to_import().collect(),
            max_episodes: plan.max_episodes,
            identity: identity.digest128(),
            rows: Rows::new(&engine.storage, plan.layout.clone(), false),
            events: EventLog::new(&engine.storage),
            priorities: Log::new(&engine.storage),
            has_priorities: plan.to_import().any(|source| source.mapping.priority.is_some()),
            progress: Vec::new(),
            earlier: (0, 0),
        };
        let journal = engine.lock_catalog()?.import().cloned();
        if let Some(journal) = journal
            && (journal.identity, &journal.rows.fields)
                == (staging.identity, &plan.layout.to_records())
        {
            let snapshot = engine.storage.store.snapshot()?;
            staging.rows.catch_up(&journal.rows, 0..0, &snapshot)?;
            staging.events.catch_up(&journal.events, &snapshot, |_| Ok(()))?;
            staging.priorities.catch_up(&journal.priorities, &snapshot)?;
            journal.sources.into_iter().for_each(|source| staging.begin(source));
        }
        Ok(staging)
    }

    pub fn progress(&self) -> &[SourceProgress] {
        &self.progress
    }

    fn begin(&mut self, source: SourceProgress) {
        self.earlier = (self.steps(), self.episodes());
        self.progress.push(source);
    }

    pub fn steps(&self) -> u64 {
        let last = self.progress.iter().zip(&self.sources).next_back();
        self.earlier.0 + last.map_or(0, |(done, source)| source.held.lacked_of(done.steps))
    }

    fn episodes(&self) -> u64 {
        self.earlier.1 + self.progress.last().map_or(0, |source| source.episodes)
    }

    /// Whether it has as many episodes as were asked for.
    pub fn is_full(&self) -> bool {
        Some(self.episodes()) == self.max_episodes
    }

    pub fn store(&mut self, wave: Vec<Result<Decoded>>) -> Result<()> {
        for decoded in wave {
            if self.is_full() {
                break;
            }
            let decoded = decoded?;
            let source = self.sources[decoded.source];
            self.store_block(source, &decoded).at(|| decoded.place(source))?;
        }
        if self.rows.staged_bytes() >= BYTES_PER_TRANSACTION {
            self.save()?;
        }
        Ok(())
    }

    fn store_block(&mut self, source: &Planned, decoded: &Decoded) -> Result<()> {
        let Decoded { part, first_row, ends_part, ref block, .. } = *decoded;
        while self.progress.len() <= decoded.source {
            self.begin(SourceProgress::default());
        }
        let done = &mut self.progress[decoded.source];
        (done.part, done.row) = match ends_part {
            true => (part as u64 + 1, 0),
            false => (part as u64, first_row + block.rows as u64),
        };
        let priorities = source.mapping.priority.filter(|_| block.rows > 0);
        let priorities: Option<Vec<f32>> =
            priorities.map(|column| numbers(&block.arrays[column]).map(|p| p as f32).collect());
        let mut episodes = Episodes {
            source,
            held: &source.held,
            rows: &mut self.rows,
            events: &mut self.events,
            done,
            most: self.max_episodes.unwrap_or(u64::MAX) - self.earlier.1,
            on_held: &mut |_, _| Ok(()),
        };
        episodes.take(decoded, |rows, first| {
            let steps = first..first + if self.has_priorities { rows.len() as u64 } else { 0 };
            for step in source.held.lacked_within(steps).flatten() {
                let row = rows.start + (step - first) as usize;
                let given = priorities.as_ref().map(|all| all[row] + 0.0);
                if let Some(priority) = given.filter(|given| !is_valid_priority(given)) {
                    let row = first_row + row as u64;
                    bail!(
                        InvalidInput,
                        "row {row} has the priority {priority}, which must be finite and not negative"
                    );
                }
                self.priorities.push(&given.unwrap_or(f32::NAN).to_le_bytes());
            }
            Ok(())
        })?;
        check_step_count(self.steps())
    }

    /// Writes what has been stored, with a journal that a later run can go on from. It encodes in
    /// the current rayon pool.
    pub fn save(&mut self) -> Result<()> {
        let mut outbox = Outbox::default();
        let journal = ImportRecord {
            identity: self.identity,
            rows: self.rows.capture(&mut outbox),
            events: self.events.capture(&mut outbox),
            priorities: self.priorities.capture(&mut outbox),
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
        let priorities = self.saved_priorities().at(|| self.engine.path.display())?;
        // Held to the end, so that no other commit sees the steps while the journal still exists.
        let mut catalog = self.engine.lock_catalog()?;
        let table = self.engine.table(name, TableOptions::new())?;
        let mut state = table.state.write();
        if state.rows.as_ref().is_some_and(|rows| rows.layout != self.rows.layout) {
            bail!(InvalidInput, "table {name:?} got other fields during the import; run it again");
        }
        let (steps, live) = (self.steps(), state.episodes().live_steps);
        state.check_room(steps)?;
        let events = events.iter().map(SavedEvent::as_event);
        state.adopt(&self.rows, (steps, self.identity), events, &priorities)?;
        let evicted = live + steps - state.episodes().live_steps;
        drop(state);
        catalog.set_import(&self.engine.storage, None);
        self.engine.commit_with(&mut catalog)?;
        drop(catalog);
        // Otherwise only a write would free what the remover has taken.
        if table.state.read().needs_repack() {
            while table.state.write().repack_if_due()? {
                self.engine.spill()?;
            }
            self.engine.commit()?;
        }
        Ok(evicted)
    }

    fn saved_priorities(&mut self) -> Result<Vec<f32>> {
        let record = self.priorities.capture(&mut Outbox::default());
        let mut priorities = memory::zeroed(self.priorities.end() as usize / size_of::<f32>())?;
        let (mut log, snapshot) =
            (Log::new(&self.engine.storage), self.engine.storage.store.snapshot()?);
        let mut reader = log.catch_up(&record, &snapshot)?;
        for piece in bytemuck::cast_slice_mut::<f32, u8>(&mut priorities).chunks_mut(1 << 20) {
            piece.copy_from_slice(reader.take(piece.len())?);
        }
        Ok(priorities)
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
            _ => {}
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
