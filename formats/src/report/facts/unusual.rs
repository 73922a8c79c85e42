//! The episodes that stand out, with enough of each to judge whether it should stay.

use engine::model::{End, Field, Result};

use super::OnShare;
use super::actions::{Actions, Trace};
use super::census::Census;
use super::frames::{Gallery, MOST_FRAMES, pictures};
use super::returns::ReturnSummary;
use super::values::FieldValues;
use super::view::{TableView, live_number, spread, thinned};
use crate::report::distribution::Distribution;
use crate::report::picture::Geometry;
use crate::report::ranking::Ranking;

/// Of each episode.
const MOST_STEPS: u64 = 160;
/// Smaller than a table's own frames, since there are many more.
const FRAME_SIDE: usize = 112;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    Shortest,
    Longest,
    LowestReturn,
    ReturnNotFinite,
}

pub(crate) struct Shortlist {
    pub reason: Reason,
    /// The most extreme first.
    pub ids: Vec<u64>,
    /// How many other episodes equal the last.
    pub ties: u64,
}

pub(crate) struct Unusual {
    /// None is empty.
    pub lists: Vec<Shortlist>,
    /// Each once, in the order of the lists, unless it has gone since it was ranked.
    pub episodes: Vec<Portrait>,
    pub actions: Actions,
    /// The field that frames are of, and whether the page has room for any.
    pub camera: Option<(Field, bool)>,
}

pub(crate) struct Portrait {
    pub id: u64,
    pub length: u32,
    pub end: Option<End>,
    /// `None` without a reward, or if it is not in the sample of returns.
    pub total_reward: Option<f64>,
    pub trace: Trace,
    pub frames: Option<Gallery>,
}

impl Unusual {
    /// Each list has at most `per_list` episodes, and all frames about `picture_bytes`.
    pub(super) fn find(
        view: &TableView<'_>,
        (census, returns, values): (&Census, Option<&ReturnSummary>, &[FieldValues]),
        (per_list, picture_bytes): (usize, usize),
        advance: OnShare<'_>,
    ) -> Result<Self> {
        let lists = shortlists(census, returns, per_list);
        let mut ids = Vec::new();
        for &id in lists.iter().flat_map(|list| &list.ids) {
            if !ids.contains(&id) {
                ids.push(id);
            }
        }
        // Colour says more than depth or a mask.
        let camera = pictures(view.schema).min_by_key(|(_, geometry)| !geometry.is_colour());
        let camera = camera.map(|(field, geometry)| (field, geometry.within(FRAME_SIDE)));
        let fitting = |geometry: Geometry| picture_bytes / (geometry.bytes() * ids.len()).max(1);
        let frame_count = camera.map_or(0, |(_, geometry)| fitting(geometry).min(MOST_FRAMES));

        let (mut actions, mut episodes) = (Actions::of(values), Vec::new());
        for (done, &id) in ids.iter().enumerate() {
            advance(done as f64 / ids.len() as f64)?;
            let Some(Outline { length, end, step_ids }) = outline(view, id)? else { continue };
            let frames = camera.filter(|_| frame_count > 0).map(|(field, geometry)| {
                Gallery::new(view, (field, geometry), &thinned(&step_ids, frame_count), live_number)
            });
            episodes.push(Portrait {
                id,
                length,
                end,
                total_reward: returns.and_then(|returns| returns.of(id)),
                trace: actions.trace(view, &step_ids)?,
                frames: frames.transpose()?,
            });
        }
        let camera = camera.map(|(field, _)| (field.clone(), frame_count > 0));
        Ok(Self { lists, episodes, actions, camera })
    }

    pub fn picture_bytes(&self) -> usize {
        self.episodes.iter().flat_map(|episode| &episode.frames).map(Gallery::bytes).sum()
    }
}

fn shortlists(census: &Census, returns: Option<&ReturnSummary>, most: usize) -> Vec<Shortlist> {
    let list = |reason, ranking: &Ranking, usual| {
        let (ids, ties) = ranking.top(most, usual);
        Some(Shortlist { reason, ids, ties }).filter(|list| !list.ids.is_empty())
    };
    // Where all are equal, none stands out.
    let extreme = |reason, ranking, all: &Distribution| {
        list(reason, ranking, all.percentiles[1]).filter(|_| all.moments.min < all.moments.max)
    };
    let lists = [
        extreme(Reason::Shortest, &census.shortest, &census.lengths),
        extreme(Reason::Longest, &census.longest, &census.lengths),
        returns.and_then(|own| extreme(Reason::LowestReturn, &own.lowest, &own.distribution)),
        returns.and_then(|own| list(Reason::ReturnNotFinite, &own.not_finite, 0.0)),
    ];
    lists.into_iter().flatten().collect()
}

struct Outline {
    length: u32,
    end: Option<End>,
    /// Evenly spread from its first step to its last. A repack between two reads would change
    /// their numbers, but not their ids.
    step_ids: Vec<u64>,
}

fn outline(view: &TableView<'_>, id: u64) -> Result<Option<Outline>> {
    let found = view.hold(|held| {
        let all = held.episodes;
        let is_live = |&number: &u64| all.live_len(number) > 0;
        Ok(all.episode_ids.number_of(id).filter(is_live).map(|number| {
            let length = all.live_len(number);
            let mut chosen = spread(length.into(), MOST_STEPS).peekable();
            let steps = (0..).zip(all.steps_of(number));
            let steps = steps.filter(|(index, _)| chosen.next_if_eq(index).is_some());
            let step_ids = steps.map(|(_, step)| all.step_ids.id_of(step)).collect();
            Outline { length, end: all.end_of(all.episode(number)), step_ids }
        }))
    })?;
    Ok(found.flatten())
}
