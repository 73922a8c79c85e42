use std::path::PathBuf;
use std::time::Duration;

use engine::NonFinite;
use engine::model::Schema;
use engine::seam::SourceProgress;

use super::planned::Planned;
use crate::fetch::{Sources, is_remote};

const VIDEO_NOTE: &str = "video is stored as it is, and decoded when it is sampled; --resize \
    224x224 --jpeg-quality 90 stores frames that are faster to sample";
const IMAGES_NOTE: &str =
    "JPEG and PNG frames stay encoded, and are decoded when read; --decode-images stores pixels";

/// How far an import has come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ImportProgress {
    /// Fetching from URLs, which goes on beside the other two.
    Fetching {
        /// Bytes received.
        done: u64,
        /// Bytes asked for so far.
        total: u64,
        /// What is left of a wait that a server's rate limit has asked for.
        wait: Duration,
    },
    /// Hashing the sources, to recognise those that are already in the table.
    Checking {
        /// Bytes hashed.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// Decoding and storing.
    Importing {
        /// Steps read, in this run or an earlier one.
        done: u64,
        /// Steps in all, which for some formats is a guess.
        total: u64,
    },
}

/// What an import did, or what it would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImportSummary {
    /// The table's fields.
    pub schema: Schema,
    /// Each dataset, in the order of its steps.
    pub sources: Vec<SourceSummary>,
    /// Steps that an interrupted run had already staged.
    pub resumed_steps: u64,
    /// Steps, old or new, that the table's capacity pushed out.
    pub evicted_steps: u64,
    /// The fields that have NaN or infinite values in the new steps; none in a preview.
    pub non_finite: Vec<NonFinite>,
    /// The time that this run took.
    pub elapsed: Duration,
}

impl ImportSummary {
    /// The sources that were not skipped.
    pub fn imported(&self) -> impl Iterator<Item = &SourceSummary> {
        self.sources.iter().filter(|source| !source.is_skipped)
    }

    /// The steps imported.
    pub fn steps(&self) -> u64 {
        self.imported().map(|source| source.steps).sum()
    }

    /// The episodes imported; 0 in a preview.
    pub fn episodes(&self) -> u64 {
        self.imported().map(|source| source.episodes).sum()
    }
}

/// One dataset of an [`ImportSummary`]. A preview finds no episodes, splits or cuts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceSummary {
    /// Its file or folder, or its URL without any password or query.
    pub path: PathBuf,
    /// Whether `path` is a URL.
    pub is_url: bool,
    /// The name of its format.
    pub format: &'static str,
    /// Its size.
    pub file_bytes: u64,
    /// Whether the table already has it, or a source with the same content is earlier in this import.
    pub is_skipped: bool,
    /// Its steps, without those that the table already had.
    pub steps: u64,
    /// Whether `steps` is a guess, as in a preview of a format that does not count them.
    pub is_estimate: bool,
    /// The episodes that it added.
    pub episodes: u64,
    /// How often an episode was cut because a next observation differed from the following row.
    pub splits: u64,
    /// How many other episodes ended with neither flag, and so read as truncated.
    pub cuts: u64,
    /// The name of each field, and the source's name for it.
    pub mapping: Vec<(String, String)>,
    /// Each field whose type was changed, and how.
    pub casts: Vec<String>,
    /// Each entry that was not imported, and why.
    pub left_out: Vec<String>,
    /// How what is ambiguous was read.
    pub notes: Vec<String>,
    /// What was expected but missing, or had no place in the table.
    pub warnings: Vec<String>,
}

impl SourceSummary {
    /// `read` is how far it was read, unless it is skipped or this is a preview.
    pub(super) fn new(source: &Planned, read: Option<&SourceProgress>) -> Self {
        let Planned { location, listing, mapping, known, .. } = source;
        let done = read.cloned().unwrap_or_default();
        let steps = read.map_or(listing.steps, |read| read.steps);
        let (mut left_out, mut notes) = (listing.left_out.clone(), listing.notes.clone());
        left_out.extend(location.remark_on_others(false));
        let kept =
            mapping.keeps_images_and_video(listing).into_iter().zip([IMAGES_NOTE, VIDEO_NOTE]);
        notes.extend(kept.filter(|kept| kept.0).map(|kept| kept.1.into()));
        if let known @ 1.. = known.steps() {
            notes.push(format!(
            "{known} of its steps are in the table already, and are not added; --again imports all"
        ));
        }
        let mut warnings = [&listing.warnings[..], &source.warnings].concat();
        warnings.extend(location.remark_on_others(true));
        warnings
            .extend(done.warnings.iter().map(|(text, count)| format!("{text} ({count} in all)")));
        Self {
            path: location.path.clone(),
            is_url: is_remote(&location.path),
            format: listing.format,
            file_bytes: source.file_bytes,
            is_skipped: source.is_skipped,
            steps: if source.is_skipped { steps } else { known.lacked_of(steps) },
            is_estimate: listing.is_estimate && read.is_none(),
            episodes: done.episodes.saturating_sub(known.episodes),
            splits: done.splits,
            cuts: done.cuts,
            mapping: mapping.origins(listing),
            casts: mapping.casts.clone(),
            left_out,
            notes,
            warnings,
        }
    }

    pub(super) fn show_urls(&mut self, sources: &Sources) {
        if self.is_url {
            self.path = sources.shown(&self.path.to_string_lossy()).into();
        }
        let texts = [&mut self.left_out, &mut self.notes, &mut self.warnings];
        texts.into_iter().flatten().for_each(|text| *text = sources.shown(text));
    }
}
