use std::path::Path;
use std::sync::Arc;

use super::engine::Engine;
use super::session::commit_if_open;
use super::{Database, Freshness};
use crate::column::Outbox;
use crate::error::{Context, Result, bail};
use crate::limits::check_name;
use crate::table::{Attachment, Source, Table, TableCore, TableState};

impl Database {
    /// Makes `table` of the database at `path` a table of this one, under `name`, without copying
    /// its steps. They are read-only. Priorities, which start as the source's, samplers and
    /// checkpoints are kept here, so any number of runs can share one dataset.
    ///
    /// The table is still attached when this database is opened again. If its source is then
    /// missing, or whenever its steps have changed, using the table is an error. Attaching it again
    /// is harmless, and says where a source has been moved or copied to. A read-only
    /// database can only do that, and does not save the path.
    ///
    /// ```
    /// use replaydb::{Database, Import};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let dataset = folder.path().join("dataset.replay");
    /// Database::open(&dataset)?.import("default", Import::new(["datasets/cartpole.hdf5"]))?;
    ///
    /// let run = Database::open(folder.path().join("run.replay"))?;
    /// let demos = run.attach(&dataset, "default", "demos")?;
    /// assert_eq!(demos.update_priorities(&demos.ids()?[..2], &[5.0, 0.5])?, 2);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn attach(&self, path: impl AsRef<Path>, table: &str, name: &str) -> Result<Table> {
        self.session.catch_up(Freshness::Latest)?;
        commit_if_open(path.as_ref())?;
        let core = self.session.attach(path.as_ref(), table, name);
        Ok(self.handle_of(core.at(|| self.session.place_of_table(name))?))
    }
}

impl Engine {
    fn attach(&self, path: &Path, table: &str, name: &str) -> Result<Arc<TableCore>> {
        check_name("table", name)?;
        if same_file::is_same_file(path, &self.path).unwrap_or(false) {
            bail!(InvalidInput, "a database cannot attach its own file; get the table by its name");
        }
        let Some(core) = self.find_table(name) else {
            self.check_writable()?;
            let state = TableState::attached_to(
                &self.storage,
                Source::open(&self.storage, path, table, None)?,
            )?;
            let core = self.create_table(&mut self.tables.write(), name, state)?;
            return self.commit().map(|()| core);
        };
        let state = core.state.read();
        let Some(known) = state.attachment.as_ref().map(Attachment::record) else {
            bail!(InvalidInput, "it exists and is not attached; attach under another name");
        };
        let source = Source::open(&self.storage, path, table, Some(known.stamp))?;
        let is_unchanged = source.record == *known && state.check_source(Freshness::Latest).is_ok();
        drop(state);
        match &self.follower {
            _ if is_unchanged => {}
            Some(follower) => {
                self.reload_with(follower, || core.state.write().replace_source(source))?
            }
            None => self.move_source(name, source)?,
        }
        core.state.read().check_source(Freshness::Recent)?;
        Ok(core)
    }

    fn move_source(&self, name: &str, source: Arc<Source>) -> Result<()> {
        let mut catalog = self.lock_catalog()?;
        self.at_one_moment(|moment| {
            // The priorities go through the file, since the index is built again.
            let mut outbox = Outbox::default();
            moment.capture(&mut catalog, &mut outbox);
            self.write(&mut catalog, outbox)?;
            let snapshot = self.storage.store.snapshot()?;
            let mut tables = moment.states.iter_mut().zip(&catalog.root.tables);
            let Some((state, saved)) = tables.find(|(_, saved)| saved.name == name) else {
                return Ok(());
            };
            state.replace_source(source);
            state.load(saved, &snapshot)
        })?;
        self.commit_with(&mut catalog)
    }
}
