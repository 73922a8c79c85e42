//! Everything that can be known about an import from headers and hashes, before any row is read.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rayon::prelude::*;
use walkdir::WalkDir;

use super::fingerprint::fingerprint;
use super::source::{Format, Outline};
use super::{Import, ImportProgress, ImportSummary, SourceSummary, formats};
use crate::data::{Attribute, Attributes, DType, Field, Schema, memory};
use crate::error::{Context, Result, bail, error};
use crate::limits::check_step_count;
use crate::rows::{Layout, Role, check_fits};
use crate::store::records::Record;
use crate::table::TableState;

/// The attributes that each imported episode gets.
const SOURCE: &str = "source";
const FINGERPRINT: &str = "source_fingerprint";
/// What the index takes for a step.
const INDEX_BYTES: usize = 20;
/// Steps in memory at once, if they are large: decoded ahead, being stored, packed and encoded.
const STEPS_HELD: usize = 8;

/// What matters about the table that is imported into.
#[derive(Default)]
pub(super) struct Destination {
    layout: Option<Layout>,
    mutable: Vec<String>,
    capacity: Option<u64>,
    /// The distance from its oldest step to its newest.
    held_steps: u64,
    /// Of the sources that still have live steps.
    fingerprints: HashSet<String>,
}

impl Destination {
    pub fn of(state: &TableState) -> Result<Self> {
        state.check_own_steps()?;
        let mut fingerprints = HashSet::new();
        for bytes in state.episodes().all_attributes() {
            if let Some(Attribute::Text(hex)) = Attributes::from_bytes(bytes)?.remove(FINGERPRINT) {
                fingerprints.insert(hex);
            }
        }
        let layout = state.rows.as_ref().map(|rows| rows.layout.clone());
        let (mutable, capacity) = (state.settings.mutable.clone(), state.settings.capacity);
        let held = state.episodes().window();
        Ok(Self { layout, mutable, capacity, held_steps: held.end - held.start, fingerprints })
    }
}

pub(super) struct Planned {
    pub path: PathBuf,
    pub format: &'static dyn Format,
    pub outline: Outline,
    pub fingerprint: String,
    file_bytes: u64,
    casts: Vec<String>,
    is_skipped: bool,
}

impl Planned {
    fn new(path: &Path, forced: Option<&'static dyn Format>) -> Result<Self> {
        let format = formats::of(path, forced)?;
        let outline = format.open(path, 0)?.outline().clone();
        let (file_bytes, fingerprint) = (path.metadata()?.len(), String::new());
        let (path, casts) = (path.into(), Vec::new());
        Ok(Self { path, format, outline, fingerprint, file_bytes, casts, is_skipped: false })
    }

    pub fn attributes(&self) -> Attributes {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        [(SOURCE.into(), (*name).into()), (FINGERPRINT.into(), (*self.fingerprint).into())].into()
    }
}

pub(super) struct Plan {
    pub layout: Layout,
    sources: Vec<Planned>,
}

impl Plan {
    /// Runs in the current rayon pool.
    pub fn new(import: &Import<'_>, mut destination: Destination) -> Result<Self> {
        let forced = import.format.as_deref().map(formats::by_name).transpose()?;
        let paths = import.sources.iter().map(|source| files_of(source).at(|| source.display()));
        let paths = paths.collect::<Result<Vec<_>>>()?.concat();
        let open = |path: &PathBuf| Planned::new(path, forced).at(|| path.display());
        let sources: Vec<Result<Planned>> = paths.par_iter().map(open).collect();
        let mut sources = sources.into_iter().collect::<Result<Vec<_>>>()?;

        let first = sources.first().ok_or_else(|| error!(InvalidInput, "no source was given"))?;
        let layout = match destination.layout.take() {
            Some(layout) => layout,
            None => {
                Layout::new(Schema::new(first.outline.fields.clone()).at(|| first.path.display())?)
            }
        };
        crate::rows::mutable_fields(&layout.schema, &destination.mutable)
            .at(|| first.path.display())?;
        for source in &mut sources {
            source.casts = casts(&source.outline, &layout).at(|| source.path.display())?;
        }

        let (done, total) = (AtomicU64::new(0), sources.iter().map(|s| s.file_bytes).sum());
        let advance = |bytes| {
            import.report(ImportProgress::Checking {
                done: done.fetch_add(bytes, Relaxed) + bytes,
                total,
            })
        };
        sources.par_iter_mut().try_for_each(|source| {
            let hash = fingerprint(&source.path, source.file_bytes, &advance);
            hash.map(|hash| source.fingerprint = format!("{hash:032x}"))
                .at(|| source.path.display())
        })?;
        for source in sources.iter_mut().filter(|_| !import.again) {
            source.is_skipped = !destination.fingerprints.insert(source.fingerprint.clone());
        }
        let plan = Self { layout, sources };
        plan.check_room(&destination).map(|()| plan)
    }

    /// Refuses now what would otherwise fail after every row had been staged.
    fn check_room(&self, destination: &Destination) -> Result<()> {
        let mut steps = destination.held_steps;
        for Planned { path, outline, .. } in self.to_import() {
            steps += outline.steps;
            check_step_count(steps)
                .at(|| format!("{}: with the steps before it", path.display()))?;
        }
        let mut added = 0;
        for Planned { path, outline, .. } in self.to_import() {
            added += outline.steps;
            let live = added.min(destination.capacity.unwrap_or(u64::MAX));
            // Each thread holds a chunk as it is stored and as it is decoded.
            let chunks = 2 * outline.chunk_bytes * rayon::current_num_threads();
            let decoding = STEPS_HELD * outline.step_bytes + chunks;
            memory::check(decoding.max(live as usize * INDEX_BYTES)).at(|| {
                let Outline { steps, step_bytes, chunk_bytes, .. } = outline;
                let chunks = if chunk_bytes > step_bytes {
                    format!(", in chunks of up to {chunk_bytes}")
                } else {
                    String::new()
                };
                format!("{}: {steps} steps of {step_bytes} bytes{chunks}", path.display())
            })?;
        }
        Ok(())
    }

    pub fn to_import(&self) -> impl Iterator<Item = &Planned> {
        self.sources.iter().filter(|source| !source.is_skipped)
    }

    pub fn summary(&self, start: Instant) -> ImportSummary {
        let summary = |source: &Planned| SourceSummary {
            path: source.path.clone(),
            format: source.format.name(),
            file_bytes: source.file_bytes,
            is_skipped: source.is_skipped,
            steps: source.outline.steps,
            episodes: 0,
            splits: 0,
            ends_unflagged: false,
            casts: source.casts.clone(),
            left_out: source.outline.left_out.clone(),
        };
        ImportSummary {
            schema: self.layout.schema.clone(),
            sources: self.sources.iter().map(summary).collect(),
            resumed_steps: 0,
            evicted_steps: 0,
            elapsed: start.elapsed(),
        }
    }
}

/// The file itself, or the datasets under a folder, with numbers in their names sorted as numbers.
fn files_of(source: &Path) -> Result<Vec<PathBuf>> {
    if !source.metadata()?.is_dir() {
        return Ok(vec![source.into()]);
    }
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(source).follow_links(true).into_iter().filter_entry(is_visible) {
        let path = entry.map_err(std::io::Error::from)?.into_path();
        let extension = path.extension().unwrap_or_default();
        if path.is_file() && formats::EXTENSIONS.iter().any(|e| extension.eq_ignore_ascii_case(e)) {
            files.push(path);
        }
    }
    if files.is_empty() {
        bail!(
            MissingFile,
            "the folder has no file that ends in {}",
            formats::EXTENSIONS.join(", ")
        );
    }
    alphanumeric_sort::sort_path_slice(&mut files);
    Ok(files)
}

/// Checks that a source's fields fit the table, and describes those that change type on the way.
fn casts(outline: &Outline, layout: &Layout) -> Result<Vec<String>> {
    let (stored, flag) = (layout.schema.stored(), Field::new("", DType::Bool, &[]));
    let advice = || format!("the table has {}; import it into another table", layout.schema);
    let mut casts = Vec::new();
    for given @ Field { name, dtype, shape, .. } in &outline.fields {
        let field = match layout.role(name) {
            Some(Role::Current(number) | Role::Next(number)) => {
                check_fits(*dtype, shape, &stored[number]).at(|| format!("field {name:?}"))?;
                &stored[number]
            }
            Some(Role::Terminated | Role::Truncated) => &flag,
            None => bail!(InvalidInput, "it has a field {name:?}, but {}", advice()),
        };
        if (field.dtype, &field.shape) != (*dtype, shape) {
            casts.push(format!("{name} from {given} to {field}"));
        }
    }
    let is_given = |field: &&Field| outline.fields.iter().any(|given| given.name == field.name);
    if let Some(missing) = stored.iter().find(|field| !is_given(field)) {
        bail!(InvalidInput, "it has no field {:?}, but {}", missing.name, advice());
    }
    Ok(casts)
}
