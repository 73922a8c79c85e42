//! An import's steps on their way in, and how far it has come in its sources.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use engine::model::limits::{check_step_count, is_valid_priority};
use engine::model::{Context, Result, bail};
use engine::seam::{BulkWrite, SourceProgress, Stage};
use xxhash_rust::xxh3::Xxh3;

use super::divider::Divider;
use super::plan::ImportPlan;
use super::planned::Planned;
use super::waves::{Decoded, Waves};
use super::{Import, ImportProgress, attributes};
use crate::fetch::Sources;
use crate::values::numbers;

/// A transaction that is under way holds its chunks twice, which a smaller budget has no room for.
const LEAST_CACHE_TO_SAVE_MEANWHILE: usize = 256 << 20;

pub(super) struct Staging<'a> {
    pub write: BulkWrite<'a>,
    sources: Vec<&'a Planned>,
    max_episodes: Option<u64>,
    stage: Stage,
    has_priorities: bool,
    /// Whether any value that this run has read is NaN or infinite.
    pub has_non_finite: bool,
    pub progress: Vec<SourceProgress>,
    /// The staged steps, and all episodes, of the sources before the last in `progress`.
    earlier: (u64, u64),
}

impl<'a> Staging<'a> {
    /// Takes up the journal if it is this import's. Another's is replaced at the first save.
    pub fn open(
        mut write: BulkWrite<'a>,
        table: &str,
        plan: &'a ImportPlan,
        import: &Import<'_>,
    ) -> Result<Self> {
        let mut identity = Xxh3::new();
        identity.update(format!("{table:?} {}", import.choices.identity()).as_bytes());
        for source in plan.to_import() {
            let Planned { listing, fingerprint, known, .. } = source;
            identity.update(format!(" {} {fingerprint}", listing.format).as_bytes());
            // The journal's position counts parts, which another release may choose otherwise.
            listing.parts.iter().for_each(|part| identity.update(&part.rows.to_le_bytes()));
            known.ranges().for_each(|r| identity.update(bytemuck::cast_slice(&[r.start, r.end])));
        }
        let (stage, progress) = write.begin(identity.digest128(), &plan.schema)?;
        let mut staging = Self {
            write,
            stage,
            sources: plan.to_import().collect(),
            max_episodes: plan.max_episodes,
            has_priorities: plan.to_import().any(|source| source.mapping.priority.is_some()),
            has_non_finite: false,
            progress: Vec::new(),
            earlier: (0, 0),
        };
        progress.into_iter().for_each(|source| staging.begin(source));
        Ok(staging)
    }

    fn begin(&mut self, source: SourceProgress) {
        self.earlier = (self.steps(), self.episodes());
        self.progress.push(source);
    }

    pub fn steps(&self) -> u64 {
        let last = self.progress.iter().zip(&self.sources).next_back();
        self.earlier.0 + last.map_or(0, |(done, source)| source.known.lacked_of(done.steps))
    }

    fn episodes(&self) -> u64 {
        self.earlier.1 + self.progress.last().map_or(0, |source| source.episodes)
    }

    /// Whether it has as many episodes as were asked for.
    fn is_full(&self) -> bool {
        Some(self.episodes()) == self.max_episodes
    }

    /// Stores rows while the next are decoded.
    pub fn run(&mut self, import: &Import<'_>, given: &Sources, cache_bytes: usize) -> Result<()> {
        let (sources, wave_bytes) = (self.sources.clone(), import.wave_bytes);
        let total: u64 = sources.iter().map(|source| source.new_steps()).sum();
        let mut waves = Waves::new(sources, &self.progress, cache_bytes, wave_bytes);
        let mut blocks = waves.next_until(|| true);
        while !blocks.is_empty() && !self.is_full() {
            if let Err(failure) = given.check() {
                return self.save().and(Err(failure));
            }
            let is_stored = AtomicBool::new(false);
            let store = || {
                let stored = self.store(blocks, cache_bytes);
                is_stored.store(true, Relaxed);
                stored
            };
            let (stored, next) =
                rayon::join(store, || waves.next_until(|| is_stored.load(Relaxed)));
            blocks = stored.map(|()| next)?;
            let done = self.steps();
            let told = import.report(ImportProgress::Importing { done, total: total.max(done) });
            if told.is_err() {
                return self.save().and(told);
            }
        }
        self.save()
    }

    fn store(&mut self, wave: Vec<Result<Decoded>>, cache_bytes: usize) -> Result<()> {
        for decoded in wave {
            if self.is_full() {
                break;
            }
            let decoded = decoded?;
            let source = self.sources[decoded.source];
            self.has_non_finite |= decoded.has_non_finite;
            self.store_block(source, &decoded).at(|| decoded.place(source))?;
        }
        match self.stage.is_worth_saving() {
            true if cache_bytes < LEAST_CACHE_TO_SAVE_MEANWHILE => self.save(),
            true => self.write.start_saving(&mut self.stage, &self.progress),
            false => Ok(()),
        }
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
        let mut divider = Divider {
            source,
            known: &source.known,
            stage: &mut self.stage,
            done,
            most: self.max_episodes.unwrap_or(u64::MAX) - self.earlier.1,
            on_known: &mut |_, _| Ok(()),
        };
        divider.take(decoded, |stage, rows, first| {
            let steps = first..first + if self.has_priorities { rows.len() as u64 } else { 0 };
            for step in source.known.lacked_within(steps).flatten() {
                let row = rows.start + (step - first) as usize;
                let given = priorities.as_ref().map(|all| all[row] + 0.0);
                if let Some(priority) = given.filter(|given| !is_valid_priority(given)) {
                    let row = first_row + row as u64;
                    bail!(
                        InvalidInput,
                        "row {row} has the priority {priority}, which must be finite and not negative"
                    );
                }
                stage.push_priorities(&[given.unwrap_or(f32::NAN)]);
            }
            Ok(())
        })?;
        check_step_count(self.steps())
    }

    fn save(&mut self) -> Result<()> {
        self.write.save(&mut self.stage, &self.progress)
    }

    /// Returns the first step's id, how many steps that evicted, and any warnings.
    pub fn publish(&mut self) -> Result<((u64, u64), Vec<String>)> {
        let (steps, mut warnings) = (self.steps(), Vec::new());
        let sources = self.sources[..self.progress.len()].iter().copied();
        let describe =
            |table: &mut _, has_steps| warnings = attributes::merge(table, has_steps, sources);
        Ok((self.write.publish(&mut self.stage, steps, describe)?, warnings))
    }
}
