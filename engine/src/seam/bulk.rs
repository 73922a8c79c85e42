//! Writing many steps: over many transactions, under a journal that says how far it has come, and
//! invisible until one last transaction adds them to the table.

use crate::database::{Database, StagedWrites};
use crate::handles::Table;
use crate::model::limits::check_name;
use crate::model::{Attributes, Author, Context, Result, Schema, TableOptions, bail};
use crate::storage::{Layout, Outbox, SourceProgress, Stage};

/// The right to stage steps for a table.
pub struct BulkWrite<'a> {
    db: &'a Database,
    table: &'a str,
    identity: u128,
    writes: StagedWrites,
}

#[doc(hidden)]
impl Database {
    /// Runs `write` once any other has ended, since the file has room for one journal.
    pub fn bulk_write<T>(
        &self,
        table: &str,
        write: impl FnOnce(BulkWrite<'_>) -> Result<T>,
    ) -> Result<T> {
        check_name("table", table)?;
        self.session.check_writable()?;
        self.session.check_disk()?;
        let _alone = self.session.importing.lock();
        write(BulkWrite { db: self, table, identity: 0, writes: StagedWrites::default() })
    }

    /// An empty stage. It has the columns of `table`, if that has these fields.
    pub fn stage(&self, table: &str, schema: &Schema) -> Stage {
        let layout = |table: Table| Some(table.shared.state.read().steps().rows()?.layout.clone());
        let layout = self.find_table(table).and_then(layout).filter(|own| own.schema == *schema);
        Stage::new(&self.session.storage, layout.unwrap_or_else(|| Layout::new(schema.clone())))
    }

    /// This creates none.
    pub fn find_table(&self, name: &str) -> Option<Table> {
        self.session.find_table(name).map(|shared| self.handle_of(shared))
    }

    pub fn threads(&self) -> usize {
        self.session.storage.workers.count()
    }

    pub fn cache_bytes(&self) -> usize {
        self.session.storage.cache.budget
    }
}

impl BulkWrite<'_> {
    /// Takes up the journal if it has this `identity`, a hash of all that decides the steps.
    /// Another's is replaced at the first save.
    pub fn begin(
        &mut self,
        identity: u128,
        schema: &Schema,
    ) -> Result<(Stage, Vec<SourceProgress>)> {
        self.identity = identity;
        let mut stage = self.db.stage(self.table, schema);
        let progress = stage.resume(&*self.db.session.lock_catalog()?, identity)?;
        Ok((stage, progress))
    }

    /// Writes what has been staged, with a journal that a later run can go on from. It encodes in
    /// the current rayon pool.
    pub fn save(&self, stage: &mut Stage, progress: &[SourceProgress]) -> Result<()> {
        self.start_saving(stage, progress).and_then(|()| self.writes.finish())
    }

    /// As [`Self::save`], but it does not wait for the disk. The next call reports a failure.
    pub fn start_saving(&self, stage: &mut Stage, progress: &[SourceProgress]) -> Result<()> {
        self.writes.start(&self.db.session, (stage, self.identity), progress)
    }

    /// Frees whatever is staged.
    pub fn abandon(&self) -> Result<()> {
        self.writes.finish()?;
        let mut catalog = self.db.session.lock_catalog()?;
        catalog.drop_stage(&self.db.session.storage);
        self.db.session.write(&mut catalog, Outbox::default())
    }

    /// Adds the `steps` that have been saved to the table, and commits. Returns the first one's id,
    /// and how many steps that evicted.
    /// `describe` changes the table's own attributes, and is told whether it has other steps.
    pub fn publish(
        &self,
        stage: &mut Stage,
        steps: u64,
        describe: impl FnOnce(&mut Attributes, bool),
    ) -> Result<(u64, u64)> {
        let (engine, name) = (&self.db.session, self.table);
        let (events, priorities) = stage.read_back().at(|| engine.path.display())?;
        // Held to the end, so that no other commit sees the steps while the journal still exists.
        let mut catalog = engine.lock_catalog()?;
        let table = engine.table(name, TableOptions::new())?;
        let mut state = table.state.write();
        state.load_if_due().at(|| engine.place_of_table(name))?;
        if state.steps().rows().is_some_and(|rows| rows.layout != stage.rows.layout) {
            bail!(InvalidInput, "table {name:?} got other fields during the import; run it again");
        }
        let events = events.iter().map(|event| event.as_event());
        let mut attributes = state.steps().attributes.get()?;
        describe(&mut attributes, state.episodes().live_steps > 0);
        // The command's imports count as those of any program that opens the file.
        let author = Some(self.db.author).filter(|&own| own != Author::Outsider);
        let (staged, first) =
            ((author.unwrap_or(Author::Opener), &stage.rows), state.episodes().head);
        let evicted = state.adopt(staged, (steps, self.identity), events, &priorities)?;
        state.set_own_attributes(&attributes)?;
        drop(state);
        catalog.drop_stage(&engine.storage);
        engine.commit_with(&mut catalog)?;
        *stage = Stage::new(&engine.storage, stage.rows.layout.clone());
        // The import is durable, and this only matters if the file is ever cut off.
        let _ = catalog.bring_forward(&engine.storage, name);
        drop(catalog);
        // Otherwise only a write would free what the remover has taken.
        if table.state.read().needs_repack() {
            while table.state.write().repack_if_due()? {
                engine.spill()?;
            }
            engine.commit()?;
        }
        Ok((table.ids.id(first), evicted))
    }
}
