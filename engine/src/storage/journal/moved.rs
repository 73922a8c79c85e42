//! The ids of the steps and episodes that a table's last repack has moved.

use bytemuck::{cast_slice, pod_collect_to_vec};

use crate::index::{Aliases, Episodes};
use crate::model::{MAX_STEPS, Result, bail};
use crate::storage::column::{Outbox, read_bytes};
use crate::storage::saved::TableInFile;
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::MovedRecord;

/// Where they are in the file; `None` until they are.
pub(crate) struct MovedIds(Option<MovedRecord>);

impl MovedIds {
    pub const UNSAVED: Self = Self(None);

    pub fn none() -> Self {
        Self(Some(MovedRecord::default()))
    }

    pub fn is_at(&self, record: &MovedRecord) -> bool {
        self.0 == Some(*record)
    }

    pub fn capture(
        &mut self,
        all: &Episodes,
        storage: &Storage,
        outbox: &mut Outbox,
    ) -> MovedRecord {
        let Episodes { step_ids, episode_ids, .. } = all;
        *self.0.get_or_insert_with(|| {
            let bytes: Vec<u8> = [cast_slice(&step_ids.ids), cast_slice(&episode_ids.ids)].concat();
            MovedRecord {
                first_step: step_ids.first,
                first_episode: episode_ids.first,
                steps: step_ids.ids.len() as u64,
                ids: outbox.push_series(storage.new_spared_series(), bytes.into()),
            }
        })
    }

    pub fn catch_up(&mut self, table: TableInFile<'_>, all: &mut Episodes) -> Result<()> {
        let TableInFile { saved, snapshot, .. } = table;
        if self.0.replace(saved.moved) != Some(saved.moved) {
            [all.step_ids, all.episode_ids] = read_aliases(saved.moved, saved.held.end, snapshot)?;
        }
        Ok(())
    }
}

/// Those of the steps, and those of the episodes.
pub(crate) fn read_aliases(
    moved: MovedRecord,
    head: u64,
    snapshot: &Snapshot<'_>,
) -> Result<[Aliases; 2]> {
    let MovedRecord { first_step, first_episode, steps, ids } = moved;
    let mut ids: Vec<u64> = pod_collect_to_vec(&read_bytes(snapshot, ids)?);
    let of_episodes = ids.split_off(ids.len().min(steps as usize));
    let all =
        [Aliases { first: first_step, ids }, Aliases { first: first_episode, ids: of_episodes }];
    let is_sound = |Aliases { first, ids }: &Aliases| {
        ids.is_sorted_by(|a, b| a < b) && ids.last() < Some(first) && *first <= 4 * MAX_STEPS
    };
    if !all.iter().all(is_sound) || first_step.saturating_add(steps) > head {
        bail!(Corrupt, "the ids of its moved steps are malformed");
    }
    Ok(all)
}
