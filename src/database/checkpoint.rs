//! Checkpoints. One is a copy of the tables' records, which pins the blobs that they list, so it
//! costs a commit and shares all its data with the tables and with other checkpoints.

use std::time::{Duration, SystemTime};

use super::Database;
use super::catalog::{Catalog, read_checkpoints};
use super::engine::Engine;
use super::run::resume_point;
use crate::column::Outbox;
use crate::error::{Context, Result, bail, error};
use crate::limits::check_name;
use crate::store::records::{CheckpointKind, CheckpointRecord, ROOT, RootRecord};
use crate::table::Author;

const INITIAL_NAME: &str = "initial";

/// One entry of [`Database::checkpoints`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its name.
    pub name: String,
    /// When it was made.
    pub created: SystemTime,
    /// The length of the trainer's bytes.
    pub state_bytes: u64,
    /// Whether [`Database::resume`] goes on from it.
    pub is_resume_point: bool,
}

impl Database {
    /// Commits, and keeps that moment under `name` with the trainer's own `state`. An older
    /// checkpoint of that name is replaced.
    ///
    /// The run resumes from it, unless it has no state while the one before had.
    ///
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

    /// As [`Self::checkpoint`], and of the checkpoints that were made in this way, deletes all but
    /// the newest `keep_last` in the same transaction.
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
        let kind = match self.author {
            Author::Outsider => CheckpointKind::Outside,
            _ => CheckpointKind::Trainer,
        };
        let is_rotated = keep_last != usize::MAX;
        let named = CheckpointRecord { name: name.into(), kind, is_rotated, ..Default::default() };
        let mut catalog = self.session.lock_catalog()?;
        let outbox = self.session.add_checkpoint(&mut catalog, self.author, named, state);
        if is_rotated {
            rotate(&mut catalog, kind, keep_last);
        }
        self.session.write(&mut catalog, outbox)
    }

    /// The checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.session.check_usable()?;
        let read = || -> Result<_> {
            let snapshot = self.session.storage.store.snapshot()?;
            let root: RootRecord = snapshot.record(ROOT)?;
            let records = read_checkpoints(&root, &snapshot)?;
            Ok((resume_point(&root, &records), records))
        };
        let (point, records) = read().at(|| self.session.path.display())?;
        let info = |(position, record): (usize, CheckpointRecord)| CheckpointInfo {
            name: record.name,
            created: SystemTime::UNIX_EPOCH + Duration::from_millis(record.created_unix_millis),
            state_bytes: record.state_len,
            is_resume_point: point == Some(position),
        };
        Ok(records.into_iter().enumerate().map(info).collect())
    }

    /// Deletes a checkpoint, and frees what only it held.
    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        let position =
            find(catalog.checkpoints(), Some(name)).at(|| self.session.path.display())?;
        catalog.remove_checkpoint(position);
        self.session.write(&mut catalog, Outbox::default())
    }
}

/// The position of the checkpoint with this name. Without one, that of the trainer's newest or, if
/// it has none, of anyone's.
pub(super) fn find(checkpoints: &[CheckpointRecord], name: Option<&str>) -> Result<usize> {
    let Some(name) = name else {
        let rank = |&n: &usize| (checkpoints[n].kind != CheckpointKind::Outside, n);
        let newest = (0..checkpoints.len()).max_by_key(rank);
        return newest.ok_or_else(|| error!(NotFound, "there are no checkpoints"));
    };
    let names: Vec<&str> = checkpoints.iter().map(|c| c.name.as_str()).collect();
    let position = names.iter().position(|&known| name == known);
    position.ok_or_else(|| error!(NotFound, "there is no checkpoint {name:?}, only {names:?}"))
}

/// The trainer's checkpoints and those from outside are counted apart. The initial one goes as
/// soon as the run has left it behind.
fn rotate(catalog: &mut Catalog, kind: CheckpointKind, keep_last: usize) {
    let (point, mut newer) = (catalog.resume_point(), 0);
    for position in (0..catalog.checkpoints().len()).rev() {
        let checkpoint = &catalog.checkpoints()[position];
        let is_counted = checkpoint.is_rotated && checkpoint.kind == kind;
        let is_left_behind =
            (checkpoint.kind, kind) == (CheckpointKind::Initial, CheckpointKind::Trainer);
        if (is_left_behind || is_counted && newer >= keep_last) && Some(position) != point {
            catalog.remove_checkpoint(position);
        }
        newer += usize::from(is_counted);
    }
}

impl Engine {
    /// Gives a first run a checkpoint to start over from.
    pub(super) fn begin_run(&self, catalog: &mut Catalog, author: Author) -> Result<()> {
        let kind = CheckpointKind::Initial;
        if let Some(earlier) = catalog.checkpoints().iter().position(|c| c.kind == kind) {
            catalog.remove_checkpoint(earlier);
        }
        let name = catalog.unused_name(INITIAL_NAME);
        let initial = CheckpointRecord { name, kind, ..Default::default() };
        let outbox = self.add_checkpoint(catalog, author, initial, &[]);
        self.write(catalog, outbox)
    }

    /// Returns what has to be written for it.
    fn add_checkpoint<'a>(
        &self,
        catalog: &mut Catalog,
        author: Author,
        named: CheckpointRecord,
        state: &'a [u8],
    ) -> Outbox<'a> {
        if let Ok(replaced) = find(catalog.checkpoints(), Some(&named.name)) {
            catalog.remove_checkpoint(replaced);
        }
        // Resuming from one without a state would have a trainer that has one start at step 0.
        let had_state = catalog.run_state().is_some_and(|state| state.start < state.end);
        let is_resume_point = author != Author::Outsider && !(had_state && state.is_empty());
        let mut outbox = Outbox::default();
        self.at_one_moment(|moment| {
            if is_resume_point {
                moment.join_run(catalog, author, false);
                moment.states.iter_mut().for_each(|state| state.cut_if_due());
            }
            moment.states.iter_mut().for_each(|state| state.authorship.settle(catalog.run()));
            moment.capture(catalog, &mut outbox);
        });
        let record = CheckpointRecord {
            tables: catalog.root.tables.clone(),
            state: outbox.push_series(self.storage.new_series(), state.into()),
            state_len: state.len() as u64,
            ..named
        };
        catalog.push_checkpoint(&self.storage, record, is_resume_point);
        if named.kind != CheckpointKind::Initial {
            catalog.run_has_checkpointed |= is_resume_point;
            catalog.set_undo(&self.storage, None);
        }
        outbox
    }
}
