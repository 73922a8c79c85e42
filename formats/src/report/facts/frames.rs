//! A few frames of each field that is a picture, from the oldest step to the newest.

use engine::model::{Context, Field, Result};

use super::OnShare;
use super::view::{TableView, spread};
use crate::report::picture::Geometry;

const MOST_FRAMES: usize = 6;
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
    /// Among the episode's live steps.
    pub index: u32,
    pub png: Vec<u8>,
}

impl Galleries {
    pub(super) fn pick(view: &TableView<'_>, budget: usize, advance: OnShare<'_>) -> Result<Self> {
        let fields = view.schema.stored().iter();
        let pictures: Vec<_> = fields.filter_map(|f| Some((f, Geometry::of(f)?))).collect();
        let shown = &pictures[..pictures.len().min(MOST_GALLERIES)];
        let bytes = |(_, geometry): &(_, Geometry)| {
            geometry.size().0 * geometry.size().1 * geometry.values_per_pixel()
        };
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

        let mut frames = Self { shown: Vec::new(), left_out: 0, bytes: 0 };
        for (done, &(field, geometry)) in shown.iter().enumerate() {
            if steps.is_empty() || frames.bytes >= budget {
                break;
            }
            advance(done as f64 / shown.len() as f64)?;
            let gallery = frames.shown.push_mut(Gallery::new(view, field, geometry, &steps)?);
            frames.bytes += gallery.frames.iter().map(|frame| frame.png.len()).sum::<usize>();
        }
        frames.left_out = if steps.is_empty() { 0 } else { pictures.len() - frames.shown.len() };
        Ok(frames)
    }
}

impl Gallery {
    fn new(view: &TableView<'_>, field: &Field, geometry: Geometry, steps: &[u64]) -> Result<Self> {
        let mut thumbnails = Vec::new();
        let plan = view.hold(|held| held.plan(&[field.name()]))?;
        for (&step, plan) in steps.iter().zip(plan.iter().cycle()) {
            let read = view.read(|held| {
                // In a full table, the oldest step is about to go.
                let step = step.max(held.episodes.oldest);
                let live = held.live(step..step + 1);
                let place = live.first().map(|&step| held.episodes.place_of(step));
                let place = place.map(|(id, index)| (held.episodes.episode_ids.id_of(id), index));
                Ok((place, vec![held.start_reading(plan, live)?]))
            })?;
            if let Some((Some(place), batches)) = read {
                let thumbnail =
                    batches[0].get(field.name()).map(|rows| geometry.shrink(rows.row(0)));
                thumbnails.extend(thumbnail.map(|thumbnail| (place, thumbnail)));
            }
        }
        let levels = geometry.levels(thumbnails.iter().map(|(_, thumbnail)| thumbnail));
        let place = || format!("{}: field {:?}", view.table.place(), field.name);
        let frames = thumbnails.iter().map(|&((episode, index), ref thumbnail)| {
            Ok(GalleryFrame { episode, index, png: geometry.png(thumbnail, levels).at(place)? })
        });
        let frames = frames.collect::<Result<_>>()?;
        let has_non_finite = thumbnails.iter().any(|(_, thumbnail)| thumbnail.has_non_finite());
        Ok(Self { field: field.clone(), geometry, levels, has_non_finite, frames })
    }
}
