//! The returns of episodes. Of a large table, only of those that begin in some sections of it.

use std::collections::BTreeMap;
use std::ops::Range;

use engine::model::Result;
use engine::model::cast::widen;
use engine::model::schema::REWARD;
use engine::seam::Episodes;

use super::OnShare;
use super::census::{Census, is_whole, last_step};
use super::view::{TableView, block, spread};
use crate::report::distribution::{Distribution, DistributionTally};
use crate::report::ranking::Ranking;

/// Of the column that holds the reward, which is read whole.
const BUDGET_BYTES: u64 = 1 << 30;
/// What finding a step costs, however narrow it is.
const LEAST_STEP_BYTES: u64 = 64;
const BLOCK_STEPS: u64 = 1 << 14;
const MOST_SECTIONS: u64 = 64;
/// An episode that spans more than so many budgets is left out.
const BUDGETS_PER_EPISODE: u64 = 4;
const TREND_POINTS: u64 = 80;

pub(crate) struct ReturnSummary {
    pub distribution: Distribution,
    pub is_sample: bool,
    /// Of the finite returns.
    pub lowest: Ranking,
    /// By id.
    pub not_finite: Ranking,
    /// The returns of the episodes in these rankings and the census's, by id.
    ranked: BTreeMap<u64, f64>,
    /// The finite returns, by where their episodes begin.
    pub trend: Vec<TrendPoint>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TrendPoint {
    /// Which of equal parts of the table its episodes begin in.
    pub part: usize,
    pub first_episode: u64,
    pub last_episode: u64,
    pub count: u64,
    pub mean: f64,
    pub min: f64,
    pub max: f64,
}

struct Unfinished {
    sum: f64,
    steps_left: u32,
    first_step: u64,
    last_step: u64,
}

struct Summer<'a> {
    census: &'a Census,
    held: Range<u64>,
    only_whole: bool,
    longest_span: u64,
    /// At most one for each stream.
    unfinished: BTreeMap<u64, Unfinished>,
    tally: DistributionTally,
    lowest: Ranking,
    not_finite: Ranking,
    ranked: BTreeMap<u64, f64>,
    trend: Vec<Option<TrendPoint>>,
}

impl ReturnSummary {
    /// The return of an episode that is in a ranking, if it was read.
    pub(super) fn of(&self, id: u64) -> Option<f64> {
        self.ranked.get(&id).copied()
    }

    pub(super) fn sum(
        view: &TableView<'_>,
        census: &Census,
        advance: OnShare<'_>,
    ) -> Result<Option<Self>> {
        let fields = view.schema.stored();
        let is_reward =
            |&number: &usize| fields[number].name == REWARD && fields[number].is_one_number();
        let Some(group) = view.groups.iter().position(|group| group.iter().any(is_reward)) else {
            return Ok(None);
        };
        let start = view.hold(|held| Ok((held.plan(&[REWARD])?, held.episodes.held())))?;
        let Some((plan, span)) = start else { return Ok(None) };

        let budget = BUDGET_BYTES / view.step_bytes[group].max(LEAST_STEP_BYTES);
        let blocks = (span.end - span.start).div_ceil(BLOCK_STEPS);
        let sections = sections(blocks, budget, census.longest_span);
        let mut summer = Summer {
            census,
            held: span.clone(),
            only_whole: census.whole > 0,
            longest_span: BUDGETS_PER_EPISODE * budget,
            unfinished: BTreeMap::new(),
            tally: DistributionTally::new(),
            lowest: Ranking::of_least(),
            not_finite: Ranking::of_least(),
            ranked: BTreeMap::new(),
            trend: vec![None; TREND_POINTS as usize],
        };
        let mut rewards = Vec::new();
        for number in 0..blocks {
            let steps = block(&span, BLOCK_STEPS, number);
            let may_begin = sections.iter().any(|section| section.contains(&number));
            // Steps that were evicted before they were read leave their episodes unfinished.
            summer.unfinished.retain(|_, episode| episode.last_step >= steps.start);
            if !may_begin && summer.unfinished.is_empty() {
                continue;
            }
            let read = view.read(&fields[view.groups[group][0]], |held| {
                let live = held.live(steps.clone());
                Ok((live.clone(), vec![held.start_reading(&plan, live)?]))
            })?;
            let Some((live, batches)) = read else { break };
            if let Some(array) = batches[0].get(REWARD) {
                widen(array.as_bytes(), array.dtype(), &mut rewards);
                view.hold(|held| {
                    let read = live.iter().zip(&rewards);
                    for (&step, &reward) in read.filter(|read| held.episodes.is_live(*read.0)) {
                        summer.add(held.episodes, step, reward, may_begin);
                    }
                    Ok(())
                })?;
            }
            advance(number as f64 / blocks as f64)?;
        }
        Ok(Some(Self {
            distribution: summer.tally.finish(),
            is_sample: blocks > budget.div_ceil(BLOCK_STEPS),
            lowest: summer.lowest,
            not_finite: summer.not_finite,
            ranked: summer.ranked,
            trend: summer.trend.into_iter().flatten().collect(),
        }))
    }
}

/// The blocks in which episodes may begin. Each section is read on until its episodes end, so
/// longer episodes get fewer sections.
fn sections(blocks: u64, budget: u64, longest_span: u64) -> Vec<Range<u64>> {
    let affordable = budget.div_ceil(BLOCK_STEPS);
    let wanted = (budget / longest_span.max(1)).clamp(1, MOST_SECTIONS.min(affordable));
    let len = if blocks <= affordable { blocks } else { affordable / wanted };
    spread(blocks - len + 1, wanted).map(|start| start..start + len).collect()
}

impl Summer<'_> {
    fn add(&mut self, episodes: &Episodes, step: u64, reward: f64, may_begin: bool) {
        let (id, index) = episodes.place_of(step);
        let is_first = || match episodes.is_broken(id) {
            true => {
                !self.unfinished.contains_key(&id) && episodes.steps_of(id).next() == Some(step)
            }
            false => index == 0,
        };
        if may_begin && is_first() && (!self.only_whole || is_whole(episodes, id)) {
            let (steps_left, last_step) = (episodes.live_len(id), last_step(episodes, id));
            if last_step - step < self.longest_span {
                let episode = Unfinished { sum: 0.0, steps_left, first_step: step, last_step };
                self.unfinished.insert(id, episode);
            }
        }
        let Some(episode) = self.unfinished.get_mut(&id) else { return };
        episode.sum += reward;
        episode.steps_left -= 1;
        // An open episode may have grown since the report began.
        if episode.steps_left == 0 || (!self.only_whole && step + 1 == self.held.end) {
            let (first_step, sum) = (episode.first_step, episode.sum);
            self.unfinished.remove(&id);
            self.finish(episodes.episode_ids.id_of(id), first_step, sum);
        }
    }

    fn rank(&mut self, id: u64, sum: f64) {
        match sum.is_finite() {
            true => self.lowest.push(id, sum),
            false => self.not_finite.push(id, 0.0),
        }
        let rankings =
            [&self.census.shortest, &self.census.longest, &self.lowest, &self.not_finite];
        let is_ranked = |id: u64| rankings.iter().any(|ranking| ranking.has(id));
        if is_ranked(id) {
            self.ranked.retain(|&other, _| is_ranked(other));
            self.ranked.insert(id, sum);
        }
    }

    fn finish(&mut self, id: u64, first_step: u64, sum: f64) {
        self.rank(id, sum);
        self.tally.push(sum);
        if !sum.is_finite() {
            return;
        }
        let Range { start, end } = self.held;
        let part = ((first_step - start) * TREND_POINTS / (end - start)) as usize;
        let new = TrendPoint { part, first_episode: id, min: sum, max: sum, ..Default::default() };
        let point = self.trend[part].get_or_insert(new);
        point.count += 1;
        point.mean += sum / point.count as f64 - point.mean / point.count as f64;
        (point.min, point.max) = (point.min.min(sum), point.max.max(sum));
        point.first_episode = point.first_episode.min(id);
        point.last_episode = point.last_episode.max(id);
    }
}
