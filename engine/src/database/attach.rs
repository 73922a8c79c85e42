//! Making a table of another file's steps, and moving it to where that file is now.

use std::path::Path;
use std::sync::Arc;

use super::engine::Engine;
use super::session::commit_if_open;
use crate::model::limits::check_name;
use crate::model::{Result, bail};
use crate::table::{Freshness, SharedTable, Source, TableState};

impl Engine {
    pub fn attach(&self, path: &Path, table: &str, name: &str) -> Result<Arc<SharedTable>> {
        commit_if_open(path)?;
        check_name("table", name)?;
        if same_file::is_same_file(path, &self.path).unwrap_or(false) {
            bail!(InvalidInput, "a database cannot attach its own file; get the table by its name");
        }
        let Some(shared) = self.find_table(name) else {
            self.check_writable()?;
            let source = Source::open(&self.storage, path, table, None)?;
            let state = TableState::attached_to(&self.storage, source)?;
            let shared = self.create_table(&mut self.tables.write(), name, state)?;
            return self.commit().map(|()| shared);
        };
        let state = shared.state.read();
        let Some(known) = state.steps().source() else {
            bail!(InvalidInput, "it exists and is not attached; attach under another name");
        };
        let source = Source::open(&self.storage, path, table, Some(known.stamp))?;
        let is_unchanged =
            source.name == *known && state.steps().check_source(Freshness::Latest).is_ok();
        drop(state);
        match &self.follower {
            _ if is_unchanged => {}
            Some(follower) => {
                self.reload_with(follower, || shared.state.write().replace_source(source))?
            }
            None => self.move_source(name, source)?,
        }
        shared.state.read().steps().check_source(Freshness::Recent)?;
        Ok(shared)
    }

    fn move_source(&self, name: &str, source: Arc<Source>) -> Result<()> {
        let mut catalog = self.lock_catalog()?;
        self.at_one_moment(|moment| {
            // The priorities go through the file, since the index is built again.
            let outbox = moment.capture(&mut catalog);
            self.write(&mut catalog, outbox)?;
            let snapshot = self.storage.snapshot()?;
            let mut tables = moment.states.iter_mut().zip(catalog.tables()?);
            let Some((state, saved)) = tables.find(|(_, saved)| saved.name == name) else {
                return Ok(());
            };
            state.replace_source(source);
            state.load(saved.within(&self.storage, &snapshot))
        })?;
        self.commit_with(&mut catalog)
    }
}
