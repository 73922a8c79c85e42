//! Overwriting mutable fields.

use super::IdSpace;
use super::state::TableState;
use crate::data::cast::convert;
use crate::data::{DType, NamedValue, Value};
use crate::error::{Context, Result, bail};
use crate::rows::{Role, conform};

impl TableState {
    /// Returns how many of the ids were live.
    pub fn update(
        &mut self,
        ids: &Value<'_>,
        values: &[NamedValue<'_>],
        space: IdSpace,
    ) -> Result<usize> {
        let steps = space.steps(&read_ids(ids).at(|| "ids")?, self.episodes())?;
        let Self { rows: Some(rows), timeline, settings, .. } = self else {
            bail!(InvalidInput, "it has no fields yet");
        };
        let (episodes, mut changes) = (&timeline.index.episodes, Vec::new());
        for (name, value) in values {
            let is_named = |number| rows.layout.role(name) == Some(Role::Current(number));
            let Some(overlay) = rows.overlays.iter().position(|overlay| is_named(overlay.number))
            else {
                bail!(InvalidInput, "field {name:?} is not mutable, only {:?}", settings.mutable);
            };
            let Some(shape) =
                value.shape.strip_prefix(&ids.shape[..]).filter(|_| value.fills_its_shape())
            else {
                let (given, leading) = (&value.shape, &ids.shape);
                bail!(
                    InvalidInput,
                    "field {name:?} has shape {given:?}, but the ids have {leading:?}"
                );
            };
            let field = &rows.layout.schema.stored()[rows.overlays[overlay].number];
            changes.push((overlay, conform(value, shape, field).at(|| format!("field {name:?}"))?));
        }

        let bytes: usize = changes.iter().map(|(_, cells)| cells.bytes() + 16 * steps.len()).sum();
        crate::data::memory::check(2 * bytes)?;
        let live: Vec<usize> =
            (0..steps.len()).filter(|&row| episodes.is_live(steps[row])).collect();
        for (overlay, _) in &changes {
            rows.overlays[*overlay].make_room(live.len() as u64, episodes)?;
        }
        for (overlay, cells) in &changes {
            live.iter().for_each(|&row| rows.overlays[*overlay].push(steps[row], cells.row(row)));
        }
        self.versions.steps += 1;
        Ok(live.len())
    }
}

pub(crate) fn read_ids(ids: &Value<'_>) -> Result<Vec<u64>> {
    if !ids.fills_its_shape() || ids.dtype.is_float() {
        bail!(InvalidInput, "they must be integers that fill their shape, {:?}", ids.shape);
    }
    Ok(bytemuck::pod_collect_to_vec(&convert(ids.raw(), ids.dtype, DType::U64)?))
}
