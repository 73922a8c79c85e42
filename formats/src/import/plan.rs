//! Everything that can be known about an import from headers and hashes, before any row is read.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use engine::Table;
use engine::model::limits::check_step_count;
use engine::model::schema::ImageFormats;
use engine::model::{Attribute, Context, DType, Field, Result, Schema, error, memory};
use engine::seam::{HeldTable, SourceProgress, decode_attributes};
use rayon::prelude::*;

use super::fingerprint::fingerprint;
use super::planned::Planned;
use super::readers::Location;
use super::source::{Listing, Options};
use super::{Import, ImportProgress, ImportSummary, SourceSummary, opening, overlap, readers};
use crate::fetch::Sources;
use crate::manifest::FINGERPRINT;

/// What the index takes for a step.
const INDEX_BYTES: usize = 20;
/// Steps in memory at once, if they are large: decoded ahead, being stored, packed and encoded.
const STEPS_HELD: usize = 8;
/// Storing even an empty step takes some.
const MIN_STEP_BYTES: usize = 8;

/// What matters about the table that is imported into.
#[derive(Default)]
struct TargetTable {
    schema: Option<Schema>,
    mutable: Vec<String>,
    images: ImageFormats,
    capacity: Option<u64>,
    /// The distance from its oldest step to its newest.
    held_steps: u64,
    /// Of the sources that still have live steps.
    fingerprints: HashSet<String>,
}

impl TargetTable {
    fn of(table: &HeldTable<'_>) -> Result<Self> {
        table.check_own_steps()?;
        let mut fingerprints = HashSet::new();
        for bytes in table.episodes.all_attributes() {
            if let Some(Attribute::Text(hex)) = decode_attributes(bytes)?.remove(FINGERPRINT) {
                fingerprints.insert(hex);
            }
        }
        let (schema, mutable) = (table.schema().cloned(), table.mutable_names());
        let (images, held) = (table.declared_images().clone(), table.episodes.held());
        Ok(Self {
            schema,
            mutable,
            images,
            capacity: table.capacity(),
            held_steps: held.end - held.start,
            fingerprints,
        })
    }
}

/// Those of the first source, but ragged where any other's are, and float64 where any other log's
/// are: a file may happen to have one length, or whole numbers and no gap.
fn fields_of(first: &Planned, all: &[Planned]) -> Vec<Field> {
    let mut fields = first.mapping.fields(&first.listing);
    let others = all.iter().flat_map(|source| source.mapping.fields(&source.listing));
    let ragged: HashSet<_> = others.filter(Field::is_ragged).map(|field| field.name).collect();
    for field in fields.iter_mut().filter(|field| ragged.contains(&field.name)) {
        field.shape.iter_mut().take(1).for_each(|side| *side = Field::VARIABLE);
    }
    let logs = all.iter().filter(|source| source.location.is_log());
    let floats = logs.flat_map(|source| source.mapping.fields(&source.listing));
    let floats: HashSet<_> = floats.filter(|f| f.dtype == DType::F64).map(|f| f.name).collect();
    let is_whole = |field: &Field| field.dtype.size().is_some() && !field.dtype.is_float();
    for field in fields.iter_mut().filter(|field| is_whole(field) && floats.contains(&field.name)) {
        field.dtype = DType::F64;
    }
    fields
}

pub(super) struct ImportPlan {
    pub schema: Schema,
    sources: Vec<Planned>,
    /// What the user's limit leaves for the sources that are not skipped.
    pub max_episodes: Option<u64>,
}

impl ImportPlan {
    /// Runs in the current rayon pool.
    pub fn new(import: &Import<'_>, given: &Sources, table: Option<&Table>) -> Result<Self> {
        let options = Arc::new(Options::new(import.choices.clone())?);
        let target = table.map(|table| table.hold(TargetTable::of));
        let target = target.transpose()?.unwrap_or_default();
        let locations = readers::find(&given.paths, &options)?;
        let plan = || Self::of(&locations, import, &options, (table, target));
        let plan = opening::sparing_disk(&locations, plan)?;
        let paths = |source| {
            let Planned { listing, location, .. }: &Planned = source;
            listing.files.iter().chain([&location.path]).map(|path| &**path)
        };
        given.expect(plan.to_import().flat_map(paths));
        given.check().map(|()| plan)
    }

    fn of(
        locations: &[Location],
        import: &Import<'_>,
        options: &Arc<Options>,
        (table, mut target): (Option<&Table>, TargetTable),
    ) -> Result<Self> {
        let mut sources = opening::open(locations, &target.mutable, options)?;
        options.check_all_used()?;

        let first = sources.first().ok_or_else(|| error!(InvalidInput, "no source was given"))?;
        let place = || first.location.path.display();
        let schema = match target.schema.take() {
            Some(schema) => schema,
            None => Schema::new(fields_of(first, &sources))
                .and_then(|schema| schema.with_images(&target.images, &target.mutable))
                .at(place)?,
        };
        schema.mutable_fields(&target.mutable).at(place)?;
        for Planned { location, listing, mapping, row_bytes, .. } in &mut sources {
            mapping.fit(listing, &schema).at(|| location.path.display())?;
            *row_bytes = MIN_STEP_BYTES.max(listing.step_bytes + mapping.decoded_bytes(listing));
        }

        let (done, total) = (AtomicU64::new(0), sources.iter().map(|s| s.file_bytes).sum());
        let advance = |bytes| {
            let done = done.fetch_add(bytes, Relaxed) + bytes;
            import.report(ImportProgress::Checking { done, total })
        };
        let limit = options.choices.max_episodes;
        // Some of a source is not the source.
        let ending = limit.map(|limit| format!(" to {limit}")).unwrap_or_default();
        sources.par_iter_mut().try_for_each(|source| {
            let hash = fingerprint(&source.listing, &advance);
            hash.map(|hash| source.fingerprint = format!("{hash:032x}{ending}"))
        })?;
        let (mut known, mut skipped_episodes) = (std::mem::take(&mut target.fingerprints), 0);
        let has_imports = !known.is_empty();
        // Under a limit, a source that the table has is read all the same, to count its episodes.
        known.retain(|_| limit.is_none());
        for source in sources.iter_mut().filter(|_| !import.again) {
            source.is_skipped = !known.insert(source.fingerprint.clone());
        }
        let may_overlap = has_imports && !import.again && sources.iter().any(|s| !s.is_skipped);
        if let Some(table) = table.filter(|_| may_overlap) {
            skipped_episodes = overlap::find(table, &mut sources, &|| advance(0))?;
        }
        let plan =
            Self { schema, sources, max_episodes: limit.map(|most| most - skipped_episodes) };
        plan.check_room(&target, limit.is_some()).map(|()| plan)
    }

    /// Refuses now what would otherwise fail after every row had been staged.
    fn check_room(&self, target: &TargetTable, stops_early: bool) -> Result<()> {
        let steps_of = |source: &Planned| if stops_early { 0 } else { source.new_steps() };
        let mut steps = target.held_steps;
        for source @ Planned { location, .. } in self.to_import() {
            steps += steps_of(source);
            check_step_count(steps)
                .at(|| format!("{}: with the steps before it", location.path.display()))?;
        }
        let mut added = 0;
        for source @ Planned { location, listing, row_bytes, .. } in self.to_import() {
            added += steps_of(source);
            let live = added.min(target.capacity.unwrap_or(u64::MAX));
            // Each thread holds a chunk as it is stored and as it is decoded.
            let chunks = 2 * listing.chunk_bytes * rayon::current_num_threads();
            let decoding = STEPS_HELD * row_bytes + chunks;
            memory::check(decoding.max(live as usize * INDEX_BYTES)).at(|| {
                let Listing { steps, chunk_bytes, .. } = listing;
                let chunks = (chunk_bytes > row_bytes)
                    .then(|| format!(", in chunks of up to {chunk_bytes}"));
                let chunks = chunks.unwrap_or_default();
                format!("{}: {steps} steps of {row_bytes} bytes{chunks}", location.path.display())
            })?;
        }
        Ok(())
    }

    pub fn to_import(&self) -> impl Iterator<Item = &Planned> {
        self.sources.iter().filter(|source| !source.is_skipped)
    }

    /// Whether there is nothing to add.
    pub fn is_empty(&self) -> bool {
        self.max_episodes == Some(0) || self.to_import().next().is_none()
    }

    /// `progress` is that of the sources that have been read, unless this is a preview.
    pub fn summary(&self, start: Instant, progress: Option<&[SourceProgress]>) -> ImportSummary {
        let (mut progress, nothing) = (progress.map(<[_]>::iter), SourceProgress::default());
        let summary = |source: &Planned| {
            let progress = progress.as_mut().filter(|_| !source.is_skipped);
            SourceSummary::new(source, progress.map(|all| all.next().unwrap_or(&nothing)))
        };
        ImportSummary {
            schema: self.schema.clone(),
            sources: self.sources.iter().map(summary).collect(),
            resumed_steps: 0,
            evicted_steps: 0,
            non_finite: Vec::new(),
            elapsed: start.elapsed(),
        }
    }
}
