//! A few frames of each field that is a picture, from the oldest step to the newest.

use engine::model::{Context, Field, Result, Schema};
use engine::seam::Episodes;

use super::OnShare;
use super::view::{TableView, spread};
use crate::report::picture::Geometry;

pub(super) const MOST_FRAMES: usize = 6;
const MOST_GALLERIES: usize = 12;

pub(crate) struct Galleries {
    pub shown: Vec<Gallery>,
    /// Fields that the page has no room for.
    pub left_out: usize,
    pub bytes: usize,
}

pub(crate) struct Gallery {
    pub field: Field,
    pub geometry: Geometry,
    /// The values that are black and white.
    pub levels: (f64, f64),
    pub has_non_finite: bool,
    pub frames: Vec<GalleryFrame>,
}

pub(crate) struct GalleryFrame {
    pub episode: u64,
    /// In the episode, where steps that have gone count too.
    pub position: u32,
    pub png: Vec<u8>,
}

pub(super) fn pictures(schema: &Schema) -> impl Iterator<Item = (&Field, Geometry)> {
    schema.stored().iter().filter_map(|field| Some((field, Geometry::of(field)?)))
}

impl Galleries {
    pub(super) fn pick(view: &TableView<'_>, budget: usize, advance: OnShare<'_>) -> Result<Self> {
        let pictures = Vec::from_iter(pictures(view.schema));
        let shown = &pictures[..pictures.len().min(MOST_GALLERIES)];
        let bytes = |(_, geometry): &(_, Geometry)| geometry.bytes();
        // Every camera gets the same steps, and as many as fit if none of them compresses.
        let count = (budget / shown.iter().map(bytes).sum::<usize>().max(1)).clamp(1, MOST_FRAMES);
        let steps = view.hold(|held| {
            let span = held.episodes.held();
            let places = spread(span.end - span.start, count as u64);
            let live = |place| (span.start + place..span.end).find(|&s| held.episodes.is_live(s));
            Ok(places.filter_map(live).collect::<Vec<u64>>())
        })?;
        let mut steps = steps.unwrap_or_default();
        steps.dedup();

        // In a full table, the oldest step is about to go.
        let locate =
            |all: &Episodes, step: u64| Some(step.max(all.oldest)).filter(|&s| all.is_live(s));
        let mut frames = Self { shown: Vec::new(), left_out: 0, bytes: 0 };
        for (done, &picture) in shown.iter().enumerate() {
            if steps.is_empty() || frames.bytes >= budget {
                break;
            }
            advance(done as f64 / shown.len() as f64)?;
            let gallery = frames.shown.push_mut(Gallery::new(view, picture, &steps, locate)?);
            frames.bytes += gallery.bytes();
        }
        frames.left_out = if steps.is_empty() { 0 } else { pictures.len() - frames.shown.len() };
        Ok(frames)
    }
}

impl Gallery {
    pub(super) fn bytes(&self) -> usize {
        self.frames.iter().map(|frame| frame.png.len()).sum()
    }

    /// `locate` gives the number of the live step that one of `steps` stands for when it is read.
    pub(super) fn new(
        view: &TableView<'_>,
        (field, geometry): (&Field, Geometry),
        steps: &[u64],
        locate: fn(&Episodes, u64) -> Option<u64>,
    ) -> Result<Self> {
        let mut thumbnails = Vec::new();
        let plan = view.hold(|held| held.plan(&[field.name()]))?;
        for (&step, plan) in steps.iter().zip(plan.iter().cycle()) {
            let read = view.read(field, |held| {
                let (all, step) = (held.episodes, locate(held.episodes, step));
                let place = step.map(|step| all.place_of(step)).map(|(number, index)| {
                    (all.episode_ids.id_of(number), all.position_at(number, index))
                });
                Ok((place, vec![held.start_reading(plan, Vec::from_iter(step))?]))
            })?;
            if let Some((Some(place), batches)) = read {
                let thumbnail =
                    batches[0].get(field.name()).map(|rows| geometry.shrink(rows.row(0)));
                thumbnails.extend(thumbnail.map(|thumbnail| (place, thumbnail)));
            }
        }
        let levels = geometry.levels(thumbnails.iter().map(|(_, thumbnail)| thumbnail));
        let place = || format!("{}: field {:?}", view.table.place(), field.name);
        let frames = thumbnails.iter().map(|&((episode, position), ref thumbnail)| {
            Ok(GalleryFrame { episode, position, png: geometry.png(thumbnail, levels).at(place)? })
        });
        let frames = frames.collect::<Result<_>>()?;
        let has_non_finite = thumbnails.iter().any(|(_, thumbnail)| thumbnail.has_non_finite());
        Ok(Self { field: field.clone(), geometry, levels, has_non_finite, frames })
    }
}
