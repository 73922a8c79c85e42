//! Checkpoints. One is a copy of the tables' records, which pins the blobs that they list, so it
//! costs a commit and shares all its data with the tables and with other checkpoints.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::column::{Outbox, read_bytes};
use super::commit::Commit;
use super::saved::{SavedTable, saved_tables};
use super::shared::Storage;
use super::store::format1::UNKNOWN_RESUME_POINT;
use super::store::records::{CheckpointKind, CheckpointRecord, RootRecord, TableRecord};
use crate::model::{Author, Context, Result, bail, error};

/// One entry of [`Database::checkpoints`](crate::Database::checkpoints).
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its name.
    pub name: String,
    /// When it was made.
    pub created: SystemTime,
    /// The length of the trainer's bytes.
    pub state_bytes: u64,
    /// Whether [`Database::resume`](crate::Database::resume) goes on from it.
    pub is_resume_point: bool,
}

/// A checkpoint, or the state that the last restore displaced.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    pub name: String,
    /// Whether `resume` made it, before the trainer had any state.
    pub is_initial: bool,
    pub tables: Vec<SavedTable>,
    /// The id of the checkpoint that the run went on from then.
    pub resume_point: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct NewCheckpoint<'a> {
    pub name: &'a str,
    pub author: Author,
    pub is_initial: bool,
    /// How many to keep of those that were made with this.
    pub keep_last: Option<usize>,
    pub state: &'a [u8],
}

impl CheckpointRecord {
    fn to_checkpoint(&self) -> Result<Checkpoint> {
        let mut tables = saved_tables(&self.tables)?;
        tables.iter_mut().zip(&self.numbers).for_each(|(table, &n)| table.number = n as usize);
        Ok(Checkpoint {
            name: self.name.clone(),
            is_initial: self.kind == CheckpointKind::Initial,
            tables,
            resume_point: self.resume_point,
        })
    }
}

impl CheckpointRecord {
    fn created(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.created_unix_millis)
    }
}

impl Commit<'_> {
    /// The trainer's bytes.
    pub fn state_of(&self, checkpoint: &CheckpointInfo) -> Result<Vec<u8>> {
        let (records, name) = (self.checkpoint_records()?, &checkpoint.name);
        let record = &records[find(&records, Some(name))?];
        if (record.created(), record.state_len) != (checkpoint.created, checkpoint.state_bytes) {
            bail!(NotFound, "checkpoint {name:?} has been replaced since it was listed");
        }
        read_bytes(&self.snapshot, record.state).at(|| format!("checkpoint {name:?}"))
    }

    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        let records = self.checkpoint_records()?;
        let point = resume_point(&self.root, &records);
        let info = |(position, record): (usize, CheckpointRecord)| CheckpointInfo {
            created: record.created(),
            name: record.name,
            state_bytes: record.state_len,
            is_resume_point: point == Some(position),
        };
        Ok(records.into_iter().enumerate().map(info).collect())
    }
}

/// A checkpoint's *position* is its place among the others, oldest first. Its *id* never changes.
impl Catalog {
    pub fn find(&self, name: Option<&str>) -> Result<usize> {
        find(&self.checkpoints, name)
    }

    pub fn checkpoint(&self, position: usize) -> Result<Checkpoint> {
        self.checkpoints[position].to_checkpoint()
    }

    pub fn id_at(&self, position: usize) -> u64 {
        self.root.checkpoints[position]
    }

    /// The trainer's bytes: the checkpoint's own, or those that a run resumes from it with.
    pub fn read_state(
        &self,
        storage: &Storage,
        position: usize,
        to_resume: bool,
    ) -> Result<Option<Vec<u8>>> {
        let CheckpointRecord { name, state, run_state, .. } = &self.checkpoints[position];
        let read =
            |state| read_bytes(&storage.snapshot()?, state).at(|| format!("checkpoint {name:?}"));
        if to_resume { *run_state } else { Some(*state) }.map(read).transpose()
    }

    /// Whether `resume` would give any bytes; `None` if it would be a first run.
    pub fn run_has_state(&self) -> Option<bool> {
        Some(self.checkpoints[self.resume_point()?].run_state?.len() > 0)
    }

    pub fn resume_point_id(&self) -> Option<u64> {
        self.root.resume_point
    }

    /// The position of the checkpoint that `resume` goes on from.
    pub fn resume_point(&self) -> Option<usize> {
        resume_point(&self.root, &self.checkpoints)
    }

    pub fn set_resume_point(&mut self, id: Option<u64>) {
        self.is_changed |= id != self.root.resume_point;
        self.root.resume_point = id;
    }

    /// The id of the checkpoint that the run was at when the one at `position` had been made.
    /// If that is gone, this one stands in for it.
    pub fn resume_point_after_restoring(&self, position: usize) -> Option<u64> {
        let (series, restored) = (&self.root.checkpoints[..=position], &self.checkpoints[position]);
        match restored.resume_point {
            Some(UNKNOWN_RESUME_POINT) if restored.run_state.is_some() => {
                let with_state = (0..=position).rfind(|&n| self.checkpoints[n].state_len > 0);
                Some(series[with_state.unwrap_or(position)])
            }
            Some(UNKNOWN_RESUME_POINT) => Some(series[position]),
            Some(point) if series.contains(&point) => Some(point),
            _ => restored.run_state.map(|_| series[position]),
        }
    }

    /// `name`, with a number if a checkpoint has it already.
    pub fn unused_name(&self, name: &str) -> String {
        let mut names = [name.into()].into_iter().chain((2..).map(|n| format!("{name}-{n}")));
        names.find(|name| self.checkpoints.iter().all(|c| c.name != *name)).unwrap_or_default()
    }

    pub fn remove_checkpoint(&mut self, position: usize) {
        self.checkpoints.remove(position);
        self.root.checkpoints.remove(position);
        (self.saved, self.is_changed) = (None, true);
    }

    /// Deletes what `new` replaces, and returns whether the run is to resume from it.
    pub fn make_way_for(&mut self, new: &NewCheckpoint<'_>) -> bool {
        let is_replaced = |old: &CheckpointRecord| match new.is_initial {
            true => old.kind == CheckpointKind::Initial,
            false => old.name == new.name,
        };
        if let Some(replaced) = self.checkpoints.iter().position(is_replaced) {
            self.remove_checkpoint(replaced);
        }
        // Resuming from one without a state would have a trainer that has one start at step 0.
        new.author != Author::Outsider
            && !(self.run_has_state() == Some(true) && new.state.is_empty())
    }

    /// Keeps the tables as they were last set. It gets a number after its name if that is taken.
    pub fn add_checkpoint<'a>(
        &mut self,
        storage: &Storage,
        new: NewCheckpoint<'a>,
        is_resume_point: bool,
        outbox: &mut Outbox<'a>,
    ) {
        let kind = match new.author {
            _ if new.is_initial => CheckpointKind::Initial,
            Author::Outsider => CheckpointKind::Outside,
            _ => CheckpointKind::Trainer,
        };
        let (state, id) = (
            outbox.push_series(storage.new_series(), new.state.into()),
            storage.new_spared_series(),
        );
        let run_state = match is_resume_point {
            true => Some(state).filter(|_| !new.is_initial),
            false => self.resume_point().and_then(|point| self.checkpoints[point].run_state),
        };
        self.root.resume_point = is_resume_point.then_some(id).or(self.root.resume_point);
        self.checkpoints.push(CheckpointRecord {
            name: self.unused_name(new.name),
            created_unix_millis: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
                as u64,
            kind,
            is_rotated: new.keep_last.is_some(),
            resume_point: self.root.resume_point,
            tables: self.root.tables.clone(),
            state,
            state_len: new.state.len() as u64,
            run_state,
            ..CheckpointRecord::default()
        });
        self.root.checkpoints.push(id);
        (self.saved, self.is_changed) = (None, true);
        new.keep_last.into_iter().for_each(|keep_last| self.rotate(kind, keep_last));
    }

    /// The trainer's checkpoints and those from outside are counted apart. The initial one goes as
    /// soon as the run has left it behind.
    fn rotate(&mut self, kind: CheckpointKind, keep_last: usize) {
        let (point, mut newer) = (self.resume_point(), 0);
        for position in (0..self.checkpoints.len()).rev() {
            let checkpoint = &self.checkpoints[position];
            let is_counted = checkpoint.is_rotated && checkpoint.kind == kind;
            let is_left_behind =
                (checkpoint.kind, kind) == (CheckpointKind::Initial, CheckpointKind::Trainer);
            if (is_left_behind || is_counted && newer >= keep_last) && Some(position) != point {
                self.remove_checkpoint(position);
            }
            newer += usize::from(is_counted);
        }
    }

    /// If the run has not got past its initial checkpoint, makes the next one a first run again.
    pub fn forget_initial_run(&mut self) {
        let is_initial = |&n: &usize| self.checkpoints[n].kind == CheckpointKind::Initial;
        if let Some(initial) = self.resume_point().filter(is_initial) {
            self.remove_checkpoint(initial);
            self.set_resume_point(None);
        }
    }

    pub fn has_undo(&self) -> bool {
        self.undo.is_some()
    }

    pub fn undo(&self) -> Result<Option<Checkpoint>> {
        self.undo.as_ref().map(CheckpointRecord::to_checkpoint).transpose()
    }

    /// An undo will go back to `tables`, and to the run's present resume point.
    pub fn set_undo(&mut self, storage: &Storage, tables: Option<Vec<SavedTable>>) {
        self.undo = tables.map(|tables| CheckpointRecord {
            numbers: tables.iter().map(|table| table.number as u32).collect(),
            tables: tables.into_iter().map(Into::into).collect(),
            resume_point: self.root.resume_point,
            ..CheckpointRecord::default()
        });
        self.root.undo = self.undo.as_ref().map(|_| storage.new_spared_series());
        (self.refused_undo, self.saved, self.is_changed) = (None, None, true);
    }

    /// Notes that an undo has given an error, though it has taken effect.
    pub fn note_refused_undo(&mut self) {
        self.refused_undo = Some(self.root.tables.clone());
    }

    /// Whether the tables are as such an undo has left them. It says so only once.
    pub fn take_refused_undo(&mut self) -> bool {
        self.refused_undo.take().is_some_and(|outcome| outcome == self.root.tables)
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

/// The position of the checkpoint that `resume` goes on from.
///
/// If the one that the root names is gone, it is the trainer's newest before it, and with a state
/// if any has one. Format 1 names none, but shows a restore by tables that are as they were then.
fn resume_point(root: &RootRecord, checkpoints: &[CheckpointRecord]) -> Option<usize> {
    let (series, wanted) = (&root.checkpoints, root.resume_point?);
    let is_restored = |checkpoint: &CheckpointRecord| {
        let is_same = |(then, now): (&TableRecord, &TableRecord)| {
            (then.stamp, &then.samplers) == (now.stamp, &now.samplers)
        };
        wanted == UNKNOWN_RESUME_POINT
            && root.undo.is_some()
            && checkpoint.tables.iter().zip(&root.tables).all(is_same)
    };
    series.iter().position(|&series| series == wanted).or_else(|| {
        let trainers =
            (0..series.len()).filter(|&n| checkpoints[n].kind == CheckpointKind::Trainer);
        trainers.max_by_key(|&n| {
            (series[n] < wanted, checkpoints[n].state_len > 0, is_restored(&checkpoints[n]), n)
        })
    })
}
