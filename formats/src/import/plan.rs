//! Everything that can be known about an import from headers and hashes, before any row is read.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use engine::Table;
use engine::model::error::{Context, Result, bail, error};
use engine::model::limits::check_step_count;
use engine::model::{Attribute, Attributes, Schema, memory};
use engine::seam::{HeldTable, SourceProgress, decode_attributes};
use rayon::prelude::*;

use super::fingerprint::{fingerprint, size_of_files};
use super::formats::{self, Location};
use super::mapping::Mapping;
use super::options::Options;
use super::overlap::{self, Held};
use super::source::{Dataset, Outline};
use super::{Import, ImportProgress, ImportSummary, SourceSummary};

/// The attributes that each imported episode gets.
pub(super) const SOURCE: &str = "source";
pub(super) const FINGERPRINT: &str = "source_fingerprint";
/// What the index takes for a step.
const INDEX_BYTES: usize = 20;
/// Steps in memory at once, if they are large: decoded ahead, being stored, packed and encoded.
const STEPS_HELD: usize = 8;
/// Storing even an empty step takes some.
const MIN_STEP_BYTES: usize = 8;
/// Later sources are closed after planning, and opened again when it is their turn.
const SOURCES_KEPT_OPEN: usize = 32;
const IMAGES_NOTE: &str =
    "JPEG and PNG frames stay encoded, and are decoded when read; --decode-images stores pixels";

/// What matters about the table that is imported into.
#[derive(Default)]
struct Destination {
    schema: Option<Schema>,
    mutable: Vec<String>,
    capacity: Option<u64>,
    /// The distance from its oldest step to its newest.
    held_steps: u64,
    /// Of the sources that still have live steps.
    fingerprints: HashSet<String>,
}

impl Destination {
    fn of(table: &HeldTable<'_>, capacity: Option<u64>) -> Result<Self> {
        table.check_own_steps()?;
        let mut fingerprints = HashSet::new();
        for bytes in table.episodes.all_attributes() {
            if let Some(Attribute::Text(hex)) = decode_attributes(bytes)?.remove(FINGERPRINT) {
                fingerprints.insert(hex);
            }
        }
        let (schema, mutable) = (table.schema().cloned(), table.declared_mutable().to_vec());
        let held = table.episodes.held();
        Ok(Self { schema, mutable, capacity, held_steps: held.end - held.start, fingerprints })
    }
}

pub(super) struct Planned {
    pub location: Location,
    pub outline: Outline,
    dataset: Option<Arc<dyn Dataset>>,
    pub mapping: Mapping,
    /// The most that a row takes on its way.
    pub row_bytes: usize,
    /// A hash of its content, and after a space any limit under which it is imported.
    pub fingerprint: String,
    /// The steps that the table already has, and what was odd about finding them.
    pub held: Held,
    pub warnings: Vec<String>,
    file_bytes: u64,
    pub is_skipped: bool,
}

impl Planned {
    fn new(
        location: &Location,
        keeps_open: bool,
        mutable: &[String],
        options: &Options<'_>,
    ) -> Result<Self> {
        let (outline, dataset) = formats::open(location, options)?;
        Ok(Self {
            location: location.clone(),
            dataset: keeps_open.then(|| dataset.into()),
            mapping: Mapping::new(&outline, mutable, options)?,
            row_bytes: 0,
            fingerprint: String::new(),
            file_bytes: size_of_files(&outline)?,
            held: Held::default(),
            warnings: Vec::new(),
            is_skipped: false,
            outline,
        })
    }

    pub fn open(&self, options: &Options<'_>) -> Result<Arc<dyn Dataset>> {
        if let Some(dataset) = &self.dataset {
            return Ok(dataset.clone());
        }
        let (outline, dataset) = formats::open(&self.location, options)?;
        if outline != self.outline {
            bail!(InvalidInput, "it changed during the import");
        }
        Ok(dataset.into())
    }

    /// How an error names one of its parts.
    pub fn place(&self, part: usize) -> String {
        match (self.location.path.display(), &*self.outline.parts[part].name) {
            (path, "") => path.to_string(),
            (path, name) => format!("{path}: {name}"),
        }
    }

    /// What an earlier import of it, or of one of its files, may be known by.
    pub fn labels(&self) -> HashSet<String> {
        let parts = self.outline.parts.iter().map(|part| Path::new(&part.name));
        let files = self.outline.files.iter().map(|file| &**file).chain(parts);
        let names = files.filter_map(|file| file.file_name()?.to_str());
        let labels = names.chain(self.fingerprint.split(' ').take(1)).map(Into::into);
        labels.chain([self.location.name()]).collect()
    }

    pub fn attributes(&self) -> Attributes {
        let name = self.location.name();
        [(SOURCE.into(), name.into()), (FINGERPRINT.into(), (*self.fingerprint).into())].into()
    }
}

pub(super) struct ImportPlan {
    pub schema: Schema,
    sources: Vec<Planned>,
    /// What the user's limit leaves for the sources that are not skipped.
    pub max_episodes: Option<u64>,
}

impl ImportPlan {
    /// Runs in the current rayon pool.
    pub fn new(import: &Import<'_>, options: &Options<'_>, table: Option<&Table>) -> Result<Self> {
        let destination =
            table.map(|table| table.hold(|held| Destination::of(held, table.capacity())));
        let mut destination = destination.transpose()?.unwrap_or_default();
        let locations = formats::find(&import.sources, options)?;
        let open = |(number, location): (usize, &Location)| {
            Planned::new(location, number < SOURCES_KEPT_OPEN, &destination.mutable, options)
                .at(|| location.path.display())
        };
        let sources: Vec<Result<Planned>> = locations.par_iter().enumerate().map(open).collect();
        let mut sources = sources.into_iter().collect::<Result<Vec<_>>>()?;
        options.check_all_used()?;

        let first = sources.first().ok_or_else(|| error!(InvalidInput, "no source was given"))?;
        let place = || first.location.path.display();
        let schema = match destination.schema.take() {
            Some(schema) => schema,
            None => Schema::new(first.mapping.fields(&first.outline)).at(place)?,
        };
        schema.mutable_fields(&destination.mutable).at(place)?;
        for Planned { location, outline, mapping, row_bytes, .. } in &mut sources {
            mapping.fit(outline, &schema).at(|| location.path.display())?;
            *row_bytes = MIN_STEP_BYTES.max(outline.step_bytes + mapping.decoded_bytes(outline));
        }

        let (done, total) = (AtomicU64::new(0), sources.iter().map(|s| s.file_bytes).sum());
        let advance = |bytes| {
            import.report(ImportProgress::Checking {
                done: done.fetch_add(bytes, Relaxed) + bytes,
                total,
            })
        };
        let limit = options.choices.max_episodes;
        // Some of a source is not the source.
        let ending = limit.map(|limit| format!(" to {limit}")).unwrap_or_default();
        sources.par_iter_mut().try_for_each(|source| {
            let hash = fingerprint(&source.outline, &advance);
            hash.map(|hash| source.fingerprint = format!("{hash:032x}{ending}"))
        })?;
        let (mut known, mut skipped_episodes) = (std::mem::take(&mut destination.fingerprints), 0);
        let has_imports = !known.is_empty();
        // Under a limit, a source that the table has is read all the same, to count its episodes.
        known.retain(|_| limit.is_none());
        for source in sources.iter_mut().filter(|_| !import.again) {
            source.is_skipped = !known.insert(source.fingerprint.clone());
        }
        let may_overlap = has_imports && !import.again && sources.iter().any(|s| !s.is_skipped);
        if let Some(table) = table.filter(|_| may_overlap) {
            skipped_episodes = overlap::find(table, &mut sources, options, &|| advance(0))?;
        }
        let plan =
            Self { schema, sources, max_episodes: limit.map(|most| most - skipped_episodes) };
        plan.check_room(&destination, limit.is_some()).map(|()| plan)
    }

    /// Refuses now what would otherwise fail after every row had been staged.
    fn check_room(&self, destination: &Destination, stops_early: bool) -> Result<()> {
        let steps_of = |source: &Planned| {
            if stops_early { 0 } else { source.held.lacked_of(source.outline.steps) }
        };
        let mut steps = destination.held_steps;
        for source @ Planned { location, .. } in self.to_import() {
            steps += steps_of(source);
            check_step_count(steps)
                .at(|| format!("{}: with the steps before it", location.path.display()))?;
        }
        let mut added = 0;
        for source @ Planned { location, outline, row_bytes, .. } in self.to_import() {
            added += steps_of(source);
            let live = added.min(destination.capacity.unwrap_or(u64::MAX));
            // Each thread holds a chunk as it is stored and as it is decoded.
            let chunks = 2 * outline.chunk_bytes * rayon::current_num_threads();
            let decoding = STEPS_HELD * row_bytes + chunks;
            memory::check(decoding.max(live as usize * INDEX_BYTES)).at(|| {
                let Outline { steps, chunk_bytes, .. } = outline;
                let chunks = if chunk_bytes > row_bytes {
                    format!(", in chunks of up to {chunk_bytes}")
                } else {
                    String::new()
                };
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
            let Planned { location, outline, mapping, held, .. } = source;
            let held_note = (held.steps() > 0).then(|| {
format!("{} of its steps are in the table already, and are not added; --again imports all", held.steps())
});
            let images = mapping.keeps_images().then(|| IMAGES_NOTE.into());
            let mut summary = SourceSummary {
                path: location.path.clone(),
                format: outline.format,
                file_bytes: source.file_bytes,
                is_skipped: source.is_skipped,
                steps: if source.is_skipped {
                    outline.steps
                } else {
                    held.lacked_of(outline.steps)
                },
                is_estimate: outline.is_estimate,
                episodes: 0,
                splits: 0,
                cuts: 0,
                mapping: mapping.origins(outline),
                casts: mapping.casts.clone(),
                left_out: outline
                    .left_out
                    .iter()
                    .cloned()
                    .chain(location.remark_on_others(false))
                    .collect(),
                notes: outline.notes.iter().cloned().chain(images).chain(held_note).collect(),
                warnings: outline
                    .warnings
                    .iter()
                    .chain(&source.warnings)
                    .cloned()
                    .chain(location.remark_on_others(true))
                    .collect(),
            };
            if let Some(progress) = progress.as_mut().filter(|_| !source.is_skipped) {
                summary.record(progress.next().unwrap_or(&nothing), held);
            }
            summary
        };
        ImportSummary {
            schema: self.schema.clone(),
            sources: self.sources.iter().map(summary).collect(),
            resumed_steps: 0,
            evicted_steps: 0,
            elapsed: start.elapsed(),
        }
    }
}
