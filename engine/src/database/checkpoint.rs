//! Making, listing and deleting checkpoints.

use std::path::Path;

use super::Database;
use super::engine::Engine;
use crate::model::limits::check_name;
use crate::model::{Author, Context, Result, bail};
use crate::storage::{Catalog, CheckpointInfo, NewCheckpoint, Outbox, Storage, Workers};

impl Database {
    /// Commits, and keeps that moment under `name` with the trainer's own `state`. An older
    /// checkpoint of that name is replaced.
    ///
    /// The run resumes from it, unless it has no state while the one before had.
    ///
    /// # Errors
    /// `InvalidInput` if the name is empty or too long.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Step};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// let table = db.table("online")?;
    /// table.add(&Step::new().with("reward", 1.0f32))?;
    /// db.checkpoint("step-1", b"the trainer's own bytes")?;
    ///
    /// table.add(&Step::new().with("reward", 2.0f32))?;
    /// assert_eq!(db.restore("step-1")?, b"the trainer's own bytes");
    /// assert_eq!(table.len()?, 1);
    /// db.undo_restore()?;
    /// assert_eq!(table.len()?, 2);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn checkpoint(&self, name: &str, state: &[u8]) -> Result<()> {
        self.checkpoint_keeping_last(name, state, usize::MAX)
    }

    /// A checkpoint that `resume` does not go on from, and that does not make this opening the run.
    #[doc(hidden)]
    pub fn checkpoint_outside_run(&self, name: &str, state: impl AsRef<[u8]>) -> Result<()> {
        self.outside_the_run().checkpoint(name, state.as_ref())
    }

    /// As [`Self::checkpoint`], and of the checkpoints that were made in this way, deletes all but
    /// the newest `keep_last` in the same transaction.
    ///
    /// # Errors
    /// `InvalidInput` for such a name, or if `keep_last` is 0.
    pub fn checkpoint_keeping_last(
        &self,
        name: &str,
        state: &[u8],
        keep_last: usize,
    ) -> Result<()> {
        check_name("checkpoint", name)?;
        if keep_last == 0 {
            bail!(InvalidInput, "keep_last must be at least 1, to keep the new checkpoint");
        }
        let keep_last = Some(keep_last).filter(|&count| count != usize::MAX);
        let new = NewCheckpoint { name, author: self.author, is_initial: false, keep_last, state };
        self.session.add_checkpoint(&mut *self.session.lock_catalog()?, new)
    }

    /// The checkpoints, oldest first.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.session.check_usable()?;
        let commit = self.session.storage.last_commit();
        commit.and_then(|commit| commit.checkpoints()).at(|| self.session.path.display())
    }

    /// The trainer's bytes in one of [`Self::checkpoints`]. Nothing is rewound.
    ///
    /// # Errors
    /// `NotFound` if it has been deleted or replaced since it was listed.
    pub fn checkpoint_state(&self, checkpoint: &CheckpointInfo) -> Result<Vec<u8>> {
        self.session.check_usable()?;
        let state = self.session.storage.with_last_commit(|commit| commit.state_of(checkpoint));
        state.at(|| self.session.path.display())
    }

    /// As [`Self::checkpoint_state`], of a file that need not be open. It loads no table.
    #[doc(hidden)]
    pub fn checkpoint_state_in(path: &Path, checkpoint: &CheckpointInfo) -> Result<Vec<u8>> {
        let storage = Storage::open(path, true, 0, Workers::new(Some(1))?).at(|| path.display())?;
        storage.with_last_commit(|commit| commit.state_of(checkpoint)).at(|| path.display())
    }

    /// The checkpoint that it has been [opened at](crate::OpenOptions::checkpoint), if any.
    pub fn checkpoint_name(&self) -> Option<&str> {
        self.session.storage.checkpoint_name()
    }

    /// Deletes a checkpoint, and frees what only it held.
    ///
    /// # Errors
    /// `NotFound` if there is none of this name.
    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        let position = catalog.find(Some(name)).at(|| self.session.path.display())?;
        catalog.remove_checkpoint(position);
        self.session.write(&mut catalog, Outbox::default())
    }
}

impl Engine {
    pub(super) fn add_checkpoint(
        &self,
        catalog: &mut Catalog,
        new: NewCheckpoint<'_>,
    ) -> Result<()> {
        if new.author != Author::Outsider {
            // Their open episodes may have to be cut.
            self.at_one_moment(|moment| moment.load(|_| true)).at(|| self.path.display())?;
        }
        let is_resume_point = catalog.make_way_for(&new);
        let mut outbox = self.at_one_moment(|moment| {
            if is_resume_point {
                moment.join_run(catalog, new.author, false);
                moment.states.iter_mut().for_each(|state| state.cut_if_due());
            }
            moment.states.iter_mut().for_each(|state| state.authorship.settle(catalog.run()));
            moment.capture(catalog)
        });
        catalog.add_checkpoint(&self.storage, new, is_resume_point, &mut outbox);
        if !new.is_initial {
            catalog.run_has_checkpointed |= is_resume_point;
            catalog.set_undo(&self.storage, None);
        }
        self.write(catalog, outbox)
    }
}
