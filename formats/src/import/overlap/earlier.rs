//! The sources that a table's episodes came from.

use std::collections::HashMap;

use engine::model::{Attribute, Result, memory};
use engine::seam::{HeldTable, decode_attributes};

use super::digests::{Digester, StepDigests};
use crate::manifest::{FINGERPRINT, SOURCE};

/// What is left in the table of one source.
#[derive(Default)]
pub(super) struct Earlier {
    name: String,
    fingerprint: String,
    episode_ids: Vec<u64>,
    /// Its digest, without its flags.
    pub first_step: u64,
    /// Whether it has the oldest step of a full table, which has evicted whatever came before.
    pub is_clipped: bool,
    steps: Option<StepDigests>,
}

/// The name and the fingerprint.
fn origin(attributes: &[u8]) -> Result<Option<(String, String)>> {
    let mut attributes = decode_attributes(attributes)?;
    Ok(match (attributes.remove(SOURCE), attributes.remove(FINGERPRINT)) {
        (Some(Attribute::Text(name)), Some(Attribute::Text(hex))) => Some((name, hex)),
        _ => None,
    })
}

impl Earlier {
    /// In the order in which they were imported.
    pub fn list(digester: &Digester<'_>) -> Result<Vec<Self>> {
        let list = |held: &HeldTable<'_>| {
            let (all, mut imports, mut first_ids) = (held.episodes, Vec::new(), Vec::new());
            let (mut numbers, mut last) = (HashMap::new(), (None, None));
            for (episode, _) in all.iter() {
                let (Some(bytes), Some(step)) =
                    (all.attributes(episode), all.steps_of(episode).next())
                else {
                    continue;
                };
                if last.0 != Some(bytes) {
                    let number = origin(bytes)?.map(|(name, fingerprint)| {
                        *numbers.entry(fingerprint.clone()).or_insert_with(|| {
                            let is_full = held.capacity() == Some(all.live_steps);
                            let is_clipped = is_full && all.oldest > 0 && step == all.oldest;
                            imports.push(Self { name, fingerprint, is_clipped, ..Self::default() });
                            first_ids.push(held.id_of(step));
                            imports.len() - 1
                        })
                    });
                    last = (Some(bytes), number);
                }
                if let Some(number) = last.1 {
                    memory::push(&mut imports[number].episode_ids, all.episode_ids.id_of(episode))?;
                }
            }
            Ok((imports, first_ids))
        };
        let (mut imports, first_ids) = digester.table.hold(list)?;
        for (import, digest) in imports.iter_mut().zip(digester.of_table(&first_ids)?) {
            import.first_step = digest;
        }
        Ok(imports)
    }

    /// What it has in common with a later import of the same dataset.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.fingerprint.split(' ').take(1).chain([&*self.name])
    }

    pub fn steps(&mut self, digester: &Digester<'_>) -> Result<&StepDigests> {
        let steps = self.steps.take().map_or_else(|| self.read(digester), Ok)?;
        Ok(self.steps.insert(steps))
    }

    fn read(&self, digester: &Digester<'_>) -> Result<StepDigests> {
        let (ids, episodes) = digester.table.hold(|held| {
            let (all, mut ids, mut episodes) = (held.episodes, Vec::new(), Vec::new());
            let numbers = self.episode_ids.iter().filter_map(|&id| all.episode_ids.number_of(id));
            for number in numbers.filter(|&number| all.live_len(number) > 0) {
                for step in all.steps_of(number) {
                    memory::push(&mut ids, held.id_of(step))?;
                }
                let end = all.end_of(all.episode(number)).unwrap_or_default();
                memory::push(&mut episodes, (all.live_len(number).into(), end))?;
            }
            Ok((ids, episodes))
        })?;
        StepDigests::new(digester.of_table(&ids)?, &episodes)
    }
}
