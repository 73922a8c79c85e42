//! Which files are consecutive pieces of one log, by the episodes that they share.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::file::{LogFile, Scan};
use super::order::Id;
use crate::import::readers::names::{Cue, Named};
use crate::import::source::Options;

/// The rows of one episode in one or more files.
struct EpisodeExtent {
    first_time: Option<i64>,
    last_time: Option<i64>,
    has_ended: bool,
}

#[derive(Default)]
struct LogPiece {
    format: &'static str,
    first: Id,
    episodes: HashMap<Id, EpisodeExtent>,
}

impl LogPiece {
    /// `None` without an episode column. A file that cannot be read is reported when it is opened.
    fn of(path: &Path, options: &Options) -> Option<Self> {
        let choices = &options.choices;
        let file = &LogFile::open(path, choices).ok()?;
        let is_episode = |key: &String| Named::new(key, choices).cue(choices) == Some(Cue::Episode);
        if !file.first_keys().ok()?.iter().any(is_episode) {
            return None;
        }
        let mut piece = Self { format: file.format(), ..Self::default() };
        let scanned = Scan { file, options, reads_values: false }.run(&mut |marks| {
            for run in marks.chunk_by(|a, b| a.id == b.id) {
                let (first, last) = (run[0], run[run.len() - 1]);
                if piece.episodes.is_empty() {
                    piece.first = first.id;
                }
                let known = piece.episodes.get(&first.id);
                let first_time = known.map_or(first.time, |known| known.first_time);
                let extent =
                    EpisodeExtent { first_time, last_time: last.time, has_ended: last.ends };
                piece.episodes.insert(first.id, extent);
            }
            Ok(())
        });
        scanned.ok().map(|_| piece)
    }

    /// Whether `next` has some of the same episodes, and goes on with each of them.
    fn runs_into(&self, next: &Self) -> bool {
        // Independent logs number their episodes from the same start.
        let may_restart = self.first == next.first && matches!(next.first.0, Some(0 | 1));
        let goes_on = |(id, later): (&Id, &EpisodeExtent)| {
            let earlier = self.episodes.get(id)?;
            let follows = match earlier.last_time.zip(later.first_time) {
                Some((last, first)) => first > last,
                None => !may_restart,
            };
            Some(follows && !earlier.has_ended)
        };
        let mut shared = next.episodes.iter().filter_map(goes_on).peekable();
        self.format == next.format && shared.peek().is_some() && shared.all(|goes_on| goes_on)
    }
}

/// The files of each source: several where episodes run on from one to the next.
pub(crate) fn sequences(files: Vec<PathBuf>, options: &Options) -> Vec<Vec<PathBuf>> {
    if options.join() || files.len() == 1 {
        return vec![files];
    }
    let pieces: Vec<_> = files.par_iter().map(|path| LogPiece::of(path, options)).collect();
    let (mut sequences, mut joined): (Vec<Vec<PathBuf>>, Option<LogPiece>) = (Vec::new(), None);
    for (path, piece) in files.into_iter().zip(pieces) {
        match (sequences.last_mut(), &mut joined, piece) {
            (Some(sequence), Some(joined), Some(piece)) if joined.runs_into(&piece) => {
                joined.episodes.extend(piece.episodes);
                sequence.push(path);
            }
            (_, _, piece) => {
                joined = piece;
                sequences.push(vec![path]);
            }
        }
    }
    sequences
}
