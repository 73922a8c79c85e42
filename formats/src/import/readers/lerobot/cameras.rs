//! What a camera's videos hold, and its frames for the rows of an episode.

use std::path::Path;

use engine::model::image::{DepthScale, Label};
use engine::model::{Context, Field, Result, bail, error};
use serde_json::Value as Json;

use super::intact::{Intact, after_episodes};
use super::meta::MetaEpisode;
use super::video::Video;
use crate::import::source::{Listing, SourceColumn};
use crate::lerobot::{DEPTH_PARAMETERS, INFO, is_depth_map, name_of};

/// How many frames' time a row may be from its nearest frame, without a warning and at all.
const EXACT_FRAMES: f64 = 0.51;
const FARTHEST_FRAMES: f64 = 1.5;

pub(super) struct Camera {
    /// Among an episode's videos.
    number: usize,
    depth: Option<DepthScale>,
}

impl Camera {
    /// `None` if none of its videos is there.
    pub fn open(
        (folder, episodes): (&Path, &[MetaEpisode]),
        (number, key, feature): (usize, &str, &Json),
        listing: &mut Listing,
    ) -> Result<Option<(SourceColumn, Self)>> {
        let mut videos = Vec::from_iter(episodes.iter().map(|e| (&*e.videos[number].0, e.index)));
        videos.dedup_by_key(|video| video.0);
        let missing = Vec::from_iter(videos.iter().filter(|video| !folder.join(video.0).is_file()));
        if missing.len() == videos.len() {
            listing.leave_out(key, "a camera without files");
            let warning =
                format!("the camera {key:?} is declared but has no files, so it is left out");
            listing.warnings.push(warning);
            return Ok(None);
        } else if let [(name, episode), ..] = missing[..] {
            let advice = format!("--exclude {} leaves the camera out", name_of(key));
            let cause =
                error!(InvalidInput, "{name} is missing, which episode {episode} needs; {advice}");
            let before = episodes.iter().take_while(|other| other.index != *episode).count();
            return Err(after_episodes(before, cause));
        }
        listing.files.extend(videos.iter().map(|video| folder.join(video.0)));
        let (name, episode) = videos[0];
        let place = || format!("{name}: episode {episode}, frame 0");
        let video = Video::open(folder, name).at(place)?;
        let depth = is_depth_map(feature).then(|| depth_scale(feature)).transpose();
        let depth = depth.at(|| format!("{INFO}: the camera {key:?}"))?;
        if depth.is_none() && video.is_deep_grey() {
            listing.notes.push(format!(
                "{key:?} is grey but not marked as depth, so it has levels of 12 bits"
            ));
        }
        let depth = depth.or(video.is_deep_grey().then_some(DepthScale::LEVELS));
        let field = video.field(&name_of(key), depth.is_some()).at(place)?;
        Ok(Some((
            SourceColumn { is_video: true, has_items: true, ..SourceColumn::new(key, field) },
            Self { number, depth },
        )))
    }

    /// Adds the item of an episode's frame at `timestamp`. Returns whether it is exactly there.
    pub fn push_frame(
        &self,
        (folder, frame_seconds, field): (&Path, f64, &Field),
        (episode, timestamp): (&MetaEpisode, f64),
        video: &mut Option<Video>,
        items: &mut Vec<Vec<u8>>,
    ) -> Result<bool> {
        let ((name, start), index) = (&episode.videos[self.number], episode.index);
        let seconds = start + timestamp;
        let place = || format!("{name}: episode {index}, frame {:.0}", seconds / frame_seconds);
        let open = || {
            let video = Video::open(folder, name)?;
            let own = video.field(&field.name, self.depth.is_some())?;
            if own.shape != field.shape {
                bail!(InvalidInput, "its frames are {own}, but the first video's are {field}");
            }
            Ok(video)
        };
        let current = video.take().filter(|video| video.name == *name);
        let video = video.insert(current.map_or_else(open, Ok).at(place)?);
        let (frame, distance) = video.frame_at(seconds);
        if !(..=FARTHEST_FRAMES * frame_seconds).contains(&distance) {
            let cause = "so it is cut off, or is not this dataset's";
            bail!(InvalidInput, "{}: it has no frame near {seconds:.3} s, {cause}", place());
        }
        let read = video.read((index, frame), field, self.depth);
        let (label, group) = read.map_err(|cause| cause.at(format!("{name}: episode {index}")))?;
        let previous = items.last().and_then(|item| Label::of(item));
        let is_known = previous.is_some_and(|previous| previous.group == label.group);
        items.push(label.with(if is_known { &[] } else { group }));
        Ok(distance <= EXACT_FRAMES * frame_seconds)
    }
}

/// A video gets its index of frames last, so the ones that a kill has met cannot be opened.
pub(super) fn stop_at_unfinished_videos(folder: &Path, intact: &mut Intact) {
    let unfinished = |(camera, (name, _)): (usize, &(String, f64))| {
        let cause = folder.join(name).is_file().then(|| Video::open(folder, name).err())??;
        let first = intact.episodes.iter().position(|e| e.videos[camera].0 == *name)?;
        Some((
            first,
            cause.at(format!("{name}: episode {}, frame 0", intact.episodes[first].index)),
        ))
    };
    let last_videos = intact.episodes.last().into_iter().flat_map(|last| &last.videos);
    if let Some((first, cause)) = last_videos.enumerate().filter_map(unfinished).min_by_key(|f| f.0)
    {
        intact.episodes.truncate(first);
        intact.fault = Some(cause);
    }
}

/// What the feature leaves out has LeRobot's default.
fn depth_scale(feature: &Json) -> Result<DepthScale> {
    let [least, greatest, shift, uses_log] = DEPTH_PARAMETERS.map(|name| &feature["info"][name]);
    let scale = DepthScale {
        least: least.as_f64().unwrap_or(0.01),
        greatest: greatest.as_f64().unwrap_or(10.0),
        shift: shift.as_f64().unwrap_or(3.5),
        is_logarithmic: uses_log.as_bool().unwrap_or(true).into(),
    };
    if scale.least >= scale.greatest
        || (scale.is_logarithmic != 0 && scale.least + scale.shift <= 0.0)
    {
        bail!(InvalidInput, "its range of depths is impossible: {scale:?}");
    }
    Ok(scale)
}
